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
from feedmill.core.report.manifest import InputFile
from feedmill.core.settings import Model
from feedmill.core.storage import FileInfo
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Stage, Tally, WorkFiles
from feedmill.core.work.units import Done, Unit, count_reuse, find_done
from feedmill.core.work.workers import Workload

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


class BundleReader:
    """A bundle's files, hashed on their way to the parser. It adds to `hashes`."""

    def __init__(self, bundle: Bundle, hashes: Hashes) -> None:
        self.bundle, self.hashes = bundle, hashes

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


BuildBundle = Callable[[BundleReader, WorkFiles], Tally]


@dataclass
class BundleUnit(Unit):
    stage: Stage
    bundle: Bundle
    hashes: Hashes
    """Of those of its files that have been read, by this run or an earlier one."""
    parse: BuildBundle

    @property
    def name(self) -> str:
        return self.bundle.name

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.bundle.files.values())

    def key(self) -> str:
        reader = BundleReader(self.bundle, self.hashes)
        return self.stage.key({name: reader.hash(name) for name in self.bundle.files})

    def build(self, files: WorkFiles) -> Tally:
        self.hashes = {}
        with left_unchanged(list(self.bundle.files.values())):
            tally = self.parse(BundleReader(self.bundle, self.hashes), files)
            self.key()  # hashes what the parser has left unread
        return tally


DoneBundle = Done[BundleUnit]


@dataclass(frozen=True)
class BundlePlan:
    stage: Stage
    units: list[BundleUnit]

    @classmethod
    def of(cls, stage: Stage, bundles: list[Bundle], parse: BuildBundle) -> "BundlePlan":
        known = memo.hashes if stage.may_reuse and (memo := read_checked(_memo_uri(stage), _Memo)) else {}
        stage, units = stage.model_copy(update={"may_reuse": stage.may_reuse and bool(stage.stored_keys())}), []
        for bundle in bundles:
            refuse_undecodable_names(bundle.files.values())
            own = {name: known[name] for name in map(_versioned, bundle.files.values()) if name in known}
            units.append(BundleUnit(stage, bundle, own, parse))
        return cls(stage, units)

    def workload(self, python_seconds_per_mb: float, native_seconds_per_mb: float) -> Workload:
        """Of the bundles that are not known to be done."""
        pending = [unit for unit in self.units if len(unit.hashes) < len(unit.bundle.files) or not find_done(unit)]
        size_mb = sum(unit.size_bytes for unit in pending) / 1e6
        return Workload.of(len(pending), size_mb, python_seconds_per_mb, native_seconds_per_mb)

    def report_fields(self, done: Sequence[DoneBundle]) -> dict[str, Any]:
        """What a report says of the input. It fails if that has changed since it was read."""
        if [unit.name for unit in self.units] != [item.unit.name for item in done]:
            raise AccountingError(f"{self.units[0].bundle.folder}: the finished subsets are not the planned ones.")
        check_unchanged(list(hashes := _hashes(done)))
        inputs = [InputFile(path=file.uri, size_bytes=file.size_bytes, fingerprint=hashes[file]) for file in hashes]
        return {"subsets": count_reuse(done), "inputs": inputs}

    def key(self, done: Sequence[DoneBundle]) -> str:
        return key_of([(item.unit.name, item.unit.bundle.folder, item.receipt.key) for item in done])

    def finish(self, done: Sequence[DoneBundle], keep_subsets: bool) -> None:
        """After a success: remember the hashes, and remove the work that is no longer needed."""
        settled = {_versioned(file): digest for file, digest in _hashes(done).items() if file.settled}
        write_checked(_memo_uri(self.stage), _Memo(hashes=settled))
        self.stage.keep_only(item.receipt for item in done if keep_subsets)


def _hashes(done: Sequence[DoneBundle]) -> dict[FileInfo, str]:
    return {file: item.unit.hashes[_versioned(file)] for item in done for file in item.unit.bundle.files.values()}


def _memo_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "hashes.json")
