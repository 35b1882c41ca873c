"""The records that are left out, and why."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field

from feedmill.core import storage
from feedmill.core.reading.reasons import Reject
from feedmill.core.report.manifest import Rows, add_counts
from feedmill.core.settings import NOT_IN_KEY, CountOrShare, RunSettings, Share
from feedmill.core.work.receipts import Stage, WorkFiles
from feedmill.core.work.subsets import DoneSubset

REJECTS_ROLE = "rejects"


class RowSettings(RunSettings):
    """The keys of the jobs that read records."""

    subset_mb: Annotated[float, NOT_IN_KEY] = Field(64, gt=0, allow_inf_nan=False)
    """The size of the pieces that input files are cut into, in MB. It never changes the output."""
    max_malformed: Annotated[CountOrShare, NOT_IN_KEY] = 0
    """How many broken records may be skipped: a count such as `10`, or a share such as `0.001` or `0.1%`."""
    max_dropped: Annotated[Share, NOT_IN_KEY] = 0.2
    """The share of records that rules (empty, too long) may drop, once they drop 20. `1` lifts every such limit."""

    @property
    def subset_bytes(self) -> int:
        return max(1, round(self.subset_mb * 10**6))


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


def read_rejects(stage: Stage, done: Iterable[DoneSubset]) -> Iterator[tuple[DoneSubset, int, Reject]]:
    """Every reject, with its line number in the whole file."""
    lines_before = 0
    for item in done:
        lines_before = lines_before if item.unit.subset.start else 0
        if REJECTS_ROLE in item.receipt.files:
            for entry in stage.read_bytes(item.receipt, REJECTS_ROLE).splitlines():
                line, *fields = json.loads(entry)
                yield item, lines_before + line, Reject(*fields)
        lines_before += item.receipt.tally.lines


def write_reject(source: str, line: int, reject: Reject, write: storage.Write) -> None:
    detail = {"detail": reject.detail} if reject.detail else {}
    entry = {"source": source, "line": line, "reason": reject.reason} | detail
    write(f"{json.dumps(entry, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


def write_rejects(stage: Stage, done: Iterable[DoneSubset], write: storage.Write) -> None:
    for item, line, reject in read_rejects(stage, done):
        write_reject(item.unit.subset.file.uri, line, reject, write)


def total_rows(done: Iterable[DoneSubset]) -> Rows:
    rows = [item.receipt.tally.rows for item in done]
    read, written = sum(each.read for each in rows), sum(each.written for each in rows)
    return Rows(read=read, written=written, dropped=add_counts(each.dropped for each in rows))
