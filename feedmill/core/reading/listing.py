"""Listing the files below a folder or pattern, and seeing that they do not change during a run."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from feedmill.core import storage
from feedmill.core.errors import InputError, NotReadyError
from feedmill.core.storage import FileInfo

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NEVER_INPUT = (".feedmill", ".git", "__MACOSX")
WILDCARD = re.compile(r"[*?\[]")


def is_hidden(uri: str) -> bool:
    """As in Hadoop and Spark, where `_SUCCESS` and `_temporary` are no data but `_day=1` is a partition."""
    name = storage.name(uri)
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name in _NEVER_INPUT


class Search:
    """For the files that match a pattern, by code point. `**` spans folders, and wildcards skip hidden names."""

    def __init__(self) -> None:
        self._walked: set[str] = set()
        self.folders_seen: list[str] = []

    def glob(self, pattern: str) -> list[FileInfo]:
        if not (wildcard := WILDCARD.search(pattern)):
            return []
        root = pattern[: wildcard.start()].rpartition("/")[0]
        return self.below(root or "/", pattern[len(root) + 1 :])

    def below(self, folder: str, pattern: str = "**") -> list[FileInfo]:
        """The folder's own name is taken as it is."""
        found = {file.uri: file for file in self._match(folder, pattern.split("/"))}
        return [found[uri] for uri in sorted(found)]

    def _match(self, folder: str, parts: Sequence[str], listing: storage.Listing | None = None) -> Iterator[FileInfo]:
        pattern, rest = parts[0], parts[1:]
        if rest and not WILDCARD.search(pattern):
            yield from self._match(storage.join(folder, pattern), rest)
            return

        def fits(uri: str) -> bool:
            is_visible = pattern[:1] == storage.name(uri)[:1] or not is_hidden(uri)
            return is_visible and fnmatch.fnmatchcase(storage.name(uri), pattern)

        listing = listing or storage.list_folder(folder)
        self.folders_seen += listing.folders
        if pattern == "**":
            # A link such as "latest" leads to a folder that is read under its own name too.
            if (real := storage.real(folder)) in self._walked:
                return
            self._walked.add(real)
            yield from self._match(folder, rest or ["*"], listing)
            for below in sorted(filter(fits, listing.folders), key=storage.is_link):
                yield from self._match(below, parts)
        elif rest:
            # A folder may really be called "runs [old]".
            literal = [uri for uri in listing.folders if storage.name(uri) == pattern]
            for below in literal or filter(fits, listing.folders):
                yield from self._match(below, rest)
        else:
            yield from (file for file in listing.files if fits(file.uri))


def glob(pattern: str) -> list[FileInfo]:
    return Search().glob(pattern)


def files_below(folder: str) -> list[FileInfo]:
    """Those that are not hidden."""
    return Search().below(folder)


def walk(location: str) -> list[FileInfo]:
    """Every file below a folder, hidden ones too, by code point. A folder that a link also leads to is read once."""
    if storage.stat(location):
        raise InputError(f"{location} is a file. Name the folder that holds it, and unpack an archive first.")
    files, folders, walked = list[FileInfo](), [location], set[str]()
    while folders:
        # Links come last, so that a folder keeps its own name.
        folder = folders.pop()
        if (real := storage.real(folder)) not in walked and storage.name(folder) not in _NEVER_INPUT:
            walked.add(real)
            listing = storage.list_folder(folder)
            files += listing.files
            links = list(filter(storage.is_link, listing.folders))
            folders = [*links, *folders, *(each for each in listing.folders if each not in links)]
    if not files:
        raise InputError(f"{location}: no such folder, or an empty one. Check the path.")
    return sorted(files, key=lambda file: file.uri)


def refuse_undecodable_names(files: Iterable[FileInfo]) -> None:
    for file in files:
        if _UNDECODED_BYTE.search(file.uri):
            raise InputError(f"{file.uri!a}: this name is not UTF-8. Rename the file.")


def check_unchanged(files: Sequence[FileInfo]) -> None:
    now = storage.stat_many(file.uri for file in files)
    for file in files:
        if file.uri not in now or now[file.uri].version != file.version:
            raise NotReadyError(f"{file.uri} changed during the run. Run again once it is complete.")


@contextmanager
def left_unchanged(files: Sequence[FileInfo]) -> Iterator[None]:
    """Around the reading of these files. One that is being rewritten is not a bad file."""
    try:
        yield
    except InputError:
        check_unchanged([file for file in files if storage.stat(file.uri)])
        raise
    check_unchanged(files)
