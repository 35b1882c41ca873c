"""`events.parquet`: every event, with its raw ids beside the unified ones."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedmill.core import storage
from feedmill.core.report.manifest import Counts
from feedmill.serving.events import Events, with_values

_STORED = ("pid", "tid", "seq", "items", "attributes")
_FEW_VALUES = ["host", "pid", "tid", "prof_id", "name", "domain", "raw_ids.list.element", "rids.list.element"]


def _table(events: Events, rows: Any, stored: Any, raw_ids: Any, rids: Any) -> Any:
    raw = events.raw_ids(rows)
    # Each row group stores its dictionary, so that must hold only the ids in it.
    coded = raw.values.dictionary_encode()
    requests = rids.take(coded.dictionary).dictionary_encode()
    columns = {
        "host": events.of_profiles([profile.facts.host for profile in events.profiles], rows),
        **{key: stored[key] for key in ("pid", "tid", "seq")},
        "prof_id": events.of_profiles([profile.prof_id for profile in events.profiles], rows),
        "name": events.name[rows],
        "domain": events.domain[rows],
        "start_ns": events.start_ns[rows],
        "end_ns": events.end_ns[rows],
        "raw_ids": with_values(raw, pa.DictionaryArray.from_arrays(coded.indices, raw_ids.take(coded.dictionary))),
        "rids": with_values(raw, requests.take(coded.indices)),
        "items": stored["items"].view(pa.large_list(pa.large_string())),
        "attributes": stored["attributes"].view(pa.large_string()),
    }
    return pa.table(columns)


def write_events(events: Events, write: storage.Write) -> Counts:
    raw_ids = pa.array(events.ids.raw_ids, pa.large_string())
    rids, rows = pa.array(events.ids.rids, pa.large_string()).take(events.ids.request_of), np.arange(len(events))
    row_groups = events.stream(rows, *_STORED, are_long=False)
    tables = (_table(events, rows[part], stored, raw_ids, rids) for part, stored in row_groups)
    first = next(tables)
    # Without Arrow's own schema, readers get plain text and not dictionaries.
    options = {"store_schema": False, "use_dictionary": _FEW_VALUES, "write_statistics": ["start_ns", "end_ns"]}
    with pq.ParquetWriter(storage.Sink(write), first.schema, **options) as parquet:
        parquet.write_table(first)
        for table in tables:
            parquet.write_table(table)
    return {"events": parquet.writer.metadata.num_rows}
