"""Figures that are fitted to a dense column once, and then stay: bucket edges, means and deviations."""

import numpy as np

from feedmill.core import progress
from feedmill.core.arrays import Array, scrambled
from feedmill.core.errors import InputError
from feedmill.records.chunks import StoredChunk
from feedmill.records.columns import Column
from feedmill.records.layout import Scaling
from feedmill.records.recipe import Recipe

MOST_SAMPLED_ROWS, MOST_SAMPLED_NUMBERS = 2**19, 2**23


def _nothing_to_fit(name: str, column: Column) -> InputError:
    what = "no range to cut. List its bucket edges" if column.has_slot else "no mean. Remove standardize, or the column"
    return InputError(f'Column "{name}" is missing in every row, so it has {what}.')


def sample_numbers(names: list[str], recipe: Recipe, chunks: list[StoredChunk]) -> dict[str, Array]:
    """Each column's filled rows, or a random part of them. Their numbers choose them, so subsets make no difference."""
    most_rows = min(
        MOST_SAMPLED_ROWS, MOST_SAMPLED_NUMBERS // max(1, sum(recipe.columns[n].length or 1 for n in names))
    )
    totals = {name: sum(chunk.summary.figures[name].filled for chunk in chunks) for name in names}
    for name in (name for name in names if not totals[name]):
        raise _nothing_to_fit(name, recipe.columns[name])
    parts, seen = {name: list[Array]() for name in names}, dict.fromkeys(names, 0)
    for chunk in chunks if names else ():
        progress.check()
        columns = chunk.read_rows(recipe)[1]
        for name in names:
            rows = columns[name].reshape(chunk.summary.rows, -1)
            rows = rows[~np.isnan(rows).all(axis=1)]
            draws = scrambled(np.arange(len(rows)) + seen[name], 1) / 2**64
            parts[name].append(rows[draws <= most_rows / totals[name]])
            seen[name] += len(rows)
    return {name: np.concatenate(parts.pop(name)) for name in names}


def fit_scaling(sample: Array) -> Scaling:
    """An element that never varies, or is never there, is not divided."""
    present = np.ma.masked_invalid(sample)
    deviations = np.where(present.max(axis=0) > present.min(axis=0), present.std(axis=0).filled(1), 1)
    deviations = np.where(np.isnan(sample).all(axis=0), 1, deviations)
    return Scaling(means=present.mean(axis=0).filled(0).tolist(), deviations=deviations.tolist())


def fit_edges(name: str, column: Column, chunks: list[StoredChunk], sample: Array | None) -> list[float]:
    if isinstance(column.buckets, list):
        return column.buckets
    if column.quantiles:
        assert sample is not None
        numbers = np.sort(sample.ravel())
        # An edge lies halfway between a quantile and the next larger number. So a value that fills several buckets
        # gets one of its own, and none changes its bucket if it comes as float32.
        quantiles = numbers[np.maximum(np.arange(1, column.quantiles) * len(numbers) // column.quantiles - 1, 0)]
        places = np.unique(np.searchsorted(numbers, quantiles, side="right"))
        places = places[places < len(numbers)]
        return list(
            np.maximum((numbers[places - 1] + numbers[places]) / 2, np.nextafter(numbers[places - 1], np.inf)).tolist()
        )
    assert column.buckets
    if not (ends := [end for chunk in chunks for end in chunk.summary.ranges.get(name, ())]):
        raise _nothing_to_fit(name, column)
    low, high = min(ends), max(ends)
    return [*(np.arange(1, column.buckets) * ((high - low) / column.buckets) + low).tolist(), high]
