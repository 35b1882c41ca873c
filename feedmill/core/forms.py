"""A config model as users see it: its keys in order, and the form in Prefect's UI."""

import inspect
from typing import Any

from pydantic.fields import FieldInfo

from feedmill.core.settings import NEEDED, Model, Settings


def _is_needed(field: FieldInfo) -> bool:
    return field.is_required() or NEEDED in field.metadata


def own_fields_first(model: type[Model]) -> dict[str, FieldInfo]:
    """The required keys, then the others: those of the model itself before those that it inherits."""
    fields, declared = model.model_fields, [key for each in model.__mro__ for key in inspect.get_annotations(each)]
    keys = sorted(fields, key=lambda key: (not _is_needed(fields[key]), declared.index(key)))
    return {key: fields[key] for key in keys}


def describe_field(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def _form_input(key: str, position: int, entry: dict[str, Any], field: FieldInfo) -> dict[str, Any]:
    if field.default is None:  # the form would open on the tab "None", which hides the input
        del entry["default"]
    return entry | {"position": position, "title": key, "description": describe_field(field).replace("`", "")}


def _without_null(entry: dict[str, Any]) -> dict[str, Any]:
    """An empty input means the same, and needs no tabs."""
    if len(kinds := [kind for kind in entry.get("anyOf", []) if kind != {"type": "null"}]) != 1:
        return entry
    return {key: value for key, value in (kinds[0] | entry).items() if key != "anyOf"}


def lay_out_form(schema: dict[str, Any], model: type[Settings]) -> None:
    """For Prefect's UI: a short form, and in a second tab every key that has an effect."""
    fields, entries = own_fields_first(model), schema.pop("properties")
    keys, others = dict.fromkeys([*model.main_keys, *fields]), [*model.renamed_keys, *model.ignored_keys]
    inputs = {key: _form_input(key, position, entries[key], fields[key]) for position, key in enumerate(keys)}
    form = {key: schema.pop(key) for key in ("type", "additionalProperties", "required") if key in schema}
    main = {
        "title": "Main keys",
        "properties": {key: _without_null(inputs[key]) for key in model.main_keys},
        "required": [key for key in model.main_keys if _is_needed(fields[key])],
    }
    whole = {"title": "All keys", "properties": inputs, "patternProperties": {f"^{key}$": {} for key in others}}
    if model.renamed_keys:  # a caller may give a required key under its other name
        form.pop("required", None)
    schema["anyOf"] = [form | main, form | whole]
