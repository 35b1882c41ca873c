"""Sending each document to training or to validation, by its text alone."""

from typing import Any

import xxhash

from feedmill.corpus.handlers.base import Encoded, Handler
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.tokenizer.encoder import Encoder

TRAIN, VALID = SPLITS = ("train", "valid")


class Splitting(Handler):
    """So a document never changes sides, and its duplicates are all on one."""

    def __init__(self, inner: Handler, valid_fraction: float, seed: int) -> None:
        self._inner, self._valid_below, self._seed = inner, round(valid_fraction * 2**64), seed
        self.fields, self.dtype, self.python_seconds_per_mb = inner.fields, inner.dtype, inner.python_seconds_per_mb
        (self._key,), (self._dataset,) = inner.fields.names, inner.datasets
        self.datasets = [f"{split}_{self._dataset}" for split in SPLITS]

    def recipe(self) -> dict[str, Any]:
        return self._inner.recipe() | {"valid_fraction": self._valid_below, "valid_seed": self._seed}

    def prepare(self, record: Record) -> tuple[bool, Any]:
        sample, text = self._inner.prepare(record), record[self._key]
        text = text if isinstance(text, str) else "".join(text)
        return xxhash.xxh3_64_intdigest(text.encode(), self._seed) < self._valid_below, sample

    def encode(self, samples: list[tuple[bool, Any]], encoder: Encoder) -> Encoded:
        whole = Encoded({})
        for is_valid, name in enumerate(self.datasets):
            if places := [at for at, sample in enumerate(samples) if sample[0] == is_valid]:
                encoded = self._inner.encode([samples[at][1] for at in places], encoder)
                whole.datasets[name] = encoded.datasets[self._dataset]
                whole.rejects |= {places[at]: why for at, why in encoded.rejects.items()}
                whole.counts.update(encoded.counts)
        return whole
