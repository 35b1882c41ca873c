"""Refusing a recipe under which an earlier map's ids, or the records' numbers, would mean something else."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.errors import ConfigError
from feedmill.records.cells import tidy_integers
from feedmill.records.feature_map import NO_ID, FeatureMap, Layout, places_in
from feedmill.records.recipe import Recipe


def _keeps_ids(feature_map: FeatureMap, name: str, ours: dict[str, Any] | None) -> bool:
    """`key: integer` may be added as long as no two values become one, and no hashed one is likely to be respelt."""
    layout = feature_map.layout
    if (theirs := layout.id_rules.get(name)) is None or ours is None:
        return False
    key = layout.column(name).key
    if key == "text" and ours == theirs | {"key": "integer"}:
        values = feature_map.entries[name]["value"].combine_chunks().cast(pa.string())
        if layout.slots[name].unknown_ids > 1:
            return len(values) > 0 and bool(tidy_integers(values).equals(values))
        return len(pc.unique(tidy_integers(values))) == len(values)
    return bool(ours == theirs | ({} if key == "text" else {"key": key}))


def refuse_other_ids(uri: str, feature_map: FeatureMap, recipe: Recipe) -> None:
    ours = recipe.id_rules
    for name in feature_map.layout.id_rules | ours:
        if not _keeps_ids(feature_map, name, ours.get(name)):
            raise ConfigError(
                f'{uri} was made by another recipe: they differ in column "{name}". Use that recipe, or another '
                "output; map_mode=fit numbers all values anew, which makes trained embeddings useless."
            )
    for name, column in recipe.categories.items():
        markers = pa.array([text for text in recipe.missing_in(column) if text], pa.large_string())
        if (is_value := places_in(markers, feature_map.entries[name]["value"].combine_chunks()) != NO_ID).any():
            raise ConfigError(
                f'In {uri}, {markers[is_value.argmax()].as_py()!r} is a value of column "{name}". As a missing marker '
                "it would get another id. Remove it from missing, or use another output."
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


def _changed_meanings(layout: Layout, recipe: Recipe) -> Iterator[tuple[str, str]]:
    for name, new in recipe.meanings.items():
        old = layout.meanings.get(name, new)
        for key in ("role", "fill", "shift", "log", "type"):
            yield from [(name, f"has another {key}")] * (old.get(key) != new.get(key))
        yield from [(name, "has other values")] * _renumbers_labels(old.get("values", {}), new.get("values", {}))
        yield from [(name, "has other missing markers")] * (
            not set(old.get("missing", [])) <= set(new.get("missing", []))
        )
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
