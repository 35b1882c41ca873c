"""The feature map: the id of every value, in one embedding table for all columns.

It is one Parquet file, so that it can be replaced in one step. Its rows are `column`, `value` (null for the
missing value), `id`, `count` and `is_hashed`. Its metadata has the layout, as JSON under `feedmill`.
"""

import io
import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.hashing import content_hasher
from feedmill.core.publish.latest import follow_latest
from feedmill.core.report.manifest import FORMAT_VERSION, parse_stored
from feedmill.core.settings import Model
from feedmill.records.cells import MISSING, convert, tidy_integers
from feedmill.records.config import MAP_FILE
from feedmill.records.parquet_tables import as_text
from feedmill.records.recipe import LABEL, Column, Recipe

ENTRIES = pa.schema({"value": pa.large_string(), "id": pa.int64(), "count": pa.int64(), "is_hashed": pa.bool_()})
NO_ID = -1
OF_RECIPE = ("features", "meanings", "decimal")


class Slot(Model):
    """A column's run of ids: those for unknown values, then one for padding, then its own values'."""

    column: str
    offset: int
    size: int
    unknown_ids: int = 0
    padding_id: int | None = None
    values: int = 0
    """How many values have an id of their own, also those that `extend` put after the last slot."""
    edges: list[float] | None = None
    """A number's id is the offset plus the count of edges that it has reached."""
    is_tolerant: bool = False
    """Whether a number within rounding of an edge has reached it."""

    @property
    def first_value_id(self) -> int:
        return self.offset + self.unknown_ids + (self.padding_id is not None)

    def bucket_ids(self, numbers: Array) -> Array:
        assert self.edges is not None
        reach = numbers + (1e-8 + 1e-5 * np.abs(numbers)) if self.is_tolerant else numbers
        return self.offset + np.searchsorted(self.edges, reach, side="right")


class Layout(Model):
    format_version: int = FORMAT_VERSION
    id_rules: dict[str, Any]
    slots: dict[str, Slot]
    table_size: int
    """The rows that the embedding table needs."""
    overflow_ids: tuple[int, int] | None = None
    """The range that values past `max_ids` are hashed to, if their column has no buckets of its own."""
    features: dict[str, list[str]] = {}
    """The columns of each feature, in the order in which records hold them."""
    meanings: dict[str, dict[str, Any]] = {}
    """The options with which each column was last read. One that is left out for a while keeps its place here."""
    decimal: str = "."

    def following(self, recipe: Recipe) -> Self:
        """The columns that it knows keep their order, and new ones come last."""
        features, meanings = {}, recipe.meanings
        for feature, names in recipe.features.items():
            known = [*((recipe.labels or []) if feature == LABEL else self.meanings), *self.features.get(feature, [])]
            features[feature] = sorted(names, key=(known + names).index)
        in_order = {name: meanings[name] for names in features.values() for name in names}
        changes = {"features": features, "meanings": self.meanings | in_order, "decimal": recipe.decimal}
        return self.model_copy(update=changes)

    def column(self, name: str) -> Column:
        rules = {key: value for key, value in self.id_rules[name].items() if key != "unknown_ids"}
        return Column.model_construct(**self.meanings.get(name, rules))


class Stamp(Model):
    """Identifies a version of a map. Entries are only appended, so a later version can prove that it holds this."""

    entries: dict[str, int]
    """How many each column has."""
    digest: str
    sha256: str = ""
    """Of its file, by which a user can find it."""


def hash_into(keys: Any, first_id: int, count: int, column: str) -> Array:
    if count == 1:
        return np.full(len(keys), first_id)
    texts = pc.binary_join_element_wise(f"{column}\0", keys.cast(pa.string()), "").cast(pa.binary()).to_pylist()
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
    return first_id + (hashes % np.uint64(count)).astype(np.int64)


def places_in(keys: Any, known: Any) -> Array:
    """Each key's place among the known ones, or NO_ID."""
    return np.asarray(pc.index_in(keys, known).fill_null(NO_ID))


def locate(path: str) -> str:
    uri = follow_latest(storage.absolute(path))
    return uri if storage.stat(uri) else storage.join(uri, MAP_FILE)


def _by_column(table: Any, columns: list[str]) -> dict[str, Any]:
    """In one pass, however many columns there are."""
    named = table["column"].unify_dictionaries().combine_chunks()
    codes = places_in(named.dictionary, pa.array(columns, pa.string()))[named.indices.to_numpy()]
    rows = table.select(ENTRIES.names).replace_schema_metadata()
    rows = rows.set_column(0, "value", rows["value"].fill_null(MISSING)).combine_chunks()
    if (np.diff(codes) < 0).any():  # in another order than the layout's
        rows, codes = rows.take(order := np.argsort(codes, kind="stable")), codes[order]
    spans = pairwise(np.searchsorted(codes, range(len(columns) + 1)).tolist())
    return {column: rows.slice(start, end - start) for column, (start, end) in zip(columns, spans, strict=True)}


@dataclass(frozen=True)
class FeatureMap:
    layout: Layout
    entries: dict[str, Any]
    """For each categorical column, an Arrow table of `ENTRIES` in the order in which ids were given."""

    def places_of(self, column: str, keys: Any) -> Array:
        """In the column's entries, or NO_ID. A column that has since got `key: integer` may list 101 as `101.0`."""
        known, layout = self.entries[column]["value"].combine_chunks(), self.layout
        is_switched = layout.column(column).key != layout.id_rules[column].get("key", "text")
        return places_in(keys, tidy_integers(known.cast(pa.string())).cast(known.type) if is_switched else known)

    def look_up(self, column: str, keys: Any) -> tuple[Array, Array]:
        """Each key's id, or NO_ID if there is none for it; and whether that id is the key's own."""
        slot, entries = self.layout.slots[column], self.entries[column]
        places = self.places_of(column, keys)
        ids, is_unknown = np.append(entries["id"], NO_ID)[places], places == NO_ID
        if slot.unknown_ids and is_unknown.any():
            ids[is_unknown] = hash_into(keys.filter(is_unknown), slot.offset, slot.unknown_ids, column)
        return ids, ~np.append(entries["is_hashed"], True)[places]

    def id_of(self, column: str, value: str | float | None) -> int | None:
        """The id that records have for a raw cell, or for one value of a multi column's. None if they have none."""
        slot, rules = self.layout.slots[column], self.layout.column(column)
        single = rules.model_copy(update={"role": "categorical"}) if rules.is_category else rules
        cells = as_text(pa.array([str(value) if type(value) is int else value]))
        cell = convert(cells, single, rules.missing, self.layout.decimal if isinstance(value, str) else ".")
        if cell.problems:
            return None
        if not rules.is_category:
            return int(slot.bucket_ids(cell.values)[0])
        if rules.role == "multi" and cell.find_empty()[0]:
            return slot.padding_id
        (number,), _ = self.look_up(column, cell.keys.cast(pa.large_string()))
        return None if number == NO_ID else int(number)

    def value_of(self, number: int | str) -> tuple[str, str | None]:
        """The column and the value of an id, as the map lists it. What is no value is described in angle brackets."""
        number = int(number)
        for column, entries in self.entries.items():
            found = entries.filter((pc.field("id") == number) & ~pc.field("is_hashed"))
            if found.num_rows:
                return column, found["value"][0].as_py() or None
        for slot in self.layout.slots.values():
            if 0 <= (local := number - slot.offset) < slot.size:
                if slot.edges is not None:
                    low, high = [-np.inf, *slot.edges, np.inf][local : local + 2]
                    return slot.column, f"<from {low:g} to {high:g}>"
                what = "unknown" if local < slot.unknown_ids else "padding" if number == slot.padding_id else "unused"
                return slot.column, f"<{what}>"
        if self.layout.overflow_ids and number in range(*self.layout.overflow_ids):
            return "", "<past max_ids>"
        raise KeyError(number)

    def stamp(self, sizes: dict[str, int] | None = None) -> Stamp:
        """Of the map as it is, or as it was when its columns had these many entries."""
        sizes = {column: len(entries) for column, entries in self.entries.items()} if sizes is None else sizes
        growing: Any = dict.fromkeys(["table_size", "overflow_ids", "format_version", *OF_RECIPE], True)
        growing["slots"] = {"__all__": {"values"}}
        hasher = content_hasher()
        hasher.update(json.dumps(self.layout.model_dump(exclude=growing), sort_keys=True).encode())
        for column, entries in sorted(self.entries.items()):
            for batch in entries.slice(0, sizes.get(column, 0)).combine_chunks().to_batches():
                _, offsets, text = (values := batch["value"]).buffers()
                ends = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
                for part in (
                    batch["id"].to_numpy().data,
                    np.diff(ends).data,
                    memoryview(text or b"")[ends[0] : ends[-1]],
                ):
                    hasher.update(part)
        return Stamp(entries=sizes, digest=hasher.hexdigest())

    def has_grown_from(self, stamp: Stamp) -> bool:
        """Whether every id of the map with that stamp means the same here."""
        return self.stamp(stamp.entries).digest == stamp.digest

    def contains(self, other: Self) -> bool:
        return self.has_grown_from(other.stamp())

    def to_bytes(self) -> bytes:
        layout = {"feedmill": self.layout.model_dump_json()}
        schema = ENTRIES.insert(0, pa.field("column", pa.string())).with_metadata(layout)
        sink = io.BytesIO()
        options = {"use_dictionary": ["column"], "compression": "zstd", "write_page_checksum": True}
        with pq.ParquetWriter(sink, schema, **options) as writer:
            for column, entries in self.entries.items():
                values = pc.if_else(pc.equal(entries["value"], MISSING), None, entries["value"])
                table = entries.set_column(0, "value", values).add_column(0, "column", pa.repeat(column, len(entries)))
                writer.write_table(table.combine_chunks())
        return sink.getvalue()

    @classmethod
    def read(cls, uri: str) -> Self:
        data = storage.read_bytes(uri)
        try:
            file = pq.ParquetFile(pa.py_buffer(data), page_checksum_verification=True, read_dictionary=["column"])
            table = file.read()
            layout = parse_stored(table.schema.metadata[b"feedmill"], uri, Layout)
            entries = _by_column(table, [column for column, slot in layout.slots.items() if slot.edges is None])
        except (pa.ArrowException, OSError, LookupError, TypeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{uri} is damaged, or is not a feature map. Restore it: without it, ids would move."
            ) from error
        return cls(layout, entries)
