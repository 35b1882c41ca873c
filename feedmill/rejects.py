"""Accounting for every record: the ones that are left out, why, and how many may be."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from feedmill import storage
from feedmill.config import NOT_IN_KEY, CountOrShare, JobConfig, Share
from feedmill.errors import InputError
from feedmill.manifest import Rows
from feedmill.planning import Done, Plan
from feedmill.receipts import Stage, WorkFiles

MALFORMED = "malformed"
REJECTS_ROLE = "rejects"
MAX_DROPPED_FROM_ROWS = 1000
# A run that is sure to fail still finishes this much, so that its message has the full count.
FINISH_ANYWAY_BYTES = 10**9


class RowJobConfig(JobConfig):
    """The keys of the jobs that read records."""

    subset_mb: Annotated[float, NOT_IN_KEY] = Field(64, gt=0, allow_inf_nan=False)
    """The size of the pieces that input files are cut into, in MB. It never changes the output."""
    keep_subsets: Annotated[bool, NOT_IN_KEY] = True
    """Keep finished subsets for the next run. This can double the storage; without it nothing is reused."""
    max_malformed: Annotated[CountOrShare, NOT_IN_KEY] = 0
    """How many broken records may be skipped: a count such as `10`, or a share such as `0.001` or `0.1%`."""
    max_dropped: Annotated[Share, NOT_IN_KEY] = 0.2
    """The share of records that rules (empty, too long) may drop. It applies from 1,000 records up."""

    @property
    def subset_bytes(self) -> int:
        return max(1, round(self.subset_mb * 10**6))


@dataclass(frozen=True, slots=True)
class Reject:
    """Why a record is left out."""

    reason: str
    detail: str = ""
    fix: str = ""
    """The start of a sentence that says what to change."""


NOT_UTF8 = Reject(MALFORMED, "the text is not valid UTF-8", "Save the file as UTF-8")
EMPTY_ROW = Reject("empty_row", "every cell is empty")


class RejectError(Exception):
    """Leaves out the record that is being handled."""

    def __init__(self, reason: str, detail: str = "", fix: str = "") -> None:
        self.reject = Reject(reason, detail, fix)


def malformed(detail: str, fix: str = "") -> RejectError:
    return RejectError(MALFORMED, detail, fix)


class RejectLog:
    """One subset's rejects, under line numbers that start at the subset."""

    def __init__(self, files: WorkFiles) -> None:
        self._files = files
        self._dropped: Counter[str] = Counter()

    def add(self, rejects: dict[int, Reject]) -> None:
        if rejects:
            entries = [[line, item.reason, item.detail, item.fix] for line, item in sorted(rejects.items())]
            self._files[REJECTS_ROLE].write("".join(f"{json.dumps(entry)}\n" for entry in entries).encode())
            self._dropped.update(item.reason for item in rejects.values())

    def rows(self, read: int) -> Rows:
        return Rows(read=read, written=read - self._dropped.total(), dropped=dict(self._dropped))


def read_rejects(stage: Stage, done: Iterable[Done]) -> Iterator[tuple[Done, int, Reject]]:
    """Every reject, with its line number in the whole file."""
    lines_before = 0
    for item in done:
        lines_before = lines_before if item.subset.start else 0
        if REJECTS_ROLE in item.receipt.files:
            for entry in stage.read_bytes(item.receipt, REJECTS_ROLE).splitlines():
                line, *fields = json.loads(entry)
                yield item, lines_before + line, Reject(*fields)
        lines_before += item.receipt.tally.lines


def write_reject(source: str, line: int, reject: Reject, write: storage.Write) -> None:
    entry = {"source": source, "line": line, "reason": reject.reason} | (
        {"detail": reject.detail} if reject.detail else {}
    )
    write(f"{json.dumps(entry, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


def write_rejects(stage: Stage, done: Iterable[Done], write: storage.Write) -> None:
    for item, line, reject in read_rejects(stage, done):
        write_reject(item.subset.file.uri, line, reject, write)


def total_rows(done: Iterable[Done]) -> Rows:
    return sum((item.receipt.tally.rows for item in done), Rows())


def collect_within_limits(
    plan: Plan, results: Iterable[Done], config: RowJobConfig, fatal: dict[str, str] | None = None
) -> list[Done]:
    """Gather the subsets in order, and fail if too many records are left out.

    `fatal` has the reasons for which not even one may be, each with what to change.
    """
    done: list[Done] = []
    rows, unread_bytes, fatal = Rows(), sum(subset.size_bytes for subset in plan.subsets), fatal or {}
    is_count = isinstance(config.max_malformed, int) or not config.max_malformed
    for item in results:
        done.append(item)
        rows, unread_bytes = rows + item.receipt.tally.rows, unread_bytes - item.subset.size_bytes
        is_lost = rows.dropped.keys() & fatal or (is_count and rows.dropped.get(MALFORMED, 0) > config.max_malformed)
        if is_lost and unread_bytes > FINISH_ANYWAY_BYTES:
            break
    bad = rows.dropped.get(MALFORMED, 0)
    if bad > config.max_malformed * (1 if is_count else rows.read):
        raise _too_many_malformed(plan.stage, done, rows, is_partial=len(done) < len(plan.subsets))
    for reason in rows.dropped.keys() & fatal:
        raise InputError(f"{_first(plan.stage, done, reason)[0]}. {fatal[reason]}.")
    by_rule = rows.read - rows.written - bad
    if not rows.read:
        raise InputError(f"{plan.files[0].uri}: the input holds no record. Check input.")
    if not rows.written or (rows.read >= MAX_DROPPED_FROM_ROWS and by_rule > config.max_dropped * rows.read):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in rows.dropped.items())
        fix = f", or raise max_dropped from {config.max_dropped:.0%}" if rows.written else ""
        raise InputError(
            f"{_first(plan.stage, done, max(rows.dropped, key=rows.dropped.__getitem__))[0]}. "
            f"Only {rows.written:,} of {rows.read:,} records are left (dropped: {reasons}). "
            f"Check the settings against {_list_all(plan.stage, done)}{fix}."
        )
    storage.remove(_failure_list_uri(plan.stage))
    return done


def _first(stage: Stage, done: Sequence[Done], reason: str) -> tuple[str, Reject]:
    item, line, reject = next(found for found in read_rejects(stage, done) if found[2].reason == reason)
    unit = item.subset.layout.get("unit", "line")
    return f"{item.subset.file.uri}, {unit} {line}: {reject.detail or reject.reason}", reject


def _failure_list_uri(stage: Stage) -> str:
    return storage.join(storage.parent(stage.folder), "rejects-of-failed-run.jsonl")


def _list_all(stage: Stage, done: Sequence[Done]) -> str:
    with storage.create(_failure_list_uri(stage)) as writer:
        write_rejects(stage, done, writer.write)
    return writer.uri


def _too_many_malformed(stage: Stage, done: Sequence[Done], rows: Rows, is_partial: bool) -> InputError:
    where_and_what, reject = _first(stage, done, MALFORMED)
    message = f"{where_and_what}. {reject.fix or 'Correct it'}, or raise max_malformed to skip such records."
    if (bad := rows.dropped[MALFORMED]) > 1:
        scope = "the first " if is_partial else ""
        message += f" {bad:,} of {scope}{rows.read:,} records are malformed: see {_list_all(stage, done)}."
    return InputError(message)
