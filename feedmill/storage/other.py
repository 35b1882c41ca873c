"""Reading from any other scheme that fsspec has, such as HDFS."""

from typing import Any, BinaryIO, NoReturn, cast

import fsspec

from feedmill.errors import ConfigError, first_line
from feedmill.storage.base import FileInfo, Listing, Ticket

_VERSION_FIELDS = ("size", "mtime", "ETag", "etag", "generation", "modificationTime", "last_modified", "created")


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
        return _describe(uri, self._filesystem.info(self._path)) if self._filesystem.isfile(self._path) else None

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
