"""Where an output and its side files lie."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import SerializeAsAny

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.report.manifest import (
    FORMAT_VERSION,
    MANIFEST_SUFFIX,
    REJECTS_SUFFIX,
    DamagedRecordError,
    RelativePath,
    Report,
    read_stored,
)
from feedmill.core.report.pages import job_of_page
from feedmill.core.settings import Model, RunSettings

JOURNAL_SUFFIX = ".journal.json"
HIDDEN_FOLDER, PAGE = ".feedmill", "report.html"


class Journal(Model):
    """Lies beside the manifest while an output's files are swapped."""

    format_version: int = FORMAT_VERSION
    old: list[RelativePath]
    new: dict[RelativePath, storage.Ticket]
    never_absent: dict[RelativePath, storage.Ticket] = {}
    """New files that replace the old ones in one step."""
    manifest: SerializeAsAny[Report]
    old_manifest: SerializeAsAny[Report] | None = None
    """While the old files or their copies exist, so that a swap can be undone."""
    cleared: bool = False
    """True once the old files are gone: from then on, whatever has a new file's name is that new file."""


@dataclass(frozen=True)
class Output:
    """The files in `folder` that one job writes under `name`."""

    folder: str
    name: str
    page_name: str
    work_dir: str | None = None
    """The work folder, if it does not lie beside the output."""

    pointers: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The endings of files that lead a reader to others. Each group comes into sight after those before it."""
    lasting_folders: ClassVar[tuple[str, ...]] = ()
    """What follows `name` in the folders whose files are named by their content. No swap touches those."""

    @classmethod
    def at_prefix(cls, prefix: str, config: RunSettings | None = None) -> Self:
        name = storage.name(prefix)
        return cls(storage.parent(prefix), name, f"{name}.{PAGE}", config.own_work_dir(name) if config else None)

    @classmethod
    def in_folder(cls, folder: str, name: str, config: RunSettings | None = None) -> Self:
        """For a job whose output is a whole folder, and which always uses the same name in it."""
        work_dir = config.own_work_dir(storage.name(folder)) if config else None
        return cls(folder, name, PAGE, work_dir and storage.join(work_dir, name))

    @property
    def prefix(self) -> str:
        return self.uri(self.name)

    @property
    def place(self) -> str:
        """What the user has named: a folder, or a prefix."""
        return self.folder if self.page_name == PAGE else self.prefix

    @property
    def manifest_uri(self) -> str:
        return self.prefix + MANIFEST_SUFFIX

    @property
    def journal_uri(self) -> str:
        return self.prefix + JOURNAL_SUFFIX

    @property
    def rejects_path(self) -> str:
        return self.name + REJECTS_SUFFIX

    @property
    def control_folder(self) -> str:
        """Holds the lock and the unfinished files, which must lie on the output's own storage."""
        return storage.join(self.folder, HIDDEN_FOLDER, self.name)

    @property
    def lock_uri(self) -> str:
        return storage.join(self.control_folder, "lock")

    @property
    def staging_folder(self) -> str:
        return storage.join(self.control_folder, "staging")

    @property
    def work_folder(self) -> str:
        return self.work_dir or self.control_folder

    def uri(self, path: str) -> str:
        return storage.join(self.folder, path)

    def scratch_uri(self, path: str) -> str:
        return storage.join(self.staging_folder, f"{path}.part")

    def order_of(self, path: str) -> tuple[int, str]:
        """Files come into sight in this order, and leave it in the opposite one."""
        return next((rank for rank, endings in enumerate(self.pointers, 1) if path.endswith(endings)), 0), path

    def is_lasting(self, path: str) -> bool:
        return any(path.startswith(f"{self.name}{suffix}/") for suffix in self.lasting_folders)

    @classmethod
    def near(cls, uris: Collection[str]) -> list["Output"]:
        """The outputs that, going by their prefix, any of these files could be part of."""
        folders = set(map(storage.parent, uris))
        folders |= {storage.parent(folder) for folder in folders if folder.endswith(cls.lasting_folders)}
        outputs = [output for folder in sorted(folders) for output in outputs_in(folder)]
        return [each for each in outputs if any(uri.startswith((f"{each.prefix}_", f"{each.prefix}.")) for uri in uris)]

    def page_places(self) -> Iterator[str]:
        """Where this output's page lies or may be written. Someone else's file of that name is left alone."""
        for name in dict.fromkeys([self.page_name, f"{self.name}.{PAGE}"]):
            page = storage.read_if_present(self.uri(name))
            if page is None or ((job := job_of_page(page)) and (name != PAGE or job == self.name)):
                yield self.uri(name)

    def refuse_inside(self, source: str, wildcard: str | None = None, subfolders: Iterable[str] = ()) -> None:
        """For a job that never writes to its input. In `source`, `wildcard` stands for any number."""
        pattern = re.escape(storage.real(source).removesuffix("/"))
        pattern = pattern.replace(re.escape(wildcard), r"\d+") if wildcard else pattern
        written = {self.work_folder: "work_dir"} | dict.fromkeys([self.folder, *map(self.uri, subfolders)], "output")
        for folder, key in reversed(written.items()):
            if re.match(f"{pattern}/", f"{storage.real(folder)}/"):
                raise ConfigError(
                    f"{key} lies inside {source}, which is never written to: this run would write {folder}. "
                    "Choose another folder."
                )

    def read_manifest(self) -> Report | None:
        manifest = read_stored(self.manifest_uri, Report)
        if manifest and manifest.name != self.name:
            raise DamagedRecordError(f"{self.manifest_uri} is a copy that describes {manifest.name}. Remove it.")
        return manifest


def outputs_in(folder: str) -> list[Output]:
    """The outputs that have a manifest or an open journal in `folder`."""
    uris = [file.uri for file in storage.list_folder(folder).files]
    suffixes = (MANIFEST_SUFFIX, JOURNAL_SUFFIX)
    prefixes = {uri.removesuffix(suffix) for uri in uris for suffix in suffixes if uri.endswith(suffix)}
    return [Output.at_prefix(prefix) for prefix in sorted(prefixes)]
