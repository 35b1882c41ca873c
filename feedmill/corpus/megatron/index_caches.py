"""Trainers cache their sample indices by a dataset's path, and would use them on other content without a word."""

import re
from collections.abc import Iterable, Iterator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.ownership import listed_files
from feedmill.core.reading.listing import files_below
from feedmill.core.report.manifest import OutputFile
from feedmill.core.report.summaries import name_some

# Where older releases of Megatron put the caches of all datasets in a folder, and where --data-cache-path often leads.
SHARED_CACHE_FOLDERS = ("index-cache", "cache")


def _changed_datasets(output: Output, files: Iterable[OutputFile]) -> list[str]:
    before = {file.path: file for file in listed_files(output)}
    # A part lies in a folder, and its name changes with its content.
    datasets = (file for file in files if file.path.endswith((".bin", ".idx")) and "/" not in file.path)
    changed = (file for file in datasets if before.get(file.path) != file)
    paths = (file.path for file in changed if file.path in before or file.problem(output.folder))
    return sorted({path.rpartition(".")[0] for path in paths})


def _caches_of(output: Output, datasets: list[str]) -> Iterator[str]:
    listing = storage.list_folder(output.folder)
    for folder in (output.uri(f"{name}/cache") for name in datasets if output.uri(name) in listing.folders):
        yield from [f"{folder}/"] if files_below(folder) else ()
    stems = "|".join(map(re.escape, [output.name, *datasets]))
    index_map = re.compile(rf"({stems})_([^_]+_)?indexmap_.*\.npy")
    yield from (file.uri for file in listing.files if index_map.fullmatch(storage.name(file.uri)))
    mention = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, datasets))})(?![\w.-])".encode())
    for folder in (folder for folder in map(output.uri, SHARED_CACHE_FOLDERS) if folder in listing.folders):
        for file in files_below(folder):
            described = re.fullmatch(r"(.*)(description\.txt|\.dsc)", file.uri)
            if described and mention.search(storage.read_bytes(file.uri)):
                yield f"{described[1]}*"


def check_replacing(output: Output, files: Iterable[OutputFile]) -> list[str]:
    """Refuses to change a dataset beside its caches. Gives a warning of those that may lie out of our sight."""
    if not (changed := _changed_datasets(output, files)):
        return []
    if caches := list(_caches_of(output, changed)):
        raise ConfigError(
            f"This run changes {name_some(changed)}, and a trainer would go on using the sample indices that it has "
            f"cached for the old content. Delete {name_some(caches, 20)}, or choose another output_prefix."
        )
    if not storage.stat_many(output.uri(f"{name}.idx") for name in changed):
        return []
    return [
        f"New content replaces old at {output.prefix}. Megatron caches sample indices by path: "
        "if you train with --data-cache-path, clear that folder."
    ]
