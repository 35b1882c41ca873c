"""A table that is known to be whole, and reading it. Keys are held in memory; rows never are."""

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from feedmill.core import progress, storage
from feedmill.core.arrays import Array
from feedmill.core.errors import NotReadyError
from feedmill.core.storage import FileInfo

KEY, VALUE = np.dtype("<i8"), np.dtype("<f4")
BLOCK_BYTES = 4 * 2**20


def read_into(files: Sequence[FileInfo], arrays: Iterator[Array]) -> Iterator[Array]:
    """Fill each array in turn from the files, which are read once, from start to end."""
    array, rest = None, memoryview(b"")
    for info in files:
        left = info.size_bytes
        with storage.open_file(info.uri) as file:
            while left:
                if not rest:
                    rest = (array := next(arrays)).data.cast("B")
                count = file.readinto(rest[:left])  # type: ignore[attr-defined]
                if not count:
                    raise NotReadyError(f"{info.uri} changed while it was read. Run again.")
                progress.advance(count)
                rest, left = rest[count:], left - count
                if not rest and array is not None:
                    yield array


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
class Slot:
    dim: int
    files: list[FileInfo]
    """Their rows, one after another, go with the table's keys."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def rows_in(self, size_bytes: int) -> int:
        return max(1, size_bytes // (VALUE.itemsize * max(self.dim, 1)))

    def blocks(self, block_bytes: int | None = None) -> Iterator[tuple[int, Array]]:
        """Rows in order, each block with the number of its first."""
        count, step = self.size_bytes // (VALUE.itemsize * max(self.dim, 1)), self.rows_in(block_bytes or BLOCK_BYTES)
        starts = range(0, count, step)
        arrays = (np.empty((min(step, count - start), self.dim), VALUE) for start in starts)
        return zip(starts, read_into(self.files, arrays), strict=True)

    def mapped(self) -> Array | None:
        """All rows, if they lie in one local file."""
        if len(self.files) != 1 or not storage.is_local(self.files[0].uri) or not self.size_bytes:
            return None
        with storage.backend(uri := self.files[0].uri), open(uri, "rb") as file:
            try:
                # Populating reads the file in order, where later faults would jump around in it.
                flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
                mapped = mmap.mmap(file.fileno(), self.size_bytes, flags, mmap.PROT_READ)
                return np.frombuffer(mapped, VALUE).reshape(-1, self.dim)
            except ValueError as error:
                raise NotReadyError(f"{uri} changed while it was read. Run again.") from error


@dataclass(frozen=True)
class Table:
    name: str
    layers: list[list[FileInfo]]
    """The key files of a base and of each delta that lies over it."""
    slots: dict[str, Slot]
    files: list[FileInfo]
    """All that it was made from."""

    @property
    def stored_rows(self) -> int:
        return sum(file.size_bytes for layer in self.layers for file in layer) // KEY.itemsize

    def layer_keys(self) -> Iterator[Array]:
        for layer in self.layers:
            empty = np.empty(sum(file.size_bytes for file in layer) // KEY.itemsize, KEY)
            yield next(read_into(layer, iter([empty])), empty)

    def stored_keys(self) -> Array:
        """One for each stored row."""
        layers = list(self.layer_keys())
        return layers[0] if len(layers) == 1 else np.concatenate(layers)

    def index(self) -> tuple[Array, Array]:
        """The keys in numeric order, and the row of each. Where a delta repeats a key, its row counts."""
        keys, rows = _sort_with_rows(self.stored_keys())
        if len(self.layers) > 1 and len(keys):
            is_last = np.append(keys[1:] != keys[:-1], True)
            return keys[is_last], rows[is_last]
        return keys, rows

    def live_blocks(self, slot: str, rows: Array) -> Iterator[Array]:
        """A slot's rows in stored order, without those that a delta replaces. `rows` is from `index`."""
        is_live = np.zeros(self.stored_rows, bool)
        is_live[rows] = True
        for start, block in self.slots[slot].blocks():
            flags = is_live[start : start + len(block)]
            yield block if flags.all() else block[flags]

    def keys(self) -> Array:
        return self.index()[0]

    def lookup(self, keys: Sequence[int] | Array, slot: str = "embedding") -> Array:
        """A row for each key. Raises KeyError for one that the table lacks."""
        wanted, (known, rows) = np.asarray(keys, KEY), self.index()
        if len(absent := wanted[~np.isin(wanted, known)]):
            raise KeyError(int(absent[0]))
        rows, stored = rows[np.searchsorted(known, wanted)], self.slots[slot]
        found, row_bytes, first = np.empty((len(rows), stored.dim), VALUE), stored.dim * VALUE.itemsize, 0
        for info in stored.files:
            with storage.open_file(info.uri) as file:
                for place in np.flatnonzero((rows >= first) & (rows < first + info.size_bytes // row_bytes)):
                    file.seek(int(rows[place] - first) * row_bytes)
                    found[place] = np.frombuffer(file.read(row_bytes), VALUE)
            first += info.size_bytes // row_bytes
        return found
