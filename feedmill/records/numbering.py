"""Giving values their ids: anew (`fit`), or so that every old id stays (`extend`)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.errors import ConfigError, InputError
from feedmill.records.cells import MISSING
from feedmill.records.chunks import StoredChunk
from feedmill.records.feature_map import ENTRIES, NO_ID, FeatureMap, Layout, Slot, hash_into
from feedmill.records.recipe import Column, Recipe

LEAST_KEYS_AT_ONCE = 2**20
# With max_ids, this share of it, within these bounds, is kept back for the values that come too late.
OVERFLOW_SHARE, MOST_OVERFLOW_IDS = 0.01, 2**16


@dataclass(frozen=True)
class Counted:
    """A column's distinct keys, in the order of their first appearance."""

    keys: Any
    counts: Array

    def keep(self, flags: Array) -> "Counted":
        return Counted(self.keys.filter(flags), self.counts[flags])


def _fold(parts: list[Counted]) -> Counted:
    encoded = pa.concat_arrays([part.keys for part in parts]).dictionary_encode()
    counts = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(counts, encoded.indices.to_numpy(), np.concatenate([part.counts for part in parts]))
    return Counted(encoded.dictionary, counts)


def count_values(chunks: Iterable[StoredChunk], recipe: Recipe) -> dict[str, Counted]:
    nothing = Counted(pa.array([], pa.large_string()), np.zeros(0, np.int64))
    parts = {name: [nothing] for name in recipe.categories}
    waiting = dict.fromkeys(parts, 0)
    for chunk in chunks:
        progress.check()
        for name, table in zip(parts, chunk.read_keys(), strict=True):
            # Copied, or one small column would keep the whole chunk in memory.
            parts[name].append(Counted(pa.concat_arrays([table["key"]]), table["count"].to_numpy().copy()))
            waiting[name] += len(table)
            # Folding only once as much is waiting as is known keeps the time linear.
            if waiting[name] > max(len(parts[name][0].keys), LEAST_KEYS_AT_ONCE):
                parts[name], waiting[name] = [_fold(parts[name])], 0
    return {name: _fold(parts.pop(name)) for name in recipe.categories}


def _entries(counted: Counted, ids: Array, is_hashed: Array) -> Any:
    return pa.table([counted.keys, ids, counted.counts, is_hashed], schema=ENTRIES)


def _slot_is_full(name: str, column: Column, values: int) -> InputError:
    return InputError(
        f'Column "{name}" has {values:,} values, too many for its slot_size of {column.slot_size:,}. '
        "In the recipe, raise slot_size or give the column hash_buckets."
    )


def _bucket_slot(name: str, column: Column, offset: int, chunks: list[StoredChunk]) -> Slot:
    if isinstance(column.buckets, list):
        return Slot(
            column=name,
            offset=offset,
            size=len(column.buckets) + 1,
            edges=column.buckets,
            is_tolerant=column.tolerant_edges,
        )
    assert column.buckets
    ends = [end for chunk in chunks for end in chunk.summary.ranges.get(name, ())]
    if not ends:
        raise InputError(f'Column "{name}" is missing in every row, so it has no range to cut. List its bucket edges.')
    low, high = min(ends), max(ends)
    edges = [*(np.arange(1, column.buckets) * ((high - low) / column.buckets) + low).tolist(), high]
    return Slot(column=name, offset=offset, size=column.buckets + 1, edges=edges, is_tolerant=column.tolerant_edges)


def _fit_column(name: str, recipe: Recipe, offset: int, counted: Counted) -> tuple[Slot, Any]:
    column, reserved = recipe.columns[name], recipe.reserved_ids(recipe.columns[name])
    is_missing = np.asarray(pc.equal(counted.keys, MISSING)) & column.missing_last
    own = counted.keep((counted.counts >= column.min_count) & ~is_missing)
    room = (column.slot_size or 2**62) - reserved - column.missing_last
    if len(own.keys) > room:
        if not column.hash_buckets or room < 0:
            raise _slot_is_full(name, column, len(own.keys) + column.missing_last)
        own = own.keep(np.isin(np.arange(len(own.keys)), np.argsort(-own.counts, kind="stable")[:room]))
    if column.missing_last:
        missing = Counted(pa.array([MISSING], pa.large_string()), counted.counts[is_missing].sum(keepdims=True))
        own = _fold([own, missing])
    count, unknown_ids = len(own.keys), recipe.unknown_ids(column)
    slot = Slot(
        column=name,
        offset=offset,
        size=column.slot_size or reserved + count,
        unknown_ids=unknown_ids,
        padding_id=offset + unknown_ids if column.role == "multi" else None,
        values=count,
    )
    return slot, _entries(own, slot.first_value_id + np.arange(count), np.zeros(count, bool))


def fit(recipe: Recipe, counted: dict[str, Counted], chunks: list[StoredChunk], max_ids: int | None) -> FeatureMap:
    slots, entries, offset = {}, {}, 0
    for name, column in recipe.columns.items():
        if column.is_category:
            slots[name], entries[name] = _fit_column(name, recipe, offset, counted[name])
        elif column.has_slot:
            slots[name] = _bucket_slot(name, column, offset, chunks)
        offset += slots[name].size if column.has_slot else 0
    if max_ids and offset > max_ids:
        raise ConfigError(
            f"A new map needs {offset:,} ids. Raise max_ids, or set min_count or slot_size in the recipe."
        )
    return FeatureMap(Layout(id_rules=recipe.id_rules, slots=slots, table_size=offset).following(recipe), entries)


class _Extension:
    """A fixed slot takes new values while it has room. Other columns' come after the end of the table."""

    def __init__(self, old: Layout, max_ids: int | None) -> None:
        self.table_size, self.overflow_ids, self._max_ids = old.table_size, old.overflow_ids, max_ids
        if max_ids and old.table_size > max_ids:
            raise ConfigError(f"The feature map already has {old.table_size:,} ids. Raise max_ids.")

    def _kept_back(self) -> int:
        assert self._max_ids
        return 0 if self.overflow_ids else min(max(int(self._max_ids * OVERFLOW_SHARE), 1), MOST_OVERFLOW_IDS)

    def _own_ids(self, slot: Slot, column: Column, wanted: int) -> Array:
        if column.slot_size:
            first = slot.first_value_id + slot.values
            if first + wanted > slot.offset + slot.size and not column.hash_buckets:
                raise _slot_is_full(slot.column, column, slot.values + wanted)
            return np.arange(first, min(first + wanted, slot.offset + slot.size))
        room = max(0, self._max_ids - self._kept_back() - self.table_size) if self._max_ids else wanted
        first, self.table_size = self.table_size, self.table_size + min(wanted, room)
        return np.arange(first, self.table_size)

    def _shared_ids(self, slot: Slot, column: Column, keys: Any) -> Array:
        if not column.hash_buckets and not self.overflow_ids and self._max_ids and self._max_ids > self.table_size:
            self.overflow_ids, self.table_size = (self.table_size, self._max_ids), self._max_ids
        if self.overflow_ids and not column.hash_buckets:
            return hash_into(keys, self.overflow_ids[0], len(range(*self.overflow_ids)), slot.column)
        if not slot.unknown_ids:
            raise ConfigError(f'max_ids leaves not one id for the new values of column "{slot.column}". Raise it.')
        return hash_into(keys, slot.offset, slot.unknown_ids, slot.column)

    def add(self, slot: Slot, column: Column, new: Counted) -> tuple[Slot, Any]:
        ids = self._own_ids(slot, column, len(new.keys))
        own_count, late = len(ids), new.keys[len(ids) :]
        ids = np.append(ids, self._shared_ids(slot, column, late)) if len(late) else ids
        entries = _entries(new, ids, np.arange(len(ids)) >= own_count)
        return slot.model_copy(update={"values": slot.values + own_count}), entries


def extend(old: FeatureMap, recipe: Recipe, counted: dict[str, Counted], max_ids: int | None) -> FeatureMap:
    """Counts are those of this input alone, so that running twice gives the same map."""
    extension, slots, entries = _Extension(old.layout, max_ids), dict(old.layout.slots), {}
    for name, column in recipe.categories.items():
        seen, known = counted[name], old.entries[name]
        places = old.places_of(name, seen.keys)
        counts = np.zeros(len(known), np.int64)
        counts[places[places != NO_ID]] = seen.counts[places != NO_ID]
        new = seen.keep((places == NO_ID) & (seen.counts >= column.min_count))
        if column.slot_size and column.hash_buckets:  # those that find no room are hashed without being listed
            room = column.slot_size - recipe.reserved_ids(column) - slots[name].values
            new = new.keep(np.arange(len(new.keys)) < room)
        slots[name], added = extension.add(slots[name], column, new)
        entries[name] = pa.concat_tables([known.set_column(2, "count", pa.array(counts)), added])
    changes = {"slots": slots, "table_size": extension.table_size, "overflow_ids": extension.overflow_ids}
    return FeatureMap(old.layout.model_copy(update=changes), entries)
