"""What the post-training handlers share: each sample is one sequence in each of several keys that line up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from feedmill.core.reading.reasons import Reject
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import Encoded, Handler, too_long
from feedmill.corpus.megatron.names import IGNORED, LABELS_OF, MASK, dataset_name
from feedmill.corpus.ragged import Documents, Flags, Integers, Ragged
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.tokenizer.encoder import Encoder

NO_TOKENS = Reject("empty_text", "it gives no token")
NOTHING_TO_TRAIN = Reject("no_trained_token", "no token of it would be trained")
SAME_SIDES = Reject("same_when_truncated", "both answers are the same up to seq_length")


@dataclass
class Samples:
    """A batch, with a sequence for every sample, rejected or not."""

    keys: dict[str, Ragged]
    rejects: dict[int, Reject] = field(default_factory=dict)
    counts: dict[str, Flags] = field(default_factory=dict)
    """Which samples to count under each name, if they are written."""
    owners: Integers | None = None
    """Each sample's row, where a row may give several. Those are written or left out together."""

    def reject(self, flags: Flags, why: Reject) -> None:
        self.rejects = dict.fromkeys(np.flatnonzero(flags).tolist(), why) | self.rejects

    def row_rejects(self) -> dict[int, Reject]:
        if self.owners is None:
            return self.rejects
        return {int(self.owners[at]): self.rejects[at] for at in sorted(self.rejects, reverse=True)}

    @property
    def rows(self) -> Integers:
        return np.arange(len(next(iter(self.keys.values())))) if self.owners is None else self.owners

    def kept(self) -> Flags:
        return ~np.isin(self.rows, list(self.row_rejects()))


def labels_for(ids: Ragged, segment_lengths: Integers, is_trained: Flags) -> Ragged:
    """Labels that line up with `ids`: the id in trained segments, and IGNORED in the others."""
    return Ragged(np.where(np.repeat(is_trained, segment_lengths), ids.ids, np.int32(IGNORED)), ids.lengths)


def _lacks_trained_token(labels: Ragged) -> Flags:
    is_trained = np.append(labels.ids != IGNORED, False)
    is_trained[labels.starts] = False  # nothing comes before a first token, so it is never predicted
    has_any: Flags = np.logical_or.reduceat(is_trained, labels.starts) & (labels.lengths > 0)
    return ~has_any


class SampleHandler(Handler, ABC):
    dtype = "int32"
    python_seconds_per_mb = 0.02
    keeps_untrained = True
    """Whether a sample with nothing to train is written, as MindSpeed-RL does."""
    has_labels = True

    def __init__(self, config: TokenizeConfig, keys: list[str]) -> None:
        self._config = config
        self.names = {key: dataset_name(key, config.split_sentences) for key in keys}
        self.datasets = [name for key, name in self.names.items() if key != MASK]
        self.masks = {self.names[MASK]: self.names["input_ids"]} if MASK in keys else {}
        self.labels_of = {
            self.names[ids]: self.names[labels] for ids, labels in LABELS_OF.items() if ids in keys and self.has_labels
        }

    @abstractmethod
    def _prepare(self, record: Record) -> tuple[str, Any]:
        """The conversation's first question, which decides its side of a split, and what `_encode_samples` takes."""

    def prepare(self, record: Record) -> tuple[int, Any]:
        prompt, sample = self._prepare(record)
        return xxhash.xxh3_64_intdigest(prompt.strip().encode()) & ~1, sample

    @abstractmethod
    def _encode_samples(self, samples: list[Any], encoder: Encoder) -> Samples: ...

    def _untrained(self, batch: Samples) -> Flags:
        labels = [batch.keys[key] for key in LABELS_OF.values() if key in batch.keys]
        flags: Flags = np.logical_or.reduce([_lacks_trained_token(each) for each in labels])
        return flags

    def _limit_length(self, batch: Samples, limit: int) -> None:
        longest = np.maximum.reduce([sequences.lengths for sequences in batch.keys.values()])
        is_long = longest >= limit
        if self._config.on_too_long != "truncate":
            long_ones = {at: too_long(limit, longest[at]) for at in np.flatnonzero(is_long).tolist()}
            batch.rejects = long_ones | batch.rejects
        elif is_long.any():
            batch.keys = {key: each.head(np.minimum(each.lengths, limit - 1)) for key, each in batch.keys.items()}
            batch.counts["truncated"] = is_long
            batch.reject(is_long & self._untrained(batch), NOTHING_TO_TRAIN)
            if "chosen_input_ids" in batch.keys:
                chosen, rejected = (batch.keys[f"{side}_input_ids"].to_lists() for side in ("chosen", "rejected"))
                batch.reject(is_long & [one == other for one, other in zip(chosen, rejected, strict=True)], SAME_SIDES)

    def encode(self, samples: list[Any], encoder: Encoder) -> Encoded:
        batch = self._encode_samples([sample for _, sample in samples], encoder)
        if self.screen:
            texts = [sequences for key, sequences in batch.keys.items() if key in LABELS_OF]
            screened = self.screen.rejects(texts, np.min([each.lengths for each in texts], axis=0), encoder)
            batch.rejects = screened | batch.rejects
        if not self.keeps_untrained:
            batch.reject(self._untrained(batch), NOTHING_TO_TRAIN)
        is_document = batch.kept()
        if self._config.seq_length:
            self._limit_length(batch, self._config.seq_length)
        if self.has_labels and self.keeps_untrained:
            batch.counts["samples_without_trained_token"] = self._untrained(batch)
        is_written = batch.kept()
        # A sample that is too long leaves an empty document, and no other reject does.
        sizes = is_written[is_document].astype(np.int64)
        datasets = {self.names[key]: Documents(each.keep(is_written), sizes) for key, each in batch.keys.items()}
        groups = np.array([prompt for prompt, _ in samples], "<u8")[batch.rows] | (np.diff(batch.rows, prepend=-1) > 0)
        encoded = Encoded(datasets, batch.row_rejects(), groups=groups[is_written])
        encoded.dropped_groups = None if is_written.all() else groups[~is_written]
        encoded.counts.update({name: int((flags & is_written).sum()) for name, flags in batch.counts.items()})
        return encoded
