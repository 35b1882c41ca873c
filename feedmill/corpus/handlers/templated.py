"""MindSpeed-RL's handlers that put a record through a prompt template."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.columns import Columns, require_text
from feedmill.corpus.handlers.samples import NO_TOKENS, SampleHandler, Samples, labels_for
from feedmill.corpus.handlers.templates import Piece, Prompter, Turn, load_template
from feedmill.corpus.megatron.names import MASK, PREFERENCE_KEYS, SUPERVISED_KEYS
from feedmill.corpus.ragged import Flags, Integers, Ragged, sum_groups
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

BUDGET_TOKENS = 1_000_000

Segments = list[list[Piece]]
"""A conversation: source, target, source, target, and so on."""


def _share_budget(lengths: list[int]) -> list[int]:
    """MindSpeed-RL's only truncation: each turn divides what is left between its source and its target."""
    left, kept = BUDGET_TOKENS, []
    for source, target in zip(lengths[::2], lengths[1::2], strict=True):
        target = min(target, max(int(left * (target / (source + target or 1))), 1), left)
        source = min(source, left - target)
        kept += [source, target]
        left -= source + target
    return kept


@dataclass(frozen=True)
class Conversations:
    segments: Ragged
    sizes: Integers
    """How many segments each conversation has."""
    is_over_budget: Flags

    @classmethod
    def encode(cls, conversations: list[Segments], encoder: Encoder) -> "Conversations":
        segments = [segment for conversation in conversations for segment in conversation]
        pieces = [piece for segment in segments for piece in segment]
        # A piece that repeats, as a template's own do, is encoded once.
        distinct = dict.fromkeys(pieces)
        texts = [piece for piece in distinct if isinstance(piece, str)]
        tokens = [piece for piece in distinct if not isinstance(piece, str)]
        table = Ragged.concatenate([encoder.encode(texts), Ragged.from_lists([[token] for token in tokens])])
        rows = {piece: row for row, piece in enumerate([*texts, *tokens])}
        encoded = table.take(np.fromiter(map(rows.__getitem__, pieces), np.int64, len(pieces)))
        joined = encoded.joined(np.fromiter(map(len, segments), np.int64, len(segments)))

        sizes = np.fromiter(map(len, conversations), np.int64, len(conversations))
        totals, lengths = sum_groups(joined.lengths, sizes), joined.lengths.copy()
        is_at_budget = totals >= BUDGET_TOKENS
        for end, size in zip(np.cumsum(sizes)[is_at_budget], sizes[is_at_budget], strict=True):
            lengths[end - size : end] = _share_budget(lengths[end - size : end].tolist())
        return cls(joined.head(lengths), sizes, sum_groups(lengths, sizes) < totals)

    @property
    def last_targets(self) -> Integers:
        return np.cumsum(self.sizes) - 1

    def prompts(self) -> Ragged:
        """All but the last target."""
        is_prompt = np.ones(len(self.segments), bool)
        is_prompt[self.last_targets] = False
        return self.segments.keep(is_prompt).joined(self.sizes - 1)


class TemplatedHandler(SampleHandler):
    roles: ClassVar[tuple[str, ...]] = ("prompt", "query", "response", "history", "system")

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec, keys: list[str]) -> None:
        super().__init__(config, keys)
        tokenizer.require_eos()
        template = load_template(config.prompt_type, config.prompt_type_path)
        self._prompter = Prompter(template, tokenizer, config.enable_thinking)
        self._columns = Columns(config.map_keys, self.roles)
        self.fields = self._columns.fields()
        self._final_ids = [self._prompter.eos_id] * template.efficient_eos

    def recipe(self) -> dict[str, Any]:
        return {"template": self._prompter.template.model_dump(mode="json")}

    def warnings(self, counts: dict[str, int]) -> list[str]:
        unmarked = (
            "No prompt_type is set, so the samples have no template and no stop token. "
            "Name the model's template, or confirm with prompt_type=empty."
        )
        return [] if "prompt_type" in self._config.model_fields_set else [unmarked]


class Instructions(TemplatedHandler):
    """Supervised tuning: every answer is trained, those of the history too."""

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        super().__init__(config, tokenizer, SUPERVISED_KEYS)
        self._final_ids += [self._prompter.eos_id] * config.append_eod

    def _prepare(self, record: Record) -> tuple[str, Segments]:
        columns = self._columns
        last_turn, system = (columns.question(record), columns.response(record)), columns.system(record)
        turns = [*columns.history(record), last_turn]
        return turns[0][0], self._prompter.segments(system, turns)

    def _encode_samples(self, samples: list[Segments], encoder: Encoder) -> Samples:
        conversations = Conversations.encode(samples, encoder)
        segments = conversations.segments
        ids, is_target = segments.joined(conversations.sizes), np.arange(len(segments)) % 2 == 1
        labels = labels_for(ids, segments.lengths, is_target)
        if self._prompter.template.efficient_eos:
            # The EOS that ends an earlier answer is only a label, on the first token of the next source.
            is_later_source = ~is_target & (segments.lengths > 0)
            is_later_source[np.cumsum(conversations.sizes) - conversations.sizes] = False
            labels.ids[segments.starts[is_later_source]] = self._prompter.eos_id
        keys = {"input_ids": ids.wrap([], self._final_ids), "labels": labels.wrap([], self._final_ids)}
        batch = Samples(keys, counts={"cut_to_a_million_tokens": conversations.is_over_budget})
        batch.reject(ids.lengths == 0, NO_TOKENS)
        return batch


class Preferences(TemplatedHandler):
    """Preference pairs: both sides share the chosen side's prompt, and only their last answers are trained."""

    roles: ClassVar[tuple[str, ...]] = ("prompt", "query", "chosen", "rejected", "history", "system")

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        super().__init__(config, tokenizer, PREFERENCE_KEYS)

    def _prepare(self, record: Record) -> tuple[str, list[Segments]]:
        columns = self._columns
        system, history, question = columns.system(record), columns.history(record), columns.question(record)
        return history[0][0] if history else question, [
            self._prompter.segments(system, [*history, (question, answer)], plain_history=True)
            for answer in columns.preference(record)
        ]

    def _encode_samples(self, samples: list[list[Segments]], encoder: Encoder) -> Samples:
        both = Conversations.encode([side for sample in samples for side in sample], encoder)
        answers = both.segments.take(both.last_targets).wrap([], self._final_ids)
        table, chosen = Ragged.concatenate([both.prompts(), answers]), np.arange(0, len(answers), 2)
        batch = Samples({}, counts={"cut_to_a_million_tokens": both.is_over_budget[::2] | both.is_over_budget[1::2]})
        for offset, side in enumerate(("chosen", "rejected")):
            segments = table.take(np.column_stack([chosen, len(answers) + chosen + offset]).ravel())
            ids = segments.joined(np.full(len(samples), 2))
            batch.keys[f"{side}_input_ids"] = ids
            batch.keys[f"{side}_labels"] = labels_for(ids, segments.lengths, np.arange(len(segments)) % 2 == 1)
            batch.reject(ids.lengths == 0, NO_TOKENS)
        return batch


class Prompts(TemplatedHandler):
    """Prompts for reinforcement learning. Further keys hold bare text, and `labels` is the right answer."""

    has_labels = False

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        self._extra_keys = config.dataset_additional_keys
        super().__init__(config, tokenizer, ["input_ids", MASK, *self._extra_keys])
        further = {key: "dataset_additional_keys" for key in self._extra_keys if key != "labels"}
        self.fields = self._columns.fields(further)

    def _conversation(self, record: Record) -> tuple[str, list[Turn]]:
        columns = self._columns
        return columns.system(record), [*columns.history(record), (columns.question(record), columns.response(record))]

    def _prepare(self, record: Record) -> tuple[str, tuple[Segments, list[str]]]:
        system, turns = self._conversation(record)
        extras = [turns[-1][1] if key == "labels" else require_text(record[key], key) for key in self._extra_keys]
        return turns[0][0], (self._prompter.segments(system, turns), extras)

    def _encode_samples(self, samples: list[tuple[Segments, list[str]]], encoder: Encoder) -> Samples:
        conversations = Conversations.encode([segments for segments, _ in samples], encoder)
        keys = {"input_ids": conversations.prompts()}
        for column, key in enumerate(self._extra_keys):
            keys[key] = encoder.encode([extras[column] for _, extras in samples])
        batch = Samples(keys, counts={"cut_to_a_million_tokens": conversations.is_over_budget})
        batch.reject(keys["input_ids"].lengths == 0, NO_TOKENS)
        return batch


class MessagePrompts(Prompts):
    """Math17k's rows: the prompt is a list of messages, and the answer may be an object's `ground_truth`."""

    roles: ClassVar[tuple[str, ...]] = ("prompt", "response", "history", "system")

    def _conversation(self, record: Record) -> tuple[str, list[Turn]]:
        system, turns, question = self._columns.messages(record)
        answer = self._columns.response(record, may_be_object=True)
        return system, [*self._columns.history(record), *turns, (question, answer)]
