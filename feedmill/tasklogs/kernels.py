"""`kernel_summary.csv`: the lines of every device's `task_time.csv`, by kernel."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import decimals, write_csv
from feedmill.profiling.traces import by_track
from feedmill.tasklogs.lines import Lines

TIMES = ("mean", "min", "p50", "p90", "p99", "max")


class Kernel(Model):
    kernel_name: str
    kernel_type: str
    count: int
    total_ns: int
    share: float
    mean_ns: int
    min_ns: int
    p50_ns: int
    p90_ns: int
    p99_ns: int
    max_ns: int


def write_durations(lines: Lines, write: Write) -> None:
    """A line with the kernels and their counts, then all durations by kernel: exact percentiles need every one."""
    is_line = ~lines.columns["in_graph"]
    kernels, durations = lines.columns["kernel"][is_line], (lines.columns["end_time"] - lines.columns["start_time"])
    groups, durations = by_track(kernels), durations[is_line].astype("<i8", copy=False)
    write(json.dumps([(*lines.kernels[kernels[rows[0]]], len(rows)) for rows in groups]).encode() + b"\n")
    for rows in groups:
        write(durations[rows].data)


def read_groups(data: bytes) -> Iterator[tuple[list[Any], Array]]:
    """What the first line says of each group, and its durations."""
    start = data.index(b"\n") + 1
    for *head, count in json.loads(data[:start]):
        yield head, np.frombuffer(data, "<i8", count, start)
        start += 8 * count


def summarize(stored: Iterable[bytes]) -> list[Kernel]:
    """The kernel with the most time comes first."""
    parts: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for data in stored:
        for (name, kernel_type), durations in read_groups(data):
            parts[name, kernel_type].append(durations)
    totals = {kernel: sum(int(part.sum()) for part in of_kernel) for kernel, of_kernel in parts.items()}
    kernels, total_ns = [], sum(totals.values())
    for kernel in sorted(parts, key=lambda kernel: (-totals[kernel], kernel)):
        durations = np.concatenate(parts[kernel])
        times = [durations.mean(), *np.percentile(durations, [0, 50, 90, 99, 100])]
        figures = {f"{name}_ns": round(time) for name, time in zip(TIMES, times, strict=True)}
        figures |= {"count": len(durations), "total_ns": totals[kernel]}
        share = totals[kernel] / total_ns if total_ns else 0
        kernels.append(Kernel(kernel_name=kernel[0], kernel_type=kernel[1], share=share, **figures))
    return kernels


def write_summary(kernels: list[Kernel], write: Write) -> None:
    def times(name: str) -> object:
        return decimals(pa.array([getattr(kernel, f"{name}_ns") for kernel in kernels], pa.int64()), 3)

    columns = {name: [getattr(kernel, name) for kernel in kernels] for name in ("kernel_name", "kernel_type", "count")}
    shares = decimals(pa.array([round(kernel.share * 10**5) for kernel in kernels], pa.int64()), 3)
    table = columns | {"total(us)": times("total"), "share(%)": shares} | {f"{name}(us)": times(name) for name in TIMES}
    write_csv(write, table, [table.values()])
