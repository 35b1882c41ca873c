"""Subsets that are several whole files, such as one device's logs.

As for other subsets, the key is the hash of the bytes that were really read. `hashes.json` remembers each file's hash
under its version, which only saves reading.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedmill.core import progress, storage
from feedmill.core.errors import AccountingError
from feedmill.core.hashing import content_hasher, key_of
from feedmill.core.reading.listing import check_unchanged, left_unchanged, refuse_undecodable_names
from feedmill.core.report.manifest import InputFile, SubsetCounts
from feedmill.core.settings import Model
from feedmill.core.storage import FileInfo
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles

Hashes = dict[str, str]
"""Of files' content, by `_versioned`."""


class _Memo(Model):
    hashes: Hashes


def _versioned(file: FileInfo) -> str:
    return f"{file.uri} {file.version}"


@dataclass(frozen=True)
class Bundle:
    name: str
    folder: str
    files: dict[str, FileInfo]
    """By a name that stays when the whole input is moved."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())


class BundleReader:
    """A bundle's files, hashed on their way to the parser."""

    def __init__(self, bundle: Bundle, known: Hashes) -> None:
        self.bundle, self.hashes = bundle, dict(known)

    def blocks(self, name: str) -> Iterator[bytes]:
        file, hasher = self.bundle.files[name], content_hasher()
        for block in storage.read_blocks(file.uri):
            hasher.update(block)
            progress.check()
            yield block
        self.hashes[_versioned(file)] = hasher.hexdigest()

    def read(self, name: str) -> bytes:
        return b"".join(self.blocks(name))

    def hash(self, name: str) -> str:
        if (versioned := _versioned(self.bundle.files[name])) not in self.hashes:
            sum(map(len, self.blocks(name)))
        return self.hashes[versioned]

    def key(self, stage: Stage) -> str:
        return stage.key({name: self.hash(name) for name in self.bundle.files})


BuildBundle = Callable[[BundleReader, WorkFiles], Tally]


@dataclass(frozen=True)
class DoneBundle:
    bundle: Bundle
    hashes: Hashes
    receipt: Receipt
    reused: bool


@dataclass(frozen=True)
class BundleWork:
    """All that a worker needs."""

    stage: Stage
    bundle: Bundle
    known: Hashes
    may_reuse: bool

    def find_done(self) -> DoneBundle | None:
        reader = BundleReader(self.bundle, self.known)
        receipt = self.stage.find(reader.key(self.stage)) if self.may_reuse else None
        return DoneBundle(self.bundle, reader.hashes, receipt, reused=True) if receipt else None

    def complete(self, build: BuildBundle) -> DoneBundle:
        if done := self.find_done():
            return done
        reader, inputs = BundleReader(self.bundle, {}), list(self.bundle.files.values())
        with self.stage.writing() as files, left_unchanged(inputs):
            tally, key = build(reader, files), reader.key(self.stage)
        return DoneBundle(self.bundle, reader.hashes, self.stage.save(key, files, tally), reused=False)


@dataclass(frozen=True)
class BundlePlan:
    stage: Stage
    work: list[BundleWork]

    @classmethod
    def of(cls, stage: Stage, bundles: list[Bundle], force: bool) -> "BundlePlan":
        known = memo.hashes if not force and (memo := read_checked(_memo_uri(stage), _Memo)) else {}
        may_reuse, work = not force and bool(stage.stored_keys()), []
        for bundle in bundles:
            refuse_undecodable_names(bundle.files.values())
            own = {name: known[name] for name in map(_versioned, bundle.files.values()) if name in known}
            work.append(BundleWork(stage, bundle, own, may_reuse))
        return cls(stage, work)

    def pending(self) -> list[Bundle]:
        """The bundles that are not known to be done."""
        return [each.bundle for each in self.work if len(each.known) < len(each.bundle.files) or not each.find_done()]

    def explain(self) -> Iterator[tuple[str, int, str | None]]:
        """Each bundle's name and size, and the reason why a run would build it. This writes nothing."""
        for each in self.work:
            why = "it has no result for these files and settings" if each.may_reuse else "no earlier work is used"
            yield each.bundle.name, each.bundle.size_bytes, None if each.find_done() else why

    def report_fields(self, done: Sequence[DoneBundle]) -> dict[str, Any]:
        """What a report says of the input. It fails if that has changed since it was read."""
        if [each.bundle.name for each in self.work] != [item.bundle.name for item in done]:
            raise AccountingError(f"{self.work[0].bundle.folder}: the finished subsets are not the planned ones.")
        files = {file: item.hashes[_versioned(file)] for item in done for file in item.bundle.files.values()}
        check_unchanged(list(files))
        return {
            "subsets": SubsetCounts(total=len(done), reused=sum(item.reused for item in done)),
            "inputs": [InputFile(path=f.uri, size_bytes=f.size_bytes, fingerprint=files[f]) for f in files],
        }

    def key(self, done: Sequence[DoneBundle], *more: object) -> str:
        return key_of([(item.bundle.name, item.bundle.folder, item.receipt.key) for item in done], *more)

    def finish(self, done: Sequence[DoneBundle], keep_subsets: bool) -> None:
        """After a success: remember the hashes, and remove the work that is no longer needed."""
        settled = ((item, _versioned(file)) for item in done for file in item.bundle.files.values() if file.settled)
        write_checked(_memo_uri(self.stage), _Memo(hashes={name: item.hashes[name] for item, name in settled}))
        self.stage.keep_only(item.receipt for item in done if keep_subsets)


def _memo_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "hashes.json")
