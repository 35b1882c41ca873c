"""From a record's columns to a conversation, as `map_keys` says."""

import math
from decimal import Decimal
from typing import Any

from feedmill.core.reading.reasons import RejectError, malformed
from feedmill.corpus.handlers.base import UNMAPPED
from feedmill.corpus.handlers.templates import Turn
from feedmill.corpus.readers.json_rows import describe_type
from feedmill.corpus.readers.rows import Fields, Record, no_field

DEFAULT_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "history": "",
    "system": "",
    "chosen": "chosen",
    "rejected": "rejected",
}


def as_text(value: object, field: str) -> str | None:
    """Null stays null, and so does NaN, which is how pandas writes it. A number is its text."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return None if isinstance(value, float) and math.isnan(value) else str(value)
    raise malformed(f'field "{field}" holds {describe_type(value)}, not text')


def require_text(value: object, field: str) -> str:
    if (text := as_text(value, field)) is None:
        raise malformed(f'field "{field}" holds null, not text')
    return text


class Columns:
    """A field that a record lacks counts as null, but a mapped field must be in some record."""

    def __init__(self, map_keys: dict[str, str | None] | None, roles: tuple[str, ...]) -> None:
        chosen = DEFAULT_COLUMNS | (map_keys or {})
        self._names = {role: name for role in roles if (name := chosen[role])}
        # MindSpeed-RL reads these two only if asked to, and drops them without a word otherwise.
        decided = {*(map_keys or {}), *self._names.values()}
        self._unmapped = tuple(role for role in ("system", "history") if role not in decided)

    def fields(self, required: dict[str, str] | None = None) -> Fields:
        expected = {
            name: f"map_keys.{role}"
            for role, name in self._names.items()
            if (role, name) != ("query", DEFAULT_COLUMNS["query"])
        }
        self._unmapped = tuple(role for role in self._unmapped if role not in (required or {}))
        return Fields(required or {}, tuple(self._names.values()), expected, self._unmapped, as_written=True)

    def _text(self, record: Record, role: str) -> str | None:
        value = record.get(name) if (name := self._names.get(role, "")) else None
        return value if value is None or type(value) is str else as_text(value, name)

    def _no_answer(self, record: Record, role: str) -> RejectError:
        name = self._names[role]
        detail = f'field "{name}" is null or empty' if name in record else no_field(name, record)
        return RejectError("no_answer", detail)

    def system(self, record: Record) -> str:
        """Every handler asks for this once a record, so it is also where unmapped fields are noticed."""
        for role in self._unmapped:
            value = record.get(role)
            if value and value != "[]" and value == value:  # NaN is how pandas writes null
                raise RejectError(UNMAPPED, f'the field "{role}" is not used: set map_keys.{role}={role} to use it')
        return self._text(record, "system") or ""

    def question(self, record: Record) -> str:
        prompt, query = self._text(record, "prompt"), self._text(record, "query")
        if not query and (name := self._names.get("prompt")) and name not in record:
            raise malformed(no_field(name, record), "Name the right field in map_keys.prompt")
        return f"{prompt}\n{query}" if prompt and query else prompt or query or ""

    def history(self, record: Record) -> list[Turn]:
        if not (name := self._names.get("history")) or (pairs := record.get(name)) is None:
            return []
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise malformed(f'field "{name}" is not a list of [user, assistant] pairs')
        return [(require_text(question, name), require_text(answer, name)) for question, answer in pairs]

    def response(self, record: Record, may_be_object: bool = False) -> str:
        value: Any = record.get(name := self._names["response"])
        if type(value) is str:
            return value
        if may_be_object and isinstance(value, dict):
            if "ground_truth" not in value:
                raise malformed(f'field "{name}" is an object without "ground_truth"')
            value = value["ground_truth"]
        if isinstance(value, list):
            if len(value) > 1:
                raise RejectError("several_answers", f'field "{name}" holds {len(value)} answers')
            value = value[0] if value else None
        if (text := as_text(value, name)) is None:
            raise self._no_answer(record, "response")
        return text

    def preference(self, record: Record) -> tuple[str, str]:
        """The better answer and the worse one."""
        answers = []
        for position, role in enumerate(("chosen", "rejected")):
            value = record.get(name := self._names[role])
            if self._names["chosen"] == self._names["rejected"] and value not in (None, []):
                if not isinstance(value, list) or len(value) < 2:
                    raise malformed(f'field "{name}" serves both roles, so it must be a list [better, worse]')
                value = value[position]
            elif isinstance(value, list) and value:
                raise malformed(
                    f'field "{name}" is a list, so it is unclear which answers to pair',
                    "Give one text (for lists of messages, use ChatHandler)",
                )
            if (text := as_text(None if value == [] else value, name)) is None:
                raise self._no_answer(record, role)
            answers.append(text)
        return answers[0], answers[1]

    def messages(self, record: Record) -> tuple[str, list[Turn], str]:
        """A prompt that is a list of messages, as the system text, the earlier turns and the last question."""
        name = self._names.get("prompt", "")
        if not isinstance(messages := record.get(name), list):
            return self.system(record), [], self.question(record)
        if not all(isinstance(message, dict) for message in messages):
            raise malformed(f'field "{name}" is not a list of objects with "role" and "content"')
        roles = [message.get("role") or "user" for message in messages]
        texts = [require_text(message.get("content"), f"{name}.content") for message in messages]
        system = self.system(record)
        if roles[:1] == ["system"]:
            system, roles, texts = texts[0], roles[1:], texts[1:]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
            raise malformed(f'in field "{name}", user and assistant must take turns, with the user first and last')
        return system, list(zip(texts[:-1:2], texts[1::2], strict=True)), texts[-1]
