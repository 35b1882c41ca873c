"""Finding evaluation texts in documents, by hashes of runs of token ids.

A text's first and last token can merge with what surrounds it. So a short text is found by a run from its middle, and
then looked for in the decoded document.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedmill.core.arrays import Array, scrambled
from feedmill.core.errors import InputError
from feedmill.core.hashing import key_of
from feedmill.core.reading.choosing import Chooser
from feedmill.core.reading.cutting import Subset, SubsetReader, hash_content
from feedmill.core.reading.listing import left_unchanged
from feedmill.core.reading.reasons import MALFORMED, NOT_UTF8, Reject
from feedmill.corpus.megatron.names import OWN_FILES
from feedmill.corpus.ragged import Integers, Ragged
from feedmill.corpus.readers import FORMATS, cut_file, read_rows
from feedmill.corpus.readers.rows import Fields
from feedmill.corpus.sources import find_corpus
from feedmill.corpus.tokenizer.encoder import Encoder

EXCLUDED = "excluded"
LEAST_TOKENS, MIDDLE_TOKENS = 8, 5
BASE = 0x9E3779B97F4A7C15
WHOLE_RECORDS = Fields({}, reads_all=True)
_building = threading.Lock()


@functools.lru_cache(4)
def _powers(bits: int) -> tuple[Array, Array]:
    """Of the base and of its inverse. All sums and products wrap at 64 bits."""
    rising, falling = (np.cumprod(np.full(2**bits, each, np.uint64)) for each in (BASE, pow(BASE, -1, 2**64)))
    return rising, falling


class Runs:
    """The hash of every run of ids, from one running sum."""

    def __init__(self, ids: Integers) -> None:
        rising, self._falling = _powers(max(len(ids).bit_length(), 20))
        self._sums = np.zeros(len(ids) + 1, np.uint64)
        values = scrambled(np.arange(ids.max(initial=0) + 1), 1).take(ids)
        np.cumsum(np.multiply(values, rising[: len(ids)], out=values), out=self._sums[1:])

    def of_length(self, length: int) -> Array:
        hashes: Array = self._sums[length:] - self._sums[:-length]
        hashes *= self._falling[: len(hashes)]
        return hashes


class Known:
    """Hashes with the text that each comes from. A table of flags answers most look-ups."""

    def __init__(self, hashes: Array, texts: Array) -> None:
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._texts = hashes[order], texts[order]
        self._shift = np.uint64(64 - len(hashes).bit_length() - 4)
        self._flags = np.zeros(2 ** (64 - int(self._shift)), bool)
        self._flags[hashes >> self._shift] = True

    def find(self, sequences: Ragged, runs: Runs, length: int) -> Iterator[tuple[int, Array]]:
        """Sequences, each with the texts that have one of its runs."""
        if not len(self._hashes):
            return
        hashes = runs.of_length(length)
        places = np.flatnonzero(self._flags.take((hashes >> self._shift).view(np.int64)))
        firsts = np.searchsorted(self._hashes, hashes[places])
        owners = np.searchsorted(ends := sequences.ends, places, "right")
        is_hit = (self._hashes.take(firsts, mode="clip") == hashes[places]) & (places + length <= ends[owners])
        lasts = np.searchsorted(self._hashes, hashes[places[is_hit]], "right")
        for owner, first, last in zip(owners[is_hit].tolist(), firsts[is_hit].tolist(), lasts.tolist(), strict=True):
            yield owner, self._texts[first:last]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict | list):
        yield from (text for each in (value.values() if isinstance(value, dict) else value) for text in _texts_in(each))


def _read_texts(subset: Subset) -> Iterator[str]:
    if header := subset.layout.get("header"):  # it may be the first row of a table without one
        yield from filter(None, header)
        subset = subset.model_copy(update={"layout": subset.layout | {"header": list(map(str, range(len(header))))}})
    with left_unchanged([subset.file]):
        for line, record, _ in read_rows(SubsetReader(subset), WHOLE_RECORDS):
            texts = list(_texts_in(record))
            try:
                "".join(texts).encode()
            except UnicodeEncodeError:
                record = NOT_UTF8
            if isinstance(record, Reject) and record.reason == MALFORMED:
                raise InputError(f"exclude: {subset.file.uri}, line {line}: {record.detail}. Correct it.")
            yield from filter(None, texts)


class Index:
    def __init__(self, subsets: tuple[Subset, ...], length: int, encoder: Encoder) -> None:
        self._length, sets = length, dict[str, str]()
        for subset in subsets:
            sets |= {text: subset.file.uri for text in _read_texts(subset) if text not in sets}
        self._texts, self._sets, self._decoded_texts = list(sets), list(sets.values()), dict[int, str]()
        sequences = encoder.encode(self._texts)
        if not (sequences.lengths >= LEAST_TOKENS).any():
            raise InputError(f"exclude: {subsets[0].file.uri} has no text of {LEAST_TOKENS} tokens. Check it.")
        runs, owners = Runs(sequences.ids), np.repeat(np.arange(len(sequences), dtype=np.int32), sequences.lengths)
        hashes = runs.of_length(length)
        is_inside = owners[: len(hashes)] == owners[length - 1 :]
        self._long = Known(hashes[is_inside], owners[: len(hashes)][is_inside])
        # A few more than `length` tokens may lose their run at the edges, so those texts count as short too.
        short = np.flatnonzero((sequences.lengths >= LEAST_TOKENS) & (sequences.lengths < length + LEAST_TOKENS))
        middles = sequences.starts[short] + (sequences.lengths[short] - MIDDLE_TOKENS + 1) // 2
        self._short = Known(runs.of_length(MIDDLE_TOKENS)[middles], short)

    def rejects(self, sequences: Ragged, encoder: Encoder) -> dict[int, Reject]:
        runs, found, candidates = Runs(sequences.ids), dict[int, int](), defaultdict(set)
        for owner, texts in self._long.find(sequences, runs, self._length):
            found.setdefault(owner, texts[0])
        for owner, texts in self._short.find(sequences, runs, MIDDLE_TOKENS):
            candidates[owner].update(texts.tolist())
        slices = sequences.slices() if candidates else []
        for owner in candidates.keys() - found.keys():
            document = encoder.decode(sequences.ids[slices[owner]].tolist())
            if wholes := [at for at in candidates[owner] if self._decoded(at, encoder) in document]:
                found[owner] = min(wholes)
        return {owner: Reject(EXCLUDED, f"it holds text of {self._sets[at]}") for owner, at in found.items()}

    def _decoded(self, at: int, encoder: Encoder) -> str:
        """As it reads after the tokenizer's normalizing."""
        if at not in self._decoded_texts:
            self._decoded_texts[at] = encoder.decode(encoder.encode([self._texts[at]]).ids.tolist()).strip()
        return self._decoded_texts[at]


_indexes: dict[str, Index] = {}


@dataclass(frozen=True)
class Exclusion:
    """It travels to the workers, and each process builds the index once."""

    subsets: tuple[Subset, ...]
    length: int
    key: str

    @classmethod
    def of(cls, locations: list[str], length: int, tokenizer_key: object) -> "Exclusion":
        files = find_corpus(locations, Chooser("exclude", OWN_FILES, FORMATS, lambda _: False), None, None).files
        subsets = tuple(each for file in files for each in cut_file(file, WHOLE_RECORDS, 2**62, "auto", False, False))
        contents = [(subset.file.uri, subset.identity(hash_content(subset))) for subset in subsets]
        return cls(subsets, length, key_of(contents, length, tokenizer_key))

    def rejects(self, sequences: Ragged, encoder: Encoder) -> dict[int, Reject]:
        encoder = encoder.unobserved()
        with _building:
            if self.key not in _indexes:
                _indexes.clear()
                _indexes[self.key] = Index(self.subsets, self.length, encoder)
            index = _indexes[self.key]
        return index.rejects(sequences, encoder)
