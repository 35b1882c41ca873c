"""What happens between reading a record and handling it: the user's steps, and finding nested fields."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from feedmill.core.errors import InputError, first_line
from feedmill.core.reading.cutting import Cut, Subset, line_in_file
from feedmill.core.reading.reasons import Reject
from feedmill.corpus.readers.json_rows import WrittenFloat, describe_type
from feedmill.corpus.readers.rows import Fields, Record, RowReader


def _nested(record: Record, name: str) -> Iterator[Any]:
    """The value at a path such as `meta.text` or `answers.0`, if there is one. A parent may be JSON text."""
    value: Any = record
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        for part in name.split("."):
            value = json.loads(value) if isinstance(value, str) else value
            value = value[int(part) if isinstance(value, list) else part]
        yield value


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    return value.text if isinstance(value, WrittenFloat) else value


def _as_csv_row(record: Record, fields: Fields) -> Record:
    """As the reader gives it when it knows our names: their case is free, and an empty cell may be null."""
    ours = {name.casefold(): name for name in (*fields.watched, *fields.names)}
    record = {ours[key]: value for name, value in record.items() if (key := str(name).casefold()) in ours} | record
    return {name: None if value == "" else value for name, value in record.items()} if fields.as_written else record


def _place(subset: Subset, line: int) -> str:
    if subset.cut is Cut.ROW_GROUPS and subset.start:
        return f"{subset.file.uri}, row {line} from row group {subset.start} on"
    return f"{subset.file.uri}, {subset.layout.get('unit', 'line')} {line_in_file(subset, line)}"


def reshaped(rows: RowReader, fields: Fields, subset: Subset) -> RowReader:
    """A step's exception ends the subset's work, so that no receipt keeps a failure that may pass."""
    steps, paths = [(step.name, step.callable()) for step in fields.steps], [n for n in fields.names if "." in n]

    def reshape(record: Record, line: int) -> Record | Reject:
        for name, step in steps:
            try:
                record = step(record)
            except Exception as error:
                what = f"{type(error).__name__}: {first_line(error)}"
                raise InputError(f"{_place(subset, line)}: the step {name} failed ({what}). Correct it.") from error
            if record is None:
                return Reject(name)
            if not isinstance(record, dict):
                what = f"returned {describe_type(record)}, not a record or None"
                raise InputError(f"{_place(subset, line)}: the step {name} {what}. Correct it.")
        if subset.layout["format"] == "csv":
            record = _as_csv_row(record, fields)
        elif steps and fields.as_written:
            record = _as_written(record)
        return fields.check({path: value for path in paths for value in _nested(record, path)} | record)

    while True:
        try:
            line, record, size_bytes = next(rows)
        except StopIteration as end:
            return int(end.value)
        yield line, record if isinstance(record, Reject) else reshape(record, line), size_bytes
