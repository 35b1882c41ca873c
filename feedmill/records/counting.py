"""Counting the values of categorical columns over many chunks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.work.workers import map_in_order
from feedmill.records.chunks import StoredChunk, keys_of
from feedmill.records.recipe import Recipe

LEAST_KEYS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Counted:
    """A column's distinct keys, in the order of their first appearance."""

    keys: Any
    counts: Array

    def keep(self, flags: Array) -> "Counted":
        return Counted(self.keys.filter(flags), self.counts[flags])


def fold(parts: list[Counted]) -> Counted:
    encoded = pa.concat_arrays([part.keys for part in parts]).dictionary_encode()
    counts = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(counts, encoded.indices.to_numpy(), np.concatenate([part.counts for part in parts]))
    return Counted(encoded.dictionary, counts)


def count_values(
    chunks: list[StoredChunk], recipe: Recipe, threads: int, before: dict[str, Counted] | None = None
) -> dict[str, Counted]:
    """By column. `before` has the counts of the chunks that come before these, and is used up."""
    if before and not chunks:
        return before
    nothing = Counted(pa.array([], pa.large_string()), np.zeros(0, np.int64))
    parts = {name: [before.pop(name) if before else nothing] for name in recipe.categories}
    waiting = dict.fromkeys(parts, 0)
    for tables in keys_of(chunks):
        progress.check()
        for name, table in zip(parts, tables, strict=True):
            # Copied, or one small column would keep the whole chunk in memory.
            parts[name].append(Counted(pa.concat_arrays([table["key"]]), table["count"].to_numpy().copy()))
            waiting[name] += len(table)
        # Folding only once as much is waiting as is known keeps the time linear.
        for name in (name for name in parts if waiting[name] > max(len(parts[name][0].keys), LEAST_KEYS_AT_ONCE)):
            parts[name], waiting[name] = [fold(parts[name])], 0
    return dict(zip(recipe.categories, map_in_order(fold, map(parts.pop, recipe.categories), threads), strict=True))
