"""From a config model to flags, and from a YAML file, flags and `key=value` words to a config."""

import argparse
import functools
import glob
import os
import re
import types
import typing
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import yaml
from pydantic.fields import FieldInfo

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.forms import describe_field, own_fields_first
from feedmill.core.settings import Settings, nearest
from feedmill.core.yaml_text import load_yaml

Config = TypeVar("Config", bound=Settings)

Flags = dict[str, dict[str, Any]]
"""A command's flags that are not config keys, with their arguments for argparse."""
YAML_ENDINGS = (".yaml", ".yml")
# Hydra puts a plus before a key that the file does not have.
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
# Or a switch would swallow a misplaced path.
_SWITCH = {"nargs": "?", "type": str.lower, "choices": ("true", "false"), "metavar": "false"}
_IGNORED_OPTIONS: dict[type, dict[str, Any]] = {bool: _SWITCH, list: {"nargs": "+", "metavar": "VALUE"}}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(f"feedmill {command}", usage, description, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="print the report alone, as JSON")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def whole_number(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _kinds(annotation: Any) -> Iterator[Any]:
    """The plain types that a field may have, such as `list` and `NoneType`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _kinds(argument)
    elif origin is typing.Annotated:
        yield from _kinds(arguments[0])
    else:
        yield origin or annotation


def takes(field: FieldInfo, kind: Any) -> bool:
    return kind in _kinds(field.annotation)


def describe_key(field: FieldInfo) -> str:
    if typing.get_origin(field.annotation) is not typing.Literal:
        return describe_field(field)
    choices = ", ".join(f"`{value}`" for value in typing.get_args(field.annotation) if value)
    return f"{describe_field(field)} One of: {choices}."


def describe_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, "", []):
        return ""
    return yaml.safe_dump(field.default, default_flow_style=True, allow_unicode=True).removesuffix("...\n").strip()


@functools.cache
def _fields(model: type[Settings]) -> dict[str, FieldInfo]:
    """Also under the names that a replaced tool gives them."""
    return own_fields_first(model) | {theirs: model.model_fields[ours] for theirs, ours in model.renamed_keys.items()}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def make_parser(command: str, model: type[Settings], own_flags: Flags, positional_keys: tuple[str, ...]) -> Parser:
    first = "".join(f"[{key.upper()}] " for key in positional_keys)
    parser = Parser(command, model.__doc__, f"%(prog)s {first}[CONFIG.yaml] [key=value ...] [--some-key VALUE ...]")
    paths = (
        "".join(f"the value of --{key}, then " for key in positional_keys) + "a YAML file with any of the keys below"
    )
    parser.add_argument("paths", nargs="*", metavar="PATH" if positional_keys else "CONFIG.yaml", help=paths)
    for flag, details in own_flags.items():
        parser.add_argument(flag, **details)
    keys = parser.add_argument_group("keys")
    for key, field in _fields(model).items():
        default = describe_default(field)
        note = "" if default in ("", "false") else " (required)" if field.is_required() else f" (default: {default})"
        options: dict[str, Any] = {"metavar": "VALUE"}
        if takes(field, bool):
            options = {"nargs": "?", "const": True, "metavar": "false"}
        elif takes(field, list):
            options |= {"nargs": "+", "action": "extend"}
        text = f"The same as {_flag(ours)}." if (ours := model.renamed_keys.get(key)) else describe_key(field) + note
        keys.add_argument(_flag(key), dest=key, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options)
    for key, kind in model.ignored_keys.items():
        options = _IGNORED_OPTIONS.get(kind, {"metavar": "VALUE"})
        keys.add_argument(_flag(key), dest=key, default=argparse.SUPPRESS, help="Has no effect.", **options)
    return parser


def _read_file(path: str, model: type[Settings]) -> dict[str, Any]:
    uri = storage.absolute(path)
    if not storage.stat(uri) and storage.list_folder(uri) != storage.Listing([], []):
        raise ConfigError(f"{path} is a folder, not a config. Give it with its key, such as {model.input_key}={path}.")
    data = storage.read_bytes(uri)
    loaded = load_yaml(data, uri) or {}
    if not isinstance(loaded, dict):
        raise ConfigError(f"{uri} is not a config: it must hold lines of the form `key: value`.")
    model.check_file(path, loaded)
    values = {}
    for written, value in loaded.items():
        key = str(written).replace("-", "_")
        values[key] = load_yaml(data, uri, guess_types=True)[written] if model.is_free_form(key) else value
    return values


def _override(values: dict[str, Any], path: str, text: str, model: type[Settings]) -> None:
    key, *below = path.split(".")
    key = key.replace("-", "_")
    # A path or a name is taken as typed, even if YAML would read a part of it as a comment or a mapping.
    is_yaml = text in ("", "null", "~") or text.startswith(("[", "{", "'", '"')) or model.is_free_form(key)
    value = (load_yaml(text, f"{path}={text}", model.is_free_form(key)) if text else "") if is_yaml else text
    for name in reversed(below):
        value = {name: value}
    values[key] = _merged(values.get(key), value)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _sort_words(
    words: list[str], model: type[Settings], own_flags: Flags, takes_paths: bool
) -> tuple[list[str], list[tuple[str, str]]]:
    """The words for argparse, with flags in one spelling, and the `key=value` pairs."""
    for_argparse, overrides, awaits_value, takes_more = [], [], False, False
    fields = _fields(model)
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            key = name.replace("-", "_")
            field = fields.get(key)
            if not field and key not in model.ignored_keys and _flag(key) not in ("--json", "--help", *own_flags):
                raise ConfigError(f"Unknown flag --{name}.{nearest(_flag(key), list(map(_flag, fields)))}")
            for_argparse.append(_flag(key) + equals + value)
            awaits_value = field is not None and not equals and not takes(field, bool)
            takes_more = field is not None and not equals and takes(field, list)
            continue
        # A shell's pattern can give paths that look like settings: --input lang=de/a.jsonl lang=en/a.jsonl
        is_value = awaits_value or os.path.exists(word) or ((takes_more or takes_paths) and bool(glob.glob(word)))
        if (pair := _OVERRIDE.fullmatch(word)) and not is_value:
            overrides.append((pair[1], pair[2]))
        elif word.endswith(YAML_ENDINGS) and not awaits_value:
            for_argparse.insert(0, word)  # or a flag before it would take it as a value
        else:
            for_argparse.append(word)
        awaits_value = False
    return for_argparse, overrides


def parse_config(
    command: str, model: type[Config], words: list[str], own_flags: Flags, positional_keys: tuple[str, ...] = ()
) -> tuple[Config, argparse.Namespace]:
    """Flags win over the file, and `key=value` over both."""
    for_argparse, overrides = _sort_words(words, model, own_flags, bool(positional_keys))
    arguments = make_parser(command, model, own_flags, positional_keys).parse_intermixed_args(for_argparse)
    files = [path for path in arguments.paths if path.endswith(YAML_ENDINGS) or not positional_keys]
    others = [path for path in arguments.paths if path not in files]
    if surplus := files[1:] + others[len(positional_keys) :]:
        raise ConfigError(f"{surplus[0]} is one path too many. See feedmill {command} --help.")
    for key in {key for key, _ in overrides}.union(vars(arguments)).intersection(positional_keys[: len(others)]):
        raise ConfigError(f"{key} is given twice: as a path and as a key. Keep one.")
    values = (_read_file(files[0], model) if files else {}) | dict(zip(positional_keys, others, strict=False))
    for key, value in vars(arguments).items():
        if (field := _fields(model).get(key)) or key in model.ignored_keys:
            is_mapping = field and takes(field, dict)
            values[key] = load_yaml(value, _flag(key), model.is_free_form(key)) if is_mapping else value
    for path, text in dict(overrides).items():
        is_list = (field := model.model_fields.get(path.replace("-", "_"))) and takes(field, list)
        if is_list and (earlier := [other for key, other in overrides if key == path and other != text]):
            raise ConfigError(f"{path}={text} would replace {path}={earlier[0]}. Keep one, or write {path}=[A,B].")
    for path, text in overrides:
        _override(values, path, text, model)
    for key, value in values.items():
        if isinstance(value, str) and "${" in value:
            raise ConfigError(f"{key}: feedmill does not fill in ${{...}}. Write the value out.")
    return model.parse(values), arguments
