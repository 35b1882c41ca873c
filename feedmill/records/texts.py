"""A column's cells as its distinct texts, which alone are worked on, and what they are converted to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array

MISSING = ""
"""The key of the missing value."""
PADDING = -1
"""The code of a place in a multi column that has no value."""
INTEGER = r"^[+-]?\d{1,18}(\.0*)?$"


def flags(array: Any) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


@dataclass
class Texts:
    """Cells as their distinct texts, trimmed, with every way to say "missing" made empty.

    Cells that are numbers already stay float64, and are null where missing.
    """

    distinct: Any
    codes: Array
    are_as_given: bool = False
    """Whether no text was changed, and so no two have become one."""

    @classmethod
    def of(cls, cells: Any, missing: list[str]) -> "Texts":
        if pa.types.is_floating(cells.type):
            return cls(cells, np.arange(len(cells)))
        encoded = cells if pa.types.is_dictionary(cells.type) else cells.fill_null(MISSING).dictionary_encode()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        if missing:
            distinct = pc.if_else(pc.is_in(distinct, pa.array(missing)), MISSING, distinct)
        return cls(distinct, encoded.indices.to_numpy(), distinct.equals(encoded.dictionary))

    @cached_property
    def is_missing(self) -> Array:
        return flags(self.distinct.is_null() if self.are_numbers else pc.equal(self.distinct, MISSING))

    @property
    def are_numbers(self) -> bool:
        return bool(pa.types.is_floating(self.distinct.type))

    def without(self, is_marker: Array) -> "Texts":
        """With these distinct texts made missing."""
        return Texts(pc.if_else(is_marker, None if self.are_numbers else MISSING, self.distinct), self.codes)

    def missing_cells(self) -> Array:
        is_missing = self.is_missing
        return is_missing.take(self.codes) if is_missing.any() else np.zeros(len(self.codes), bool)


@dataclass
class Converted:
    values: Array
    """For each row: a number, a text or a code into `keys`. A vector or a multi column has several."""
    find_empty: Callable[[], Array]
    """For each row, whether the cell is missing. It is seldom needed."""
    keys: Any = None
    problems: dict[int, str] = field(default_factory=dict)
    """By row."""
    counted: dict[str, Array] = field(default_factory=dict)
    """For each count of the report, which rows add to it."""
    numbers_at: Callable[[Array], Array] | None = None
    """Of a dense column: these rows' numbers before any transform, with 0 for a missing one."""
    large: list[float] = field(default_factory=list)
    """Some of the whole numbers that float32 may round. If it merges two, they are among them."""
    are_keys_distinct: bool = False


def find_problems(
    texts: Texts, is_bad: Array, why: str, rows: Array | None = None, for_missing: str = ""
) -> dict[int, str]:
    """`rows` has each cell's row, where that is not its position."""
    if not is_bad.any():
        return {}
    places = np.flatnonzero(is_bad[texts.codes])
    found = texts.distinct.take(texts.codes[places]).cast(pa.string()).to_pylist()
    owners = places if rows is None else rows[places]
    return {
        row: f"is {text!r:.80}, {why}" if text else f"is missing{for_missing}"
        for row, text in zip(owners.tolist(), found, strict=True)
    }


def parse_numbers(distinct: Any, pattern: str, kind: Any, tidy: str) -> tuple[Any, Any]:
    """The texts that match as numbers, the others as 0, and which matched. What matches `tidy` is cut out first."""
    matches = pc.match_substring_regex(distinct, pattern)
    return pc.replace_substring_regex(pc.if_else(matches, distinct, "0"), tidy, "").cast(kind), matches


def as_integers(distinct: Any) -> tuple[Any, Any]:
    return parse_numbers(distinct, INTEGER, pa.int64(), r"^\+|\.0*$")


def tidy_integers(distinct: Any) -> Any:
    numbers, matches = as_integers(distinct)
    return pc.if_else(matches, numbers.cast(pa.string()), distinct)
