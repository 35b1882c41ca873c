"""What every kind of storage offers."""

from dataclasses import dataclass
from typing import BinaryIO, Protocol

Ticket = list[str]
"""What `commit` needs to bring a finished upload into sight. It is JSON, so a journal can hold it."""


@dataclass(frozen=True, slots=True)
class FileInfo:
    uri: str
    size_bytes: int
    version: str
    """Differs after any change to the file: change times and inode, or the ETag."""
    settled: bool = True
    """False while the file is so new that one more change could leave `version` as it is."""
    changed_ns: int = 0
    """When it last changed, by the storage's clock, if that is known."""


@dataclass(frozen=True, slots=True)
class Listing:
    files: list[FileInfo]
    folders: list[str]


class Upload(Protocol):
    """A file being written where no reader looks."""

    version: str
    """That of the finished file, if the storage has told it."""

    def write(self, data: bytes | memoryview) -> None: ...
    def finish(self) -> Ticket: ...
    def abort(self) -> None: ...


class Backend(Protocol):
    """`scratch` names a hidden place on the same storage, for backends that need one until a commit."""

    def stat(self, uri: str) -> FileInfo | None: ...
    def list_folder(self, uri: str) -> Listing: ...
    def open(self, uri: str) -> BinaryIO: ...
    def read_bytes(self, uri: str) -> bytes: ...
    def begin(self, uri: str, scratch: str, durable: bool) -> Upload: ...
    def commit(self, uri: str, scratch: str, ticket: Ticket) -> None: ...
    def abandon_uploads(self, prefix: str, exact: bool) -> None: ...
    def remove(self, uri: str) -> None: ...
