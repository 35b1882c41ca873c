"""Where each request's time went, by the spans that name it, and `request_phases.csv`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import write_csv
from feedmill.serving import vocabulary as names
from feedmill.serving.cells import milliseconds
from feedmill.serving.events import Events
from feedmill.serving.payloads import DECODE, PREFILL
from feedmill.serving.requests import NEVER, Requests
from feedmill.serving.steps import batch_types, scheduling_rows

PHASES = ("before_queue", "queued", "prefill", "decode", "unexplained")
UNKNOWN, QUEUED = -1, 2


def _executing_rows(events: Events) -> Array:
    """Of the outermost kind of span that names its requests. The others lie within those."""
    kinds = (np.flatnonzero(events.name.among(name) & events.has_ids) for name in (*names.EXECUTING, names.FORWARD))
    return next(filter(len, kinds), np.empty(0, int))


def _stated_phases(events: Events, rows: Array) -> Array:
    """For each id that these spans name. Only a mixed batch needs its items read."""
    sizes = np.diff(offsets := events.raw_ids(rows).offsets.to_numpy())
    prefills, decodes = (events.numbers(key, rows) > 0 for key in ("prefill_size", "decode_size"))
    by_type = pc.index_in(batch_types(events, rows), pa.array(["Prefill", "Decode"], pa.large_string())).fill_null(
        UNKNOWN
    )
    phases = np.select([prefills, decodes], [PREFILL, DECODE], by_type.to_numpy()).astype(np.int8).repeat(sizes)
    mixed = np.flatnonzero(prefills & decodes)
    for part, stored in events.stream(rows[mixed], "items"):
        items, own = pc.list_flatten(stored["items"]), mixed[part]
        counts = np.asarray(pc.list_value_length(stored["items"]))
        has_type, is_prefill, is_first = (
            np.asarray(pc.match_substring_regex(items, pattern))
            for pattern in (r'"type":\d', r'"type":0\b', r'"iter":0\b')
        )
        places = np.arange(len(items)) + (offsets[own] - offsets[0] - (np.cumsum(counts) - counts)).repeat(counts)
        fits = (counts == sizes[own]).repeat(counts)  # unless an item holds several ids
        phases[places[fits]] = np.where(np.where(has_type, is_prefill, is_first), PREFILL, DECODE)[fits]
    return phases


def _steps(events: Events) -> tuple[Array, Array, Array]:
    """For each raw id in each span: its request, the span's row, and its phase.

    A span that states no phase has that of the scheduling before it. Without any, the first step is the prefill.
    """
    scheduling = scheduling_rows(events)
    spans = np.union1d(scheduling, _executing_rows(events))
    (rows, raw), phases = events.mentions(spans), _stated_phases(events, spans)
    order = np.argsort(raw, kind="stable")
    rows, raw, phases = rows[order], raw[order], phases[order]
    is_first = np.diff(raw, prepend=-1) != 0
    phases[is_first & (phases == UNKNOWN)] = PREFILL
    phases[(phases == UNKNOWN) & (np.isin(rows, scheduling) | (not len(scheduling)))] = DECODE
    phases = phases[np.maximum.accumulate(np.where(phases == UNKNOWN, 0, np.arange(len(phases))))]
    return events.ids.request_of[raw], rows, phases


@dataclass(frozen=True)
class Spans:
    """Each request's stays in a queue and its steps, by request and then by start."""

    codes: Array
    starts_ns: Array
    ends_ns: Array
    phases: Array

    @classmethod
    def of(cls, events: Events, requests: Requests) -> "Spans":
        (codes, rows, phases), (waiting, opened_ns, closed_ns) = _steps(events), requests.waits
        pairs = (waiting, codes), (opened_ns, events.start_ns[rows]), (closed_ns, events.end_ns[rows])
        codes, starts_ns, ends_ns = map(np.concatenate, pairs)
        order = np.lexsort((starts_ns, codes))
        return cls(
            codes[order],
            starts_ns[order],
            ends_ns[order],
            np.append(np.full(len(waiting), QUEUED, np.int8), phases)[order],
        )

    def split(self, arrival_ns: Array, length_ns: Array) -> dict[str, Array]:
        """By phase, each request's time within that long from its arrival. Where spans overlap, the first counts."""
        is_known = (arrival_ns != NEVER) & (length_ns >= 0)
        lengths, size, rows = (
            np.where(is_known, length_ns, 0).astype(np.int64),
            len(is_known),
            np.flatnonzero(is_known[self.codes]),
        )
        codes, phases = self.codes[rows], self.phases[rows]
        # Requests are laid end to end, so that one running maximum serves all.
        bases = np.cumsum(lengths) - lengths
        starts, ends = (
            (each[rows] - arrival_ns[codes]).clip(0, lengths[codes]) + bases[codes]
            for each in (self.starts_ns, self.ends_ns)
        )
        own = np.maximum(ends - np.maximum(starts, np.append(0, np.maximum.accumulate(ends)[:-1])), 0)
        times = np.bincount(codes * 3 + phases, own, 3 * size).reshape(size, 3)
        firsts, before = np.flatnonzero(np.diff(codes, prepend=-1)), np.zeros(size)
        before[codes[firsts]] = starts[firsts] - bases[codes[firsts]]
        parts = [before, times[:, QUEUED], times[:, PREFILL], times[:, DECODE], lengths - before - times.sum(axis=1)]
        has_any = np.bincount(codes * 3 + phases, minlength=3 * size).reshape(size, 3) > 0
        has_steps = has_any[:, PREFILL] | has_any[:, DECODE]
        knowns = [has_any.any(axis=1), has_any[:, QUEUED], has_steps, has_steps, is_known]
        return {name: np.where(known, part, np.nan) for name, part, known in zip(PHASES, parts, knowns, strict=True)}


def write_phases(events: Events, requests: Requests, phases: dict[str, Array], write: Write) -> None:
    columns = {"http_rid": pa.array(events.ids.rids, pa.large_string()).take(requests.listed)}
    columns |= {f"{name}(ms)": milliseconds(times[requests.listed]) for name, times in phases.items()}
    write_csv(write, columns, [columns.values()])
