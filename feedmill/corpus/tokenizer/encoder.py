"""Encoding a batch with the fastest engine at hand, and checking a sample of it against the reference."""

from collections import Counter

import numpy as np

from feedmill.core.errors import FeedmillError
from feedmill.corpus.ragged import Integers, Ragged
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.engines import Engines

# The reference needs about 100 bytes a token, so of a longer text only the start is checked.
MOST_CHECKED_CHARACTERS = 2**20


class EngineMismatchError(FeedmillError):
    """The fast engine gave wrong ids, so all that it gave must be done again."""


class Encoder:
    """Serves one batch, and counts what it did."""

    def __init__(self, spec: TokenizerSpec, engines: Engines, check_share: float, check_first: bool) -> None:
        self._spec, self._engines = spec, engines
        self._check_share, self._check_first = check_share, check_first
        self.counts: Counter[str] = Counter()

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        if not self._engines.fast or not texts:
            return self._engines.reference.encode(texts, with_special)
        bare, routed = self._engines.fast.encode(texts, self._engines.reference)
        self.counts.update(fast_texts=len(texts) - routed, routed_texts=routed)
        self._check_sample(texts, bare)
        return bare.wrap(self._spec.prefix_ids, self._spec.suffix_ids) if with_special else bare

    def offsets(self, text: str) -> Integers | None:
        """A row for each token, with its first character and the one after its last."""
        offsets = self._engines.reference.offsets(text)
        return None if offsets is None else np.array(offsets, np.int64).reshape(-1, 2)

    def _check_sample(self, texts: list[str], bare: Ragged) -> None:
        # Seeded by the batch itself, so that a rerun checks the same texts.
        is_chosen = np.random.default_rng([len(texts), len(bare.ids)]).random(len(texts)) < self._check_share
        is_chosen[0] |= self._check_first
        chosen = np.flatnonzero(is_chosen)
        for number, start, end in zip(chosen, bare.starts[chosen], bare.ends[chosen], strict=True):
            self._check(texts[number], bare.ids[start:end])
        self.counts.update(sampled_texts=len(chosen))

    def _check(self, text: str, ids: Integers) -> None:
        if len(text) > MOST_CHECKED_CHARACTERS and self._check_share < 1:
            assert self._engines.fast
            text = text[:MOST_CHECKED_CHARACTERS]
            ids = self._engines.fast.encode([text], self._engines.reference)[0].ids
        if not np.array_equal(ids, self._engines.reference.encode([text]).ids):
            raise EngineMismatchError(f"the fast engine gave wrong ids for the text that starts {text[:80]!r}")
