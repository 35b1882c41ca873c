"""Local and mounted folders."""

import errno
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from feedmill.core.errors import FeedmillError, MissingFileError, NotReadyError, StorageError, TransientStorageError
from feedmill.core.storage.base import FileInfo, Listing, Ticket

SECOND_NS = 10**9
LARGE_BYTES = 2**20
RELEASED_BEHIND_BYTES = 32 * 2**20
# What a network file system gives while its server is away.
TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN}


def explain(uri: str, error: OSError) -> FeedmillError:
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{uri}: no such file. Check the path.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NotReadyError(f"{uri}: the disk is full. Free some space and run again.")
    if error.errno in TRANSIENT_ERRNOS:
        return TransientStorageError(f"{uri}: {error.strerror}. Check the disk and run again.")
    return StorageError(f"{uri}: {error.strerror or error}. Check the path and its permissions.")


def _describe(path: str, status: os.stat_result) -> FileInfo:
    # Change times come from a clock that ticks every few milliseconds, or on some disks every second or two.
    tick_ns = SECOND_NS // 20 if status.st_ctime_ns % SECOND_NS else 2 * SECOND_NS
    version = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
    return FileInfo(path, status.st_size, version, time.time_ns() - status.st_ctime_ns > tick_ns, status.st_ctime_ns)


def release_cache(file: BinaryIO, moved_bytes: int) -> None:
    """Let go of the pages behind a large transfer, and start writing the new ones out.

    Reusing a few pages is several times faster than filling the page cache, above all in a virtual machine.
    """
    if moved_bytes >= LARGE_BYTES and hasattr(os, "posix_fadvise"):
        end = file.tell()
        start = max(0, end - RELEASED_BEHIND_BYTES)
        os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def sync_folder(path: str | Path) -> None:
    """Make the names in a folder survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


class LocalUpload:
    version = ""

    def __init__(self, scratch: Path, durable: bool) -> None:
        make_folder(scratch.parent)
        self._scratch, self._durable = scratch, durable
        self._file = scratch.open("wb")

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        if self._durable:  # a work file is about to be read back
            release_cache(self._file, len(data))

    def finish(self) -> Ticket:
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())
        self._file.close()
        return []

    def abort(self) -> None:
        self._scratch.unlink(missing_ok=True)
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()


class LocalBackend:
    def stat(self, uri: str) -> FileInfo | None:
        try:
            status = os.stat(uri)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _describe(uri, status) if stat.S_ISREG(status.st_mode) else None

    def list_folder(self, uri: str) -> Listing:
        listing = Listing([], [])
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(uri) as entries:
            for entry in entries:
                if entry.is_dir():
                    listing.folders.append(entry.path)
                elif info := self.stat(entry.path):
                    listing.files.append(info)
                elif entry.is_symlink():
                    # Listed, so that a link to a lost input fails when it is read instead of going unnoticed.
                    listing.files.append(_describe(entry.path, entry.stat(follow_symlinks=False)))
        return listing

    def open(self, uri: str) -> BinaryIO:
        return open(uri, "rb", buffering=0)

    def read_bytes(self, uri: str) -> bytes:
        return Path(uri).read_bytes()

    def begin(self, uri: str, scratch: str, durable: bool) -> LocalUpload:
        return LocalUpload(Path(scratch), durable)

    def commit(self, uri: str, scratch: str, ticket: Ticket) -> None:
        make_folder(Path(uri).parent)
        os.replace(scratch, uri)

    def abandon_uploads(self, prefix: str, exact: bool) -> None:
        """An unfinished local upload is an ordinary file, which its folder's owner removes."""

    def remove(self, uri: str) -> None:
        Path(uri).unlink(missing_ok=True)
