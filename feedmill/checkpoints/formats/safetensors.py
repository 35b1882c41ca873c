"""safetensors: the length of a JSON header as uint64, the header, and the tensors that it lists, back to back."""

import json
import re
from typing import Any

from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.formats.tensors import is_table, need_bytes, parsing, table_of, tiled, warn_of_others
from feedmill.checkpoints.slots import Piece
from feedmill.checkpoints.tables import EMBEDDING, Tables
from feedmill.core import storage
from feedmill.core.storage import FileInfo

TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LENGTH_BYTES, MOST_HEADER_BYTES = 8, 100_000_000
_SHARD = re.compile(r"(.+-)(\d+)(-of-(\d+)\.safetensors)")


def _header(file: FileInfo) -> tuple[dict[str, Any], int]:
    """The tensors, and the byte at which their data starts."""
    need_bytes(file, LENGTH_BYTES)
    if (length := int.from_bytes(storage.read_start(file.uri, LENGTH_BYTES), "little")) > MOST_HEADER_BYTES:
        raise ValueError("it does not start with a header's length")
    need_bytes(file, start := LENGTH_BYTES + length)
    header = json.loads(storage.read_start(file.uri, start)[LENGTH_BYTES:])
    header.pop("__metadata__", None)
    need_bytes(file, end := start + max((each["data_offsets"][1] for each in header.values()), default=0))
    if file.size_bytes > end:
        raise UnreadableError("long_data", file.uri, "more bytes follow its last tensor")
    return header, start


def _need_every_shard(files: list[FileInfo]) -> None:
    names, folder = {storage.name(file.uri) for file in files}, storage.parent(files[0].uri)
    needed = set()
    for file in files:
        if file.uri.endswith(".json"):
            with parsing(file, "index of safetensors files"):
                needed |= set(map(str, json.loads(storage.read_bytes(file.uri))["weight_map"].values()))
        elif shard := _SHARD.fullmatch(storage.name(file.uri)):
            numbers = range(1, min(int(shard[4]), 10**5) + 1)
            needed |= {f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in numbers}
    for name in sorted(needed - names):
        raise UnreadableError("missing_file", storage.join(folder, name), "it is missing")


def read(files: list[FileInfo], found: Findings) -> Tables:
    _need_every_shard(files)
    tables, others = Tables(), {}
    for file in (file for file in files if not file.uri.endswith(".json")):
        with parsing(file, "safetensors file"):
            header, start = _header(file)
            for name, tensor in header.items():
                shape, dtype, (first, last) = (
                    tuple(tensor["shape"]),
                    TYPES.get(tensor["dtype"], ""),
                    tensor["data_offsets"],
                )
                if other := tables.get(name):
                    raise UnreadableError("bad_file", file.uri, f"{other.files[0].uri} has {name} too. Name one file")
                if not is_table(shape, dtype):
                    others[name] = tuple(map(int, shape))
                    continue
                slot = tiled(name, shape, dtype, [Piece(file, start + first, shape[0], shape[1])])
                if slot.size_bytes != last - first or first < 0:
                    raise ValueError(f"the bytes of {name} do not fit its shape")
                tables[name] = table_of(name, {EMBEDDING: slot}, [file])
    warn_of_others(others, found)
    return dict(sorted(tables.items()))
