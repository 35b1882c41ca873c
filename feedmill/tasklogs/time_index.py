"""Looking rows up by a key and a time, for many at once."""

import numpy as np

from feedmill.core.arrays import Array
from feedmill.profiling.text_columns import batches

HALF = np.uint64(32)


class TimeIndex:
    """Of rows with 32-bit keys, in order of time. A place counts the rows in order of key, then time."""

    def __init__(self, keys: Array, times: Array) -> None:
        self._times = times
        self._packed = np.sort(keys.astype(np.uint64) << HALF | np.arange(len(keys), dtype=np.uint64))

    def places(self, keys: Array, times: Array) -> Array:
        """Of each key's first row at or after its time, or else of where that would be."""
        places = np.empty(len(keys), np.int64)
        for part in batches(len(keys)):
            # A batch's times lie close together, so most of the index need not be searched.
            first, last = np.searchsorted(self._times, [times[part].min(), times[part].max()])
            ranks = (np.searchsorted(self._times[first:last], times[part]) + first).astype(np.uint64)
            wanted = keys[part].astype(np.uint64) << HALF | ranks
            order = np.argsort(wanted)
            places[part][order] = np.searchsorted(self._packed, wanted[order])
        return places

    def rows(self, places: Array) -> Array:
        return self._packed[places].astype(np.uint32).astype(np.int64)

    def _row_of(self, keys: Array, places: Array) -> Array:
        """-1 where a place is not one of that key's."""
        if not len(self._packed):
            return np.full(len(keys), -1)
        inside = places.clip(0, len(self._packed) - 1)
        return np.where((places == inside) & (self._packed[inside] >> HALF == keys), self.rows(inside), -1)

    def earliest(self, keys: Array) -> Array:
        """Each key's first row, or -1."""
        return self._row_of(keys, np.searchsorted(self._packed, keys.astype(np.uint64) << HALF))

    def nearest(self, keys: Array, times: Array) -> Array:
        """Each key's row that is nearest in time, the earlier on a tie, or -1."""
        places = self.places(keys, times)
        before, after = self._row_of(keys, places - 1), self._row_of(keys, places)
        if not len(self._packed):
            return after
        is_before = (before >= 0) & ((after < 0) | (times - self._times[before] <= self._times[after] - times))
        rows = np.where(is_before, before, after)
        tied = np.flatnonzero(is_before & (self._times[np.maximum(before - 1, 0)] == self._times[before]))
        rows[tied] = self.rows(self.places(keys[tied], self._times[rows[tied]]))
        return rows
