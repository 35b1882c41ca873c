"""`{date}` and `{needs.NAME}` in a plan's values."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

from feedmill.core.errors import ConfigError

MOST_DAYS = 10_000
FORMS = "{date}, {date-1}, {date:%Y/%m/%d}, {date-6..date} or {2026-01-31..date}"

_DAY = r"date(?:[+-][0-9]{1,4})?|[0-9]{4}-[0-9]{2}-[0-9]{2}"
_DATES = re.compile(rf"\{{({_DAY})(?:\.\.({_DAY}))?(?::([^{{}}]*%[^{{}}]+))?\}}")
_NEED = re.compile(r"\{needs\.([^{}]*)\}")
_MISSPELT = re.compile(r"\$\{[^}]*\}|\{\s*(date|today|yesterday|need\.)[^{}]*\}", re.IGNORECASE)


def _day(word: str, date: datetime.date) -> datetime.date:
    try:
        return date + datetime.timedelta(int(word[4:] or 0)) if word.startswith("date") else date.fromisoformat(word)
    except (ValueError, OverflowError):
        raise ConfigError(f"{word} is no date. Correct it.") from None


def _fill_text(text: str, date: datetime.date, needs: Mapping[str, str]) -> list[str] | str:
    """With a range, a text for each of its days. Several ranges in one text must be the same, and run together."""
    if (wrong := _MISSPELT.search(_DATES.sub("", text))) or "${" in text:
        raise ConfigError(f"feedmill does not fill in {wrong[0] if wrong else '${...}'}. Write {FORMS}.")
    if unknown := set(_NEED.findall(text)) - needs.keys():
        raise ConfigError(f"{text} uses {min(unknown)}, which is not in needs. Add it there.")
    ranges = {(_day(found[1], date), _day(found[2], date)) for found in _DATES.finditer(text) if found[2]}
    if len(ranges) > 1:
        raise ConfigError(f"{text} has two different ranges of dates. Keep one.")

    def on(day: datetime.date) -> str:
        dated = _DATES.sub(lambda found: format(day if found[2] else _day(found[1], date), found[3] or ""), text)
        return _NEED.sub(lambda found: needs[found[1]], dated)

    if not ranges:
        return on(date)
    ((first, last),) = ranges
    if not 0 <= (last - first).days < MOST_DAYS:
        raise ConfigError(f"On {date}, {text} runs from {first} to {last}. A range needs 1 to {MOST_DAYS:,} days.")
    # A file that holds a month is named once.
    return list(dict.fromkeys(on(first + datetime.timedelta(days)) for days in range((last - first).days + 1)))


def fill(value: Any, date: datetime.date, needs: Mapping[str, str]) -> Any:
    """Of every text in the value. `needs` has the folders that other jobs have written."""
    if isinstance(value, dict):
        return {key: fill(each, date, needs) for key, each in value.items()}
    if isinstance(value, list):
        filled = (fill(each, date, needs) for each in value)
        return [text for each in filled for text in (each if isinstance(each, list) else [each])]
    return _fill_text(value, date, needs) if isinstance(value, str) else value
