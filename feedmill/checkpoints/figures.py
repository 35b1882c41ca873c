"""The figures in a report's `tables` and arrays. Which of them are present depends on what could be compared."""

from typing import Any

from pydantic import with_config
from typing_extensions import TypedDict

Keys = list[str]
"""In decimal, since JSON's numbers cannot hold every int64."""


@with_config(extra="allow")
class SlotFigures(TypedDict, total=False):
    """Of a slot or an array: its health without a golden side, and its differences with one."""

    nan: int
    inf: int
    max_magnitude: float
    l2_norm: float
    elements_compared: int
    elements_mismatched: int
    keys_mismatched: Keys
    keys_mismatched_count: int
    keys_beyond_rounding: int
    max_abs_diff: float | str
    max_abs_at: dict[str, Any] | None
    least_atol: float | str | None
    histogram: dict[str, int]
    keys_by_column: dict[str, int]


@with_config(extra="allow")
class TableFigures(TypedDict, total=False):
    keys: int
    keys_shared: int
    key_overlap: float
    keys_only_in_test: Keys
    keys_only_in_golden: Keys
    key_names: dict[str, dict[str, str | None]]
    slots: dict[str, SlotFigures]


def reported_keys(table: dict[str, Any]) -> Keys:
    lists = ("keys_only_in_test", "keys_only_in_golden", "keys_mismatched", "keys_not_finite")
    places = [table, *table["slots"].values()]
    worst = [row["key"] for each in places for row in each.get("worst_rows", ())]
    return list(dict.fromkeys([key for each in places for name in lists for key in each.get(name, ())] + worst))
