"""`chrome_tracing.json`: a process for each of the server's, an arrow for each request, and counters."""

from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.errors import ConfigError
from feedmill.core.settings import nearest
from feedmill.core.storage import Write
from feedmill.profiling import traces
from feedmill.profiling.text_columns import batches, joined
from feedmill.serving.cells import BatchLists, after_a_field
from feedmill.serving.config import ServingConfig
from feedmill.serving.events import Events
from feedmill.serving.kvcache import CacheSamples
from feedmill.serving.vocabulary import KV_DOMAINS

FIRST_SPARE_PID = 2**22 + 1
"""Linux gives none this high."""
ONE_THREAD_DOMAINS = ("Request", "RequestState")
MOST_SUGGESTED_FROM = 10_000


def chosen_requests(events: Events, config: ServingConfig) -> Array:
    """By a request's code, whether the trace follows it."""
    ids, is_chosen = events.ids, np.full(len(events.ids.rids), not config.request)
    for wanted in config.request or []:
        if wanted not in ids.raw_ids:
            raise ConfigError(f"request: no event names {wanted}.{nearest(wanted, ids.rids[:MOST_SUGGESTED_FROM])}")
        is_chosen[ids.request_of[ids.raw_ids.index(wanted)]] = True
    return is_chosen


def _distinct(*columns: Array) -> tuple[Array, Array]:
    """A number for each distinct combination, in order of their first rows, and those rows."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = pa.array(column).dictionary_encode()
        numbers = pa.array(numbers * len(codes.dictionary) + codes.indices.to_numpy()).dictionary_encode().indices
        numbers = numbers.to_numpy().astype(np.int64)
    return numbers, np.unique(numbers, return_index=True)[1]


class _Timeline:
    def __init__(self, events: Events, config: ServingConfig, trace: traces.TraceWriter) -> None:
        self._events, self._config, self._trace = events, config, trace
        self._is_chosen, self._life_ns = chosen_requests(events, config), (0, np.iinfo(np.int64).max)
        self._is_ours = np.ones(len(events), bool)
        if config.request:
            naming = np.concatenate([rows for rows, _ in self._mentions(np.arange(len(events)))])
            self._life_ns = events.start_ns[naming[0]], events.end_ns[naming].max()
            self._is_ours = ~events.has_ids
            self._is_ours[naming] = True
        self._is_in_time = self._in_time(events.start_ns, events.end_ns)
        self._used_pids: set[int] = set()
        self._pids = self._name_processes()

    def _in_time(self, starts_ns: Any, ends_ns: Any) -> Any:
        is_in_life = (ends_ns >= self._life_ns[0]) & (starts_ns <= self._life_ns[1])
        return is_in_life & self._config.in_window(starts_ns, ends_ns, int(self._events.start_ns[0]))

    def _mentions(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """In batches and in order, each event's row with each chosen request that it names, once."""
        for part in batches(len(rows)):
            naming, raw = self._events.mentions(rows[part])
            pairs = pa.array(naming << 32 | self._events.ids.request_of[raw]).unique().to_numpy()
            pairs = pairs[self._is_chosen[pairs & 0xFFFFFFFF]]
            yield pairs >> 32, pairs & 0xFFFFFFFF

    def _free_pid(self, wanted: int) -> int:
        """Two hosts may have the same."""
        if wanted in self._used_pids or not 0 < wanted < 2**31:
            wanted = next(pid for pid in range(FIRST_SPARE_PID, 2**31) if pid not in self._used_pids)
        self._used_pids.add(wanted)
        return wanted

    def _name_processes(self) -> Array:
        events, pids = self._events, self._events.numbers("pid")
        processes, firsts = _distinct(events.host, pids)
        shown: list[int] = []
        for row in firsts.tolist():
            place, own = int(events.profile[row]), int(pids[row])
            facts, pid = events.profiles[place].facts, self._free_pid(own)
            labels = [facts.host, *[f"dp{facts.dp_rank}"] * (facts.dp_rank is not None), *[f"pid {own}"] * (pid != own)]
            is_worker = place in events.workers
            name, sort_index = "forward" if is_worker else "schedule", is_worker * len(firsts) + len(shown)
            self._trace.name_process(pid, name, ",".join(labels), sort_index)
            shown.append(pid)
        return np.array(shown)[processes]

    def _name_threads(self, rows: Array) -> Array:
        """A thread of the trace is one domain of one real thread. Its number is unique in the whole trace."""
        events, starts = self._events, self._events.start_ns[rows]
        is_pooled, real = events.domain.among(*ONE_THREAD_DOMAINS)[rows], events.numbers("tid", rows)
        tracks, _ = _distinct(self._pids[rows], events.domain.codes[rows], np.where(is_pooled, 0, real))
        lanes = traces.assign_lanes(tracks, starts, events.end_ns[rows] - starts)
        threads, firsts = _distinct(tracks, lanes)
        for thread, at in enumerate(firsts.tolist()):
            name = events.domain.texts[events.domain.codes[rows[at]]] + ("" if is_pooled[at] else f"({real[at]})")
            name += f" ({lanes[at] + 1})" if lanes[at] else ""
            self._trace.name_thread(int(self._pids[rows[at]]), thread + 1, name, int(tracks[at]))
        tids = np.zeros(len(events), np.int32)
        tids[rows] = threads + 1
        return tids

    def add_events(self) -> None:
        events, lists = self._events, BatchLists(self._events, is_csv=False)
        is_slice = ~events.name.among("") & ~events.domain.among(*KV_DOMAINS)
        rows = np.flatnonzero(self._is_ours & self._is_in_time & is_slice)
        tids = self._name_threads(rows)
        for part, stored in events.stream(rows, "items", "attributes"):
            own, attributes = rows[part], stored["attributes"].fill_null(b"{}")
            lengths = events.end_ns[own] - events.start_ns[own]
            with_ids = joined(b'{"res_list":', lists.render(own, stored["items"]), after_a_field(attributes))
            fields = {"name": events.name[own], "ph": pa.array(["I", "X"]).take(np.sign(lengths))}
            fields |= {"pid": self._pids[own], "tid": tids[own], "ts": traces.timestamps(events.start_ns[own])}
            fields |= {"dur": traces.durations(lengths), "args": pc.if_else(events.has_ids[own], with_ids, attributes)}
            self._trace.add_many(fields)
        self._add_arrows(rows, tids)

    def _add_arrows(self, rows: Array, tids: Array) -> None:
        events, rids = self._events, pa.array(self._events.ids.rids, pa.large_string())
        firsts, lasts = np.full(len(rids), len(events)), np.full(len(rids), -1)
        for naming, requests in self._mentions(rows):
            np.minimum.at(firsts, requests, naming)
            np.maximum.at(lasts, requests, naming)
        flow_names = pa.array([f"flow_{rid}" for rid in events.ids.rids], pa.large_string())
        for naming, requests in self._mentions(rows):
            goes_on = firsts[requests] < lasts[requests]
            naming, requests = naming[goes_on], requests[goes_on]
            for part in batches(len(naming)):
                own, codes = naming[part], requests[part]
                phases = pa.array(["t", "s", "f"]).take((own == firsts[codes]) + 2 * (own == lasts[codes]))
                fields = {"name": flow_names.take(codes), "cat": "request", "id": codes + 1, "ph": phases, "bp": "e"}
                place = {"pid": self._pids[own], "tid": tids[own], "ts": traces.timestamps(events.start_ns[own])}
                self._trace.add_many(fields | place)

    def _add_counter(self, rows: Array, names: Any, key: str, values: Array) -> None:
        kept = np.flatnonzero(self._is_in_time[rows] & ~np.isnan(values))
        for own in (kept[part] for part in batches(len(kept))):
            place = {"pid": self._pids[rows[own]], "ts": traces.timestamps(self._events.start_ns[rows[own]])}
            self._trace.add_many({"name": names.take(own), "ph": "C", **place, "args": {key: values[own]}})

    def add_counters(self, samples: CacheSamples) -> None:
        events, rows, queues = self._events, samples.rows, self._events.queues()
        ranks = pa.array(events.numbers("scope#dp", rows), from_pandas=True).cast(pa.string())
        domains = events.domain[rows].dictionary_decode().cast(pa.string())
        names = pc.coalesce(pc.binary_join_element_wise(domains, ranks, "-dp"), domains)
        self._add_counter(rows, names, "Device Block", samples.columns["free_blocks"])
        rows = np.flatnonzero(~queues.among(""))
        self._add_counter(rows, queues[rows], "Queue Size", events.numbers("QueueSize=", rows))

    def _shows(self, event: dict[str, Any]) -> bool:
        config = self._config
        if event.get("ph") == "M" or not (config.request or config.from_ms is not None or config.to_ms is not None):
            return True
        try:
            start_ns, length_ns = (int(Decimal(event.get(key, 0)) * 1000) for key in ("ts", "dur"))
        except (InvalidOperation, TypeError, ValueError, OverflowError):
            return True
        return bool(self._in_time(start_ns, start_ns + length_ns))

    def add_ready_events(self, folder_index: int, lines: bytes) -> None:
        pids: dict[int, int] = {}
        for line in lines.splitlines():
            for event in filter(self._shows, orjson.loads(line)):
                if event.get("ph") in ("s", "t", "f") and "id" in event:
                    event["id"] = f"{event['id']}_{folder_index}"
                if isinstance(pid := event.get("pid"), int):
                    event["pid"] = pids.get(pid) or pids.setdefault(pid, self._free_pid(pid))
                self._trace.add(event)


def write_timeline(
    events: Events, samples: CacheSamples, ready_traces: Iterable[bytes], config: ServingConfig, write: Write
) -> None:
    with traces.trace_writer(write) as trace:
        timeline = _Timeline(events, config, trace)
        timeline.add_events()
        timeline.add_counters(samples)
        for folder_index, lines in enumerate(ready_traces):
            timeline.add_ready_events(folder_index, lines)
