"""Which subsets a run has, which of them are done already, and how one gets done.

A stage remembers its last good run in `memo.json`: the cuts and content hashes of each file, under the file's
version. The memo only saves reading. Without it, subsets are hashed again and find the same receipts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from feedmill.core import progress, storage
from feedmill.core.errors import AccountingError
from feedmill.core.hashing import key_of
from feedmill.core.reading.cutting import Subset, SubsetReader, hash_content
from feedmill.core.reading.listing import check_unchanged, left_unchanged
from feedmill.core.report.manifest import InputFile, SubsetCounts
from feedmill.core.settings import Model
from feedmill.core.storage import FileInfo
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles

Build = Callable[[SubsetReader, WorkFiles], Tally]

# Cutting a remote file is mostly waiting.
CUTTING_THREADS, MOST_CUTTING_TURNS = 16, 1024


class Memo(Model):
    recipe: dict[str, Any] = {}
    cutting: str = ""
    subsets: dict[str, list[Subset]] = {}


@dataclass(frozen=True)
class Done:
    """A subset, with its content hash filled in, and the proof that it is done."""

    subset: Subset
    receipt: Receipt
    reused: bool


@dataclass(frozen=True)
class Plan:
    stage: Stage
    files: list[FileInfo]
    subsets: list[Subset]
    subset_counts: list[int]
    """Of each file."""
    cutting: str
    """The hash of the settings that decide the cuts."""
    stored_keys: set[str]
    memo: Memo

    @property
    def may_reuse(self) -> bool:
        """False on a first run, which then reads each input only once."""
        return bool(self.stored_keys)

    def pending(self) -> list[Subset]:
        """The subsets that are not known to be done."""
        return [
            subset
            for subset in self.subsets
            if not subset.content_hash or self.stage.key(subset.identity(subset.content_hash)) not in self.stored_keys
        ]

    def explain(self) -> Iterator[tuple[Subset, str | None]]:
        """Each subset with the reason why a run would build it, or None. This writes nothing."""
        recipe, before = self.stage.recipe, self.memo.recipe
        changed = [key for key in {**before, **recipe} if before and recipe.get(key) != before.get(key)]
        for subset in self.subsets:
            if not self.may_reuse:
                yield subset, "no earlier work is used"
            elif find_done(self.stage, subset):
                yield subset, None
            elif changed:
                yield subset, f"{', '.join(changed)} changed"
            elif subset.content_hash:
                yield subset, "its work files are missing or damaged"
            elif subset.file.uri not in self.memo.subsets:
                yield subset, "the file is new"
            else:
                yield subset, "its content changed" if self.memo.cutting == self.cutting else "the cuts changed"

    def report_fields(self, done: Sequence[Done]) -> dict[str, Any]:
        """What a report says of the input. It fails if that has changed since it was read."""
        check_unchanged(self.files)
        planned, found = (
            [(each.file.uri, each.start) for each in side] for side in (self.subsets, (item.subset for item in done))
        )
        if planned != found:
            raise AccountingError(f"{self.files[0].uri}: the finished subsets are not the planned ones.")
        counts = SubsetCounts(total=len(done), reused=sum(item.reused for item in done))
        return {"subsets": counts, "inputs": self._fingerprints(done)}

    def _fingerprints(self, done: Sequence[Done]) -> list[InputFile]:
        return [
            InputFile(
                path=file.uri,
                size_bytes=file.size_bytes,
                fingerprint=key_of([subset.content_hash for subset in subsets]),
            )
            for file, subsets in _by_file(done)
        ]

    def finish(self, done: Sequence[Done], keep_subsets: bool, also: Iterable[Receipt] = ()) -> None:
        """After a success: remember the hashes, and remove the work that is no longer needed."""
        subsets = {file.uri: subsets if file.settled else [] for file, subsets in _by_file(done)}
        memo = Memo(recipe=self.stage.recipe, cutting=self.cutting, subsets=subsets)
        if memo != self.memo:
            write_checked(_memo_uri(self.stage), memo)
        self.stage.keep_only([*(item.receipt for item in done), *also] if keep_subsets else [])


def _by_file(done: Sequence[Done]) -> Iterator[tuple[FileInfo, list[Subset]]]:
    for file, items in groupby(done, key=lambda item: item.subset.file):
        # A file that is listed twice in a row has each subset twice.
        yield file, list({item.subset.start: item.subset for item in items}.values())


def _memo_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "memo.json")


def make_plan(
    stage: Stage, files: list[FileInfo], cut: Callable[[FileInfo], list[Subset]], cutting: object, force: bool
) -> Plan:
    """`cutting` holds every setting that `cut` depends on."""
    memo = (None if force else read_checked(_memo_uri(stage), Memo)) or Memo()
    cutting_key = key_of(cutting)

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
    stored_keys = set() if force else stage.stored_keys()
    return Plan(stage, files, subsets, list(map(len, by_file)), cutting_key, stored_keys, memo)


def find_done(stage: Stage, subset: Subset) -> Done | None:
    content_hash = subset.content_hash or hash_content(subset)
    receipt = stage.find(stage.key(subset.identity(content_hash)))
    return Done(subset.model_copy(update={"content_hash": content_hash}), receipt, reused=True) if receipt else None


def complete_subset(stage: Stage, subset: Subset, build: Build, may_reuse: bool) -> Done:
    if may_reuse and (done := find_done(stage, subset)):
        progress.advance(subset.size_bytes)
        return done
    reader = SubsetReader(subset)
    # Parquet and Arrow are parsed and hashed in two passes, which must have seen the same bytes.
    with stage.writing() as files, left_unchanged([subset.file]):
        tally, content_hash = build(reader, files), reader.content_hash()
    receipt = stage.save(stage.key(subset.identity(content_hash)), files, tally)
    return Done(subset.model_copy(update={"content_hash": content_hash}), receipt, reused=False)
