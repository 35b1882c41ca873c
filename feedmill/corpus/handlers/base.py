"""A handler turns records into the documents of one or more datasets."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from feedmill.corpus.ragged import Documents
from feedmill.corpus.readers.rows import Fields, Record
from feedmill.corpus.tokenizer.encoder import Encoder
from feedmill.rejects import Reject


@dataclass
class Encoded:
    datasets: dict[str, Documents]
    rejects: dict[int, Reject] = field(default_factory=dict)
    """By the sample's position in its batch."""
    counts: Counter[str] = field(default_factory=Counter)


class Handler(Protocol):
    fields: Fields
    datasets: list[str]
    """What follows the output prefix in each dataset's name, such as `text_document`."""
    dtype: str
    python_seconds_per_mb: float

    def recipe(self) -> dict[str, Any]:
        """Whatever decides the bytes and is in neither the config nor the tokenizer."""

    def prepare(self, record: Record) -> Any:
        """A sample for `encode`. Raises `RejectError` to leave the record out."""

    def encode(self, samples: list[Any], encoder: Encoder) -> Encoded: ...
