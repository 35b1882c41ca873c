"""Writing TFRecords of `tf.train.Example`, many at a time, with the bytes of TensorFlow's deterministic serializer.

A record is its payload's length (uint64), that length's masked CRC32C, the payload, and the payload's masked CRC32C.
Each record is laid out as one row of a byte matrix, in which every varint has the room that the batch's largest
needs. One selection of the bytes in use then gives the file's content.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise, starmap

import google_crc32c
import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.wire import mask_crc

HEADER = np.dtype([("length", "<u8"), ("crc", "<u4")])
FOOTER = np.dtype("<u4")
WORD_BYTES = 8
# The tags of length-delimited protobuf fields 1, 2 and 3.
FIELD_1, FIELD_2, FIELD_3 = b"\x0a", b"\x12", b"\x1a"


@dataclass(frozen=True)
class _Span:
    """Some columns of the byte matrix."""

    data: Array
    is_used: Array | bool
    sizes: Array | int


def _fixed(data: bytes) -> _Span:
    return _Span(np.frombuffer(data, np.uint8)[None], True, len(data))


def _spread(numbers: Array, width: int) -> tuple[Array, Array]:
    """Each number's first `width` varint bytes in one word of its own type, and a word with a 1 in each used byte."""
    data, is_used = numbers & 127, np.ones_like(numbers)
    for place in range(1, width + 1):
        if 7 * place < 8 * numbers.itemsize:
            rest = numbers >> 7 * place
            goes_on = np.minimum(rest, 1)
            data |= goes_on << 8 * place - 1
            if place < width:
                data |= (rest & 127) << 8 * place
                is_used |= goes_on << 8 * place
    return data, is_used


def _varints(values: Array) -> _Span:
    """Of a matrix with a row for each record. A negative number takes ten bytes."""
    unsigned = values if values.dtype.kind == "u" else values.astype(np.int64, copy=False).view(np.uint64)
    width = max(1, -(-int(unsigned.max()).bit_length() // 7))
    if width > WORD_BYTES:
        unsigned = np.ascontiguousarray(unsigned)
        # The first eight bytes fill one word, and the other two go in a second.
        words = [_spread(unsigned, WORD_BYTES), _spread(unsigned >> 7 * WORD_BYTES, WORD_BYTES)]
        data, is_used = (np.stack(parts, axis=-1) for parts in zip(*words, strict=True))
        is_used[..., 1] &= ~(unsigned < 2 ** (7 * WORD_BYTES)).astype(np.uint64)
    else:
        data, is_used = _spread(unsigned.astype(f"<u{1 << (width - 1).bit_length()}", order="C"), width)
    data, is_used = data.view(np.uint8).reshape(len(values), -1), is_used.reshape(len(values), -1)
    if (is_used == is_used[0]).all():  # as it often is, since a slot's ids lie close together
        places = np.flatnonzero(is_used[0].view(bool))
        return _Span(data.take(places, axis=1), True, len(places))
    return _Span(data, is_used.view(bool), np.bitwise_count(is_used).sum(axis=1, dtype=np.int64))


def _size(spans: list[_Span]) -> Array:
    sizes = np.atleast_1d(sum(sorted((span.sizes for span in spans), key=np.size)))
    return sizes[:1] if (sizes == sizes[0]).all() else sizes


def _field(tag: bytes, content: list[_Span]) -> list[_Span]:
    return [_fixed(tag), _varints(_size(content)[:, None]), *content]


def _texts(values: Array) -> _Span:
    """Each as a field of its own. NumPy pads them with NULs."""
    data, lengths = np.ascontiguousarray(values).view(np.uint8).reshape(*values.shape, -1), np.strings.str_len(values)
    goes_on = lengths > 127  # no text needs a third byte for its length
    heads = np.stack([np.full_like(lengths, FIELD_1[0]), lengths & 127 | goes_on << 7, lengths >> 7], axis=-1)
    is_used = np.concatenate(
        [np.arange(3) < 2 + goes_on[..., None], np.arange(data.shape[-1]) < lengths[..., None]], axis=-1
    )
    data = np.concatenate([heads.astype(np.uint8), data], axis=-1)
    return _Span(data.reshape(len(values), -1), is_used.reshape(len(values), -1), is_used.sum(axis=(1, 2)))


def _entry(name: str, values: Array) -> list[_Span]:
    if values.dtype.kind == "f":
        data = np.ascontiguousarray(values, "<f4").view(np.uint8)
        feature = _field(FIELD_2, _field(FIELD_1, [_Span(data, True, data.shape[1])]))
    elif values.dtype.kind == "S":
        feature = _field(FIELD_1, [_texts(values)])
    else:
        feature = _field(FIELD_3, _field(FIELD_1, [_varints(values)]))
    return _field(FIELD_1, _field(FIELD_1, [_fixed(name.encode())]) + _field(FIELD_2, feature))


def _masked(crcs: Iterable[int], count: int) -> Array:
    return np.asarray(mask_crc(np.fromiter(crcs, np.int64, count)), FOOTER)


def _headers(lengths: Array) -> Array:
    distinct, places = np.unique(lengths, return_inverse=True)
    headers = np.empty(len(distinct), HEADER)
    crcs = (google_crc32c.value(length.to_bytes(8, "little")) for length in distinct.tolist())
    headers["length"], headers["crc"] = distinct, _masked(crcs, len(distinct))
    return np.asarray(headers.view(np.uint8).reshape(-1, HEADER.itemsize)[places])


def _with_footers(matrix: Array) -> Array:
    """Of records that fill their rows."""
    layout = f"{HEADER.itemsize}x{matrix.shape[1] - HEADER.itemsize - FOOTER.itemsize}s{FOOTER.itemsize}x"
    crcs = starmap(google_crc32c.value, struct.iter_unpack(layout, matrix.data.cast("B")))
    matrix[:, -FOOTER.itemsize :].view(FOOTER)[:, 0] = _masked(crcs, len(matrix))
    return matrix.ravel()


def _with_footers_at(records: Array, lengths: Array) -> Array:
    ends = np.cumsum(lengths + HEADER.itemsize + FOOTER.itemsize) - FOOTER.itemsize
    payloads = map(records.tobytes().__getitem__, map(slice, (ends - lengths).tolist(), ends.tolist()))
    crcs = _masked(map(google_crc32c.value, payloads), len(ends))
    records[ends[:, None] + np.arange(FOOTER.itemsize)] = crcs.view(np.uint8).reshape(len(ends), -1)
    return records


def _lay_out(parts: list[Array | bool], places: list[slice], count: int, dtype: type) -> Array:
    """What all records have alike is laid out once, since each copy of a few columns costs a pass over the rows."""
    is_alike = [isinstance(part, bool) or len(part) == 1 for part in parts]
    row: Array = np.zeros((1, places[-1].stop), dtype)
    for part, columns in compress(zip(parts, places, strict=True), is_alike):
        row[:, columns] = part
    matrix = row.repeat(count, axis=0)
    for part, columns, is_done in zip(parts, places, is_alike, strict=True):
        if not is_done:
            matrix[:, columns] = part
    return matrix


def encode_records(features: dict[str, Array]) -> Array:
    """A record for each row of these matrices, none of which is empty. Entries keep the order given."""
    count = len(next(iter(features.values())))
    payload = _field(FIELD_1, [span for name, values in features.items() for span in _entry(name, values)])
    lengths = _size(payload)
    spans = [_Span(_headers(lengths), True, HEADER.itemsize), *payload, _fixed(bytes(FOOTER.itemsize))]
    places = [slice(*ends) for ends in pairwise(accumulate([0, *(span.data.shape[1] for span in spans)]))]
    matrix = _lay_out([span.data for span in spans], places, count, np.uint8)
    if all(span.is_used is True for span in spans):
        return _with_footers(matrix)
    is_used = _lay_out([span.is_used for span in spans], places, count, bool)
    return _with_footers_at(matrix[is_used], np.broadcast_to(lengths, count))
