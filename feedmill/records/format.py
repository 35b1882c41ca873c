"""TFRecord files for `inspect` and `verify`."""

from collections.abc import Iterable, Iterator

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.examining import FileFormat, Target
from feedmill.core.publish.outputs import Output
from feedmill.core.reading.listing import glob
from feedmill.records.config import SPLITS, SUFFIX, output_at
from feedmill.records.reading import RecordsInspection, inspect_records, records_problem


class RecordFiles(FileFormat):
    key, noun = "record_files", "TFRecord file"

    def find(self, location: str) -> list[str]:
        """A file that is named alone may have any name."""
        if storage.stat(location):
            return [location]
        folders = [location, *(storage.join(location, split) for split in SPLITS)]
        files = [file for folder in folders for file in storage.list_folder(folder).files] or glob(location)
        return [file.uri for file in files if SUFFIX in (name := storage.name(file.uri)) and not name.startswith(".")]

    def among(self, listed: Iterable[str]) -> list[str]:
        return [uri for uri in listed if uri.endswith(SUFFIX)]

    def outputs_near(self, items: list[str]) -> list[Output]:
        return [output_at(storage.parent(each)) for each in map(storage.parent, items) if storage.name(each) in SPLITS]

    def _strangers(self, items: list[str], target: Target) -> Iterator[str]:
        listed = {output.uri(file.path) for output, own in target.manifests.items() for file in own.outputs}
        listed = set(self.among(listed))
        folders = set(map(storage.parent, listed))
        for uri in (uri for uri in self.among(items) if uri not in listed and storage.parent(uri) in folders):
            yield f"{uri} is not in the manifest, yet a trainer would read it."

    def problems(self, items: list[str], target: Target) -> list[str]:
        return [*self._strangers(items, target), *filter(None, map(records_problem, items))]

    def inspect(self, items: list[str], target: Target, samples: int) -> tuple[list[RecordsInspection], list[str]]:
        """A folder's files are alike, so only its first one shows samples."""
        for problem in self._strangers(items, target):
            raise InputError(problem)
        firsts = {storage.parent(uri): uri for uri in reversed(items)}.values()
        found = [inspect_records(uri, samples * (uri in firsts)) for uri in items]
        return found, [line for file in found for line in file.lines()]
