"""The type of a NumPy array whose elements may be anything, and randomness that no release of NumPy changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def scrambled(numbers: Array, seed: int) -> Array:
    """By SplitMix64."""
    mixed: Array = (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def permutation(count: int, seed: int) -> Array:
    return np.argsort(scrambled(np.arange(1, count + 1), seed))
