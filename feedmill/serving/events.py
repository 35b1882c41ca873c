"""The events of all profiles in one order, with one id for each request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.profiling.traces import by_track
from feedmill.serving.chunks import Chunks
from feedmill.serving.ids import ids_in, unify_ids
from feedmill.serving.links import resolve_links
from feedmill.serving.load import ProfileFacts
from feedmill.serving.vocabulary import FORWARD, NAMING_A_REQUEST

LEAST_PAUSE_NS = 10 * 10**9
"""No server restarts faster, and a request that is handed on arrives sooner."""


@dataclass(frozen=True)
class Profile:
    name: str
    prof_id: str
    facts: ProfileFacts
    events: bytes
    """Its chunks. An idle process has none."""


@dataclass(frozen=True)
class Labels:
    """A column with few distinct texts. An event without one has the empty text."""

    codes: Array
    texts: list[str]

    def among(self, *texts: str) -> Array:
        return np.array([text in texts for text in self.texts], bool)[self.codes]

    def __getitem__(self, rows: Array | slice) -> Any:
        is_absent = np.array([not text for text in self.texts], bool)[self.codes[rows]]
        return pa.DictionaryArray.from_arrays(self.codes[rows], pa.array(self.texts, pa.large_string()), is_absent)


def with_values(lists: Any, values: Any) -> Any:
    return pa.LargeListArray.from_arrays(lists.offsets, values)


class Ids:
    """A written id is a value of `rid` in one profile. It holds raw ids, nearly always one. Each is a request's."""

    def __init__(self, written: list[str], of_clients: Array) -> None:
        self.originals = {written[code] for code in of_clients.tolist()} - {""}
        texts = set(written)
        held = {text: ids_in(text, texts, self.originals) for text in texts}
        self.raw_ids = sorted({raw_id for each in held.values() for raw_id in each})
        self.matches = unify_ids(self.raw_ids, self.originals)
        unified = {raw_id: self.matches[raw_id].rid if raw_id in self.matches else raw_id for raw_id in self.raw_ids}
        self.rids = sorted(set(unified.values()))
        raw_codes, codes = ({text: code for code, text in enumerate(each)} for each in (self.raw_ids, self.rids))
        self.request_of = np.array([codes[rid] for rid in unified.values()], np.int32)
        self._held = pa.array([[raw_codes[each] for each in held[text]] for text in written], pa.large_list(pa.int32()))
        self._is_one_each = all(len(each) == 1 for each in held.values())
        self.unified_texts = [",".join(map(unified.__getitem__, held[text])) for text in written]

    def raw(self, written: Any) -> Any:
        """From lists of written ids' codes to lists of raw ids' codes."""
        if self._is_one_each:
            return with_values(written, self._held.values.take(written.values))
        held = self._held.take(written.values)
        return pa.LargeListArray.from_arrays(held.offsets.take(written.offsets), held.values)


class Events:
    """A row is an event's place in the order of start, profile, table and `seq`."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = list(profiles)
        active = [place for place, profile in enumerate(profiles) if profile.events]
        self._chunks = Chunks([profiles[place].events for place in active])
        places = np.repeat(np.array(active, np.int32), self._chunks.rows_by_file)
        seq, layout, starts = (self._chunks.column(key).to_numpy() for key in ("seq", "layout", "start_ns"))
        self._order = np.lexsort((seq, layout, places, starts))
        self.profile, self.start_ns, self.end_ns = places[self._order], starts[self._order], self.numbers("end_ns")
        self.hosts = sorted({profiles[place].facts.host for place in active})
        hosts = np.searchsorted(self.hosts, [profile.facts.host for profile in profiles])
        self.host = hosts.astype(np.int32)[self.profile]
        self.name, self.domain = self.labels("name"), self.labels("domain")
        self.workers: set[int] = set(np.unique(self.profile[self.name.among(FORWARD)]).tolist())
        written, self.ambiguous_links = resolve_links([profile.facts for profile in profiles], self.workers)
        firsts = np.cumsum([0, *map(len, written)], dtype=np.int32)[active]
        self.written, self.has_ids = self._merge_ids(firsts)
        of_clients = self.written.filter(self.name.among(*NAMING_A_REQUEST)).values.unique().to_numpy()
        self.ids = Ids([text for each in written for text in each], of_clients)

    def _merge_ids(self, first_codes: Array) -> tuple[Any, Array]:
        files = zip(first_codes, self._chunks.by_file("ids"), strict=True)
        chunks = [with_values(own, own.values.to_numpy() + first) for first, each in files for own in each[0].chunks]
        has_ids = self._chunks.column("ids").is_valid().to_numpy()
        return pa.concat_arrays(chunks).take(self._order), has_ids[self._order]

    @cached_property
    def pauses_ns(self) -> Array:
        """The start and end of each time in which no profile was being written, such as between two captures."""
        lives = sorted((self.start_ns[rows[0]], self.end_ns[rows].max()) for rows in by_track(self.profile))
        starts, ends = np.array(lives).T
        pauses = np.stack([np.maximum.accumulate(ends)[:-1], starts[1:]], axis=1)
        return np.asarray(pauses[pauses[:, 1] - pauses[:, 0] > LEAST_PAUSE_NS])

    def __len__(self) -> int:
        return len(self._order)

    def numbers(self, key: str, rows: Array | slice = slice(None)) -> Array:
        """An attribute that an event lacks is NaN."""
        return np.asarray(self._chunks.column(key).to_numpy()[self._order[rows]])

    def labels(self, key: str) -> Labels:
        coded = self._chunks.column(key).dictionary_encode().combine_chunks()
        codes = coded.indices.fill_null(len(coded.dictionary)).to_numpy()
        return Labels(codes[self._order], [*coded.dictionary.to_pylist(), ""])

    def queues(self) -> Labels:
        """The queue that an event is about, which MindIE and vLLM name in different ways."""
        mindie, vllm = self.labels("status"), self.labels("scope#QueueName")
        codes = np.where(vllm.among(""), mindie.codes, vllm.codes + len(mindie.texts))
        return Labels(codes, [text.lower() for text in mindie.texts + vllm.texts])

    def of_profiles(self, values: Sequence[Any], rows: Array | slice) -> Any:
        """From a value for each profile to one for each event."""
        return pa.array(values).take(self.profile[rows])

    def stream(self, rows: Array, *columns: str, are_long: bool = True) -> Iterator[tuple[slice, Any]]:
        return self._chunks.stream(self._order[rows], columns, are_long)

    def raw_ids(self, rows: Array) -> Any:
        return self.ids.raw(self.written.take(rows))

    def mentions(self, rows: Array) -> tuple[Array, Array]:
        """For each raw id that these events name, in order: the event's row, and the id's code."""
        lists = self.raw_ids(rows)
        return np.repeat(rows, np.diff(lists.offsets.to_numpy())), lists.values.to_numpy()

    def named(self, *names: str) -> Array:
        return np.flatnonzero(self.name.among(*names))
