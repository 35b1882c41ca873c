"""What a run knows about its tokenizer. Tasks pass this around, never a live tokenizer."""

from typing import Any

from feedmill.core.errors import ConfigError
from feedmill.core.hashing import key_of
from feedmill.core.settings import Model


def with_new_tokens(fingerprint: str, new_tokens: dict[str, int]) -> str:
    """The fingerprint that a report gives."""
    return key_of(fingerprint, new_tokens) if new_tokens else fingerprint


class Description(Model):
    vocab_size: int
    """With added tokens."""
    max_id: int
    special_ids: dict[str, int]
    """By role, such as `eos_token`."""
    special_tokens: dict[str, str]
    control_tokens: list[str]
    """All special tokens, also those without a role."""
    chat_templates: dict[str, str]
    prefix_ids: list[int] = []
    suffix_ids: list[int] = []
    objection: str | None = None
    """Why the fast engine must not be used."""
    differs_on: str | None = None
    """A text for which the installed transformers gives other ids."""
    own_files: list[str] = []
    """If transformers must run it: the files in its folder that belong to it."""


class Described(Model):
    description: Description
    pipeline: bytes
    """As JSON, if workers can do without transformers."""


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
    stop_words: list[str] = []
    """Words that a prompt template makes special tokens."""
    token_ids: dict[str, int] = {}
    """Of the stop words, and of the tokens that the template names."""

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the ids."""
        return self.model_dump(include={"fingerprint", "special_ids", "prefix_ids", "suffix_ids", "stop_words"})

    @property
    def new_tokens(self) -> dict[str, int]:
        return {word: self.token_ids[word] for word in self.stop_words if self.token_ids[word] > self.max_id}

    @property
    def engine(self) -> str:
        return "transformers" if self.needs_transformers else "tokenizers" if self.objection else "fastokens"

    @property
    def eod_id(self) -> int | None:
        return self.special_ids.get("eos_token", self.special_ids.get("sep_token"))

    @property
    def pad_id(self) -> int:
        return self.special_ids["pad_token"] if "pad_token" in self.special_ids else self.require_eos()

    def require_eos(self) -> int:
        if "eos_token" not in self.special_ids:
            raise ConfigError(
                f"The tokenizer {self.name} has no EOS token. Set eos_token in its tokenizer_config.json."
            )
        return self.special_ids["eos_token"]

    def refuse_new_tokens(self) -> None:
        for word, number in self.new_tokens.items():
            raise ConfigError(
                f"The template's stop word {word} is not in the vocabulary of {self.name}, and would get the new id "
                f"{number}. Check prompt_type. If the model's embedding has that row, set allow_new_tokens=true."
            )

    def warnings(self) -> list[str]:
        warnings = [f"The template's stop word {word} gets the new id {at}." for word, at in self.new_tokens.items()]
        if self.differs_on is not None:
            warnings.append(
                f"For some texts, such as {self.differs_on!r}, the installed transformers gives other ids than the "
                f"files of {self.name}. The files' ids are used. If the model will be served through this "
                "transformers, set tokenizer_source=transformers."
            )
        if self.mismatch:
            warnings.append(f"All subsets were encoded with the reference, because {self.mismatch}.")
        return warnings
