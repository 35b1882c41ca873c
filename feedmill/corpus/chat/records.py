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


def _is_text(value: object, whatever_it_holds: bool = False) -> bool:
    return isinstance(value, str | int | float) and (whatever_it_holds or not str(value).startswith(_MESSAGE_STARTS))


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
        names = [name for name in self._names[role] if name in record and not is_absent(record[name])]
        if role != "messages" and (others := [name for name in names[1:] if record[name] != record[names[0]]]):
            raise malformed(f'it has both "{names[0]}" and "{others[0]}"', f"Name one of them in map_keys.{role}")
        return (record[names[0]], names[0]) if names else (None, next(iter(self._names[role]), role))

    def _refuse_unused(self, record: Record, messages: list[Message], *roles: str) -> None:
        """Beside whole messages, such a field may only repeat them."""
        for role in roles:
            value, name = self._find(record, role)
            if value in (None, "[]") or any(
                str(value).strip() in str(each.get(key)) for each in messages for key in each
            ):
                continue
            detail = f'field "{name}" has no place beside its messages; map_keys.{role}="" leaves it out'
            raise RejectError("text_left_out", detail)

    def _require(self, record: Record, *roles: str) -> None:
        if not any(name in record for role in roles for name in self._names[role]):
            missing = no_field(self._find(record, roles[0])[1], record)
            raise malformed(missing, f"Name the right field in map_keys.{roles[0]}")

    def _messages(self, record: Record, role: str, speaker_of_text: str | None = None) -> list[Message]:
        value, name = self._find(record, role)
        # An answer to a plain question may well be a dialogue in JSON.
        if speaker_of_text and _is_text(value, role == "response" and _is_text(self._find(record, "prompt")[0])):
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
        prompt, (query, name) = self._messages(record, "prompt", "user"), self._find(record, "query")
        if query is not None and _is_text(query, True) and prompt and isinstance(prompt[-1]["content"], str):
            prompt[-1] = prompt[-1] | {"content": f"{prompt[-1]['content']}\n{require_text(query, name)}"}
        else:
            prompt += self._messages(record, "query", "user")
        system = prompt[:1] if prompt and prompt[0]["role"] == "system" else []
        return system + self._history(record) + prompt[len(system) :] if prompt else []

    def _answer(self, record: Record) -> list[Message]:
        answer, (thought, name) = self._messages(record, "response", "assistant"), self._find(record, "thought")
        if len(answer) == 1 and thought and str(thought).strip() not in str(answer[0]["content"]):
            return [read_message({"thinking": thought} | answer[0], name)]
        self._refuse_unused(record, answer, *["thought"] * bool(answer))
        return answer

    def _marked(self, record: Record, messages: list[Message]) -> list[Message]:
        marks, name = self._find(record, "loss_mask")
        if marks is None:
            return messages
        if not (isinstance(marks, list) and len(marks) == len(messages)):
            raise malformed(f'field "{name}" has no mark for each message', 'Set map_keys.loss_mask="" to ignore it')
        return [each | {"loss": False} if says_no(mark) else each for each, mark in zip(messages, marks, strict=True)]

    def _chat(self, record: Record, messages: list[Message], first_answer: int = 0) -> Chat:
        for name in (name for name in MEDIA_FIELDS if record.get(name) not in (None, [], "", "[]")):
            raise RejectError("not_text", f'field "{name}" holds something other than text')
        tools = read_tools(*self._find(record, "tools")) or read_tools(*self._find(messages[0], "tools")) or None
        messages, (system, name) = self._marked(record, messages), self._find(record, "system")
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
        if messages and len(messages[0]) == 2 and self._beside_messages.isdisjoint(record):
            return [Chat(messages)]
        for name in (name for name in self._names["label"] if says_no(record.get(name))):
            raise RejectError(UNWANTED, f'its field "{name}" marks the answer as bad')
        if messages:
            self._refuse_unused(record, messages, "history")
        if messages and messages[-1]["role"] == "assistant":
            self._refuse_unused(record, messages, "response", "thought")
            return [self._chat(record, messages)]
        self._require(record, "messages", "response")
        prompt, answer = messages or self._prompt(record), self._answer(record)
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
            self._refuse_unused(record, prompt, "history")
        else:
            prompt = self._prompt_of_pair(record, sides)
        if not prompt or any(side[0]["role"] != "assistant" for side in sides):
            raise malformed("both sides must be the assistant's answers to one prompt")
        return [self._chat(record, prompt + side, len(prompt)) for side in sides]

    def _prompt_of_pair(self, record: Record, sides: list[list[Message]]) -> list[Message]:
        """`messages` may end with one of the answers, or with the question, or before it."""
        messages = self._messages(record, "messages")
        if messages and any(messages[-1] == side[0] for side in sides):
            messages.pop()
        if not messages or messages[-1]["role"] in ("system", "assistant"):
            prompt = self._prompt(record)
            return messages + prompt if prompt else []
        self._refuse_unused(record, messages, "history")
        return messages

    def kinds_in(self, record: Record) -> set[str]:
        """Whether a record has a `preference` pair, a whole `supervised` conversation, or both."""
        has_pair = is_whole = False
        with suppress(RejectError):
            has_pair = all(self._find(record, role)[0] is not None for role in ("chosen", "rejected"))
            messages = self._messages(record, "messages")
            is_whole = messages[-1]["role"] == "assistant" if messages else bool(self._find(record, "response")[0])
        return {kind for kind, holds in (("preference", has_pair), ("supervised", is_whole)) if holds}
