"""From the paths, folders and patterns that a user names to an ordered list of data files.

Nothing that could be data is left out without the user having chosen so: where in doubt, the run is refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from feedmill import storage
from feedmill.compressions import (
    SIGNATURES,
    UNPACKING,
    compression_of,
    extension_of,
    refuse_archive,
    without_compression,
)
from feedmill.errors import InputError
from feedmill.inputs import WILDCARD, files_below, glob, name_some, refuse_undecodable_names
from feedmill.own_files import is_own_file
from feedmill.storage import FileInfo

STRUCTURED = ("jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv")
CONFIG_EXTENSIONS = ("yaml", "yml", "toml", "ini", "cfg", "crc", "md5", "sha1", "sha256")
MOST_UNKNOWN_FILES_OPENED = 100
_NO_DATA = re.compile(
    r"((?i:readme|licen[cs]e|copying|notice)|(README|LICEN[CS]E|COPYING)[-_.][\w.-]{1,12}?)(?i:\.(txt|md|rst|html))?"
    r"|(.+[_.-])?config\.json|(dataset_infos?|dataset_dict|state|tokenizer|vocab|special_tokens_map|added_tokens)\.json"
    r"|merges\.txt|cache-[0-9a-f]{16}.*\.arrow|(MD5|SHA\d+)SUMS|Thumbs\.db"
)
_DATA_START = re.compile(b"|".join([rb'(\xef\xbb\xbf)?[\s[]*\{\s*"', b"PAR1", b"ARROW1", *map(re.escape, SIGNATURES)]))
_TABLE_LOGS = ("_delta_log", ".hoodie")


@dataclass
class Inputs:
    files: list[FileInfo] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _is_document_or_config(uri: str, location: str) -> bool:
    name, extension = storage.name(uri), extension_of(uri)
    if _NO_DATA.fullmatch(name):
        return extension not in STRUCTURED or not name.upper().startswith(("README", "LICEN", "COPYING"))
    return extension in CONFIG_EXTENSIONS and extension_of(location) != extension


def _notes_beside_data(files: list[FileInfo]) -> Iterator[FileInfo]:
    """The `.txt` files that are smaller, each and together, than the structured files in or below their folder."""
    texts: dict[str, list[FileInfo]] = defaultdict(list)
    for file in files:
        if extension_of(file.uri) == "txt":
            texts[storage.parent(file.uri)].append(file)
    totals, largest = Counter[str](), Counter[str]()
    for file in (file for file in files if texts and extension_of(file.uri) in STRUCTURED):
        folder = file.uri
        while folder != (folder := storage.parent(folder)):
            totals[folder] += file.size_bytes
            largest[folder] = max(largest[folder], file.size_bytes)
    for folder, own in texts.items():
        sizes = [file.size_bytes for file in own]
        yield from own if sum(sizes) < totals[folder] and max(sizes) < largest[folder] else ()


def _could_be_data(file: FileInfo) -> bool:
    if compression_of(file.uri) or extension_of(file.uri) in UNPACKING:
        return True
    return bool(storage.stat(file.uri) and _DATA_START.match(storage.read_start(file.uri, 64)))


@dataclass(frozen=True)
class Chooser:
    key: str
    """The setting that names the locations."""
    extensions: Collection[str] | None = None
    """Those that the job reads. Without them, it reads a file of any name."""
    is_no_input: Callable[[str], bool] = lambda _: False
    """For the files that this very job writes or is configured by."""

    def choose(
        self, locations: Iterable[str], listed: Callable[[str], list[FileInfo] | None] = lambda _: None
    ) -> Inputs:
        """The files of one source. A location may be repeated to weight it, but two must not overlap.

        `listed` gives the files of a location that lists them itself, as a saved dataset does.
        """
        by_location = [(each, Inputs(files) if (files := listed(each)) else self._files_of(each)) for each in locations]
        inputs = Inputs(
            [file for _, found in by_location for file in found.files],
            [warning for _, found in by_location for warning in found.warnings],
        )
        if by_location and not inputs.files:
            raise InputError(f"{by_location[0][0]} is a file that feedmill wrote, and no data. Check {self.key}.")
        self._refuse_overlap({location: found.files for location, found in by_location})
        return inputs

    def _refuse_overlap(self, by_location: dict[str, list[FileInfo]]) -> None:
        first_seen: dict[str, tuple[str, FileInfo]] = {}
        for location, file in (
            (each, file) for each, files in by_location.items() for file in files if file.size_bytes
        ):
            earlier, twin = first_seen.setdefault(storage.identity(file), (location, file))
            if twin is not file and (earlier, location) != (twin.uri, file.uri):
                how = (
                    f"both {earlier} and {location} hold it" if twin.uri == file.uri else f"{twin.uri} is the same file"
                )
                raise InputError(
                    f"{file.uri} would be read twice, since {how}. Name each file once in {self.key}; to weight one, "
                    "repeat the same entry."
                )

    def _files_of(self, location: str) -> Inputs:
        if file := storage.stat(location):
            if is_own_file(file):  # as a shell's pattern gives them
                return Inputs([], [f"Left out {location}, which feedmill wrote."])
            return Inputs([file])
        listing = storage.list_folder(location)
        is_folder = bool(listing.files or listing.folders)
        for log in (uri for uri in listing.folders if storage.name(uri) in _TABLE_LOGS):
            raise InputError(
                f"{log} says which of the files in {location} are current, and feedmill cannot read it. "
                f"Export the table, or list its current files in {self.key}."
            )
        found = files_below(location) if is_folder else glob(location)
        found = [file for file in found if not (self.is_no_input(file.uri) or is_own_file(file))]
        if not found:
            is_pattern = not is_folder and WILDCARD.search(location)
            what = "the pattern matches no file" if is_pattern else "no such file, a pipe or an empty folder"
            raise InputError(f"{location}: {what}. Check the path.")
        files = self._data_among(found, location)
        if is_folder:
            self._refuse_a_choice(location, files)
        self._refuse_twins(files)
        refuse_undecodable_names(files)
        chosen = {file.uri for file in files}
        if left_out := [_from(location, file.uri) for file in found if file.uri not in chosen]:
            return Inputs(files, [f"{location}: left out {name_some(left_out, 10)}, as no data."])
        return Inputs(files)

    def _data_among(self, found: list[FileInfo], location: str) -> list[FileInfo]:
        files = [file for file in found if not _is_document_or_config(file.uri, location)]
        notes = set(_notes_beside_data(files))
        files = [file for file in files if file not in notes]
        readable = [file for file in files if not self.extensions or extension_of(file.uri) in self.extensions]
        if not readable:
            names = name_some([storage.name(file.uri) for file in files or found])
            if not (files and self.extensions):
                raise InputError(f"{location} holds no data, only {names}. To read those, list them in {self.key}.")
            refuse_archive(files[0].uri)
            raise InputError(
                f"{location}: none of {names} has an extension that feedmill reads ({', '.join(self.extensions)}). "
                "Rename them, or set input_format."
            )
        unknown = sorted(set(files).difference(readable), key=lambda file: (-file.size_bytes, file.uri))
        for file in filter(_could_be_data, islice(unknown, MOST_UNKNOWN_FILES_OPENED)):
            advice = UNPACKING.get(extension_of(file.uri), "its extension is unknown. Rename it")
            ending = storage.name(readable[0].uri).removeprefix(_stem(storage.name(readable[0].uri)))
            raise InputError(
                f"{file.uri} may hold data, but would be left out, since {advice}, or leave it out by a pattern in "
                f"{self.key}, such as '{storage.parent(readable[0].uri)}/*{ending}'."
            )
        return readable

    def _refuse_a_choice(self, folder: str, files: list[FileInfo]) -> None:
        """A folder means its own files, of one kind, or else everything in its subfolders."""
        direct = [file for file in files if storage.parent(file.uri) == folder]
        kinds = sorted({extension_of(file.uri) for file in direct} if self.extensions else ())
        if len(kinds) > 1 or 0 < len(direct) < len(files):
            patterns = {f"*.{kind}*": f"its {kind} files" for kind in kinds} if len(kinds) > 1 else {}
            patterns["*"] = "the files that lie directly in it"
            patterns |= {"**": "its subfolders too"} if len(direct) < len(files) else {}
            what = "files of several kinds" if len(kinds) > 1 else "data both in itself and in subfolders"
            examples = name_some([_from(folder, file.uri) for file in (files[0], files[-1])])
            choices = "; ".join(f"{self.key}='{folder}/{pattern}' for {what}" for pattern, what in patterns.items())
            raise InputError(f"{folder} holds {what}, such as {examples}. Choose by a pattern: {choices}.")

    def _refuse_twins(self, files: list[FileInfo]) -> None:
        seen: dict[str, str] = {}
        for file in files:
            if (twin := seen.setdefault(without_compression(file.uri), file.uri)) != file.uri:
                raise InputError(
                    f"{twin} and {storage.name(file.uri)} look like two copies of one file, which would be read "
                    f"twice. Remove one, or list the files in {self.key}."
                )


def _stem(name: str) -> str:
    return without_compression(name).rpartition(".")[0]


def _from(location: str, uri: str) -> str:
    return uri.removeprefix(f"{location}/") if uri.startswith(f"{location}/") else storage.name(uri)


def warn_of_repeats(files: list[FileInfo], key: str) -> list[str]:
    """Repeating a file is a way to weight it."""
    times = Counter(storage.identity(file) for file in files)
    repeated = list(dict.fromkeys(file.uri for file in files if times[storage.identity(file)] > 1))
    return [f"Read more than once, since {key} names it more than once: {name_some(repeated)}."] if repeated else []
