"""What a chat template wants and does. It is learned once from made-up conversations, never from a model's name."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable
from itertools import product
from typing import Any

from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import RejectError, malformed
from feedmill.corpus.chat.messages import THOUGHT, THOUGHT_KEYS, Chat, Message, parse_json
from feedmill.corpus.chat.rendering import Renderer
from feedmill.corpus.chat.turns import TurnShape

QUESTION, ANSWER = {"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}
SECOND, LAST = QUESTION | {"content": "SECOND"}, ANSWER | {"content": "LAST"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probed", "description": "Probes.", "parameters": PARAMETERS}}]
SHORT_ID = re.compile("[A-Za-z0-9]{9}")
INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
NO_CONTENT: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})
"""What a tool call without words may have to hold."""


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _thought_in_fields(thought: str, content: Any) -> Message:
    return dict.fromkeys(THOUGHT_KEYS, thought) | {"content": content}


def _thought_in_a_part(thought: str, content: Any) -> Message:
    parts = content if isinstance(content, list) else _as_parts([content] if content else [])
    return {"content": [{"type": "thinking", "thinking": thought}, *parts]}


def _thought_in_the_text(thought: str, content: Any) -> Message:
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return {"content": f"<think>{thought}</think>{text}"}


def _exchange(arguments: Any, call_id: str | None = "probe0001") -> list[Message]:
    call = {"type": "function", "function": {"name": "probed", "arguments": arguments}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call | {"id": call_id} if call_id else call]}
    link = {"tool_call_id": call_id, "name": "probed"} if call_id else {}
    return [QUESTION, calling, {"role": "tool", "content": "RESULT"} | link, LAST]


class Habits:
    def __init__(self, render: Renderer, added_tokens: list[str], parses_arguments: bool | None) -> None:
        self.render, self._parses_arguments = render, parses_arguments
        # Each starts as what most templates want, since the probes below go through `adapt` too.
        self._needs_parts = self._takes_parts = self._lacks_developer = self._moves_inline_thoughts = False
        self._links_results = self._needs_short_ids = False
        self._takes_objects = self._takes_text = True
        self._no_content, self._place_thought = NO_CONTENT[0], _thought_in_fields
        self._learn_content()
        exchange = self._learn_calls()
        samples = {"asked": [QUESTION], "answered": [QUESTION, ANSWER], "continued": [QUESTION, ANSWER, SECOND, LAST]}
        texts = {name: self._try(messages) for name, messages in samples.items()}
        texts |= {"called": self._try(exchange[:2], TOOLS), "resulted": self._try(exchange[:3], TOOLS)}
        texts["thoughtful"] = self._try([QUESTION, ANSWER | {THOUGHT: "THOUGHT"}])
        self.shape = TurnShape(texts | {"prompted": self._try([QUESTION], prompts=True)}, added_tokens)
        self._learn_thoughts()
        self.shows_tools = "probed" in self._try([QUESTION, ANSWER], TOOLS)
        self.sought_tags = render.sought_tags() | {"<think>", "</think>"}
        probes = [*((each, None) for each in samples.values()), (exchange, TOOLS)]
        self.may_render_quickly = all(self._try(*each) == self._try(*each, render=render.quickly) for each in probes)

    def _try(
        self,
        messages: list[Message],
        tools: Any = None,
        prompts: bool = False,
        render: Callable[..., str] | None = None,
    ) -> str:
        try:
            return (render or self.render.exactly)(self.adapt(Chat(messages)).messages, tools, prompts)
        except RejectError:
            return ""

    def _learn_content(self) -> None:
        self._needs_parts = "QUESTION" not in self._try([QUESTION, ANSWER])
        if self._needs_parts and "QUESTION" not in self._try([QUESTION, ANSWER]):
            self._needs_parts = False
            try:
                self.render.exactly([QUESTION, ANSWER])
            except RejectError as error:
                detail = error.reject.detail
                raise ConfigError(f"Even for one question and one answer, {detail}. Check the template.") from error
        self._takes_parts = True
        text = self._try([QUESTION | {"content": ["QUESTION", "SECOND"]}, ANSWER | {"content": ["ANSWER", "LAST"]}])
        self._takes_parts = "SECOND" in text and "LAST" in text and "'type'" not in text and '"type"' not in text
        self._lacks_developer = "developer" not in self.render.source

    def _learn_calls(self) -> list[Message]:
        """It returns an exchange that the template takes."""
        chosen, self._parses_arguments = self._parses_arguments, None
        shown, usual_nones = {}, self._try([QUESTION], TOOLS).count("None")
        for (number, self._no_content), form in product(enumerate(NO_CONTENT), ({"key": "VALUE"}, '{"key": "VALUE"}')):
            text = self._try(_exchange(form), TOOLS)
            # An object that is printed as Python does, or a text that is quoted once more, is not what it wants.
            is_garbled = "{'key'" in text or '\\"key' in text or text.count("None") > usual_nones
            shown[number, type(form)] = text if "VALUE" in text and not is_garbled else ""
        number = next((number for (number, _), is_shown in shown.items() if is_shown), 1)
        self._no_content = NO_CONTENT[number]
        as_object, as_text = shown[number, dict], shown[number, str]
        if as_object or as_text:  # where the two differ, a server passes the object
            self._takes_objects, self._takes_text = bool(as_object), as_object in ("", as_text)
        with_ids, with_long_ids, bare = (_exchange({"key": "VALUE"}, each) for each in ("probe0001", "call_1", None))
        text, with_long_text, bare_text = (self._try(each, TOOLS) for each in (with_ids, with_long_ids, bare))
        self._links_results, self._needs_short_ids = text != bare_text, bool(text) and not with_long_text
        self._parses_arguments = chosen
        return with_ids

    def _learn_thoughts(self) -> None:
        """A thought goes into the text only if the generation prompt opens one there."""
        places = [_thought_in_fields, _thought_in_a_part]
        places += [_thought_in_the_text] * self.shape.generation_prompt.rstrip().endswith("<think>")
        for self._place_thought in places:
            text = self._try([QUESTION, ANSWER | {THOUGHT: "THOUGHT"}])
            if "THOUGHT" in text and "'type'" not in text and '"type"' not in text:
                inline = self._try([QUESTION, ANSWER | {"content": "<think>THOUGHT</think>ANSWER"}])
                self._moves_inline_thoughts = inline.split() != text.split()
                return
        self._place_thought = _thought_in_fields

    def quotes_arguments(self, chat: Chat) -> bool:
        calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
        return not self._takes_text and any(isinstance(call["function"]["arguments"], str) for call in calls)

    @property
    def takes_plain_messages(self) -> bool:
        """As they are, if no text holds a sought tag."""
        return not self._needs_parts

    def _adapt_call(self, call: dict[str, Any], place: int, waiting: deque[dict[str, Any]]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            if self._parses_arguments or (self._parses_arguments is None and not self._takes_text):
                arguments = parse_json(arguments, "a tool call's arguments") or {}
        elif not (self._takes_objects or self._parses_arguments):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if not isinstance(arguments, dict | str):
            raise malformed("a tool call's arguments are not an object")
        call = call | {"function": call["function"] | {"arguments": arguments}}
        if self._links_results and not call.get("id"):
            call["id"] = _short_id([place, len(waiting), call["function"]])
        waiting.append(call)
        return call | {"id": self._fit_id(call["id"])} if "id" in call else call

    def _fit_id(self, call_id: Any) -> Any:
        return _short_id(call_id) if self._needs_short_ids and not SHORT_ID.fullmatch(str(call_id)) else call_id

    def _adapt_content(self, message: Message) -> Message:
        content, thought = message.pop("content"), message.pop(THOUGHT, None)
        if isinstance(content, list):
            content = _as_parts(content) if self._takes_parts else "\n".join(content)
        elif self._moves_inline_thoughts and not thought and message["role"] == "assistant":
            inline = INLINE_THOUGHT.match(content)
            thought, content = (inline[1].strip(), content[inline.end() :]) if inline else (None, content)
        if self._needs_parts and isinstance(content, str):
            content = _as_parts([content])
        own = self._place_thought(thought, content) if thought else {"content": content}
        if own["content"] == "" and "tool_calls" in message:
            del own["content"]
            own |= self._no_content
        return {"role": message["role"]} | own | message

    def adapt(self, chat: Chat) -> Chat:
        """The conversation as this template wants it."""
        messages, waiting = [], deque[dict[str, Any]]()
        for place, message in enumerate(map(self._adapt_content, map(dict, chat.messages))):
            if message["role"] == "developer" and self._lacks_developer:
                message["role"] = "system"
            if calls := message.get("tool_calls"):
                waiting.clear()
                message["tool_calls"] = [self._adapt_call(call, place, waiting) for call in calls]
            if message["role"] == "tool":
                call = waiting.popleft() if waiting else None
                if call and self._links_results and "tool_call_id" not in message:
                    message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
                if "tool_call_id" in message:
                    message["tool_call_id"] = self._fit_id(message["tool_call_id"])
            messages.append(message)
        return Chat(messages, chat.tools, chat.first_answer)


def _short_id(seed: Any) -> str:
    return hashlib.sha256(json.dumps(seed).encode()).hexdigest()[:9]
