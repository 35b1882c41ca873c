"""The feature map: the id of every value, in one range for all columns or in one for each table.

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
from feedmill.core.errors import ConfigError, InputError
from feedmill.core.hashing import content_hasher
from feedmill.core.publish.latest import follow_latest
from feedmill.core.report.manifest import parse_stored
from feedmill.core.settings import Model
from feedmill.records.cells import convert
from feedmill.records.config import MAP_FILE
from feedmill.records.layout import Layout, Slot
from feedmill.records.numbers import filled
from feedmill.records.parquet_tables import as_text
from feedmill.records.texts import MISSING, tidy_integers

ENTRIES = pa.schema({"value": pa.large_string(), "id": pa.int64(), "count": pa.int64(), "is_hashed": pa.bool_()})
NO_ID = -1


class Stamp(Model):
    """Identifies a version of a map. Entries are only appended, so a later version can prove that it holds this."""

    entries: dict[str, int]
    """How many each table has."""
    promises: list[str] = []
    """The names of the layout's."""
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


def _describe_reserved(slot: Slot, number: int) -> str | None:
    if number == slot.padding_id:
        return "padding"
    if any(first <= number < first + count for first, count in slot.unknown_ranges):
        return "unknown"
    if not 0 <= (local := number - slot.offset) < slot.size:
        return None
    if slot.edges is None:
        return "unused"
    low, high = [-np.inf, *slot.edges, np.inf][local : local + 2]
    return f"from {low:g} to {high:g}"


@dataclass(frozen=True)
class FeatureMap:
    layout: Layout
    entries: dict[str, Any]
    """For each table of values, an Arrow table of `ENTRIES` in the order in which ids were given."""

    def keys_of(self, table: str) -> Any:
        """Its values, as cells are compared with them."""
        known = self.entries[table]["value"].combine_chunks()
        return (
            tidy_integers(known.cast(pa.string())).cast(known.type) if table in self.layout.read_as_integers else known
        )

    def places_of(self, table: str, keys: Any) -> Array:
        """In the table's entries, or NO_ID."""
        return places_in(keys, self.keys_of(table))

    def look_up(self, table: str, keys: Any) -> tuple[Array, Array]:
        """Each key's id, or NO_ID if there is none for it; and whether that id is the key's own."""
        entries, places = self.entries[table], self.places_of(table, keys)
        ids, is_own = np.full(len(keys), NO_ID), places != NO_ID
        found, is_unknown = pa.array(places[is_own]), ~is_own
        ids[is_own], is_own[~is_unknown] = entries["id"].take(found), ~np.asarray(entries["is_hashed"].take(found))
        first, count = self.layout.slots[table].unknown_ranges[-1]
        if count and is_unknown.any():
            ids[is_unknown] = hash_into(keys.filter(is_unknown), first, count, table)
        return ids, is_own

    def id_of(self, column: str, value: str | float | None) -> int | None:
        """The id that records have for a raw cell, or for one value of a multi column's. None if they have none."""
        slot, rules = self.layout.slots[table := self.layout.table_of(column)], self.layout.column(column)
        single = rules.model_copy(update={"role": "categorical"}) if rules.is_category else rules
        cells = as_text(pa.array([str(value) if type(value) is int else value]))
        cell = convert(cells, single, rules.missing, self.layout.decimal if isinstance(value, str) else ".")
        if cell.problems:
            return None
        if not rules.is_category:
            return int(slot.bucket_ids(filled(cell.values, rules))[0])
        if rules.role == "multi" and cell.find_empty()[0]:
            return slot.padding_id
        (number,), _ = self.look_up(table, cell.keys.cast(pa.large_string()))
        return None if number == NO_ID else int(number)

    def value_of(self, number: int | str, column: str | None = None) -> tuple[str, str | None]:
        """The table and the value of an id, as the map lists it. What is no value is described in angle brackets.

        With `layout: columns`, each table has its own ids, so name the `column` or its table.
        """
        layout, number = self.layout, int(number)
        if layout.kind == "columns" and column is None:
            raise ConfigError("With layout: columns, each table has its own ids. Give value_of the column too.")
        slots = [layout.slots[layout.table_of(column)]] if column else list(layout.slots.values())
        for table in (slot.column for slot in slots if slot.edges is None):
            found = self.entries[table].filter((pc.field("id") == number) & ~pc.field("is_hashed"))
            if found.num_rows:
                return table, found["value"][0].as_py() or None
        for slot in slots:
            if what := _describe_reserved(slot, number):
                return slot.column, f"<{what}>"
        if number in range(*layout.extent(layout.table_of(column or "")).overflow_ids or (0, 0)):
            return "", "<past max_ids>"
        raise KeyError(number)

    def stamp(self, earlier: Stamp | None = None) -> Stamp:
        """Of the map as it is, or of as much of it as an earlier stamp covers."""
        promises, hasher = self.layout.promises(), content_hasher()
        sizes = earlier.entries if earlier else {table: len(entries) for table, entries in self.entries.items()}
        names = earlier.promises if earlier else sorted(promises)
        hasher.update(json.dumps(list(map(promises.get, names)), sort_keys=True).encode())
        for table, entries in sorted(self.entries.items()):
            for batch in entries.slice(0, sizes.get(table, 0)).combine_chunks().to_batches():
                _, offsets, text = (values := batch["value"]).buffers()
                ends = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
                for part in (
                    batch["id"].to_numpy().data,
                    np.diff(ends).data,
                    memoryview(text or b"")[ends[0] : ends[-1]],
                ):
                    hasher.update(part)
        return Stamp(entries=sizes, promises=names, digest=hasher.hexdigest())

    def has_grown_from(self, stamp: Stamp) -> bool:
        """Whether every id of the map with that stamp means the same here."""
        return self.stamp(stamp).digest == stamp.digest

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
