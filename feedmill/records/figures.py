"""A column's figures, which add up from chunks to files."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.records.columns import Column
from feedmill.records.texts import Converted

SAMPLED_NUMBERS, TOP_VALUES, POINTS, BINS = 2048, 16, 50, 10


class Figures(Model):
    rows: int = 0
    filled: int = 0
    distinct: int = 0
    """The most different values in one chunk, or in its sample. A date has one or two, however many files there are."""
    nonzero: float = 0
    log10_sum: float = 0
    """Of the nonzero numbers' sizes. Both are estimated from a sample."""
    points: list[float] = []
    """Evenly spaced quantiles of its numbers, before any transform."""
    labels: dict[str, int] = {}
    """The most frequent values of a label."""
    top_shares: dict[str, float] = {}
    """The most frequent values of a categorical column."""
    known_share: float | None = None
    """Of the filled cells, those whose value was in the map before."""

    @classmethod
    def total(cls, parts: Sequence["Figures"]) -> "Figures":
        sums = {name: sum(getattr(each, name) for each in parts) for name in ("rows", "filled", "nonzero", "log10_sum")}
        labels = Counter[str]()
        for each in parts:
            labels.update(each.labels)
        weights = [each.filled for each in parts for _ in each.points]
        return cls(
            **sums,
            distinct=max((each.distinct for each in parts), default=0),
            points=_points(np.array([point for each in parts for point in each.points]), np.array(weights)),
            labels=dict(labels.most_common(TOP_VALUES)),
        )

    @property
    def scale(self) -> float:
        """The geometric mean, which an outlier hardly moves."""
        return float(10 ** (self.log10_sum / self.nonzero))

    @property
    def missing_share(self) -> float:
        return 1 - self.filled / self.rows

    @property
    def value_shares(self) -> dict[str, float]:
        return {} if self.points else self.top_shares or {value: n / self.filled for value, n in self.labels.items()}


def _points(numbers: Array, weights: Array) -> list[float]:
    if not len(numbers):
        return []
    order = np.argsort(numbers, kind="stable")
    reached = np.cumsum(weights[order])
    return list(numbers[order][np.searchsorted(reached, (np.arange(POINTS) + 0.5) / POINTS * reached[-1])].tolist())


def histograms(*sides: list[float]) -> list[dict[str, float]]:
    """The share of each side's points in the same bins, which hold about a tenth of all points each."""
    edges = np.unique(np.quantile(np.concatenate(sides), np.arange(1, BINS + 1) / BINS, method="lower"))
    shares = [np.bincount(np.searchsorted(edges, side), minlength=len(edges)) / len(side) for side in sides]
    return [
        {
            f"up to {np.format_float_positional(edge, trim='-')}": float(share)
            for edge, share in zip(edges, each, strict=True)
        }
        for each in shares
    ]


def figures_of(converted: Converted, is_kept: Array, column: Column) -> Figures:
    is_filled = is_kept & ~converted.find_empty()
    rows, filled = int(np.count_nonzero(is_kept)), int(np.count_nonzero(is_filled))
    if column.role == "passthrough":
        return Figures(rows=rows, filled=filled)
    if column.is_category:
        has_missing = filled < rows and column.role != "multi"
        return Figures(rows=rows, filled=filled, distinct=len(converted.keys) - has_missing)
    step = len(is_filled) // SAMPLED_NUMBERS | 1
    sample = np.flatnonzero(is_filled[::step]) * step
    distinct = len(np.unique(converted.values[sample]))
    if column.role == "label":
        values, counts = np.unique(converted.values[is_filled], return_counts=True)
        labels = {str(values[at]): int(counts[at]) for at in np.argsort(-counts, kind="stable")[:TOP_VALUES]}
        points = _points(values, counts) if column.type == "float32" or len(values) > TOP_VALUES else []
        return Figures(rows=rows, filled=filled, distinct=distinct, labels=labels, points=points)
    numbers = converted.numbers_at(sample) if converted.numbers_at else np.empty(0)
    logs, weight = np.log10(np.abs(numbers[numbers != 0])), filled / max(len(numbers), 1)
    return Figures(
        rows=rows,
        filled=filled,
        distinct=distinct,
        nonzero=len(logs) * weight,
        log10_sum=logs.sum() * weight,
        points=_points(numbers, np.ones(len(numbers))),
    )


class ColumnReport(Model):
    """A column's figures in the files that were last compared."""

    rows: int
    missing_share: float
    known_share: float | None
    top_values: dict[str, float]
    """The shares of a categorical column's most frequent values, or a label's rates."""
    histogram: dict[str, float]

    @classmethod
    def of(cls, figures: Figures) -> "ColumnReport":
        return cls(
            rows=figures.rows,
            missing_share=figures.missing_share,
            known_share=figures.known_share,
            top_values=figures.value_shares,
            histogram=histograms(figures.points)[0] if figures.points else {},
        )
