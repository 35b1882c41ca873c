"""How far two slots' rows differ. No figure depends on the order of the rows, or on how they are cut into blocks."""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from feedmill.checkpoints.config import Closeness
from feedmill.core.arrays import Array

ROUNDING = {
    dtype: Closeness(rtol=rtol, atol=1e-5, equal_nan=False)
    for dtype, rtol in {"float32": 1.3e-6, "float16": 1e-3, "bfloat16": 1.6e-2}.items()
}
"""PyTorch's defaults for each type: what another order of additions may cause."""
RELATIVE_LIMITS = {"share_within_0.1%": 0.001, "share_within_0.5%": 0.005}
WORST_ROWS, SHOWN_COLUMNS = 5, 64
LEAST_POWER = -50

WorstRow = tuple[float, int, int, Array, Array]
"""Its largest difference as a negative number, its key, that column, and the row on each side."""


def widened(values: Array) -> Array:
    with np.errstate(invalid="ignore"):  # damage can make a signalling NaN
        return values.astype(np.float64)


def is_close(test: Array, golden: Array, closeness: Closeness) -> Array:
    """For float64."""
    with np.errstate(all="ignore"):
        within = np.abs(test - golden) <= closeness.atol + closeness.rtol * np.abs(golden)
    close: Array = (test == golden) | (within & np.isfinite(test) & np.isfinite(golden))
    return close | (np.isnan(test) & np.isnan(golden)) if closeness.equal_nan else close


def exact_sum(values: Array) -> Fraction:
    """Of finite numbers, without the rounding that would make their order matter."""
    if values.dtype == np.float32 and len(values) < 2**29:  # float64 adds these exactly, if their exponent is the same
        values = np.bincount(values.view(np.uint32) >> 23 & 255, values)
    mantissas, exponents = np.frexp(values.astype(np.float64, copy=False))
    high, least = np.floor(mantissas * 2.0**27), int(exponents.min(initial=0))
    halves = (np.bincount(exponents - least, half) for half in (high, (mantissas * 2.0**27 - high) * 2.0**26))
    total = sum(((int(a) << 26) + int(b)) << shift for shift, (a, b) in enumerate(zip(*halves, strict=True)) if a or b)
    return total * Fraction(2) ** (least - 53)


def strict_number(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Bounds:
    closeness: Closeness
    rounding: Closeness
    max_magnitude: float


def worst_rows(gaps: Array, keys: Array, test: Array, golden: Array) -> list[WorstRow]:
    row_gaps = gaps.max(axis=1)
    rows = (row for row in np.lexsort((keys, -row_gaps))[:WORST_ROWS] if row_gaps[row])
    return [(-float(row_gaps[r]), int(keys[r]), int(gaps[r].argmax()), test[r].copy(), golden[r].copy()) for r in rows]


@dataclass
class Differences:
    """Of some pairs of rows. `add` merges those of others."""

    counts: Counter[str] = field(default_factory=Counter)
    sums: dict[str, Fraction] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)
    powers: Counter[int] = field(default_factory=Counter)
    mismatched_keys: list[Array] = field(default_factory=list)
    worst: list[WorstRow] = field(default_factory=list)

    def add(self, other: "Differences") -> None:
        self.counts.update(other.counts)
        self.powers.update(other.powers)
        self.sums |= {name: self.sums.get(name, 0) + value for name, value in other.sums.items()}
        self.maxima |= {name: max(self.maxima.get(name, 0), value) for name, value in other.maxima.items()}
        self.mismatched_keys += other.mismatched_keys
        self.add_worst(other.worst)

    def add_worst(self, rows: list[WorstRow]) -> None:
        by_key = {row[1]: row for row in self.worst + rows}
        self.worst = sorted(by_key.values(), key=lambda row: row[:2])[:WORST_ROWS]

    def raise_maximum(self, name: str, value: float) -> None:
        self.maxima[name] = max(self.maxima.get(name, 0), float(value))

    @classmethod
    def of_rows(cls, test: Array, golden: Array, keys: Array, bounds: Bounds) -> "Differences":
        """In float64, for rows of any numbers."""
        test, golden, closeness = widened(test), widened(golden), bounds.closeness
        is_finite, is_mismatch = np.isfinite(test) & np.isfinite(golden), ~is_close(test, golden, closeness)
        counts = {
            "elements_unequal": test != golden,
            "elements_mismatched": is_mismatch,
            "keys_beyond_rounding": (is_mismatch & ~is_close(test, golden, bounds.rounding)).any(axis=1),
        }
        shown = test, golden
        if not is_finite.all():
            counts |= {"nan_test": np.isnan(test), "nan_golden": np.isnan(golden), "not_finite": ~is_finite}
            counts |= {
                "inf_test": np.isinf(test),
                "inf_golden": np.isinf(golden),
                "incurable": is_mismatch & ~is_finite,
            }
            test, golden = np.where(is_finite, test, 0), np.where(is_finite, golden, 0)
        gaps, sizes = np.abs(test - golden), np.abs(golden)
        relative = np.divide(gaps, sizes, out=np.zeros_like(gaps), where=sizes > 0)
        is_off_zero = (sizes == 0) & (gaps > 0)
        counts |= {name: (relative >= limit) | is_off_zero for name, limit in RELATIVE_LIMITS.items()}
        maxima = {
            "max_rel_diff": relative.max(),
            "least_atol": (gaps - closeness.rtol * sizes).max(),
            "largest": max(np.abs(test).max(), sizes.max()),
        }
        terms = {"gaps": gaps, "squared_gaps": gaps**2, "test": test**2, "golden": golden**2, "products": test * golden}
        powers = np.bincount((np.floor(np.log10(gaps[gaps > 0])) - LEAST_POWER).astype(np.intp))
        return cls(
            Counter({name: int(np.count_nonzero(flags)) for name, flags in counts.items()}),
            {name: exact_sum(values.sum(axis=1)) for name, values in terms.items()},
            {name: float(value) for name, value in maxima.items()},
            Counter({int(power) + LEAST_POWER: int(powers[power]) for power in np.flatnonzero(powers)}),
            [keys[is_mismatch.any(axis=1)]],
            worst_rows(gaps, keys, *shown),
        )

    def _sum(self, name: str) -> Fraction:
        return self.sums.get(name, Fraction()) + self.sums.get("equal", 0)

    def _cosine(self) -> float | None:
        test, golden, products = map(self._sum, ("test", "golden", "products"))
        return math.copysign(min(math.sqrt(products**2 / (test * golden)), 1), products) if test and golden else None

    def _least_atol(self) -> float:
        """With room for float32's error, so that it does pass."""
        least = self.maxima.get("least_atol", 0.0)
        return least - 2e-7 * self.worst[0][0] if least > 0 else 0.0

    def bad_keys(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *self.mismatched_keys])

    def describe(self, elements: int, max_keys: int, ranks: int | None) -> dict[str, Any]:
        counts, keys = self.counts, self.bad_keys()
        firsts = np.sort(np.partition(keys, max_keys)[:max_keys] if len(keys) > max_keys else keys)
        finite = elements - counts["not_finite"]
        worst = [
            {"key": str(key), "abs_diff": -gap, "column": column}
            | {
                side: list(map(strict_number, row[:SHOWN_COLUMNS].tolist()))
                for side, row in zip(("test", "golden"), rows, strict=True)
            }
            for gap, key, column, *rows in self.worst
        ]
        largest = None
        if self.worst:
            _, key, column, test, golden = self.worst[0]
            largest = {"key": str(key), "column": column, "test": float(test[column]), "golden": float(golden[column])}
        plain = [
            "elements_unequal",
            "elements_mismatched",
            "nan_test",
            "nan_golden",
            "inf_test",
            "inf_golden",
            "keys_beyond_rounding",
        ]
        by_rank = np.bincount(keys % ranks, minlength=ranks).tolist() if ranks and len(keys) else None
        return {
            "elements_compared": elements,
            **{name: counts[name] for name in plain},
            "keys_mismatched": list(map(str, firsts.tolist())),
            "keys_mismatched_count": len(keys),
            "keys_mismatched_by_rank": by_rank,
            "max_abs_diff": -self.worst[0][0] if self.worst else 0.0,
            "max_abs_at": largest,
            "max_rel_diff": self.maxima.get("max_rel_diff", 0.0),
            "least_atol": None if counts["incurable"] else self._least_atol(),
            "mean_abs_diff": float(self.sums.get("gaps", 0) / finite) if finite else None,
            "l2_distance": math.sqrt(self.sums.get("squared_gaps", 0)),
            "l2_test": math.sqrt(self._sum("test")),
            "l2_golden": math.sqrt(self._sum("golden")),
            "cosine": self._cosine(),
            **{name: 1 - counts[name] / finite if finite else None for name in RELATIVE_LIMITS},
            "histogram": {f"1e{power}": self.powers[power] for power in sorted(self.powers)},
            "worst_rows": worst,
        }
