"""Receipts: the only cache.

A stage keeps its work in one flat folder. Work files have random names, so racing writers never meet.
`<key>.json` is written after them and names each with its size and hash. The key is the hash of the
stage's recipe and of the content that was read, so a receipt can be absent but never stale.
"""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir
from typing import IO, Any

from feedmill.core import storage
from feedmill.core.errors import MissingFileError, NotReadyError
from feedmill.core.hashing import Hasher, content_hasher, hash_blocks, key_of
from feedmill.core.report.manifest import FORMAT_VERSION, Counts, DamagedRecordError, Rows, parse_stored
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import parse_checked, write_checked
from feedmill.core.work.workers import SMALL_BYTES, overlapping

_SCRATCH_SUFFIX = ".feedmill-scratch"
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.json|[0-9a-f]{32}\.(work|part)")


class WorkFile(Model):
    name: str
    size_bytes: int
    content_hash: str
    version: str
    """While storage gives the same version, the file need not be hashed to be trusted for reuse."""
    is_final: bool = False
    """Whether its hash is a SHA-256, so that S3 can copy it into an output without our reading it."""


def _hasher(is_final: bool) -> Hasher:
    return hashlib.sha256() if is_final else content_hasher()


class Tally(Model):
    """What a subset held. It says nothing about where the subset lay, or which limits applied."""

    rows: Rows = Rows()
    lines: int = 0
    """How far the subset moves the line or row number in its file."""
    counts: dict[str, int] = {}
    holds: dict[str, Counts] = {}
    """What its work files hold, such as documents and tokens, by dataset or role."""
    empty_rows: int = 0
    """Those of the written rows that hold nothing."""
    fields_seen: list[str] = []
    notes: list[str] = []


class Receipt(Model):
    format_version: int = FORMAT_VERSION
    key: str
    files: dict[str, WorkFile]
    tally: Tally


class WorkFiles:
    """The files that one piece of work writes, by role."""

    def __init__(self, folder: str, stack: ExitStack, are_final: bool) -> None:
        self._folder, self._stack, self._are_final = folder, stack, are_final
        self._open: dict[str, ExitStack] = {}
        self.writers: dict[str, storage.Writer] = {}

    def __getitem__(self, role: str) -> storage.Writer:
        if role not in self.writers:
            uri = storage.join(self._folder, f"{uuid.uuid4().hex}.work")
            self._open[role] = self._stack.enter_context(ExitStack())
            creating = storage.create(uri, _hasher(self._are_final))
            self.writers[role] = self._open[role].enter_context(creating)
        return self.writers[role]

    def close(self, role: str) -> None:
        """Finish a file early, where there are too many to keep open."""
        self._open.pop(role).close()

    def put(self, role: str, data: bytes) -> None:
        self[role].write(data)
        self.close(role)

    @contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """For a library that needs a local path. If a run is killed, the next one removes it with its other litter."""
        parent = _local_folder(self._folder)
        with storage.backend(parent), TemporaryDirectory(_SCRATCH_SUFFIX, dir=parent) as folder:
            yield folder


def _local_folder(folder: str) -> str:
    if not storage.is_local(folder):
        return gettempdir()
    with storage.backend(folder):
        os.makedirs(folder, exist_ok=True)
    return folder


class Stage(Model):
    """One kind of cached work, and where its receipts lie."""

    folder: str
    recipe: dict[str, Any]
    """All that decides the bytes, apart from the input: the stage's version, settings, the tokenizer."""
    may_reuse: bool = True
    """False with `force`. Also on a first run, which then need not read its input just to look for receipts."""
    writes_finals: bool = False

    def key(self, *content: object) -> str:
        return key_of(self.recipe, *content)

    def receipt_uri(self, key: str) -> str:
        return storage.join(self.folder, f"{key}.json")

    def find(self, key: str) -> Receipt | None:
        """The receipt for `key`, if it and all its files are whole."""
        data = storage.read_if_present(uri := self.receipt_uri(key))
        receipt = parse_checked(data, Receipt)
        if data and (receipt is None or receipt.format_version != FORMAT_VERSION):
            with suppress(DamagedRecordError):
                parse_stored(data, uri, Receipt)  # refuses a later release's, whose work we would prune
        is_whole = receipt and receipt.key == key and all(map(self._is_intact, receipt.files.values()))
        return receipt if is_whole else None

    def _is_intact(self, file: WorkFile) -> bool:
        info = storage.stat(storage.join(self.folder, file.name))
        if info is None or info.size_bytes != file.size_bytes:
            return False
        return (
            info.version == file.version
            or hash_blocks(storage.read_blocks(info.uri), _hasher(file.is_final)) == file.content_hash
        )

    @contextmanager
    def writing(self) -> Iterator[WorkFiles]:
        with ExitStack() as stack:
            yield WorkFiles(self.folder, stack, self.writes_finals)

    def save(self, key: str, written: WorkFiles, tally: Tally) -> Receipt:
        files = {
            role: WorkFile(
                name=storage.name(writer.uri),
                size_bytes=writer.size_bytes,
                content_hash=writer.digest,
                version=writer.version(),
                is_final=self.writes_finals,
            )
            for role, writer in written.writers.items()
        }
        receipt = Receipt(key=key, files=files, tally=tally)
        write_checked(self.receipt_uri(key), receipt)
        return receipt

    def read(self, receipt: Receipt, role: str) -> Iterator[bytes]:
        """A work file's blocks. The iteration fails at its end if they are not what the receipt says."""
        file = receipt.files[role]
        uri, hasher = storage.join(self.folder, file.name), _hasher(file.is_final)
        try:
            for block in storage.read_once(uri):
                hasher.update(block)
                yield block
            is_whole = hasher.hexdigest() == file.content_hash
        except MissingFileError:
            is_whole = False
        if not is_whole:
            storage.remove(self.receipt_uri(receipt.key))
            raise NotReadyError(f"{uri}: this work file is damaged. Run again, and it will be rebuilt.")

    def read_all(self, receipts: Iterable[Receipt], role: str) -> Iterator[bytes]:
        def fetch(receipt: Receipt) -> Iterable[bytes]:
            blocks = self.read(receipt, role)
            return list(blocks) if receipt.files[role].size_bytes < SMALL_BYTES else blocks

        return chain.from_iterable(overlapping(fetch, receipts, self.folder))

    def describe(self, receipts: Sequence[Receipt], role: str) -> list[storage.FileInfo]:
        """For publishing these work files unread. One whose version is not its receipt's is checked first."""
        uris = [storage.join(self.folder, receipt.files[role].name) for receipt in receipts]
        found = storage.stat_many(uris)
        for uri, receipt in zip(uris, receipts, strict=True):
            if uri not in found or found[uri].version != receipt.files[role].version:
                sum(map(len, self.read(receipt, role)))
        return [found[uri] for uri in uris]

    def read_bytes(self, receipt: Receipt, role: str) -> bytes:
        return b"".join(self.read(receipt, role))

    @contextmanager
    def scratch_file(self) -> Iterator[IO[bytes]]:
        """A local file without a name, in this folder unless that is remote."""
        folder = _local_folder(self.folder)
        with storage.backend(folder), TemporaryFile(dir=folder) as file:
            yield file

    def stored_keys(self) -> set[str]:
        names = (storage.name(file.uri) for file in storage.list_folder(self.folder).files)
        return {name.removesuffix(".json") for name in names if _OUR_NAMES.fullmatch(name) and ".json" in name}

    def keep_only(self, receipts: Iterable[Receipt]) -> None:
        """Remove all our other files. Only the holder of the work folder's lock may."""
        needed = set()
        for receipt in receipts:
            needed |= {f"{receipt.key}.json", *(file.name for file in receipt.files.values())}
        listing = storage.list_folder(self.folder)
        for folder in listing.folders:
            if folder.endswith(_SCRATCH_SUFFIX):
                storage.remove_local_tree(folder)
        for file in listing.files:
            name = storage.name(file.uri)
            if _OUR_NAMES.fullmatch(name) and name not in needed:
                storage.remove(file.uri)
        storage.abandon_uploads(f"{self.folder}/")
