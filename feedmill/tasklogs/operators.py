"""The operators that the host called: their names and, where the capture has them, their types and tensors.

A call is an `api_event` of the operators' level. A launch, or a record with details, belongs to the call on its thread
whose time holds its own.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array, scrambled
from feedmill.profiling.traces import by_track
from feedmill.tasklogs.host_logs import HostLogs, record_type
from feedmill.tasklogs.platforms import numbered
from feedmill.tasklogs.slices import GrowingColumns

NO_NAME, COMMUNICATION = "N/A", "COMMUNICATION"
OPERATOR_LEVEL, NO_END, NONE = 10000, 2**64 - 1, -1
CALL = record_type(40, end=("<u8", 24), name_hash=("<u8", 32))
NODE, NODE_DETAILS = record_type(64, details=("V16", 32)), np.dtype("<u4,<u8,<u2,<u2")
"""Its task type, the hash of its operator's type, its blocks, and the factor for its mix blocks."""
TENSORS, TENSORS_DETAILS = record_type(256, details=("V224", 32)), np.dtype("<u4,(5,11)<u4")
"""Their count, and for each whether it is an output, its format, its type and eight dims."""

TASK_TYPES = numbered(
    """AI_CORE, AI_CPU, AI_VECTOR_CORE, WRITE_BACK, MIX_AIC, MIX_AIV, FFTS_PLUS, DSA_SQE, DVPP, COMMUNICATION,
    FUSION""",
    11,
)
DATA_TYPES = numbered(
    """FLOAT, FLOAT16, INT8, INT32, UINT8, -, INT16, UINT16, UINT32, INT64, UINT64, DOUBLE, BOOL, STRING, -, -,
    COMPLEX64, COMPLEX128, -, -, -, -, -, RESOURCE, -, -, DT_VARIANT, DT_BF16, DT_UNDEFINED, DT_INT4, DT_UINT1, -, -,
    DT_COMPLEX32, DT_HIFLOAT8, DT_FLOAT8_E5M2, DT_FLOAT8_E4M3FN""",
    37,
)
FORMATS = numbered(
    """NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, -, -, -, -, -, -, -, -, -, -, -, HWCN, -, -, -, -, -, -, -, -, -, -, NDHWC,
    -, FRACTAL_NZ, NCDHW, DHWCN, NDC1HWC0, FRACTAL_Z_3D, -, -, -, -, -, -, -, -, NULL, -, -, -, -, NCL""",
    48,
)
_COLLECTIVE = re.compile(r"hcom_|Hcom[A-Z]|hccl", re.IGNORECASE)


class Operator(NamedTuple):
    name: str
    op_type: str = NO_NAME
    task_type: str = NO_NAME
    blocks: int = 0
    mix_blocks: int = 0
    tensors: tuple[str, ...] = (NO_NAME,) * 6
    """The shapes, types and formats of its inputs, and then of its outputs."""
    call: int = NONE
    """Of a collective, which call it is, since all tasks of one call count as one."""


def _name_of(number: int, names: list[str]) -> str:
    return names[number] if number < len(names) else str(number)


def _describe_tensors(details: list[bytes]) -> tuple[str, ...]:
    records = np.frombuffer(b"".join(details), TENSORS_DETAILS)
    tensors, texts = [each for count, some in records for each in some[:count].tolist()], list[str]()
    for own in ([each for each in tensors if each[0] == side] for side in (0, 1)):
        shapes = (",".join(str(np.uint32(dim).view(np.int32)) for dim in each[3:] if dim) for each in own)
        types = (_name_of(each[2], DATA_TYPES) for each in own)
        formats = (_name_of(each[1], FORMATS) for each in own)
        texts += [";".join(parts) if own else NO_NAME for parts in (shapes, types, formats)]
    return tuple(texts)


class Operators:
    def __init__(self, logs: HostLogs, names: dict[int, str]) -> None:
        columns = GrowingColumns()
        for rows in logs.records("api_event.data", CALL):
            is_call = (rows["level"] == OPERATOR_LEVEL) & (rows["end"] != NO_END)
            columns.add({key: rows[key][is_call] for key in ("thread", "ticks", "end", "name_hash")})
        calls = columns.finish()
        order = np.lexsort((~calls["end"], calls["ticks"], calls["thread"]))
        threads, self._starts, self._ends, hashes = (calls[key][order] for key in calls)
        numbers, firsts, counts = np.unique(threads, return_index=True, return_counts=True)
        self._of_thread = {
            int(number): slice(at, at + count) for number, at, count in zip(numbers, firsts, counts, strict=True)
        }
        self._outermost = np.arange(len(order))
        """For each call, the one that ends last of those that have started on its thread."""
        for own in self._of_thread.values():
            is_furthest = self._ends[own] == np.maximum.accumulate(self._ends[own])
            self._outermost[own] = np.maximum.accumulate(np.where(is_furthest, self._outermost[own], 0))
        self.distinct: list[Operator] = []
        self._codes = np.append(self._describe(logs, names, hashes) if len(hashes) else np.empty(0, int), NONE)

    def _call_at(self, threads: Array, ticks: Array) -> Array:
        calls = np.full(len(ticks), NONE)
        for rows in by_track(threads) if self._of_thread else ():
            if own := self._of_thread.get(int(threads[rows[0]])):
                latest = np.maximum(np.searchsorted(self._starts[own], at := ticks[rows], "right") - 1, 0) + own.start
                found = np.where(self._ends[latest] >= at, latest, self._outermost[latest])
                calls[rows] = np.where((self._starts[found] <= at) & (at <= self._ends[found]), found, NONE)
        return calls

    def _details(self, blocks: Iterator[Array]) -> tuple[Array, Array, list[bytes]]:
        """For each record of a call, in the order of the calls: that call, and a place among the distinct details."""
        distinct, columns = dict[bytes, int](), GrowingColumns()
        for rows in blocks:
            details = np.ascontiguousarray(rows["details"])
            coded = pa.Array.from_buffers(
                pa.binary(details.itemsize), len(rows), [None, pa.py_buffer(details.tobytes())]
            ).dictionary_encode()
            codes = np.array([distinct.setdefault(each, len(distinct)) for each in coded.dictionary.to_pylist()], int)
            columns.add({"call": self._call_at(rows["thread"], rows["ticks"]), "code": codes[coded.indices.to_numpy()]})
        calls, codes = columns.finish().values()
        order = np.argsort(calls, kind="stable")[np.count_nonzero(calls == NONE) :]
        return calls[order], codes[order], list(distinct)

    def _describe(self, logs: HostLogs, names: dict[int, str], hashes: Array) -> Array:
        """Each call's place in `distinct`. Calls with the same name and details are described once."""
        parts = [
            self._details(logs.records(*log))
            for log in (("compact.node_basic_info", NODE), ("additional.tensor_info", TENSORS))
        ]
        marks = hashes.copy()
        for seed, (calls, codes, _) in enumerate(parts, 1):
            np.add.at(
                marks, calls, scrambled(codes << 16 | np.arange(len(calls)) - np.searchsorted(calls, calls), seed << 60)
            )
        _, examples, places = np.unique(marks, return_index=True, return_inverse=True)
        for call in examples.tolist():
            nodes, tensors = (
                [found[code] for code in codes[slice(*np.searchsorted(calls, [call, call + 1]))]]
                for calls, codes, found in parts
            )
            fields: dict[str, Any] = {"tensors": _describe_tensors(tensors)} if tensors else {}
            for task_type, type_hash, blocks, factor in np.frombuffer(b"".join(nodes[:1]), NODE_DETAILS).tolist():
                fields |= {
                    "op_type": names.get(type_hash, NO_NAME),
                    "task_type": _name_of(task_type, TASK_TYPES),
                }
                fields |= {"blocks": blocks, "mix_blocks": blocks * factor}
            if _COLLECTIVE.match(name := names.get(int(hashes[call]), NO_NAME)):
                fields["task_type"] = COMMUNICATION
            self.distinct.append(Operator(name, **fields))
        is_collective = np.array([each.task_type == COMMUNICATION for each in self.distinct])
        for call in np.flatnonzero(is_collective[places]).tolist():
            self.distinct.append(self.distinct[places[call]]._replace(call=call))
            places[call] = len(self.distinct) - 1
        return places

    def at(self, threads: Array, ticks: Array) -> Array:
        """For each launch, a place in `distinct`, or -1."""
        return np.asarray(self._codes[self._call_at(threads, ticks)])
