"""The right to write an output, and what a job does with it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

from feedmill.core import storage
from feedmill.core.errors import AccountingError, ConfigError, FeedmillError
from feedmill.core.publish import ownership
from feedmill.core.publish.early_join import EarlyJoin
from feedmill.core.publish.outputs import Journal, Output
from feedmill.core.publish.staging import Staging
from feedmill.core.publish.swapping import Swap
from feedmill.core.report.manifest import Counts, Report, add_counts, library_versions, read_stored
from feedmill.core.report.summaries import name_some
from feedmill.core.settings import RunSettings
from feedmill.core.storage import locks

JobReport = TypeVar("JobReport", bound=Report)
Fields = dict[str, Any]
WriteFiles = Callable[[Staging], Fields | None]


def check_accounts(report: Report, owed: Counts) -> None:
    """The new files must hold what is `owed`, going by the receipts. `file_counts` come from writing the files."""
    rows, held = report.rows, add_counts(report.file_counts.values())
    if rows.read != rows.written + (dropped := sum(rows.dropped.values())):
        raise AccountingError(
            f"{report.folder}: {rows.read:,} rows were read, but {rows.written:,} written and {dropped:,} dropped."
        )
    for what in sorted(owed.keys() | held):
        if held.get(what, 0) != owed.get(what, 0):
            raise AccountingError(
                f"{report.folder}: the new files hold {held.get(what, 0):,} {what}, "
                f"but the receipts count {owed.get(what, 0):,}."
            )


class Publisher:
    """The right to write an output and its work folder, until `release`."""

    was_unchanged = False
    """Whether `publish` has found the right files in place."""

    def __init__(self, output: Output, job: str | None) -> None:
        self.output, self._job = output, job
        self._swap, self.early_join = Swap(output, self.check_locks), EarlyJoin(output)
        self._locks: list[locks.Lock] = []
        try:
            self._locks.append(locks.acquire(output.lock_uri, output.prefix))
            if output.work_folder != output.control_folder:
                self._locks.append(locks.acquire(storage.join(output.work_folder, "work-lock"), output.work_folder))
            self.early_join.clear()
            self._recover()
            if (manifest := output.read_manifest()) and job not in (None, manifest.job):
                raise ConfigError(f"{output.prefix} holds the output of feedmill {manifest.job}. Choose another.")
        except BaseException:
            self.release()
            raise

    def __getstate__(self) -> tuple[Output, str | None, list[locks.Lock]]:
        return self.output, self._job, [lock.lent() for lock in self._locks]

    def __setstate__(self, state: tuple[Output, str | None, list[locks.Lock]]) -> None:
        self.output, self._job, self._locks = state
        self._swap, self.early_join = Swap(self.output, self.check_locks), EarlyJoin(self.output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        with ExitStack() as releases, suppress(FeedmillError):  # the next owner clears it too
            for lock in (held := self._locks):
                releases.callback(lock.release)
            self._locks = []
            if held:
                self.early_join.clear()

    def check_locks(self) -> None:
        for lock in self._locks:
            lock.check()

    def publish(self, model: type[JobReport], config: RunSettings, known: Fields, write: WriteFiles) -> JobReport:
        """Keep the published files if they are intact and were made under `known["key"]`, and else replace them.

        `known` has the report's fields that need no writing. `write` stages the files, and returns the other fields.
        """
        self._recover()  # a retry may follow a try that failed halfway
        output, earlier = self.output, None if config.force else self.output.read_manifest()
        known = known | {
            "job": self._job,
            "folder": output.folder,
            "name": output.name,
            "config": config.model_dump(mode="json"),
            "versions": library_versions(*model.libraries, "numpy", "prefect"),
        }
        if earlier and earlier.key == known["key"] and len(ownership.intact_files(output)) == len(earlier.outputs):
            self.was_unchanged = True
            return model(**dict(earlier) | known)
        staging = Staging(output, earlier, self.early_join)
        try:
            report = model(**known | (write(staging) or {}) | staging.report_fields())
            check_accounts(report, staging.owed)
            journal = staging.journal(report)
            report = report.model_copy(update={"warnings": report.warnings + self._removals(journal)})
            self.check_locks()
        except BaseException:
            staging.abort()
            raise
        self._swap.begin(journal.model_copy(update={"manifest": report}))
        return report

    def withdraw(self) -> None:
        """Remove the files that are as the manifest says. If that is cut short, doing it again finishes it."""
        if self.output.read_manifest():
            self._swap.take_away(list(ownership.intact_files(self.output)))
            self._swap.remove_manifest()

    def _removals(self, journal: Journal) -> list[str]:
        removed = [path for path in journal.old if path not in journal.new and path != self.output.rejects_path]
        return [f"Removed {name_some(removed)}, which an earlier run wrote and this one does not."] if removed else []

    def _recover(self) -> None:
        if journal := read_stored(self.output.journal_uri, Journal):
            self._swap.resume(journal)
        self._swap.clear_staging()
        for folder in {self.output.control_folder, self.output.work_folder}:
            storage.remove_unfinished(folder)
