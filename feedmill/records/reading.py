"""Reading TFRecords from any writer: plain, gzip or zlib, with both CRCs checked."""

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO, cast

import google_crc32c

from feedmill.core import storage
from feedmill.core.errors import InputError, MissingFileError
from feedmill.core.limits import MOST_TFRECORD_BYTES
from feedmill.core.report.summaries import count, size
from feedmill.core.settings import Model
from feedmill.core.wire import mask_crc, read_fields, read_varint
from feedmill.records.wire import FOOTER, HEADER

SHOWN_VALUES = 32
LIST_KINDS = {1: "bytes", 2: "float32", 3: "int64"}


class DamagedRecordsError(InputError):
    """A TFRecord file is cut short or changed."""


def _is_header(head: bytes) -> bool:
    stated = int.from_bytes(head[8:], "little")
    return len(head) == HEADER.itemsize and mask_crc(google_crc32c.value(head[:8])) == stated


class _ZlibReader(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stream = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._stream.eof:
            source = self._stream.unconsumed_tail or self._file.read(2**16)
            if data := self._stream.decompress(source, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not source:
                raise EOFError("the compressed stream is cut short")
        if self._stream.unused_data or self._file.read(1):
            raise EOFError("more follows the zlib stream, which TensorFlow would silently skip")
        return 0


@contextmanager
def _open(uri: str) -> Iterator[tuple[BinaryIO, str]]:
    with io.BufferedReader(cast(Any, storage.open_file(uri)), storage.BLOCK_BYTES) as file:
        head = file.peek(HEADER.itemsize)[: HEADER.itemsize]
        if _is_header(head) or len(head) < 2:
            yield file, "none"
        elif head.startswith(b"\x1f\x8b"):
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)), "gzip"
        elif head[0] == 0x78 and int.from_bytes(head[:2], "big") % 31 == 0:
            yield io.BufferedReader(_ZlibReader(file)), "zlib"
        else:
            yield file, "none"


def _read_up_to(stream: BinaryIO, size: int) -> bytes:
    """In blocks, so that a false length costs no more memory than the file has bytes."""
    blocks = []
    while size and (block := stream.read(min(size, storage.BLOCK_BYTES))):
        blocks.append(block)
        size -= len(block)
    return b"".join(blocks)


def read_payloads(uri: str) -> Iterator[bytes]:
    with _open(uri) as (stream, compression):
        offset = number = 0

        def damaged(how: str) -> DamagedRecordsError:
            where = f"byte {offset}" + ("" if compression == "none" else " of its uncompressed content")
            return DamagedRecordsError(f"{uri} is damaged at {where}, in record {number}: {how}.")

        try:
            while head := stream.read(HEADER.itemsize):
                if not _is_header(head):
                    raise damaged("the length's CRC is wrong" if len(head) == HEADER.itemsize else "it is cut short")
                length = int.from_bytes(head[:8], "little")
                if length > MOST_TFRECORD_BYTES:
                    raise damaged(f"it claims {length:,} bytes, past the limit of 2 GiB")
                payload, crc = _read_up_to(stream, length), stream.read(FOOTER.itemsize)
                if len(crc) < FOOTER.itemsize:
                    raise damaged("it is cut short")
                if mask_crc(google_crc32c.value(payload)) != int.from_bytes(crc, "little"):
                    raise damaged("the payload's CRC is wrong")
                yield payload
                offset, number = offset + HEADER.itemsize + length + FOOTER.itemsize, number + 1
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged(str(error)) from error


def _values(kind: str, message: bytes) -> list[Any]:
    parts = [part for _, part in read_fields(message, 1)]
    if kind == "bytes":
        return [part.decode("utf-8", "backslashreplace") for part in parts]
    data, numbers, at = b"".join(parts), [], 0  # packed or not, the values' bytes are the same
    if kind == "float32":
        return [number for (number,) in struct.iter_unpack("<f", data)]
    while at < len(data):
        number, at = read_varint(data, at)
        numbers.append((number + 2**63) % 2**64 - 2**63)
    return numbers


def decode_example(payload: bytes) -> dict[str, tuple[str, list[Any]]] | None:
    """Each feature's kind and values, or None if this is no `tf.train.Example`."""
    features = {}
    try:
        for _, entry in (entry for _, message in read_fields(payload, 1) for entry in read_fields(message, 1)):
            parts = dict(read_fields(entry))
            number, message = next(read_fields(parts.get(2, b"")), (1, b""))
            features[parts.get(1, b"").decode()] = LIST_KINDS[number], _values(LIST_KINDS[number], message)
    except (ValueError, KeyError, struct.error):
        return None
    return features


class ShownFeature(Model):
    dtype: str
    count: int
    values: list[str]
    """The first ones, as text, since JSON has no NaN."""


class RecordsInspection(Model):
    name: str
    compression: str
    records: int
    payload_bytes: int | None
    """Unknown for a compressed file that was not read to its end."""
    samples: list[dict[str, ShownFeature] | None]

    def lines(self) -> Iterator[str]:
        compression = "" if self.compression == "none" else f", {self.compression}"
        payload = "" if self.payload_bytes is None else f", {size(self.payload_bytes)}"
        yield f"{self.name}: {count(self.records, 'record')}{payload}{compression}"
        for number, features in enumerate(self.samples):
            yield f"  record {number}{': not a tf.train.Example' if features is None else ''}"
            for name, feature in (features or {}).items():
                more = ", ..." if feature.count > len(feature.values) else ""
                yield f"    {name}: {feature.dtype} x {feature.count:,} [{', '.join(feature.values)}{more}]"


def _show(payload: bytes) -> dict[str, ShownFeature] | None:
    if (features := decode_example(payload)) is None:
        return None
    return {
        name: ShownFeature(
            dtype=kind,
            count=len(values),
            values=[f"{value:.8g}" if kind == "float32" else f"{value!r:.200}" for value in values[:SHOWN_VALUES]],
        )
        for name, (kind, values) in sorted(features.items())
    }


def inspect_records(uri: str, samples: int, listed_records: int | None = None) -> RecordsInspection:
    """With a manifest's count of records, only the samples are read."""
    records, size_bytes, shown = 0, 0, []
    for records, payload in enumerate(islice(read_payloads(uri), None if listed_records is None else samples), 1):
        size_bytes += len(payload)
        if records <= samples:
            shown.append(_show(payload))
    with _open(uri) as (_, compression):
        found = RecordsInspection(
            name=uri, compression=compression, records=records, payload_bytes=size_bytes, samples=shown
        )
    if listed_records is None:
        return found
    file, framing = storage.stat(uri), listed_records * (HEADER.itemsize + FOOTER.itemsize)
    payload_bytes = file.size_bytes - framing if file and compression == "none" else None
    return found.model_copy(update={"records": listed_records, "payload_bytes": payload_bytes})


def records_problem(uri: str) -> str | None:
    try:
        inspect_records(uri, samples=0)
    except (DamagedRecordsError, MissingFileError) as error:
        return str(error)
    return None
