"""What the host logged about the tasks that it launched: their names, their types and, on v6, their streams."""

import re
from dataclasses import dataclass
from itertools import chain

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.work.bundles import BundleReader
from feedmill.tasklogs.device import Device
from feedmill.tasklogs.folders import HOST_FOLDER, slices_of
from feedmill.tasklogs.slices import Columns, GrowingColumns, RecordReader, runs_of
from feedmill.tasklogs.time_index import TimeIndex

LAUNCH = np.dtype(
    {
        "names": ["magic", "ticks", "device", "stream", "task", "wide_task", "type", "name_hash"],
        "formats": ["<u2", "<u8", "<u2", "<u2", "<u2", "<u4", "<u8", "<u8"],
        "offsets": [0, 16, 24, 26, 28, 28, 32, 40],
        "itemsize": 64,
    }
)
LAUNCH_MAGIC, RUNTIME_LEVEL, EXPANDED_FLAG_OFFSET = 0x5A5A, 5000, 24
NEVER_RUN_TYPES = ("FLIP_TASK", "MAINTENANCE")
NO_STREAM, NO_NAME = 65535, "N/A"


@dataclass(frozen=True)
class Host:
    has_expanded_ids: bool
    index: TimeIndex
    streams: Array
    labels: Array
    """For each launch, a place in `kernels`. Like `streams`, it ends with what row -1, no launch, gets."""
    kernels: list[tuple[str, str]]
    """Name and type. The type is empty where there was no launch."""
    notes: list[str]

    def stream_of(self, tasks: Array) -> Array:
        return np.asarray(self.streams[self.index.earliest(tasks)])

    def kernel_of(self, keys: Array, starts_ns: Array) -> Array:
        return np.asarray(self.labels[self.index.nearest(keys, starts_ns)])


def _logs(reader: BundleReader, name: str) -> list[dict[int, str]]:
    return [slices_of(reader.bundle, re.escape(f"{HOST_FOLDER}/{age}.{name}")) for age in ("unaging", "aging")]


def _contents(reader: BundleReader, name: str) -> list[bytes]:
    contents = []
    for slices in _logs(reader, name):
        runs = [b"".join(map(reader.read, names)) for names in runs_of(slices)]
        # Before a missing slice, the last line may be half a name.
        contents += [run.rpartition(b"\n")[0] for run in runs[:-1]] + runs[-1:]
    return contents


def _dictionary(reader: BundleReader, name: str, prefix: str = "") -> dict[int, str]:
    text = "\n".join(data.decode("utf-8-sig", "replace") for data in _contents(reader, f"additional.{name}"))
    return {int(number): entry for number, entry in re.findall(rf"(?m)^{prefix}([0-9]{{1,20}}):([^\r\n]+)", text)}


def _launches(
    reader: BundleReader, device: Device, types: dict[int, str], notes: list[str]
) -> tuple[Columns, list[tuple[int, int]]]:
    """Columns in order of time, and the distinct name hashes and types to which `label` points."""
    never_run = np.array([number for number, name in types.items() if name in NEVER_RUN_TYPES and number < 2**64], "u8")
    records, labels = RecordReader(reader, LAUNCH.itemsize, LAUNCH_MAGIC, 0), dict[tuple[int, int], int]()
    blocks = (block for slices in _logs(reader, "compact.task_track") for block in records.read(slices))
    launches, damaged = GrowingColumns(), 0
    for rows in chain([np.empty(0, LAUNCH)], (block.view(LAUNCH)[:, 0] for block in blocks)):
        launches.add(_columns(rows, device, never_run, labels))
        damaged += int((rows["magic"] != LAUNCH_MAGIC).sum())
    if damaged or records.missing_slices:
        notes.append("the host's task_track is damaged or lacks slices, so some kernel names may be missing or wrong")
    columns = launches.finish()
    order = np.argsort(columns.pop("ticks"), kind="stable")
    return {name: columns.pop(name)[order] for name in list(columns)}, list(labels)


def _columns(rows: Array, device: Device, never_run: Array, labels: dict[tuple[int, int], int]) -> Columns:
    is_ours = (rows["magic"] == LAUNCH_MAGIC) & (rows["device"] == device.number) & ~np.isin(rows["type"], never_run)
    kept = np.flatnonzero(is_ours & device.host_clock.is_in_range(rows["ticks"]))
    ticks, streams = rows["ticks"][kept], rows["stream"][kept]
    keys = rows["wide_task"][kept] if device.platform.is_v6 else streams.astype(np.uint32) << 16 | rows["task"][kept]
    hashes, hash_codes = np.unique(rows["name_hash"][kept], return_inverse=True)
    types, type_codes = np.unique(rows["type"][kept], return_inverse=True)
    pairs, codes = np.unique(hash_codes * len(types) + type_codes, return_inverse=True)
    found = ((int(hashes[pair // len(types)]), int(types[pair % len(types)])) for pair in pairs)
    label = np.array([labels.setdefault(each, len(labels)) for each in found], np.int32)[codes]
    return {"ticks": ticks, "time": device.host_clock(ticks), "key": keys, "stream": streams, "label": label}


def read_host(reader: BundleReader, device: Device) -> Host:
    types, names = _dictionary(reader, "type_info_dic", f"{RUNTIME_LEVEL}_"), _dictionary(reader, "hash_dic")
    launches, labels = _launches(reader, device, types, notes := list[str]())
    index = TimeIndex(launches["key"], launches["time"])
    if device.platform.is_v6:
        # A task id has the stream of its first launch, so its launches on other streams name no task.
        is_kept = launches["stream"] == launches["stream"][index.earliest(launches["key"])]
        launches = {name: column[is_kept] for name, column in launches.items()}
        index = TimeIndex(launches["key"], launches["time"])
    flag = b"".join(_contents(reader, "compact.expand_stream_spec"))[EXPANDED_FLAG_OFFSET:][:1]
    kernels = [(names.get(name_hash, NO_NAME), types.get(number, str(number))) for name_hash, number in labels]
    return Host(
        has_expanded_ids=flag == b"\x01",
        index=index,
        streams=np.append(launches["stream"], np.uint16(NO_STREAM)),
        labels=np.append(launches["label"], np.int32(len(kernels))),
        kernels=[*kernels, (NO_NAME, "")],
        notes=notes,
    )
