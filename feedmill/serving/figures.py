"""The figures of a whole capture."""

from typing import Any

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.profiling.traces import by_track
from feedmill.serving.events import Events
from feedmill.serving.kvcache import USAGE, CacheSamples
from feedmill.serving.requests import NEVER, Requests
from feedmill.serving.steps import batch_sizes, scheduling_rows

SLOWEST_REQUESTS, LONGEST_SPANS = 10, 30


class Spread(Model):
    """Percentiles are interpolated."""

    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class SlowRequest(Model):
    rid: str
    total_ms: float
    queue_wait_ms: float | None
    prefill_ms: float | None
    """Up to the first token, without waiting."""
    decode_ms: float | None
    """After the first token, without waiting."""
    prompt_tokens: int | None
    reply_tokens: int | None
    preemptions: int
    peak_kvcache_usage: float | None
    """While it ran, in the processes that scheduled it."""
    mean_batch_size: float | None


class Figures(Model):
    requests: int
    finished: int
    oldest_unfinished: tuple[str, float] | None = None
    """The first request that was not seen to end, and the milliseconds from its arrival to the last event."""
    latencies_ms: dict[str, Spread]
    """`first_token`, `per_output_token`, `queue_wait` and `total`, each if any request has it."""
    requests_per_second: float | None
    output_tokens_per_second: float | None
    preemptions: int
    kvcache_usage: Spread | None
    batch_size: Spread | None
    slowest: list[SlowRequest]
    spans_ms: dict[str, Spread]
    """By name, for the spans that take the most time."""


def _spread(values: Array) -> Spread | None:
    if not len(values := values[~np.isnan(values)]):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return Spread(count=len(values), mean=values.mean(), p50=p50, p90=p90, p99=p99, max=values.max())


def _known(value: Any, unit: float = 1) -> float | None:
    return None if np.isnan(value) else float(value) / unit


def _whole(value: Any) -> int | None:
    return None if np.isnan(value) else int(value)


def _slowest(events: Events, requests: Requests, samples: CacheSamples, codes: Array) -> list[SlowRequest]:
    naming, raw = events.mentions(scheduling_rows(events))
    scheduled, found = events.ids.request_of[raw], []
    for code in codes[np.argsort(-requests.total_ns[codes], kind="stable")[:SLOWEST_REQUESTS]].tolist():
        steps, times = np.unique(naming[scheduled == code]), events.start_ns[samples.rows]
        is_meanwhile = (times >= requests.arrival_ns[code]) & (times <= requests.end_ns[code])
        is_meanwhile &= np.isin(events.profile[samples.rows], np.unique(events.profile[steps]))
        total, first_token = requests.total_ns[code], requests.first_token_ns[code]
        wait, first_wait = np.nan_to_num([requests.wait_ns[code], requests.first_wait_ns[code]])
        request = SlowRequest(
            rid=events.ids.rids[code],
            total_ms=total / 1e6,
            queue_wait_ms=_known(requests.wait_ns[code], 1e6),
            prefill_ms=_known(np.maximum(first_token - first_wait, 0), 1e6),
            decode_ms=_known(np.maximum(total - first_token - (wait - first_wait), 0), 1e6),
            prompt_tokens=_whole(requests.prompt_tokens[code]),
            reply_tokens=_whole(requests.reply_tokens[code]),
            preemptions=requests.preemptions[code],
            peak_kvcache_usage=_known(np.fmax.reduce(samples.columns[USAGE][is_meanwhile], initial=np.nan)),
            mean_batch_size=batch_sizes(events, steps).mean() if len(steps) else None,
        )
        found.append(request)
    return found


def _spans(events: Events) -> dict[str, Spread]:
    rows = np.flatnonzero((events.end_ns > events.start_ns) & ~events.name.among(""))
    codes, lengths_ms = events.name.codes[rows], (events.end_ns[rows] - events.start_ns[rows]) / 1e6
    longest = sorted(by_track(codes), key=lambda own: -lengths_ms[own].sum())[:LONGEST_SPANS]
    return {events.name.texts[codes[own[0]]]: spread for own in longest if (spread := _spread(lengths_ms[own]))}


def gather_figures(events: Events, requests: Requests, samples: CacheSamples) -> Figures:
    sound = requests.listed[~requests.is_repeated[requests.listed]]
    whole = sound[requests.is_finished[sound] & ~np.isnan(requests.total_ns[sound])]
    latencies = {
        "first_token": requests.first_token_ns[sound],
        "per_output_token": requests.token_ns[whole],
        "queue_wait": requests.wait_ns[sound],
        "total": requests.total_ns[whole],
    }
    start_ns, end_ns = (requests.arrival_ns[whole].min(), requests.end_ns[whole].max()) if len(whole) else (0, 0)
    busy_ns = end_ns - start_ns - np.diff(events.pauses_ns.clip(start_ns, end_ns)).sum()
    per_second, tokens = 1e9 / busy_ns if busy_ns > 0 else np.nan, requests.reply_tokens[whole]
    unfinished = sound[~requests.is_finished[sound] & (requests.arrival_ns[sound] != NEVER)]
    ages = [(events.ids.rids[code], (events.end_ns.max() - requests.arrival_ns[code]) / 1e6) for code in unfinished[:1]]
    return Figures(
        requests=len(requests.listed),
        finished=len(whole),
        oldest_unfinished=ages[0] if ages else None,
        latencies_ms={name: spread for name, values in latencies.items() if (spread := _spread(values / 1e6))},
        requests_per_second=_known(len(whole) * per_second),
        output_tokens_per_second=None if np.isnan(tokens).all() else _known(np.nansum(tokens) * per_second),
        preemptions=requests.preemptions.sum(),
        kvcache_usage=_spread(samples.columns[USAGE]),
        batch_size=_spread(batch_sizes(events, scheduling_rows(events))),
        slowest=_slowest(events, requests, samples, whole),
        spans_ms=_spans(events),
    )
