"""Refusing a recipe under which an earlier map's ids, or the records' numbers, would mean something else."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.errors import ConfigError
from feedmill.records.cells import convert
from feedmill.records.columns import Column
from feedmill.records.feature_map import NO_ID, FeatureMap, places_in
from feedmill.records.layout import Layout
from feedmill.records.recipe import Recipe
from feedmill.records.texts import tidy_integers

MAY_CHANGE = ("role", "separator", "hash_buckets", "unknown_ids")
"""The rules of a table that move no listed value's id."""
OF_MEANING = ("role", "fill", "shift", "log", "standardize", "type", "separator", "keep")


def _keeps_ids(feature_map: FeatureMap, table: str, rules: dict[str, Any]) -> bool:
    """`key: integer` may be added as long as no two values become one, and no hashed one is likely to be respelt."""
    layout = feature_map.layout
    theirs, ours = (
        {key: each[key] for key in each if key not in MAY_CHANGE} for each in (layout.id_rules[table], rules)
    )
    if table in layout.read_as_integers:
        theirs["key"] = "integer"
    if "key" in theirs or ours != theirs | {"key": "integer"}:
        return ours == theirs
    values = feature_map.entries[table]["value"].combine_chunks().cast(pa.string())
    if layout.slots[table].unknown_ranges[-1][1] > 1:
        return len(values) > 0 and bool(tidy_integers(values).equals(values))
    return len(pc.unique(tidy_integers(values))) == len(values)


def _differences(feature_map: FeatureMap, recipe: Recipe) -> Iterator[str]:
    layout = feature_map.layout
    if layout.kind != recipe.layout:
        yield "in their layout"
    for table, rules in recipe.id_rules.items():
        if table in layout.slots and not _keeps_ids(feature_map, table, rules):
            yield f'in column "{recipe.members[table][0]}"'
    for name, column in recipe.used.items():
        had_ids = layout.column(name).has_slot if name in layout.meanings else name in layout.slots
        if column.has_slot and had_ids and layout.table_of(name) != (column.table or name):
            yield f'in the table of column "{name}"'
    if layout.slots and not any(
        name in layout.slots or name in layout.meanings for name in recipe.tables or recipe.used
    ):
        yield "in every column that has ids"


def _markers_that_are_values(feature_map: FeatureMap, name: str, column: Column, markers: list[str]) -> list[str]:
    """Only new markers count, since in a shared table another column may have such a value."""
    layout, entries = feature_map.layout, feature_map.entries.get(column.table or name)
    earlier = layout.column(name).missing if name in layout.meanings else markers * bool(column.table)
    if entries is None or not (new := [text for text in markers if text and text not in earlier]):
        return []
    keys = pa.array(new)
    if name in layout.meanings:
        as_cells = convert(keys, column.model_copy(update={"role": "categorical"}), [], ".")
        keys = as_cells.keys.take(as_cells.values)
    places = places_in(keys.cast(pa.large_string()), entries["value"].combine_chunks())
    return [text for text, key, place in zip(new, keys.to_pylist(), places, strict=True) if key and place != NO_ID]


def refuse_other_ids(uri: str, feature_map: FeatureMap, recipe: Recipe) -> None:
    for where in _differences(feature_map, recipe):
        raise ConfigError(
            f"{uri} was made by another recipe: they differ {where}. Use that recipe, or another "
            "output; map_mode=fit numbers all values anew, which makes trained embeddings useless."
        )
    for name, column in recipe.categories.items():
        for marker in _markers_that_are_values(feature_map, name, column, recipe.missing_in(column)):
            raise ConfigError(
                f'In {uri}, {marker!r} is a value of column "{name}". As a missing marker it would get another id. '
                "Remove it from missing, or use another output."
            )


def _renumbers_labels(old: dict[str, int], new: dict[str, int]) -> bool:
    """Without `values`, a label is its own number."""
    before, after = (
        {(text.strip().casefold().removesuffix(".0"), n) for text, n in each.items()} for each in (old, new)
    )
    if old and new:
        return any(text in dict(after) for text, _ in before - after)
    return any(text.lstrip("-").isdecimal() and int(text) != number for text, number in before | after)


def _places(layout: Layout, feature: str) -> list[str]:
    names = layout.features.get(feature, [])
    return [name for name in names for _ in range(layout.meanings.get(name, {}).get("length", 1))]


def _has_buckets(meaning: dict[str, Any]) -> bool:
    return "buckets" in meaning or "quantiles" in meaning


def _changed_meanings(layout: Layout, recipe: Recipe) -> Iterator[tuple[str, str]]:
    for name, new in recipe.meanings.items():
        old = layout.meanings.get(name, new)
        if not layout.meanings and name in layout.id_rules:
            old = new | {key: layout.id_rules[name].get(key) for key in ("role", "separator")}
        for key in OF_MEANING:
            yield from [(name, f"has another {key}")] * (old.get(key) != new.get(key))
        yield from [(name, "has other values")] * _renumbers_labels(old.get("values", {}), new.get("values", {}))
        yield from [(name, "has other missing markers")] * (
            not set(old.get("missing", [])) <= set(new.get("missing", []))
        )
        yield from [(name, "has gained or lost its buckets")] * (_has_buckets(old) != _has_buckets(new))
    for table, column in recipe.tables.items():
        count = layout.slots[table].unknown_ranges[-1][1] if table in layout.slots else 0
        if column.is_category and count != (wanted := recipe.unknown_ids(column)) and (count > 1 or wanted < count):
            yield recipe.members[table][0], "has another number of ids for unknown values"
    following = layout.following(recipe)
    for feature in following.features:
        earlier, names = _places(layout, feature), _places(following, feature)
        # A trainer notices another width, but not another column in the same place.
        if len(names) == len(earlier) and names != earlier:
            moved = [name for name, other in zip(names, earlier, strict=True) if name != other]
            yield next((name for name in moved if name not in earlier), moved[0]), f"has another place in {feature}"


def refuse_other_meanings(uri: str, layout: Layout, recipe: Recipe, accepted: list[str]) -> None:
    for name, how in _changed_meanings(layout, recipe):
        if name not in accepted:
            raise ConfigError(
                f'Column "{name}" {how} than when {uri} was written, so a trained model would misread the records. '
                "Undo that in the recipe, or name the column in accept_drift, which keeps all ids."
            )
