"""`merge: false`: workers write the datasets themselves, in parts that are never changed.

A part is named by its content, and no trainer knows of it until a blend lists it. Its subsets get receipts for their
counts and rejects alone; its own receipt, keyed by theirs, describes its files. `packing.json` remembers which subsets
went together, so that new files go into new parts.
"""

import hashlib
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from feedmill.core import progress, storage
from feedmill.core.hashing import key_of
from feedmill.core.reading.cutting import Subset
from feedmill.core.report.manifest import OutputFile
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Receipt, Stage, Tally
from feedmill.core.work.subsets import Done, Plan, complete_subset, find_done
from feedmill.corpus.build import DatasetWriter, SubsetTokenizer
from feedmill.corpus.megatron.indexed import DatasetSummary, IndexBuilder
from feedmill.corpus.megatron.keys import PART_HASH_LETTERS

FACTS_ROLE = "facts"


class PartFacts(Model):
    datasets: dict[str, DatasetSummary]
    """One without a token has no files. Names and paths start from the parts' folder."""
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
    positions: list[int]
    """Of those subsets among the run's."""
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
            for name, writer in writers.items():
                if writer.data.size_bytes:
                    writer.index.write_to(index := self._unnamed_file(stack))
                    files += self._name("_".join(filter(None, [part.source, name])), writer.data, index)
                datasets[name] = writer.index.summary(
                    files[-1].path.removesuffix(".idx") if writer.data.size_bytes else ""
                )
        infos = (storage.stat(storage.join(self.folder, file.path)) for file in files)
        facts = PartFacts(datasets=datasets, files=files, versions=[info.version if info else "" for info in infos])
        with self.stage.writing() as work:
            work.put(FACTS_ROLE, facts.model_dump_json().encode())
        return DonePart(part.source, done, facts, self.stage.save(self._key(part, done), work, Tally()), reused=False)


class _Packing(Model):
    part_bytes: int
    parts: list[list[str]]
    file_bytes: dict[str, int] = {}
    """By place, the size of the subset's whole file."""


def _packing_uri(stage: Stage) -> str:
    return storage.join(stage.folder, "packing.json")


def _places(source: str, subsets: list[Subset]) -> Iterator[str]:
    """What finds each subset again in the next run. A file may be named more than once."""
    seen = Counter[str]()
    for subset in subsets:
        seen[place := f"{source} {subset.start} {subset.file.uri}"] += 1
        yield f"{seen[place]} {place}"


def _recognize(subsets: dict[str, Subset], stored: _Packing, source: str) -> dict[str, str]:
    """The earlier place of each subset that had one.

    A renamed file is known by its size, since hashing here would read it in one process. A wrong guess only costs time:
    whether a part is reused depends on its content alone.
    """
    sizes = stored.file_bytes
    earlier = {place: None for part in stored.parts for place in part if place.split(" ")[1] == source}
    found = {place: place for place, subset in subsets.items() if sizes.get(place) == subset.file.size_bytes}
    unclaimed: dict[tuple[int, int | None], deque[str]] = defaultdict(deque)
    for place in (place for place in sizes if place in earlier and place not in found):
        unclaimed[int(place.split(" ")[2]), sizes[place]].append(place)
    for place, subset in subsets.items():
        if place not in found and (alike := unclaimed[subset.start, subset.file.size_bytes]):
            found[place] = alike.popleft()
    return found | {place: place for place in (earlier.keys() & subsets) - found.keys() - set(found.values())}


def pack_parts(plan: Plan, sources: dict[str, slice], part_bytes: int, force: bool) -> list[Part]:
    """Subsets that were in one part stay together, in the same order. The others fill new parts."""
    stored = None if force else read_checked(_packing_uri(plan.stage), _Packing)
    stored = stored if stored and stored.part_bytes == part_bytes else _Packing(part_bytes=part_bytes, parts=[])
    seats = {place: (number, seat) for number, part in enumerate(stored.parts) for seat, place in enumerate(part)}
    packed: dict[tuple[str, int], list[tuple[int, int, str]]] = defaultdict(list)
    for source, own in sources.items():
        subsets = dict(zip(_places(source, plan.subsets[own]), plan.subsets[own], strict=True))
        earlier, newest, size_bytes = _recognize(subsets, stored, source), -1, 0
        for position, (place, subset) in enumerate(subsets.items(), own.start):
            if place in earlier:
                number, seat = seats[earlier[place]]
            else:
                if size_bytes >= part_bytes:
                    newest, size_bytes = newest - 1, 0
                number, seat, size_bytes = newest, position, size_bytes + subset.size_bytes
            packed[source, number].append((seat, position, place))
    parts = []
    for (source, _), members in packed.items():
        _, positions, places = zip(*sorted(members), strict=True)
        parts.append(Part(source, [plan.subsets[at] for at in positions], list(positions), list(places)))
    return parts


def remember_packing(stage: Stage, parts: Sequence[Part], part_bytes: int) -> None:
    members = sorted(each for part in parts for each in zip(part.positions, part.places, part.subsets, strict=True))
    file_bytes = {place: subset.file.size_bytes for _, place, subset in members}
    packing = _Packing(part_bytes=part_bytes, parts=[part.places for part in parts], file_bytes=file_bytes)
    write_checked(_packing_uri(stage), packing)
