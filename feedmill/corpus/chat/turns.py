"""What a template puts around an answer, learned from a made-up conversation."""

import os
import re
from collections.abc import Iterable

from feedmill.core.errors import ConfigError
from feedmill.corpus.chat.messages import Message, called_names

LOOKS_LIKE_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]"


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


class TurnShape:
    def __init__(self, samples: dict[str, str], added_tokens: list[str]) -> None:
        """`samples` are renderings, in which QUESTION, ANSWER, SECOND and RESULT stand for the messages' texts."""
        used = [token for token in added_tokens if any(token in text for text in samples.values())]
        self.marker = re.compile(f"{any_of(used)}|{LOOKS_LIKE_MARKER}")
        asked, prompted, answered = (
            samples[name].partition("QUESTION")[2] for name in ("asked", "prompted", "answered")
        )
        before_last, found, after_last = answered.partition("ANSWER")
        before_earlier, _, after_earlier = (samples["continued"].partition("QUESTION")[2] or answered).partition(
            "ANSWER"
        )
        between = after_earlier.partition("SECOND")[0]
        if not (found and (after_last + between).strip()):
            raise ConfigError(
                f"The chat template {'marks no end of' if found else 'does not show'} the last answer, so the model "
                "could not learn it. In chat_template_path, name a copy that writes the answer and then the token at "
                "which the model stops."
            )
        turn_start = self.shared(asked, prompted, before_last)
        self.generation_prompt = prompted[turn_start:]
        thoughtful = samples["thoughtful"].partition("QUESTION")[2] or answered
        self.header = prompted[turn_start : self.shared(prompted, before_last, before_earlier, thoughtful)]
        """The part of the generation prompt that every turn has; the rest may be an opened or empty thought."""
        # A template that has no generation prompt may still name the speaker, which is nothing to train.
        unprompted = before_last[turn_start : self.shared(before_last, before_earlier)]
        self.unprompted_header = unprompted if asked == prompted and unprompted.strip() else ""
        self.closing = self._closing(after_last, between)
        self._trailer = after_last[len(self.closing) :]
        # Where nothing ends a turn, as in GLM, the model stops by writing the next role's marker.
        before_result = samples["resulted"].removeprefix(samples["called"]).partition("RESULT")[0]
        is_stop_known = (
            samples["called"] and samples["resulted"].startswith(samples["called"]) and before_result.strip()
        )
        self._stop_after_answer = "" if self.closing else self._through_marker(between)
        self._stop_after_call = self._through_marker(before_result if is_stop_known else between) * (not self.closing)
        plain = samples["continued"] + samples["answered"] + samples["prompted"]
        last_of_call = self.marker.findall(self.closed(samples["called"], {"tool_calls": [{"function": {"name": ""}}]}))
        self.tokens = {each for each in used if (each in plain or each in last_of_call[-1:]) and "think" not in each}
        """The tokenizer's tokens that start or end a turn."""

    def _through_marker(self, text: str) -> str:
        return text[: marker.end()] if (marker := self.marker.search(text)) else text.rstrip()

    def _closing(self, after_last: str, between: str) -> str:
        """Without what follows only the last turn, and without the start of the next one."""
        shared = after_last[: self.shared(after_last, between)]
        opener = self.marker.search(self.generation_prompt)
        shared = (shared.partition(opener[0])[0] or shared) if opener else shared
        ends = [marker.end() for marker in self.marker.finditer(shared)]
        ends = ends[:1] + [end for end in ends[1:] if not re.match("[a-z]", between[end:])]  # or it opens a role
        return shared[: ends[-1]] if ends else self._through_marker(after_last)

    def shared(self, *texts: str) -> int:
        """How far the texts start alike, but not into a marker."""
        length = len(os.path.commonprefix(texts))
        markers = (marker for text in texts for marker in self.marker.finditer(text, max(0, length - 64), length + 64))
        return min((each.start() for each in markers if each.start() < length < each.end()), default=length)

    def added_stop(self, message: Message) -> str:
        return self._stop_after_call if called_names(message) else self._stop_after_answer

    def closed(self, text: str, message: Message) -> str:
        """A text whose last turn is this message, up to where the model stops."""
        if not self.closing:
            return text + self.added_stop(message)
        return text.removesuffix(self._trailer) if text.endswith(self._trailer) else text.rstrip()
