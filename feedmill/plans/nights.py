"""A planned job's folder: a new folder for each run, `latest`, and pruning.

`nights.json` lists the folders that are ours. A run is entered before it writes and marked once it has succeeded, and
only then does `latest` move. All of that happens under the job's lock.
"""

import datetime
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from feedmill import locks, storage
from feedmill.config import Model
from feedmill.errors import BusyError, InputError
from feedmill.latest import LATEST, Latest
from feedmill.manifest import FORMAT_VERSION, RelativePath, read_stored
from feedmill.outputs import HIDDEN_FOLDER, Output
from feedmill.publishing import Publisher
from feedmill.records.config import MAP_FILE

LEDGER, PIN = "nights.json", "PINNED"

Status = Literal["unfinished", "ok", "pruned"]


class Run(Model):
    folder: RelativePath
    date: datetime.date
    job: str
    name: str
    """Of its output in that folder."""
    page_name: str
    status: Status = "unfinished"


class Ledger(Model):
    format_version: int = FORMAT_VERSION
    runs: list[Run] = []
    """In the order in which they began. A pruned one stays, so that its folder's name is never used again."""


class Nights:
    def __init__(self, folder: str, lock: locks.Lock | None = None) -> None:
        """Without the lock, it can only be read."""
        self.folder, self._lock = folder, lock
        self._runs = (read_stored(self._uri(LEDGER), Ledger) or Ledger()).runs

    @classmethod
    @contextmanager
    def locked(cls, folder: str) -> Iterator["Nights"]:
        with locks.held(storage.join(folder, HIDDEN_FOLDER, "nights-lock"), folder) as lock:
            yield cls(folder, lock)

    def _uri(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def _store(self, name: str, model: Model) -> None:
        assert self._lock
        self._lock.check()
        storage.write_bytes(self._uri(name), f"{model.model_dump_json(indent=1)}\n".encode(), self._uri(HIDDEN_FOLDER))

    def _mark(self, run: Run, status: Status) -> None:
        self._runs = [
            each.model_copy(update={"status": status}) if each.folder == run.folder else each for each in self._runs
        ]
        self._store(LEDGER, Ledger(runs=self._runs))

    def _output_of(self, run: Run) -> Output:
        return Output(self._uri(run.folder), run.name, run.page_name)

    def good_folder(self, date: datetime.date) -> str | None:
        return next(
            (self._uri(run.folder) for run in reversed(self._runs) if (run.date, run.status) == (date, "ok")), None
        )

    def new_folder(self, date: datetime.date) -> str:
        listing = storage.list_folder(self.folder)
        taken = {run.folder for run in self._runs} | set(
            map(storage.name, listing.folders + [f.uri for f in listing.files])
        )
        names = (f"{date}.{number}" if number > 1 else str(date) for number in itertools.count(1))
        return self._uri(next(name for name in names if name not in taken))

    def begin(self, date: datetime.date, job: str, output: Output) -> Run:
        has_given_ids = any((run.job, run.status) == ("records", "ok") for run in self._runs)
        if job == "records" and has_given_ids and not storage.stat(self._uri(MAP_FILE)):
            raise InputError(
                f"{self._uri(MAP_FILE)} is missing, so values would get new ids. "
                f"Copy it back from the last good run that {LEDGER} lists."
            )
        run = Run(folder=storage.name(output.folder), date=date, job=job, name=output.name, page_name=output.page_name)
        self._runs = [*self._runs, run]
        self._store(LEDGER, Ledger(runs=self._runs))
        return run

    def succeed(self, run: Run) -> bool:
        """Whether `latest` has moved to it."""
        self._mark(run, "ok")
        if (latest := read_stored(self._uri(LATEST), Latest)) and latest.date > run.date:
            return False
        self._store(LATEST, Latest(date=run.date, folder=run.folder, path=self._uri(run.folder)))
        return True

    def in_use(self, folder: str) -> AbstractContextManager[object]:
        """Keeps other runs from pruning it."""
        output = next(self._output_of(run) for run in self._runs if self._uri(run.folder) == folder)
        return locks.held(output.lock_uri, output.folder)

    def prune(self, keep: int | None, own: Run) -> list[str]:
        """Remove the nights before the last `keep` good ones, and what failed runs left without a report."""
        latest, removed = read_stored(self._uri(LATEST), Latest), []
        good = sorted({run.date for run in self._runs if run.status == "ok"})
        first_kept = good[-keep] if keep and len(good) >= keep else datetime.date.min
        present = set(storage.list_folder(self.folder).folders)
        for run in self._runs:
            output = self._output_of(run)
            is_spared = run.folder in (own.folder, latest and latest.folder)
            if is_spared or output.folder not in present:
                continue
            is_litter = run.status == "unfinished" and not storage.stat(output.manifest_uri)
            is_due = run.date < first_kept or is_litter or run.status == "pruned"
            if is_due and not storage.stat(output.uri(PIN)) and self._remove(run) and run.status == "ok":
                removed.append(output.folder)
        return removed

    def _remove(self, run: Run) -> bool:
        output = self._output_of(run)
        try:
            with Publisher(output, run.job) as publisher:
                self._mark(run, "pruned")
                publisher.withdraw()
        except BusyError:
            return False
        storage.remove(output.lock_uri)
        for folder in (output.control_folder, storage.parent(output.control_folder), output.folder):
            storage.remove_folder_if_empty(folder)
        return True
