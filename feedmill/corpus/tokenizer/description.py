"""What a run knows about its tokenizer. Tasks pass this around, never a live tokenizer."""

from feedmill.config import Model


class Description(Model):
    vocab_size: int
    """With added tokens."""
    max_id: int
    special_ids: dict[str, int]
    """By role, such as `eos_token`."""
    prefix_ids: list[int] = []
    suffix_ids: list[int] = []
    objection: str | None = None
    """Why the fast engine must not be used."""
    differs_on: str | None = None
    """A text for which the installed transformers gives other ids."""


class TokenizerSpec(Description):
    name: str
    fingerprint: str
    """The hash of the pipeline as it is run."""
    folder: str
    """Where workers find the pipeline or, if it `needs_transformers`, the tokenizer's files."""
    needs_transformers: bool
    trust_remote_code: bool
    mismatch: str | None
    """Where a run has caught the fast engine giving wrong ids."""

    @property
    def engine(self) -> str:
        return "transformers" if self.needs_transformers else "tokenizers" if self.objection else "fastokens"

    @property
    def eod_id(self) -> int | None:
        return self.special_ids.get("eos_token", self.special_ids.get("sep_token"))
