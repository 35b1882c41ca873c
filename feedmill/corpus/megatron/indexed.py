"""Megatron's indexed dataset: `NAME.bin` holds all sequences back to back, and `NAME.idx` finds them.

After its header, an index has each sequence's length in tokens (int32), each sequence's start in bytes (int64),
the number of sequences before each document boundary (int64), and in a multimodal dataset a mode (int8) for
each sequence. All is little-endian. Arrays pass through in blocks, so memory does not grow with a dataset.
"""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.errors import AccountingError, InputError
from feedmill.core.report.manifest import Counts, OutputFile
from feedmill.core.settings import Model

MAGIC = b"MMIDIDX\0\0"
INDEX_HEADER = np.dtype(
    [("magic", "S9"), ("version", "<u8"), ("dtype", "u1"), ("sequences", "<u8"), ("boundaries", "<u8")]
)
DTYPES = {code: np.dtype(name) for code, name in enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1)}
LENGTH, START, BOUNDARY, MODE = np.dtype("<i4"), np.dtype("<i8"), np.dtype("<i8"), np.dtype("i1")
BLOCK_ITEMS = 2**19
SPOOL_BYTES = 8 * 2**20


class DamagedDatasetError(InputError):
    """An index and its data do not make a whole dataset."""


class DatasetSummary(Model):
    name: str
    dtype: str
    documents: int
    sequences: int
    tokens: int
    histogram: dict[str, int] = {}
    """Of sequence lengths, by powers of two."""

    @classmethod
    def of_all(cls, name: str, parts: list["DatasetSummary"]) -> "DatasetSummary":
        counts = {key: sum(getattr(part, key) for part in parts) for key in ("documents", "sequences", "tokens")}
        by_bits: Counter[int] = Counter()
        for part in parts:
            by_bits.update({int(span.partition("-")[0]).bit_length(): times for span, times in part.histogram.items()})
        return cls(name=name, dtype=parts[0].dtype, **counts, histogram=length_histogram(by_bits))


def counts_in_files(dataset: DatasetSummary, files: Mapping[str, OutputFile]) -> Counts:
    """What the dataset holds, once the sizes of its two files bear that out."""
    data_bytes, index_bytes = (files[dataset.name + suffix].size_bytes for suffix in (".bin", ".idx"))
    modes = index_bytes - INDEX_HEADER.itemsize - BOUNDARY.itemsize * (dataset.documents + 1)
    modes -= (LENGTH.itemsize + START.itemsize) * dataset.sequences
    if data_bytes != dataset.tokens * np.dtype(dataset.dtype).itemsize or modes not in (0, dataset.sequences):
        raise AccountingError(
            f"{dataset.name}: files of {data_bytes:,} and {index_bytes:,} bytes cannot hold its "
            f"{dataset.tokens:,} tokens in {dataset.documents:,} documents."
        )
    return dataset.model_dump(include={"documents", "sequences", "tokens"})


def counts_of(name: str, counts: Counts) -> Counts:
    """Named for the accounts."""
    return {f"{what} of {name}": number for what, number in counts.items()}


def length_histogram(by_bits: Counter[int]) -> dict[str, int]:
    """From how many lengths have each number of bits."""
    return {
        f"{2**bits // 2}-{2**bits - 1}" if bits > 1 else str(bits): by_bits[bits]
        for bits in range(min(by_bits, default=0), max(by_bits, default=-1) + 1)
    }


def spool() -> IO[bytes]:
    """A buffer that moves to a temporary file once it is large."""
    return SpooledTemporaryFile(SPOOL_BYTES)


def _read_blocks(file: IO[bytes], offset: int, dtype: np.dtype[Any], count: int) -> Iterator[Array]:
    for done in range(0, count, BLOCK_ITEMS):
        file.seek(offset + done * dtype.itemsize)
        yield np.frombuffer(file.read(min(BLOCK_ITEMS, count - done) * dtype.itemsize), dtype)


def _starts(lengths: Iterator[Array], token_size_bytes: int) -> Iterator[Array]:
    start = 0
    for block in lengths:
        # Widen first: three sequences of 2**29 two-byte tokens already overflow int32.
        sizes = block.astype(START) * token_size_bytes
        ends = start + np.cumsum(sizes)
        yield ends - sizes
        start = int(ends[-1])


class Index:
    """An open index whose header fits its size."""

    def __init__(self, file: IO[bytes], uri: str) -> None:
        self._file, self.uri = file, uri
        size_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        head = file.read(INDEX_HEADER.itemsize)
        if len(head) < INDEX_HEADER.itemsize or not head.startswith(MAGIC):
            raise self._damaged("it does not start as a Megatron index does")
        _, version, code, self.sequence_count, boundaries = np.frombuffer(head, INDEX_HEADER)[0].item()
        if version != 1 or code not in DTYPES or boundaries < 1:
            raise self._damaged(f"its header is invalid (version {version}, dtype code {code})")
        self.dtype: np.dtype[Any] = DTYPES[code]
        self.document_count: int = boundaries - 1
        self._starts_at = INDEX_HEADER.itemsize + self.sequence_count * LENGTH.itemsize
        self._boundaries_at = self._starts_at + self.sequence_count * START.itemsize
        self._modes_at = self._boundaries_at + boundaries * BOUNDARY.itemsize
        if size_bytes not in (self._modes_at, self._modes_at + self.sequence_count):
            raise self._damaged(f"it has {size_bytes:,} bytes, but its header calls for {self._modes_at:,}")
        self.is_multimodal: bool = size_bytes > self._modes_at

    def _damaged(self, how: str) -> DamagedDatasetError:
        return DamagedDatasetError(f"{self.uri} is damaged: {how}. Copy or build it again.")

    def lengths(self) -> Iterator[Array]:
        return _read_blocks(self._file, INDEX_HEADER.itemsize, LENGTH, self.sequence_count)

    def boundaries(self) -> Iterator[Array]:
        """For each document, the number of sequences up to its end."""
        return _read_blocks(self._file, self._boundaries_at + BOUNDARY.itemsize, BOUNDARY, self.document_count)

    def modes(self) -> Iterator[Array]:
        return _read_blocks(self._file, self._modes_at, MODE, self.sequence_count * self.is_multimodal)

    def tokens(self, data: IO[bytes]) -> Iterator[Array]:
        return _read_blocks(data, 0, self.dtype, data.seek(0, io.SEEK_END) // self.dtype.itemsize)

    def sequence_at(self, token: int) -> int:
        """The sequence that holds the token at this place in the data."""
        starts = _read_blocks(self._file, self._starts_at, START, self.sequence_count)
        return sum(int((block <= token * self.dtype.itemsize).sum()) for block in starts) - 1

    def _item(self, offset: int, dtype: np.dtype[Any], position: int) -> int:
        return int(next(_read_blocks(self._file, offset + position * dtype.itemsize, dtype, 1))[0])

    def read_sequence(self, data: IO[bytes], position: int) -> Array:
        data.seek(self._item(self._starts_at, START, position))
        length = self._item(INDEX_HEADER.itemsize, LENGTH, position)
        return np.frombuffer(data.read(length * self.dtype.itemsize), self.dtype)

    def check(self, data_uri: str) -> int:
        """Fail unless the index agrees with itself and with the size of its data. Returns the token count."""
        tokens = 0
        for block in self.lengths():
            if block.min() < 0:
                raise self._damaged("a sequence has a negative length")
            tokens += int(block.sum(dtype=np.int64))
        stored = _read_blocks(self._file, self._starts_at, START, self.sequence_count)
        if not all(map(np.array_equal, stored, _starts(self.lengths(), self.dtype.itemsize))):
            raise self._damaged("its offsets do not follow from its lengths")
        last = self._item(self._boundaries_at, BOUNDARY, 0)
        is_ordered = last == 0
        for block in self.boundaries():
            is_ordered = is_ordered and bool((np.diff(block, prepend=last) >= 0).all())
            last = int(block[-1])
        if not is_ordered or last != self.sequence_count:
            raise self._damaged("its documents do not cover its sequences in order")
        data = storage.stat(data_uri)
        if data is None or data.size_bytes != tokens * self.dtype.itemsize:
            found = f"has {data.size_bytes:,} bytes" if data else "is missing"
            raise DamagedDatasetError(
                f"{data_uri} {found}, but its index calls for {tokens * self.dtype.itemsize:,} bytes. "
                "Copy or build it again."
            )
        return tokens


@contextmanager
def open_index(prefix: str) -> Iterator[Index]:
    if not storage.stat(uri := f"{prefix}.idx"):
        raise DamagedDatasetError(f"{uri} is missing, and {storage.name(prefix)}.bin is of no use without it.")
    with storage.open_file(uri) as file:
        yield Index(file, uri)


class IndexBuilder(ExitStack):
    """Collects an index, on disk once it is large, since its header needs the final counts."""

    def __init__(self, dtype: DTypeLike) -> None:
        super().__init__()
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._sequences = self._documents = self._tokens = 0
        self._by_bits: Counter[int] = Counter()
        self._lengths, self._boundaries, self._modes = (self.enter_context(spool()) for _ in range(3))

    def __enter__(self) -> Self:
        return self

    def add(self, lengths: Array, sequences_per_document: Array) -> None:
        self._add_boundaries(np.cumsum(sequences_per_document))
        self._add_lengths(lengths)

    def add_index(self, index: Index) -> None:
        for block in index.boundaries():
            self._add_boundaries(block)
        for block in index.lengths():
            self._add_lengths(block)
        for block in index.modes():
            self._modes.write(block.tobytes())

    def _add_boundaries(self, boundaries: Array) -> None:
        self._boundaries.write((boundaries.astype(BOUNDARY) + self._sequences).tobytes())
        self._documents += len(boundaries)

    def _add_lengths(self, lengths: Array) -> None:
        if lengths.max(initial=0) > np.iinfo(LENGTH).max:
            raise InputError("A sequence has 2**31 tokens or more, which an index cannot hold. Split that text.")
        self._lengths.write(lengths.astype(LENGTH).tobytes())
        self._sequences += len(lengths)
        self._by_bits += Counter(dict(enumerate(np.bincount(np.frexp(lengths.astype(float))[1]).tolist())))
        self._tokens += int(lengths.sum(dtype=np.int64))

    def write_to(self, writer: storage.Writer) -> None:
        code = next(code for code, dtype in DTYPES.items() if dtype == self.dtype)
        writer.write(np.array((MAGIC, 1, code, self._sequences, self._documents + 1), INDEX_HEADER).tobytes())
        for blocks in (
            _read_blocks(self._lengths, 0, LENGTH, self._sequences),
            _starts(_read_blocks(self._lengths, 0, LENGTH, self._sequences), self.dtype.itemsize),
            [np.zeros(1, BOUNDARY)],
            _read_blocks(self._boundaries, 0, BOUNDARY, self._documents),
            _read_blocks(self._modes, 0, MODE, self._modes.tell()),
        ):
            for block in blocks:
                writer.write(block.data)

    def summary(self, name: str) -> DatasetSummary:
        return DatasetSummary(
            name=name,
            dtype=self.dtype.name,
            documents=self._documents,
            sequences=self._sequences,
            tokens=self._tokens,
            histogram=length_histogram(self._by_bits),
        )
