"""From a log's slices to whole records.

A record may straddle two slices, and the collector deletes old slices. So each run of consecutive slices is aligned
by itself, on the records' magic number.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.work.bundles import BundleReader

Columns = dict[str, Array]

RECORDS_FOR_ALIGNING = 64


def runs_of(slices: dict[int, str]) -> list[list[str]]:
    """The names in each stretch of consecutive slices."""
    runs = groupby(enumerate(slices), key=lambda item: item[1] - item[0])
    return [[slices[number] for _, number in run] for _, run in runs]


class RecordReader:
    """Gives blocks of records, each record a row of bytes, and counts what it passes over."""

    def __init__(self, reader: BundleReader, record_bytes: int, magic: int, magic_offset: int) -> None:
        self._reader, self._record_bytes = reader, record_bytes
        self._magic, self._magic_offset = magic.to_bytes(2, "little"), magic_offset
        self.records = self.skipped_bytes = self.missing_slices = 0
        self.run_starts: list[int] = []
        """The index of the first record after each missing stretch."""

    def read(self, slices: dict[int, str]) -> Iterator[Array]:
        self.missing_slices += max(slices) - min(slices) + 1 - len(slices) if slices else 0
        for number, names in enumerate(runs_of(slices)):
            if number:
                self.run_starts.append(self.records)
            yield from self._read_run(block for name in names for block in self._reader.blocks(name))

    def _alignment(self, head: bytes) -> int:
        head = head[self._magic_offset : RECORDS_FOR_ALIGNING * self._record_bytes]
        votes = Counter(place % self._record_bytes for place in range(len(head)) if head.startswith(self._magic, place))
        return min(votes, key=lambda offset: (-votes[offset], offset), default=0)

    def _read_run(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        head = rest = b""
        while len(head) < RECORDS_FOR_ALIGNING * self._record_bytes and (block := next(blocks, b"")):
            head += block
        offset = self._alignment(head)
        for block in chain([head[offset:]], blocks):
            data = rest + block
            count = len(data) // self._record_bytes
            rest = data[count * self._record_bytes :]
            if count:
                yield np.ndarray((count, self._record_bytes), np.uint8, data)
                self.records += count
        self.skipped_bytes += offset + len(rest)


class GrowingColumns:
    """They grow in place, where joining parts at the end would need their memory twice."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[bytearray, np.dtype[Any]]] = {}

    def add(self, part: Columns) -> None:
        for name, values in part.items():
            data, dtype = self._columns.setdefault(name, (bytearray(), values.dtype))
            data += np.ascontiguousarray(values, dtype).data

    def finish(self) -> Columns:
        return {name: np.frombuffer(*self._columns.pop(name)) for name in list(self._columns)}


def join_columns(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
