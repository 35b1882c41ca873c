"""The report of `serving`, and its summary."""

from collections.abc import Iterator

from feedmill.core.report.summaries import Bar, Chart, Plot, Summary, Table, count, duration
from feedmill.profiling.baseline import ProfileReport
from feedmill.serving.figures import LATENCIES, Figures, SlowRequest

PERCENTILES = ("p50", "p90", "p99")
PHASES = ["Before the queue", "Queued", "Prefill", "Decode", "Unexplained"]
SHOWN_SPANS = 8
COURSES = {
    "first_token_ms": "Longest time to first token (ms), by arrival",
    "total_ms": "Longest total time (ms), by arrival",
    "queue_length": "Most requests waiting",
    "batch_size": "Largest batch",
    "kvcache_usage": "Highest KV-cache use",
}


class ServingReport(ProfileReport):
    """Its rows are the profiles' rows, and its subsets profiles."""

    row_word, subset_word = "event", "profile"

    hosts: list[str]
    figures: Figures
    unjoined_ids: int
    baseline: Figures | None

    def describe_use(self) -> str:
        return f", used {self.rows.written:,}"

    def summarize(self) -> Summary:
        latencies = [
            [LATENCIES[key], f"{spread.count:,}", *(_time(getattr(spread, at)) for at in (*PERCENTILES, "max"))]
            for key, spread in self.figures.latencies_ms.items()
        ]
        phases = [
            [key.replace("_", " ").capitalize(), *map(_time, (each.mean, each.p50, each.p90, each.p99))]
            for key, each in self.figures.phases_ms.items()
        ]
        spans = [
            [name, f"{each.count:,}", *map(_time, (each.mean * each.count, each.p50, each.p99))]
            for name, each in list(self.figures.spans_ms.items())[:SHOWN_SPANS]
        ]
        slow_header = ["Request", "At", "Total", "Before", *PHASES[1:], "In", "Out", "Preempted", "KV peak", "Batch"]
        tables = [
            Table("Latencies", ["", "Requests", *PERCENTILES, "Most"], latencies),
            self.slowdown_table(),
            Table("Where a request's time goes", ["", "Mean", *PERCENTILES], phases),
            Table("Slowest requests", slow_header, list(map(_slow_row, self.figures.slowest))),
            Table("Slowest to a first token", slow_header, list(map(_slow_row, self.figures.slowest_to_first_token))),
            Table("Spans with the most time", ["Span", "Count", "Total", "p50", "p99"], spans),
        ]
        plots = [
            Plot(COURSES[key], "seconds from the first event", {"": points})
            for key, points in self.figures.course.items()
        ]
        return Summary([*self.describe_slowdowns(), *_lines(self)], tables, list(_charts(self)), plots)


def _time(time_ms: float | None) -> str:
    return duration(None if time_ms is None else time_ms * 1e6)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _throughput(figures: Figures) -> str:
    rates = {"requests": figures.requests_per_second, "output tokens": figures.output_tokens_per_second}
    return " and ".join(f"{rate:,.2f} {what}" for what, rate in rates.items() if rate is not None)


def _lines(report: ServingReport) -> Iterator[str]:
    figures = report.figures
    yield (
        f"{report.folder}: {count(figures.requests, 'request')}, {figures.finished:,} seen from arrival to end, "
        f"on {count(len(report.hosts), 'host')}."
    )
    if oldest := figures.oldest_unfinished:
        yield f"The oldest request without an end, {oldest[0]}, arrived {_time(oldest[1])} before the last event."
    if throughput := _throughput(figures):
        earlier = report.baseline and _throughput(report.baseline)
        before = f" The baseline had {earlier}." if earlier else ""
        yield f"Throughput: {throughput} a second.{before}"
    load = [count(figures.preemptions, "preemption")]
    if usage := figures.kvcache_usage:
        load.append(f"KV cache {usage.mean:.1%} full on average and {usage.max:.1%} at most")
    if size := figures.batch_size:
        load.append(f"batches of {size.mean:.1f} on average and {size.max:.0f} at most")
    yield f"{'; '.join(load)}."


def _phases(request: SlowRequest) -> list[float | None]:
    return [
        request.before_queue_ms,
        request.queue_wait_ms,
        request.prefill_ms,
        request.decode_ms,
        request.unexplained_ms,
    ]


def _slow_row(request: SlowRequest) -> list[str]:
    return [
        request.rid,
        "" if request.arrival_s is None else f"{request.arrival_s:,.2f} s",
        *map(_time, (request.total_ms, *_phases(request))),
        *(_number(each, ",") for each in (request.prompt_tokens, request.reply_tokens, request.preemptions)),
        _number(request.peak_kvcache_usage, ".0%"),
        _number(request.mean_batch_size, ".1f"),
    ]


def _charts(report: ServingReport) -> Iterator[Chart]:
    for key, spread in report.figures.latencies_ms.items():
        earlier = report.baseline and report.baseline.latencies_ms.get(key)
        bars = []
        for at in (*PERCENTILES, "max"):
            bars.append(Bar(at, [now := getattr(spread, at)], _time(now)))
            bars += [Bar("baseline", [0, before := getattr(earlier, at)], _time(before))] if earlier else []
        yield Chart(LATENCIES[key], bars)
    slowest = [
        Bar(each.rid, [time_ms or 0 for time_ms in _phases(each)], _time(each.total_ms))
        for each in report.figures.slowest
    ]
    yield Chart("Where the slowest requests' time went", slowest, PHASES)
