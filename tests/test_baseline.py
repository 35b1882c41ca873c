"""Which differences between two captures count as a slowdown."""

import numpy as np
import pytest

from feedmill.profiling.baseline import ProfileReport, compare, time_figures


def fails(before, now):
    old, new = (list(time_figures("op", times, ("mean",))) for times in (before, now))
    return (
        compare(new, ProfileReport.model_construct(timings=old), 0.1, lambda each: each.share)[0]["status"] == "failed"
    )


@pytest.mark.parametrize(
    ("factors", "is_slower"),
    [
        (np.repeat([1, 5], 50), True),
        (np.linspace(1, 4, 100), True),
        (np.repeat([1, 10], [70, 30]), True),
        (np.repeat([2, 300, 2], [40, 1, 59]), True),
        (np.repeat([1, 300, 1], [40, 1, 59]), False),
    ],
)
def test_an_uneven_slowdown_counts_but_one_hiccup_does_not(factors, is_slower):
    rng = np.random.default_rng(0)
    warm_up = np.repeat([30, 1], [1, 99])
    assert fails(rng.lognormal(0, 0.1, 90) * warm_up[:90], rng.lognormal(0, 0.1, 100) * warm_up * factors) == is_slower


@pytest.mark.parametrize(("count", "spread"), [(6, 0.3), (30, 0.5), (300, 1)])
def test_noise_alone_hardly_ever_fails(count, spread):
    rng = np.random.default_rng(0)
    assert sum(fails(*rng.lognormal(0, spread, (2, count))) for _ in range(1000)) <= 2
