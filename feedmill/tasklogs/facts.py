"""What the report says of one device."""

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.profiling.traces import by_track
from feedmill.tasklogs.decoding import Counts
from feedmill.tasklogs.lines import Lines, name_kernels
from feedmill.tasklogs.operations import Operations
from feedmill.tasklogs.pairing import Log
from feedmill.tasklogs.platforms import TASK, WAITING_TYPES
from feedmill.tasklogs.slices import Columns

MOST_OPEN_TASKS_NAMED = 20


class OpenTask(Model):
    """A task that started, and whose end was not logged."""

    kernel_name: str
    kernel_type: str
    stream_id: int
    task_id: int
    start_unix_ns: int
    is_last_on_stream: bool
    """As a hung kernel would be. Otherwise its end record was probably lost."""


class StreamUse(Model):
    stream_id: int
    tasks: int
    busy_ns: int
    idle_ns: int
    """Between the stream's first start and its last end."""
    waiting_ns: int
    """The part of `busy_ns` in tasks and subtasks that only wait for an event or a notification."""


class TimeUse(Model):
    """The device's span, in parts that add up to it."""

    computing_ns: int = 0
    communication_ns: int = 0
    """In collectives, while nothing computes."""
    waiting_ns: int = 0
    """In tasks that wait, while neither of those runs."""
    free_ns: int = 0


class DeviceFacts(Model):
    counts: Counts = Counts()
    pairs: dict[str, int] = {}
    unmatched: int = 0
    suspect_pairs: int = 0
    never_ended: list[OpenTask] = []
    never_ended_count: int = 0
    streams: list[StreamUse] = []
    start_unix_ns: int = 0
    span_ns: int = 0
    time_use: TimeUse = TimeUse()
    working_ns: int = 0
    """The time in which any stream ran a task other than a wait."""


def newly_covered_ns(starts: Array, ends: Array) -> Array:
    """For spans in order of their starts, which may overlap: the time that no earlier one covers."""
    reach = np.maximum.accumulate(ends)
    return np.asarray(reach - np.maximum(starts, np.append(starts[:1], reach[:-1])))


def _covered_ns(starts: Array, ends: Array) -> int:
    return int(newly_covered_ns(starts, ends).sum())


def _union_ns(*parts: tuple[Columns, Array]) -> int:
    """Of some rows of each of these tables."""
    starts, ends = (np.concatenate([spans[name][rows] for spans, rows in parts]) for name in ("start_time", "end_time"))
    if (starts[1:] < starts[:-1]).any():
        starts, ends = starts[order := np.argsort(starts, kind="stable")], ends[order]
    return _covered_ns(starts, ends)


def _time_use(log: Log, lines: Lines, operations: Operations, span_ns: int) -> TimeUse:
    is_collective, is_wait = (
        operations.is_collective,
        log.device.platform.is_among(lines.columns["type"], WAITING_TYPES),
    )
    computing = busy = _union_ns((operations.columns, ~is_collective))
    if is_collective.any():
        busy = _covered_ns(operations.columns["start_time"], operations.columns["end_time"])
    taken = (
        _union_ns((operations.columns, np.ones_like(is_collective)), (lines.columns, is_wait))
        if is_wait.any()
        else busy
    )
    return TimeUse(
        computing_ns=computing,
        communication_ns=busy - computing,
        waiting_ns=taken - busy,
        free_ns=max(span_ns - taken, 0),
    )


def _never_ended(log: Log, last_starts: dict[int, int]) -> tuple[list[OpenTask], int]:
    records = log.tables[TASK.table].unmatched
    rows = np.flatnonzero(~records["is_end"])
    keys, times = records["key"][rows], records["time"][rows]
    streams, tasks = log.streams(keys), log.tasks(keys)
    last_start = np.full(2**16, np.iinfo(np.int64).min)
    last_start[list(last_starts)] = list(last_starts.values())
    is_last = (times >= last_start[streams]) & records["is_last"][rows]
    named = np.lexsort((times, ~is_last))[:MOST_OPEN_TASKS_NAMED]
    codes, kernels = name_kernels(log, log.host.kernel_of(keys[named], times[named]), records["task_type"][rows[named]])
    open_tasks = [
        OpenTask(
            kernel_name=kernels[code][0],
            kernel_type=kernels[code][1],
            stream_id=int(streams[row]),
            task_id=int(tasks[row]),
            start_unix_ns=int(times[row]) + log.device.unix_offset_ns,
            is_last_on_stream=bool(is_last[row]),
        )
        for row, code in zip(named, codes, strict=True)
    ]
    return open_tasks, len(rows)


def gather_facts(log: Log, lines: Lines, operations: Operations) -> DeviceFacts:
    tasks = log.tables[TASK.table].pairs
    starts, ends, streams = tasks["start_time"], tasks["end_time"], log.streams(tasks["key"])
    is_work = ~log.device.platform.is_among(tasks["task_type"], WAITING_TYPES)
    is_work[lines.graphs["row"]] = False  # its subtasks stand for it
    inner = np.flatnonzero(lines.columns["in_graph"])
    inner = inner[~log.device.platform.is_among(lines.columns["type"][inner], WAITING_TYPES)]
    inner_streams, span_ns = log.streams(lines.columns["key"][inner]), int(ends.max() - starts[0]) if len(starts) else 0
    uses, last_starts = [], {}
    for rows in by_track(streams):
        stream, work, busy_ns = int(streams[rows[0]]), rows[is_work[rows]], _covered_ns(starts[rows], ends[rows])
        idle_ns = int(ends[rows].max() - starts[rows[0]]) - busy_ns
        waiting_ns = max(busy_ns - _union_ns((tasks, work), (lines.columns, inner[inner_streams == stream])), 0)
        use = StreamUse(stream_id=stream, tasks=len(rows), busy_ns=busy_ns, idle_ns=idle_ns, waiting_ns=waiting_ns)
        uses.append(use)
        last_starts[stream] = int(starts[rows[-1]])
    never_ended, never_ended_count = _never_ended(log, last_starts)
    return DeviceFacts(
        counts=log.counts,
        pairs={name: len(table) for name, table in log.tables.items()},
        unmatched=sum(len(table.unmatched["key"]) for table in log.tables.values()),
        suspect_pairs=sum(int(table.pairs["may_hide_loss"].sum()) for table in log.tables.values()),
        never_ended=never_ended,
        never_ended_count=never_ended_count,
        streams=uses,
        start_unix_ns=int(starts[0]) + log.device.unix_offset_ns if len(starts) else 0,
        span_ns=span_ns,
        time_use=_time_use(log, lines, operations, span_ns),
        working_ns=_union_ns((tasks, is_work), (lines.columns, inner)),
    )
