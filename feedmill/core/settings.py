"""What the config models of all jobs share."""

import difflib
import math
import os
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.wrong_values import describe_invalid, matching


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Mark(Enum):
    NOT_IN_KEY = "it cannot change a unit's bytes, or the key holds what it points to. All other settings are in it"
    NEEDED = "it has a default only because another key can stand in for it"


NOT_IN_KEY, NEEDED = Mark.NOT_IN_KEY, Mark.NEEDED


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _paths_as_text(value: object) -> object:
    if isinstance(value, list | tuple):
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
FileName = Annotated[str, matching(r"\w[\w.-]*", "a name of letters, digits, dots, hyphens and underscores")]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
"""One string or a list of them."""
Location = Annotated[Text, AfterValidator(lambda path: storage.absolute(path))]
"""A local or S3 path, which is made absolute."""
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Verbatims = Annotated[list[Verbatim], BeforeValidator(as_list)]
AS_JSON = WithJsonSchema({})
"""Prefect's forms have no input for a mapping, but a JSON editor for a value without a type."""
JsonObject = Annotated[dict[str, Any] | None, AS_JSON]
Ratio = Annotated[float, BeforeValidator(_as_number), Field(allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_as_number), Field(ge=0, le=1)]
CountOrShare = Annotated[int | float, BeforeValidator(_as_limit)]
Runner = Literal["auto", "threads", "processes", "dask"]


def nearest(word: str, choices: list[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, choices, 1, 0.7))


class Settings(Model):
    """What a user writes. An unknown key is refused with the nearest known one."""

    renamed_keys: ClassVar[dict[str, str]] = {}
    """Our key for each one that a replaced tool calls otherwise."""
    ignored_keys: ClassVar[dict[str, type]] = {}
    """A replaced tool accepts these, so feedmill does. They change nothing. Each takes a `bool`, `str` or `list`."""
    main_keys: ClassVar[tuple[str, ...]] = ()
    """Those of the short form in Prefect's UI."""
    input_key: ClassVar[str] = "input"
    _given_in_vain: list[str] = PrivateAttr([])

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Into our own keys, before any value is validated."""
        own = {key: value for key, value in values.items() if key not in (*cls.renamed_keys, *cls.ignored_keys)}
        for theirs, ours in cls.renamed_keys.items():
            if value := values.get(theirs):
                if own.get(ours) and own[ours] != value:
                    raise ValueError(f"{ours} and {theirs} are the same setting. Keep one.")
                own[ours] = value
        return own

    @model_validator(mode="wrap")
    @classmethod
    def _know_every_key(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        values = {str(key).replace("-", "_"): _paths_as_text(value) for key, value in values.items()}
        for key in (own := cls.translate(values)):
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {key}.{nearest(key, [*cls.model_fields, *cls.renamed_keys])}")
        settings = validate(own)
        settings._given_in_vain = [key for key in cls.ignored_keys if key in values]
        return settings

    @classmethod
    def check_file(cls, path: str, values: dict[str, Any]) -> None:
        """Refuse a file that users tend to give in place of this config."""

    def keys_without_effect(self) -> list[str]:
        """The keys that the user has set and that change nothing."""
        return self._given_in_vain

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


class RunSettings(Settings):
    """The keys that say where and how units are built."""

    workers: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """How many subsets are worked on at once. The default is the number of usable cores."""
    runner: Annotated[Runner, NOT_IN_KEY] = "auto"
    """Where the work runs. `auto` takes processes where they repay their start-up, and otherwise threads."""
    dask_address: Annotated[Text | None, NOT_IN_KEY] = None
    """The scheduler for `runner: dask`, such as `tcp://scheduler:8786`. Without it, Dask runs on this machine."""
    work_dir: Annotated[Location | None, NOT_IN_KEY] = None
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

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """pydantic would take an update unchecked, so that a relative path or a renamed key went wrong in silence."""
        replaced = {self.renamed_keys.get(key) for key in update or {}}
        values = {key: value for key, value in self.model_dump(exclude_unset=True).items() if key not in replaced}
        return self.parse(values | dict(update)) if update else super().model_copy(deep=deep)

    @property
    def uses_dask(self) -> bool:
        return self.runner == "dask" or bool(self.dask_address)

    def own_work_dir(self, output_name: str) -> str | None:
        return self.work_dir and storage.join(self.work_dir, self.work_name or output_name)

    def settings_in_key(self) -> dict[str, Any]:
        marked = {key for key, field in type(self).model_fields.items() if NOT_IN_KEY in field.metadata}
        return self.model_dump(mode="json", exclude=marked)
