"""The report of `serving`, and its summary."""

from collections.abc import Iterator

from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import Bar, Chart, Summary, Table, count, duration
from feedmill.core.settings import Model
from feedmill.serving.figures import Figures, SlowRequest

LATENCIES = {
    "first_token": "Time to first token",
    "per_output_token": "Time per output token",
    "queue_wait": "Queue wait",
    "total": "Total time",
}
PERCENTILES = ("p50", "p90", "p99")
NOTABLY_SLOWER = 1.05
SHOWN_ROWS, SHOWN_SPANS = 20, 8


class Slowdown(Model):
    what: str
    before_ms: float
    now_ms: float


class ServingReport(Report):
    """Its rows are the profiles' rows, and its subsets profiles."""

    row_word, subset_word = "event", "profile"

    hosts: list[str]
    figures: Figures
    unjoined_ids: int
    baseline: Figures | None
    slower: list[Slowdown]
    """What takes over 5% longer than in the baseline: latencies first, then spans by the time that they gained."""

    def describe_use(self) -> str:
        return f", used {self.rows.written:,}"

    def summarize(self) -> Summary:
        latencies = [
            [LATENCIES[key], f"{spread.count:,}", *(_time(getattr(spread, at)) for at in (*PERCENTILES, "max"))]
            for key, spread in self.figures.latencies_ms.items()
        ]
        slower = [
            [
                each.what,
                _time(old := each.before_ms),
                _time(each.now_ms),
                f"{each.now_ms / old - 1:+.0%}" if old > 0 else "",
            ]
            for each in self.slower[:SHOWN_ROWS]
        ]
        spans = [
            [name, f"{each.count:,}", *map(_time, (each.mean * each.count, each.p50, each.p99))]
            for name, each in list(self.figures.spans_ms.items())[:SHOWN_SPANS]
        ]
        slow_header = ["Request", "Total", "Queued", "Prefill", "Decode", "In", "Out", "Preempted", "KV peak", "Batch"]
        tables = [
            Table("Latencies", ["", "Requests", *PERCENTILES, "Most"], latencies),
            Table("Slower than the baseline", ["", "Before", "Now", "Change"], slower),
            Table("Slowest requests", slow_header, list(map(_slow_row, self.figures.slowest))),
            Table("Spans with the most time", ["Span", "Count", "Total", "p50", "p99"], spans),
        ]
        return Summary(list(_lines(self)), tables, list(_charts(self)))


def find_slowdowns(before: Figures, now: Figures) -> list[Slowdown]:
    def pairs() -> Iterator[tuple[str, float, float]]:
        for key in (key for key in now.latencies_ms if key in before.latencies_ms):
            for at in PERCENTILES:
                yield (
                    f"{LATENCIES[key]}, {at}",
                    getattr(before.latencies_ms[key], at),
                    getattr(now.latencies_ms[key], at),
                )
        spans = [(name, before.spans_ms[name], new) for name, new in now.spans_ms.items() if name in before.spans_ms]
        for name, old, new in sorted(spans, key=lambda each: (each[1].mean - each[2].mean) * each[2].count):
            yield f"Span {name}, mean", old.mean, new.mean

    return [
        Slowdown(what=what, before_ms=old, now_ms=new)
        for what, old, new in pairs()
        if new > max(old * NOTABLY_SLOWER, 0)
    ]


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
    if report.baseline and not report.slower:
        yield f"Nothing that both captures have takes over {NOTABLY_SLOWER - 1:.0%} longer than in the baseline."


def _slow_row(request: SlowRequest) -> list[str]:
    return [
        request.rid,
        *map(_time, (request.total_ms, request.queue_wait_ms, request.prefill_ms, request.decode_ms)),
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
        Bar(each.rid, [each.prefill_ms or 0, each.queue_wait_ms or 0, each.decode_ms or 0], _time(each.total_ms))
        for each in report.figures.slowest
    ]
    yield Chart("Where the slowest requests' time went", slowest, ["Prefill", "Queued", "Decode"])
