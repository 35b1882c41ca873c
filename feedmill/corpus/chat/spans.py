"""Where in a skeleton's rendering the assistant speaks.

A turn is trained as the model must produce it when it is served: from the end of the generation prompt through the
token at which it stops. So each turn is first rendered as the last of a few messages, and that text is then looked up
in the whole, at the hole before it. The cost grows with the turns, and not with their square.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from feedmill.core.reading.reasons import RejectError
from feedmill.corpus.chat.habits import Habits
from feedmill.corpus.chat.messages import Message, called_names
from feedmill.corpus.chat.skeletons import HOLE, TOOLS, Skeleton, as_format, holes_in

Span = tuple[int, int]
Render = Callable[..., str]


def unknown_spans(detail: str) -> RejectError:
    return RejectError("unknown_spans", detail)


@dataclass(frozen=True)
class Layout:
    """One sample of a skeleton."""

    message_count: int
    formats: list[str]
    """Untrained and trained text in turn."""
    added_stop: str
    """What it has after the template's own text."""
    left_out: set[str]
    skipped_turns: int


@dataclass(frozen=True)
class _Served:
    anchor: int | None
    """The last hole of its prompt."""
    lead: str
    """What the prompt has after that hole."""
    text: str


def _names_all_calls(text: str, message: Message) -> bool:
    names = called_names(message)
    return all(text.count(name) >= names.count(name) for name in names)


class _Rendering:
    """Of a skeleton's first messages."""

    def __init__(self, skeleton: Skeleton, count: int, habits: Habits, render: Render) -> None:
        self._messages, self._tools = skeleton.chat.messages[:count], skeleton.chat.tools
        self._skeleton, self._habits, self._shape, self._render = skeleton, habits, habits.shape, render
        last = self._messages[-1]
        self.added_stop = self._shape.added_stop(last) if last["role"] == "assistant" else ""
        self._bare_text = habits.render.exactly(self._messages, self._tools)
        self.text = self._bare_text + self.added_stop
        self.holes = {int(hole[1]): hole for hole in HOLE.finditer(self.text)}
        self._questions, question = [], 0
        for at, message in enumerate(self._messages):
            self._questions.append(question := at if message["role"] == "user" else question)

    def _near_context(self, at: int) -> list[Message]:
        """The system text, the last question, and the last exchange with a tool."""
        question = self._questions[at]
        start = next((n for n in range(at - 1, question, -1) if self._messages[n]["role"] == "assistant"), question + 1)
        system = self._messages[:1] if question and self._messages[0]["role"] in ("system", "developer") else []
        return [*system, self._messages[question], *self._messages[start:at]] if at else []

    def _after_prompt(self, lead: str, text: str, start: int) -> int | None:
        """Where the turn begins, if the text goes on from `start` as the prompt does."""
        shape = self._shape
        for whole in (lead + shape.unprompted_header, lead):
            if text.startswith(whole, start):
                return start + len(whole)
        shared = shape.shared(lead, text[start : start + len(lead) + 64])
        if len(lead) - shared <= len(shape.generation_prompt) - len(shape.header):
            return start + shared  # the prompt opens a thought that this turn lacks
        limit = hole.start() if (hole := HOLE.search(text, start)) else len(text)
        header = text.find(shape.header, start, limit) if shape.header.strip() else -1
        return header + len(shape.header) if header >= 0 else None

    def _serve(self, at: int, context: list[Message], render: Render) -> _Served | None:
        message, is_whole = self._messages[at], len(context) == at == len(self._messages) - 1
        prompt = render(context, self._tools, True) if context else self._shape.generation_prompt
        text = self._bare_text if is_whole else render([*context, message], self._tools)
        ends = {int(hole[1]): hole.end() for hole in HOLE.finditer(text)}
        anchor = next((hole for hole in reversed([*HOLE.finditer(prompt)]) if int(hole[1]) in ends), None)
        number, lead = (int(anchor[1]), prompt[anchor.end() :]) if anchor else (None, prompt)
        start = self._after_prompt(lead, text, 0 if number is None else ends[number])
        return None if start is None else _Served(number, lead, self._shape.closed(text, message)[start:])

    def _find(self, served: _Served, message: Message) -> Span | None:
        """None if the template has rewritten the turn by more than the markers at its ends."""
        if served.anchor is not None and served.anchor not in self.holes:
            return None
        text, turn, shape = self.text, served.text, self._shape
        start = self._after_prompt(served.lead, text, 0 if served.anchor is None else self.holes[served.anchor].end())
        if start is None or text.startswith(turn, start):
            return None if start is None else (start, start + len(turn))
        holes, names = list(HOLE.finditer(turn)), called_names(message)
        if holes:
            pivot, place = holes[-1].end(), hole.end() if (hole := self.holes.get(int(holes[-1][1]))) else -1
        else:
            pivot = turn.find(names[0]) if names else len(turn) - len(shape.closing)
            place = text.find(turn[pivot:], start, hole.start() if (hole := HOLE.search(text, start)) else len(text))
        if place < start:
            return None
        # An earlier turn may end with a token at which the model would not stop. That one is not trained.
        end = place + shape.shared(turn[pivot:], text[place : place + len(turn) - pivot + 64])
        if len(turn) - pivot - (end - place) > (0 if names else len(shape.closing)):
            return None
        begin = place - len(os.path.commonprefix([turn[:pivot][::-1], text[start:place][::-1]]))
        cut_markers = (each.end() for each in shape.marker.finditer(text, start, place) if each.start() < begin)
        begin = max(begin, *cut_markers, start)
        is_whole = holes_in(text[begin:end]) == holes_in(turn) and _names_all_calls(text[begin:end], message)
        return (begin, end) if is_whole else None

    def locate(self, at: int) -> Span | None:
        message, is_last = self._messages[at], at == len(self._messages) - 1
        for render in dict.fromkeys([self._render, self._habits.render.exactly]):
            try:
                served = self._serve(at, self._messages[:at] if is_last else self._near_context(at), render)
            except RejectError:
                if is_last:
                    raise
                continue  # a template may refuse a part of a conversation that it takes whole
            if served and (span := self._find(served, message)) and span[0] < span[1]:
                if not _names_all_calls(served.text, message):
                    raise RejectError("template_error", f"the chat template leaves out a tool call of message {at + 1}")
                if holes_in(self.text[slice(*span)]).issubset(self._skeleton.holes[at]):
                    return span
        return None

    def left_out(self, spans: dict[int, Span]) -> set[str]:
        """Of turns that are only context, the template may remove what it does when serving."""
        skeleton, kinds = self._skeleton, set[str]()
        for at, message in enumerate(self._messages):
            if at in spans or message["role"] != "assistant":
                shown = holes_in(self.text[slice(*spans[at])]) if at in spans else self.holes.keys()
                kinds |= {skeleton.kinds[hole] for hole in skeleton.holes[at] if hole not in shown}
        names = [tool["function"]["name"] for tool in self._tools or () if "function" in tool]
        has_place = self._habits.shows_tools or self._messages[0].keys() & {"tools", "functions"}
        are_tools_shown = has_place and all(name in self.text for name in names)
        return kinds | {TOOLS} if self._tools and not are_tools_shown else kinds


def lay_out(skeleton: Skeleton, answers: list[int], habits: Habits, render: Render, splits: bool) -> Iterator[Layout]:
    """The whole conversation. With `splits`, further samples end at the answers that the template rewrites in it."""
    count, pending = len(skeleton.chat.messages), answers
    while pending:
        rendering = _Rendering(skeleton, count, habits, render)
        spans = {at: span for at in pending if (span := rendering.locate(at))}
        edges = [0, *(edge for span in spans.values() for edge in span), len(rendering.text)]
        if (pending[-1] == count - 1 and pending[-1] not in spans) or edges != sorted(edges):
            raise unknown_spans(f"cannot tell where the chat template puts message {pending[-1] + 1}")
        pending = [at for at in pending if at not in spans]
        if spans:
            formats = [as_format(rendering.text[start:end], len(skeleton.texts)) for start, end in pairwise(edges)]
            yield Layout(count, formats, rendering.added_stop, rendering.left_out(spans), len(pending) * (not splits))
        count, pending = (pending[-1] + 1, pending) if splits and pending else (0, [])
