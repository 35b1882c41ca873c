"""ChatHandler: ids are those of the whole rendered conversation, and labels cover what the assistant must produce."""

import datetime
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import Reject, RejectError
from feedmill.core.report.manifest import library_versions
from feedmill.corpus.chat.habits import ANSWER, QUESTION, Habits
from feedmill.corpus.chat.labels import trained_tokens
from feedmill.corpus.chat.records import ChatReader
from feedmill.corpus.chat.rendering import Renderer
from feedmill.corpus.chat.samples import LOST_TEXT, QUOTED_ARGUMENTS, Rendered, Sampler
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.samples import SampleHandler, Samples
from feedmill.corpus.megatron.names import IGNORED, PREFERENCE_KEYS, SUPERVISED_KEYS
from feedmill.corpus.ragged import Ragged
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.tokenizer.description import END_OF_TEXT_TOKENS, TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

CHAT_VERSION = 2
WARNINGS = {
    QUOTED_ARGUMENTS: "Tool call arguments that are JSON text were quoted once more by the chat template, which "
    "expects objects. Set parse_tool_arguments=true.",
    LOST_TEXT: "The chat template leaves out text, as allow_left_out allows.",
}
LIKELY_VARIABLE = 0.65  # as `thinking` is for `enable_thinking`
SAME_SIDES = Reject("same_sides", "both sides give the same tokens")
OTHER_DATE = datetime.date(1999, 12, 31)
Sides = tuple[Rendered, ...]
"""One sample, or the two of a preference pair."""


def _load_templates(config: TokenizeConfig, tokenizer: TokenizerSpec) -> dict[str, str]:
    if path := config.chat_template_path:
        try:
            # Jinja itself reads any line end as a newline.
            return {"default": storage.read_bytes(path).decode("utf-8-sig")}
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "default" not in tokenizer.chat_templates:
        raise ConfigError(f"{tokenizer.name} has no chat template. Name a Jinja file in chat_template_path.")
    return tokenizer.chat_templates


def _check_variables(names: Iterable[str], variables: set[str]) -> list[str]:
    """The names that no template uses. One is refused if another variable is likely to be meant."""
    for name in (unknown := [name for name in names if name not in variables]):
        for likely in get_close_matches(name, variables, 1, LIKELY_VARIABLE):
            raise ConfigError(
                f"The chat template has no variable {name}. Did you mean {likely}? Correct chat_template_kwargs."
            )
    return unknown


class Chats(SampleHandler):
    keeps_untrained = False
    python_seconds_per_mb = 0.08

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        self._is_preference = config.chat_data == "preference"
        super().__init__(config, PREFERENCE_KEYS if self._is_preference else SUPERVISED_KEYS)
        self._reader, self._date = ChatReader(config.map_keys), config.chat_date or datetime.date.today()
        self.fields, self._templates = self._reader.fields, _load_templates(config, tokenizer)
        self._variables = tokenizer.special_tokens | (config.chat_template_kwargs or {})
        names = [name for name in ("default", "tool_use") if name in self._templates]
        self._samplers = {name: self._sampler(name, tokenizer) for name in names}
        renderers = [sampler.habits.render for sampler in self._samplers.values()]
        variables = (
            set().union(*(each.variable_names() for each in renderers)) if config.chat_template_kwargs else set()
        )
        self._unknown_variables = _check_variables(config.chat_template_kwargs or {}, variables)
        self._uses_date = any(map(self._shows_date, names))

    def _renderer(self, name: str, date: datetime.date) -> Renderer:
        tools: dict[str, Any] = {"tools": []} if name == "tool_use" else {}
        return Renderer.of(self._templates[name], tools | self._variables, date)

    def _sampler(self, name: str, tokenizer: TokenizerSpec) -> Sampler:
        config = self._config
        habits = Habits(self._renderer(name, self._date), tokenizer.added_tokens, config.parse_tool_arguments)
        ends = [tokenizer.special_tokens[role] for role in ("bos_token", "eos_token") if role in tokenizer.special_ids]
        named = [token for token in tokenizer.control_ids if token in self._templates[name] and "think" not in token]
        ends += named + [token for token in END_OF_TEXT_TOKENS if token in tokenizer.control_ids]
        return Sampler(config, habits, ends, is_quick=config.engine == "auto" and not tokenizer.mismatch)

    def _shows_date(self, name: str) -> bool:
        """A variable that the template prefers, such as `date_string`, may take its place."""
        if "strftime_now" not in self._templates[name]:
            return False
        if "date_string" not in self._variables:
            return True
        renderers = (self._renderer(name, date) for date in (self._date, OTHER_DATE))
        return len({each.exactly([QUESTION, ANSWER]) for each in renderers}) > 1

    def recipe(self) -> dict[str, Any]:
        return {
            "chat template": [CHAT_VERSION, self._templates, self._variables, library_versions("jinja2", "minijinja")],
            "date": self._date.isoformat() if self._uses_date else None,
        }

    def warnings(self, counts: dict[str, int]) -> list[str]:
        warnings = [f"The chat template has no variable {name}, nor one like it." for name in self._unknown_variables]
        if self._uses_date and not self._config.chat_date:
            warnings.append(
                "The chat template writes today's date, so each day gives other bytes and reuses nothing. "
                f"Fix it with chat_date={self._date}."
            )
        for name in filter(counts.get, WARNINGS):
            warnings.append(f"{WARNINGS[name]} (Samples: {counts[name]:,}. To see some: preview reason={name}.)")
        return warnings

    def _prepare(self, record: Record) -> tuple[str, list[Sides]]:
        chats = self._reader.preference(record) if self._is_preference else self._reader.supervised(record)
        sampler = (chats[0].tools and self._samplers.get("tool_use")) or self._samplers["default"]
        sides = list(map(sampler.samples, chats))
        if self._is_preference and max(map(len, sides)) > 1:
            detail = "the chat template rewrites a turn, and a pair cannot be split; rewritten_turns=skip keeps it"
            raise RejectError("text_left_out", detail)
        question = next((each["content"] for each in chats[0].messages if each["role"] == "user"), "")
        return question if isinstance(question, str) else "\n".join(question), list(zip(*sides, strict=True))

    def _encode_samples(self, rows: list[list[Sides]], encoder: Encoder) -> Samples:
        samples = [sample for row in rows for sample in row]
        batch = Samples({}, owners=np.repeat(np.arange(len(rows)), list(map(len, rows))))
        for at, sample in enumerate(samples):
            for remark in (remark for side in sample if side.remarks for remark in side.remarks):
                batch.counts.setdefault(remark, np.zeros(len(samples), bool))[at] = True
        for number, key_start in enumerate(["chosen_", "rejected_"] if self._is_preference else [""]):
            side = [sample[number] for sample in samples]
            ids = encoder.encode([each.text for each in side])
            labels = np.where(trained_tokens(side, ids, encoder, batch.rejects), ids.ids, np.int32(IGNORED))
            batch.keys |= {f"{key_start}input_ids": ids, f"{key_start}labels": Ragged(labels, ids.lengths)}
        if self._is_preference:
            batch.reject(np.array([chosen.text == rejected.text for chosen, rejected in samples], bool), SAME_SIDES)
        return batch
