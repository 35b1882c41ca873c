"""A run's new files, which no reader sees yet."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedmill.core import progress, storage
from feedmill.core.errors import FeedmillError
from feedmill.core.hashing import hash_blocks, key_of
from feedmill.core.publish import ownership
from feedmill.core.publish.early_join import EarlyJoin
from feedmill.core.publish.outputs import Journal, Output
from feedmill.core.report.manifest import Counts, OutputFile, Report
from feedmill.core.storage import FileInfo, Write
from feedmill.core.work.receipts import Receipt, Stage
from feedmill.core.work.workers import map_in_order, mostly_waits, overlapping

MOST_BYTES_READ_FOR_SHA256 = 10**9


@dataclass(frozen=True)
class NewFile:
    key: str
    """The hash of all that decides its bytes."""
    content: Callable[[Write], Counts | None] | tuple[Stage, Receipt, str]
    """What writes it, and may return what it has written for the accounts. Or a work file, by its role."""
    size_bytes: int = 0
    """If it is known beforehand."""
    counts: Counts | None = None
    """What a copy holds, as counted when its work file was written."""

    @classmethod
    def copy_of(cls, stage: Stage, receipt: Receipt, role: str, counts: Counts | None = None) -> "NewFile":
        file = receipt.files[role]
        return cls(key_of(file.content_hash), (stage, receipt, role), file.size_bytes, counts)


class Staging:
    def __init__(self, output: Output, earlier: Report | None, early_join: EarlyJoin) -> None:
        """`earlier` is the published manifest, if its files may be kept."""
        self.output, self.earlier, self._early_join = output, earlier, early_join
        self._intact = ownership.intact_files(output) if earlier and earlier.file_keys else {}
        self._abandons: list[Callable[[], None]] = []
        self._new: dict[str, storage.Ticket] = {}
        self._never_absent: dict[str, storage.Ticket] = {}
        self.files: dict[str, OutputFile] = {}
        self.keys: dict[str, str] = {}
        self.counts: dict[str, Counts] = {}
        """What the files hold, by path. Whoever stages a file enters it."""
        self.owed: Counts = {}
        """What they must hold together, going by the receipts."""

    @contextmanager
    def create(self, path: str, is_never_absent: bool = False) -> Iterator[storage.Writer]:
        storage.abandon_uploads(uri := self.output.uri(path), exact=True)
        writer = storage.Writer(uri, self.output.scratch_uri(path), hashlib.sha256(), durable=True)
        self._abandons.append(writer.abort)
        yield writer
        (self._never_absent if is_never_absent else self._new)[path] = writer.finish()
        self.files[path] = OutputFile(path=path, size_bytes=writer.size_bytes, sha256=writer.digest)

    def join(self, path: str, sources: Sequence[FileInfo], blocks: Iterable[bytes], **hashes: Any) -> None:
        """The sources back to back, whose checked content `blocks` gives.

        S3 joins them on its server where that spares a transfer. With the file's `hashes`, they are not even read.
        """
        if not storage.is_worth_joining(uri := self.output.uri(path), sources):
            with self.create(path) as writer:
                for block in blocks:
                    writer.write(block)
            return
        hashes = hashes or {"sha256": hash_blocks(blocks, hashlib.sha256())}
        self._abandons.append(abandon := partial(storage.abandon_uploads, uri, exact=True))
        abandon()
        self._new[path] = storage.join_on_server(uri, sources, self.output.scratch_uri(path))
        self.files[path] = OutputFile(path=path, size_bytes=sum(source.size_bytes for source in sources), **hashes)

    def join_work(self, path: str, stage: Stage, receipts: Sequence[Receipt], role: str) -> None:
        """The work files of one role, back to back."""
        if joined := self._early_join.take(receipts, role, scratch := self.output.scratch_uri(path)):
            self._abandons.append(partial(storage.remove, scratch))
            self._new[path] = []
            self.files[path] = OutputFile(path=path, size_bytes=joined.size_bytes, sha256=joined.digest)
            return
        files, hashes = [receipt.files[role] for receipt in receipts], dict[str, Any]()
        if len(files) == 1 and files[0].is_final:
            hashes = {"sha256": files[0].content_hash}
        elif len(files) > 1 and sum(file.size_bytes for file in files) > MOST_BYTES_READ_FOR_SHA256:
            hashes = {"sha256": None, "pieces": [(file.size_bytes, file.content_hash) for file in files]}
        recorded = [FileInfo(storage.join(stage.folder, file.name), file.size_bytes, file.version) for file in files]
        sources = stage.describe(receipts, role) if storage.is_worth_joining(self.output.uri(path), recorded) else []
        self.join(path, sources, progress.counted(stage.read_all(receipts, role)), **hashes)

    def keep(self, key: str, *paths: str) -> bool:
        """Take over published files that were made under this key, if the storage can. On S3 they just stay."""
        self.keys |= dict.fromkeys(paths, key)
        earlier_keys = self.earlier.file_keys if self.earlier else {}
        if not all(earlier_keys.get(path) == key and path in self._intact for path in paths):
            return False
        if not storage.is_s3(self.output.folder):
            if not all(storage.link(self.output.uri(path), self.output.scratch_uri(path)) for path in paths):
                for path in paths:  # or writing it anew would write through the link
                    storage.remove(self.output.scratch_uri(path))
                return False
            self._new |= {path: [] for path in paths}
        self.files |= {path: self._intact[path] for path in paths}
        return True

    def add_files(self, files: dict[str, NewFile], threads: int) -> None:
        """Only those whose keys have changed are written."""
        counted = self.earlier.file_counts if self.earlier else {}

        def add(path: str) -> Counts | None:
            file = files[path]
            self.keys[path] = file.key
            if counted and self.keep(file.key, path):
                return file.counts or counted.get(path)
            if callable(file.content):
                with self.create(path) as writer:
                    return file.content(writer.write)
            stage, receipt, role = file.content
            self.join_work(path, stage, [receipt], role)
            return file.counts

        progress.begin("Publishing", sum(file.size_bytes for file in files.values()))
        sizes = [file.size_bytes for file in files.values()]
        is_waiting = threads > 1 and all(sizes) and mostly_waits(self.output.folder, sizes)
        held = overlapping(add, files, self.output.folder) if is_waiting else map_in_order(add, files, threads)
        self.counts |= {path: counts for path, counts in zip(files, held, strict=True) if counts}

    def report_fields(self) -> dict[str, Any]:
        return {
            "outputs": [self.files[path] for path in sorted(self.files)],
            "file_keys": dict(sorted(self.keys.items())),
            "file_counts": dict(sorted(self.counts.items())),
        }

    def journal(self, manifest: Report) -> Journal:
        """It refuses to replace or remove a file that is not this output's."""
        leaving = ownership.files_to_clear(self.output, manifest, self._new.keys())
        return Journal(
            old=[*leaving, *self._new],
            new=self._new,
            never_absent=self._never_absent,
            manifest=manifest,
            old_manifest=self.output.read_manifest(),
        )

    def abort(self) -> None:
        for abandon in self._abandons:
            with suppress(FeedmillError):  # the error that got us here matters more
                abandon()
