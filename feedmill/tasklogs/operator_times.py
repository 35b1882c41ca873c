"""`operator_summary.csv`, and what the report says of each operator across all devices."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.core.storage import Write
from feedmill.profiling.baseline import Timing, time_figures
from feedmill.profiling.text_columns import decimals, write_csv
from feedmill.profiling.traces import by_track
from feedmill.tasklogs.kernels import read_groups
from feedmill.tasklogs.operations import Operations
from feedmill.tasklogs.operators import COMMUNICATION
from feedmill.tasklogs.pairing import Log

MOST_TIMED = 2000


class Call(Model):
    device: str
    stream_id: int
    task_id: int
    at_ms: float
    """From the device's first operator."""
    duration_ns: int


class OperatorTimes(Model):
    name: str
    is_collective: bool
    count: int
    total_ns: int
    share: float
    p50_ns: int
    p99_ns: int
    outliers: int
    """Calls that take over twice the median, and lie more than three interquartile ranges above the upper quartile."""
    longest: Call
    total_ns_by_device: dict[str, int]


class _OnDevice(NamedTuple):
    longest: Call
    durations: Array


ByOperator = dict[tuple[str, bool], list[_OnDevice]]


def write_operator_durations(log: Log, operations: Operations, write: Write) -> None:
    """As `kernels.write_durations` does, with each operator's longest call."""
    columns, names = operations.columns, dict[tuple[str, bool], int]()
    places = [
        names.setdefault((each.name, each.task_type == COMMUNICATION), len(names)) for each in operations.operators
    ]
    groups, durations = (
        by_track(np.array(places, np.int32)[columns["operator"]]),
        columns["end_time"] - columns["start_time"],
    )
    longest = np.array([rows[durations[rows].argmax()] for rows in groups], int)
    keys, at_ms = columns["key"][longest], (columns["start_time"][longest] - columns["start_time"][:1].sum()) / 1e6
    heads = zip(
        names, log.streams(keys).tolist(), log.tasks(keys).tolist(), at_ms.tolist(), map(len, groups), strict=True
    )
    write(json.dumps(list(heads)).encode() + b"\n")
    for rows in groups:
        write(durations[rows].astype("<i8", copy=False).data)


def gather(stored: Iterable[tuple[str, bytes]]) -> ByOperator:
    """From each device's name and file. The operator with the most time comes first."""
    found: ByOperator = defaultdict(list)
    for device, data in stored:
        for ((name, is_collective), stream, task, at_ms), durations in read_groups(data):
            longest = Call(device=device, stream_id=stream, task_id=task, at_ms=at_ms, duration_ns=durations.max())
            found[name, is_collective].append(_OnDevice(longest, durations))
    return dict(sorted(found.items(), key=lambda pair: (-sum(int(each.durations.sum()) for each in pair[1]), pair[0])))


def _outlier_bound(durations: Array) -> float:
    lower, median, upper = np.percentile(durations, [25, 50, 75])
    return float(max(2 * median, upper + 3 * (upper - lower)))


def summarize(operators: ByOperator, most: int) -> Iterator[OperatorTimes]:
    all_ns = sum(int(each.durations.sum()) for parts in operators.values() for each in parts)
    for (name, is_collective), parts in list(operators.items())[:most]:
        durations = np.concatenate([each.durations for each in parts])
        p50, p99 = np.percentile(durations, [50, 99])
        yield OperatorTimes(
            name=name,
            is_collective=is_collective,
            count=len(durations),
            total_ns=durations.sum(),
            share=durations.sum() / (all_ns or 1),
            p50_ns=round(p50),
            p99_ns=round(p99),
            outliers=np.count_nonzero(durations > _outlier_bound(durations)),
            longest=max((each.longest for each in parts), key=lambda call: call.duration_ns),
            total_ns_by_device={each.longest.device: int(each.durations.sum()) for each in parts},
        )


def timings(operators: ByOperator) -> Iterator[Timing]:
    """All cards' calls are taken in order of their progress, so that one slow card does not pass for noise."""
    for (name, is_collective), parts in list(operators.items())[:MOST_TIMED]:
        durations = parts[0].durations
        if len(parts) > 1:
            progress = np.concatenate([np.arange(len(each.durations)) / len(each.durations) for each in parts])
            durations = np.concatenate([each.durations for each in parts])[np.argsort(progress, kind="stable")]
        yield from time_figures(name, durations / 1e6, ("mean",), is_effect=is_collective)


def write_summary(operators: ByOperator, write: Write) -> None:
    """A row for each operator and device."""
    rows = []
    for (name, _), parts in operators.items():
        bound = _outlier_bound(np.concatenate([each.durations for each in parts]))
        for longest, own in parts:
            times = (own.sum(), own.mean(), own.min(), own.max())
            rows.append(
                (name, longest.device, len(own), np.count_nonzero(own > bound), *(round(float(each)) for each in times))
            )
    columns = list(zip(*rows, strict=True))
    header = ["op_name", "device", "count", "outliers", *(f"{name}(us)" for name in ("total", "mean", "min", "max"))]
    write_csv(
        write,
        header,
        [[*columns[:4], *(decimals(pa.array(each, pa.int64()), 3) for each in columns[4:])]] if rows else [],
    )
