"""The checkpoints of Ascend's RecSDK.

A table is a folder of slots, or in the PyTorch writer's layout of `rank<r>` folders of slots. A slot has
`slice.data`, and `slice.attribute` of int64: `[n, 8]` for the keys and `[n, dim, 4]` for the others. The PyTorch
writer puts the element size first.
"""

import re
import struct
from dataclasses import dataclass
from functools import lru_cache

from feedmill.checkpoints.dumps import CHECKPOINT_NAME, SAVES, Dump, read_saves
from feedmill.checkpoints.findings import Findings
from feedmill.checkpoints.slots import KEY, STORED, VALUE, Slot
from feedmill.checkpoints.tables import EMBEDDING, Table, Tables
from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.storage import FileInfo
from feedmill.core.work.workers import overlapping

DATA, ATTRIBUTE, KEYS = "slice.data", "slice.attribute", "key"
BOOKKEEPING = {
    "table_2_threshold",
    "history_record",
    "key_count_map",
    "ddr_key_freq_map",
    "exclude_ddr_key_freq_map",
    "admit_count",
    "evict_timestamp",
}
_RANK_SLICE, _RANK_FOLDER = re.compile(r"slice_\d+\.data"), re.compile(r"rank(\d+)")


@dataclass(frozen=True)
class _Stored:
    """One slot folder."""

    rows: int
    dim: int
    files: list[FileInfo]
    sources: list[FileInfo]
    size_first: bool | None = None
    """The attribute's order, if only one fits."""

    def parts(self, dtype: str) -> list[Slot]:
        row_bytes = max(self.dim, 1) * STORED[dtype].itemsize
        return [Slot.in_file(file, file.size_bytes // row_bytes, self.dim, dtype) for file in self.files]


def _shapes(numbers: tuple[int, ...], is_key: bool) -> dict[bool, tuple[int, int]]:
    """Rows and dim under each order of the attribute that is valid, by whether the element size comes first."""
    if len(numbers) != (2 if is_key else 3):
        return {}
    readings = {False: (numbers[-1], *numbers[:-1], 1), True: (*numbers, 1)}
    size = (KEY if is_key else VALUE).itemsize
    return {order: each[1:3] for order, each in readings.items() if each[0] == size and each[1] >= 0 and each[2] >= 1}  # type: ignore[misc]


@lru_cache(2**16)
def _read_settled(file: FileInfo) -> bytes:
    return storage.read_bytes(file.uri)


def _read_attribute(file: FileInfo) -> bytes:
    """A dump is surveyed again and again while we wait, and once more after reading."""
    return _read_settled(file) if file.settled else storage.read_bytes(file.uri)


class RecSdkReader:
    def __init__(self, dump: Dump, reads_slices: bool, marker: str, ranks: int | None) -> None:
        self._ranks = ranks or 0
        self._dump, self._reads_slices, self._marker = dump, reads_slices, marker

    def _folders(self, folder: str, found: Findings) -> dict[str, str]:
        listing = self._dump.list_folder(folder)
        hidden = [uri for uri in listing.folders if storage.name(uri).startswith(".")]
        for uri in [*(file.uri for file in listing.files if storage.name(file.uri) != self._marker), *hidden]:
            if storage.is_link(uri) and uri not in hidden and not storage.stat(uri):
                found.problem("not_found", f"{uri} is a link that leads nowhere.")
            else:
                found.warn("stray_file", f"{uri} is no part of the checkpoint.")
        return {storage.name(uri): uri for uri in listing.folders if uri not in hidden}

    def _from_slices(
        self, folder: str, slices: list[FileInfo], keys: _Stored | None, found: Findings
    ) -> _Stored | None:
        size_bytes, is_key = sum(file.size_bytes for file in slices), storage.name(folder) == KEYS
        if not is_key and keys is None:
            return None
        rows = keys.rows if keys else size_bytes // KEY.itemsize
        dim = 1 if is_key else size_bytes // VALUE.itemsize // max(rows, 1)
        row_bytes = KEY.itemsize if is_key else dim * VALUE.itemsize
        fits = size_bytes == rows * row_bytes and (dim > 0 or not rows)
        if keys and storage.name(keys.files[0].uri) != DATA:
            expected = {
                storage.name(f.uri): f.size_bytes // KEY.itemsize * row_bytes for f in keys.files if f.size_bytes
            }
            fits = fits and expected == {storage.name(file.uri): file.size_bytes for file in slices if file.size_bytes}
        if not fits:
            found.problem("short_data", f"The rank slices in {folder} do not hold one whole row for each key.")
            return None
        found.warn("rank_slices", f"{folder} is read from unmerged slices, so a lost rank would go unnoticed.")
        return _Stored(rows, dim, slices, slices)

    def _slot(self, folder: str, keys: _Stored | None, found: Findings) -> _Stored | None:
        files = {storage.name(file.uri): file for file in self._dump.list_folder(folder).files}
        slices, is_key = [files[name] for name in files if _RANK_SLICE.fullmatch(name)], storage.name(folder) == KEYS
        for name in files.keys() - {DATA, ATTRIBUTE, *(storage.name(file.uri) for file in slices)}:
            found.warn("stray_file", f"{files[name].uri} is no part of the checkpoint.")
        if slices and self._reads_slices and DATA not in files:
            return self._from_slices(folder, slices, keys, found)
        if slices:
            fix = "" if DATA in files else " If its job has died, set read_rank_slices=true."
            found.problem("unmerged_slices", f"{slices[0].uri} is not merged yet.{fix}")
            return None
        data, attribute = files.get(DATA), files.get(ATTRIBUTE)
        if not (data and attribute and attribute.size_bytes):
            found.problem("missing_file", f"{storage.join(folder, ATTRIBUTE if data else DATA)} is missing or empty.")
            return None
        raw = _read_attribute(attribute) if attribute.size_bytes in (16, 24) else b""
        shapes = _shapes(struct.unpack_from(f"<{len(raw) // 8}q", raw), is_key)
        if keys and keys.size_first is not None:
            shapes = {order: shape for order, shape in shapes.items() if order == keys.size_first}
        if not shapes:
            found.problem("bad_attribute", f"{attribute.uri} is not {'[n, 8]' if is_key else '[n, dim, 4]'} in int64.")
            return None
        rows, dim = max(shapes.values(), key=lambda shape: keys is not None and shape[0] == keys.rows)
        if data.size_bytes != (expected := rows * dim * (KEY if is_key else VALUE).itemsize):
            found.problem(
                "short_data" if data.size_bytes < expected else "long_data",
                f"{data.uri} has {data.size_bytes:,} bytes, but its attribute calls for {expected:,}.",
                expected_bytes=expected,
                actual_bytes=data.size_bytes,
            )
            return None
        return _Stored(rows, dim, [data], [data, attribute], next(iter(shapes)) if len(shapes) == 1 else None)

    def _slots(self, folder: str, names: set[str], found: Findings) -> dict[str, _Stored] | None:
        keys = self._slot(storage.join(folder, KEYS), None, found.at(slot=KEYS))
        others = {
            name: self._slot(storage.join(folder, name), keys, found.at(slot=name)) for name in sorted(names - {KEYS})
        }
        whole = {name: slot for name, slot in others.items() if slot}
        if keys is None or len(whole) < len(others):
            return None
        for name, slot in whole.items():
            if slot.rows != keys.rows:
                message = f"{storage.join(folder, name)} has {slot.rows:,} rows for {keys.rows:,} keys."
                found.at(slot=name).problem("row_count", message, keys=keys.rows, rows=slot.rows)
        return {KEYS: keys} | whole if all(slot.rows == keys.rows for slot in whole.values()) else None

    def _rank_folders(self, folder: str, found: Findings) -> dict[str, dict[str, str]]:
        """The folders that hold slots, each with those. A merged copy beside rank folders is not read."""
        entries = self._folders(folder, found)
        ranks = {int(name[1]): entries[name[0]] for name in map(_RANK_FOLDER.fullmatch, entries) if name}
        if not ranks:
            return {folder: entries}
        if len(ranks) < (expected := max(max(ranks) + 1, self._ranks)):
            absent = next(rank for rank in range(expected) if rank not in ranks)
            found.problem("missing_file", f"{folder}/rank{absent} is missing.")
        return {ranks[rank]: self._folders(ranks[rank], found) for rank in sorted(ranks)}

    def table(self, name: str, folders: list[str], found: Findings) -> Table | None:
        """`folders` are the table's in a base and in each delta."""
        problems_before, layers = len(found.problems), [self._rank_folders(folder, found) for folder in folders]
        entries = {entry: uri for layer in layers for slots in layer.values() for entry, uri in slots.items()}
        for entry in sorted(entries.keys() & BOOKKEEPING):
            found.at(slot=entry).warn("not_compared", f"{entries[entry]} is bookkeeping, and is not checked.")
        names = entries.keys() - BOOKKEEPING | {EMBEDDING}
        stored = [[each for folder in layer if (each := self._slots(folder, names, found))] for layer in layers]
        if len(found.problems) > problems_before:
            return None
        pieces, slots = [piece for layer in stored for piece in layer], {}
        for slot in sorted(names - {KEYS}):
            dims = {piece[slot].dim for piece in pieces if piece[slot].rows} or {pieces[0][slot].dim}
            if len(dims) > 1:
                message = f"The parts of {name}/{slot} have the dims {sorted(dims)}."
                found.at(slot=slot).problem("bad_attribute", message)
                return None
            slots[slot] = Slot.stacked([part for piece in pieces for part in piece[slot].parts("float32")])
        keys = [Slot.stacked([part for piece in layer for part in piece[KEYS].parts("int64")]) for layer in stored]
        return Table(name, keys, slots, [file for piece in pieces for slot in piece.values() for file in slot.sources])

    def _layers(self, folder: str, found: Findings) -> list[str]:
        """The checkpoint folders whose rows, laid over each other, are the state at this one."""
        name = CHECKPOINT_NAME.fullmatch(storage.name(folder))
        if not (name and name["delta"] and name["step"]):
            return [folder]
        index_uri, saves = storage.join(storage.parent(folder), SAVES), list[tuple[str, int]]()
        for save in read_saves(index_uri):
            saves = [save] if save[0] == "base" else [*saves, save]
            if save == ("delta", int(name["step"])):
                break
        if not saves or saves[0][0] != "base" or saves[-1] != ("delta", int(name["step"])):
            found.problem("missing_file", f"{index_uri} is missing or broken, or lists no base and {name[0]}.")
            return []
        neighbours = self._dump.list_folder(storage.parent(folder)).folders
        matches = map(CHECKPOINT_NAME.fullmatch, map(storage.name, neighbours))
        siblings = {
            ("delta" if each["delta"] else "base", int(each["step"])): storage.join(storage.parent(folder), each[0])
            for each in matches
            if each and each["step"] and each["name"] == name["name"]
        }
        for kind, step in (save for save in saves if save not in siblings):
            found.problem("not_found", f"{folder} lies over the {kind} of step {step}, which is missing.")
        return [siblings[save] for save in saves] if siblings.keys() >= set(saves) else []

    def tables(self, folder: str, found: Findings) -> Tables:
        folders: dict[str, list[str]] = {}
        for layer in self._layers(folder, found):
            self._dump.list_ahead(layer)
            if not (tables := self._folders(layer, found)):
                found.problem("not_found", f"{layer} is missing, or has no table yet. Check the path.")
            if KEYS in tables and any(storage.name(f.uri) == DATA for f in self._dump.list_folder(tables[KEYS]).files):
                raise ConfigError(f"{layer} is one table. Name its checkpoint folder, {storage.parent(layer)}.")
            if "HashTable" in tables and {"HBM", "DDR"} & set(self._folders(tables["HashTable"], Findings())):
                found.problem("old_layout", f"{layer} has the 2023 layout (HashTable/HBM), which is not supported.")
                return {}
            for name, uri in tables.items():
                folders.setdefault(name, []).append(uri)
        below = (uri for uris in folders.values() for uri in self._dump.list_folder(uris[0]).folders)
        ranks = [int(rank[1]) + 1 for rank in map(_RANK_FOLDER.fullmatch, map(storage.name, below)) if rank]
        self._ranks = max([self._ranks, *ranks])
        named = self._dump.info.get("dump_emb_op_info")
        for name in sorted(named.keys() - folders) if folders and isinstance(named, dict) else ():
            found.at(table=name).problem("not_found", f"{folder} lacks the table {name}, which dump_info.json names.")

        def read(name: str) -> tuple[Table | None, Findings]:
            own = Findings(place=found.place).at(table=name)
            return self.table(name, folders[name], own), own

        results = list(overlapping(read, sorted(folders), folder))
        for _, own in results:
            found.problems.extend(own.problems)
            found.warnings.extend(own.warnings)
        return {name: table for name, (table, _) in zip(sorted(folders), results, strict=True)}
