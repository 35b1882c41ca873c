"""`merge: false`: workers write the datasets themselves, in parts that are never changed.

A part is named by its content, and no trainer knows of it until a blend lists it. Its subsets get receipts for their
counts and rejects alone; its own receipt, keyed by theirs, describes its files. `packing.json` remembers which subsets
went together, so that new files go into new parts.
"""

import hashlib
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from feedmill import progress, storage
from feedmill.config import Model
from feedmill.corpus.build import DatasetWriter, SubsetTokenizer
from feedmill.corpus.indexed import DatasetSummary, IndexBuilder
from feedmill.corpus.keys import PART_HASH_LETTERS, PART_NAME
from feedmill.hashing import key_of
from feedmill.manifest import OutputFile
from feedmill.memos import read_memo, write_memo
from feedmill.planning import Done, complete_subset, find_done
from feedmill.receipts import Receipt, Stage, Tally
from feedmill.subsets import Subset

FACTS_ROLE = "facts"

_OUR_NAMES = re.compile(rf"{PART_NAME}\.(bin|idx)|[0-9a-f]{{32}}\.part")


class PartFacts(Model):
    datasets: dict[str, DatasetSummary]
    """Those of the handler's that have a token here. Names and paths start from the parts' folder."""
    files: list[OutputFile]
    versions: list[str]


@dataclass(frozen=True)
class DonePart:
    source: str
    subsets: list[Done]
    facts: PartFacts
    receipt: Receipt
    reused: bool

    @property
    def size_bytes(self) -> int:
        return sum(item.subset.size_bytes for item in self.subsets)


@dataclass(frozen=True)
class Part:
    source: str
    subsets: list[Subset]
    places: list[str]


@dataclass(frozen=True)
class PartMaker:
    """All that a worker needs beside the part."""

    stage: Stage
    build: SubsetTokenizer
    folder: str
    may_reuse: bool

    def _key(self, part: Part, done: list[Done]) -> str:
        return self.stage.key(part.source, [item.receipt.key for item in done])

    def _is_intact(self, file: OutputFile, version: str) -> bool:
        info = storage.stat(storage.join(self.folder, file.path))
        return info is not None and (info.version == version or not file.problem(self.folder))

    def find_done(self, part: Part) -> DonePart | None:
        done = []
        for subset in part.subsets:
            if not (self.may_reuse and (item := find_done(self.stage, subset))):
                return None
            done.append(item)
        if not (receipt := self.stage.find(self._key(part, done))):
            return None
        facts = PartFacts.model_validate_json(self.stage.read_bytes(receipt, FACTS_ROLE))
        is_intact = all(map(self._is_intact, facts.files, facts.versions))
        return DonePart(part.source, done, facts, receipt, reused=True) if is_intact else None

    def _unnamed_file(self, stack: ExitStack) -> storage.Writer:
        uri = storage.join(self.folder, f"{uuid.uuid4().hex}.part")
        stack.callback((writer := storage.Writer(uri, uri, hashlib.sha256(), durable=not storage.is_s3(uri))).abort)
        return writer

    def _name(self, stem: str, data: storage.Writer, index: storage.Writer) -> Iterator[OutputFile]:
        name = f"{stem}-{key_of(data.digest, index.digest)[:PART_HASH_LETTERS]}"
        for writer, path in ((data, f"{name}.bin"), (index, f"{name}.idx")):
            storage.commit(writer.uri, writer.scratch, writer.finish())
            storage.move(writer.uri, storage.join(self.folder, path))
            yield OutputFile(path=path, size_bytes=writer.size_bytes, sha256=writer.digest)

    def complete(self, part: Part) -> DonePart:
        if found := self.find_done(part):
            progress.advance(found.size_bytes)
            return found
        handler, datasets, files = self.build.handler, {}, list[OutputFile]()
        with ExitStack() as stack:
            writers = {
                name: DatasetWriter(self._unnamed_file(stack), stack.enter_context(IndexBuilder(handler.dtype)))
                for name in handler.datasets
            }
            build = partial(self.build.tokenize_into, writers)
            done = [complete_subset(self.stage, subset, build, may_reuse=False) for subset in part.subsets]
            for name, writer in ((name, writer) for name, writer in writers.items() if writer.data.size_bytes):
                writer.index.write_to(index := self._unnamed_file(stack))
                files += self._name("_".join(filter(None, [part.source, name])), writer.data, index)
                datasets[name] = writer.index.summary(files[-1].path.removesuffix(".idx"))
        infos = (storage.stat(storage.join(self.folder, file.path)) for file in files)
        facts = PartFacts(datasets=datasets, files=files, versions=[info.version if info else "" for info in infos])
        with self.stage.writing() as work:
            work.put(FACTS_ROLE, facts.model_dump_json().encode())
        return DonePart(part.source, done, facts, self.stage.save(self._key(part, done), work, Tally()), reused=False)


class _Packing(Model):
    part_bytes: int
    parts: list[list[str]]


def _packing_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "packing.json")


def _places(source: str, subsets: list[Subset]) -> Iterator[str]:
    """What finds each subset again in the next run. A file may be named more than once."""
    seen = Counter[str]()
    for subset in subsets:
        seen[place := f"{source} {subset.start} {subset.file.uri}"] += 1
        yield f"{seen[place]} {place}"


def pack_parts(stage: Stage, sources: dict[str, list[Subset]], part_bytes: int, force: bool) -> list[Part]:
    """Subsets that were in one part stay together. The others fill new parts, in order."""
    stored = None if force else read_memo(_packing_uri(stage), _Packing)
    parts = stored.parts if stored and stored.part_bytes == part_bytes else []
    earlier = {place: number for number, places in enumerate(parts) for place in places}
    packed: dict[tuple[str, int], dict[str, Subset]] = defaultdict(dict)
    for source, subsets in sources.items():
        newest, size_bytes = -1, 0
        for subset, place in zip(subsets, _places(source, subsets), strict=True):
            if (number := earlier.get(place)) is None:
                if size_bytes >= part_bytes:
                    newest, size_bytes = newest - 1, 0
                number, size_bytes = newest, size_bytes + subset.size_bytes
            packed[source, number][place] = subset
    return [Part(source, list(by_place.values()), list(by_place)) for (source, _), by_place in packed.items()]


def remember_packing(stage: Stage, parts: Sequence[Part], part_bytes: int) -> None:
    write_memo(_packing_uri(stage), _Packing(part_bytes=part_bytes, parts=[part.places for part in parts]))


def remove_other_parts(folder: str, needed: Collection[str]) -> None:
    """Also those of failed runs. Only the holder of the lock on all that uses this folder may."""
    for file in reversed(storage.list_folder(folder).files):  # so each index goes before its data
        if _OUR_NAMES.fullmatch(storage.name(file.uri)) and storage.name(file.uri) not in needed:
            storage.remove(file.uri)
    storage.abandon_uploads(f"{folder}/")
    storage.remove_folder_if_empty(folder)
