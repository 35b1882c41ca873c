"""What the config models of all jobs share."""

import difflib
import math
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from feedmill import storage
from feedmill.errors import ConfigError


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Mark(Enum):
    """Every setting is part of a subset's key, unless one of these marks takes it out."""

    NOT_IN_KEY = "it cannot change a subset's bytes, or the key holds what it points to"
    NO_EFFECT = "a replaced tool accepts it, so feedmill does"


NOT_IN_KEY, NO_EFFECT = Mark.NOT_IN_KEY, Mark.NO_EFFECT


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _as_number(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        if value.endswith("%"):
            return float(value[:-1]) / 100
        return int(value) if value.isdigit() else float(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a number or a percentage") from None


def _as_limit(value: object) -> object:
    number = _as_number(value)
    if isinstance(number, int | float) and not 0 <= number <= (1 if isinstance(number, float) else math.inf):
        raise ValueError("give a whole number of records, or a share such as 0.01 or 1%")
    return number


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
"""One string or a list of them."""
Share = Annotated[float, BeforeValidator(_as_number), Field(ge=0, le=1)]
CountOrShare = Annotated[int | float, BeforeValidator(_as_limit)]
Runner = Literal["auto", "threads", "processes", "dask"]


def nearest(word: str, choices: list[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, choices, 1, 0.5))


class JobConfig(Model):
    """The keys that every job has."""

    workers: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """How many subsets are worked on at once. The default is the number of usable cores."""
    runner: Annotated[Runner, NOT_IN_KEY] = "auto"
    """Where the work runs. `auto` takes processes where they repay their start-up, and otherwise threads."""
    dask_address: Annotated[str | None, NOT_IN_KEY] = None
    """The scheduler for `runner: dask`, such as `tcp://scheduler:8786`. Without it, Dask runs on this machine."""
    work_dir: Annotated[Text | None, NOT_IN_KEY] = None
    """Where finished subsets are kept, in a folder named after the output. The default is `.feedmill` beside it."""
    force: Annotated[bool, NOT_IN_KEY] = False
    """Ignore earlier work and build everything again."""

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {key}.{nearest(key, list(cls.model_fields))}")
        return values

    @model_validator(mode="after")
    def _check_dask_address(self) -> Self:
        if self.dask_address and self.runner not in ("auto", "dask"):
            raise ValueError(f"dask_address is set, but runner is {self.runner}. Set runner=dask.")
        return self

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(describe_invalid(error)) from None

    def resolved(self) -> Self:
        """The same config with absolute paths."""
        return self.model_copy(update={"work_dir": self.work_dir and storage.absolute(self.work_dir)})

    def settings_in_key(self) -> dict[str, Any]:
        fields = type(self).model_fields
        marked = {key for key, field in fields.items() if any(isinstance(m, Mark) for m in field.metadata)}
        return self.model_dump(mode="json", exclude=marked)

    def keys_without_effect(self) -> list[str]:
        """The keys that the user has set and that change nothing."""
        fields = type(self).model_fields
        return [key for key in fields if key in self.model_fields_set and NO_EFFECT in fields[key].metadata]


def describe_invalid(error: ValidationError) -> str:
    sentences = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "missing":
            sentences.append(f"{key} is required.")
        elif problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
            sentences.append(f"{key}: {reason}." if key else reason)
        else:
            sentences.append(f"{key or 'The value'}: {problem['msg']}, not {problem['input']!r:.80}.")
    return " ".join(sentences)
