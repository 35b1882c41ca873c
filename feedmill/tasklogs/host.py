"""What the host logged about the tasks that it launched: their names, types and operators and, on v6, their streams."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.work.bundles import BundleReader
from feedmill.tasklogs.device import Device
from feedmill.tasklogs.host_logs import HostLogs, record_type
from feedmill.tasklogs.operators import NO_NAME, NONE, Operator, Operators
from feedmill.tasklogs.slices import Columns, GrowingColumns
from feedmill.tasklogs.time_index import TimeIndex

_OF_BOTH = {"device": ("<u2", 24), "name_hash": ("<u8", 40)}
LAUNCHES = {
    "compact.task_track": record_type(64, **_OF_BOTH, stream=("<u2", 26), task=("<u4", 28), type=("<u8", 32)),
    "compact.task_track_v2": record_type(64, **_OF_BOTH, stream=("<u4", 28), task=("<u4", 32), type=("<u4", 36)),
}
"""Before v6, only the lower half of `task` is the task's id."""
RUNTIME_LEVEL, EXPANDED_FLAG_OFFSET = 5000, 24
NEVER_RUN_TYPES = ("FLIP_TASK", "MAINTENANCE")
NO_STREAM = 65535

Label = tuple[int, int, int]
"""The hash of a kernel's name, its type, and its operator."""


@dataclass(frozen=True)
class Host:
    has_expanded_ids: bool
    index: TimeIndex
    streams: Array
    labels: Array
    """For each launch, a place in `kernels`. Like `streams`, it ends with what row -1, no launch, gets."""
    kernels: list[tuple[str, str]]
    """Name and type. The type is empty where there was no launch."""
    operators: list[Operator | None]
    """For each of `kernels`."""
    notes: list[str]

    def stream_of(self, tasks: Array) -> Array:
        return np.asarray(self.streams[self.index.earliest(tasks)])

    def kernel_of(self, keys: Array, starts_ns: Array) -> Array:
        return np.asarray(self.labels[self.index.nearest(keys, starts_ns)])


def _launches(
    logs: HostLogs, device: Device, types: dict[int, str], operators: Operators
) -> tuple[Columns, list[Label]]:
    """Columns in order of time, and the distinct labels to which `label` points."""
    never_run = np.array([number for number, name in types.items() if name in NEVER_RUN_TYPES and number < 2**64], "u8")
    launches, labels = GrowingColumns(), dict[Label, int]()
    for rows in (rows for log in LAUNCHES.items() for rows in logs.records(*log)):
        launches.add(_columns(rows, device, never_run, operators, labels))
    columns = launches.finish()
    order = np.argsort(columns.pop("ticks"), kind="stable")
    return {name: columns.pop(name)[order] for name in list(columns)}, list(labels)


def _columns(rows: Array, device: Device, never_run: Array, operators: Operators, labels: dict[Label, int]) -> Columns:
    is_ours = (rows["device"] == device.number) & ~np.isin(rows["type"], never_run)
    kept = np.flatnonzero(is_ours & device.host_clock.is_in_range(rows["ticks"]))
    ticks, streams, tasks = rows["ticks"][kept], rows["stream"][kept].astype(np.uint16), rows["task"][kept]
    keys = tasks if device.platform.is_v6 else streams.astype(np.uint32) << 16 | tasks & 0xFFFF
    parts = (rows["name_hash"][kept], rows["type"][kept], operators.at(rows["thread"][kept], ticks))
    combined = np.zeros(len(kept), np.int64)
    for coded in (pa.array(part).dictionary_encode() for part in parts):
        combined = combined * len(coded.dictionary) + coded.indices.to_numpy()
    _, examples, codes = np.unique(combined, return_index=True, return_inverse=True)
    found = zip(*(part[examples].tolist() for part in parts), strict=True)
    label = np.array([labels.setdefault(each, len(labels)) for each in found], np.int32)[codes]
    return {"ticks": ticks, "time": device.host_clock(ticks), "key": keys, "stream": streams, "label": label}


def read_host(reader: BundleReader, device: Device) -> Host:
    logs = HostLogs(reader)
    types, names = logs.dictionary("type_info_dic", f"{RUNTIME_LEVEL}_"), logs.dictionary("hash_dic")
    launches, labels = _launches(logs, device, types, operators := Operators(logs, names))
    index = TimeIndex(launches["key"], launches["time"])
    if device.platform.is_v6:
        # A task id has the stream of its first launch, so its launches on other streams name no task.
        is_kept = launches["stream"] == launches["stream"][index.earliest(launches["key"])]
        launches = {name: column[is_kept] for name, column in launches.items()}
        index = TimeIndex(launches["key"], launches["time"])
    flag = b"".join(logs.contents("compact.expand_stream_spec"))[EXPANDED_FLAG_OFFSET:][:1]
    kernels = [(names.get(name_hash, NO_NAME), types.get(number, str(number))) for name_hash, number, _ in labels]
    return Host(
        has_expanded_ids=flag == b"\x01",
        index=index,
        streams=np.append(launches["stream"], np.uint16(NO_STREAM)),
        labels=np.append(launches["label"], np.int32(len(kernels))),
        kernels=[*kernels, (NO_NAME, "")],
        operators=[*(None if code == NONE else operators.distinct[code] for *_, code in labels), None],
        notes=logs.notes,
    )
