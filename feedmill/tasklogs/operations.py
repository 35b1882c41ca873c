"""What ran on a device, as users count it: each computing task and each collective. `op_summary.csv` lists them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import batches, csv_cells, decimals, write_csv
from feedmill.tasklogs.lines import Lines, name_kernels, title_of
from feedmill.tasklogs.operators import COMMUNICATION, NO_NAME, NONE, Operator
from feedmill.tasklogs.pairing import Log
from feedmill.tasklogs.slices import Columns, join_columns

HEADER = (
    "Device_id,Task ID,Stream ID,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Task Wait Time(us),"
    "Block Num,Mix Block Num,Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats"
)
UNNAMED_COLLECTIVE = "collective"
_SPAN = ("key", "start_time", "end_time")


@dataclass(frozen=True)
class Operations:
    columns: Columns
    """In order of their starts. A collective has the key of its first task."""
    operators: list[Operator]
    """To which `operator` points."""

    @property
    def is_collective(self) -> Array:
        return np.array([each.task_type == COMMUNICATION for each in self.operators], bool)[self.columns["operator"]]


def _join_calls(tasks: Columns, calls: Array) -> Columns:
    """Each from the start of its first task to the end of its last."""
    order = np.lexsort((tasks["start_time"], calls))
    firsts = np.flatnonzero(np.diff(calls[order], prepend=NONE))
    ends = np.maximum.reduceat(tasks["end_time"][order], firsts)
    return {name: column[order[firsts]] for name, column in tasks.items()} | {"end_time": ends}


def find_operations(log: Log, lines: Lines) -> Operations:
    host, graphs, own = log.host, lines.graphs, lines.columns
    call_of = np.array([each.call if each else NONE for each in host.operators])
    rows = np.flatnonzero(~own["in_graph"] & (own["computes"] | (call_of[own["launch"]] != NONE)))
    tasks = {name: own[name][rows] for name in (*_SPAN, "launch", "kernel")}
    titles = list(map(title_of, lines.kernels))
    if len(graphs["row"]):
        codes, kernels = name_kernels(log, graphs["launch"], graphs["type"])
        codes = np.where(graphs["computes"], codes, len(kernels)) + len(titles)
        tasks = join_columns([tasks, graphs | {"kernel": codes}])
        titles += map(title_of, kernels)
    if (is_called := call_of[tasks["launch"]] != NONE).any():
        called = {name: column[is_called] for name, column in tasks.items()}
        others = {name: column[~is_called] for name, column in tasks.items()}
        tasks = join_columns([others, _join_calls(called, call_of[called["launch"]])])
    if is_called.any() or len(graphs["row"]):
        order = np.argsort(tasks["start_time"], kind="stable")
        tasks = {name: tasks.pop(name)[order] for name in list(tasks)}
    coded = pa.array(tasks.pop("launch").astype(np.int64) << 32 | tasks.pop("kernel")).dictionary_encode()
    operators, places = dict[Operator, int](), []
    for launch, title in (divmod(number, 2**32) for number in coded.dictionary.to_pylist()):
        operator = (host.operators[launch] or Operator(NO_NAME))._replace(call=NONE)
        if title == len(titles):  # a graph that only waits and copies
            operator = operator._replace(task_type=COMMUNICATION)
        name = (
            operator.name if operator.name != NO_NAME else titles[title] if title < len(titles) else UNNAMED_COLLECTIVE
        )
        places.append(operators.setdefault(operator._replace(name=name), len(operators)))
    return Operations(tasks | {"operator": np.array(places, np.int32)[coded.indices.to_numpy()]}, list(operators))


def write_operations(log: Log, operations: Operations, write: Write) -> None:
    keys, starts, ends, codes = (operations.columns[name] for name in (*_SPAN, "operator"))

    def tables() -> Iterator[list[Any]]:
        cells = list(zip(*((*each[:5], *each.tensors) for each in operations.operators), strict=True))
        names, details, device = csv_cells(*cells[:3]), csv_cells(*cells[3:]), csv_cells([log.device.number])[0]
        for part in batches(len(keys)):
            progress.check()
            before = ends[part.start - 1 : part.start] if part.start else starts[:1]
            waits = np.maximum(starts[part] - np.append(before, ends[part][:-1]), 0)
            times = (
                decimals(each, 3)
                for each in (starts[part] + log.device.unix_offset_ns, ends[part] - starts[part], waits)
            )
            ids = log.tasks(keys[part]), log.streams(keys[part])
            yield [pa.repeat(device, len(waits)), *ids, names.take(codes[part]), *times, details.take(codes[part])]

    write_csv(write, HEADER.split(","), tables() if len(keys) else [])
