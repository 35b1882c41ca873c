"""A column's figures, which add up from chunks to files."""

from collections import Counter

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.records.cells import Converted

SAMPLED_NUMBERS, TOP_LABELS = 2048, 16


class Figures(Model):
    rows: int = 0
    filled: int = 0
    distinct: int = 0
    """The most different values in one chunk's sample. A date has one or two, however many files there are."""
    nonzero: float = 0
    log10_sum: float = 0
    """Of the nonzero numbers' sizes. Both are estimated from a sample."""
    labels: dict[str, int] = {}
    """The most frequent values of a label."""
    known_share: float | None = None
    """Of the filled cells, those whose value was in the map before."""

    def __add__(self, other: "Figures") -> "Figures":
        sums = {name: getattr(self, name) + getattr(other, name) for name in ("rows", "filled", "nonzero", "log10_sum")}
        labels = dict((Counter(self.labels) + Counter(other.labels)).most_common(TOP_LABELS))
        return Figures(**sums, distinct=max(self.distinct, other.distinct), labels=labels)

    @property
    def scale(self) -> float:
        """The geometric mean, which an outlier hardly moves."""
        return float(10 ** (self.log10_sum / self.nonzero))


def figures_of(converted: Converted, is_kept: Array, is_label: bool) -> Figures:
    is_filled = is_kept & ~converted.find_empty()
    rows, filled = int(np.count_nonzero(is_kept)), int(np.count_nonzero(is_filled))
    if is_label:
        values, counts = np.unique(converted.values[is_filled], return_counts=True)
        labels = {str(values[at]): int(counts[at]) for at in np.argsort(-counts, kind="stable")[:TOP_LABELS]}
        return Figures(rows=rows, filled=filled, labels=labels)
    step = len(is_filled) // SAMPLED_NUMBERS | 1
    sample = np.flatnonzero(is_filled[::step]) * step
    distinct = len(np.unique(converted.values[sample]))
    numbers = converted.numbers_at(sample) if converted.numbers_at else np.empty(0)
    logs, weight = np.log10(np.abs(numbers[numbers != 0])), filled / max(len(sample), 1)
    return Figures(
        rows=rows, filled=filled, distinct=distinct, nonzero=len(logs) * weight, log10_sum=logs.sum() * weight
    )
