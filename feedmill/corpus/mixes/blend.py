"""A mix's weights, in the forms that Megatron takes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.settings import Model
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.splitting import SPLITS, TRAIN, VALID
from feedmill.corpus.megatron.indexed import DatasetSummary
from feedmill.corpus.megatron.names import DATA_PATH_SUFFIX, PER_SPLIT_SUFFIX

MOST_DATASETS = 32_766
"""Megatron numbers a blend's datasets in 16 bits."""


class SourceReport(Model):
    name: str
    share: float
    """Of the tokens that are trained on."""
    train_tokens: int
    valid_tokens: int
    epochs: float
    """How often `token_budget` goes through it."""


@dataclass(frozen=True)
class Member:
    source: str
    split: str
    folder: str
    dataset: DatasetSummary


@dataclass(frozen=True)
class Blend:
    config: TokenizeConfig
    members: list[Member]
    """Only datasets with a token: Megatron cannot open an empty one."""

    def _tokens(self, split: str) -> dict[str, int]:
        tokens = dict.fromkeys((source.name for source in self.config.mix), 0)
        for member in self.members:
            tokens[member.source] += member.dataset.tokens * (member.split == split)
        return tokens

    def sources(self) -> list[SourceReport]:
        train, valid = self._tokens(TRAIN), self._tokens(VALID)
        for source in (source for source in self.config.mix if not (train[source.name] or source.valid_only)):
            raise InputError(f"{source.input[0]} has no token to train on. Check it, json_keys and valid_fraction.")
        weights = {source.name: source.weight or train[source.name] for source in self.config.mix}
        shares, budget = (
            {name: weight / sum(weights.values()) for name, weight in weights.items()},
            self.config.token_budget,
        )
        return [
            SourceReport(
                name=name,
                share=share,
                train_tokens=train[name],
                valid_tokens=valid[name],
                epochs=share * (budget or sum(train.values())) / (train[name] or 1),
            )
            for name, share in shares.items()
        ]

    def _arguments(self, split: str) -> list[str]:
        """A source's parts share its weight by their tokens, so that each is read equally often."""
        shares, tokens = {source.name: source.share for source in self.sources()}, self._tokens(split)
        if split == VALID and any(source.valid_only for source in self.config.mix):  # which has no share in training
            shares = {name: count / (sum(tokens.values()) or 1) for name, count in tokens.items()}
        members = [member for member in self.members if member.split == split]
        if len(members) > MOST_DATASETS:
            raise InputError(f"Megatron blends up to {MOST_DATASETS:,} parts, not {len(members):,}. Raise part_mb.")
        weights = (shares[member.source] * member.dataset.tokens / tokens[member.source] for member in members)
        prefixes = (storage.join(member.folder, member.dataset.name) for member in members)
        return [word for weight, prefix in zip(weights, prefixes, strict=True) for word in (repr(weight), prefix)]

    def totals(self) -> list[DatasetSummary]:
        """The parts of each source and split as one dataset, named by the pattern of their names."""
        groups = defaultdict(list)
        for member in self.members:
            groups[member.dataset.name.rpartition("-")[0]].append(member.dataset)
        return [DatasetSummary.of_all(f"{stem}-*", parts) for stem, parts in groups.items()]

    def files(self) -> dict[str, bytes]:
        name, per_split = self.config.target.name, {split: self._arguments(split) or None for split in SPLITS}
        files = {name + PER_SPLIT_SUFFIX: json.dumps(per_split | {"test": None}, indent=1)}
        if not _has_blank(self.config):
            words = iter(per_split[TRAIN] or [])
            files[name + DATA_PATH_SUFFIX] = "\n".join(map(" ".join, zip(words, words, strict=True)))
        return {path: f"{text}\n".encode() for path, text in files.items()}


def datasets_in(blend: bytes) -> dict[str, list[str]]:
    """The prefixes that a `.blend.json` sends a trainer to, by split."""
    try:
        return {split: (words or [])[1::2] for split, words in json.loads(blend).items()}
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"A {PER_SPLIT_SUFFIX} file beside the input is damaged. Run its job again.") from error


def _has_blank(config: TokenizeConfig) -> bool:
    return len(f"{config.output_prefix if config.merge else config.parts_folder}{config.json_keys[0]}".split()) > 1


def source_warnings(config: TokenizeConfig, sources: list[SourceReport]) -> Iterator[str]:
    for source in (source for source in sources if config.valid_fraction and not source.valid_tokens):
        yield f"No document of {source.name or 'the input'} fell to validation. Raise valid_fraction."
    if _has_blank(config):
        yield f"There is no {DATA_PATH_SUFFIX}, since Megatron would cut its paths at their blanks."
