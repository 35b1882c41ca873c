"""Prompt templates in MindSpeed-RL's format. Each slot is encoded on its own, which is part of that format."""

import json
import re
from importlib import resources
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import RejectError
from feedmill.core.settings import nearest
from feedmill.core.wrong_values import describe_invalid
from feedmill.corpus.handlers.base import UNDECIDED_THOUGHT
from feedmill.corpus.tokenizer.description import TokenizerSpec

CONTENT, TURN_NUMBER = "{{content}}", "{{idx}}"
THOUGHT_WORDS, EMPTY_THOUGHT = ("<think>", "</think>"), "<think>\n\n</think>\n\n"

Piece = str | int
"""A text to encode, or a token's id."""
Turn = tuple[str, str]
"""What the user says, and what the assistant answers."""


def _joined(text: object) -> object:
    return "".join(text) if isinstance(text, list) and all(isinstance(part, str) for part in text) else text


class NamedToken(BaseModel):
    token: str


class Format(BaseModel):
    slots: list[str | tuple[Literal["bos_token", "eos_token"]] | NamedToken] = []

    @property
    def has_content(self) -> bool:
        return any(isinstance(slot, str) and CONTENT in slot for slot in self.slots)


class Template(BaseModel):
    """Fields that never change the output, and unknown ones, are ignored."""

    name: str
    format_prefix: Format = Format()
    format_system: Format = Format(slots=[CONTENT])
    format_user: Format = Format(slots=[CONTENT])
    format_assistant: Format | None = None
    format_separator: Format = Format()
    default_system: Annotated[str, BeforeValidator(_joined)] = ""
    stop_words: list[str] = []
    replace_eos: bool = False
    efficient_eos: bool = False
    template_class: Literal["Template", "Llama2Template", "LFDefaultTemplate", "ReasoningTemplate"] | None = None
    thought_words: tuple[str, str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in values.items() if value is not None}

    @model_validator(mode="after")
    def _check_slots(self) -> Self:
        for key in ("format_system", "format_user", "format_assistant", "format_prefix", "format_separator"):
            wants_content, form = key not in ("format_prefix", "format_separator"), getattr(self, key)
            if form and form.has_content != wants_content:
                raise ValueError(f"{key} must {'' if wants_content else 'not '}hold {CONTENT}.")
        if self.replace_eos and not self.stop_words:
            raise ValueError("replace_eos needs a stop word.")
        if self.name.startswith("llama2") and not isinstance(self.format_system.slots[0], str):
            raise ValueError("The first slot of format_system must be text.")
        return self

    @property
    def named_tokens(self) -> list[str]:
        forms = [value for _, value in self if isinstance(value, Format)]
        return [slot.token for form in forms for slot in form.slots if isinstance(slot, NamedToken)]


def load_template(name: str, path: str | None) -> Template:
    where = path or "the built-in set"
    data = storage.read_bytes(path) if path else resources.files(__package__).joinpath("templates.json").read_bytes()
    try:
        templates = {entry["name"]: entry for entry in json.loads(data)}
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{where} must be a JSON array of templates, each with a name ({error}).") from error
    if name not in templates:
        names = list(map(str, templates))
        raise ConfigError(f"prompt_type {name} is not in {where}, which has {', '.join(names)}.{nearest(name, names)}")
    try:
        return Template.model_validate(templates[name])
    except ValidationError as error:
        raise ConfigError(f"{where}, template {name}: {describe_invalid(error)}") from None


def _fill(slots: list[Piece], content: str) -> list[Piece]:
    return [slot.replace(CONTENT, content, 1) if isinstance(slot, str) else slot for slot in slots]


class Prompter:
    """A template bound to a tokenizer."""

    def __init__(self, template: Template, tokenizer: TokenizerSpec, enable_thinking: bool | str | None) -> None:
        self.template, self._enable_thinking = template, enable_thinking
        self.eos_id = tokenizer.token_ids[template.stop_words[0]] if template.replace_eos else tokenizer.require_eos()
        special_ids = tokenizer.special_ids | {"eos_token": self.eos_id}

        def bind(form: Format) -> list[Piece]:
            pieces: list[Piece] = []
            for slot in form.slots:
                if isinstance(slot, str):
                    pieces.append(slot)
                elif isinstance(slot, NamedToken):
                    pieces.append(tokenizer.token_ids[slot.token])
                elif slot[0] in special_ids:
                    pieces.append(special_ids[slot[0]])
            return pieces

        self._prefix, self._system = bind(template.format_prefix), bind(template.format_system)
        self._user, self._separator = bind(template.format_user), bind(template.format_separator)
        usual: list[Piece] = [CONTENT] if template.efficient_eos else [CONTENT, self.eos_id]
        self._assistant = bind(template.format_assistant) if template.format_assistant else usual
        self._is_numbered = any(isinstance(slot, str) and TURN_NUMBER in slot for slot in self._user)
        self._system_is_inside_user = template.name.startswith("llama2")
        self._default_system = template.default_system
        self._reasons = template.template_class == "ReasoningTemplate"
        self._thought_words = template.thought_words or THOUGHT_WORDS
        self._empty_thought = "".join(template.thought_words) if template.thought_words else EMPTY_THOUGHT
        self._thought = re.compile(".*?".join(map(re.escape, self._thought_words)), re.DOTALL)
        if template.template_class == "LFDefaultTemplate":
            self._separator = []

    def _with_or_without_thoughts(self, answer: str, is_plain: bool) -> str:
        if self._enable_thinking is None and not is_plain and self._thought.search(answer):
            raise RejectError(UNDECIDED_THOUGHT, "it has a thought, which MindSpeed-RL removes and MindSpeed-LLM keeps")
        return answer if self._enable_thinking and not is_plain else self._thought.sub("", answer).lstrip("\n")

    def _source(self, number: int, system: str, question: str) -> list[Piece]:
        slots = self._user
        if self._is_numbered:  # before the user's text is put in, which may itself hold the placeholder
            slots = [slot.replace(TURN_NUMBER, str(number), 1) if isinstance(slot, str) else slot for slot in slots]
        if number:
            return self._separator + _fill(slots, question)
        if system and self._system_is_inside_user:
            return self._prefix + _fill(slots, f"{_fill(self._system, system)[0]}{question}")
        return self._prefix + (_fill(self._system, system) if system else []) + _fill(slots, question)

    def segments(self, system: str, turns: list[Turn], plain_history: bool = False) -> list[list[Piece]]:
        """A source and a target for each turn. With `plain_history`, earlier turns get no thought, even empty."""
        segments: list[list[Piece]] = []
        for number, (question, answer) in enumerate(turns):
            source, thought = self._source(number, system or self._default_system, question), None
            if self._reasons:
                is_plain = plain_history and number < len(turns) - 1
                answer = self._with_or_without_thoughts(answer, is_plain)
                if not is_plain and not any(word in answer for word in self._thought_words):
                    thought = self._empty_thought
            target = _fill(self._assistant, answer)
            if thought and self._enable_thinking is True:
                target.insert(0, thought)
            elif thought:
                source.append(thought)
            segments += (source, target)
        return segments
