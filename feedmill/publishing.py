"""Replacing an output so that no reader ever sees files of two runs together.

1. New files are finished out of sight: locally in a hidden folder, on S3 as uploads that are not completed.
2. A journal beside the manifest lists the old files and the new ones.
3. The old manifest goes, then the old files, indexes first. The journal is rewritten to say so.
4. The new files come in, indexes last, then the manifest. The journal goes.

Whoever takes the lock next finishes an open journal. Only files that a manifest or journal lists are removed.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from feedmill import locks, storage
from feedmill.config import Model
from feedmill.errors import ConfigError, FeedmillError, MissingFileError
from feedmill.inputs import name_some
from feedmill.manifest import FORMAT_VERSION, DamagedRecordError, OutputFile, RelativePath, Report, read_stored

MANIFEST_SUFFIX, JOURNAL_SUFFIX, REJECTS_SUFFIX = ".manifest.json", ".journal.json", ".rejects.jsonl"
HIDDEN_FOLDER = ".feedmill"
WORK_ENTRIES = ("subsets", "tokenizer", "work-lock", "rejects-of-failed-run.jsonl")
_SIDE_FILE = re.compile(r"(.+)\.[a-z]+\.jsonl?")

JobReport = TypeVar("JobReport", bound=Report)


@dataclass(frozen=True)
class Output:
    """The files in `folder` that one job writes under `name`."""

    folder: str
    name: str
    work_dir: str | None = None

    @classmethod
    def at_prefix(cls, prefix: str, work_dir: str | None = None) -> Self:
        return cls(storage.parent(prefix), storage.name(prefix), work_dir)

    @property
    def prefix(self) -> str:
        return self.uri(self.name)

    @property
    def manifest_uri(self) -> str:
        return self.prefix + MANIFEST_SUFFIX

    @property
    def journal_uri(self) -> str:
        return self.prefix + JOURNAL_SUFFIX

    @property
    def rejects_path(self) -> str:
        return self.name + REJECTS_SUFFIX

    @property
    def control_folder(self) -> str:
        """Holds the lock and the unfinished files, which must lie on the output's own storage."""
        return storage.join(self.folder, HIDDEN_FOLDER, self.name)

    @property
    def staging_folder(self) -> str:
        return storage.join(self.control_folder, "staging")

    @property
    def work_folder(self) -> str:
        return storage.join(self.work_dir, self.name) if self.work_dir else self.control_folder

    def uri(self, path: str) -> str:
        return storage.join(self.folder, path)

    def scratch_uri(self, path: str) -> str:
        return storage.join(self.staging_folder, f"{hashlib.sha256(path.encode()).hexdigest()[:32]}.part")

    def is_ours(self, uri: str) -> bool:
        """Whether a file that could pass for input was written by feedmill, for this output or a neighbour."""
        if any(f"{uri}/".startswith(storage.join(self.work_folder, entry, "")) for entry in WORK_ENTRIES):
            return True
        if uri == self.journal_uri or (uri.startswith(self.prefix) and uri.endswith((".bin", ".idx"))):
            return True
        side_file = _SIDE_FILE.fullmatch(uri)
        with suppress(DamagedRecordError):
            if side_file and (manifest := (owner := Output.at_prefix(side_file[1])).read_manifest()):
                return uri in (owner.manifest_uri, *(owner.uri(file.path) for file in manifest.outputs))
        return False

    def read_manifest(self) -> Report | None:
        manifest = read_stored(self.manifest_uri, Report)
        if manifest and manifest.name != self.name:
            raise DamagedRecordError(f"{self.manifest_uri} is a copy that describes {manifest.name}. Remove it.")
        return manifest


def outputs_in(folder: str) -> list[Output]:
    """The outputs that have a manifest or an open journal in `folder`."""
    uris = [file.uri for file in storage.list_folder(folder).files]
    suffixes = (MANIFEST_SUFFIX, JOURNAL_SUFFIX)
    prefixes = {uri.removesuffix(suffix) for uri in uris for suffix in suffixes if uri.endswith(suffix)}
    return [Output.at_prefix(prefix) for prefix in sorted(prefixes)]


def outputs_near(uris: Collection[str]) -> list[Output]:
    """The outputs that, going by their prefix, any of these files could be part of."""
    outputs = [output for folder in sorted(set(map(storage.parent, uris))) for output in outputs_in(folder)]
    return [
        output for output in outputs if any(uri.startswith((f"{output.prefix}_", f"{output.prefix}.")) for uri in uris)
    ]


class Journal(Model):
    format_version: int = FORMAT_VERSION
    old: list[RelativePath]
    new: dict[RelativePath, storage.Ticket]
    manifest: dict[str, Any]
    cleared: bool = False
    """True once the old files are gone: from then on, whatever has a new file's name is that new file."""


def _indexes_last(path: str) -> tuple[bool, str]:
    return path.endswith(".idx"), path


class Staging:
    """A run's new files, which no reader sees yet."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._open: dict[str, storage.Writer] = {}
        self.tickets: dict[str, storage.Ticket] = {}
        self._finished: list[OutputFile] = []

    @property
    def outputs(self) -> list[OutputFile]:
        return sorted(self._finished, key=lambda file: file.path)

    @contextmanager
    def create(self, path: str) -> Iterator[storage.Writer]:
        uri = self._output.uri(path)
        storage.abandon_uploads(uri, exact=True)
        writer = storage.Writer(uri, self._output.scratch_uri(path), hashlib.sha256(), durable=True)
        self._open[path] = writer
        yield writer
        self.tickets[path] = writer.finish()
        self._finished.append(OutputFile(path=path, size_bytes=writer.size_bytes, sha256=writer.digest))

    def abort(self) -> None:
        for writer in self._open.values():
            with suppress(FeedmillError):  # the error that got us here matters more
                writer.abort()


class Publisher:
    """The right to write an output and its work folder, until `release`."""

    def __init__(self, output: Output, job: str) -> None:
        self.output = output
        self._locks: list[locks.Lock] = []
        try:
            self._locks.append(locks.acquire(storage.join(output.control_folder, "lock"), output.prefix))
            if output.work_folder != output.control_folder:
                self._locks.append(locks.acquire(storage.join(output.work_folder, "work-lock"), output.work_folder))
            self._recover()
            if (manifest := output.read_manifest()) and manifest.job != job:
                raise ConfigError(f"{output.prefix} holds the output of feedmill {manifest.job}. Choose another.")
        except BaseException:
            self.release()
            raise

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
        if manifest is None or manifest.key != key:
            return None
        seen = storage.read_if_present(self._versions_uri)
        if seen != self._versions(manifest):
            if any(file.problem(self.output.folder) for file in manifest.outputs):
                return None
            self._remember_versions(manifest)
        return model.model_validate(manifest.model_dump())

    def publish(self, write: Callable[[Staging], JobReport]) -> JobReport:
        """Replace the output by the files that `write` stages, and store its report as the manifest."""
        self._recover()
        staging = Staging(self.output)
        try:
            report = write(staging)
            before = {file.path: file for file in previous.outputs} if (previous := self.output.read_manifest()) else {}
            report = report.model_copy(update={"warnings": report.warnings + self._notices(before, staging)})
            journal = Journal(old=list(before), new=staging.tickets, manifest=report.model_dump(mode="json"))
            self.check_locks()
        except BaseException:
            staging.abort()
            raise
        self._store(self.output.journal_uri, journal.model_dump(mode="json"))
        self._carry_out(journal)
        self._remember_versions(report)
        return report

    def _notices(self, before: dict[str, OutputFile], staging: Staging) -> list[str]:
        present = storage.stat_many(self.output.uri(path) for path in staging.tickets)
        replaced = [
            file.path
            for file in staging.outputs
            if file.path.endswith((".bin", ".idx")) and self.output.uri(file.path) in present
            if before.get(file.path) != file
        ]
        removed = [path for path in before if path not in staging.tickets and path != self.output.rejects_path]
        notices = []
        if replaced:
            notices.append(
                f"New content replaces old at {self.output.prefix}. Megatron caches sample indices by path: "
                "clear its data cache before training, or use a new output_prefix."
            )
        if removed:
            notices.append(f"Removed {name_some(removed)}, which an earlier run wrote and this one does not.")
        return notices

    def _recover(self) -> None:
        if journal := read_stored(self.output.journal_uri, Journal):
            try:
                self._carry_out(journal)
            except MissingFileError:
                # The staged files are gone, so nothing whole can come of it: leave the output absent.
                self._remove([*journal.old, *journal.new])
                storage.remove(self.output.journal_uri)
        for file in storage.list_folder(self.output.staging_folder).files:
            if file.uri.endswith(".part"):
                storage.remove(file.uri)

    def _carry_out(self, journal: Journal) -> None:
        if not journal.cleared:
            self.check_locks()
            storage.remove(self.output.manifest_uri)
            self._remove([*journal.old, *journal.new])
            self._store(self.output.journal_uri, journal.model_dump(mode="json") | {"cleared": True})
        for path in sorted(journal.new, key=_indexes_last):
            self.check_locks()
            if not storage.stat(uri := self.output.uri(path)):
                storage.commit(uri, self.output.scratch_uri(path), journal.new[path])
        self._store(self.output.manifest_uri, journal.manifest)
        storage.remove(self.output.journal_uri)

    def _remove(self, paths: list[str]) -> None:
        for path in sorted(set(paths), key=_indexes_last, reverse=True):
            self.check_locks()
            storage.remove(self.output.uri(path))

    def _store(self, uri: str, values: dict[str, Any]) -> None:
        self.check_locks()
        storage.write_bytes(uri, f"{json.dumps(values, indent=1)}\n".encode(), self.output.staging_folder)

    @property
    def _versions_uri(self) -> str:
        return storage.join(self.output.control_folder, "published.json")

    def _versions(self, manifest: Report) -> bytes:
        """While these stay as they were when the files were known to be good, the files need no hashing."""
        infos = storage.stat_many(self.output.uri(file.path) for file in manifest.outputs)
        return json.dumps([manifest.key, sorted((uri, info.version) for uri, info in infos.items())]).encode()

    def _remember_versions(self, manifest: Report) -> None:
        storage.write_bytes(self._versions_uri, self._versions(manifest), self.output.staging_folder)
