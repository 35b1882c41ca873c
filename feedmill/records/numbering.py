"""Giving values their ids, so that every old id stays. A new map is an empty one, extended."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.errors import ConfigError, InputError
from feedmill.records.chunks import StoredChunk
from feedmill.records.columns import Column
from feedmill.records.counting import Counted, fold
from feedmill.records.feature_map import ENTRIES, NO_ID, FeatureMap, hash_into
from feedmill.records.fitting import fit_edges, fit_scaling, sample_numbers
from feedmill.records.layout import Extent, Layout, Slot, scaling_name
from feedmill.records.recipe import Recipe
from feedmill.records.texts import MISSING

# With max_ids, this share of it, within these bounds, is kept back for the values that come too late.
OVERFLOW_SHARE, MOST_OVERFLOW_IDS = 0.01, 2**16


def _entries(counted: Counted, ids: Array, is_hashed: Array) -> Any:
    return pa.table([counted.keys, ids, counted.counts, is_hashed], schema=ENTRIES)


def _slot_is_full(name: str, column: Column, values: int) -> InputError:
    return InputError(
        f'Column "{name}" has {values:,} values, too many for its slot_size of {column.slot_size:,}. '
        "In the recipe, raise slot_size or give the column hash_buckets."
    )


def _fit_values(name: str, recipe: Recipe, offset: int, counted: Counted) -> tuple[Slot, Any]:
    column = recipe.tables[name]
    unknown_ids, has_padding = recipe.unknown_ids(column), recipe.has_padding(column)
    reserved = unknown_ids + has_padding
    is_missing = np.asarray(pc.equal(counted.keys, MISSING)) & column.missing_last
    own = counted.keep((counted.counts >= column.min_count) & ~is_missing)
    room = (column.slot_size or 2**62) - reserved - column.missing_last
    if len(own.keys) > room:
        if not column.hash_buckets or room < 0:
            raise _slot_is_full(name, column, len(own.keys) + column.missing_last)
        own = own.keep(np.isin(np.arange(len(own.keys)), np.argsort(-own.counts, kind="stable")[:room]))
    if column.missing_last:
        missing = Counted(pa.array([MISSING], pa.large_string()), counted.counts[is_missing].sum(keepdims=True))
        own = fold([own, missing])
    count = len(own.keys)
    slot = Slot(
        column=name,
        offset=offset,
        size=column.slot_size or reserved + count,
        unknown_ids=unknown_ids,
        padding_id=offset + unknown_ids * (recipe.layout == "stacked") if has_padding else None,
        values=count,
    )
    return slot, _entries(own, slot.first_value_id + np.arange(count), np.zeros(count, bool))


class _Range:
    """One range of ids. A fixed slot takes new values while it has room. All else comes after the range's end."""

    def __init__(self, extent: Extent, max_ids: int | None) -> None:
        self.size, self.overflow_ids, self._max_ids = extent.size, extent.overflow_ids, max_ids
        if max_ids and self.size > max_ids:
            raise ConfigError(f"The feature map already has {self.size:,} ids. Raise max_ids.")

    def take(self, count: int) -> int:
        """The first of that many more ids."""
        first, self.size = self.size, self.size + count
        return first

    def refuse_excess(self) -> None:
        if self._max_ids and self.size > self._max_ids:
            raise ConfigError(
                f"The map needs {self.size:,} ids. Raise max_ids, or set min_count or slot_size in the recipe."
            )

    def _kept_back(self) -> int:
        assert self._max_ids
        return 0 if self.overflow_ids else min(max(int(self._max_ids * OVERFLOW_SHARE), 1), MOST_OVERFLOW_IDS)

    def _own_ids(self, slot: Slot, column: Column, wanted: int) -> Array:
        if column.slot_size:
            if wanted > slot.room:
                raise _slot_is_full(slot.column, column, slot.values + wanted)
            return slot.first_value_id + slot.values + np.arange(wanted)
        room = max(0, self._max_ids - self._kept_back() - self.size) if self._max_ids else wanted
        return np.arange(self.take(min(wanted, room)), self.size)

    def _shared_ids(self, slot: Slot, column: Column, keys: Any) -> Array:
        if not column.hash_buckets and not self.overflow_ids and self._max_ids and self._max_ids > self.size:
            self.overflow_ids = self.take(self._max_ids - self.size), self._max_ids
        if self.overflow_ids and not column.hash_buckets:
            return hash_into(keys, self.overflow_ids[0], len(range(*self.overflow_ids)), slot.column)
        first, count = slot.unknown_ranges[-1]
        if not count:
            raise ConfigError(f'max_ids leaves not one id for the new values of column "{slot.column}". Raise it.')
        return hash_into(keys, first, count, slot.column)

    def add(self, slot: Slot, column: Column, new: Counted) -> tuple[Slot, Any]:
        if column.slot_size and column.hash_buckets:  # those that find no room are hashed without being listed
            new = new.keep(np.arange(len(new.keys)) < slot.room)
        ids = self._own_ids(slot, column, len(new.keys))
        own_count, late = len(ids), new.keys[len(ids) :]
        ids = np.append(ids, self._shared_ids(slot, column, late)) if len(late) else ids
        entries = _entries(new, ids, np.arange(len(ids)) >= own_count)
        return slot.model_copy(update={"values": slot.values + own_count}), entries

    def with_reserved(self, slot: Slot, recipe: Recipe) -> Slot:
        """With the padding id and the hash buckets that the recipe has gained."""
        column, changes = recipe.tables[slot.column], dict[str, Any]()
        if slot.padding_id is None and recipe.has_padding(column):
            changes["padding_id"] = self.take(1)
        if (count := recipe.unknown_ids(column)) != slot.unknown_ranges[-1][1]:
            changes["added_buckets"] = [*slot.added_buckets, (self.take(count), count)]
        return slot.model_copy(update=changes)


def _count_table(table: str, recipe: Recipe, counted: dict[str, Counted]) -> Counted:
    parts = [counted[name] for name in recipe.members[table]]
    return parts[0] if len(parts) == 1 else fold(parts)


def _add_values(old: FeatureMap, slot: Slot, ids: _Range, column: Column, seen: Counted) -> tuple[Slot, Any]:
    """Counts are those of this input alone, so that running twice gives the same map."""
    known, places = old.entries[slot.column], old.places_of(slot.column, seen.keys)
    counts = np.zeros(len(known), np.int64)
    counts[places[places != NO_ID]] = seen.counts[places != NO_ID]
    slot, added = ids.add(slot, column, seen.keep((places == NO_ID) & (seen.counts >= column.min_count)))
    return slot, pa.concat_tables([known.set_column(2, "count", pa.array(counts)), added])


def extend(
    old: FeatureMap | None, recipe: Recipe, counted: dict[str, Counted], chunks: list[StoredChunk], max_ids: int | None
) -> FeatureMap:
    """`counted` is by column. A table that the recipe has dropped stays as it is, in case it returns."""
    old = old or FeatureMap(Layout(kind=recipe.layout).following(recipe), {})
    layout, slots, entries = old.layout, dict(old.layout.slots), dict(old.entries)
    shared = _Range(layout.extent(""), max_ids)
    ranges = {
        table: shared if layout.kind == "stacked" else _Range(layout.extent(table), max_ids) for table in recipe.tables
    }
    unfitted = layout.lacking(recipe)
    samples = sample_numbers([name for name in unfitted if recipe.used[name].is_fitted], recipe, chunks)
    # What a changed recipe needs comes first, so that new values do not use up `max_ids`.
    for table, column in recipe.tables.items():
        ids = ranges[table]
        if table in slots:
            slots[table] = ids.with_reserved(slots[table], recipe) if column.is_category else slots[table]
            continue
        if column.is_category:
            slots[table], entries[table] = _fit_values(table, recipe, ids.size, _count_table(table, recipe, counted))
        else:
            edges = fit_edges(table, column, chunks, samples.get(table))
            slots[table] = Slot(
                column=table, offset=ids.size, size=len(edges) + 1, edges=edges, is_tolerant=column.tolerant_edges
            )
        ids.take(slots[table].size)
    for ids in ranges.values():
        ids.refuse_excess()
    for table in (table for table in recipe.tables if table in old.entries):
        seen = _count_table(table, recipe, counted)
        slots[table], entries[table] = _add_values(old, slots[table], ranges[table], recipe.tables[table], seen)

    scaled = {name: recipe.used[name] for name in samples if recipe.used[name].standardize}
    scalings = layout.scalings | {scaling_name(name, each): fit_scaling(samples[name]) for name, each in scaled.items()}
    id_rules = {table: layout.id_rules.get(table) or recipe.id_rules[table] for table in slots}
    changes: dict[str, Any] = {"table_size": shared.size, "overflow_ids": shared.overflow_ids}
    if layout.kind == "columns":
        extents = layout.extents | {table: Extent(ids.size, ids.overflow_ids) for table, ids in ranges.items()}
        changes = {"extents": extents, "table_size": sum(extent.size for extent in extents.values())}
    changes |= {"slots": slots, "id_rules": id_rules, "scalings": scalings}
    return FeatureMap(layout.model_copy(update=changes), entries)
