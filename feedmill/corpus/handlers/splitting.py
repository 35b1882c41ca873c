"""Sending each document to training or to validation, by its text alone."""

from itertools import compress
from typing import Any

import numpy as np
import xxhash

from feedmill.corpus.handlers.base import Encoded, Handler
from feedmill.corpus.readers.rows import Record, Texts
from feedmill.corpus.tokenizer.encoder import Encoder

TRAIN, VALID = SPLITS = ("train", "valid")


class Splitting(Handler):
    """So a document never changes sides, and its duplicates are all on one."""

    def __init__(self, inner: Handler, valid_fraction: float, seed: int) -> None:
        self._inner, self._valid_below, self._seed = inner, round(valid_fraction * 2**64), seed
        self.fields, self.dtype, self.python_seconds_per_mb = inner.fields, inner.dtype, inner.python_seconds_per_mb
        self.takes_texts, self.eod, self.screen = inner.takes_texts, inner.eod, inner.screen
        (self._key,), (self._dataset,) = inner.fields.names, inner.datasets
        self.datasets = [f"{split}_{self._dataset}" for split in SPLITS]

    def recipe(self) -> dict[str, Any]:
        return self._inner.recipe() | {"valid_fraction": self._valid_below, "valid_seed": self._seed}

    def warnings(self, counts: dict[str, int]) -> list[str]:
        return self._inner.warnings(counts)

    def _is_valid(self, text: str) -> bool:
        return bool(self._valid_below) and xxhash.xxh3_64_intdigest(text.encode(), self._seed) < self._valid_below

    def prepare(self, record: Record) -> tuple[bool, Any]:
        sample, text = self._inner.prepare(record), record[self._key]
        return self._is_valid(text if isinstance(text, str) else "".join(text)), sample

    def encode(self, samples: list[Any], encoder: Encoder) -> Encoded:
        whole, are_texts = Encoded({}), isinstance(samples, Texts)
        sides, inner = (map(self._is_valid, samples), samples) if are_texts else zip(*samples, strict=True)
        is_valid = np.fromiter(sides, bool)
        for name, flags in zip(self.datasets, (~is_valid, is_valid), strict=True):
            if len(places := np.flatnonzero(flags)):
                encoded = self._inner.encode(type(samples)(compress(inner, flags.tolist())), encoder)
                whole.datasets[name] = encoded.datasets[self._dataset]
                whole.rejects |= {int(places[at]): why for at, why in encoded.rejects.items()}
                whole.counts.update(encoded.counts)
        return whole
