"""`torch.distributed.checkpoint`, which TorchRec writes.

`.metadata` is a pickle that lists each tensor's chunks, and the bytes of a `.distcp` file that hold each. Those bytes
are an uncompressed zip file, with a pickle of the chunk's strides and the raw data.
"""

import io
import re
import struct
import zipfile
from contextlib import ExitStack
from typing import Any, BinaryIO

from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.formats.inert_pickles import load_inert
from feedmill.checkpoints.formats.tensors import (
    is_table,
    need_bytes,
    parsing,
    table_of,
    tiled,
    warn_of_others,
    whole_numbers,
)
from feedmill.checkpoints.recognising import METADATA
from feedmill.checkpoints.slots import FLOATS, STORED, Piece, Slot
from feedmill.checkpoints.tables import EMBEDDING, Tables
from feedmill.core import storage
from feedmill.core.storage import FileInfo

STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}
ZIP_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the name and of the extra field, which the data follows."""
_STATE = re.compile(r"(?:.*\.)?state\.(?P<parameter>.+\.weight)\.(?:.*\.)?(?P<slot>[^.]+)")


class _Window(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        self._file.seek(self._start + self._position)
        left = max(0, self._size - self._position)
        self._position += len(data := self._file.read(left if size < 0 else min(size, left)))
        return data


def _sizes(size: Any) -> tuple[int, ...]:
    whole_numbers(*size.arguments[0])
    return tuple(size.arguments[0])


def _locate(window: _Window, sizes: tuple[int, ...], dtype: str) -> tuple[int, int, tuple[int, ...]]:
    """A chunk's first byte in its zip file, the bytes that its storage has from there on, and its strides."""
    try:
        archive = zipfile.ZipFile(window)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("a chunk is compressed")
        (_, kind, key, *_), skipped, shape, strides, *_ = load_inert(archive.read(members["data.pkl"])).arguments
        is_little = "byteorder" not in members or archive.read(members["byteorder"]) == b"little"
        window.seek((data := members[f"data/{key}"]).header_offset)
        start = data.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack(window.read(ZIP_HEADER.size)))
    except (zipfile.BadZipFile, struct.error, EOFError, RuntimeError) as error:
        raise ValueError(error) from error
    whole_numbers(skipped, *strides)
    if (shape, len(strides), kind.name, is_little) != (sizes, len(sizes), STORAGES[dtype], True):
        raise ValueError("a chunk has another shape, type or byte order than the metadata says")
    skipped *= STORED[dtype].itemsize
    return start + skipped, data.file_size - skipped, strides


class _Checkpoint:
    def __init__(self, metadata: FileInfo, files: list[FileInfo], stack: ExitStack) -> None:
        self._metadata, self._files = metadata, {storage.name(file.uri): file for file in files}
        self._stack, self._open = stack, dict[str, BinaryIO]()
        listed = load_inert(storage.read_bytes(metadata.uri)).state
        self._tensors = {name: each.state for name, each in listed["state_dict_metadata"].items() if each.state}
        self._places = {
            (index.state["fqn"], _sizes(index.state["offset"])): place.state
            for index, place in listed["storage_data"].items()
            if index.state["fqn"] in self._tensors
        }
        self.shapes = {name: _sizes(each["size"]) for name, each in self._tensors.items()}
        self.types = {name: each["properties"].state[0].name for name, each in self._tensors.items()}

    def _piece(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Piece:
        place, dtype = self._places[name, offsets], self.types[name]
        if "/" in (path := place["relative_path"]):
            raise ValueError(f"it points to {path!r:.100}, outside its folder")
        if not (file := self._files.get(path)):
            raise UnreadableError(
                "missing_file", storage.join(storage.parent(self._metadata.uri), path), "it is missing"
            )
        whole_numbers(start := place["offset"], length := place["length"])
        need_bytes(file, start + length)
        if path not in self._open:
            self._stack.close()
            self._open = {path: self._stack.enter_context(storage.open_file(file.uri))}
        with parsing(file, "plain chunk of a tensor"):
            first, size_bytes, strides = _locate(_Window(self._open[path], start, length), sizes, dtype)
            (rows, columns, *_), (row, column, *_), (down, across, *_) = (*sizes, 1), (*offsets, 0), (*strides, 1)
            is_plain = (rows == 1 or down == columns) and (columns == 1 or across == 1)
            piece = Piece(file, start + first, rows, columns, row, column, None if is_plain else (down, across))
            if piece.elements * STORED[dtype].itemsize > min(size_bytes, length - first):
                raise ValueError(f"a chunk of {name} has too few bytes")
        return piece

    def slot(self, name: str) -> Slot:
        chunks = [
            (_sizes(each.state["offsets"]), _sizes(each.state["sizes"])) for each in self._tensors[name]["chunks"]
        ]
        pieces = [self._piece(name, offsets, sizes) for offsets, sizes in chunks if all(sizes)]
        return tiled(name, self.shapes[name], self.types[name], pieces)


def _group(checkpoint: _Checkpoint) -> dict[str, dict[str, str]]:
    """For each table, the tensor of each slot. An optimizer's state is a slot of the weight that its name holds."""
    shapes, types = checkpoint.shapes, checkpoint.types
    states = {name: found for name in shapes if (found := _STATE.fullmatch(name))}
    tables = {name: {EMBEDDING: name} for name in shapes if name not in states and is_table(shapes[name], types[name])}
    by_ending: dict[str, list[str]] = {}
    for name in tables:
        for start in range(len(parts := name.split("."))):
            by_ending.setdefault(".".join(parts[start:]), []).append(name)
    for name, state in states.items():
        owners, shape = by_ending.get(state["parameter"], []), shapes[name]
        fits = len(owners) == 1 and len(shape) < 3 and shape[:1] == shapes[owners[0]][:1] and types[name] in FLOATS
        if fits and state["slot"] not in tables[owners[0]]:
            tables[owners[0]][state["slot"]] = name
        elif is_table(shape, types[name]):
            tables[name] = {EMBEDDING: name}
    return dict(sorted(tables.items()))


def read(files: list[FileInfo], found: Findings) -> Tables:
    folder = storage.parent(files[0].uri)
    if not (metadata := next((file for file in files if storage.name(file.uri) == METADATA), None)):
        raise UnreadableError(
            "missing_file", storage.join(folder, METADATA), "it is missing. A copy may have left it out as hidden"
        )
    need_bytes(metadata, 1)
    with ExitStack() as stack, parsing(metadata, "metadata of a distributed checkpoint"):
        grouped = _group(checkpoint := _Checkpoint(metadata, files, stack))
        tables: Tables = {
            name: table_of(name, {slot: checkpoint.slot(tensor) for slot, tensor in slots.items()}, [metadata])
            for name, slots in grouped.items()
        }
    taken = {tensor for slots in grouped.values() for tensor in slots.values()}
    warn_of_others({name: shape for name, shape in checkpoint.shapes.items() if name not in taken}, found)
    return tables
