"""`timeline.json`: a thread for each stream and, on v6, for each core."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling import traces
from feedmill.profiling.text_columns import batches
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.lines import Lines, title_of
from feedmill.tasklogs.operators import NO_NAME
from feedmill.tasklogs.pairing import Log
from feedmill.tasklogs.platforms import BLOCK, CORE_TYPES
from feedmill.tasklogs.slices import Columns

# The vendor's place for the hardware among a timeline's processes, and the next one.
HARDWARE_INDEX, BLOCKS_INDEX = 13, 14
LANE_SHIFT = 16
CORE_ID_BITS = 8


def _texts(names: list[str]) -> Callable[[Array], Any]:
    dictionary = pa.array(names, pa.large_string())
    return lambda codes: pa.DictionaryArray.from_arrays(codes.astype(np.int32), dictionary)


class _Timeline:
    def __init__(self, log: Log, config: TasklogsConfig, trace: traces.TraceWriter) -> None:
        self._log, self._config, self._trace = log, config, trace
        starts = (table.pairs["start_time"][:1].tolist() for table in log.tables.values())
        self._first_ns = min((start for each in starts for start in each), default=0)

    def _process(
        self, name: str, sort_index: int, spans: Columns, tracks: Array, name_track: Callable[[int], str]
    ) -> Iterator[tuple[Array, dict[str, Any], dict[str, Any]]]:
        """Names a process and its threads, then gives batches: their rows, and the fields and args that all have."""
        log, config, starts, ends = self._log, self._config, spans["start_time"], spans["end_time"]
        pid, streams = log.device.pid << 10 | sort_index << 5 | log.device.number, log.streams(spans["key"])
        is_shown = config.in_window(starts, ends, self._first_ns)
        shown = np.flatnonzero(is_shown & np.isin(streams, config.streams) if config.streams else is_shown)
        starts, lengths = starts[shown] + log.device.unix_offset_ns, (ends - starts)[shown]
        tids = traces.assign_lanes(tracks[shown], starts, lengths).astype(np.int64) << LANE_SHIFT | tracks[shown]
        self._trace.name_process(pid, name, f"NPU {log.device.number}", sort_index)
        for tid in sorted(pa.array(tids).unique().to_pylist()):
            lane, track = divmod(tid, 1 << LANE_SHIFT)
            self._trace.name_thread(pid, tid, name_track(track) + (f" ({lane + 1})" if lane else ""), track)
        for part in batches(len(shown)):
            progress.check()
            rows = shown[part]
            times = {"ts": traces.timestamps(starts[part]), "dur": traces.durations(lengths[part])}
            ids = {"Physic Stream Id": streams[rows], "Task Id": log.tasks(spans["key"][rows])}
            yield rows, {"ph": "X", "pid": pid, "tid": tids[part], **times}, ids

    def add_tasks(self, lines: Lines) -> None:
        spans, streams = lines.columns, self._log.streams(lines.columns["key"])
        types = _texts([kernel[1] for kernel in lines.kernels])
        names = [each.name if each and each.name != NO_NAME else "" for each in self._log.host.operators]
        operators, is_named = _texts([name or NO_NAME for name in names]), np.array(list(map(bool, names)))
        titles, kernels = (
            _texts([*map(title_of, lines.kernels), *names]),
            _texts([kernel[0] for kernel in lines.kernels]),
        )
        for rows, fields, ids in self._process("Ascend Hardware", HARDWARE_INDEX, spans, streams, "Stream {}".format):
            args = {"Task Type": types(spans["kernel"][rows]), **ids, "Subtask Id": spans["subtask_id"][rows]}
            codes, launches = spans["kernel"][rows], spans["launch"][rows]
            if is_named.any():
                args |= {"Op Name": operators(launches), "Kernel Name": kernels(codes)}
                codes = np.where(spans["computes"][rows] & is_named[launches], launches + len(lines.kernels), codes)
            self._trace.add_many({"name": titles(codes), **fields, "args": args})

    def add_blocks(self, blocks: Columns) -> None:
        def name_core(track: int) -> str:
            return f"{CORE_TYPES[track >> CORE_ID_BITS]} {track % 2**CORE_ID_BITS}"

        cores = blocks["core_type"].astype(np.uint16) << CORE_ID_BITS | blocks["core_id"]
        task_types, core_types = _texts(self._log.device.platform.task_types), _texts(CORE_TYPES)
        for rows, fields, ids in self._process("Block Detail", BLOCKS_INDEX, blocks, cores, name_core):
            args = {"Task Type": task_types(blocks["task_type"][rows]), **ids, "Block Id": blocks["block_id"][rows]}
            args |= {"Core Id": blocks["core_id"][rows], "Core Type": core_types(blocks["core_type"][rows])}
            self._trace.add_many({"name": args["Task Type"], **fields, "args": args})


def write_timeline(log: Log, lines: Lines, config: TasklogsConfig, write: Write) -> None:
    with traces.trace_writer(write) as trace:
        timeline = _Timeline(log, config, trace)
        timeline.add_tasks(lines)
        if blocks := log.tables.get(BLOCK.table):
            timeline.add_blocks(blocks.pairs)
