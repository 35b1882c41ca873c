"""All samples of a run in local scratch files, from which they are read in any order."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Self

import numpy as np

from feedmill.core import progress
from feedmill.core.errors import AccountingError
from feedmill.core.work.receipts import Receipt, Stage
from feedmill.corpus.megatron.indexed import Index, spool
from feedmill.corpus.megatron.packing import BLOCK_TOKENS, TOKEN
from feedmill.corpus.ragged import Integers, Ragged, sum_groups


@dataclass(frozen=True)
class Block:
    """Some rows of an output."""

    samples: dict[str, Ragged]
    """By key, such as `input_ids`."""
    sizes: Integers
    """How many samples each row has."""


class SampleStore(ExitStack):
    def __init__(self, stage: Stage, receipts: list[Receipt], datasets: dict[str, str]) -> None:
        """`datasets` has the work files' name for each key."""
        super().__init__()
        self._stage, self._receipts, self._datasets = stage, receipts, datasets
        self.lengths = {key: np.concatenate([[0], *self._lengths(name)])[1:] for key, name in datasets.items()}
        self._starts = {key: (np.cumsum(each) - each) * TOKEN.itemsize for key, each in self.lengths.items()}
        self._files: dict[str, IO[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def _lengths(self, name: str) -> Iterator[Integers]:
        for receipt in self._receipts:
            with spool() as copy:
                copy.writelines(self._stage.read(receipt, f"{name}.idx"))
                yield from Index(copy, name).lengths()

    def file(self, key: str) -> IO[bytes]:
        if key not in self._files:
            file = self._files[key] = self.enter_context(self._stage.scratch_file())
            file.writelines(progress.counted(self._stage.read_all(self._receipts, f"{self._datasets[key]}.bin")))
            file.flush()
        return self._files[key]

    def read(self, key: str, samples: Integers) -> Ragged:
        lengths, starts, descriptor = self.lengths[key][samples], self._starts[key][samples], self.file(key).fileno()
        ids, sizes = np.empty(int(lengths.sum()), TOKEN), lengths * TOKEN.itemsize
        # Samples that follow each other in the file are read at once.
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + sizes)[:-1]))
        edges, view = [*(np.cumsum(sizes) - sizes)[firsts].tolist(), ids.nbytes], ids.data.cast("B")
        for start, begin, end in zip(starts[firsts].tolist(), edges, edges[1:], strict=False):
            if os.preadv(descriptor, [view[begin:end]], start) != end - begin:
                raise AccountingError(f"{self._stage.folder}: a sample lies outside its work files.")
        return Ragged(ids, lengths)

    def blocks(self, rows: Ragged, keys: list[str] | None = None) -> Iterator[Block]:
        """Their sizes depend on the rows alone, so that the same rows always give the same bytes."""
        tokens = np.cumsum(sum_groups(next(iter(self.lengths.values()))[rows.ids], rows.lengths))
        cuts, ends = np.flatnonzero(np.diff(tokens // BLOCK_TOKENS)) + 1, np.append(0, rows.ends)
        for first, last in pairwise([0, *cuts.tolist(), len(rows)]):
            progress.check()
            samples = rows.ids[ends[first] : ends[last]]
            yield Block({key: self.read(key, samples) for key in keys or self.lengths}, rows.lengths[first:last])
