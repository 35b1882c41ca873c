"""The figures of a whole capture."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.profiling.baseline import LEAST_SAMPLES, Timing, time_figures
from feedmill.profiling.traces import by_track
from feedmill.serving.course import Course, trace_course
from feedmill.serving.events import Events
from feedmill.serving.kvcache import USAGE, sample_cache
from feedmill.serving.phases import Spans
from feedmill.serving.requests import NEVER, measure_requests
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
    arrival_s: float | None = None
    """From the capture's first event."""
    total_ms: float
    """The five phases add up to this. Among the slowest to a first token, it is the time until then."""
    before_queue_ms: float | None = None
    queue_wait_ms: float | None
    prefill_ms: float | None
    decode_ms: float | None
    unexplained_ms: float | None = None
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
    phases_ms: dict[str, Spread] = {}
    slowest: list[SlowRequest]
    slowest_to_first_token: list[SlowRequest] = []
    course: Course = {}
    spans_ms: dict[str, Spread]
    """By name, for the spans that take the most time."""


LATENCIES = {
    "first_token": "Time to first token",
    "per_output_token": "Time per output token",
    "queue_wait": "Queue wait",
    "total": "Total time",
}


class Capture:
    """All that is worked out from the events once."""

    def __init__(self, events: Events) -> None:
        self.events, self.requests, self.samples = events, (requests := measure_requests(events)), sample_cache(events)
        self.sound = requests.listed[~requests.is_repeated[requests.listed]]
        self.whole = self.sound[requests.is_finished[self.sound] & ~np.isnan(requests.total_ns[self.sound])]
        """Those seen from arrival to end."""
        self.spans = Spans.of(events, requests)
        self.phases_ns = self.spans.split(requests.arrival_ns, requests.total_ns)
        self.latencies_ns = {
            "first_token": requests.first_token_ns[self.sound],
            "per_output_token": requests.token_ns[self.whole],
            "queue_wait": requests.wait_ns[self.sound],
            "total": requests.total_ns[self.whole],
        }
        self.span_lengths_ms = _span_lengths(events)


def _spread(values: Array) -> Spread | None:
    if not len(values := values[~np.isnan(values)]):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return Spread(count=len(values), mean=values.mean(), p50=p50, p90=p90, p99=p99, max=values.max())


def _known(value: Any, unit: float = 1) -> float | None:
    return None if np.isnan(value) else float(value) / unit


def _whole(value: Any) -> int | None:
    return None if np.isnan(value) else int(value)


def _slowest(capture: Capture, codes: Array, times_ns: Array) -> list[SlowRequest]:
    events, requests, samples, found = capture.events, capture.requests, capture.samples, []
    codes = codes[~np.isnan(times_ns[codes])]
    codes = codes[np.argsort(-times_ns[codes], kind="stable")[:SLOWEST_REQUESTS]]
    phases = capture.spans.split(
        requests.arrival_ns, np.where(np.isin(np.arange(len(times_ns)), codes), times_ns, np.nan)
    )
    naming, raw = events.mentions(scheduling_rows(events))
    scheduled, times = events.ids.request_of[raw], events.start_ns[samples.rows]
    for code in codes.tolist():
        steps, arrival_ns = np.unique(naming[scheduled == code]), requests.arrival_ns[code]
        steps = steps[events.start_ns[steps] <= (until_ns := arrival_ns + int(times_ns[code]))]
        is_meanwhile = (times >= arrival_ns) & (times <= until_ns)
        is_meanwhile &= np.isin(events.profile[samples.rows], np.unique(events.profile[steps]))
        own = {name: _known(each[code], 1e6) for name, each in phases.items()}
        request = SlowRequest(
            rid=events.ids.rids[code],
            arrival_s=(arrival_ns - events.start_ns[0]) / 1e9,
            total_ms=times_ns[code] / 1e6,
            queue_wait_ms=own.pop("queued"),
            **{f"{name}_ms": time_ms for name, time_ms in own.items()},
            prompt_tokens=_whole(requests.prompt_tokens[code]),
            reply_tokens=_whole(requests.reply_tokens[code]),
            preemptions=requests.preemptions[code],
            peak_kvcache_usage=_known(np.fmax.reduce(samples.columns[USAGE][is_meanwhile], initial=np.nan)),
            mean_batch_size=batch_sizes(events, steps).mean() if len(steps) else None,
        )
        found.append(request)
    return found


def _span_lengths(events: Events) -> dict[str, Array]:
    rows = np.flatnonzero((events.end_ns > events.start_ns) & ~events.name.among(""))
    codes, lengths_ms = events.name.codes[rows], (events.end_ns[rows] - events.start_ns[rows]) / 1e6
    longest = sorted(by_track(codes), key=lambda own: -lengths_ms[own].sum())[:LONGEST_SPANS]
    return {events.name.texts[codes[own[0]]]: lengths_ms[own] for own in longest}


def timings(capture: Capture) -> Iterator[Timing]:
    """A wait that is a small part of the time to the first token fails no run, and nor does a kind of span."""
    figures, phases, latencies = tuple(LEAST_SAMPLES), capture.phases_ns, capture.latencies_ns
    later_tokens = capture.requests.reply_tokens[capture.whole] - 1
    yield from time_figures("Prefill", phases["prefill"][capture.whole] / 1e6, figures)
    yield from time_figures(
        "Decode for each token",
        phases["decode"][capture.whole] / 1e6 / np.where(later_tokens > 0, later_tokens, np.nan),
        figures,
    )
    waits_much = np.nansum(latencies["queue_wait"]) > 0.1 * np.nansum(latencies["first_token"])
    for key, times_ns in latencies.items():
        yield from time_figures(
            LATENCIES[key], times_ns / 1e6, figures, is_effect=True, can_fail=bool(waits_much or key != "queue_wait")
        )
    for name, lengths_ms in capture.span_lengths_ms.items():
        yield from time_figures(f"Span {name}", lengths_ms, ("mean",), can_fail=False)


def gather_figures(capture: Capture) -> Figures:
    events, requests, samples, sound, whole = (
        capture.events,
        capture.requests,
        capture.samples,
        capture.sound,
        capture.whole,
    )
    start_ns, end_ns = (requests.arrival_ns[whole].min(), requests.end_ns[whole].max()) if len(whole) else (0, 0)
    busy_ns = end_ns - start_ns - np.diff(events.pauses_ns.clip(start_ns, end_ns)).sum()
    per_second, tokens = 1e9 / busy_ns if busy_ns > 0 else np.nan, requests.reply_tokens[whole]
    unfinished = sound[~requests.is_finished[sound] & (requests.arrival_ns[sound] != NEVER)]
    ages = [(events.ids.rids[code], (events.end_ns.max() - requests.arrival_ns[code]) / 1e6) for code in unfinished[:1]]
    return Figures(
        requests=len(requests.listed),
        finished=len(whole),
        oldest_unfinished=ages[0] if ages else None,
        latencies_ms={
            name: spread for name, values in capture.latencies_ns.items() if (spread := _spread(values / 1e6))
        },
        requests_per_second=_known(len(whole) * per_second),
        output_tokens_per_second=None if np.isnan(tokens).all() else _known(np.nansum(tokens) * per_second),
        preemptions=requests.preemptions.sum(),
        kvcache_usage=_spread(samples.columns[USAGE]),
        batch_size=_spread(batch_sizes(events, scheduling_rows(events))),
        phases_ms={name: spread for name, each in capture.phases_ns.items() if (spread := _spread(each[whole] / 1e6))},
        slowest=_slowest(capture, whole, requests.total_ns),
        slowest_to_first_token=_slowest(capture, sound, requests.first_token_ns),
        course=trace_course(events, requests, samples, sound, whole),
        spans_ms={name: spread for name, each in capture.span_lengths_ms.items() if (spread := _spread(each))},
    )
