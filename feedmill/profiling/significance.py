"""Telling a difference from noise, when samples are few."""

import math

import numpy as np

from feedmill.core.arrays import Array

LEAST_SIGMAS = 3.7
"""Noise reaches this once in 10,000 tests, and a run makes hundreds."""


def is_above_noise(mean: float, variance_of_mean: float, freedom: float) -> bool:
    """Student's one-sided test, by Wallace's approximation of its quantiles."""
    if mean <= 0 or not variance_of_mean:
        return mean > 0
    sigmas = (
        math.sqrt(freedom * math.log1p(mean**2 / variance_of_mean / freedom)) * (8 * freedom + 1) / (8 * freedom + 3)
    )
    return sigmas >= LEAST_SIGMAS


def is_mean_positive(values: Array) -> bool:
    return is_above_noise(float(values.mean()), float(np.var(values, ddof=1)) / len(values), len(values) - 1)
