"""TFRecord files for `inspect` and `verify`."""

from collections.abc import Iterable, Iterator

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.examining import FileFormat, Target
from feedmill.core.publish.outputs import Output
from feedmill.core.reading.listing import glob
from feedmill.records.config import OUTPUT_NAME, SPLITS, SUFFIX, output_at
from feedmill.records.reading import RecordsInspection, inspect_records, records_problem


def _listed_records(target: Target) -> dict[str, int]:
    """The manifests' counts, for the files that still have their size."""
    counts, sizes = dict[str, int](), dict[str, int]()
    for output, manifest in target.manifests.items():
        if manifest.job == OUTPUT_NAME:
            counts |= {output.uri(file["path"]): file["records"] for file in getattr(manifest, "files", ())}
            sizes |= {output.uri(file.path): file.size_bytes for file in manifest.outputs}
    return {uri: counts[uri] for uri, file in storage.stat_many(counts).items() if file.size_bytes == sizes[uri]}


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
        """A file with its manifest's hash is as it was written, so only the others are read record by record."""
        unproven = [uri for uri in items if uri not in target.intact]
        return [*self._strangers(items, target), *filter(None, map(records_problem, unproven))]

    def inspect(self, items: list[str], target: Target, samples: int) -> tuple[list[RecordsInspection], list[str]]:
        """A folder's files are alike, so only its first one shows samples."""
        for problem in self._strangers(items, target):
            raise InputError(problem)
        firsts = {storage.parent(uri): uri for uri in reversed(items)}.values()
        listed = _listed_records(target)
        found = [inspect_records(uri, samples * (uri in firsts), listed.get(uri)) for uri in items]
        return found, [line for file in found for line in file.lines()]
