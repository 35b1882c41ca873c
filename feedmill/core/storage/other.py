"""Reading from any other scheme that fsspec has, such as HDFS."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NoReturn, cast

import fsspec
from aiohttp import ClientConnectionError, ClientError, ClientPayloadError

from feedmill.core.errors import ConfigError, FeedmillError, StorageError, TransientStorageError, first_line
from feedmill.core.storage import local
from feedmill.core.storage.base import FileInfo, Listing, Ticket

_VERSION_FIELDS = ("size", "mtime", "ETag", "etag", "generation", "modificationTime", "last_modified", "created")


@contextmanager
def errors_explained(uri: str) -> Iterator[None]:
    """Each driver has errors of its own. That for HTTP calls every failure a missing file, and keeps the cause."""
    try:
        yield
    except FeedmillError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        status = getattr(cause, "status", None)
        if status in (408, 429, 500, 502, 503, 504) or isinstance(cause, ClientConnectionError | ClientPayloadError):
            raise TransientStorageError(f"{uri}: it is unreachable ({first_line(cause)}). Try again later.") from error
        if isinstance(error, OSError) and status in (None, 404):
            raise local.explain(uri, error) from error
        raise StorageError(f"{uri}: reading it failed ({first_line(cause)}). Check the address.") from error


def _describe(uri: str, info: dict[str, Any]) -> FileInfo:
    marks = [str(info[field]) for field in _VERSION_FIELDS if field in info]
    return FileInfo(uri, info["size"], " ".join(marks), settled=len(marks) > 1)


class OtherBackend:
    def __init__(self, uri: str) -> None:
        try:
            self._filesystem, self._path = fsspec.url_to_fs(uri, use_listings_cache=False)
        except (ValueError, ImportError, OSError) as error:
            raise ConfigError(f"{uri}: fsspec cannot open this ({first_line(error)}). Install its driver.") from error

    def stat(self, uri: str) -> FileInfo | None:
        try:
            info = self._filesystem.info(self._path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if isinstance(error.__cause__, ClientError) and getattr(error.__cause__, "status", None) != 404:
                raise
            return None
        return _describe(uri, info) if info["type"] == "file" else None

    def list_folder(self, uri: str) -> Listing:
        listing = Listing([], [])
        for info in self._filesystem.ls(self._path, detail=True) if self._filesystem.isdir(self._path) else []:
            entry = f"{uri}/{info['name'].rstrip('/').rpartition('/')[2]}"
            if info["type"] == "directory":
                listing.folders.append(entry)
            else:
                listing.files.append(_describe(entry, info))
        return listing

    def open(self, uri: str) -> BinaryIO:
        return cast(BinaryIO, self._filesystem.open(self._path, "rb"))

    def read_bytes(self, uri: str) -> bytes:
        return cast(bytes, self._filesystem.cat_file(self._path))

    def remove(self, uri: str) -> NoReturn:
        raise ConfigError(f"{uri}: feedmill writes only to local folders and S3.")

    def begin(self, uri: str, scratch: str, durable: bool) -> NoReturn:
        self.remove(uri)

    def commit(self, uri: str, scratch: str, ticket: Ticket) -> NoReturn:
        self.remove(uri)

    def abandon_uploads(self, prefix: str, exact: bool) -> NoReturn:
        self.remove(prefix)
