"""Each table's size, norms and largest difference from step to step, and what is wrong with how they move."""

import math
from collections.abc import Iterator
from typing import Any

from typing_extensions import TypedDict

from feedmill.checkpoints.findings import Findings
from feedmill.checkpoints.tables import EMBEDDING

_NOT_FINITE = ("nan", "inf", "nan_test", "inf_test", "nan_golden", "inf_golden")
SUDDEN_GROWTH, MOST_EARLIER_STEPS = 1000, 100


class TablePoint(TypedDict):
    rows: int
    l2_norms: dict[str, float]
    """By slot. With a golden side, they are of the rows that both sides have."""
    max_abs_diff: float | None


class StepPoint(TypedDict):
    step: int | None
    tables: dict[str, TablePoint]


def point_of(step: int | None, tables: dict[str, Any], side: str = "test") -> StepPoint:
    """From the facts of a health check, or of one side of a comparison."""
    points = {}
    for name, table in tables.items():
        slots = table["slots"] if table.get("keys") or table.get("keys_shared") else {}
        norms = {slot: each.get("l2_norm", each.get(f"l2_{side}")) for slot, each in slots.items()}
        # Norms leave out what is not finite, so a table of NaNs would seem to be all zeros.
        norms = {slot: norm for slot, norm in norms.items() if norm or not any(map(slots[slot].get, _NOT_FINITE))}
        gaps = [each["max_abs_diff"] for each in slots.values() if "max_abs_diff" in each]
        points[name] = TablePoint(
            rows=table.get("keys", table.get(f"keys_{side}")),
            l2_norms={slot: norm for slot, norm in norms.items() if norm is not None},
            max_abs_diff=max(gaps, default=None),
        )
    return {"step": step, "tables": points}


def _named(step: int | None) -> str:
    return "the earlier checkpoint" if step is None else f"step {step}"


def _norms(history: list[StepPoint], name: str) -> Iterator[tuple[int | None, float]]:
    """A row's typical norm, from the newest step back."""
    for point in reversed(history):
        if (table := point["tables"].get(name)) and EMBEDDING in table["l2_norms"]:
            yield point["step"], table["l2_norms"][EMBEDDING] / math.sqrt(table["rows"])


def check_course(now: StepPoint, earlier: list[StepPoint], present: set[str], found: Findings) -> bool:
    """Whether a table has died: its embeddings are all zeros, and once were not. `present` has every table's name."""
    at, has_died = "" if now["step"] is None else f" at step {now['step']}", False
    for name in now["tables"]:
        norm = next((norm for _, norm in _norms([now], name)), None)
        step, before = next((each for each in _norms(earlier, name) if each[1]), (None, None))
        if before and norm == 0:
            found.at(table=name).warn("dead_table", f"Table {name} is all zeros{at}, but was not at {_named(step)}.")
            has_died = True
        elif before and norm and norm > SUDDEN_GROWTH * before:
            message = f"The rows of table {name} are {norm / before:.3g} times as large{at} as at {_named(step)}."
            found.at(table=name).warn("sudden_growth", message)
    for name in sorted(earlier[-1]["tables"].keys() - present) if earlier else ():
        found.at(table=name).warn("table_gone", f"Table {name} is gone{at}, but was in {_named(earlier[-1]['step'])}.")
    return has_died
