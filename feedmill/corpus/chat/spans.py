"""Where in a rendered conversation the assistant speaks.

A span runs from the end of the generation prompt through the marker that ends the turn: what the model must
produce when it is served. Searching the text for markers would go wrong when a message quotes one, and lengths
of prefixes go wrong when a template rewrites earlier turns. So each end of a span is proved in one of two ways:

- the rendering of the messages up to there is, character for character, how the whole text starts; or
- rendering the whole conversation with a stand-in for the one message changes nothing outside the span.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedmill.core.errors import ConfigError, first_line
from feedmill.core.reading.reasons import RejectError
from feedmill.corpus.chat.messages import Chat, Message
from feedmill.corpus.tokenizer.files import import_transformers

STAND_IN = "feedmill7f3a9c51e2"
STAND_IN_MESSAGE = {"role": "assistant", "content": STAND_IN}

Span = tuple[int, int]


def unknown_spans(detail: str) -> RejectError:
    return RejectError("unknown_spans", detail)


@dataclass(frozen=True)
class Renderer:
    templates: dict[str, str]
    """By name. A tokenizer may have one for conversations with tools."""
    variables: dict[str, Any]

    def __call__(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        import_transformers()
        from transformers.utils.chat_template_utils import render_jinja_template

        template = (self.templates.get("tool_use") if tools else None) or self.templates["default"]
        options: dict[str, Any] = {
            "tools": tools or self.variables.get("tools"),
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return render_jinja_template([messages], chat_template=template, **self.variables | options)[0][0]
        except Exception as error:  # a template is a program, and can fail in any way
            raise RejectError("template_error", f"the chat template fails on it ({first_line(error)})") from error


class TurnShape:
    """What a template puts around an answer, learned from a made-up conversation."""

    def __init__(self, render: Renderer, special_tokens: list[str], eos: str) -> None:
        question: Message = {"role": "user", "content": "q"}
        answer = {"role": "assistant", "content": "a"}
        try:
            asked, prompted = render([question]), render([question], add_generation_prompt=True)
            before_last, found, after_last = render([question, STAND_IN_MESSAGE]).partition(STAND_IN)
        except RejectError as error:
            raise ConfigError(
                f"Even for one question and one answer, {error.reject.detail}. Check the template."
            ) from error
        before_earlier, after_earlier, self.takes_parts = before_last, after_last, False
        with suppress(RejectError):
            before_earlier, _, after_earlier = render([question, STAND_IN_MESSAGE, question, answer]).partition(
                STAND_IN
            )
        with suppress(RejectError):
            self.takes_parts = render([question | {"content": [{"type": "text", "text": "q"}]}]) == asked
        if not found or not after_last:
            what = "marks no end of" if found else "does not show"
            raise ConfigError(
                f"The chat template {what} the last answer, so the model could not learn it. "
                "In chat_template_path, name a copy that writes the answer and then the token at which the model stops."
            )

        turn_start = len(os.path.commonprefix([asked, prompted, before_last]))
        header_end = len(os.path.commonprefix([prompted, before_last, before_earlier]))
        self.generation_prompt = prompted[turn_start:]
        self.header = prompted[turn_start:header_end]
        """The part of the generation prompt that every turn has; the rest may be an opened or empty thought."""
        # A template that has no generation prompt may still name the speaker, which is nothing to train.
        self.unprompted_header = (
            before_last[turn_start:] if asked == prompted and before_last[turn_start:].strip() else ""
        )
        if self.unprompted_header:
            self.generation_prompt = self.header = self.unprompted_header
        self.openings = sorted({before_last[turn_start:], before_earlier[turn_start:]}, key=len, reverse=True)

        self.special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)")
        stop = self.special.search(after_last)
        self.closing = after_last[: stop.end()] if stop else after_last.rstrip() or after_last
        if after_last.startswith(self.closing + eos) and after_earlier.startswith(self.closing + eos):
            self.closing += eos
        self.trailer = after_last[len(self.closing) :]
        self._endings = (self.closing, *special_tokens)

    def is_closed(self, text: str) -> bool:
        return text.endswith(self._endings)


class _Turn:
    def __init__(self, chat: Chat, position: int, text: str, render: Renderer, shape: TurnShape) -> None:
        self._chat, self._position, self._text, self._render, self._shape = chat, position, text, render, shape

    def _try(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self._render(messages, self._chat.tools, add_generation_prompt)
        except RejectError:  # a template may refuse a part of a conversation that it takes whole
            return ""

    @cached_property
    def _around_stand_in(self) -> list[str]:
        messages = [*self._chat.messages]
        messages[self._position] = STAND_IN_MESSAGE
        if len(parts := self._try(messages).split(STAND_IN)) != 2:
            raise self.unknown()
        return parts

    def unknown(self) -> RejectError:
        return unknown_spans(f"cannot tell where the chat template puts message {self._position + 1}")

    def start(self) -> int:
        text, shape = self._text, self._shape
        prompt = self._try(self._chat.messages[: self._position], add_generation_prompt=True) if self._position else ""
        if prompt and text.startswith(prompt + shape.unprompted_header):
            return len(prompt + shape.unprompted_header)
        before = self._around_stand_in[0]
        for opening in filter(before.endswith, shape.openings):
            context = before[: len(before) - len(opening)]
            # An empty header proves nothing, unless it is all that the template ever has.
            for header in (shape.generation_prompt, shape.header or shape.generation_prompt):
                if text.startswith(context + header):
                    return len(context + header)
        raise self.unknown()

    def end(self, start: int) -> int:
        text, shape = self._text, self._shape
        is_last = self._position == len(self._chat.messages) - 1
        through = (text if is_last else self._try(self._chat.messages[: self._position + 1])).removesuffix(
            shape.trailer
        )
        if len(through) > start and text.startswith(through) and shape.is_closed(through):
            return len(through)
        after = self._around_stand_in[1]
        other_stop = shape.special.match(after)
        closing = shape.closing if after.startswith(shape.closing) else other_stop[0] if other_stop else None
        if closing and text.endswith(rest := after[len(closing) :]):
            end = len(text) - len(rest)
            if shape.is_closed(text[start:end]):
                return end
        raise self.unknown()


def find_spans(chat: Chat, positions: list[int], render: Renderer, shape: TurnShape) -> tuple[str, list[Span]]:
    """The whole conversation as text, and the characters of the assistant's messages at `positions`."""
    text = render(chat.messages, chat.tools)
    spans: list[Span] = []
    for position in positions:
        turn = _Turn(chat, position, text, render, shape)
        start = turn.start()
        if spans and start < spans[-1][1]:
            raise turn.unknown()
        spans.append((start, turn.end(start)))
    return text, spans
