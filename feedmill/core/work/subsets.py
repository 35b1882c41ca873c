"""Subsets as units: which ones a run has, and which of them are done already.

A stage remembers its last good run in `memo.json`: the cuts and content hashes of each file, under the file's
version. The memo only saves reading. Without it, subsets are hashed again and find the same receipts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from feedmill.core import storage
from feedmill.core.errors import AccountingError
from feedmill.core.hashing import key_of
from feedmill.core.reading.cutting import Subset, SubsetReader, hash_content
from feedmill.core.reading.listing import check_unchanged, left_unchanged
from feedmill.core.report.manifest import InputFile
from feedmill.core.settings import Model
from feedmill.core.storage import FileInfo
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Done, Explained, Unit, count_reuse, explain

Build = Callable[[SubsetReader, WorkFiles], Tally]

LAYOUT_VERSION = 2
"""Raise it when a subset's `layout` changes its form, so that no memo gives a parser the old one."""

# Cutting a remote file is mostly waiting.
CUTTING_THREADS, MOST_CUTTING_TURNS = 16, 1024


class Memo(Model):
    recipe: dict[str, Any] = {}
    cutting: str = ""
    subsets: dict[str, list[Subset]] = {}


@dataclass(slots=True)
class SubsetUnit(Unit):
    stage: Stage
    subset: Subset
    """Its content hash is filled in as soon as it is known."""
    parse: Build
    reports_progress = True

    @property
    def name(self) -> str:
        return self.subset.name

    @property
    def size_bytes(self) -> int:
        return self.subset.size_bytes

    @property
    def source(self) -> str:
        return self.subset.file.uri

    def key(self) -> str:
        if not (content_hash := self.subset.content_hash):
            self.subset = self.subset.model_copy(update={"content_hash": (content_hash := hash_content(self.subset))})
        return self.stage.key(self.subset.identity(content_hash))

    def build(self, files: WorkFiles) -> Tally:
        reader = SubsetReader(self.subset)
        # Parquet and Arrow are parsed and hashed in two passes, which must have seen the same bytes.
        with left_unchanged([self.subset.file]):
            tally = self.parse(reader, files)
            self.subset = self.subset.model_copy(update={"content_hash": reader.content_hash()})
        return tally


DoneSubset = Done[SubsetUnit]


@dataclass(frozen=True)
class SubsetPlan:
    stage: Stage
    files: list[FileInfo]
    subsets: list[Subset]
    subset_counts: list[int]
    """Of each file."""
    cutting: str
    """The hash of the settings that decide the cuts."""
    stored_keys: set[str]
    memo: Memo

    def units(self, parse: Build) -> list[SubsetUnit]:
        return [SubsetUnit(self.stage, subset, parse) for subset in self.subsets]

    def pending(self) -> list[Subset]:
        """The subsets that are not known to be done."""
        return [
            subset
            for subset in self.subsets
            if not subset.content_hash or self.stage.key(subset.identity(subset.content_hash)) not in self.stored_keys
        ]

    def explain(self, parse: Build) -> Iterator[Explained]:
        """With a closer reason than other units can give, since the memo knows the last run."""
        recipe, before = self.stage.recipe, self.memo.recipe
        changed = [key for key in {**before, **recipe} if before and recipe.get(key) != before.get(key)]

        def why(subset: Subset) -> str:
            if changed:
                return f"{', '.join(changed)} changed"
            if subset.content_hash:
                return "its work files are missing or damaged"
            if subset.file.uri not in self.memo.subsets:
                return "the file is new"
            return "its content changed" if self.memo.cutting == self.cutting else "the cuts changed"

        for subset, (name, size_bytes, reason) in zip(self.subsets, explain(self.units(parse)), strict=True):
            yield name, size_bytes, why(subset) if reason and self.stage.may_reuse else reason

    def report_fields(self, done: Sequence[DoneSubset]) -> dict[str, Any]:
        """What a report says of the input. It fails if that has changed since it was read."""
        check_unchanged(self.files)
        planned = [(each.file.uri, each.start) for each in self.subsets]
        found = [(item.unit.subset.file.uri, item.unit.subset.start) for item in done]
        if planned != found:
            raise AccountingError(f"{self.files[0].uri}: the finished subsets are not the planned ones.")
        hashes = [(file, key_of([each.content_hash for each in own])) for file, own in _by_file(done)]
        inputs = [InputFile(path=file.uri, size_bytes=file.size_bytes, fingerprint=key) for file, key in hashes]
        return {"subsets": count_reuse(done), "inputs": inputs}

    def finish(self, done: Sequence[DoneSubset], keep_subsets: bool, also: Iterable[Receipt] = ()) -> None:
        """After a success: remember the hashes, and remove the work that is no longer needed."""
        subsets = {file.uri: subsets if file.settled else [] for file, subsets in _by_file(done)}
        memo = Memo(recipe=self.stage.recipe, cutting=self.cutting, subsets=subsets)
        if memo != self.memo:
            write_checked(_memo_uri(self.stage), memo)
        self.stage.keep_only([*(item.receipt for item in done), *also] if keep_subsets else [])


def _by_file(done: Sequence[DoneSubset]) -> Iterator[tuple[FileInfo, list[Subset]]]:
    for file, items in groupby(done, key=lambda item: item.unit.subset.file):
        # A file that is listed twice in a row has each subset twice.
        yield file, list({item.unit.subset.start: item.unit.subset for item in items}.values())


def _memo_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "memo.json")


def make_plan(
    stage: Stage, files: list[FileInfo], cut: Callable[[FileInfo], list[Subset]], cutting: object
) -> SubsetPlan:
    """`cutting` holds every setting that `cut` depends on."""
    memo = (read_checked(_memo_uri(stage), Memo) if stage.may_reuse else None) or Memo()
    cutting_key = key_of(LAYOUT_VERSION, cutting)

    def subsets_of(file: FileInfo) -> list[Subset]:
        known = memo.subsets.get(file.uri) if memo.cutting == cutting_key else None
        return known if known and known[0].file.version == file.version else cut(file)

    def cut_some(some: list[FileInfo]) -> list[list[Subset]]:
        return list(map(subsets_of, some))

    step = len(files) // MOST_CUTTING_TURNS + 1
    with ThreadPoolExecutor(CUTTING_THREADS) as pool:
        turns = pool.map(cut_some, (files[at : at + step] for at in range(0, len(files), step)))
        by_file = [subsets for turn in turns for subsets in turn]
    subsets = [subset for of_file in by_file for subset in of_file]
    stored_keys = stage.stored_keys() if stage.may_reuse else set()
    stage = stage.model_copy(update={"may_reuse": bool(stored_keys)})
    return SubsetPlan(stage, files, subsets, list(map(len, by_file)), cutting_key, stored_keys, memo)
