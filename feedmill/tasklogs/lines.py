"""The lines of `task_time.csv`: tasks with their kernels' names, or in their place their subtasks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import batches, decimals, write_csv
from feedmill.tasklogs.host import Host
from feedmill.tasklogs.operators import NO_NAME
from feedmill.tasklogs.pairing import Log
from feedmill.tasklogs.platforms import COMPUTING_TYPES, SUBTASK, SUBTASK_TYPES, TASK
from feedmill.tasklogs.slices import Columns, join_columns
from feedmill.tasklogs.time_index import TimeIndex

HEADER = "Device_id,kernel_name,kernel_type,stream_id,task_id,task_time(us),task_start(us),task_stop(us)"
SUSPECTS_HEADER = "table_name,stream_id,task_id,task_time(us),task_start(us),task_stop(us)"
NO_SUBTASK = 2**32 - 1
TYPES_THAT_SAY_NOTHING = ("", "FFTS_PLUS")
KERNEL_TYPES = re.compile(r"\d*|.*KERNEL.*|FFTS_PLUS|STARS_COMMON|MULTIPLE_TASK")
"""The host's types that may compute. The runtime's own control tasks run on the same cores."""


@dataclass(frozen=True)
class Lines:
    """In order of their starts. Those `in_graph` are the subtasks of a graph, which only the timeline shows."""

    columns: Columns
    kernels: list[tuple[str, str]]
    """The name and type to which `kernel` points."""
    graphs: Columns
    """The tasks of those subtasks, with their `row` among all tasks and whether any subtask `computes`."""

    def texts(self, part: int) -> Any:
        return pa.array([kernel[part] for kernel in self.kernels], pa.large_string())


def name_kernels(log: Log, launches: Array, device_types: Array) -> tuple[Array, list[tuple[str, str]]]:
    """`device_types` has task types, and after those subtask types."""
    type_names = log.device.platform.task_types + SUBTASK_TYPES
    combined = pa.array(launches.astype(np.int64) * len(type_names) + device_types).dictionary_encode()
    kernels, places = dict[tuple[str, str], int](), []
    for number in combined.dictionary.to_pylist():
        name, host_type = log.host.kernels[number // len(type_names)]
        kernel = name, type_names[number % len(type_names)] if host_type in TYPES_THAT_SAY_NOTHING else host_type
        places.append(kernels.setdefault(kernel, len(kernels)))
    return np.array(places, np.int32)[combined.indices.to_numpy()], list(kernels)


def _with_subtasks(log: Log, lines: Columns, subtasks: Columns) -> tuple[Columns, Columns]:
    """The lines, and the graphs."""
    index = TimeIndex(subtasks["key"], subtasks["start_time"])
    firsts = index.places(lines["key"], lines["start_time"])
    counts = index.places(lines["key"], lines["end_time"] + 1) - firsts
    parents = np.repeat(np.arange(len(counts)), counts)
    rows = index.rows(np.arange(len(parents)) + (firsts - (np.cumsum(counts) - counts))[parents])
    is_graph = np.zeros(len(counts), bool)
    is_graph[parents[subtasks["subtask_id"][rows] > 0]] = True
    of_subtasks = {name: subtasks[name][rows] for name in ("key", "start_time", "end_time", "subtask_id")} | {
        "type": subtasks["subtask_type"][rows] + np.uint16(len(log.device.platform.task_types)),
        "launch": lines["launch"][parents],
        "in_graph": is_graph[parents],
        "parent": parents,
    }
    whole, graph_rows = np.flatnonzero(counts == 0), np.flatnonzero(is_graph)
    computes = np.isin(graph_rows, parents[log.device.platform.is_among(of_subtasks["type"], COMPUTING_TYPES)])
    graphs = {name: column[graph_rows] for name, column in lines.items()} | {"row": graph_rows, "computes": computes}
    lines = join_columns([{name: column[whole] for name, column in lines.items()} | {"parent": whole}, of_subtasks])
    order = np.argsort(lines.pop("parent"), kind="stable")
    order = order[np.argsort(lines["start_time"][order], kind="stable")]
    return {name: lines.pop(name)[order] for name in list(lines)}, graphs


def _may_compute(host: Host) -> Array:
    """For each launch. Where operators are known, one without an operator and without a name is the runtime's own."""
    knows_operators = any(host.operators)
    return np.array(
        [
            bool(KERNEL_TYPES.fullmatch(kind)) and not (knows_operators and kind and name == NO_NAME and not operator)
            for (name, kind), operator in zip(host.kernels, host.operators, strict=True)
        ]
    )


def make_lines(log: Log) -> Lines:
    tasks = log.tables[TASK.table].pairs
    keys, starts = tasks["key"], tasks["start_time"]
    launches = [log.host.kernel_of(keys[part], starts[part]) for part in batches(len(keys) or 1)]
    lines = {name: tasks[name] for name in ("key", "start_time", "end_time")} | {
        "type": tasks["task_type"],
        "launch": np.concatenate(launches),
        "subtask_id": np.full(len(keys), NO_SUBTASK, np.uint32),
        "in_graph": np.zeros(len(keys), bool),
    }
    graphs = {name: column[:0] for name, column in lines.items()} | {
        "row": np.empty(0, int),
        "computes": np.empty(0, bool),
    }
    if subtasks := log.tables.get(SUBTASK.table):
        lines, graphs = _with_subtasks(log, lines, subtasks.pairs)
    lines["kernel"], kernels = name_kernels(
        log, np.where(lines["in_graph"], log.host.labels[-1], lines["launch"]), lines["type"]
    )
    lines["computes"] = (
        log.device.platform.is_among(lines["type"], COMPUTING_TYPES) & _may_compute(log.host)[lines["launch"]]
    )
    return Lines(lines, kernels, graphs)


def title_of(kernel: tuple[str, str]) -> str:
    return kernel[kernel[0] == NO_NAME]


def _ids_and_times(log: Log, columns: Columns, rows: Array) -> list[Any]:
    keys, starts, ends = (columns[name][rows] for name in ("key", "start_time", "end_time"))
    times = (ends - starts, starts + log.device.unix_offset_ns, ends + log.device.unix_offset_ns)
    return [log.streams(keys), log.tasks(keys), *(decimals(each, 3) for each in times)]


def write_task_times(log: Log, lines: Lines, write: Write) -> None:
    names, types, device = lines.texts(0), lines.texts(1), pa.array([log.device.number])

    def tables() -> Iterator[list[Any]]:
        for part in batches(len(lines.columns["key"])):
            progress.check()
            rows = np.flatnonzero(~lines.columns["in_graph"][part]) + part.start
            kernels = [pa.DictionaryArray.from_arrays(lines.columns["kernel"][rows], each) for each in (names, types)]
            yield [pa.repeat(device[0], len(rows)), *kernels, *_ids_and_times(log, lines.columns, rows)]

    write_csv(write, HEADER.split(","), tables())


def write_suspects(log: Log, write: Write) -> None:
    def tables() -> Iterator[list[Any]]:
        for name, table in log.tables.items():
            rows = np.flatnonzero(table.pairs["may_hide_loss"])
            for part in batches(len(rows)):
                yield [pa.repeat(name, len(rows[part])), *_ids_and_times(log, table.pairs, rows[part])]

    write_csv(write, SUSPECTS_HEADER.split(","), tables())
