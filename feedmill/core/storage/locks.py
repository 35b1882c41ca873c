"""One writer at a time: `flock` on a local disk, a lease on S3.

A lease is a small object that is created only if absent and rewritten only if unchanged. Its holder rewrites
it every few seconds; one that the server has not seen rewritten for `LEASE_SECONDS` may be taken over.
"""

import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Protocol

from feedmill.core import storage
from feedmill.core.errors import BusyError, ConfigError, FeedmillError, NotReadyError
from feedmill.core.storage.local import make_folder

LEASE_SECONDS = 30.0
RENEWALS_PER_LEASE = 6
WAITING_POLL_SECONDS = 0.5
MOST_TRIES = 10


class Lock(Protocol):
    def check(self) -> None:
        """Fail unless the lock is still ours."""

    def release(self) -> None: ...

    def lent(self) -> "Lock":
        """For a worker on another machine, which can only check it."""


@dataclass(frozen=True)
class _Lent:
    uri: str
    owner: bytes
    guarded: str

    def check(self) -> None:
        if not (storage.read_if_present(self.uri) or b"").startswith(self.owner):
            raise _lost(self.guarded)

    def release(self) -> None:
        """That is for its holder."""

    def lent(self) -> Lock:
        return self


def acquire(uri: str, guarded: str) -> Lock:
    """Take the lock at `uri`, or refuse in the name of `guarded` if a live run holds it."""
    return Lease(uri, guarded) if storage.is_s3(uri) else FileLock(uri, guarded)


@contextmanager
def held(uri: str, guarded: str, waits: bool = False) -> Iterator[Lock]:
    """With `waits`, for as long as a live run holds it."""
    lock = None
    while lock is None:
        try:
            lock = acquire(uri, guarded)
        except BusyError:
            if not waits:
                raise
            time.sleep(WAITING_POLL_SECONDS)
    try:
        yield lock
    finally:
        lock.release()


def _busy(guarded: str) -> BusyError:
    return BusyError(f"{guarded}: another run is writing here. Wait for it to end, then run again.")


def _lost(guarded: str) -> NotReadyError:
    return NotReadyError(f"{guarded}: this run lost its lock, so it publishes nothing. Run again.")


class FileLock:
    def __init__(self, path: str, guarded: str) -> None:
        self._path, self._guarded = Path(path), guarded
        self._owner = uuid.uuid4().hex.encode()
        with storage.backend(guarded):
            make_folder(self._path.parent)
            self._file = self._path.open("ab")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise _busy(guarded) from None
            self._file.truncate(0)  # so the workers of a dead holder see that they have lost it
        self._taken = storage.stat(path)

    def lent(self) -> Lock:
        self.check()
        with storage.backend(self._guarded):
            self._file.write(self._owner)
            self._file.flush()
        self._taken = storage.stat(str(self._path))
        return _Lent(str(self._path), self._owner, self._guarded)

    def check(self) -> None:
        # Once the file is deleted, another run can lock a new one of the same name.
        now = storage.stat(str(self._path))
        if not (now and self._taken and now.version == self._taken.version):
            raise _lost(self._guarded)

    def release(self) -> None:
        self._file.close()


class Lease:
    def __init__(self, uri: str, guarded: str) -> None:
        self._uri, self._guarded = uri, guarded
        self._owner = uuid.uuid4().hex.encode()
        self._etag: str | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._take()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def _take(self) -> None:
        from feedmill.core.storage import conditions

        for _ in range(MOST_TRIES):
            if self._write():
                break
            self._etag = self._wait_for_expiry()
            time.sleep(0 if self._etag else WAITING_POLL_SECONDS)
        else:
            raise _busy(self._guarded)
        try:
            with storage.backend(self._guarded):
                conditions.prove(self._uri, self._owner)
            self.check()
        except ConfigError:
            storage.remove(self._uri)
            raise

    def _write(self) -> bool:
        from feedmill.core.storage import conditions

        # New content each time gives a new ETag, by which others see that we live.
        body = self._owner + uuid.uuid4().hex.encode()
        with storage.backend(self._guarded):
            if etag := conditions.put_if(self._uri, body, self._etag):
                self._etag = etag
                return True
        # The refusal may be of a repeated request whose first try was stored, though its answer was lost.
        info = storage.stat(self._uri)
        if not (info and (storage.read_if_present(self._uri) or b"").startswith(self._owner)):
            return False
        if info.version == self._etag:
            raise conditions.unsupported(self._uri)
        self._etag = info.version
        return True

    def _wait_for_expiry(self) -> str | None:
        """The ETag of a lease whose holder is dead, or None if it was given up."""
        from feedmill.core.storage import s3

        first_seen, deadline = None, time.monotonic() + LEASE_SECONDS
        while True:
            with storage.backend(self._guarded):
                try:
                    head = s3.call("head_object", self._uri)
                except FileNotFoundError:
                    return None
            first_seen = first_seen or head["ETag"]
            if head["ETag"] != first_seen:
                raise _busy(self._guarded)
            # Both times are the server's, so our clock does not matter.
            now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])
            if (now - head["LastModified"]).total_seconds() > LEASE_SECONDS or time.monotonic() > deadline:
                return str(first_seen)
            time.sleep(LEASE_SECONDS / RENEWALS_PER_LEASE / 4)

    def _keep_alive(self) -> None:
        while not self._released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(FeedmillError):  # the run's own check, before its next step, reports it
                self.check()

    def check(self) -> None:
        with self._renewing:
            if self._released.is_set() or not self._write():
                raise _lost(self._guarded)

    def lent(self) -> Lock:
        return _Lent(self._uri, self._owner, self._guarded)

    def release(self) -> None:
        with self._renewing, suppress(FeedmillError):  # a lease that is left behind expires
            self._released.set()
            if self._write():
                storage.remove(self._uri)
