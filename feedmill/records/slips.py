"""Input that can be read without an error, but would give wrong records."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.errors import InputError
from feedmill.core.reading.cutting import Subset
from feedmill.core.work.subsets import DoneSubset
from feedmill.records.chunks import StoredChunk
from feedmill.records.feature_map import NO_ID, FeatureMap
from feedmill.records.numbers import merged_by_float32
from feedmill.records.recipe import Recipe

LIKELY_SEPARATORS = ",;|^\t "


def refuse_leak(files: Iterable[tuple[str, str, str]]) -> None:
    """Each of `files` is a split, a path and what identifies the file."""
    firsts: dict[str, tuple[str, str]] = {}
    for split, uri, identity in files:
        other, twin = firsts.setdefault(identity, (split, uri))
        if other != split:
            which = (
                f"is in both {other} and {split}"
                if twin == uri
                else f"in {split} has the same rows as {twin} in {other}"
            )
            raise InputError(
                f"{uri} {which}. That is a leak: the model would be tested on what it has learned. Remove one."
            )


def refuse_missing_labels(subsets: list[Subset], tests: Collection[str]) -> None:
    """Only the test tables may lack their labels, and then all of them."""
    subsets = [subset for subset in subsets if subset.size_bytes]
    is_test_labelled = any(subset.layout["has_labels"] for subset in subsets if subset.file.uri in tests)
    for uri in (subset.file.uri for subset in subsets if not subset.layout["has_labels"]):
        if uri not in tests or is_test_labelled:
            others = "other test tables have" if uri in tests else "a table in train or valid needs"
            raise InputError(f"{uri} lacks the label, which {others}. Add that column, or leave the file out.")


def check_separators(recipe: Recipe, done: list[DoneSubset], chunks: list[StoredChunk]) -> list[str]:
    """The multi columns in which no cell has several values. One whose values look like lists is refused."""
    with_several = {name for item in done for name in item.receipt.tally.fields_seen}
    columns = recipe.categories.items()
    single = [
        name for name, each in columns if (each.length or 1) > 1 and not (name in with_several or each.may_be_single)
    ]
    holding = {name: Counter[str]() for name in single}
    for chunk in chunks if single else ():
        for name, table in zip(recipe.categories, chunk.read_keys(), strict=True):
            for text in ("", *LIKELY_SEPARATORS) if name in holding else ():
                holding[name][text] += pc.match_substring(table["key"], text).true_count
    for name, times in holding.items():
        for text in (text for text in LIKELY_SEPARATORS if 2 * times[text] > times[""]):
            raise InputError(
                f'No cell of column "{name}" holds its separator {recipe.columns[name].separator!r}, but most hold '
                f"{text!r}, so whole lists would get ids. In the recipe, correct its separator or set may_be_single."
            )
    return single


def refuse_rounding(recipe: Recipe, chunks: list[StoredChunk]) -> None:
    for name in recipe.used:
        large = [number for chunk in chunks for number in chunk.summary.large.get(name, ())]
        if pair := merged_by_float32(np.array(large)):
            raise InputError(
                f'Column "{name}" has {pair[0]:.0f} and {pair[1]:.0f}, which float32 stores as one number. '
                "In the recipe, make it categorical or an int64 passthrough if it holds ids, "
                "or else set shift, log, standardize or may_round."
            )


def refuse_twins(name: str, keys: Any, feature_map: FeatureMap, old: FeatureMap | None) -> None:
    """pandas writes 101 as 101.0 once a column has a null. A pair that the earlier map holds has been accepted."""
    table = feature_map.layout.table_of(name)
    pool = pa.chunked_array([keys, *feature_map.entries[table]["value"].chunks])
    if not len(floats := pool.filter(pc.ends_with(pool, ".0"))):
        return
    floats = pc.unique(floats.filter(pc.match_substring_regex(floats, r"^-?\d+\.0$")))
    is_new = np.asarray(pc.is_in(wholes := pc.utf8_slice_codeunits(floats, 0, -2), pool))
    if old and table in old.entries:
        is_new = is_new & ((old.places_of(table, floats) == NO_ID) | (old.places_of(table, wholes) == NO_ID))
    for at in np.flatnonzero(is_new).tolist():
        raise InputError(
            f'Column "{name}" has both {wholes[at]} and {floats[at]}, so its format has changed. Give it key: integer '
            "in the recipe, which keeps its ids. If they are different values, name it in accept_drift."
        )
