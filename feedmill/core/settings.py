"""What the config models of all jobs share."""

import difflib
import math
import os
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic.fields import FieldInfo

from feedmill.core import storage
from feedmill.core.errors import ConfigError

if TYPE_CHECKING:
    from feedmill.core.publish.outputs import Output


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Mark(Enum):
    """Every setting is part of a subset's key, unless one of these marks takes it out."""

    NOT_IN_KEY = "it cannot change a subset's bytes, or the key holds what it points to"
    NO_EFFECT = "a replaced tool accepts it, so feedmill does"


NOT_IN_KEY, NO_EFFECT = Mark.NOT_IN_KEY, Mark.NO_EFFECT


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _paths_as_text(value: object) -> object:
    if isinstance(value, list):
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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


Verbatim = Annotated[str, Field(min_length=1)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
"""A path or a name. A form keeps the blanks and line breaks that were typed or pasted around it."""
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
"""One string or a list of them."""
Verbatims = Annotated[list[Verbatim], BeforeValidator(as_list)]
AS_JSON = WithJsonSchema({})
"""Prefect's forms have no input for a mapping, but a JSON editor for a value without a type."""
JsonObject = Annotated[dict[str, Any] | None, AS_JSON]
Share = Annotated[float, BeforeValidator(_as_number), Field(ge=0, le=1)]
CountOrShare = Annotated[int | float, BeforeValidator(_as_limit)]
Runner = Literal["auto", "threads", "processes", "dask"]


def nearest(word: str, choices: list[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, choices, 1, 0.5))


def _is_needed(field: FieldInfo) -> bool:
    """Some keys are optional only because another can stand in for them."""
    return field.is_required() or (field.description or "").startswith("Required")


def own_fields_first(model: type[Model]) -> dict[str, FieldInfo]:
    """The required keys, the job's own, then those that jobs share, then those without effect."""
    shared = {key for base in model.__mro__[1:] if base.__name__.endswith("JobConfig") for key in base.__annotations__}

    def rank(key: str) -> tuple[bool, ...]:
        field = model.model_fields[key]
        return not _is_needed(field), NO_EFFECT in field.metadata, key in JobConfig.model_fields, key in shared

    return {key: model.model_fields[key] for key in sorted(model.model_fields, key=rank)}


def describe_field(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    return f"Has no effect. {text}".strip() if NO_EFFECT in field.metadata else text


def _form_input(key: str, position: int, entry: dict[str, Any], field: FieldInfo) -> dict[str, Any]:
    if field.default is None:  # the form would open on the tab "None", which hides the input
        del entry["default"]
    return entry | {"position": position, "title": key, "description": describe_field(field).replace("`", "")}


def _without_null(entry: dict[str, Any]) -> dict[str, Any]:
    """An empty input means the same, and needs no tabs."""
    if len(kinds := [kind for kind in entry.get("anyOf", []) if kind != {"type": "null"}]) != 1:
        return entry
    return {key: value for key, value in (kinds[0] | entry).items() if key != "anyOf"}


def _lay_out_form(schema: dict[str, Any], model: type["JobConfig"]) -> None:
    """For Prefect's UI: a short form, and in a second tab every key that has an effect."""
    fields, entries = own_fields_first(model), schema.pop("properties")
    unused = [key for key, field in fields.items() if NO_EFFECT in field.metadata]
    keys = dict.fromkeys([*model.main_keys, *(key for key in fields if key not in unused)])
    inputs = {key: _form_input(key, position, entries[key], fields[key]) for position, key in enumerate(keys)}
    form = {key: schema.pop(key) for key in ("type", "additionalProperties", "required") if key in schema}
    main = {
        "title": "Main keys",
        "properties": {key: _without_null(inputs[key]) for key in model.main_keys},
        "required": [key for key in model.main_keys if _is_needed(fields[key])],
    }
    whole = {"title": "All keys", "properties": inputs, "patternProperties": {f"^{key}$": {} for key in unused}}
    schema["anyOf"] = [form | main, form | whole]


class Settings(Model):
    """What a user writes. An unknown key is refused with the nearest known one."""

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {str(key).replace("-", "_"): _paths_as_text(value) for key, value in values.items()}
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {key}.{nearest(key, list(cls.model_fields))}")
        return values

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(describe_invalid(error)) from None

    @classmethod
    def is_free_form(cls, key: str) -> bool:
        """Whether the key's values have no declared type, so that YAML's own types must decide."""
        field = cls.model_fields.get(key.replace("-", "_"))
        return field is not None and "typing.Any" in str(field.annotation)


class JobConfig(Settings):
    """The keys that every job has."""

    model_config = ConfigDict(json_schema_extra=_lay_out_form)
    main_keys: ClassVar[tuple[str, ...]] = ()
    """Those of the short form in Prefect's UI."""

    workers: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """How many subsets are worked on at once. The default is the number of usable cores."""
    runner: Annotated[Runner, NOT_IN_KEY] = "auto"
    """Where the work runs. `auto` takes processes where they repay their start-up, and otherwise threads."""
    dask_address: Annotated[Text | None, NOT_IN_KEY] = None
    """The scheduler for `runner: dask`, such as `tcp://scheduler:8786`. Without it, Dask runs on this machine."""
    work_dir: Annotated[Text | None, NOT_IN_KEY] = None
    """Where finished subsets are kept, in a folder named after the output. The default is `.feedmill` beside it."""
    work_name: Annotated[FileName | None, NOT_IN_KEY] = None
    """Another name for that folder in `work_dir`, so that outputs of different names can reuse each other's work."""
    force: Annotated[bool, NOT_IN_KEY] = False
    """Ignore earlier work and build everything again."""

    @model_validator(mode="after")
    def _check_dask_address(self) -> Self:
        if self.dask_address and self.runner not in ("auto", "dask"):
            raise ValueError(f"dask_address is set, but runner is {self.runner}. Set runner=dask.")
        return self

    @property
    def target(self) -> "Output":
        raise NotImplementedError

    @property
    def uses_dask(self) -> bool:
        return self.runner == "dask" or bool(self.dask_address)

    def own_work_dir(self, output_name: str) -> str | None:
        return self.work_dir and storage.join(self.work_dir, self.work_name or output_name)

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


def describe_invalid(error: ValidationError, within: tuple[str, ...] = ()) -> str:
    sentences = []
    for problem in error.errors():
        key = ".".join(str(part) for part in (*within, *problem["loc"]))
        if problem["type"] == "missing":
            sentences.append(f"{key} is required.")
        elif problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
            sentences.append(f"{key}: {reason}{'' if reason.endswith(('.', '?')) else '.'}" if key else reason)
        else:
            sentences.append(f"{key or 'The value'}: {problem['msg']}, not {problem['input']!r:.80}.")
    return " ".join(sentences)
