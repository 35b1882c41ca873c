"""Packing samples into sequences of one length, as MindSpeed-RL does.

The packs are worked out from lengths alone, over the whole input, so they do not depend on subsets.
"""

import json
import os
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

import numpy as np

from feedmill.core import progress, storage
from feedmill.core.report.manifest import Counts
from feedmill.core.settings import Model
from feedmill.corpus.ragged import Integers

TOKEN = np.dtype("<i4")
BLOCK_TOKENS = 2**20


class PackingReport(Model):
    samples: int
    packs: int
    fill_ratio: float
    """The share of tokens that are not padding."""


def _pack_group(lengths: Integers, room: int) -> Iterator[list[int]]:
    """Each pack takes, again and again, the longest sample that fits; among equals, the latest."""
    order = np.argsort(lengths, kind="stable")
    values, firsts, counts = map(np.ndarray.tolist, np.unique(lengths[order], return_index=True, return_counts=True))
    # For each length that is left, the part of `order` that is not yet packed.
    unpacked = {length: [first, first + count] for length, first, count in zip(values, firsts, counts, strict=True)}
    while values:
        pack, left = [], room
        while fitting := bisect_right(values, left):
            span = unpacked[length := values[fitting - 1]]
            span[1] -= 1
            pack.append(order.item(span[1]))
            left -= length
            if span[0] == span[1]:
                del values[fitting - 1]
        yield pack


@dataclass(frozen=True)
class Packs:
    lengths: Integers
    """Of the samples, in the input's order."""
    members: Integers
    """The samples in the order in which they are written."""
    ends: Integers
    """Where in `members` each pack ends."""
    seq_length: int

    @classmethod
    def plan(cls, lengths: Integers, row_ends: Integers, seq_length: int, n_subs: int) -> "Packs":
        """`row_ends` has the number of samples up to each row, since rows that were too long count toward groups."""
        assert lengths.max(initial=0) < seq_length
        rows_per_group = max(1, len(row_ends) // n_subs)
        group_ends = [0, *row_ends[rows_per_group - 1 :: rows_per_group].tolist(), len(lengths)]
        members, ends = array("q"), array("q")
        for start, end in pairwise(group_ends):
            for pack in _pack_group(lengths[start:end], seq_length - 1):
                members.extend([start + sample for sample in pack])
                ends.append(len(members))
        return cls(lengths, np.frombuffer(members, np.int64), np.frombuffer(ends, np.int64), seq_length)

    def report(self) -> PackingReport:
        fill_ratio = self.counts()["tokens"] / (len(self.ends) * self.seq_length)
        return PackingReport(samples=len(self.members), packs=len(self.ends), fill_ratio=fill_ratio)

    def counts(self) -> Counts:
        """Of the samples that lie in packs, without padding."""
        packed = self.members[: self.ends[-1]]
        return {"sequences": len(packed), "tokens": int(self.lengths[packed].sum(dtype=np.int64))}

    def _blocks(self) -> Iterator[tuple[Integers, Integers]]:
        """Some packs at a time: their samples, and how many each pack has."""
        step = max(1, BLOCK_TOKENS // self.seq_length)
        for first in range(0, len(self.ends), step):
            ends, start = self.ends[first : first + step], self.ends[first - 1] if first else 0
            yield self.members[start : ends[-1]], np.diff(ends, prepend=start)

    def _places(self, samples: Integers, sizes: Integers) -> tuple[Integers, Integers]:
        """Each sample's number within its pack, from 0, and its first token's place in the block."""
        firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        starts = np.cumsum(self.lengths[samples], dtype=np.int64) - self.lengths[samples]
        pack_starts = np.repeat(np.arange(len(sizes)) * self.seq_length, sizes)
        return np.arange(len(samples)) - firsts, pack_starts + starts - starts[firsts]

    def write_tokens(self, unpacked: IO[bytes], padding: int, writer: storage.Writer) -> None:
        """`unpacked` is a file with all samples in the input's order."""
        offsets = (np.cumsum(self.lengths, dtype=np.int64) - self.lengths) * TOKEN.itemsize
        for samples, sizes in self._blocks():
            block = np.full(len(sizes) * self.seq_length, padding, TOKEN).data
            starts = self._places(samples, sizes)[1]
            spans = zip(starts.tolist(), self.lengths[samples].tolist(), offsets[samples].tolist(), strict=True)
            for start, length, offset in spans:
                os.preadv(unpacked.fileno(), [block[start : start + length]], offset)
            writer.write(block)
            progress.check()

    def write_numbered_mask(self, writer: storage.Writer) -> None:
        """The n-th sample of a pack has the mask n, and padding has 0."""
        for samples, sizes in self._blocks():
            numbers, starts = self._places(samples, sizes)
            steps = np.zeros(len(sizes) * self.seq_length, TOKEN)
            steps[starts] += numbers + 1
            steps[starts + self.lengths[samples]] -= numbers + 1
            writer.write(np.cumsum(steps, dtype=TOKEN).data)

    def write_boundaries(self, writer: storage.Writer) -> None:
        """A line for each pack, with the lengths of its samples."""
        for samples, sizes in self._blocks():
            lengths, ends = self.lengths[samples].tolist(), np.cumsum(sizes).tolist()
            writer.write("".join(f"{json.dumps(lengths[start:end])}\n" for start, end in pairwise([0, *ends])).encode())
