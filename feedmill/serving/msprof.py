"""Reading a `PROF_*` folder that msprof has exported."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from feedmill.core.errors import InputError
from feedmill.core.storage import Write
from feedmill.core.work.bundles import BundleReader
from feedmill.profiling.clocks import LATEST_NS, SECOND_NS, InfoFile, to_ns
from feedmill.serving.databases import CHUNK_ROWS, LAYOUTS, Database, RawRows
from feedmill.serving.folders import trace_names
from feedmill.serving.payloads import parse_message

TABLE = "MsprofTxEx"

_PIECE = re.compile(rb"span=([0-9]{1,19})\*(.*)", re.DOTALL)
_DISTINCT_ROWS = f"""
    SELECT DISTINCT CAST(message AS TEXT), event_type, mark_id, start_time, end_time, pid, tid
    FROM {TABLE} ORDER BY start_time, mark_id
"""


def read_info(reader: BundleReader, name: str) -> InfoFile:
    if name not in reader.bundle.files:
        raise InputError(f"{reader.bundle.folder} has no {name}, which its times need. Copy its folder host too.")
    parse = InfoFile.from_log if name.endswith(".log") else InfoFile.from_json
    return parse(reader.bundle.files[name].uri, reader.read(name))


def _read_clock(reader: BundleReader) -> Callable[[Any], Any]:
    """From raw times to nanoseconds since 1970, or to -1 for a time that is out of range."""
    hz, base_ticks = read_info(reader, "info.json").host_hz(), 0
    base_ns = read_info(reader, "start_info").unix_offset_ns()
    if hz:
        start = read_info(reader, "host_start.log")
        for key in ("cntvct", "clock_monotonic_raw"):
            if not 0 < start.integer(key) < LATEST_NS:
                raise start.refusal((key,), "a positive reading of the clock")
        base_ticks, base_ns = start.integer("cntvct"), base_ns + start.integer("clock_monotonic_raw")

    def convert(ticks: Any) -> Any:
        roughly = (ticks.astype(float) - base_ticks) * SECOND_NS / (hz or SECOND_NS) + base_ns
        return np.where(abs(roughly) < LATEST_NS, to_ns(ticks - base_ticks, hz or SECOND_NS) + base_ns, -1)

    return convert


def read_rows(reader: BundleReader, database: Database, dropped: Counter[str]) -> Iterator[RawRows]:
    """The events, each with the pieces of its attributes joined."""
    if not database.has(TABLE):
        database.notes.append(f"no table {TABLE}, and so no event")
        return
    to_unix_ns, events, pieces = _read_clock(reader), [], defaultdict(list)
    for message, kind, *numbers in database.execute(_DISTINCT_ROWS):
        if piece := _PIECE.fullmatch(message or b""):
            pieces[int(piece[1])].append(piece[2])
            dropped["attribute_piece"] += 1
        else:
            events.append((b"" if kind == b"start/end" else message or b"", *numbers))
    (stored,) = database.execute(f"SELECT count(*) FROM {TABLE}").fetchone()
    dropped["repeated_row"] += stored - len(events) - dropped["attribute_piece"]
    for start in range(0, len(events), CHUNK_ROWS):
        messages, *columns = zip(*events[start : start + CHUNK_ROWS], strict=True)
        payloads = [own + b"".join(pieces.get(seq, ())) for own, seq in zip(messages, columns[0], strict=True)]
        integers = database.integers(TABLE, columns)
        integers |= {key: to_unix_ns(integers[key]) for key in ("start_ns", "end_ns")}
        yield RawRows(len(LAYOUTS), parse_message, payloads, integers)


def copy_traces(reader: BundleReader, write: Write) -> None:
    """The events of the folder's ready traces, as lines that each hold a JSON array of some."""
    for name in {reader.hash(name): name for name in trace_names(reader.bundle)}.values():  # exported twice is once
        try:
            events = orjson.loads(reader.read(name).decode("utf-8-sig"))
        except ValueError:
            events = None
        events = events.get("traceEvents") if isinstance(events, dict) else events
        if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
            raise InputError(f"{reader.bundle.files[name].uri} is no JSON array of trace events. Export it again.")
        events = [event for event in events if event.get("name") != "process_sort_index"]
        for start in range(0, len(events), CHUNK_ROWS):
            write(orjson.dumps(events[start : start + CHUNK_ROWS], option=orjson.OPT_APPEND_NEWLINE))
