"""From a record of any shape to conversations: OpenAI's, ShareGPT's, TRL's prompt and completion, or Alpaca's."""

from contextlib import suppress
from typing import Any

from feedmill.core.reading.reasons import RejectError, malformed
from feedmill.corpus.chat.messages import (
    Chat,
    Message,
    as_objects,
    is_absent,
    parse_json,
    read_message,
    read_tools,
    says_no,
)
from feedmill.corpus.handlers.columns import require_text
from feedmill.corpus.readers.json_rows import describe_type
from feedmill.corpus.readers.rows import Fields, Record, no_field
from feedmill.corpus.rules import CHAT_FIELDS

MEDIA_FIELDS = ("images", "videos", "audios")
UNWANTED = "unwanted_answer"
_MESSAGE_STARTS = tuple(f"[{{{quote}{key}{quote}:" for quote in "\"'" for key in ("role", "content", "from"))


class ChatReader:
    """An empty list, a null and an absent key mean the same."""

    def __init__(self, map_keys: dict[str, str | None] | None) -> None:
        self._mapped = map_keys or {}
        self._names = CHAT_FIELDS | {role: (name,) if name else () for role, name in self._mapped.items()}
        self._beside_messages = {*self.fields.names} - {*self._names["messages"]}

    @property
    def fields(self) -> Fields:
        names = (*(name for of_role in self._names.values() for name in of_role), *MEDIA_FIELDS)
        expected = {name: f"map_keys.{role}" for role, name in self._mapped.items() if name}
        return Fields({}, names, expected, drops_nulls=True)

    def _find(self, record: Record, role: str) -> tuple[Any, str]:
        """A role's value and its field, or None and the field's usual name."""
        for name in self._names[role]:
            if name in record and not is_absent(record[name]):
                return record[name], name
        return None, next(iter(self._names[role]), role)

    def _require(self, record: Record, *roles: str) -> None:
        if not any(name in record for role in roles for name in self._names[role]):
            missing = no_field(self._find(record, roles[0])[1], record)
            raise malformed(missing, f"Name the right field in map_keys.{roles[0]}")

    def _messages(self, record: Record, role: str, speaker_of_text: str | None = None) -> list[Message]:
        value, name = self._find(record, role)
        is_text = isinstance(value, str | int | float) and not str(value).startswith(_MESSAGE_STARTS)
        if speaker_of_text and is_text:
            return [{"role": speaker_of_text, "content": require_text(value, name)}]
        if not (type(value) is list and all(type(turn) is dict for turn in value)):
            value = as_objects(value, f'field "{name}"')
        return [read_message(turn, name) for turn in value]

    def _history(self, record: Record) -> list[Message]:
        pairs, name = self._find(record, "history")
        pairs = parse_json(pairs, f'field "{name}"') if isinstance(pairs, str) else pairs
        if not (pairs and isinstance(pairs, list) and all(isinstance(each, list) and len(each) == 2 for each in pairs)):
            return self._messages(record, "history")
        turns = ((role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": require_text(text, name)} for role, text in turns]

    def _prompt(self, record: Record) -> list[Message]:
        prompt, query = self._messages(record, "prompt", "user"), self._messages(record, "query", "user")
        if len(prompt) == len(query) == 1 and isinstance(text := prompt[0]["content"], str):
            is_repeated = self._find(record, "prompt")[1] == "prompt" and query[0]["content"] in text
            prompt = prompt if is_repeated else [prompt[0] | {"content": f"{text}\n{query[0]['content']}"}]
        return self._history(record) + (prompt or query) if prompt or query else []

    def _chat(self, record: Record, messages: list[Message], first_answer: int = 0) -> Chat:
        if self._beside_messages.isdisjoint(record):
            return Chat(messages, None, first_answer)
        for name in (name for name in MEDIA_FIELDS if record.get(name) not in (None, [], "", "[]")):
            raise RejectError("not_text", f'field "{name}" holds something other than text')
        tools, (system, name) = read_tools(*self._find(record, "tools")) or None, self._find(record, "system")
        if system is None or (messages[0]["role"] == "system" and messages[0]["content"] == system):
            return Chat(messages, tools, first_answer)
        if not isinstance(system, str):
            raise malformed(f'field "{name}" is {describe_type(system)}, not text')
        if messages[0]["role"] == "system":
            detail = f'field "{name}" and the first message are two system texts; map_keys.system="" keeps the message'
            raise RejectError("text_left_out", detail)
        return Chat([{"role": "system", "content": system}, *messages], tools, first_answer + 1)

    def supervised(self, record: Record) -> list[Chat]:
        messages = self._messages(record, "messages")
        if messages and self._beside_messages.isdisjoint(record):
            return [Chat(messages)]
        if says_no((label := self._find(record, "label"))[0]):
            raise RejectError(UNWANTED, f'its field "{label[1]}" marks the answer as bad')
        if messages and messages[-1]["role"] == "assistant":
            return [self._chat(record, messages)]
        self._require(record, "messages", "response")
        prompt, answer = messages or self._prompt(record), self._messages(record, "response", "assistant")
        if not prompt:
            raise RejectError("empty_text", "it has no message")
        if not (messages or answer):
            raise RejectError("no_answer", f'field "{self._find(record, "response")[1]}" is null or empty')
        # Alpaca's history is trained, as in LLaMA-Factory. Turns in TRL's prompt are not.
        is_context = answer and (messages or len(self._messages(record, "prompt", "user")) > 1)
        return [self._chat(record, prompt + answer, len(prompt) if is_context else 0)]

    def preference(self, record: Record) -> list[Chat]:
        """The chosen side and the rejected one."""
        self._require(record, "chosen")
        self._require(record, "rejected")
        sides = [self._messages(record, role, "assistant") for role in ("chosen", "rejected")]
        if not all(sides):
            raise RejectError("no_answer", "one side is null or empty")
        if all(side[0]["role"] != "assistant" for side in sides):
            # Each side is a whole conversation, so the prompt is what they start with alike.
            unequal = (at for at, (one, other) in enumerate(zip(*sides, strict=False)) if one != other)
            shared = next(unequal, min(map(len, sides)) - 1)
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
            if isinstance(self._find(record, "prompt")[0], list):
                stated = self._messages(record, "prompt")
                prompt = prompt if all(message in prompt for message in stated) else stated + prompt
        else:
            prompt = self._prompt(record) or self._messages(record, "messages")
        if not prompt or any(side[0]["role"] != "assistant" for side in sides):
            raise malformed("both sides must be the assistant's answers to one prompt")
        return [self._chat(record, prompt + side, len(prompt)) for side in sides]

    def kinds_in(self, record: Record) -> set[str]:
        """Whether a record has a `preference` pair, a whole `supervised` conversation, or both."""
        has_pair = all(self._find(record, role)[0] is not None for role in ("chosen", "rejected"))
        messages = []
        with suppress(RejectError):
            messages = self._messages(record, "messages")
        is_whole = messages[-1]["role"] == "assistant" if messages else self._find(record, "response")[0] is not None
        return {kind for kind, holds in (("preference", has_pair), ("supervised", is_whole)) if holds}
