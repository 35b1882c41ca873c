"""Finding the special tokens that come from a document's own text."""

import numpy as np

from feedmill.corpus.ragged import Documents
from feedmill.corpus.tokenizer.description import TokenizerSpec

WITH_CONTROL_TOKEN, BOS_TWICE = "documents_with_control_token", "documents_with_bos_twice"


class ControlTokens:
    def __init__(self, tokenizer: TokenizerSpec, are_wrapped: bool) -> None:
        self._ids = ids = np.array(list(tokenizer.control_ids.values()), np.int64)
        # They lie at the ends of the vocabulary, so two comparisons rule out nearly every token.
        is_low = ids < tokenizer.max_id // 2
        self._low, self._high = int(ids[is_low].max(initial=-1)), int(ids[~is_low].min(initial=tokenizer.max_id + 1))
        self._prefix, self._suffix = (tokenizer.prefix_ids, tokenizer.suffix_ids) if are_wrapped else ([], [])

    def count_in(self, documents: Documents) -> dict[str, int]:
        sequences = documents.sequences
        ids = sequences.ids
        if not len(ids) or (self._low < ids.min() and ids.max() < self._high):
            return {}
        places = np.flatnonzero((ids <= self._low) | (ids >= self._high))
        places = places[np.isin(ids[places], self._ids)]
        owners = np.searchsorted(ends := sequences.ends, places, "right")
        in_text = places - sequences.starts[owners] - len(self._prefix)
        is_own = (in_text >= 0) & (places < ends[owners] - len(self._suffix))
        is_repeated = is_own & (in_text == 0) & np.isin(ids[places], self._prefix)
        holders = np.searchsorted(np.cumsum(documents.sizes), owners, "right")
        return {WITH_CONTROL_TOKEN: len(np.unique(holders[is_own])), BOS_TWICE: len(np.unique(holders[is_repeated]))}
