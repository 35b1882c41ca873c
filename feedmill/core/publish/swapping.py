"""Replacing an output's files so that no reader ever sees files of two runs together.

1. New files are finished out of sight: locally in a hidden folder, on S3 as uploads that are not completed.
2. A journal beside the manifest lists the old files and the new ones.
3. The old manifest goes, then the old files, first those that point to others. The journal is rewritten to say so.
4. The new files come in, those last, then the manifest. The journal goes.

Locally, a subfolder that holds only our files goes and comes as a whole, by a rename, and folders are synced after each
step. Every step can be repeated, so whoever takes the lock next finishes an open journal. It first proves that the new
files still exist, and otherwise puts the old manifest back.

S3 may refuse to complete an upload, and by then the old files are gone. So the server first copies them out of sight,
and they come back after any refusal.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from pathlib import PurePath

from feedmill.core import storage
from feedmill.core.errors import FeedmillError, MissingFileError, NotReadyError, StorageError
from feedmill.core.publish import ownership
from feedmill.core.publish.outputs import Journal, Output
from feedmill.core.report.manifest import OutputFile, read_stored
from feedmill.core.settings import Model
from feedmill.core.work.workers import REQUESTS_AT_ONCE, map_in_order, overlapping

COPIES_AT_ONCE = 8


def _by_subfolder(paths: Iterable[str]) -> dict[str, set[str]]:
    folders: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths if "/" in path):
        folders.setdefault(folder, set()).add(name)
    return folders


class Swap:
    def __init__(self, output: Output, check_locks: Callable[[], None]) -> None:
        self._output, self._check_locks = output, check_locks
        self._copies_old_files = storage.is_s3(output.folder)

    def begin(self, journal: Journal) -> None:
        staged = journal.new | journal.never_absent
        places = overlapping(lambda path: self._staged_place(path, staged[path]), staged, self._output.folder)
        for path in (path for path, place in zip(staged, places, strict=True) if not place):
            raise NotReadyError(f"{self._output.uri(path)} was lost before it could be published. Run again.")
        storage.sync_folders_of(map(self._output.scratch_uri, staged))
        if self._copies_old_files:
            self._copy_old_files(journal)
        self._store(self._output.journal_uri, journal)
        try:
            self._carry_out(journal)
        except StorageError:
            if self._copies_old_files:
                with suppress(FeedmillError):  # the next run does it then
                    self._close(journal)
            raise

    def resume(self, journal: Journal) -> None:
        # With a manifest in place, the swap has either not begun or has ended.
        if not storage.stat(self._output.manifest_uri):
            with suppress(StorageError if self._copies_old_files else MissingFileError):
                if all(self._can_come_in(journal, file) for file in journal.manifest.outputs):
                    self._carry_out(journal)
                    return
        self._close(journal)

    def _close(self, journal: Journal) -> None:
        if not storage.stat(self._output.manifest_uri):
            with suppress(StorageError):  # first, so that no late completion lands among the old files
                self._abandon_uploads(journal)
            self._give_up(read_stored(self._output.journal_uri, Journal) or journal)
        self._abandon_uploads(journal)
        storage.remove(self._output.journal_uri)
        self.clear_staging()

    def _abandon_uploads(self, journal: Journal) -> None:
        for path in journal.new | journal.never_absent:
            storage.abandon_uploads(self._output.uri(path), exact=True)

    def _hidden(self, path: str) -> str:
        return storage.join(self._output.staging_folder, "old", path)

    def _copy_old_files(self, journal: Journal) -> None:
        paths = {self._output.uri(path): path for path in [*journal.old, *journal.never_absent]}

        def copy(file: storage.FileInfo) -> None:
            storage.copy_on_server(file, self._hidden(paths[file.uri]))

        try:
            list(map_in_order(copy, storage.stat_many(paths).values(), COPIES_AT_ONCE))
        except StorageError as error:
            with suppress(FeedmillError):
                self._abandon_uploads(journal)
                self.clear_staging()
            raise StorageError(
                f"{self._output.prefix} stays as it is, since the store would not copy its files aside. Mend that, or "
                f"remove those files if you no longer need them. {error}"
            ) from error

    def _copy_back(self, journal: Journal) -> bool:
        """Whether there were copies."""
        output, folder = self._output, storage.join(self._output.staging_folder, "old")
        copies = {file.uri.removeprefix(f"{folder}/"): file for file in storage.every_file_below(folder)}
        if copies and journal.cleared:
            self._remove(list(journal.new))
            self._store(output.journal_uri, journal.model_copy(update={"cleared": False}))
        for path in sorted(copies, key=lambda path: (path not in journal.never_absent, self._output.order_of(path))):
            if journal.cleared or path in journal.never_absent or not storage.stat(output.uri(path)):
                self._check_locks()
                storage.copy_on_server(copies[path], output.uri(path))
        return bool(copies)

    def _staged_place(self, path: str, ticket: storage.Ticket) -> str | None:
        output = self._output
        if storage.is_s3(output.folder):
            return output.uri(path) if storage.has_upload(output.uri(path), ticket) else None
        return next(filter(storage.stat, [output.scratch_uri(path), self._gathered(path)]), None)

    def _gathered(self, path: str) -> str:
        return storage.join(self._output.staging_folder, "new", path)

    def _can_come_in(self, journal: Journal, file: OutputFile) -> bool:
        ticket = journal.new.get(file.path, journal.never_absent.get(file.path))
        if ticket is None:
            return bool(storage.stat(self._output.uri(file.path)))
        if place := self._staged_place(file.path, ticket):
            return storage.is_s3(place) or file.has_its_hash(place)
        return journal.cleared and not file.problem(self._output.folder)

    def _give_up(self, journal: Journal) -> None:
        """Some new files are lost. The old output comes back if it can, and else none that is only partly there."""
        output = self._output
        is_back = self._copies_old_files and self._copy_back(journal)
        if journal.old_manifest and (is_back or not journal.cleared):
            for folder in _by_subfolder(journal.old):
                if storage.local_entries(hidden := self._hidden(folder)):
                    storage.rename(hidden, output.uri(folder))
            self._store(output.manifest_uri, journal.old_manifest, indent=1)
            return
        if is_back:
            return
        arrived = [file for file in journal.manifest.outputs if not file.problem(output.folder)]
        staying = [file for file in arrived if file.path in journal.never_absent or output.is_lasting(file.path)]
        self._remove([file.path for file in arrived if file not in staying and journal.cleared])
        ownership.remember(output, staying, keeps_others=True)

    def clear_staging(self) -> None:
        """Everything in there is ours: unfinished files, and old folders that were taken out of sight."""
        storage.remove_local_tree(self._output.staging_folder)
        for file in storage.every_file_below(self._output.staging_folder) if self._copies_old_files else ():
            storage.remove(file.uri)

    def remove_manifest(self) -> None:
        for uri in [*self._output.page_places(), self._output.manifest_uri]:
            storage.remove(uri)

    def take_away(self, paths: list[str]) -> None:
        self._hide_folders(paths)
        self._remove(paths)
        self._remove_emptied_folders(paths)
        self.clear_staging()

    def _carry_out(self, journal: Journal) -> None:
        output = self._output
        if not journal.cleared:
            self._check_locks()
            self.remove_manifest()
            self._hide_folders(journal.old)
            self._remove([*journal.old, *journal.new])
            storage.sync_folders_of(map(output.uri, [*journal.old, *_by_subfolder(journal.old)]))
            undoable = journal.old_manifest if self._copies_old_files else None
            self._store(output.journal_uri, journal.model_copy(update={"cleared": True, "old_manifest": undoable}))
        listed = {file.path: file for file in journal.manifest.outputs}
        tickets = journal.new | journal.never_absent

        def bring_in(path: str) -> None:
            if path in journal.never_absent or not storage.stat(output.uri(path)):
                self._bring_in(listed[path], tickets[path])

        self._in_order(bring_in, journal.never_absent)
        self._bring_in_folders(journal)
        self._in_order(bring_in, journal.new)
        self._remove_emptied_folders(journal.old)
        storage.sync_folders_of(map(output.uri, [*journal.new, *journal.never_absent, *_by_subfolder(journal.new)]))
        self._store(output.manifest_uri, journal.manifest, indent=1)
        ownership.remember(output, journal.manifest.outputs)
        storage.remove(output.journal_uri)
        self.clear_staging()

    def _bring_in(self, file: OutputFile, ticket: storage.Ticket) -> None:
        try:
            storage.commit(self._output.uri(file.path), self._output.scratch_uri(file.path), ticket)
        except MissingFileError:
            if file.problem(self._output.folder):  # or else an earlier try has brought it in
                raise

    def _hide_folders(self, old: list[str]) -> None:
        for folder, names in _by_subfolder(old).items():
            if (present := storage.local_entries(self._output.uri(folder))) is not None and present <= names:
                storage.rename(self._output.uri(folder), self._hidden(folder))

    def _bring_in_folders(self, journal: Journal) -> None:
        output = self._output
        for folder, names in _by_subfolder(journal.new).items():
            if (
                storage.is_s3(output.folder)
                or storage.local_entries(output.uri(folder))
                or storage.is_link(output.uri(folder))
            ):
                continue
            gathered = self._gathered(folder)
            for name in names - (storage.local_entries(gathered) or set()):
                storage.rename(output.scratch_uri(f"{folder}/{name}"), storage.join(gathered, name))
            self._check_locks()
            storage.rename(gathered, output.uri(folder))

    def _remove(self, paths: list[str]) -> None:
        self._in_order(lambda path: storage.remove(self._output.uri(path)), paths, reverse=True)

    def _in_order(self, change: Callable[[str], None], paths: Iterable[str], reverse: bool = False) -> None:
        """On S3, files that do not point to each other change together, after one check of the locks."""
        output = self._output
        size = REQUESTS_AT_ONCE if storage.is_s3(output.folder) else 1
        ordered = sorted(map(output.order_of, set(paths)), reverse=reverse)
        for _, of_one_rank in groupby(ordered, itemgetter(0)):
            while batch := [path for _, path in islice(of_one_rank, size)]:
                self._check_locks()
                list(overlapping(change, batch, output.folder))

    def _remove_emptied_folders(self, paths: list[str]) -> None:
        for folder in sorted({str(parent) for path in paths for parent in PurePath(path).parents[:-1]}, reverse=True):
            storage.remove_folder_if_empty(self._output.uri(folder))

    def _store(self, uri: str, record: Model, indent: int | None = None) -> None:
        text = json.dumps(record.model_dump(mode="json"), indent=indent)
        self._check_locks()
        storage.write_bytes(uri, f"{text}\n".encode(), self._output.staging_folder)
