"""Latency and load over the time of a capture, so that a bad percentile can be tied to its moment."""

import numpy as np

from feedmill.core.arrays import Array
from feedmill.serving.events import Events
from feedmill.serving.kvcache import USAGE, CacheSamples
from feedmill.serving.requests import Requests
from feedmill.serving.steps import batch_sizes, scheduling_rows

STRETCHES = 120

Course = dict[str, list[tuple[float, float]]]
"""By figure: seconds from the first event, and the figure's largest value in the stretch that starts then."""


def _queue_lengths(requests: Requests, edges_ns: Array) -> tuple[Array, Array]:
    """When a request enters, and at the start of each stretch."""
    opened, closed = np.sort(requests.waits[1:], axis=1)
    times = np.append(opened, edges_ns) if len(opened) else opened
    return times, np.searchsorted(opened, times, "right") - np.searchsorted(closed, times, "right")


def trace_course(events: Events, requests: Requests, samples: CacheSamples, sound: Array, whole: Array) -> Course:
    """A latency counts at its request's arrival."""
    first_ns, steps = events.start_ns[0], scheduling_rows(events)
    width_ns = (events.end_ns.max() - first_ns) // STRETCHES + 1
    series = {
        "first_token_ms": (requests.arrival_ns[sound], requests.first_token_ns[sound] / 1e6),
        "total_ms": (requests.arrival_ns[whole], requests.total_ns[whole] / 1e6),
        "queue_length": _queue_lengths(requests, first_ns + width_ns * np.arange(STRETCHES)),
        "batch_size": (events.start_ns[steps], batch_sizes(events, steps)),
        "kvcache_usage": (events.start_ns[samples.rows], samples.columns[USAGE]),
    }
    course = {}
    for name, (times_ns, values) in series.items():
        peaks, is_known = np.full(STRETCHES, np.nan), ~np.isnan(values)
        np.fmax.at(peaks, (times_ns[is_known] - first_ns) // width_ns, values[is_known])
        course[name] = [
            (round(at * int(width_ns) / 1e9, 6), peak) for at, peak in enumerate(peaks.tolist()) if not np.isnan(peak)
        ]
    return course
