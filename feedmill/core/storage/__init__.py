"""The one door to files, local or on S3. Whatever goes wrong behind it comes out as one of our errors."""

import io
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from typing_extensions import Buffer

from feedmill.core import progress
from feedmill.core.errors import MissingFileError
from feedmill.core.hashing import Hasher
from feedmill.core.storage import local
from feedmill.core.storage.base import Backend, FileInfo, Listing, Ticket
from feedmill.core.storage.paths import absolute, is_local, is_s3, join, name, parent, real, starting_from

__all__ = [
    "FileInfo",
    "Listing",
    "Ticket",
    "absolute",
    "is_local",
    "is_s3",
    "join",
    "name",
    "parent",
    "real",
    "starting_from",
]

Write = Callable[[bytes | memoryview], object]

BLOCK_BYTES = 4 * 2**20
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.part")


@contextmanager
def backend(uri: str) -> Iterator[Backend]:
    """The storage that holds `uri`, with its errors put into our words."""
    if is_s3(uri):
        from feedmill.core.storage import s3

        try:
            yield s3.S3Backend()
        except s3.ERRORS as error:
            raise s3.explain(uri, error) from error
    elif is_local(uri):
        try:
            yield local.LocalBackend()
        except OSError as error:
            raise local.explain(uri, error) from error
    else:
        from feedmill.core.storage import other

        with other.errors_explained(uri):
            yield other.OtherBackend(uri)


def stat(uri: str) -> FileInfo | None:
    """None unless `uri` is a file."""
    with backend(uri) as store:
        return store.stat(uri)


def stat_many(uris: Iterable[str]) -> dict[str, FileInfo]:
    """The files among `uris` that exist. On S3, one listing answers for many neighbours."""
    by_folder = defaultdict(set)
    for uri in uris:
        by_folder[parent(uri)].add(uri)
    found: dict[str, FileInfo] = {}
    for folder, wanted in by_folder.items():
        infos = list_folder(folder).files if is_s3(folder) and len(wanted) > 16 else map(stat, wanted)
        found.update((info.uri, info) for info in infos if info and info.uri in wanted)
    return found


def identity(file: FileInfo) -> str:
    """Equal for all names of one file, be they symbolic or hard links."""
    return file.version if is_local(file.uri) else file.uri


def _sorted(listing: Listing) -> Listing:
    return Listing(sorted(listing.files, key=lambda file: file.uri), sorted(listing.folders))


def list_folder(uri: str) -> Listing:
    """A folder's direct entries, by code point. An absent folder is empty."""
    with backend(uri) as store:
        return _sorted(store.list_folder(uri))


def list_tree(uri: str) -> dict[str, Listing]:
    """`list_folder` of a folder on S3 and of each one below it."""
    from feedmill.core.storage import s3

    with backend(uri):
        return {folder: _sorted(listing) for folder, listing in s3.list_tree(uri).items()}


class _Reader(io.RawIOBase):
    def __init__(self, uri: str, file: BinaryIO) -> None:
        self._uri, self._file = uri, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with backend(self._uri):
            return self._file.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        with backend(self._uri):
            return int(self._file.readinto(buffer))  # type: ignore[attr-defined]

    def close(self) -> None:
        self._file.close()
        super().close()


def open_file(uri: str) -> BinaryIO:
    """On S3 a missing file shows only at the first read, and each read is one request, so read in large blocks."""
    with backend(uri) as store:
        return io.BufferedReader(_Reader(uri, store.open(uri)), 2**16)


def read_blocks(uri: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    with open_file(uri) as file:
        file.seek(start)
        while block := file.read(BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - file.tell())):
            yield block


def read_start(uri: str, size_bytes: int) -> bytes:
    return b"".join(read_blocks(uri, 0, size_bytes))


def read_once(uri: str) -> Iterator[bytes]:
    """The blocks of a file that is not worth a place in the page cache."""
    if is_s3(uri):
        yield from read_blocks(uri)
        return
    with backend(uri) as store, store.open(uri) as file:
        while block := file.read(BLOCK_BYTES):
            local.release_cache(file, len(block))
            yield block


def read_bytes(uri: str) -> bytes:
    with backend(uri) as store:
        return store.read_bytes(uri)


def read_if_present(uri: str) -> bytes | None:
    try:
        return read_bytes(uri)
    except MissingFileError:
        return None


class Writer:
    """A new file that is hashed as it is written.

    A `durable` one survives a power cut once finished, and stays out of sight until `commit`.
    """

    def __init__(self, uri: str, scratch: str, hasher: Hasher | None = None, durable: bool = False) -> None:
        self.uri, self.scratch, self.size_bytes = uri, scratch, 0
        self._hasher = hasher
        with backend(uri) as store:
            self._upload = store.begin(uri, scratch, durable)

    def write(self, data: bytes | memoryview) -> None:
        if not (view := memoryview(data)).nbytes:
            return
        progress.check()
        view = view.cast("B")
        with backend(self.uri):
            self._upload.write(view)
        self.size_bytes += len(view)
        if self._hasher:
            self._hasher.update(view)

    @property
    def digest(self) -> str:
        assert self._hasher
        return self._hasher.hexdigest()

    def version(self) -> str:
        """Of the committed file."""
        return self._upload.version or (info.version if (info := stat(self.uri)) else "")

    def finish(self) -> Ticket:
        with backend(self.uri):
            return self._upload.finish()

    def abort(self) -> None:
        with backend(self.uri):
            self._upload.abort()


class Sink:
    """As much of a file object as Arrow's writers need."""

    closed = False

    def __init__(self, write: Write) -> None:
        self.write = write


def commit(uri: str, scratch: str, ticket: Ticket) -> None:
    with backend(uri) as store:
        store.commit(uri, scratch, ticket)


def has_upload(uri: str, ticket: Ticket) -> bool:
    """Whether S3 still holds this upload, which awaits its commit."""
    from feedmill.core.storage import s3

    with backend(uri):
        return s3.has_upload(uri, ticket)


def sync_folders_of(uris: Iterable[str]) -> None:
    """Make it survive a power cut that these local files have come or gone."""
    for folder in filter(is_local, set(map(parent, uris))):
        with backend(folder):
            local.sync_folder(folder)


@contextmanager
def create(uri: str, hasher: Hasher | None = None, scratch_folder: str | None = None) -> Iterator[Writer]:
    """Write a file that appears whole or not at all."""
    scratch = join(scratch_folder or parent(uri), f"{uuid.uuid4().hex}.part")
    # The files that name a scratch folder are the ones that must outlive a power cut.
    writer = Writer(uri, scratch, hasher, durable=scratch_folder is not None and not is_s3(uri))
    try:
        yield writer
        commit(uri, scratch, writer.finish())
        sync_folders_of([uri] if scratch_folder else [])
    except BaseException:
        writer.abort()
        raise


def write_bytes(uri: str, data: bytes, scratch_folder: str | None = None) -> None:
    with create(uri, scratch_folder=scratch_folder) as writer:
        writer.write(data)


def remove_unfinished(folder: str) -> None:
    """What killed runs left of `create` in a local folder. Only the holder of its lock may."""
    for entry in local_entries(folder) or ():
        if _UNFINISHED.fullmatch(entry):
            remove(join(folder, entry))


def abandon_uploads(prefix: str, exact: bool = False) -> None:
    """Drop what killed runs left half-uploaded at `prefix`. Only the holder of its lock may."""
    with backend(prefix) as store:
        store.abandon_uploads(prefix, exact)


def link(source: str, target: str) -> bool:
    """Give a local file a second name, if its disk can."""
    try:
        local.make_folder(Path(parent(target)))
        os.link(source, target)
    except OSError:
        return False
    return True


def rename(source: str, target: str) -> None:
    """Of a local file or folder."""
    with backend(source) as store:
        store.commit(target, source, [])


def is_worth_joining(target: str, sources: Sequence[FileInfo]) -> bool:
    """Whether `join_on_server` can spare a transfer."""
    if not (is_s3(target) and all(is_s3(source.uri) for source in sources)):
        return False
    from feedmill.core.storage.joining import LEAST_PART_BYTES

    return any(source.size_bytes >= LEAST_PART_BYTES for source in sources)


def join_on_server(target: str, sources: Sequence[FileInfo], scratch: str) -> Ticket:
    from feedmill.core.storage import joining

    with backend(target):
        return joining.join(target, sources, scratch)


def copy_on_server(source: FileInfo, target: str) -> None:
    from feedmill.core.storage import joining

    with backend(target):
        joining.copy(source, target)


def every_file_below(folder: str) -> Iterator[FileInfo]:
    listing = list_folder(folder)
    yield from listing.files
    for subfolder in listing.folders:
        yield from every_file_below(subfolder)


def move(source: str, target: str) -> None:
    """Of a file that nobody reads, on one storage."""
    if not is_s3(source):
        rename(source, target)
        sync_folders_of([target])
    elif info := stat(source):
        commit(target, target, join_on_server(target, [info], source))
        remove(source)
    else:
        raise MissingFileError(f"{source}: no such object. Run again.")


def is_link(uri: str) -> bool:
    return os.path.islink(uri)


def local_entries(uri: str) -> set[str] | None:
    """The names of everything in a local folder, or None if that is no folder of its own."""
    if is_s3(uri) or is_link(uri) or not os.path.isdir(uri):
        return None
    with backend(uri):
        return set(os.listdir(uri))


def remove_local_tree(uri: str) -> None:
    if local_entries(uri) is not None:
        with backend(uri):
            shutil.rmtree(uri)


def remove_folder_if_empty(uri: str) -> None:
    if not is_s3(uri):
        with suppress(OSError):
            os.rmdir(uri)


def remove(uri: str) -> None:
    with backend(uri) as store:
        store.remove(uri)
