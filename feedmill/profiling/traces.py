"""Writing Chrome's trace format, which Perfetto, chrome://tracing and MindStudio Insight open."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import Column, as_json, decimals, joined, write_rendered

LARGE_TRACE_BYTES = 2**30
"""About where viewers in a browser give up."""


def timestamps(times_ns: Column) -> Any:
    """Microseconds as strings, which keep the digits that a JSON number would lose."""
    return joined(b'"', decimals(times_ns, 3), b'"')


def durations(durations_ns: Column) -> Any:
    return decimals(durations_ns, 3)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + orjson.dumps(key) + b":"
            yield from _parts(item)
        yield b"}"
    else:
        yield as_json(value) if isinstance(value, np.ndarray | pa.Array | pa.ChunkedArray) else orjson.dumps(value)


class TraceWriter:
    """Each event is written with the comma before it, so the first one must come through `add`."""

    def __init__(self, write: Write) -> None:
        self._write, self._separator = write, b"\n"

    def add(self, event: dict[str, Any]) -> None:
        self._write(self._separator + orjson.dumps(event))
        self._separator = b",\n"

    def add_many(self, events: dict[str, Any]) -> None:
        """An event for each row of the columns among these fields. Other values are the same for all."""
        assert self._separator != b"\n"
        runs = groupby([self._separator, *_parts(events)], lambda part: isinstance(part, bytes))
        parts = [part for is_fixed, run in runs for part in ([b"".join(run)] if is_fixed else run)]
        write_rendered(self._write, joined(*parts))

    def name_process(self, pid: int, name: str, labels: str, sort_index: int) -> None:
        self._describe(pid, 0, "process", name=name, labels=labels, sort_index=sort_index)

    def name_thread(self, pid: int, tid: int, name: str, sort_index: int) -> None:
        self._describe(pid, tid, "thread", name=name, sort_index=sort_index)

    def _describe(self, pid: int, tid: int, what: str, **facts: object) -> None:
        for key, value in facts.items():
            self.add({"name": f"{what}_{key}", "ph": "M", "pid": pid, "tid": tid, "args": {key: value}})


@contextmanager
def trace_writer(write: Write) -> Iterator[TraceWriter]:
    write(b"[")
    yield TraceWriter(write)
    write(b"\n]\n")


def _as_perfetto_reads(times_ns: Array) -> Array:
    """Through a float, even from a string, which moves a time since 1970 by up to 256 ns."""
    whole, rest = np.divmod(times_ns, 1000)
    read = whole + rest / 1000
    return np.where(read == np.trunc(read), read.astype(np.int64) * 1000, np.round(read * 1000).astype(np.int64))


def _stack_up(spans: Iterable[tuple[int, int, int]]) -> Iterator[int]:
    """Of each span's start, its start as it is read, and its duration. It must fit its lane either way."""
    lanes: list[tuple[list[int], list[int]]] = []
    for start, read_start, duration in spans:
        for lane, (ends, read_ends) in enumerate(lanes):  # noqa: B007
            while ends and ends[-1] <= start:
                ends.pop()
            while read_ends and read_ends[-1] <= read_start:
                read_ends.pop()
            if (not ends or start + duration <= ends[-1]) and (not read_ends or read_start + duration <= read_ends[-1]):
                break
        else:
            lane, ends, read_ends = len(lanes), [], []
            lanes.append((ends, read_ends))
        ends.append(start + duration)
        read_ends.append(read_start + duration)
        yield lane


def by_track(tracks: Array) -> list[Array]:
    """The rows of each track, in their order."""
    order = np.argsort(tracks.astype(np.min_scalar_type(tracks.max(initial=0))), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(tracks[order])) + 1) if len(order) else []


def assign_lanes(tracks: Array, starts_ns: Array, durations_ns: Array) -> Array:
    """For spans in order of their starts: 0, or a further lane of the track for one that crosses another's end.

    The format demands that one thread's spans nest, and Perfetto drops those that do not.
    """
    lanes = np.zeros(len(tracks), np.int32)
    for rows in by_track(tracks):
        lengths, readings = durations_ns[rows], (starts_ns[rows], _as_perfetto_reads(starts_ns[rows]))
        exactly, as_read = (starts[1:] < np.maximum.accumulate(starts + lengths)[:-1] for starts in readings)
        crowded = np.append(False, exactly | as_read) | np.append(exactly | as_read, False)
        spans = zip(*(column[crowded].tolist() for column in (*readings, lengths)), strict=True)
        lanes[rows[crowded]] = list(_stack_up(spans))
    return lanes


def warn_if_large(path: str, size_bytes: int, keys: str) -> list[str]:
    if size_bytes < LARGE_TRACE_BYTES:
        return []
    return [f"{path} has {size_bytes / 10**9:.1f} GB, which a viewer may not open. Cut it down with {keys}."]
