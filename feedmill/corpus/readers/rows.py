"""What every reader takes and gives."""

import io
import json
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from feedmill.core.errors import InputError
from feedmill.core.limits import MOST_NESTING, is_nested_too_deeply
from feedmill.core.reading.reasons import MALFORMED, NOT_UTF8, Reject
from feedmill.core.report.summaries import name_some
from feedmill.corpus.steps import Step

Record = dict[str, Any]
Row = tuple[int, Record | Reject, int]
"""A record's line number within its subset, the record or why it cannot be read, and its rough size in bytes."""
RowReader = Generator[Row, None, int]
"""Yields a subset's rows, then returns how many lines it had."""
BLOCK_BYTES = 2 * 2**20

TOO_DEEP = Reject(MALFORMED, f"the JSON is nested too deeply, past the limit of {MOST_NESTING} levels")


class Texts(list[str]):
    """Neighbouring records whose one used field is a text. They skip all the work that is done for each record."""


BlockReader = Generator[Row | tuple[int, Texts, int], None, int]
"""Also yields `Texts`, each with the line of its first one."""


def in_blocks(
    stream: BinaryIO, quickly: Callable[[bytes], Texts | None], exactly: Callable[[BinaryIO, int], RowReader]
) -> BlockReader:
    """`quickly` gives one text for each line of a block, if it can. `exactly` gets the number of earlier lines."""
    lines = 0
    while block := stream.read(BLOCK_BYTES) + stream.readline():
        if texts := quickly(block):
            yield lines + 1, texts, len(block)
            lines += len(texts)
        else:
            lines = yield from exactly(io.BytesIO(block), lines)
    return lines


def no_field(name: str, present: Iterable[str]) -> str:
    has = name_some([f"{json.dumps(key, ensure_ascii=False):.60}" for key in present], 8) or "none"
    return f'no field "{name}" (it has {has})'


@dataclass(frozen=True)
class Fields:
    """The fields that a handler uses. No other field of a record can fail a run."""

    required: dict[str, str]
    """Each with the setting that names it."""
    optional: tuple[str, ...] = ()
    expected: dict[str, str] = field(default_factory=dict)
    """Optional fields that at least one record must have, each with its setting."""
    watched: tuple[str, ...] = ()
    """Fields that are not used, and read only to see whether they hold anything."""
    as_written: bool = False
    """Whether JSON numbers come as their text, and an empty CSV cell as null."""
    drops_nulls: bool = False
    """Whether to leave out the null fields of Parquet and Arrow structs, which have the keys of all rows."""
    steps: tuple[Step, ...] = ()
    reads_all: bool = False
    """Whether every column of a table is read."""
    is_for_steps: bool = False
    """Steps get numbers as numbers and empty cells as text, so `as_written` takes effect after them."""

    @property
    def in_file(self) -> "Fields":
        """What to read. Steps and paths such as `meta.text` start from whole records."""
        if not (self.steps or any("." in name for name in self.names)):
            return self
        whole = Fields({}, as_written=self.as_written, drops_nulls=self.drops_nulls, reads_all=True)
        return replace(whole, is_for_steps=bool(self.steps))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.optional]))

    def missing_from(self, present: Collection[str]) -> Reject | None:
        for name, setting in self.required.items():
            if name not in present:
                fix = f"Name the right field in {setting}" if setting else "Rename the field"
                return Reject(MALFORMED, no_field(name, present), fix)
        return None

    def columns_of(self, uri: str, columns: list[str]) -> list[str]:
        """Ours among a table's columns. The table is refused if it lacks one or has one twice."""
        if self.reads_all:
            return columns
        if missing := self.missing_from(columns):
            raise InputError(f"{uri}: {missing.detail}. {missing.fix}.")
        if self.optional and not set(self.names) & set(columns):
            raise InputError(f"{uri}: {no_field(self.names[0], columns)}. Name the right fields in map_keys.")
        for name in self.names:
            if columns.count(name) > 1:
                raise InputError(f'{uri}: two columns are called "{name}". Rename one.')
        return [name for name in (*self.names, *self.watched) if name in columns]

    def check(self, record: Record) -> Record | Reject:
        """For a record that was decoded leniently: bytes that are not UTF-8 have become lone surrogates."""
        try:
            text = json.dumps(
                used := [record.get(name) for name in self.names], ensure_ascii=False, default=str
            ).encode()
        except UnicodeEncodeError:
            return NOT_UTF8
        except RecursionError:
            return TOO_DEEP
        if text.count(b"[") + text.count(b"{") > MOST_NESTING and is_nested_too_deeply(used):
            return TOO_DEEP
        return self.missing_from(record) or record
