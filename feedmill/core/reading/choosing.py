"""From the paths, folders and patterns that a user names to an ordered list of data files.

Nothing that could be data is left out without the user having chosen so: where in doubt, the run is refused.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.compressions import UNPACKING, extension_of, refuse_archive, without_compression
from feedmill.core.reading.listing import WILDCARD, Search, refuse_undecodable_names
from feedmill.core.reading.no_data import STRUCTURED, could_be_data, is_document_or_config, notes_beside_data
from feedmill.core.reading.own_files import OwnFiles
from feedmill.core.report.summaries import name_some
from feedmill.core.storage import FileInfo

MOST_UNKNOWN_FILES_OPENED = 100
_TABLE_LOGS = ("_delta_log", ".hoodie")


@dataclass
class Inputs:
    files: list[FileInfo] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Chooser:
    key: str
    """The setting that names the locations."""
    own_files: OwnFiles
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
        filled = ((location, file) for location, files in by_location.items() for file in files if file.size_bytes)
        for location, file in filled:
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
            if file in self.own_files:  # as a shell's pattern gives them
                return Inputs([], [f"Left out {location}, which feedmill wrote."])
            return Inputs([file])
        search = Search()
        found = search.below(location)
        is_folder = bool(found or search.folders_seen)
        found = found if is_folder else search.glob(location)
        found = self.own_files.without([file for file in found if not self.is_no_input(file.uri)])
        self._refuse_listed_tables(found, search.folders_seen)
        if not found:
            is_pattern = not is_folder and WILDCARD.search(location)
            what = "the pattern matches no file" if is_pattern else "no such file, and no folder with data"
            if storage.is_local(location) and Path(location).is_fifo():
                raise InputError(f"{location} is a pipe, which cannot be read twice. Save its content as a file.")
            raise InputError(f"{location}: {what}. Check the path.")
        files = self._data_among(found, location, is_folder)
        if is_folder:
            self._refuse_a_choice(location, files)
        self._refuse_twins(files)
        refuse_undecodable_names(files)
        chosen = {file.uri for file in files}
        if left_out := [_from(location, file.uri) for file in found if file.uri not in chosen]:
            return Inputs(files, [f"{location}: left out {name_some(left_out, 10)}, as no data."])
        return Inputs(files)

    def _refuse_listed_tables(self, found: list[FileInfo], folders: list[str]) -> None:
        """Their folders hold removed rows or other splits too."""
        for log in (uri for uri in folders if storage.name(uri) in _TABLE_LOGS):
            if any(file.uri.startswith(f"{storage.parent(log)}/") for file in found):
                raise InputError(
                    f"{log} says which of the files beside it are current, and feedmill cannot read it. "
                    f"Export the table, or list its current files in {self.key}."
                )
        for file in (file for file in found if storage.name(file.uri) == "dataset_dict.json"):
            raise InputError(
                f"{storage.parent(file.uri)} is a saved dataset, all of whose splits would be read. "
                f"Name that folder itself in {self.key}."
            )

    def _data_among(self, found: list[FileInfo], location: str, is_folder: bool) -> list[FileInfo]:
        files = [file for file in found if not is_document_or_config(file, "" if is_folder else extension_of(location))]
        # A pattern such as `day_*` asks for its matches by name.
        notes = set(notes_beside_data(files) if is_folder or not storage.name(location).strip("*.") else ())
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
        for file in filter(could_be_data, islice(unknown, MOST_UNKNOWN_FILES_OPENED)):
            advice = UNPACKING.get(extension_of(file.uri), "its extension is unknown. Rename it")
            ending = _ending(readable[0].uri)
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
            endings = sorted({_ending(file.uri) for file in direct} if len(kinds) > 1 else ())
            patterns = {f"*{ending}": f"its {ending} files" for ending in endings}
            patterns["*"] = "the files that lie directly in it"
            patterns |= {"**": "its subfolders too"} if len(direct) < len(files) else {}
            what = "files of several kinds" if len(kinds) > 1 else "data both in itself and in subfolders"
            examples = name_some([_from(folder, file.uri) for file in (files[0], files[-1])])
            choices = "; ".join(f"{self.key}='{folder}/{pattern}' for {what}" for pattern, what in patterns.items())
            raise InputError(f"{folder} holds {what}, such as {examples}. Choose by a pattern: {choices}.")

    def _refuse_twins(self, files: list[FileInfo]) -> None:
        seen: dict[str, str] = {}
        for file in files:
            if (twin := seen.setdefault(_without_format(file.uri), file.uri)) != file.uri:
                raise InputError(
                    f"{twin} and {storage.name(file.uri)} look like two copies of one file, which would be read "
                    f"twice. Remove one, or list the files in {self.key}."
                )


def _ending(uri: str) -> str:
    """`.jsonl.gz` for `a.1.jsonl.gz`."""
    return uri.removeprefix(without_compression(uri).rpartition(".")[0])


def _without_format(uri: str) -> str:
    """Equal for `a.csv`, `a.csv.gz` and `a.parquet`."""
    return uri.removesuffix(_ending(uri)) + "." if extension_of(uri) in STRUCTURED else without_compression(uri)


def _from(location: str, uri: str) -> str:
    return uri.removeprefix(f"{location}/") if uri.startswith(f"{location}/") else storage.name(uri)


def warn_of_repeats(files: list[FileInfo], key: str) -> list[str]:
    """Repeating a file is a way to weight it."""
    times = Counter(storage.identity(file) for file in files)
    repeated = list(dict.fromkeys(file.uri for file in files if times[storage.identity(file)] > 1))
    return [f"Read more than once, since {key} names it more than once: {name_some(repeated)}."] if repeated else []
