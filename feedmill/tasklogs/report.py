"""The report of `tasklogs`, and its summary."""

from collections.abc import Iterator
from datetime import UTC, datetime

from feedmill.core.report.summaries import Bar, Chart, Summary, Table, count, duration
from feedmill.profiling.baseline import ProfileReport
from feedmill.tasklogs.facts import DeviceFacts, OpenTask
from feedmill.tasklogs.kernels import Kernel
from feedmill.tasklogs.lines import title_of
from feedmill.tasklogs.operator_times import OperatorTimes
from feedmill.tasklogs.stragglers import Run

SHOWN_ROWS, SHOWN_BARS, SHOWN_OPEN_TASKS = 10, 32, 5
TIME_USES = ["Computing", "Communication", "Waiting", "Free"]
KERNEL_COLUMNS = ["Kernel", "Type", "Count", "Total", "Share", "p50", "p99"]


class DeviceReport(DeviceFacts):
    name: str
    """Its folder in the output."""
    source: str


class TasklogsReport(ProfileReport):
    """Its rows are records, and its subsets devices."""

    row_word, subset_word = "log record", "device"

    devices: list[DeviceReport]
    slowest_device: str | None
    """The card that the others wait for, if the input is one run and its captures show one."""
    runs: list[Run] = []
    operators: list[OperatorTimes] = []
    kernels: list[Kernel]
    """Of both, those with the most time. The CSV files have all."""

    def describe_use(self) -> str:
        return f", paired {self.rows.written:,}"

    def summarize(self) -> Summary:
        devices = self.devices
        open_tasks = [(device, task) for device in devices for task in device.never_ended]
        open_tasks.sort(key=lambda item: (not item[1].is_last_on_stream, item[1].start_unix_ns))
        lines = [_describe_open(*item) for item in open_tasks[:SHOWN_OPEN_TASKS]]
        if more := sum(device.never_ended_count for device in devices) - len(lines):
            lines.append(f"Never ended: {count(more, 'more task')}; see the table Unmatched in soc_log.db.")
        tasks = sum(stream.tasks for device in devices for stream in device.streams)
        lines.append(f"{self.folder}: {count(tasks, 'task')} on {count(len(devices), 'device')}.")
        lines = [*self.describe_slowdowns(), *lines, *_describe_runs(self.runs), *_describe_outliers(self.operators)]
        kernels = [
            [
                *(each.kernel_name, each.kernel_type, f"{each.count:,}", duration(each.total_ns), f"{each.share:.1%}"),
                *map(duration, (each.p50_ns, each.p99_ns)),
            ]
            for each in self.kernels[:SHOWN_ROWS]
        ]
        uses = sorted(((use, each) for each in devices for use in each.streams), key=lambda use: -use[0].busy_ns)
        streams = [
            [on.name, str(use.stream_id), f"{use.tasks:,}", *map(duration, (use.busy_ns, use.waiting_ns, use.idle_ns))]
            for use, on in uses[:SHOWN_ROWS]
        ]
        kernel_bars = [
            Bar(title_of((each.kernel_name, each.kernel_type)), [each.total_ns], duration(each.total_ns))
            for each in self.kernels
        ]
        stream_bars = [
            Bar(
                f"Stream {use.stream_id}, " + ", ".join(reversed(device.name.split("/"))),
                [time_ns / life_ns for time_ns in (use.busy_ns - use.waiting_ns, use.waiting_ns, use.idle_ns)],
                f"of {duration(life_ns)}",
            )
            for use, device in uses[:SHOWN_BARS]
            if (life_ns := use.busy_ns + use.idle_ns)
        ]
        tables = [
            self.slowdown_table(),
            _time_table(devices),
            _operator_table(self.operators),
            Table("Kernels with the most time", KERNEL_COLUMNS, kernels, 2),
            Table("Busiest streams", ["Device", "Stream", "Tasks", "Busy", "Of it waiting", "Idle"], streams),
        ]
        charts = [*_operator_charts(devices, self.operators), Chart("Kernel time", kernel_bars)]
        charts.append(Chart("Stream use", stream_bars, ["Working", "Waiting", "Idle"]))
        return Summary(lines, tables, charts)


def _describe_open(device: DeviceReport, task: OpenTask) -> str:
    started = datetime.fromtimestamp(task.start_unix_ns // 1000 / 10**6, UTC).isoformat(timespec="microseconds")
    why = (
        " Nothing ran after it on its stream, so it may have hung."
        if task.is_last_on_stream
        else " Its stream went on, so its end record may be lost."
    )
    return (
        f"Never ended: {title_of((task.kernel_name, task.kernel_type))} on {device.name}, "
        f"stream {task.stream_id}, task {task.task_id}, started {started}.{why}"
    )


def _describe_runs(runs: list[Run]) -> Iterator[str]:
    if len(runs) > 1:
        yield f"The input holds {len(runs):,} runs. Devices are compared within a run; operators are summed over all."
    for run in [run for run in runs if len(run.devices) > 1][:SHOWN_ROWS]:
        of_run = f" in the run of {run.devices[0]}" * (len(runs) > 1)
        if not (late := run.straggler):
            few = "too few collectives or waits end together on all cards to tell"
            even = f"no one card holds the others up in {run.meetings:,} collectives or waits, beyond noise"
            yield f"No slowest device{of_run}: {even if run.meetings else few}."
            continue
        reasons = {
            "more_work": f"It has more work: it computes for {duration(late.more_computing_ns)} longer.",
            "idle": f"It is idle, not busy, for {duration(late.more_free_ns)} of that. Look at its host.",
        }
        yield (
            f"Slowest device{of_run}: {late.device}. It came last to {late.came_last:,} of {late.meetings:,} "
            f"collectives or waits, where the others waited {duration(late.others_waited_ns)}. {reasons[late.reason]}"
        )


def _describe_outliers(operators: list[OperatorTimes]) -> Iterator[str]:
    odd = sorted((each for each in operators if each.outliers), key=lambda each: each.p50_ns - each.longest.duration_ns)
    for each, call in ((each, each.longest) for each in odd[:3]):
        yield (
            f"{each.name} has {count(each.outliers, 'outlier')}, where its median is {duration(each.p50_ns)}. The "
            f"longest took {duration(call.duration_ns)} on {call.device}, stream {call.stream_id}, "
            f"task {call.task_id}, at {call.at_ms:,.1f} ms."
        )


def _time_table(devices: list[DeviceReport]) -> Table:
    rows = [[each.name, *(duration(time_ns) for _, time_ns in each.time_use)] for each in devices if each.start_unix_ns]
    return Table("Where the time went", ["Device", *TIME_USES], rows[:SHOWN_BARS])


def _operator_table(operators: list[OperatorTimes]) -> Table:
    rows = [
        [
            each.name,
            f"{each.count:,}",
            duration(each.total_ns),
            f"{each.share:.1%}",
            *map(duration, (each.p50_ns, each.p99_ns)),
            f"{each.outliers:,}",
        ]
        for each in operators[:SHOWN_ROWS]
    ]
    return Table(
        "Operators with the most time", ["Operator", "Count", "Total", "Share", "p50", "p99", "Outliers"], rows
    )


def _operator_charts(devices: list[DeviceReport], operators: list[OperatorTimes]) -> Iterator[Chart]:
    bars = [
        Bar(each.name, [time_ns for _, time_ns in each.time_use], duration(each.span_ns))
        for each in devices
        if each.start_unix_ns
    ]
    yield Chart("Where the time went", bars[:SHOWN_BARS], TIME_USES)
    yield Chart("Operator time", [Bar(each.name, [each.total_ns], duration(each.total_ns)) for each in operators])
    for each in operators[:4] if len(devices) > 1 else ():
        totals = sorted(each.total_ns_by_device.items(), key=lambda pair: -pair[1])[:SHOWN_BARS]
        yield Chart(f"{each.name} by device", [Bar(name, [time_ns], duration(time_ns)) for name, time_ns in totals])
