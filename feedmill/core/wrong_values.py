"""Saying in plain words what is wrong with a value that a user has given."""

import re
from typing import Any

from pydantic import AfterValidator, ValidationError

_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "date": "a date such as 2026-03-01",
    "literal": "{expected}",
    "enum": "{expected}",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "a list or mapping that is not empty",
    "string_too_short": "text that is not empty",
}
"""By the type of pydantic's error, or by its first word."""
_BRANCH = re.compile(
    r"(constrained-)?(int|float|str|bool)|(function-\w+|list|dict|tuple|literal|union|nullable)\[.*\]|\[key\]"
)
"""What pydantic puts in an error's place for each type that the value could have had."""


def matching(pattern: str, wanted: str) -> AfterValidator:
    """For text that must have some form, which `wanted` describes."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r:.80} must be {wanted}")
        return text

    return AfterValidator(check)


def _describe(key: str, problems: list[Any]) -> str:
    for problem in problems:
        if problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
            return f"{key}: {reason}{'' if reason.endswith(('.', '?')) else '.'}" if key else reason
    if (kind := problems[0]["type"]) in ("missing", "extra_forbidden"):
        return f"{key} is required." if kind == "missing" else f"Unknown key {key}."
    # Where the value has one of the types but is out of its bounds, the other types are beside the point.
    problems = [each for each in problems if "than" in each["type"]] or problems
    forms = (
        _WANTED.get(each["type"]) or _WANTED.get(each["type"].partition("_")[0], "another value") for each in problems
    )
    wanted = dict.fromkeys(form.format(**each.get("ctx", {})) for form, each in zip(forms, problems, strict=True))
    return f"{key or 'The value'} must be {' or '.join(wanted)}, not {problems[0]['input']!r:.80}."


def describe_invalid(error: ValidationError, within: tuple[str, ...] = ()) -> str:
    by_key: dict[str, list[Any]] = {}
    for problem in error.errors():
        first, rest = problem["loc"][:1], (part for part in problem["loc"][1:] if not _BRANCH.fullmatch(str(part)))
        by_key.setdefault(".".join(map(str, (*within, *first, *rest))), []).append(problem)
    # A fault within a list or a mapping says more than that the whole is of no other type.
    inner = [key for key in by_key if not any(other.startswith(f"{key}.") for other in by_key)]
    return " ".join(_describe(key, by_key[key]) for key in inner)
