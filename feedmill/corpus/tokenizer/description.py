"""What a run knows about its tokenizer. Tasks pass this around, never a live tokenizer."""

from typing import Any

from feedmill.core.errors import ConfigError
from feedmill.core.hashing import key_of
from feedmill.core.settings import Model, nearest
from feedmill.corpus.tokenizer.shapes import FastLibrary

FROM_FILES = ("fingerprint", "special_ids", "prefix_ids", "suffix_ids")
END_OF_TEXT_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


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
    control_ids: dict[str, int]
    """Of all special tokens, also those without a role, but for the one that stands for unknown text."""
    added_tokens: list[str]
    """Special or not, but for runs of blanks."""
    chat_templates: dict[str, str]
    prefix_ids: list[int] = []
    suffix_ids: list[int] = []
    objection: str | None = None
    """Why the fast engine must not be used."""
    fast_library: FastLibrary = "fastokens"
    file_fingerprint: str | None = None
    """The fingerprint that it has in a release whose fast engines cannot take it."""
    difference: str | None = None
    """How the installed transformers gives other ids."""
    own_files: list[str] = []
    """If transformers must run it: the files in its folder that belong to it."""


class Described(Model):
    description: Description
    pipeline: bytes
    """As JSON, if workers can do without transformers."""


class TokenizerSpec(Description):
    name: str
    commit: str | None
    """Of a tokenizer from the hub."""
    fingerprint: str
    """The hash of the pipeline as it is run."""
    folder: str
    """Where workers find the pipeline or, if it `needs_transformers`, the tokenizer's files."""
    needs_transformers: bool
    trust_remote_code: bool
    mismatch: str | None
    """Where a run has caught the fast engine giving wrong ids."""
    spells_control_tokens: bool = False
    """Whether a special token's text is encoded like any other text."""
    stop_words: list[str] = []
    """Words that a prompt template makes special tokens."""
    token_ids: dict[str, int] = {}
    """Of the stop words, and of the tokens that the template names."""

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the ids."""
        return self.model_dump(include={*FROM_FILES, "stop_words", "spells_control_tokens"})

    @property
    def files_key(self) -> str:
        """The hash of all that a run takes from the tokenizer's files."""
        return key_of(self.model_dump(include={*FROM_FILES, "chat_templates"}))

    @property
    def new_tokens(self) -> dict[str, int]:
        return {word: self.token_ids[word] for word in self.stop_words if self.token_ids[word] > self.max_id}

    @property
    def engine(self) -> str:
        return "transformers" if self.needs_transformers else "tokenizers" if self.objection else self.fast_library

    def eod(self, chosen: str | None) -> tuple[str, int]:
        """The token that ends documents, and its id."""
        if chosen:
            if chosen not in self.control_ids:
                hint = nearest(chosen, list(self.control_ids))
                raise ConfigError(f"eod_token: {chosen} is no special token of {self.name}.{hint}")
            return chosen, self.control_ids[chosen]
        for role in filter(self.special_ids.__contains__, ("eos_token", "sep_token")):
            return self.special_tokens[role], self.special_ids[role]
        raise ConfigError(f"append_eod needs an EOS token, and {self.name} has none. Name a token in eod_token.")

    def plain_end_of_text(self) -> str | None:
        """The end-of-text token of an instruct model, whose EOS is the one that ends a chat's turns."""
        is_plain = self.special_tokens.get("eos_token") in (None, *END_OF_TEXT_TOKENS)
        return None if is_plain else next(filter(self.control_ids.__contains__, END_OF_TEXT_TOKENS), None)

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
                f"The stop word or token {word} is not in the vocabulary of {self.name}, and would get the new id "
                f"{number}. Check prompt_type. If the model's embedding has that row, set allow_new_tokens=true."
            )

    def warnings(self) -> list[str]:
        warnings = [f"The template's stop word {word} gets the new id {at}." for word, at in self.new_tokens.items()]
        if self.difference:
            warnings.append(
                f"The files of {self.name} are followed, but the installed transformers differs: {self.difference}. "
                "Set tokenizer_source=file to confirm that, or tokenizer_source=transformers to follow the library."
            )
        if self.mismatch:
            warnings.append(f"All subsets were encoded with the reference, because {self.mismatch}.")
        return warnings
