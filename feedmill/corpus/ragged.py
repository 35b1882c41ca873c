"""Many token sequences in two flat arrays, so that no step needs a Python loop over tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]
LONG_SEQUENCE_TOKENS = 100  # from here on, copying sequence by sequence beats NumPy's masks


def sum_groups(values: Integers | Flags, sizes: Integers) -> Integers:
    """The sums of consecutive runs of `values`, which may be empty."""
    running = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    ends = np.cumsum(sizes)
    sums: Integers = running[ends] - running[ends - sizes]
    return sums


@dataclass(frozen=True)
class Ragged:
    ids: Integers
    lengths: Integers

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32, int(lengths.sum())), lengths)

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> Self:
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ends(self) -> Integers:
        return np.cumsum(self.lengths)

    @property
    def starts(self) -> Integers:
        return self.ends - self.lengths

    def slices(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), self.ends.tolist()))

    def to_lists(self) -> list[list[int]]:
        return [self.ids[part].tolist() for part in self.slices()]

    def joined(self, sizes: Integers) -> "Ragged":
        """Each run of `sizes` sequences as one."""
        return Ragged(self.ids, sum_groups(self.lengths, sizes))

    def head(self, lengths: Integers) -> "Ragged":
        """The start of each sequence."""
        if np.array_equal(lengths, self.lengths):
            return self
        kept_and_cut = np.column_stack([lengths, self.lengths - lengths]).ravel()
        return Ragged(self.ids[np.repeat(np.tile([True, False], len(self)), kept_and_cut)], lengths)

    def _views(self, ends: Integers, lengths: Integers) -> Iterator[memoryview]:
        spans = map(slice, (ends - lengths).tolist(), ends.tolist())
        return map(np.ascontiguousarray(self.ids).data.__getitem__, spans)

    def take(self, indices: Integers) -> "Ragged":
        parts = self._views(self.ends[indices], lengths := self.lengths[indices])
        return Ragged(np.frombuffer(bytearray().join(parts), self.ids.dtype), lengths)

    def keep(self, flags: Flags) -> "Ragged":
        return self if flags.all() else Ragged(self.ids[np.repeat(flags, self.lengths)], self.lengths[flags])

    def wrap(self, prefix: Sequence[int], suffix: Sequence[int]) -> "Ragged":
        """Put the same ids before and after every sequence."""
        if not prefix and not suffix:
            return self
        if len(self.ids) > LONG_SEQUENCE_TOKENS * len(self):
            # An empty part at each end gives the first prefix and the last suffix; the rest of those joints is cut off.
            joint, parts = np.array([*suffix, *prefix], self.ids.dtype), self._views(self.ends, self.lengths)
            ids = np.frombuffer(bytearray(joint.data).join([b"", *parts, b""]), self.ids.dtype)
            ids = ids[len(suffix) : len(ids) - len(prefix)]
        else:
            places = np.column_stack([self.starts] * len(prefix) + [self.ends] * len(suffix)).ravel()
            ids = np.insert(self.ids, places, np.tile([*prefix, *suffix], len(self)))
        return Ragged(ids, self.lengths + len(prefix) + len(suffix))

    def append_to(self, indices: Integers, token_id: int) -> "Ragged":
        if len(indices) == len(self):
            return self.wrap([], [token_id])
        lengths = self.lengths.copy()
        lengths[indices] += 1
        return Ragged(np.insert(self.ids, self.ends[indices], token_id), lengths)


@dataclass(frozen=True)
class Documents:
    sequences: Ragged
    sizes: Integers
    """How many sequences each document has. It may be none."""

    def keep_sequences(self, flags: Flags) -> "Documents":
        return self if flags.all() else Documents(self.sequences.keep(flags), sum_groups(flags, self.sizes))

    def keep(self, flags: Flags) -> "Documents":
        return Documents(self.sequences.keep(np.repeat(flags, self.sizes)), self.sizes[flags])
