"""From a conversation to its samples, each as untrained and trained text in turn.

A sample's text is always jinja2's rendering of a skeleton, filled with the real texts. It counts only if the template
gives the very same for the real conversation, and the fast renderer serves for that check.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from feedmill.core.reading.reasons import RejectError
from feedmill.corpus.chat.habits import Habits
from feedmill.corpus.chat.messages import PLAIN_ROLES, Chat, is_wanted
from feedmill.corpus.chat.records import UNWANTED
from feedmill.corpus.chat.skeletons import A_MESSAGE, TRIMMED_TEXT, WHOLE_TEXT, WORDS, Skeleton, with_json_forms
from feedmill.corpus.chat.spans import Layout, lay_out, unknown_spans
from feedmill.corpus.chat.turns import any_of
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.tokenizer.encoder import EngineMismatchError

QUOTED_ARGUMENTS, LOST_TEXT = "samples_with_quoted_tool_arguments", "samples_with_text_left_out"
SPLIT_OFF, SKIPPED_TURNS = "samples_split_off", "samples_with_skipped_turns"
MOST_KEPT_LAYOUTS, CHECKED_ONE_IN = 1000, 211
# Python counts these as blanks, and the fast renderer does not.
ODD_BLANKS = "\x1c\x1d\x1e\x1f"


@dataclass(slots=True)
class Rendered:
    text: str
    segments: list[str]
    remarks: tuple[str, ...] = ()


@dataclass
class Sampler:
    config: TokenizeConfig
    habits: Habits
    control_tokens: list[str]
    """Beside those that the template puts around turns."""
    is_quick: bool
    _plain_layouts: dict[object, Layout | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        habits = self.habits
        control = {*habits.shape.tokens, *self.control_tokens} if self.config.control_tokens != "keep" else set()
        self._control = any_of(control)
        self._tags = re.compile(f"({any_of(habits.sought_tags)})")
        self._unplain = [*control, *habits.sought_tags, *ODD_BLANKS]
        self._render = habits.render.quickly if self.is_quick and habits.may_render_quickly else habits.render.exactly
        self._splits = self.config.rewritten_turns == "split"

    def _answers(self, chat: Chat) -> list[int]:
        messages = chat.messages
        answers = [at for at in range(chat.first_answer, len(messages)) if messages[at]["role"] == "assistant"]
        if not answers:
            raise RejectError("no_trained_token", "it has no assistant message to train")
        answers = answers[-1:] if self.config.train_on == "last" else answers
        if not (wanted := [at for at in answers if is_wanted(messages[at])]):
            raise RejectError(UNWANTED, "its answers are marked as not to be trained")
        return wanted

    def _check_sample(self, chat: Chat, text: str) -> None:
        if len(text) % CHECKED_ONE_IN == 0 and text != self.habits.render.exactly(chat.messages, chat.tools):
            raise EngineMismatchError(f"the fast renderer gave a wrong text for the chat that ends {text[-80:]!r}")

    def _plain_layout(self, chat: Chat) -> Layout | None:
        """Conversations of plain texts share theirs with all that have the same roles."""
        key = (chat.first_answer, *[message["role"] for message in chat.messages])
        if key not in self._plain_layouts:
            if len(self._plain_layouts) >= MOST_KEPT_LAYOUTS:
                self._plain_layouts = {}
            skeleton = Skeleton.of(chat, self._tags, WHOLE_TEXT)
            layouts = list(lay_out(skeleton, self._answers(chat), self.habits, self._render, self._splits))
            is_simple = len(layouts) == 1 and not (layouts[0].left_out or layouts[0].skipped_turns)
            is_whole = is_simple and layouts[0].message_count == len(chat.messages)
            self._plain_layouts[key] = layouts[0] if is_whole else None
        return self._plain_layouts.get(key)

    def _as_plain(self, chat: Chat) -> Rendered | None:
        if chat.tools or not self.habits.takes_plain_messages:
            return None
        texts = [each["content"] for each in chat.messages if len(each) == 2 and each["role"] in PLAIN_ROLES]
        if len(texts) < len(chat.messages) or not all(type(text) is str and text for text in texts):
            return None
        if any(map("\0".join(texts).__contains__, self._unplain)) or not (layout := self._plain_layout(chat)):
            return None
        real = self._render(chat.messages)
        for strips in (False, True):
            fillers = [text.strip() for text in texts] if strips else texts
            with suppress(IndexError):  # it writes a text as JSON
                segments = [each.format(*fillers) for each in layout.formats]
                if (text := "".join(segments)) == real + layout.added_stop:
                    self._check_sample(chat, real)
                    return Rendered(text, segments)
        return None

    def _fill(self, chat: Chat, layout: Layout, fillers: list[str]) -> list[str] | None:
        segments = [each.format(*fillers) for each in layout.formats]
        own, text = Chat(chat.messages[: layout.message_count], chat.tools), "".join(segments)
        for render in dict.fromkeys([self._render, self.habits.render.exactly]):
            if (real := render(own.messages, own.tools)) + layout.added_stop == text:
                self._check_sample(own, real)
                return segments
        return None

    def _remarks(self, chat: Chat, layout: Layout, number: int) -> tuple[str, ...]:
        for kind in sorted(layout.left_out.difference(self.config.allow_left_out)):
            fix = f"allow_left_out=[{kind}] allows that" if kind != A_MESSAGE else "name another in chat_template_path"
            raise RejectError("text_left_out", f"the chat template leaves out or changes {kind}; {fix}")
        holds = {LOST_TEXT: layout.left_out, SKIPPED_TURNS: layout.skipped_turns, SPLIT_OFF: number}
        holds[QUOTED_ARGUMENTS] = self.habits.quotes_arguments(chat)
        return tuple(name for name, is_so in holds.items() if is_so)

    def samples(self, chat: Chat) -> list[Rendered]:
        if plain := self._as_plain(chat):
            return [plain]
        answers, chat = self._answers(chat), self.habits.adapt(chat)
        if found := re.search(self._control, json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)):
            detail = f"its text holds {found[0]}, which would act as that token; control_tokens=keep allows that"
            raise RejectError("control_token", detail)
        for taken in (TRIMMED_TEXT, WORDS):
            skeleton = Skeleton.of(chat, self._tags, taken)
            layouts = list(lay_out(skeleton, answers, self.habits, self._render, self._splits))
            if not layouts:
                raise RejectError("no_trained_token", "the chat template rewrites its answers; see rewritten_turns")
            fillers = with_json_forms(skeleton.texts)
            filled = [(layout, segments) for layout in layouts if (segments := self._fill(chat, layout, fillers))]
            if len(filled) == len(layouts):
                return [
                    Rendered("".join(segments), segments, self._remarks(chat, layout, number))
                    for number, (layout, segments) in enumerate(filled)
                ]
        raise unknown_spans("the chat template changes a message's words")
