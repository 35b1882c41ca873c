"""What one table says about itself: repeated keys, and for each slot NaN, infinity, magnitudes and norms."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from feedmill.checkpoints.differences import exact_sum
from feedmill.checkpoints.figures import reported_keys
from feedmill.checkpoints.key_names import KeyNames
from feedmill.checkpoints.tables import Table, live_blocks
from feedmill.core.arrays import Array
from feedmill.core.storage import FileInfo
from feedmill.core.work.workers import map_in_order


class _Measured(NamedTuple):
    counts: Counter[str]
    sum_of_squares: Fraction
    max_magnitude: float
    max_row_square: float
    is_row_finite: Array


def _measure(block: Array) -> _Measured:
    counts, is_row_finite = Counter[str](), np.ones(len(block), bool)
    if not (is_finite := np.isfinite(block)).all():
        counts.update(nan=int(np.isnan(block).sum()), inf=int(np.isinf(block).sum()))
        block, is_row_finite = np.where(is_finite, block, 0), np.asarray(is_finite.all(axis=1))
    squares = np.einsum("ij,ij->i", block, block, dtype=np.float64)
    counts["zero_rows"] = int((squares == 0).sum())
    largest = float(np.abs(block).max(initial=0)), float(squares.max(initial=0))
    return _Measured(counts, exact_sum(squares), *largest, is_row_finite)


def _slot_health(
    table: Table, name: str, is_live: Array, names: KeyNames | None, max_keys: int, threads: int
) -> dict[str, Any]:
    parts = list(map_in_order(_measure, live_blocks(table.slots[name], is_live), threads))
    counts, keys = sum((part.counts for part in parts), Counter[str]()), np.empty(0, np.int64)
    if counts["nan"] or counts["inf"]:
        keys = np.sort(table.stored_keys()[is_live][~np.concatenate([part.is_row_finite for part in parts])])
    return {
        "dim": table.slots[name].dim,
        **{figure: counts[figure] for figure in ("nan", "inf", "zero_rows")},
        "keys_not_finite": list(map(str, keys[:max_keys].tolist())),
        "keys_not_finite_count": len(keys),
        "max_magnitude": max((part.max_magnitude for part in parts), default=0.0),
        "l2_norm": math.sqrt(sum(part.sum_of_squares for part in parts)),
        "max_row_norm": math.sqrt(max((part.max_row_square for part in parts), default=0)),
    } | ({"keys_by_column": names.count_by_column(keys)} if names else {})


@dataclass(frozen=True)
class TableCheck:
    table: Table
    reads_rows: bool
    max_keys: int
    feature_map: FileInfo | None

    def run(self, threads: int) -> dict[str, Any]:
        repeated = np.empty(0, np.int64)
        for keys in self.table.layer_keys():
            keys.sort()
            if len(found := keys[1:][keys[1:] == keys[:-1]]):
                repeated = np.union1d(repeated, found)
        facts: dict[str, Any] = {
            "duplicate_keys": list(map(str, repeated[: self.max_keys].tolist())),
            "duplicate_keys_count": len(repeated),
        }
        if self.reads_rows and not len(repeated):
            is_live, names = self.table.live_rows(), KeyNames.of(self.feature_map, self.table.name)
            slots = {
                name: _slot_health(self.table, name, is_live, names, self.max_keys, threads)
                for name in self.table.slots
            }
            facts |= {"keys": int(is_live.sum()), "slots": slots}
            facts |= {"key_names": names.describe(reported_keys(facts))} if names else {}
        return facts
