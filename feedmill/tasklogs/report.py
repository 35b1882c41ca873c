"""The report of `tasklogs`, and its summary."""

from datetime import UTC, datetime

from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import Bar, Chart, Summary, Table, count, duration
from feedmill.tasklogs.facts import DeviceFacts, OpenTask
from feedmill.tasklogs.kernels import Kernel
from feedmill.tasklogs.lines import title_of

SHOWN_ROWS, SHOWN_BARS, SHOWN_OPEN_TASKS = 10, 32, 5
KERNEL_COLUMNS = ["Kernel", "Type", "Count", "Total", "Share", "p50", "p99"]


class DeviceReport(DeviceFacts):
    name: str
    """Its folder in the output."""
    source: str


class TasklogsReport(Report):
    """Its rows are records, and its subsets devices."""

    row_word, subset_word = "log record", "device"

    devices: list[DeviceReport]
    slowest_device: str | None
    kernels: list[Kernel]
    """Those with the most time. `kernel_summary.csv` has all."""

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
        by_work = sorted((device for device in devices if device.streams), key=lambda device: -device.working_ns)
        if len(by_work) > 1:
            lines.append(
                f"Slowest device: {self.slowest_device}, at work for {duration(by_work[0].working_ns)}; "
                f"the fastest for {duration(by_work[-1].working_ns)}."
            )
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
            Table("Kernels with the most time", KERNEL_COLUMNS, kernels, 2),
            Table("Busiest streams", ["Device", "Stream", "Tasks", "Busy", "Of it waiting", "Idle"], streams),
        ]
        charts = [Chart("Kernel time", kernel_bars), Chart("Stream use", stream_bars, ["Working", "Waiting", "Idle"])]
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
