"""The differences of ordinary rows, in float32.

float64 decides each element that lies near a bound, and each row that could be among the worst. So verdicts,
counts of mismatches, the worst rows and the largest relative difference are exact. The other figures have float32's
precision. Which way a row takes depends on that row alone, so no figure depends on the rows' order.
"""

import math
from collections import defaultdict

import numpy as np

from feedmill.checkpoints.config import Closeness
from feedmill.checkpoints.differences import (
    RELATIVE_LIMITS,
    WORST_ROWS,
    Bounds,
    Differences,
    WorstRow,
    exact_sum,
    is_close,
    widened,
    worst_rows,
)
from feedmill.core.arrays import Array

SLACK, TINY = 1e-6, 1e-26
"""More than float32 can be off by in the few operations here: relatively, and where numbers underflow."""
LARGEST, LEAST_SQUARED_GAP = 1e18, 1e-30


def _dots(one: Array, other: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", one, other))


def _float32_from(number: float) -> np.float32:
    """The least float32 that is not below it."""
    rounded = np.float32(number)
    return rounded if float(rounded) >= number else np.nextafter(rounded, np.float32(np.inf))


class _Step:
    """Pairs of rows that differ, and whose squares fit float32."""

    def __init__(self, test: Array, golden: Array, gaps: Array, keys: Array) -> None:
        self.test, self.golden, self.gaps, self.keys = test, golden, gaps, keys
        self.sizes, self.top = np.abs(golden), float(gaps.max())

    def exact_gaps(self, places: Array) -> Array:
        return np.asarray(np.abs(widened(self.test.take(places)) - widened(self.golden.take(places))))

    def beyond(self, closeness: Closeness) -> tuple[Array | None, float]:
        """Which elements are not close, unless none is; and an `atol` with which all would be."""
        rtol, atol = min(closeness.rtol, LARGEST), min(closeness.atol, 4 * LARGEST)
        # Each element's excess is overestimated, by less than the margin.
        excess = self.sizes * np.float32(-rtol * (1 - SLACK) if rtol > 1e-30 else 0)
        excess += self.gaps
        most, margin = float(excess.max()), 3 * SLACK * (self.top + atol) + TINY
        if most < atol - margin:
            return None, most
        flags, is_sure = excess > np.float32(atol - margin), excess > np.float32(atol + margin)
        if atol < margin:
            flags &= self.gaps > 0
        if np.count_nonzero(flags) > np.count_nonzero(is_sure):
            places = np.flatnonzero(flags ^ is_sure)
            flags.put(places, ~is_close(widened(self.test.take(places)), widened(self.golden.take(places)), closeness))
        return flags, most


class QuickDifferences:
    def __init__(self, bounds: Bounds, worst: list[WorstRow], max_rel_diff: float) -> None:
        """The worst that other rows are known to have spare the search for lesser ones."""
        self._bounds, self._total = bounds, Differences(worst=worst, maxima={"max_rel_diff": max_rel_diff})
        self._terms = defaultdict[str, list[Array]](list)
        self._most_square = np.float32(min(bounds.max_magnitude, LARGEST) ** 2 / 2)

    def _add_mismatches(self, step: _Step) -> None:
        total, rounding = self._total, self._bounds.rounding
        flags, most = step.beyond(self._bounds.closeness)
        total.raise_maximum("least_atol", most)
        if flags is None:
            return
        total.counts["elements_mismatched"] += int(np.count_nonzero(flags))
        total.mismatched_keys.append(step.keys[flags.any(axis=1)])
        if step.top > rounding.atol * (1 - SLACK) and (is_far := step.beyond(rounding)[0]) is not None:
            total.counts["keys_beyond_rounding"] += int(np.count_nonzero((is_far & flags).any(axis=1)))

    def _add_sizes(self, step: _Step) -> None:
        """Counting down by powers of ten is much faster than taking logarithms."""
        unequal, counted, power = int(np.count_nonzero(step.gaps > 0)), 0, math.floor(math.log10(step.top) + SLACK)
        self._total.counts["elements_unequal"] += unequal
        while counted < unequal:
            reached = int(np.count_nonzero(step.gaps >= _float32_from(float(f"1e{power}"))))
            self._total.powers.update({power: reached - counted} if reached > counted else {})
            counted, power = reached, power - 1

    def _add_relative(self, step: _Step) -> float:
        """Gives the largest, which is infinite if a golden 0 is missed."""
        total, relative = self._total, step.gaps / step.sizes
        if math.isnan(top := float(relative.max())):
            top = float(np.fmax.reduce(relative, axis=None))
        total.counts.update(
            {
                name: int(np.count_nonzero(relative >= at))
                for name, at in RELATIVE_LIMITS.items()
                if top >= at * (1 - SLACK)
            }
        )
        if math.isinf(finite_top := top):
            relative[step.sizes == 0] = 0
            finite_top = float(relative.max())
        if finite_top and finite_top * (1 + SLACK) >= total.maxima["max_rel_diff"]:
            places = np.flatnonzero(relative >= np.float32(finite_top * (1 - SLACK)))
            total.raise_maximum("max_rel_diff", (step.exact_gaps(places) / step.sizes.take(places)).max())
        return top

    def _add_worst(self, step: _Step, is_exact: bool) -> None:
        worst = self._total.worst
        least, last_key = (-worst[-1][0], worst[-1][1]) if len(worst) == WORST_ROWS else (0, 0)
        if step.top < np.float32(least):
            return
        if is_exact and step.top == least:  # as when one number was added everywhere, so that only keys decide
            rows = np.flatnonzero(step.keys < last_key)
        else:
            row_gaps = step.gaps.max(axis=1)
            rows = np.flatnonzero(row_gaps >= max(np.sort(row_gaps)[-WORST_ROWS:][0], np.float32(least)))
        if len(rows):
            test, golden = step.test[rows], step.golden[rows]
            gaps = step.gaps[rows] if is_exact else np.abs(widened(test) - widened(golden))
            self._total.add_worst(worst_rows(gaps, step.keys[rows], test, golden))

    def add(self, test: Array, golden: Array, keys: Array) -> None:
        """Call it with NumPy's warnings off."""
        terms = {"test": _dots(test, test)}
        is_ordinary = terms["test"] < self._most_square
        if is_ordinary.all() and np.array_equal(test[0], golden[0]) and np.array_equal(test, golden):
            self._terms["equal"].append(terms["test"])
            return
        gaps = test - golden
        np.abs(gaps, out=gaps)
        terms |= {"golden": _dots(golden, golden), "squared_gaps": _dots(gaps, gaps)}
        terms |= {"products": _dots(test, golden), "gaps": np.einsum("ij->i", gaps)}
        is_quick = is_ordinary & (terms["golden"] < self._most_square) & (terms["squared_gaps"] > LEAST_SQUARED_GAP)
        if not is_quick.all():
            self._terms["equal"].append(terms["test"][is_equal := is_ordinary & (terms["gaps"] == 0)])
            if (is_odd := ~is_quick & ~is_equal).any():
                self._total.add(Differences.of_rows(test[is_odd], golden[is_odd], keys[is_odd], self._bounds))
            test, golden, gaps, keys = (each[is_quick] for each in (test, golden, gaps, keys))
            terms = {name: each[is_quick] for name, each in terms.items()}
        if len(keys):
            for name, each in terms.items():
                self._terms[name].append(each)
            self._add_mismatches(step := _Step(test, golden, gaps, keys))
            self._add_sizes(step)
            # float32 subtracts exactly where one number is within a factor of two of the other.
            self._add_worst(step, is_exact=self._add_relative(step) < 0.49)

    def result(self) -> Differences:
        self._total.add(Differences(sums={name: exact_sum(np.concatenate(each)) for name, each in self._terms.items()}))
        return self._total
