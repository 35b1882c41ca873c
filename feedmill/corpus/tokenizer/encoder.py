"""Encoding a batch with the fastest engine at hand, and checking a sample of it against the reference."""

import sys
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from feedmill.core.errors import FeedmillError
from feedmill.corpus.ragged import Integers, Ragged
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.engines import Engines

MOST_CHECKED_CHARACTERS = 2**20


@dataclass(frozen=True)
class Sampling:
    """Which of the fast engine's texts the reference encodes too."""

    share: float = 0
    first_characters: int = 0
    """How much of the batch's first text, whatever the share."""

    def characters_of(self, is_drawn: bool) -> int:
        """The reference needs about 100 bytes a token, so of a long text it gets only the start."""
        return sys.maxsize if self.share == 1 else MOST_CHECKED_CHARACTERS if is_drawn else self.first_characters


class EngineMismatchError(FeedmillError):
    """The fast engine gave wrong ids, so all that it gave must be done again."""


class Encoder:
    """Serves one batch, and counts what it did."""

    def __init__(self, spec: TokenizerSpec, engines: Engines, sampling: Sampling | None = None) -> None:
        self._spec, self._engines, self._sampling = spec, engines, sampling or Sampling()
        self.counts: Counter[str] = Counter()

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        if not self._engines.fast or not texts:
            return self._engines.reference.encode(texts, with_special)
        bare, routed = self._engines.fast.encode(texts, self._engines.reference.encode)
        self.counts.update(fast_texts=len(texts) - routed, routed_texts=routed)
        self._check_sample(texts, bare)
        return bare.wrap(self._spec.prefix_ids, self._spec.suffix_ids) if with_special else bare

    def offsets(self, text: str) -> Integers | None:
        """A row for each token, with its first character and the one after its last."""
        offsets = self._engines.reference.offsets(text)
        return None if offsets is None else np.array(offsets, np.int64).reshape(-1, 2)

    def decode(self, ids: list[int]) -> str:
        return self._engines.reference.decode(ids)

    def unobserved(self) -> "Encoder":
        """For texts that are no part of the output, and so must not move its counts."""
        return Encoder(self._spec, self._engines)

    def token_bytes(self, ids: Ragged) -> Integers | None:
        """How many bytes of text each token stands for, if the vocabulary tells."""
        table = self._engines.reference.token_bytes
        return None if table is None else table.take(ids.ids)

    def keeps_bytes_of(self, text: str) -> bool:
        """Whether no part of it can shrink, which would hide another part's growth from a sum of `token_bytes`."""
        has_blank_mark = self._spec.fast_library == "gigatoken" and "▁" in text
        return text.isascii() or (unicodedata.is_normalized("NFC", text) and not has_blank_mark)

    def _check_sample(self, texts: list[str], bare: Ragged) -> None:
        assert self._engines.fast
        # Seeded by the batch itself, so that a rerun checks the same texts.
        is_drawn = np.random.default_rng([len(texts), len(bare.ids)]).random(len(texts)) < self._sampling.share
        chosen = np.union1d(np.flatnonzero(is_drawn), np.arange(min(self._sampling.first_characters, 1)))
        if not len(chosen):
            return
        sample = [texts[at][: self._sampling.characters_of(is_drawn[at])] for at in chosen]
        reference = self._engines.reference.encode
        found, right = bare.take(chosen), reference(sample)
        for at, text, own, theirs in zip(chosen, sample, found.slices(), right.slices(), strict=True):
            is_cut = len(text) < len(texts[at])
            ids = self._engines.fast.encode([text], reference)[0].ids if is_cut else found.ids[own]
            if not np.array_equal(ids, right.ids[theirs]):
                raise EngineMismatchError(f"the fast engine gave wrong ids for the text that starts {text[:80]!r}")
        self.counts.update(sampled_texts=len(chosen))
