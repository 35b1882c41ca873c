"""Replacing an output's files so that no reader ever sees files of two runs together.

1. New files are finished out of sight: locally in a hidden folder, on S3 as uploads that are not completed.
2. A journal beside the manifest lists the old files and the new ones.
3. The old manifest goes, then the old files, blends and indexes first. The journal is rewritten to say so.
4. The new files come in, those last, then the manifest. The journal goes.

Locally, a subfolder that holds only our files goes and comes as a whole, by a rename. Every step can be repeated,
so whoever takes the lock next finishes an open journal. Only files that a manifest or journal lists are removed.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from pydantic import SerializeAsAny

from feedmill import storage
from feedmill.config import Model
from feedmill.errors import FeedmillError, MissingFileError
from feedmill.manifest import FORMAT_VERSION, OutputFile, RelativePath, Report
from feedmill.outputs import Output
from feedmill.receipts import Receipt, Stage

POINTERS = ((".idx",), (".blend.json", ".blend.txt"))


class Journal(Model):
    format_version: int = FORMAT_VERSION
    old: list[RelativePath]
    new: dict[RelativePath, storage.Ticket]
    never_absent: dict[RelativePath, storage.Ticket] = {}
    """New files that replace the old ones in one step."""
    manifest: SerializeAsAny[Report]
    cleared: bool = False
    """True once the old files are gone: from then on, whatever has a new file's name is that new file."""


class Staging:
    """A run's new files, which no reader sees yet."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._writers: list[storage.Writer] = []
        self._joined: list[str] = []
        self._finished: list[OutputFile] = []
        self._new: dict[str, storage.Ticket] = {}
        self._never_absent: dict[str, storage.Ticket] = {}

    @property
    def outputs(self) -> list[OutputFile]:
        return sorted(self._finished, key=lambda file: file.path)

    @contextmanager
    def create(self, path: str, is_never_absent: bool = False) -> Iterator[storage.Writer]:
        uri = self._output.uri(path)
        storage.abandon_uploads(uri, exact=True)
        self._writers.append(
            writer := storage.Writer(uri, self._output.scratch_uri(path), hashlib.sha256(), durable=True)
        )
        yield writer
        (self._never_absent if is_never_absent else self._new)[path] = writer.finish()
        self._finished.append(OutputFile(path=path, size_bytes=writer.size_bytes, sha256=writer.digest))

    def join(self, file: OutputFile, sources: list[storage.FileInfo]) -> None:
        """Have the server make the file of these."""
        storage.abandon_uploads(uri := self._output.uri(file.path), exact=True)
        self._joined.append(uri)
        self._new[file.path] = storage.join_on_server(uri, sources, self._output.scratch_uri(file.path))
        self._finished.append(file)

    def adopt(self, file: OutputFile) -> None:
        """List a file that is in its place already, under a name that no other content ever has."""
        self._finished.append(file)

    def _link(self, file: OutputFile, source: str) -> bool:
        """Make the file a second name of this one, if one local disk has both."""
        scratch = self._output.scratch_uri(file.path)
        if not (storage.is_local(source) and storage.is_local(scratch) and storage.link(source, scratch)):
            return False
        self._new[file.path] = []
        self._finished.append(file)
        return True

    def take_over(self, path: str, stage: Stage, receipt: Receipt, role: str, keeps_source: bool = True) -> bool:
        """Make a final work file this file without reading it, if the storage can."""
        (source,) = stage.describe([receipt], role)
        file = OutputFile(path=path, size_bytes=source.size_bytes, sha256=receipt.files[role].content_hash)
        if storage.is_worth_joining(self._output.uri(path), [source]):
            self.join(file, [source])
            return True
        if keeps_source:
            return self._link(file, source.uri)
        storage.rename(source.uri, self._output.scratch_uri(path))
        self._new[path] = []
        self._finished.append(file)
        return True

    def keep(self, file: OutputFile) -> bool:
        """Take over a published file without writing it again, if the storage can. On S3 it stays where it is."""
        if not storage.is_s3(self._output.folder):
            return self._link(file, self._output.uri(file.path))
        self.adopt(file)
        return True

    def journal(self, published: Iterable[str], manifest: Report) -> Journal:
        staying = {file.path for file in self._finished} - self._new.keys()
        old = [path for path in published if path not in staying]
        return Journal(old=old, new=self._new, never_absent=self._never_absent, manifest=manifest)

    def abort(self) -> None:
        for writer in self._writers:
            with suppress(FeedmillError):  # the error that got us here matters more
                writer.abort()
        for uri in self._joined:
            with suppress(FeedmillError):
                storage.abandon_uploads(uri, exact=True)


def _pointers_last(path: str) -> tuple[int, str]:
    """A file that leads a reader to others comes in after them, and goes before them."""
    return next((rank for rank, endings in enumerate(POINTERS, 1) if path.endswith(endings)), 0), path


def _by_subfolder(paths: Iterable[str]) -> dict[str, set[str]]:
    folders: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths if "/" in path):
        folders.setdefault(folder, set()).add(name)
    return folders


class Swap:
    def __init__(self, output: Output, check_locks: Callable[[], None]) -> None:
        self._output, self._check_locks = output, check_locks

    def begin(self, journal: Journal) -> None:
        self._store(self._output.journal_uri, journal)
        self._carry_out(journal)

    def resume(self, journal: Journal) -> None:
        try:
            self._carry_out(journal)
        except MissingFileError:
            # The staged files are gone, so nothing whole can come of it: leave the output absent.
            listed = [file.path for file in journal.manifest.outputs if file.path not in journal.never_absent]
            self._remove([*journal.old, *listed])
            storage.remove(self._output.journal_uri)

    def clear_staging(self) -> None:
        """Everything in there is ours: unfinished files, and old folders that were taken out of sight."""
        storage.remove_local_tree(self._output.staging_folder)

    def take_away(self, paths: list[str]) -> None:
        self._hide_folders(paths)
        self._remove(paths)
        self._remove_emptied_folders(paths)
        self.clear_staging()

    def _carry_out(self, journal: Journal) -> None:
        output = self._output
        if not journal.cleared:
            self._check_locks()
            storage.remove(output.page_uri)
            storage.remove(output.manifest_uri)
            self._hide_folders(journal.old)
            self._remove([*journal.old, *journal.new])
            self._store(output.journal_uri, journal.model_copy(update={"cleared": True}))
        listed = {file.path: file for file in journal.manifest.outputs}
        for path, ticket in journal.never_absent.items():
            self._bring_in(listed[path], ticket)
        self._bring_in_folders(journal)
        for path in sorted(journal.new, key=_pointers_last):
            if not storage.stat(output.uri(path)):
                self._bring_in(listed[path], journal.new[path])
        self._remove_emptied_folders(journal.old)
        self._store(output.manifest_uri, journal.manifest, indent=1)
        storage.remove(output.journal_uri)
        self.clear_staging()

    def _bring_in(self, file: OutputFile, ticket: storage.Ticket) -> None:
        self._check_locks()
        try:
            storage.commit(self._output.uri(file.path), self._output.scratch_uri(file.path), ticket)
        except MissingFileError:
            if file.problem(self._output.folder):  # or else an earlier try has brought it in
                raise

    def _hide_folders(self, old: list[str]) -> None:
        for folder, names in _by_subfolder(old).items():
            if (present := storage.local_entries(self._output.uri(folder))) is not None and present <= names:
                storage.rename(self._output.uri(folder), storage.join(self._output.staging_folder, "old", folder))

    def _bring_in_folders(self, journal: Journal) -> None:
        output = self._output
        for folder, names in _by_subfolder(journal.new).items():
            if (
                storage.is_s3(output.folder)
                or storage.local_entries(output.uri(folder))
                or storage.is_link(output.uri(folder))
            ):
                continue
            gathered = storage.join(output.staging_folder, "new", folder)
            for name in names - (storage.local_entries(gathered) or set()):
                storage.rename(output.scratch_uri(f"{folder}/{name}"), storage.join(gathered, name))
            self._check_locks()
            storage.rename(gathered, output.uri(folder))

    def _remove(self, paths: list[str]) -> None:
        for path in sorted(set(paths), key=_pointers_last, reverse=True):
            self._check_locks()
            storage.remove(self._output.uri(path))

    def _remove_emptied_folders(self, paths: list[str]) -> None:
        for folder in sorted({str(parent) for path in paths for parent in PurePath(path).parents[:-1]}, reverse=True):
            storage.remove_folder_if_empty(self._output.uri(folder))

    def _store(self, uri: str, record: Model, indent: int | None = None) -> None:
        text = json.dumps(record.model_dump(mode="json"), indent=indent)
        self._check_locks()
        storage.write_bytes(uri, f"{text}\n".encode(), self._output.staging_folder)
