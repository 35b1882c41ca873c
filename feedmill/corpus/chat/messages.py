"""From a record in OpenAI's or ShareGPT's form to the messages that a chat template takes."""

import json
from dataclasses import dataclass
from typing import Any

from feedmill.core.reading.reasons import RejectError, malformed
from feedmill.corpus.readers.json_rows import describe_type
from feedmill.corpus.readers.rows import Fields, Record, no_field

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    first_answer: int = 0
    """Assistant messages before this one are only context."""


def _parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise malformed(f"{what} is text that is not JSON") from None


def _from_sharegpt(turn: Message) -> Message:
    speaker = str(turn["from"])
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    message |= {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    if speaker == "function_call" and isinstance(message["content"], str):
        calls = _parse_json(message["content"], "a function_call's value")
        functions = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
    return message


def text_parts(message: Message) -> list[str]:
    """A message's content, which may be a list of parts."""
    content = message.get("content", "")
    texts = (
        [part.get("text") if isinstance(part, dict) else None for part in content]
        if isinstance(content, list)
        else [content]
    )
    if not all(isinstance(text, str) for text in texts):
        raise RejectError("not_text", "a message holds something other than text, such as an image")
    return [str(text) for text in texts]


def called_functions(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise malformed("tool_calls is not a list of objects")
    functions = [call.get("function") or call for call in calls]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise malformed("a tool call names no function")
    return functions


class ChatReader:
    def __init__(self, map_keys: dict[str, str | None] | None, parses_arguments: bool) -> None:
        self._mapped, self._parses_arguments = map_keys or {}, parses_arguments
        self._names = {role: self._mapped.get(role, role) or "" for role in ("tools", "system", "prompt")}
        self.conversation_fields = [name] if (name := self._mapped.get("messages")) else ["messages", "conversations"]
        self.answer_fields = [self._mapped.get(side) or side for side in ("chosen", "rejected")]

    @property
    def fields(self) -> Fields:
        names = filter(None, [*self.conversation_fields, *self.answer_fields, *self._names.values()])
        expected = {name: f"map_keys.{role}" for role, name in self._mapped.items() if name}
        return Fields({}, tuple(names), expected, drops_nulls=True)

    def _message(self, turn: object, field: str) -> Message:
        if not isinstance(turn, dict):
            raise malformed(f'field "{field}" holds {describe_type(turn)}, not a message')
        is_sharegpt = turn.get("from") and not turn.get("role")
        turn = _from_sharegpt(turn) if is_sharegpt else turn
        # As apply_chat_template does. A columnar file has nulls for the keys of other messages.
        message = {key: value for key, value in turn.items() if value is not None}
        if message.get("role") not in ROLES:
            known = ", ".join(["system", *SHAREGPT_ROLES] if is_sharegpt else ROLES)
            raise malformed(f'field "{field}" has the role {message.get("role")!r:.40}, not one of {known}')
        functions, content = called_functions(message), message.get("content")
        if content is None and not functions:
            reason = "no_answer" if message["role"] == "assistant" else "empty_text"
            raise RejectError(reason, f'a message in field "{field}" has no content')
        if not isinstance(content, str | list | None):
            raise malformed(f'a message in field "{field}" has {describe_type(content)} as its content, not text')
        for function in functions:
            if self._parses_arguments and isinstance(function.get("arguments"), str):
                function["arguments"] = _parse_json(function["arguments"] or "{}", "a tool call's arguments")
        return message

    def _messages(self, record: Record, field: str, role_of_text: str | None = None) -> list[Message]:
        value = record.get(field)
        if isinstance(value, str) and role_of_text:
            return [{"role": role_of_text, "content": value}]
        if isinstance(value, dict) and role_of_text:
            value = [value]
        if not isinstance(value, list | None):
            raise malformed(f'field "{field}" is {describe_type(value)}, not a list of messages')
        return [self._message(turn, field) for turn in value or []]

    def _chat(self, record: Record, messages: list[Message], first_answer: int = 0) -> Chat:
        tools, system = record.get(self._names["tools"]), record.get(self._names["system"])
        tools = (_parse_json(tools, "the list of tools") if tools and isinstance(tools, str) else tools) or None
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise malformed(f'field "{self._names["tools"]}" is not a list of objects')
        if not system or messages[0]["role"] == "system":
            return Chat(messages, tools, first_answer)
        if not isinstance(system, str):
            raise malformed(f'field "{self._names["system"]}" is {describe_type(system)}, not text')
        return Chat([{"role": "system", "content": system}, *messages], tools, first_answer + 1)

    def _conversation(self, record: Record) -> list[Message]:
        return next(filter(None, (self._messages(record, field) for field in self.conversation_fields)), [])

    def supervised(self, record: Record) -> list[Chat]:
        if not any(field in record for field in self.conversation_fields):
            raise malformed(no_field(self.conversation_fields[0], record), "Name the right field in map_keys.messages")
        if not (messages := self._conversation(record)):
            raise RejectError("empty_text", "it has no message")
        return [self._chat(record, messages)]

    def preference(self, record: Record) -> list[Chat]:
        """The chosen side and the rejected one."""
        if missing := [field for field in self.answer_fields if field not in record]:
            raise malformed(no_field(missing[0], record), "Name the right fields in map_keys")
        sides = [self._messages(record, field, "assistant") for field in self.answer_fields]
        if not all(sides):
            raise RejectError("no_answer", "one side is null or empty")
        if all(side[0]["role"] != "assistant" for side in sides):
            # Each side is a whole conversation, so the prompt is what they start with alike.
            shared = next(
                (at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1
            )
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
            if isinstance(record.get(self._names["prompt"]), list):
                stated = self._messages(record, self._names["prompt"])
                prompt = prompt if all(message in prompt for message in stated) else stated + prompt
        else:
            prompt = self._messages(record, self._names["prompt"], "user") or self._conversation(record)
        if not prompt or any(side[0]["role"] != "assistant" for side in sides):
            raise malformed("both sides must be the assistant's answers to one prompt")
        return [self._chat(record, prompt + side, len(prompt)) for side in sides]
