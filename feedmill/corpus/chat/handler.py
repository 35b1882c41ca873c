"""ChatHandler: ids are those of the whole rendered conversation, and labels cover what the assistant must produce."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import Reject, RejectError
from feedmill.core.report.manifest import library_versions
from feedmill.corpus.chat.messages import Chat, ChatReader, called_functions, text_parts
from feedmill.corpus.chat.spans import Renderer, Span, TurnShape, find_spans, unknown_spans
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.samples import SampleHandler, Samples
from feedmill.corpus.megatron.names import IGNORED, PREFERENCE_KEYS, SUPERVISED_KEYS
from feedmill.corpus.ragged import Flags, Ragged
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

QUOTED_ARGUMENTS, LOST_TEXT = "samples_with_quoted_tool_arguments", "samples_with_text_left_out"
WARNINGS = {
    QUOTED_ARGUMENTS: "Tool call arguments that are JSON text were quoted once more by the chat template, which "
    "expects objects. Set parse_tool_arguments=true.",
    LOST_TEXT: "The chat template leaves out text, as allow_left_out allows.",
}
LIKELY_VARIABLE = 0.65  # as `thinking` is for `enable_thinking`
SAME_SIDES = Reject("same_sides", "both sides give the same tokens")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]
    remarks: set[str]

    def segments(self) -> list[str]:
        """Untrained and trained text in turn."""
        cuts = [0, *(edge for span in self.spans for edge in span), len(self.text)]
        return [self.text[start:end] for start, end in pairwise(cuts)]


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


def _check_variables(names: Iterable[str], templates: Iterable[str]) -> list[str]:
    """The names that no template uses. One is refused if another variable is likely to be meant."""
    from jinja2 import Environment, nodes

    if not names:
        return []
    parser = Environment(extensions=["jinja2.ext.loopcontrols"])
    trees = (parser.parse(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)) for template in templates)
    variables = {node.name for tree in trees for node in tree.find_all(nodes.Name)}
    for name in (unknown := [name for name in names if name not in variables]):
        for likely in get_close_matches(name, variables, 1, LIKELY_VARIABLE):
            raise ConfigError(
                f"The chat template has no variable {name}. Did you mean {likely}? Correct chat_template_kwargs."
            )
    return unknown


def _texts_by_kind(chat: Chat) -> Iterator[tuple[str, str]]:
    """Thoughts before the last message do not count: templates remove them on purpose."""
    for function in (tool.get("function", tool) for tool in chat.tools or []):
        yield from [("tools", str(function.get("name", "")))] if isinstance(function, dict) else ()
    for message in chat.messages:
        kind = "system" if message["role"] in ("system", "developer") else "a message"
        for *thoughts, rest in (re.split("</?think>", part) for part in text_parts(message)):
            if message["role"] != "assistant" or message is chat.messages[-1]:
                yield from (("thoughts" if message["role"] == "assistant" else kind, each) for each in thoughts)
            yield kind, rest


def _left_out(chat: Chat, text: str) -> set[str]:
    # A template may write a tool's result as JSON.
    return {
        kind
        for kind, each in _texts_by_kind(chat)
        if each.strip() not in text and json.dumps(each.strip(), ensure_ascii=False)[1:-1] not in text
    }


def _trained_by_offsets(rendered: Rendered, encoder: Encoder) -> Flags:
    """For text in which a token crosses a span's edge, as in "Answer:" + " yes". Only whitespace may cross."""
    offsets = encoder.offsets(rendered.text)
    if offsets is None:
        raise unknown_spans("the tokenizer cannot say where its tokens lie")
    is_trained = np.zeros(len(offsets), bool)
    for start, end in rendered.spans:
        inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        if not len(inside):
            raise unknown_spans("an answer gives no token")
        first, last = offsets[inside[0]], offsets[inside[-1]]
        if rendered.text[first[0] : start].strip() or rendered.text[end : last[1]].strip():
            raise unknown_spans("one token holds both a part of an answer and text around it")
        is_trained[inside] = True
    return is_trained


class Chats(SampleHandler):
    keeps_untrained = False
    python_seconds_per_mb = 0.15

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        self._is_preference = config.chat_data == "preference"
        super().__init__(config, PREFERENCE_KEYS if self._is_preference else SUPERVISED_KEYS)
        self._reader = ChatReader(config.map_keys, bool(config.parse_tool_arguments))
        self._parsing_reader = ChatReader(config.map_keys, parses_arguments=True)
        self.fields = self._reader.fields
        variables = tokenizer.special_tokens | (config.chat_template_kwargs or {})
        self._render = Renderer(_load_templates(config, tokenizer), variables)
        self._special_tokens = list(tokenizer.control_ids)
        self._shapes = {
            name: self._shape_of(name) for name in ("default", "tool_use") if name in self._render.templates
        }
        self._unknown_variables = _check_variables(config.chat_template_kwargs or {}, self._render.templates.values())
        self._uses_date = any("strftime_now" in template for template in self._render.templates.values())
        self._uses_date &= "date_string" not in variables

    def _shape_of(self, name: str) -> TurnShape:
        tools: dict[str, Any] = {"tools": []} if name == "tool_use" else {}
        render = Renderer({"default": self._render.templates[name]}, tools | self._render.variables)
        return TurnShape(render, self._special_tokens, render.variables.get("eos_token", ""))

    def recipe(self) -> dict[str, Any]:
        return {
            "chat template": [
                self._render.templates,
                self._render.variables,
                library_versions("transformers", "jinja2"),
            ],
            "date": date.today().isoformat() if self._uses_date else None,
        }

    def warnings(self, counts: dict[str, int]) -> list[str]:
        warnings = []
        if self._uses_date:
            warnings.append(
                "The chat template writes today's date, so each day gives other bytes and reuses nothing. "
                "If it takes date_string, fix that in chat_template_kwargs."
            )
        warnings += [f"The chat template has no variable {name}, nor one like it." for name in self._unknown_variables]
        return warnings + [
            f"{text} (Samples: {counts[name]:,}.)" for name, text in WARNINGS.items() if counts.get(name)
        ]

    def prepare(self, record: Record) -> list[Rendered]:
        sides = self._render_record(record, self._reader)
        if self._config.parse_tool_arguments is None and any(QUOTED_ARGUMENTS in side.remarks for side in sides):
            return self._render_record(record, self._parsing_reader)
        return sides

    def _render_record(self, record: Record, reader: ChatReader) -> list[Rendered]:
        chats = reader.preference(record) if self._is_preference else reader.supervised(record)
        try:
            return [self._render_chat(chat) for chat in chats]
        except RejectError as error:
            lacks_content = any("content" not in message for chat in chats for message in chat.messages)
            if not (lacks_content and error.reject.reason == "template_error"):
                raise
        # OpenAI gives a tool call null as its content, where many templates need a text.
        filled = (replace(chat, messages=[{"content": ""} | each for each in chat.messages]) for chat in chats)
        return [self._render_chat(chat) for chat in filled]

    def _render_chat(self, chat: Chat) -> Rendered:
        messages = chat.messages
        answers = [at for at in range(chat.first_answer, len(messages)) if messages[at]["role"] == "assistant"]
        answers = answers[-1:] if self._config.train_on == "last" else answers
        answers = [at for at in answers if messages[at].get("weight") != 0]
        if not answers:
            raise RejectError("no_trained_token", "it has no assistant message to train")
        shape = (self._shapes.get("tool_use") if chat.tools else None) or self._shapes["default"]
        if not shape.takes_parts:
            joined = [
                each | {"content": "\n".join(text_parts(each))} if "content" in each else each for each in messages
            ]
            chat = replace(chat, messages=joined)
        text, spans = find_spans(chat, answers, self._render, shape)
        remarks = {LOST_TEXT} if (left_out := _left_out(chat, text)) else set()
        for at, (start, end) in zip(answers, spans, strict=True):
            functions = called_functions(messages[at])
            for name, calls in Counter(function["name"] for function in functions).items():
                if text.count(name, start, end) < calls:
                    raise RejectError("template_error", f"the chat template leaves out a tool call of message {at + 1}")
            for arguments in (function.get("arguments") for function in functions):
                if isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in text[start:end]:
                    remarks.add(QUOTED_ARGUMENTS)
        for kind in sorted(left_out.difference(self._config.allow_left_out)):
            fix = (
                "name another in chat_template_path" if kind == "a message" else f"allow_left_out=[{kind}] allows that"
            )
            raise RejectError("text_left_out", f"the chat template leaves out or changes {kind}; {fix}")
        return Rendered(text, spans, remarks)

    def _encode_side(self, chats: list[Rendered], key_start: str, encoder: Encoder, batch: Samples) -> None:
        ids = encoder.encode([chat.text for chat in chats])
        # Where the segments, encoded apart, give the very same ids, their lengths say which tokens are trained.
        sizes = np.array([2 * len(chat.spans) + 1 for chat in chats], np.int64)
        segments = encoder.encode([segment for chat in chats for segment in chat.segments()])
        is_answer = np.array([at % 2 == 1 for size in sizes for at in range(size)], bool)
        apart, is_trained_apart = segments.joined(sizes), np.repeat(is_answer, segments.lengths)
        is_trained = np.zeros(len(ids.ids), bool)
        places = zip(chats, ids.slices(), apart.slices(), strict=True)
        for at, (chat, whole, pieced) in enumerate(places):
            try:
                is_same = np.array_equal(ids.ids[whole], apart.ids[pieced])
                is_trained[whole] = is_trained_apart[pieced] if is_same else _trained_by_offsets(chat, encoder)
            except RejectError as error:
                batch.rejects[at] = error.reject
        batch.keys[f"{key_start}input_ids"] = ids
        batch.keys[f"{key_start}labels"] = Ragged(np.where(is_trained, ids.ids, np.int32(IGNORED)), ids.lengths)

    def _encode_samples(self, samples: list[list[Rendered]], encoder: Encoder) -> Samples:
        remarks = [set().union(*(chat.remarks for chat in sample)) for sample in samples]
        batch = Samples({}, counts={name: np.array([name in each for each in remarks], bool) for name in WARNINGS})
        for side, key_start in enumerate(["chosen_", "rejected_"] if self._is_preference else [""]):
            self._encode_side([sample[side] for sample in samples], key_start, encoder, batch)
        if self._is_preference:
            batch.reject(np.array([chosen.text == rejected.text for chosen, rejected in samples], bool), SAME_SIDES)
        return batch
