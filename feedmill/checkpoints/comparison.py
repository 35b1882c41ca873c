"""Comparing two tables over the keys that they share, whatever the order of their rows."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from feedmill.checkpoints.config import Closeness
from feedmill.checkpoints.differences import ROUNDING, Bounds, Differences
from feedmill.checkpoints.figures import reported_keys
from feedmill.checkpoints.key_names import KeyNames
from feedmill.checkpoints.quick_differences import QuickDifferences
from feedmill.checkpoints.slots import FLOATS, VALUE, Slot
from feedmill.checkpoints.tables import Table
from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.storage import FileInfo
from feedmill.core.work.workers import map_in_order

STEP_BYTES = 2**21  # with smaller steps, threads spend their time waiting for the GIL
WINDOW_BYTES = 32 * 2**20
NO_ROW = -1


@dataclass(frozen=True)
class Join:
    keys: Array
    partners: Array
    """For each stored row of the test side: its key, and the golden row with that key or NO_ROW."""
    facts: dict[str, Any]


def join_keys(test: Table, golden: Table, max_keys: int, threads: int) -> Join:
    (keys, rows), (golden_keys, golden_rows) = map_in_order(Table.index, [test, golden], threads)
    counts = len(keys), len(golden_keys)
    only = {"test": keys[:0], "golden": keys[:0]}
    if not np.array_equal(keys, golden_keys):
        places = np.searchsorted(golden_keys, keys)
        is_shared = (places < len(golden_keys)) & (np.append(golden_keys, 0)[places] == keys)
        places = places[is_shared]
        only = {"test": keys[~is_shared], "golden": np.delete(golden_keys, places)}
        keys, rows, golden_rows = keys[is_shared], rows[is_shared], golden_rows[places]
    partners = np.full(test.stored_rows, NO_ROW)
    partners[rows] = golden_rows
    facts: dict[str, Any] = {
        "keys_test": counts[0],
        "keys_golden": counts[1],
        "keys_shared": len(keys),
        "key_overlap": len(keys) / (sum(counts) - len(keys)) if any(counts) else 1.0,
    }
    for side, odd in only.items():
        facts |= {
            f"keys_only_in_{side}": list(map(str, odd[:max_keys].tolist())),
            f"keys_only_in_{side}_count": len(odd),
        }
    return Join(test.stored_keys(), partners, facts)


@dataclass(frozen=True)
class _Pairs:
    """Row i of `test` goes with row `partners[i]` of `golden`."""

    test: Array
    golden: Array
    partners: Array
    keys: Array


def _fits_in_memory(size_bytes: int) -> bool:
    return size_bytes < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def _pairs_through_a_file(test: Slot, golden: Slot, join: Join) -> Iterator[_Pairs]:
    """Sorts the test rows by their window of the golden side, so that both are read once, from start to end."""
    window_rows, row_bytes = golden.rows_in(WINDOW_BYTES), test.dim * VALUE.itemsize
    windows = join.partners // window_rows
    rows = np.argsort(windows, kind="stable")[np.count_nonzero(windows == NO_ROW) :]
    sizes = np.bincount(windows[rows], minlength=golden.rows // window_rows + 1)
    starts = np.cumsum(sizes) - sizes
    with storage.backend("the temporary folder"), TemporaryFile() as spilled:
        filled = starts.copy()
        for start, block in test.blocks(window_rows):
            of_block = windows[start : start + len(block)]
            order = np.argsort(of_block, kind="stable")
            numbers, firsts = np.unique(of_block[order], return_index=True)
            for window, members in zip(numbers, np.split(order, firsts[1:]), strict=True):
                if window != NO_ROW:
                    spilled.seek(filled[window] * row_bytes)
                    spilled.write(block[members].data)
                    filled[window] += len(members)
        spilled.seek(0)
        for window, (start, block) in enumerate(golden.blocks(window_rows)):
            members = rows[starts[window] : starts[window] + sizes[window]]
            theirs = np.frombuffer(spilled.read(len(members) * row_bytes), VALUE).reshape(-1, test.dim)
            yield _Pairs(theirs, block, join.partners[members] - start, join.keys[members])


def _pairs(test: Slot, golden: Slot, join: Join) -> Iterator[_Pairs]:
    """The test side is never mapped: a mapped file that a new save cuts short would kill the process."""
    if test.rows == golden.rows and np.array_equal(join.partners, np.arange(test.rows)):
        for (start, block), (_, theirs) in zip(test.blocks(), golden.blocks(), strict=True):
            yield _Pairs(block, theirs, np.arange(len(block)), join.keys[start : start + len(block)])
        return
    if (all_golden := golden.mapped() if _fits_in_memory(golden.size_bytes) else None) is None:
        yield from _pairs_through_a_file(test, golden, join)
        return
    for start, block in test.blocks():
        span = slice(start, start + len(block))
        partners, keys = join.partners[span], join.keys[span]
        is_shared = partners != NO_ROW
        yield (
            _Pairs(block, all_golden, partners, keys)
            if is_shared.all()
            else _Pairs(block[is_shared], all_golden, partners[is_shared], keys[is_shared])
        )


def _compare_pairs(pairs: _Pairs, bounds: Bounds, so_far: Differences) -> Differences:
    found = QuickDifferences(bounds, so_far.worst, so_far.maxima.get("max_rel_diff", 0))
    step = max(1, STEP_BYTES // (pairs.test.shape[1] * VALUE.itemsize))
    with np.errstate(all="ignore"):
        for start in range(0, len(pairs.test), step):
            span = slice(start, start + step)
            found.add(pairs.test[span], pairs.golden.take(pairs.partners[span], axis=0, mode="clip"), pairs.keys[span])
    return found.result()


@dataclass(frozen=True)
class TableComparison:
    test: Table
    golden: Table
    closeness: dict[str, Closeness]
    """By slot."""
    max_magnitude: float
    max_keys: int
    ranks: int | None
    feature_map: FileInfo | None

    def _compare_slot(self, name: str, join: Join, names: KeyNames | None, threads: int) -> dict[str, Any]:
        test, golden, total = self.test.slots[name], self.golden.slots[name], Differences()
        dims = {"dim_test": test.dim, "dim_golden": golden.dim}
        if test.dim != golden.dim:
            return dims
        coarser = max(test.dtype, golden.dtype, key=FLOATS.index)
        if join.facts["keys_shared"]:
            bounds = Bounds(self.closeness[name], ROUNDING[coarser], self.max_magnitude)
            compare = partial(_compare_pairs, bounds=bounds, so_far=total)
            for part in map_in_order(compare, _pairs(test, golden, join), threads):
                total.add(part)
        facts = total.describe(join.facts["keys_shared"] * test.dim, self.max_keys, self.ranks)
        facts |= {"keys_by_column": names.count_by_column(total.bad_keys())} if names else {}
        return dims | facts | {"type": coarser, "has_huge_value": total.maxima.get("largest", 0) > self.max_magnitude}

    def run(self, threads: int) -> dict[str, Any]:
        join, ours, theirs = (
            join_keys(self.test, self.golden, self.max_keys, threads),
            self.test.slots,
            self.golden.slots,
        )
        shared, names = [name for name in ours if name in theirs], KeyNames.of(self.feature_map, self.test.name)
        # Slots side by side need no hand-over of blocks between threads, so they come first.
        with ThreadPoolExecutor(threads) as pool:
            each = partial(self._compare_slot, join=join, names=names, threads=1 if len(shared) >= threads else threads)
            slots = [pool.submit(copy_context().run, each, name) for name in shared]
        facts = join.facts | {
            "slots_only_in_test": sorted(ours.keys() - theirs),
            "slots_only_in_golden": sorted(theirs.keys() - ours),
            "slots": {name: slot.result() for name, slot in zip(shared, slots, strict=True)},
        }
        return facts | ({"key_names": names.describe(reported_keys(facts))} if names else {})
