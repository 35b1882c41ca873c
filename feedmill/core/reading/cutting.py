"""Cutting files into subsets at record ends, and reading a subset while hashing it.

Cuts lie at multiples of the subset size, moved forward to the next record's start. So they depend on
nothing that comes later in the file, and an appended tail moves none of them.
"""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from itertools import pairwise
from typing import Any, BinaryIO

from typing_extensions import Buffer

from feedmill.core import limits, progress, storage
from feedmill.core.errors import InputError, first_line
from feedmill.core.hashing import content_hasher, hash_blocks, key_of
from feedmill.core.reading.compressions import compression_of, open_compressed, refuse_archive, refuse_misnamed
from feedmill.core.settings import Model
from feedmill.core.storage import BLOCK_BYTES, FileInfo
from feedmill.core.storage.cached_range import CachedRange

HEAD_BYTES = 2**16
MOST_HELD_BYTES = 2**28


class Cut(StrEnum):
    LINES = "lines"
    """The lines that start in the byte range. The reader finds their ends, so planning reads nothing."""
    BYTES = "bytes"
    """Exactly the byte range."""
    ROW_GROUPS = "row_groups"


class Subset(Model):
    file: FileInfo
    cut: Cut
    start: int
    end: int
    """A byte range, or a range of Parquet row groups."""
    size_bytes: int
    layout: dict[str, Any]
    """What a parser needs beside the bytes, such as the format and a CSV file's header."""
    content_hash: str | None = None
    """Known when an earlier run hashed this part of this version of the file."""

    @property
    def name(self) -> str:
        return storage.name(self.file.uri) + (f"@{self.start}" if self.start else "")

    def identity(self, content_hash: str) -> str:
        """All that a parser gets to see. A file's start is special: it may hold a BOM or a header."""
        return key_of(content_hash, self.layout, self.start == 0, compression_of(self.file.uri))


def cut_at(file: FileInfo, cut: Cut, starts: list[int], layout: dict[str, Any]) -> list[Subset]:
    return [
        Subset(file=file, cut=cut, start=start, end=end, size_bytes=end - start, layout=layout)
        for start, end in pairwise([*starts, file.size_bytes])
    ]


def whole_file(file: FileInfo, layout: dict[str, Any]) -> list[Subset]:
    if compression_of(file.uri) and not file.size_bytes:
        raise InputError(f"{file.uri} has 0 bytes, which no compressed file has. Copy it again.")
    return cut_at(file, Cut.BYTES, [0], layout)


def cut_lines(file: FileInfo, subset_bytes: int, layout: dict[str, Any]) -> list[Subset]:
    if compression_of(file.uri):
        return whole_file(file, layout)
    return cut_at(file, Cut.LINES, [0, *range(subset_bytes, file.size_bytes, subset_bytes)], layout)


def read_head(uri: str) -> bytes:
    """A file's first bytes, up to a line end if one is near."""
    with storage.open_file(uri) as file, decompressed(uri, file) as stream:
        head = stream.read(HEAD_BYTES) + stream.readline(16 * HEAD_BYTES)
    refuse_misnamed(uri, head)
    return head


def is_parquet(uri: str) -> bool:
    """By its first bytes, since a name such as `a.parquet.gzip` tells only how its pages are compressed."""
    return storage.read_start(uri, 4) == b"PAR1" or uri.lower().endswith(".parquet")


def line_in_file(subset: Subset, line_in_subset: int) -> int:
    """For an error that ends the subset's work, so that no receipt will tell."""
    skips_a_line = subset.cut is Cut.LINES and subset.start > 0  # the one that holds the byte before its start
    before = storage.read_blocks(subset.file.uri, 0, subset.start - skips_a_line)
    return line_in_subset + skips_a_line + sum(block.count(b"\n") for block in before)


@contextmanager
def open_parquet(uri: str, file: Any = None) -> Iterator[Any]:
    import pyarrow.parquet

    with nullcontext(file) if file else storage.open_file(uri) as file, unreadable_as("Parquet", uri):
        yield pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)


@contextmanager
def unreadable_as(kind: str, uri: str) -> Iterator[None]:
    """Blame the file for whatever Arrow cannot decode."""
    import pyarrow

    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{uri}: a text column holds bytes that are not UTF-8. Write the file again.") from error
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(
            f"{uri}: cannot be read as {kind} ({first_line(error)}). It may be cut short: copy it again."
        ) from error


def _columns(row_group: Any) -> list[Any]:
    return [row_group.column(index) for index in range(row_group.num_columns)]


def cut_parquet(file: FileInfo, subset_bytes: int, layout: dict[str, Any]) -> list[Subset]:
    with open_parquet(file.uri) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    subsets, start, size_bytes = [], 0, 0
    for end, group in enumerate(groups, 1):
        size_bytes += group.total_byte_size
        if size_bytes >= subset_bytes or end == len(groups):
            subset = Subset(file=file, cut=Cut.ROW_GROUPS, start=start, end=end, size_bytes=size_bytes, layout=layout)
            subsets.append(subset)
            start, size_bytes = end, 0
    return subsets


def _line_blocks(subset: Subset) -> Generator[bytes, None, None]:
    with storage.open_file(subset.file.uri) as file:
        if subset.start:
            file.seek(subset.start - 1)
            file.readline(subset.end - subset.start + 1)
        block = b"\n"
        while more := file.read(min(BLOCK_BYTES, subset.end - file.tell())):
            yield (block := more)
        while block and not block.endswith(b"\n"):
            yield (block := file.readline(BLOCK_BYTES))


def _spans(parquet: Any, subset: Subset) -> Iterator[tuple[Any, int, int]]:
    """Each column of each of the subset's row groups, with its bytes' place."""
    for group in map(parquet.metadata.row_group, range(subset.start, subset.end)):
        for column in _columns(group):
            start = min(filter(None, [column.dictionary_page_offset, column.data_page_offset]), default=0)
            yield column, start, start + column.total_compressed_size


def _row_group_blocks(subset: Subset, held: CachedRange | None) -> Generator[bytes, None, None]:
    with nullcontext(held) if held else storage.open_file(subset.file.uri) as file:
        with open_parquet(subset.file.uri, file) as parquet:
            yield parquet.schema_arrow.remove_metadata().serialize().to_pybytes()
            spans = list(_spans(parquet, subset))
        for column, start, end in spans:
            yield f"{column.compression} {column.num_values}".encode()
            file.seek(start)
            for done in range(start, end, BLOCK_BYTES):
                yield file.read(min(BLOCK_BYTES, end - done))


def _blocks(subset: Subset, held: CachedRange | None = None) -> Generator[bytes, None, None]:
    if subset.cut is Cut.LINES:
        yield from _line_blocks(subset)
    elif subset.cut is Cut.ROW_GROUPS:
        yield from _row_group_blocks(subset, held)
    else:
        yield from storage.read_blocks(subset.file.uri, subset.start, subset.end)


def hash_content(subset: Subset) -> str:
    def watched() -> Iterator[bytes]:
        for block in _blocks(subset):
            progress.check()
            yield block

    return hash_blocks(watched(), content_hasher())


class SubsetReader(io.RawIOBase):
    """A subset's bytes, hashed on their way to the parser."""

    def __init__(self, subset: Subset) -> None:
        self.subset = subset
        self._blocks = _blocks(subset)
        self._hasher = content_hasher()
        self._rest = memoryview(b"")
        self._unreported_bytes = subset.size_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if not self._rest:
            self._rest = memoryview(self._next_block())
        target = memoryview(buffer).cast("B")
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def _next_block(self) -> bytes:
        block = next(filter(None, self._blocks), b"")
        self._hasher.update(block)
        reported = min(len(block), self._unreported_bytes) if block else self._unreported_bytes
        self._unreported_bytes -= reported
        progress.advance(reported)
        return block

    @contextmanager
    def stream(self, has_lines: bool = True) -> Iterator[BinaryIO]:
        """The bytes, decompressed."""
        with decompressed(self.subset.file.uri, self, has_lines) as stream:
            yield stream

    @contextmanager
    def parquet(self) -> Iterator[Any]:
        """Arrow and the hash each go through the row groups. From S3 they are fetched once for both, if they fit."""
        uri = self.subset.file.uri
        with open_parquet(uri) as parquet:
            places = [place for _, *span in _spans(parquet, self.subset) for place in span] or [0]
            start, end = min(places), max(places)
            if storage.is_local(uri) or end - start > MOST_HELD_BYTES:
                yield parquet
                return
        self._blocks = _blocks(self.subset, held := CachedRange(storage.open_file(uri), start, end))
        with open_parquet(uri, held) as parquet:
            yield parquet

    @property
    def read_bytes(self) -> int:
        return self.subset.size_bytes - self._unreported_bytes

    def content_hash(self) -> str:
        """The hash of the whole subset: what was parsed, and whatever the parser left unread."""
        while self._next_block():
            pass
        return self._hasher.hexdigest()

    def close(self) -> None:
        """Stay open: a parser closes its stream before the hash is asked for."""


@contextmanager
def decompressed(uri: str, raw: Any, has_lines: bool = False) -> Iterator[BinaryIO]:
    refuse_archive(uri)
    with open_compressed(uri, raw) if compression_of(uri) else nullcontext(raw) as plain:
        yield io.BufferedReader(limits.ShortLines(plain, uri) if has_lines else plain, 2**18)
