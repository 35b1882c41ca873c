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
from dataclasses import dataclass, field
from functools import partial

from feedmill.core import storage
from feedmill.core.hashing import key_of
from feedmill.core.reading.cutting import Subset
from feedmill.core.report.manifest import OutputFile
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.subsets import DoneSubset, SubsetPlan, SubsetUnit
from feedmill.core.work.units import Done, Unit, build, find_done
from feedmill.corpus.build import DatasetWriter, SubsetTokenizer
from feedmill.corpus.megatron.indexed import DatasetSummary, IndexBuilder
from feedmill.corpus.megatron.names import PART_HASH_LETTERS

FACTS_ROLE = "facts"


class PartFacts(Model):
    datasets: dict[str, DatasetSummary]
    """One without a token has no files. Names and paths start from the parts' folder."""
    files: list[OutputFile]
    versions: list[str]


@dataclass(frozen=True)
class Part:
    source: str
    subsets: list[Subset]
    positions: list[int]
    """Of those subsets among the run's."""
    places: list[str]


@dataclass
class PartUnit(Unit):
    stage: Stage
    tokenizer: SubsetTokenizer
    folder: str
    part: Part
    subsets: list[DoneSubset] = field(init=False)
    facts: PartFacts = field(init=False)
    """Both are known once it is found or built."""
    reports_progress = True

    @property
    def name(self) -> str:
        return f"the part from {self.part.subsets[0].name}"

    @property
    def size_bytes(self) -> int:
        return sum(subset.size_bytes for subset in self.part.subsets)

    def key(self) -> str:
        return self.stage.key(self.part.source, [item.receipt.key for item in self.subsets])

    def _is_intact(self, file: OutputFile, version: str) -> bool:
        info = storage.stat(storage.join(self.folder, file.path))
        return info is not None and (info.version == version or not file.problem(self.folder))

    def find(self) -> Receipt | None:
        """It stops at the first subset that is not done, so that new input is not read twice."""
        self.subsets = []
        for subset in self.part.subsets:
            if not (item := find_done(SubsetUnit(self.stage, subset, self.tokenizer))):
                return None
            self.subsets.append(item)
        if not (receipt := super().find()):
            return None
        self.facts = PartFacts.model_validate_json(self.stage.read_bytes(receipt, FACTS_ROLE))
        return receipt if all(map(self._is_intact, self.facts.files, self.facts.versions)) else None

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

    def build(self, files: WorkFiles) -> Tally:
        handler, datasets, named = self.tokenizer.handler, {}, list[OutputFile]()
        with ExitStack() as stack:
            writers = {
                name: DatasetWriter(self._unnamed_file(stack), stack.enter_context(IndexBuilder(handler.dtype)))
                for name in handler.datasets
            }
            parse = partial(self.tokenizer.tokenize_into, writers)
            self.subsets = [build(SubsetUnit(self.stage, subset, parse)) for subset in self.part.subsets]
            for item in self.subsets:
                item.unit.parse = self.tokenizer  # open files cannot travel back from a worker
            for name, writer in writers.items():
                if has_tokens := writer.data.size_bytes:
                    writer.index.write_to(index := self._unnamed_file(stack))
                    named += self._name("_".join(filter(None, [self.part.source, name])), writer.data, index)
                datasets[name] = writer.index.summary(named[-1].path.removesuffix(".idx") if has_tokens else "")
        infos = storage.stat_many(uris := [storage.join(self.folder, file.path) for file in named])
        versions = [infos[uri].version if uri in infos else "" for uri in uris]
        self.facts = PartFacts(datasets=datasets, files=named, versions=versions)
        files.put(FACTS_ROLE, self.facts.model_dump_json().encode())
        return Tally()


DonePart = Done[PartUnit]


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


def pack_parts(plan: SubsetPlan, sources: dict[str, slice], part_bytes: int, force: bool) -> list[Part]:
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
