"""What one table says about itself: repeated keys, and for each slot NaN, infinity, magnitudes and norms."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from feedmill.checkpoints.differences import exact_sum
from feedmill.checkpoints.tables import Table
from feedmill.numeric import Array
from feedmill.workers import map_in_order


def _measure(block: Array) -> tuple[Counter[str], Fraction, float, float]:
    counts = Counter[str]()
    if not (is_finite := np.isfinite(block)).all():
        counts.update(nan=int(np.isnan(block).sum()), inf=int(np.isinf(block).sum()))
        block = np.where(is_finite, block, 0)
    squares = np.einsum("ij,ij->i", block, block, dtype=np.float64)
    counts["zero_rows"] = int((squares == 0).sum())
    return counts, exact_sum(squares), float(np.abs(block).max(initial=0)), float(squares.max(initial=0))


def _slot_health(table: Table, name: str, rows: Array, threads: int) -> dict[str, Any]:
    parts = list(map_in_order(_measure, table.live_blocks(name, rows), threads))
    counts = sum((part[0] for part in parts), Counter[str]())
    return {
        "dim": table.slots[name].dim,
        **{figure: counts[figure] for figure in ("nan", "inf", "zero_rows")},
        "max_magnitude": max((part[2] for part in parts), default=0.0),
        "l2_norm": math.sqrt(sum(part[1] for part in parts)),
        "max_row_norm": math.sqrt(max((part[3] for part in parts), default=0)),
    }


@dataclass(frozen=True)
class TableCheck:
    table: Table
    reads_rows: bool
    max_keys: int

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
            rows = self.table.index()[1]
            facts |= {
                "keys": len(rows),
                "slots": {name: _slot_health(self.table, name, rows, threads) for name in self.table.slots},
            }
        return facts
