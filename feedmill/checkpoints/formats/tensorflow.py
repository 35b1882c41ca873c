"""A TensorFlow checkpoint, read without TensorFlow, which would load each tensor whole.

Its `.index` is an uncompressed LevelDB table. That maps each tensor's name to a protobuf message with its type, its
shape, and its place in a data file or else its slices.
"""

import re
from collections.abc import Iterator

import google_crc32c

from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.formats.tensors import is_table, need_bytes, parsing, table_of, tiled, warn_of_others
from feedmill.checkpoints.slots import FLOATS, STORED, Piece, Slot
from feedmill.checkpoints.tables import EMBEDDING, Tables
from feedmill.core import storage
from feedmill.core.storage import FileInfo
from feedmill.core.wire import mask_crc, read_fields, read_varint

FOOTER_BYTES, MAGIC = 48, bytes.fromhex("57fb808b247547db")
TYPES = {1: "float32", 19: "float16", 14: "bfloat16", 9: "int64", 3: "int32"}
TYPE, SHAPE, SHARD, OFFSET, SIZE, SLICES = 1, 2, 3, 4, 5, 7
_VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"
_STATE = re.compile(r"(.+)/\.OPTIMIZER_SLOT/(?:.*/)?([^/]+)")
_HASH_TABLE = re.compile(r"(.+?)(?:(?:/\d+)?/\.ATTRIBUTES/table|_mht_\d+of\d+)?-keys")


def _block(data: bytes, handle: bytes, at: int = 0) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as the length that it shares with the one before, and its rest."""
    start, at = read_varint(handle, at)
    end = start + read_varint(handle, at)[0]
    if data[end] or mask_crc(google_crc32c.value(data[start : end + 1])) != int.from_bytes(
        data[end + 1 : end + 5], "little"
    ):
        raise ValueError("a block is damaged or compressed")
    key, at, end = b"", start, end - 4 * (1 + int.from_bytes(data[end - 4 : end], "little"))
    while at < end:
        shared, at = read_varint(data, at)
        own, at = read_varint(data, at)
        size, at = read_varint(data, at)
        key, at = key[:shared] + data[at : at + own], at + own + size
        yield key, data[at - size : at]


def _entries(index: FileInfo) -> dict[bytes, bytes]:
    if not (data := storage.read_bytes(index.uri)).endswith(MAGIC):
        raise UnreadableError("short_data", index.uri, "it does not end as a TensorFlow checkpoint's index does")
    footer = data[-FOOTER_BYTES:]
    handles = _block(data, footer, read_varint(footer, read_varint(footer, 0)[1])[1])
    return {key: value for _, handle in handles for key, value in _block(data, handle)}


def _number(message: bytes, field: int, default: int = 0) -> int:
    return next((read_varint(value, 0)[0] for _, value in read_fields(message, field)), default)


def _ordered(number: int) -> bytes:
    """As TensorFlow writes a signed number into a key: its length in leading ones, so that keys sort."""
    size = max(number, ~number).bit_length() // 7 + 1
    return int(number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")


class _Checkpoint:
    def __init__(self, index: FileInfo, data_files: list[FileInfo]) -> None:
        self._entries, by_uri = _entries(index), {file.uri: file for file in data_files}
        if _number(header := self._entries.pop(b""), 2):
            raise ValueError("it is big-endian")
        self._shards = []
        for shard in range(count := _number(header, 1)):
            if (uri := f"{index.uri.removesuffix('index')}data-{shard:05}-of-{count:05}") not in by_uri:
                raise UnreadableError("missing_file", uri, "it is missing")
            self._shards.append(by_uri[uri])
        for entry in self._entries.values():
            need_bytes(self._shards[_number(entry, SHARD)], _number(entry, OFFSET) + _number(entry, SIZE))
        named = {key.decode(): entry for key, entry in self._entries.items() if key[0]}  # a slice's key starts with 0
        self.types = {name: TYPES.get(_number(entry, TYPE), "") for name, entry in named.items()}
        self.shapes = {
            name: tuple(_number(dim, 1) for _, shape in read_fields(entry, SHAPE) for _, dim in read_fields(shape, 2))
            for name, entry in named.items()
        }

    def _piece(self, name: str, key: bytes, extents: list[tuple[int, int]]) -> Piece:
        spans = [
            (start, size if length < 0 else length)
            for (start, length), size in zip(extents, self.shapes[name], strict=True)
        ]
        entry, ((row, rows), (column, columns), *_) = self._entries[key], [*spans, (0, 1)]
        if _number(entry, SIZE) != rows * columns * STORED[self.types[name]].itemsize:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        return Piece(self._shards[_number(entry, SHARD)], _number(entry, OFFSET), rows, columns, row, column)

    def slot(self, name: str) -> Slot:
        shape, pieces = self.shapes[name], []
        for _, message in read_fields(self._entries[name.encode()], SLICES):
            extents = [(_number(extent, 1), _number(extent, 2, -1)) for _, extent in read_fields(message, 1)]
            ends = b"".join(_ordered(number) for extent in extents for number in extent)
            pieces.append(self._piece(name, b"\0%s\0\1\1%c%s" % (name.encode(), len(shape), ends), extents))
        return tiled(
            name, shape, self.types[name], pieces or [self._piece(name, name.encode(), [(0, -1)] * len(shape))]
        )


def _hash_tables(checkpoint: _Checkpoint) -> dict[str, list[tuple[str, str]]]:
    """For each, the tensors with the keys and the values of each of its shards."""
    shapes, types, tables = checkpoint.shapes, checkpoint.types, dict[str, list[tuple[str, str]]]()
    for found in filter(None, map(_HASH_TABLE.fullmatch, shapes)):
        keys, values = found[0], found[0].removesuffix("keys") + "values"
        fits = types.get(values) in FLOATS and len(shapes[values]) < 3 and shapes[values][:1] == shapes[keys]
        if fits and shapes[keys] and types[keys].startswith("int"):
            tables.setdefault(found[1], []).append((keys, values))
    return tables


def read(files: list[FileInfo], found: Findings) -> Tables:
    (index, *data_files), tables = files, Tables()
    with parsing(index, "index of a TensorFlow checkpoint"):
        checkpoint = _Checkpoint(index, data_files)
        rest = dict(checkpoint.shapes)
        for name, shards in _hash_tables(checkpoint).items():
            keys, values = ([checkpoint.slot(shard[place]) for shard in shards] for place in (0, 1))
            if any(len({(part.dim, part.dtype) for part in parts if part.rows}) > 1 for parts in (keys, values)):
                raise ValueError(f"the shards of {name} differ in dim or type")
            tables[name] = table_of(name, {EMBEDDING: Slot.stacked(values)}, [index], Slot.stacked(keys))
            rest = {tensor: shape for tensor, shape in rest.items() if not any(tensor in shard for shard in shards)}
        grouped: dict[str, dict[str, Slot]] = {}
        for tensor in sorted(rest, key=lambda tensor: bool(_STATE.fullmatch(tensor))):
            # The rows of a hash table whose keys cannot be read are in no fixed order.
            if is_table(rest[tensor], checkpoint.types[tensor]) and not tensor.endswith("-values"):
                name, slot = tensor.removesuffix(_VARIABLE), checkpoint.slot(tensor)
                state = _STATE.fullmatch(name)
                own = grouped.get(state[1], {}) if state else {}
                if state and own and state[2] not in own and own[EMBEDDING].rows == slot.rows:
                    own[state[2]] = slot
                else:
                    grouped[name] = {EMBEDDING: slot}
                del rest[tensor]
    warn_of_others(rest, found)
    return dict(sorted((tables | {name: table_of(name, slots, [index]) for name, slots in grouped.items()}).items()))
