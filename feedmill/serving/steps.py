"""The server's steps: `batch.csv` and `forward.csv`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import batches, write_csv
from feedmill.profiling.traces import by_track
from feedmill.serving import vocabulary as names
from feedmill.serving.cells import BatchLists, dates, milliseconds
from feedmill.serving.events import Events
from feedmill.serving.kvcache import CacheSamples

Columns = dict[str, Any]

_BATCH_FIGURES = {
    "prefill_batch_size": "prefill_size",
    "decode_batch_size": "decode_size",
    "prefill_scheduled_tokens": "prefill_tokens",
    "decode_scheduled_tokens": "decode_tokens",
    "total_scheduled_tokens": "tokens",
}
_SPAN, _TIMES = ("start_datetime", "end_datetime", "during_time(ms)"), ("start_time(ms)", "end_time(ms)")


def scheduling_rows(events: Events) -> Array:
    """A MindIE server may write both kinds of span for one step."""
    rows = events.named(names.MINDIE_SCHEDULING)
    return rows if len(rows) else events.named(names.VLLM_SCHEDULING)


def batch_sizes(events: Events, rows: Array) -> Array:
    return np.where(events.has_ids[rows], np.diff(events.written.offsets.to_numpy())[rows], np.nan)


def batch_types(events: Events, rows: Array) -> Any:
    numbers = events.numbers("batchType")
    uses_numbers = np.isin(events.profile[rows], np.unique(events.profile[~np.isnan(numbers)]))
    numbers, share = numbers[rows], events.numbers("first_step_share", rows)

    def choose(cases: dict[str, Array]) -> Any:
        chosen = np.select([*cases.values()], range(len(cases)), len(cases))
        return pa.array([*cases, None], pa.large_string()).take(chosen)

    numbered = choose({name: numbers == key for key, name in names.BATCH_TYPES.items()} | {"Other": ~np.isnan(numbers)})
    by_steps = choose({"Prefill": share == 1, "Decode": share == 0, "Prefill, Decode": share > 0})
    stated = events.labels("batch_type")[rows].dictionary_decode()
    return pc.if_else(uses_numbers, numbered, pc.coalesce(stated, by_steps))


def _cache_at(events: Events, rows: Array, samples: CacheSamples) -> Columns:
    """For the scheduling spans among `rows`: their profile's first status from their start on, or else its last."""
    statuses = np.flatnonzero(events.name.among("KVCacheStatus")[samples.rows])
    places, is_scheduling = np.full(len(rows), -1), events.name.among(*names.SCHEDULING)[rows]
    for own in (statuses[each] for each in by_track(events.profile[samples.rows[statuses]])):
        spans = is_scheduling & (events.profile[rows] == events.profile[samples.rows[own[0]]])
        later = np.searchsorted(events.start_ns[samples.rows[own]], events.start_ns[rows[spans]])
        places[spans] = own.take(later, mode="clip")
    return {key: np.append(column, np.nan)[places] for key, column in samples.columns.items()}


def _common_columns(events: Events, rows: Array) -> Columns:
    starts, ends, facts = events.start_ns[rows], events.end_ns[rows], [each.facts for each in events.profiles]
    return {
        "name": events.name[rows],
        **dict(zip(_SPAN, (dates(starts), dates(ends), milliseconds(ends - starts)), strict=True)),
        **dict(zip(_TIMES, (milliseconds(starts), milliseconds(ends)), strict=True)),
        "prof_id": events.of_profiles([profile.prof_id for profile in events.profiles], rows),
        "dp_rank": events.of_profiles([each.dp_rank for each in facts], rows),
        "hostname": events.of_profiles([each.host for each in facts], rows),
    }


def _write(write: Write, header: list[str], whole: Columns, parts: Iterable[tuple[slice, Columns]]) -> None:
    """Of columns for all rows, and of those that are made a batch at a time."""
    write_csv(write, header, ([whole[k][part] if k in whole else own[k] for k in header] for part, own in parts))


def write_batches(events: Events, samples: CacheSamples, write: Write) -> None:
    rows, lists = np.union1d(scheduling_rows(events), events.named(*names.EXECUTING)), BatchLists(events, is_csv=True)
    whole = {"batch_size": batch_sizes(events, rows), **_cache_at(events, rows, samples)}
    whole |= {column: events.numbers(key, rows) for column, key in _BATCH_FIGURES.items()}
    header = ["name", "res_list", *_SPAN, "batch_type", "prof_id", *whole, "dp_rank", *_TIMES]

    def parts() -> Iterator[tuple[slice, Columns]]:
        for part, stored in events.stream(rows, "items"):
            yield part, _common_columns(events, rows[part]) | {"res_list": lists.render(rows[part], stored["items"])}

    _write(write, header, whole | {"batch_type": batch_types(events, rows)}, parts())


def _scheduled_as(events: Events, forwards: Array) -> Any:
    """The type of the last batch that was scheduled with the same requests."""
    rows = np.union1d(scheduling_rows(events), forwards)
    raw = events.raw_ids(rows)
    # A sum of random numbers tells sets apart, whatever their order.
    marks = np.random.default_rng(0).integers(2**64, size=len(events.ids.raw_ids), dtype=np.uint64)
    sums = np.diff(np.append(np.uint64(0), marks[raw.values.to_numpy()].cumsum())[raw.offsets.to_numpy()])
    order, is_forward = np.argsort(sums, kind="stable"), np.isin(rows, forwards)
    sources = np.empty_like(order)
    sources[order] = order[np.maximum.accumulate(np.where(is_forward[order], 0, np.arange(len(rows))))]
    is_found = ~is_forward[sources] & (sums[sources] == sums) & (sums != 0)
    return batch_types(events, rows).take(np.where(is_found, sources, np.arange(len(rows)))[is_forward])


def write_forwards(events: Events, write: Write) -> None:
    rows = events.named(names.FORWARD)
    starts = events.start_ns[rows]
    since_first, bubbles, numbers = starts.copy(), np.full(len(rows), np.nan), np.zeros(len(rows), np.int64)
    for own in by_track(events.host[rows]):
        since_first[own] -= starts[own[0]]
    for own in by_track(events.profile[rows]):
        bubbles[own[:-1]], numbers[own] = starts[own[1:]] - events.end_ns[rows[own[:-1]]], np.arange(len(own)) + 1
    figures = {
        "bubble_time(ms)": milliseconds(bubbles),
        "batch_size": batch_sizes(events, rows),
        "batch_type": _scheduled_as(events, rows),
        "forward_iter": numbers,
    }
    header = ["name", "relative_start_time(ms)", *_SPAN, *figures, "dp_rank", "prof_id", "hostname", *_TIMES]
    parts = ((part, _common_columns(events, rows[part])) for part in batches(len(rows)))
    _write(write, header, figures | {"relative_start_time(ms)": milliseconds(since_first)}, parts)
