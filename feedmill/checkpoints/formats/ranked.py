"""DynamicEmb and TFRA: for each table and rank, a file of int64 keys and files of rows. None has a header."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from feedmill.checkpoints.dumps import read_json
from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.formats.tensors import table_of
from feedmill.checkpoints.recognising import DYNAMIC_EMB, TFRA
from feedmill.checkpoints.slots import FLOATS, KEY, STORED, Slot
from feedmill.checkpoints.tables import EMBEDDING, Table, Tables
from feedmill.core import storage
from feedmill.core.storage import FileInfo

ARGUMENTS = "_opt_args.json"
Files = dict[str, FileInfo]
"""By their paths."""


def _need(files: Files, uris: Iterator[str]) -> list[FileInfo]:
    for uri in (wanted := list(islice(uris, len(files) + 1))):
        if uri not in files:
            raise UnreadableError("missing_file", uri, "it is missing")
    return [files[uri] for uri in wanted]


def _keys(files: list[FileInfo]) -> list[Slot]:
    for file in (file for file in files if file.size_bytes % KEY.itemsize):
        raise UnreadableError("short_data", file.uri, "it ends within a key")
    return [Slot.in_file(file, file.size_bytes // KEY.itemsize, 1, "int64") for file in files]


def _rows(keys: list[Slot], files: list[FileInfo], dtype: str, dim: int | None = None) -> Slot:
    """Unless it is known, the dim is the largest that a rank's file suggests."""
    pairs, size = list(zip(keys, files, strict=True)), STORED[dtype].itemsize
    dim = dim or max((-(-file.size_bytes // (part.rows * size)) or 1 for part, file in pairs if part.rows), default=0)
    for part, file in pairs:
        if file.size_bytes != (expected := part.rows * dim * size):
            why = f"it has {file.size_bytes:,} bytes, but {part.rows:,} keys with {dim} x {dtype} need {expected:,}"
            raise UnreadableError("short_data", file.uri, why)  # or its keys are still being written
    return Slot.stacked([Slot.in_file(file, part.rows, dim, dtype) for part, file in pairs])


def _only(counts: set[Any], start: str) -> Any:
    if len(counts) > 1:
        raise UnreadableError(
            "bad_file", f"{start}*", "saves with different numbers of ranks are mixed. Remove the older"
        )
    return next(iter(counts), 1)


def _dynamic_table(start: str, files: Files, name: str) -> Table:
    """`start` is the path up to the end of the table's name."""
    names = [found for uri in files if (found := DYNAMIC_EMB.fullmatch(uri))]
    ranks, (described,) = _only({int(each["ranks"]) for each in names}, start), _need(files, iter([start + ARGUMENTS]))
    if not isinstance(arguments := read_json(described.uri), dict):
        raise UnreadableError("short_data", described.uri, "it is no whole JSON object")
    types, dim = (
        [arguments.get(key, "float32") for key in ("embedding_dtype", "optim_state_dtype")],
        arguments.get("embedding_dim"),
    )
    if not all(each in FLOATS for each in types) or not (dim is None or (type(dim) is int and dim > 0)) or not ranks:
        raise UnreadableError(
            "bad_file", described.uri, f"it gives no usable dim, or a type other than {', '.join(FLOATS)}"
        )

    def of_ranks(part: str) -> list[FileInfo]:
        return _need(files, (f"{start}_emb_{part}.rank_{rank}.world_size_{ranks}" for rank in range(ranks)))

    keys = _keys(of_ranks("keys"))
    slots = {EMBEDDING: _rows(keys, of_ranks("values"), types[0], dim)}
    # An optimizer without state, such as SGD, leaves empty files.
    if any(each["part"] == "opt_values" and files[each[0]].size_bytes for each in names):
        slots["opt_values"] = _rows(keys, of_ranks("opt_values"), types[1])
    return table_of(name, slots, list(files.values()), Slot.stacked(keys))


def _tfra_table(start: str, files: Files, name: str) -> Table:
    names = list(filter(None, map(TFRA.fullmatch, files)))
    shards, ranks = _only({(int(each["shards"]), each["ranks"] and int(each["ranks"])) for each in names}, start)
    if not shards or ranks == 0:
        raise UnreadableError("bad_file", names[0][0], "its name counts no shard or no rank")

    def of_ranks(part: str) -> list[FileInfo]:
        ends = (f"_rank{rank}_size{ranks}" for rank in range(ranks)) if ranks else [""]
        return _need(
            files, (f"{start}_mht_{shard + 1}of{shards}{end}-{part}" for end in ends for shard in range(shards))
        )

    keys = _keys(of_ranks("keys"))
    return table_of(
        name, {EMBEDDING: _rows(keys, of_ranks("values"), "float32")}, list(files.values()), Slot.stacked(keys)
    )


def _start_of(uri: str) -> str:
    found = DYNAMIC_EMB.fullmatch(uri) or TFRA.fullmatch(uri)
    return found["table"] if found else uri.removesuffix(ARGUMENTS)


def _read(make: Callable[[str, Files, str], Table], files: list[FileInfo], found: Findings) -> Tables:
    """A name that several modules have gets the module's in front."""
    groups, tables = dict[str, Files](), Tables()
    for file in files:
        groups.setdefault(_start_of(file.uri), {})[file.uri] = file
    names = list(map(storage.name, groups))
    for start, name in zip(groups, names, strict=True):
        name = name if names.count(name) == 1 else f"{storage.name(storage.parent(start))}.{name}"
        try:
            tables[name] = make(start, groups[start], name)
        except UnreadableError as error:
            tables[name] = None
            found.at(table=name).problem(error.code, str(error))
    return dict(sorted(tables.items()))


read_dynamic_emb, read_tfra = partial(_read, _dynamic_table), partial(_read, _tfra_table)
