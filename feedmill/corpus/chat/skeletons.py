"""A conversation with a numbered hole in place of each text.

Its rendering shows where the template puts each text and which it leaves out, whatever the texts hold. The blanks
around a text and the tags that the template looks for stay, so that it treats the skeleton as it does the real thing.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from feedmill.corpus.chat.messages import THOUGHT, THOUGHT_KEYS, Chat, Message

HOLE = re.compile(r'fm7f3a9c(\d+)(\\?)"z')
"""Its quote has a backslash where the template writes a text as JSON."""
WHOLE_TEXT, TRIMMED_TEXT, WORDS = (re.compile(each, re.DOTALL) for each in (".+", r"\S(?:.*\S)?", r"\w+"))
THOUGHTS, SYSTEM, TOOLS, A_MESSAGE = "thoughts", "system", "tools", "a message"


def holes_in(text: str) -> set[int]:
    return {int(number) for number, _ in HOLE.findall(text)}


def as_format(text: str, holes: int) -> str:
    """For `str.format`, with the holes' texts and then the same as JSON."""
    escaped = text.replace("{", "{{").replace("}", "}}")
    return HOLE.sub(lambda hole: f"{{{int(hole[1]) + holes * len(hole[2])}}}", escaped)


def with_json_forms(texts: list[str]) -> list[str]:
    return [*texts, *(json.dumps(text, ensure_ascii=False)[1:-1] for text in texts)]


@dataclass
class Skeleton:
    chat: Chat
    texts: list[str]
    kinds: list[str]
    """Of those texts, by the words of `allow_left_out`."""
    holes: list[range]
    """Of each message."""

    @classmethod
    def of(cls, chat: Chat, tags: re.Pattern[str], taken: re.Pattern[str]) -> "Skeleton":
        """`tags` has one group. Between them, what `taken` matches becomes a hole."""
        skeleton = cls(Chat([], chat.tools, chat.first_answer), [], [], [])
        for message in chat.messages:
            first = len(skeleton.texts)
            skeleton.chat.messages.append(skeleton._hollow_message(message, tags, taken))
            skeleton.holes.append(range(first, len(skeleton.texts)))
        return skeleton

    def _hollow_message(self, message: Message, tags: re.Pattern[str], taken: re.Pattern[str]) -> Message:
        def hole(kind: str, text: str) -> str:
            self.texts.append(text)
            self.kinds.append(kind)
            return f'fm7f3a9c{len(self.texts) - 1}"z'

        def hollow(text: str, kind: str) -> str:
            pieces = tags.split(text)
            is_thinking = message["role"] == "assistant" and "</think>" in pieces and "<think>" in pieces[:2]
            for at in range(0, len(pieces), 2):
                own = THOUGHTS if is_thinking and at < pieces.index("</think>") else kind
                pieces[at] = taken.sub(lambda found: hole(own, found[0]), pieces[at])  # noqa: B023
            return "".join(pieces)

        def hollow_part(part: dict[str, Any]) -> dict[str, Any]:
            return part | {part["type"]: hollow(part[part["type"]], kind if part["type"] == "text" else THOUGHTS)}

        kind, message = SYSTEM if message["role"] in ("system", "developer") else A_MESSAGE, dict(message)
        if THOUGHT in message:
            message |= dict.fromkeys(THOUGHT_KEYS, hollow(message[THOUGHT], THOUGHTS))
        if content := message.get("content"):
            message["content"] = hollow(content, kind) if isinstance(content, str) else list(map(hollow_part, content))
        return message
