"""The right to write an output, and what a job does with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from feedmill.core import progress, storage
from feedmill.core.errors import ConfigError
from feedmill.core.hashing import key_of
from feedmill.core.publish import ownership
from feedmill.core.publish.accounting import check_accounts
from feedmill.core.publish.outputs import Journal, Output
from feedmill.core.publish.swapping import Staging, Swap
from feedmill.core.report.manifest import Counts, Report, read_stored
from feedmill.core.report.summaries import name_some
from feedmill.core.settings import JobConfig
from feedmill.core.storage import Write, locks
from feedmill.core.work.receipts import Receipt, Stage
from feedmill.core.work.workers import map_in_order, usable_cores

JobReport = TypeVar("JobReport", bound=Report)


@dataclass(frozen=True)
class NewFile:
    key: str
    """The hash of all that decides its bytes."""
    write: Callable[[Write], Counts | None]
    """It may return what it has written, for the accounts."""
    size_bytes: int = 0
    """If it is known beforehand."""
    is_never_absent: bool = False
    final: tuple[Stage, Receipt, str] | None = None
    """A work file, by its role, that can be published without passing through us."""
    counts: Counts | None = None
    """What a copy holds, as counted when its work file was written."""

    @classmethod
    def copy_of(cls, stage: Stage, receipt: Receipt, role: str, counts: Counts | None = None) -> "NewFile":
        def copy(write: Write) -> None:
            for block in stage.read(receipt, role):
                write(block)
                progress.advance(len(block))

        file = receipt.files[role]
        final = (stage, receipt, role) if file.is_final else None
        return cls(key_of(file.content_hash), copy, file.size_bytes, final=final, counts=counts)


class Publisher:
    """The right to write an output and its work folder, until `release`."""

    def __init__(self, output: Output, job: str | None) -> None:
        self.output = output
        self._swap = Swap(output, self.check_locks)
        self._locks: list[locks.Lock] = []
        try:
            self._locks.append(locks.acquire(output.lock_uri, output.prefix))
            if output.work_folder != output.control_folder:
                self._locks.append(locks.acquire(storage.join(output.work_folder, "work-lock"), output.work_folder))
            self._recover()
            storage.remove_local_tree(output.early_folder)
            if (manifest := output.read_manifest()) and job not in (None, manifest.job):
                raise ConfigError(f"{output.prefix} holds the output of feedmill {manifest.job}. Choose another.")
        except BaseException:
            self.release()
            raise

    def __getstate__(self) -> tuple[Output, list[locks.Lock]]:
        return self.output, [lock.lent() for lock in self._locks]

    def __setstate__(self, state: tuple[Output, list[locks.Lock]]) -> None:
        self.output, self._locks = state
        self._swap = Swap(self.output, self.check_locks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def check_locks(self) -> None:
        for lock in self._locks:
            lock.check()

    def unchanged(self, key: str, model: type[JobReport]) -> JobReport | None:
        """The published manifest, if it has this key and its files are intact."""
        self._recover()  # a retry may follow a try that failed halfway
        manifest = self.output.read_manifest()
        if manifest is None or manifest.key != key or len(ownership.intact_files(self.output)) < len(manifest.outputs):
            return None
        return model.model_validate(manifest.model_dump())

    def publish(self, write: Callable[[Staging], JobReport], owed: Counts) -> JobReport:
        """Replace the output by the files that `write` stages, if they hold what is `owed` by the receipts."""
        self._recover()
        staging = Staging(self.output)
        try:
            report = write(staging)
            report = report.model_copy(update={"file_counts": dict(sorted(staging.counts.items()))})
            check_accounts(report, owed)
            journal = staging.journal(report)
            report = report.model_copy(update={"warnings": report.warnings + self._removals(journal)})
            self.check_locks()
        except BaseException:
            staging.abort()
            raise
        self._swap.begin(journal.model_copy(update={"manifest": report}))
        return report

    def publish_files(
        self, files: dict[str, NewFile], report: JobReport, config: JobConfig, owed: Counts
    ) -> tuple[JobReport, bool]:
        """Write only the files whose keys have changed. Gives the whole report, and whether none had to be written."""
        report = report.model_copy(update={"file_keys": {path: file.key for path, file in files.items()}})
        kept = None if config.force else self.unchanged(report.key, Report)

        def write(staging: Staging) -> JobReport:
            earlier = None if config.force else self.output.read_manifest()
            intact = ownership.intact_files(self.output) if earlier else {}

            def stage(path: str) -> Counts | None:
                file = files[path]
                is_same = earlier and earlier.file_keys.get(path) == file.key and not file.is_never_absent
                if earlier and is_same and earlier.file_counts and path in intact and staging.keep(intact[path]):
                    return file.counts or earlier.file_counts.get(path)
                if file.final and staging.take_over(path, *file.final):
                    return file.counts
                with staging.create(path, file.is_never_absent) as writer:
                    return file.write(writer.write) or file.counts

            progress.begin("Publishing", sum(file.size_bytes for file in files.values()))
            held = map_in_order(stage, files, config.workers or usable_cores())
            staging.counts |= {path: counts for path, counts in zip(files, held, strict=True) if counts}
            return report.model_copy(update={"outputs": staging.outputs})

        if kept:
            published = report.model_copy(update={"outputs": kept.outputs, "file_counts": kept.file_counts})
        else:
            published = self.publish(write, owed)
        self._renew_versions({path: file.final for path, file in files.items() if file.final})
        return published, kept is not None

    def _renew_versions(self, finals: dict[str, tuple[Stage, Receipt, str]]) -> None:
        if storage.is_local(self.output.folder):
            versions = {info.version for info in storage.stat_many(map(self.output.uri, finals)).values()}
            for stage, receipt, _ in {final[1].key: final for final in finals.values()}.values():
                stage.renew_versions(receipt, versions)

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
