"""How many records a run may leave out: in all, of each source, and of each file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.reasons import MALFORMED, Reject
from feedmill.core.report.manifest import Rows, add_counts
from feedmill.core.work.receipts import Stage
from feedmill.core.work.rejects import RowSettings, read_rejects, total_rows, write_rejects
from feedmill.core.work.subsets import DoneSubset, SubsetPlan

LEAST_DROPPED_ROWS = 20
MOST_LOST_OF_A_FILE = 0.9
EMPTY = "empty"
# A run that is sure to fail still finishes this much, so that its message has the full count.
FINISH_ANYWAY_BYTES = 10**9


@dataclass(frozen=True)
class Excess:
    """A share of the input that has lost too many rows."""

    scope: str
    """Such as " of a.jsonl", or empty for the whole run."""
    files: slice
    rows: Rows
    limit: str

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.rows.dropped.items())
        return f"Only {self.rows.written:,} of {self.rows.read:,} records{self.scope} are left (dropped: {reasons})"


def find_excess(
    plan: SubsetPlan, by_file: Sequence[Rows], sources: dict[str, int], max_dropped: float
) -> Excess | None:
    """`sources` has the number of files of each. Malformed rows have a limit of their own, but no file may be lost."""
    if max_dropped == 1:
        return None
    spans = zip(sources, pairwise(accumulate(sources.values(), initial=0)), strict=True)
    shares = {"": slice(0, len(by_file))} | {f" of the source {name}": slice(*span) for name, span in spans if name}
    for scope, files in shares.items():
        rows = sum(by_file[files], Rows())
        by_rule = rows.read - rows.written - rows.dropped.get(MALFORMED, 0)
        if by_rule >= LEAST_DROPPED_ROWS and by_rule > max_dropped * rows.read:
            return Excess(scope, files, rows, f"raise max_dropped from {max_dropped:.0%}")
    for at, (file, rows) in enumerate(zip(plan.files, by_file, strict=True)):
        if (lost := rows.read - rows.written) >= LEAST_DROPPED_ROWS and lost > MOST_LOST_OF_A_FILE * rows.read:
            return Excess(f" of {file.uri}", slice(at, at + 1), rows, "set max_dropped=1")
    return None


def by_file(plan: SubsetPlan, done: Sequence[DoneSubset]) -> Iterator[Sequence[DoneSubset]]:
    return (done[start:end] for start, end in pairwise(accumulate(plan.subset_counts, initial=0)))


def _without_empty(done: Sequence[DoneSubset]) -> Rows:
    empty = sum(item.receipt.tally.empty_rows for item in done)
    return total_rows(done) + Rows(written=-empty, dropped={EMPTY: empty})


def collect_within_limits(
    plan: SubsetPlan,
    results: Iterable[DoneSubset],
    config: RowSettings,
    sources: dict[str, int] | None = None,
    fatal: dict[str, str] | None = None,
) -> list[DoneSubset]:
    """Gather the subsets in order, and fail if too many records are left out.

    `fatal` has the reasons for which not even one may be, each with what to change.
    """
    done: list[DoneSubset] = []
    dropped, unread_bytes, fatal = dict[str, int](), sum(subset.size_bytes for subset in plan.subsets), fatal or {}
    is_count = isinstance(config.max_malformed, int) or not config.max_malformed
    for item in results:
        done.append(item)
        dropped = add_counts([dropped, item.receipt.tally.rows.dropped])
        unread_bytes -= item.unit.subset.size_bytes
        is_lost = dropped.keys() & fatal or (is_count and dropped.get(MALFORMED, 0) > config.max_malformed)
        if is_lost and unread_bytes > FINISH_ANYWAY_BYTES:
            break
    rows = total_rows(done)
    read = f"{'the first ' * (len(done) < len(plan.subsets))}{rows.read:,} records"
    if rows.dropped.get(MALFORMED, 0) > config.max_malformed * (1 if is_count else rows.read):
        raise _too_many_malformed(plan.stage, done, rows, read)
    for reason in rows.dropped.keys() & fatal:
        where_and_what = _first(plan.stage, done, reason)[0]
        raise InputError(f"{where_and_what}. {fatal[reason]}. This holds for {rows.dropped[reason]:,} of {read}.")
    if not rows.read:
        raise InputError(f"{plan.files[0].uri}: the input holds no record. Check its path.")
    files = list(by_file(plan, done))
    excess = find_excess(plan, list(map(_without_empty, files)), sources or {}, config.max_dropped)
    if excess := excess if rows.written else Excess("", slice(None), rows, ""):
        raise _too_many_dropped(plan.stage, done, [item for each in files[excess.files] for item in each], excess)
    storage.remove(_failure_list_uri(plan.stage))
    return done


def _first(stage: Stage, done: Sequence[DoneSubset], reason: str) -> tuple[str, DoneSubset, Reject]:
    item, line, reject = next(found for found in read_rejects(stage, done) if found[2].reason == reason)
    unit = item.unit.subset.layout.get("unit", "line")
    return f"{item.unit.subset.file.uri}, {unit} {line}: {reject.detail or reject.reason}", item, reject


def _failure_list_uri(stage: Stage) -> str:
    return storage.join(storage.parent(stage.folder), "rejects-of-failed-run.jsonl")


def _list_all(stage: Stage, done: Sequence[DoneSubset]) -> str:
    with storage.create(_failure_list_uri(stage)) as writer:
        write_rejects(stage, done, writer.write)
    return writer.uri


def _too_many_dropped(
    stage: Stage, done: Sequence[DoneSubset], own: Sequence[DoneSubset], excess: Excess
) -> InputError:
    reason = max(excess.rows.dropped, key=excess.rows.dropped.__getitem__)
    fix = f", or {excess.limit}" if excess.limit else ""
    if reason == EMPTY:
        emptiest = max(own, key=lambda item: item.receipt.tally.empty_rows).unit.subset.file.uri
        return InputError(f"{emptiest}: many texts are empty. {excess}. Remove them or correct json_keys{fix}.")
    where_and_what = _first(stage, own, reason)[0]
    return InputError(f"{where_and_what}. {excess}. Check the settings against {_list_all(stage, done)}{fix}.")


def _too_many_malformed(stage: Stage, done: Sequence[DoneSubset], rows: Rows, read: str) -> InputError:
    where_and_what, first, reject = _first(stage, done, MALFORMED)
    of_file = total_rows(item for item in done if item.unit.subset.file == first.unit.subset.file)
    is_in_every_row = not of_file.written and (of_file.read > 1 or not rows.written)
    skipping = "" if is_in_every_row else ", or raise max_malformed to skip such records"
    message = f"{where_and_what}. {reject.fix or 'Correct it'}{skipping}."
    if (bad := rows.dropped[MALFORMED]) > 1:
        message += f" {bad:,} of {read} are malformed: see {_list_all(stage, done)}."
    return InputError(message)
