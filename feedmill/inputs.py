"""From the paths, folders and patterns that a user names to an ordered list of files."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from feedmill import storage
from feedmill.errors import InputError, NotReadyError
from feedmill.storage import FileInfo

COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2"}
USUAL_COMPRESSION_RATIO = 3
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NEVER_INPUT = (".feedmill", ".git", "__MACOSX")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass
class Inputs:
    files: list[FileInfo] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def compression_of(uri: str) -> str | None:
    return COMPRESSIONS.get(storage.name(uri).rpartition(".")[2].lower())


def without_compression(uri: str) -> str:
    return uri.rpartition(".")[0] if compression_of(uri) else uri


def extension_of(uri: str) -> str:
    """`jsonl` for `a.jsonl` and `a.JSONL.gz`."""
    _, dot, extension = storage.name(without_compression(uri)).rpartition(".")
    return extension.lower() if dot else ""


def estimate_mb(parts: Iterable[tuple[str, int]]) -> float:
    """The size of some files' parts once they are decompressed."""
    return sum(size_bytes * (USUAL_COMPRESSION_RATIO if compression_of(uri) else 1) for uri, size_bytes in parts) / 1e6


def name_some(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def _is_hidden(uri: str) -> bool:
    return storage.name(uri).startswith(".")


def _match(folder: str, parts: Sequence[str], walked: set[str]) -> Iterator[FileInfo]:
    pattern, rest = parts[0], parts[1:]
    if rest and not _WILDCARD.search(pattern):
        yield from _match(storage.join(folder, pattern), rest, walked)
        return

    def fits(uri: str) -> bool:
        is_visible = pattern.startswith(".") or not _is_hidden(uri)
        return is_visible and fnmatch.fnmatchcase(storage.name(uri), pattern)

    listing = storage.list_folder(folder)
    if pattern == "**":
        # A link such as "latest" leads to a folder that is read under its own name too.
        if (real := storage.real(folder)) in walked:
            return
        walked.add(real)
        yield from _match(folder, rest or ["*"], walked)
        for below in filter(fits, listing.folders):
            yield from _match(below, parts, walked)
    elif rest:
        # A folder may really be called "runs [old]".
        literal = [uri for uri in listing.folders if storage.name(uri) == pattern]
        for below in literal or filter(fits, listing.folders):
            yield from _match(below, rest, walked)
    else:
        yield from (file for file in listing.files if fits(file.uri))


def glob(pattern: str) -> list[FileInfo]:
    """The files that match, by code point. `**` spans folders; wildcards skip names that start with a dot."""
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return []
    root = pattern[: wildcard.start()].rpartition("/")[0]
    found = {file.uri: file for file in _match(root or "/", pattern[len(root) + 1 :].split("/"), set())}
    return [found[uri] for uri in sorted(found)]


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


def find_files(location: str, extensions: Collection[str] | None, is_ours: Callable[[str], bool]) -> Inputs:
    """The files that one `input` means.

    A file is itself. A pattern is every match with one of `extensions`. A folder is its direct entries with the
    commonest of them; the earlier extension wins a tie. Without `extensions`, all files are taken.
    """
    if file := storage.stat(location):
        return Inputs([file])
    listing = storage.list_folder(location)
    is_folder = bool(listing.files or listing.folders)
    found = [file for file in listing.files if not _is_hidden(file.uri)] if is_folder else glob(location)
    found = [file for file in found if not is_ours(file.uri)]
    folders = [uri for uri in listing.folders if not _is_hidden(uri) and not is_ours(uri)]
    if not found:
        if folders:
            raise InputError(f"{location} holds only folders. To read inside them, set input='{location}/**'.")
        what = (
            "the pattern matches no file" if _WILDCARD.search(location) else "no such file, a pipe or an empty folder"
        )
        raise InputError(f"{location}: {what}. Check the path.")

    counts = Counter(extension_of(file.uri) for file in found)
    wanted = [extension for extension in extensions or counts if extension in counts]
    if not wanted:
        raise InputError(
            f"{location}: none of {name_some([storage.name(file.uri) for file in found])} has an extension that "
            f"feedmill reads ({', '.join(extensions or [])}). Rename them, or set input_format."
        )
    if is_folder and extensions:
        wanted = [max(wanted, key=counts.__getitem__)]
    inputs = Inputs([file for file in found if extension_of(file.uri) in wanted])
    _refuse_twins(inputs.files)
    refuse_undecodable_names(inputs.files)
    left_out = [storage.name(file.uri) for file in found if extension_of(file.uri) not in wanted]
    left_out += [f"{storage.name(uri)}/" for uri in folders]
    if left_out:
        inputs.warnings.append(f"{location}: left out {name_some(left_out)}. To read them, list them in input.")
    return inputs


def _refuse_twins(files: list[FileInfo]) -> None:
    seen: dict[str, str] = {}
    for file in files:
        if (twin := seen.setdefault(without_compression(file.uri), file.uri)) != file.uri:
            raise InputError(
                f"{twin} and {storage.name(file.uri)} look like two copies of one file, which would be read "
                "twice. Remove one, or list the files in input."
            )


def refuse_undecodable_names(files: Iterable[FileInfo]) -> None:
    for file in files:
        if _UNDECODED_BYTE.search(file.uri):
            raise InputError(f"{file.uri!a}: this name is not UTF-8. Rename the file.")


def warn_of_repeats(files: list[FileInfo]) -> list[str]:
    """Repeating a file is a way to weight it, but more often a slip."""
    repeated = [uri for uri, times in Counter(storage.real(file.uri) for file in files).items() if times > 1]
    return [f"Read more than once, since input names it more than once: {name_some(repeated)}."] if repeated else []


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
