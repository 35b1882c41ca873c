"""A handler turns records into the documents of one or more datasets."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.reading.reasons import Reject
from feedmill.corpus.exclusion import Exclusion
from feedmill.corpus.ragged import Documents, Integers, Ragged
from feedmill.corpus.readers.rows import Fields, Record
from feedmill.corpus.tokenizer.encoder import Encoder

TOO_LONG, UNMAPPED, UNDECIDED_THOUGHT = "too_long", "unmapped_field", "undecided_thought"
GROUPS_ROLE, DROPPED_GROUPS_ROLE = "groups", "dropped_groups"
EMPTY_ROWS = "empty_rows"
"""The count of records that are written although they hold no text."""


def too_long(seq_length: int, tokens: int) -> Reject:
    return Reject(TOO_LONG, f"{tokens:,} tokens, and seq_length allows up to {seq_length - 1:,}")


@dataclass
class Encoded:
    datasets: dict[str, Documents]
    rejects: dict[int, Reject] = field(default_factory=dict)
    """By the sample's position in its batch."""
    counts: Counter[str] = field(default_factory=Counter)
    groups: Array | None = None
    """For each post-training sample, a hash of its prompt. The lowest bit marks a row's first sample."""
    dropped_groups: Array | None = None
    """The same for the samples that are not written, if there are any."""


@dataclass(frozen=True)
class Screen:
    """What drops a row once its tokens are known."""

    min_tokens: int = 0
    exclusion: Exclusion | None = None

    def rejects(self, texts: list[Ragged], tokens: Integers, encoder: Encoder) -> dict[int, Reject]:
        """Each of `texts` has a sequence for every row."""
        short = np.flatnonzero(tokens < self.min_tokens).tolist()
        found = {
            at: Reject("too_short", f"{tokens[at]:,} tokens, and min_tokens is {self.min_tokens:,}") for at in short
        }
        for sequences in texts:
            found |= self.exclusion.rejects(sequences, encoder) if self.exclusion else {}
        return found


class Handler(ABC):
    """It is made once a run and sent to the workers, so it holds plain values and no tokenizer."""

    fields: Fields
    datasets: list[str]
    """What follows the output prefix in each dataset's name, such as `text_document`."""
    masks: dict[str, str] = {}
    """Further datasets that are all ones, each with the dataset whose shape it has."""
    labels_of: dict[str, str] = {}
    dtype: str
    python_seconds_per_mb: float
    screen: Screen | None = None
    takes_texts = False
    """Whether `encode` also takes `Texts`, in place of the samples that `prepare` would make of their records."""
    eod: tuple[str, int] | None = None
    """The token that ends plain documents, and its id."""

    def recipe(self) -> dict[str, Any]:
        """Whatever decides the bytes and is in neither the config nor the tokenizer."""
        return {}

    def warnings(self, counts: dict[str, int]) -> list[str]:
        return []

    @abstractmethod
    def prepare(self, record: Record) -> Any:
        """A sample for `encode`. Raises `RejectError` to leave the record out."""

    @abstractmethod
    def encode(self, samples: list[Any], encoder: Encoder) -> Encoded: ...
