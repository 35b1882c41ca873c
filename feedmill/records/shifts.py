"""How a column has changed from one run's new files to the next one's: plain breakage, and lesser shifts."""

from collections.abc import Collection, Iterator

import numpy as np

from feedmill.core.settings import Model
from feedmill.records.figures import TOP_VALUES, Figures, histograms

LEAST_ROWS, MOSTLY, ALMOST_NONE, BY_CHANCE, MOST_SCALING = 20, 0.5, 0.05, 1e-5, 10


def breakage(old: Figures, new: Figures) -> Iterator[str]:
    if old.filled > MOSTLY * old.rows and new.filled <= ALMOST_NONE * new.rows:
        yield f"is filled in {new.filled / new.rows:.0%} of rows, down from {old.filled / old.rows:.0%}"
    if len(new.labels) == 1 and len(old.labels) > 1:
        (value,) = new.labels
        # If both sides are alike, the chance that all the other values fell on the old side.
        others = old.rows - old.labels.get(value, 0)
        taken = np.arange(min(others, 10**6))
        if np.prod((old.rows - taken) / (old.rows + new.rows - taken)) < BY_CHANCE:
            yield f"is always {value}, but used to vary"
    is_comparable = old.distinct > 1 and new.filled >= LEAST_ROWS and new.known_share is not None
    if is_comparable and (old.known_share or 0) > MOSTLY and (new.known_share or 0) <= ALMOST_NONE:
        yield f"has known values in {new.known_share:.0%} of its cells, down from {old.known_share:.0%}"
    have_scales = min(old.distinct, new.distinct) > 2 and min(old.nonzero, new.nonzero) >= LEAST_ROWS
    if have_scales and not 1 / MOST_SCALING <= new.scale / old.scale <= MOST_SCALING:
        yield f"is typically {new.scale:.3g}, but used to be {old.scale:.3g}"


class Shift(Model):
    column: str
    size: float
    """From 0 to 1: the change of a share, or for numbers the Jensen-Shannon divergence in bits."""
    description: str
    before: dict[str, float]
    now: dict[str, float]


def _of_shares(column: str, before: dict[str, float], now: dict[str, float]) -> Shift:
    what = max(before, key=lambda what: abs(now[what] - before[what]))
    description = f"{what}: {now[what]:.1%}, was {before[what]:.1%}"
    return Shift(column=column, size=abs(now[what] - before[what]), description=description, before=before, now=now)


def _filled_in(own: dict[str, float], other: dict[str, float], values: list[str]) -> dict[str, float]:
    """A value that is not among the most frequent is given the benefit of the doubt."""
    most = min(own.values()) if len(own) == TOP_VALUES else 0
    return {f"value {value!r}": own[value] if value in own else min(most, other[value]) for value in values}


def _divergence(one: list[float], other: list[float]) -> float:
    sides = np.array([one, other])
    ratios = np.divide(sides, sides.mean(axis=0), out=np.ones_like(sides), where=sides > 0)
    return float((sides * np.log2(ratios)).sum() / 2)


def _shifts(column: str, old: Figures, new: Figures, is_watched: bool) -> Iterator[Shift]:
    yield _of_shares(column, {"missing": old.missing_share}, {"missing": new.missing_share})
    if old.known_share is not None and new.known_share is not None:
        yield _of_shares(column, {"known values": old.known_share}, {"known values": new.known_share})
    # A date or a visit's id, as far as the runs so far can tell.
    known_share = new.known_share if old.known_share is None else old.known_share
    is_always_new = known_share is not None and known_share <= ALMOST_NONE and not is_watched
    if (before := old.value_shares) and (now := new.value_shares) and not is_always_new:
        values = list(before | now)
        yield _of_shares(column, _filled_in(before, now, values), _filled_in(now, before, values))
    if old.points and new.points and (is_watched or max(old.distinct, new.distinct) > 1):
        before, now = histograms(old.points, new.points)
        size, medians = (
            _divergence(list(before.values()), list(now.values())),
            np.median([new.points, old.points], axis=1),
        )
        description = "median: {:.6g}, was {:.6g}".format(*medians)
        yield Shift(column=column, size=size, description=description, before=before, now=now)


def rank_shifts(old: dict[str, Figures], new: dict[str, Figures], watched: Collection[str]) -> list[Shift]:
    """Each column's largest, and the largest of those first. One that looks like a date counts only if `watched`."""
    largest = (
        max(_shifts(name, old[name], new[name], name in watched), key=lambda shift: shift.size)
        for name in new
        if name in old
    )
    return sorted((shift for shift in largest if shift.size > 0), key=lambda shift: -shift.size)
