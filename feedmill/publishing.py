"""The right to write an output, and what a job does with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from feedmill import locks, progress, storage
from feedmill.config import JobConfig, Model
from feedmill.errors import ConfigError
from feedmill.hashing import key_of
from feedmill.inputs import name_some
from feedmill.manifest import OutputFile, Report, read_stored
from feedmill.memos import read_memo, write_memo
from feedmill.outputs import Output
from feedmill.receipts import Receipt, Stage
from feedmill.storage import Write
from feedmill.swapping import Journal, Staging, Swap
from feedmill.workers import map_in_order, usable_cores

JobReport = TypeVar("JobReport", bound=Report)


@dataclass(frozen=True)
class NewFile:
    key: str
    """The hash of all that decides its bytes."""
    write: Callable[[Write], None]
    size_bytes: int = 0
    """If it is known beforehand."""
    is_never_absent: bool = False
    final: tuple[Stage, Receipt, str] | None = None
    """A work file, by its role, that can be published without passing through us."""

    @classmethod
    def copy_of(cls, stage: Stage, receipt: Receipt, role: str) -> "NewFile":
        def copy(write: Write) -> None:
            for block in stage.read(receipt, role):
                write(block)
                progress.advance(len(block))

        file = receipt.files[role]
        final = (stage, receipt, role) if file.is_final else None
        return cls(key_of(file.content_hash), copy, file.size_bytes, final=final)


class _Memo(Model):
    versions: list[str] = []
    """Of published files that are known to be as their manifest says."""


class Publisher:
    """The right to write an output and its work folder, until `release`."""

    def __init__(self, output: Output, job: str) -> None:
        self.output = output
        self._swap = Swap(output, self.check_locks)
        self._locks: list[locks.Lock] = []
        try:
            self._locks.append(locks.acquire(output.lock_uri, output.prefix))
            if output.work_folder != output.control_folder:
                self._locks.append(locks.acquire(storage.join(output.work_folder, "work-lock"), output.work_folder))
            self._recover()
            storage.remove_local_tree(output.early_folder)
            if (manifest := output.read_manifest()) and manifest.job != job:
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

    def intact_files(self) -> dict[str, OutputFile]:
        """The published files that are as the manifest says. One whose version is known to be good is not hashed."""
        files = manifest.outputs if (manifest := self.output.read_manifest()) else []
        versions, known = self._versions(files), set((read_memo(self._versions_uri, _Memo) or _Memo()).versions)
        intact = [file for file in files if versions.get(file.path) in known or not file.problem(self.output.folder)]
        if any(versions.get(file.path) not in known for file in intact):
            self._remember_versions(intact)
        return {file.path: file for file in intact}

    def unchanged(self, key: str, model: type[JobReport]) -> JobReport | None:
        """The published manifest, if it has this key and its files are intact."""
        self._recover()  # a retry may follow a try that failed halfway
        manifest = self.output.read_manifest()
        if manifest is None or manifest.key != key or len(self.intact_files()) < len(manifest.outputs):
            return None
        return model.model_validate(manifest.model_dump())

    def publish(self, write: Callable[[Staging], JobReport]) -> JobReport:
        """Replace the output by the files that `write` stages, and store its report as the manifest."""
        self._recover()
        staging = Staging(self.output)
        try:
            report = write(staging)
            before = {file.path: file for file in old.outputs} if (old := self.output.read_manifest()) else {}
            report = report.model_copy(update={"warnings": report.warnings + self._removals(before, report.outputs)})
            self.check_locks()
        except BaseException:
            staging.abort()
            raise
        self._swap.begin(staging.journal(before, report))
        self._remember_versions(report.outputs)
        return report

    def publish_files(self, files: dict[str, NewFile], report: JobReport, config: JobConfig) -> tuple[JobReport, bool]:
        """Write only the files whose keys have changed. Gives the whole report, and whether none had to be written."""
        report = report.model_copy(update={"file_keys": {path: file.key for path, file in files.items()}})
        kept = None if config.force else self.unchanged(report.key, Report)

        def write(staging: Staging) -> JobReport:
            earlier = None if config.force else self.output.read_manifest()
            intact = self.intact_files() if earlier else {}

            def stage(path: str) -> None:
                file = files[path]
                is_same = earlier and earlier.file_keys.get(path) == file.key and not file.is_never_absent
                if is_same and path in intact and staging.keep(intact[path]):
                    return
                if not (file.final and staging.take_over(path, *file.final)):
                    with staging.create(path, file.is_never_absent) as writer:
                        file.write(writer.write)

            progress.begin("Publishing", sum(file.size_bytes for file in files.values()))
            list(map_in_order(stage, files, config.workers or usable_cores()))
            return report.model_copy(update={"outputs": staging.outputs})

        published = report.model_copy(update={"outputs": kept.outputs}) if kept else self.publish(write)
        self._renew_versions({path: file.final for path, file in files.items() if file.final})
        return published, kept is not None

    def _renew_versions(self, finals: dict[str, tuple[Stage, Receipt, str]]) -> None:
        if storage.is_local(self.output.folder):
            versions = {info.version for info in storage.stat_many(map(self.output.uri, finals)).values()}
            for stage, receipt, _ in {final[1].key: final for final in finals.values()}.values():
                stage.renew_versions(receipt, versions)

    def withdraw(self) -> None:
        """Remove what the manifest lists. If that is cut short, doing it again finishes it."""
        manifest = self.output.read_manifest()
        paths = [file.path for file in manifest.outputs] if manifest else []
        self._swap.take_away(paths)
        for uri in (self.output.page_uri, self.output.manifest_uri) if manifest else ():
            storage.remove(uri)
        storage.remove(self._versions_uri)

    def _removals(self, before: dict[str, OutputFile], files: list[OutputFile]) -> list[str]:
        staying = {self.output.rejects_path, *(file.path for file in files)}
        removed = [path for path in before if path not in staying]
        return [f"Removed {name_some(removed)}, which an earlier run wrote and this one does not."] if removed else []

    def _recover(self) -> None:
        if journal := read_stored(self.output.journal_uri, Journal):
            self._swap.resume(journal)
        self._swap.clear_staging()
        for folder in {self.output.control_folder, self.output.work_folder}:
            storage.remove_unfinished(folder)

    @property
    def _versions_uri(self) -> str:
        return storage.join(self.output.control_folder, "published.json")

    def _versions(self, files: list[OutputFile]) -> dict[str, str]:
        infos = storage.stat_many(self.output.uri(file.path) for file in files)
        found = ((file, infos.get(self.output.uri(file.path))) for file in files)
        return {
            file.path: f"{file.path} {file.sha256 or key_of(file.pieces)} {info.version}"
            for file, info in found
            if info
        }

    def _remember_versions(self, files: list[OutputFile]) -> None:
        write_memo(self._versions_uri, _Memo(versions=list(self._versions(files).values())))
