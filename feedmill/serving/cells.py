"""The forms in which the outputs give times and batches."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.profiling.text_columns import RENDERED, Column, as_json, decimals, joined
from feedmill.serving.events import Events, with_values


def milliseconds(times_ns: Column) -> Any:
    """NaN is empty."""
    return decimals(pa.array(times_ns, from_pandas=True).cast(pa.int64(), safe=False), 6)


def dates(times_ns: Column) -> Any:
    """ISO 8601, in UTC."""
    texts = pa.array(times_ns).cast(pa.timestamp("ns")).cast(pa.large_string()).view(RENDERED)
    return joined(pc.binary_replace_slice(texts, 10, 11, b"T"), b"Z")


def after_a_field(objects: Any) -> Any:
    """JSON objects without their opening braces, to go on from an object's first field."""
    rest = pc.binary_replace_slice(objects, 0, 1, b",")
    return pc.if_else(pc.greater(pc.binary_length(objects), 2).fill_null(False), rest, pa.scalar(b"}", RENDERED))


class BatchLists:
    """`res_list`: an event's items as JSON, with unified ids."""

    def __init__(self, events: Events, is_csv: bool) -> None:
        self._events, self._is_csv = events, is_csv
        self._heads = self._escaped(joined(b'{"rid":', as_json(pa.array(events.ids.unified_texts, pa.large_string()))))

    def _escaped(self, texts: Any) -> Any:
        return pc.replace_substring(texts, b'"', b'""') if self._is_csv else texts

    def render(self, rows: Any, items: Any) -> Any:
        written = self._events.written.take(rows)
        tails = pa.concat_arrays([pa.array([b"}"], RENDERED), self._escaped(after_a_field(items.flatten()))])
        has_item = np.repeat(items.is_valid().to_numpy(False), np.diff(written.offsets.to_numpy()))
        whole = joined(self._heads.take(written.values), tails.take(np.cumsum(has_item) * has_item))
        inside = pc.binary_join(with_values(written, whole), pa.scalar(b",", RENDERED))
        return joined(b'"[', inside, b']"') if self._is_csv else joined(b"[", inside, b"]")
