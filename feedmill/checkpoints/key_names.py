"""The columns and values behind keys, from a feature map as `records` documents its file."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.publish.latest import follow_latest
from feedmill.core.storage import FileInfo

NO_COLUMN = ""


def find_feature_map(path: str) -> FileInfo:
    uri = follow_latest(path)
    if file := storage.stat(uri) or storage.stat(storage.join(uri, "feature_map.parquet")):
        return file
    raise InputError(f"feature_map: {path} is no feature map, and holds none.")


@lru_cache(maxsize=1)
def _read(file: FileInfo) -> tuple[Any, dict[str, Any]]:
    """The values that have an id of their own, in the order of those ids, and the layout."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    try:
        stored = pq.ParquetFile(pa.py_buffer(storage.read_bytes(file.uri)), read_dictionary=["column"]).read()
        values = stored.filter(pc.invert(stored["is_hashed"])).unify_dictionaries().sort_by("id").combine_chunks()
        return values, json.loads(stored.schema.metadata[b"feedmill"])
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"feature_map: {file.uri} is damaged, or is not a feature map.") from error


def _reserved(slot: dict[str, Any]) -> list[tuple[int, int]]:
    """Each run of ids that is the column's whether or not a value has them, as its first id and its count."""
    padding = [] if slot["padding_id"] is None else [(slot["padding_id"], 1)]
    return [(slot["offset"], slot["size"]), *slot.get("added_buckets", ()), *padding]


@dataclass(frozen=True)
class KeyNames:
    values: Any
    slots: dict[str, Any]

    @classmethod
    def of(cls, file: FileInfo | None, table: str) -> "KeyNames | None":
        """Where each of the map's tables has its own ids, one of them must be named in this table's name."""
        if file is None:
            return None
        import pyarrow.compute as pc

        values, layout = _read(file)
        if layout.get("kind") != "columns":
            return cls(values, layout["slots"])
        forms = (table, table.replace("/", "."), table.replace("/", ".").replace("_", "."))
        for form in forms:
            if len(names := [name for name in layout["slots"] if f".{name}." in f".{form}."]) == 1:
                return cls(values.filter(pc.field("column") == names[0]), {names[0]: layout["slots"][names[0]]})
        return None

    def _find(self, keys: Array) -> tuple[Array, Array]:
        """For each key, its place among the slots and among the values, or -1."""
        ids, names = self.values["id"].to_numpy(), list(self.slots)
        places, columns = np.searchsorted(ids, keys), np.full(len(keys), -1)
        places[(places == len(ids)) | (np.append(ids, 0)[places] != keys)] = -1
        others = keys[unlisted := np.flatnonzero(places < 0)]
        for at, name in enumerate(names):
            for first, count in _reserved(self.slots[name]):
                columns[unlisted[(others >= first) & (others < first + count)]] = at
        if (places >= 0).any():
            owners = self.values["column"].chunk(0)
            numbers = np.array([names.index(name) if name in names else -1 for name in owners.dictionary.to_pylist()])
            columns[places >= 0] = numbers[owners.indices.to_numpy()[places[places >= 0]]]
        return columns, places

    def count_by_column(self, keys: Array) -> dict[str, int]:
        counts = np.bincount(self._find(keys)[0] + 1, minlength=len(self.slots) + 1).tolist()
        return dict((+Counter(dict(zip([NO_COLUMN, *self.slots], counts, strict=True)))).most_common())

    def describe(self, keys: list[str]) -> dict[str, dict[str, str | None]]:
        """Of those that the map knows. A reserved id, such as a bucket's, has no `value`; the missing value is null."""
        columns, places = self._find(np.array(list(map(int, keys)), np.int64))
        names = list(self.slots)
        return {
            key: {"column": names[column]} | ({"value": self.values["value"][place].as_py()} if place >= 0 else {})
            for key, column, place in zip(keys, columns.tolist(), places.tolist(), strict=True)
            if column >= 0
        }
