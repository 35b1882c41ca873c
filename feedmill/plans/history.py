"""A planned job's folder: a new folder for each run, `latest`, and pruning.

`nights.json` lists the folders that are ours. A run is entered before it writes and marked once it has succeeded, and
only then does `latest` move. All of that happens under the job's lock.
"""

import datetime
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import itemgetter
from typing import Literal

from feedmill.core import storage
from feedmill.core.errors import BusyError
from feedmill.core.job import JobConfig
from feedmill.core.publish.latest import LATEST, LEDGER, Latest, follow_latest
from feedmill.core.publish.outputs import HIDDEN_FOLDER, Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import FORMAT_VERSION, RelativePath, read_stored
from feedmill.core.settings import Model
from feedmill.core.storage import locks
from feedmill.jobs import JOBS

PIN = "PINNED"

Status = Literal["unfinished", "ok", "pruned"]


class Run(Model):
    folder: RelativePath
    date: datetime.date
    job: str
    name: str
    """Of its output in that folder."""
    page_name: str
    status: Status = "unfinished"
    ids: int = 0
    """How many ids the job's nights had given out after it."""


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

    def _mark(self, run: Run, **changes: object) -> None:
        self._runs = [each.model_copy(update=changes) if each.folder == run.folder else each for each in self._runs]
        self._store(LEDGER, Ledger(runs=self._runs))

    def _output_of(self, run: Run) -> Output:
        return JOBS[run.job].output_type(self._uri(run.folder), run.name, run.page_name)

    def good_folder(self, date: datetime.date) -> str | None:
        good = (run for run in reversed(self._runs) if (run.date, run.status) == (date, "ok"))
        return next((self._uri(run.folder) for run in good), None)

    def new_folder(self, date: datetime.date) -> str:
        listing = storage.list_folder(self.folder)
        present = map(storage.name, listing.folders + [file.uri for file in listing.files])
        taken = {*present, *(run.folder for run in self._runs)}
        names = (f"{date}.{number}" if number > 1 else str(date) for number in itertools.count(1))
        return self._uri(next(name for name in names if name not in taken))

    def check_history(self, job: str, config: JobConfig) -> None:
        ids, folder = max(((run.ids, run.folder) for run in reversed(self._runs)), key=itemgetter(0), default=(0, ""))
        JOBS[job].check_history(config, ids, self._uri(folder), follow_latest(self._uri(LATEST)))

    def begin(self, date: datetime.date, job: str, output: Output) -> Run:
        run = Run(folder=storage.name(output.folder), date=date, job=job, name=output.name, page_name=output.page_name)
        self._runs = [*self._runs, run]
        self._store(LEDGER, Ledger(runs=self._runs))
        return run

    def succeed(self, run: Run, ids: int) -> bool:
        """Whether `latest` has moved to it."""
        self._mark(run, status="ok", ids=ids)
        if (latest := read_stored(self._uri(LATEST), Latest)) and latest.date > run.date:
            return False
        self._store(LATEST, Latest(date=run.date, folder=run.folder, path=self._uri(run.folder)))
        return True

    def in_use(self, folder: str) -> AbstractContextManager[object]:
        """Keeps other runs from pruning it."""
        output = next(self._output_of(run) for run in self._runs if self._uri(run.folder) == folder)
        return locks.held(output.lock_uri, output.folder)

    def first_kept(self, keep: int | None) -> datetime.date:
        good = {
            run.date for run in self._runs if run.status == "ok" and storage.stat(self._output_of(run).manifest_uri)
        }
        return sorted(good)[-keep] if keep and len(good) >= keep else datetime.date.min

    def prune(self, first_kept: datetime.date, own: Run) -> list[str]:
        """Remove the nights before that date, and what failed runs left without a report."""
        latest, removed = read_stored(self._uri(LATEST), Latest), []
        # What a link leads to has been moved away by someone who wants it.
        present = {folder for folder in storage.list_folder(self.folder).folders if not storage.is_link(folder)}
        for run in self._runs:
            output = self._output_of(run)
            is_spared = run.folder in (own.folder, latest and latest.folder)
            if is_spared or output.folder not in present:
                continue
            is_litter = run.status == "unfinished" and not storage.stat(output.manifest_uri)
            is_due = run.date < first_kept or is_litter or run.status == "pruned"
            if is_due and not storage.stat(output.uri(PIN)) and self._remove(run) and run.status == "ok":
                removed.append(output.folder)
        for job in {run.job for run in self._runs if first_kept > datetime.date.min}:
            JOBS[job].prune_shared(self.folder)
        return removed

    def _remove(self, run: Run) -> bool:
        output = self._output_of(run)
        try:
            with Publisher(output, job=None) as publisher:  # a planned tokenize may have handed over to merge
                self._mark(run, status="pruned")
                publisher.withdraw()
        except BusyError:
            return False
        for file in storage.list_folder(output.control_folder).files:
            storage.remove(file.uri)
        for folder in (output.control_folder, storage.parent(output.control_folder), output.folder):
            storage.remove_folder_if_empty(folder)
        return True
