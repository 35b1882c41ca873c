"""A table that is known to be whole, and reading it. Keys are held in memory; rows never are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from feedmill.checkpoints.slots import KEY, Slot
from feedmill.core.arrays import Array
from feedmill.core.storage import FileInfo

EMBEDDING = "embedding"


def _sort_with_rows(keys: Array) -> tuple[Array, Array]:
    """A stable argsort, several times faster: a plain sort of each key's leading bits with its row packed behind."""
    if not len(keys):
        return keys, np.empty(0, np.int64)
    row_bits, least = len(keys).bit_length(), keys.min()
    packed = (keys - least).view(np.uint64)
    packed >>= np.uint64(max(0, int(packed.max()).bit_length() + row_bits - 64))
    packed <<= np.uint64(row_bits)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    is_tied = (packed[1:] ^ packed[:-1]) < 2**row_bits
    packed &= np.uint64(2**row_bits - 1)
    rows = packed.view(np.int64)
    keys = keys.take(rows)
    # Keys with the same leading bits lie together, in the order of their rows.
    tied = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
    order = tied[np.argsort(keys[tied], kind="stable")]
    keys[tied], rows[tied] = keys[order], rows[order]
    return keys, rows


@dataclass(frozen=True)
class Table:
    name: str
    layers: list[Slot]
    """The keys of a base and of each delta that lies over it. Without any, a row's key is its number."""
    slots: dict[str, Slot]
    """Their rows go with the layers' keys."""
    files: list[FileInfo]
    """All that it was made from."""

    @property
    def stored_rows(self) -> int:
        return self.slots[EMBEDDING].rows

    @property
    def size_bytes(self) -> int:
        return sum(slot.size_bytes for slot in (*self.layers, *self.slots.values()))

    def layer_keys(self) -> Iterator[Array]:
        return (layer.whole().ravel() for layer in self.layers)

    def stored_keys(self) -> Array:
        """One for each stored row."""
        layers = list(self.layer_keys()) or [np.arange(self.stored_rows)]
        return layers[0] if len(layers) == 1 else np.concatenate(layers)

    def index(self) -> tuple[Array, Array]:
        """The keys in numeric order, and the row of each. Where a delta repeats a key, its row counts."""
        if not self.layers:
            return self.stored_keys(), self.stored_keys()
        keys, rows = _sort_with_rows(self.stored_keys())
        if len(self.layers) > 1 and len(keys):
            is_last = np.append(keys[1:] != keys[:-1], True)
            return keys[is_last], rows[is_last]
        return keys, rows

    def live_rows(self) -> Array:
        """For each stored row, whether it counts, since no delta replaces it."""
        is_live = np.full(self.stored_rows, len(self.layers) < 2)
        if len(self.layers) > 1:
            is_live[self.index()[1]] = True
        return is_live

    def keys(self) -> Array:
        return self.index()[0]

    def lookup(self, keys: Sequence[int] | Array, slot: str = EMBEDDING) -> Array:
        """A row for each key. Raises KeyError for one that the table lacks."""
        wanted, (known, rows) = np.asarray(keys, KEY), self.index()
        if len(absent := wanted[~np.isin(wanted, known)]):
            raise KeyError(int(absent[0]))
        return self.slots[slot].take(rows[np.searchsorted(known, wanted)])


def live_blocks(slot: Slot, is_live: Array, rows: int | None = None) -> Iterator[Array]:
    for start, block in slot.blocks(rows):
        flags = is_live[start : start + len(block)]
        yield block if flags.all() else block[flags]


Tables = dict[str, Table | None]
"""By name. One that has a problem is None."""
