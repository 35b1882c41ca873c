"""The end of a tasklogs run: the figures of the whole input, and publishing."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from feedmill.core.errors import InputError
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.staging import NewFile, Staging
from feedmill.core.report.manifest import Rows
from feedmill.core.report.summaries import count, name_some
from feedmill.core.storage import Write
from feedmill.core.work.bundles import DoneBundle
from feedmill.core.work.workers import threads_for
from feedmill.profiling import traces
from feedmill.profiling.baseline import compare
from feedmill.profiling.text_columns import decimals, write_csv
from feedmill.tasklogs import build, kernels, operator_times
from feedmill.tasklogs.database import PAIRED, UNMATCHED
from feedmill.tasklogs.facts import DeviceFacts
from feedmill.tasklogs.lines import title_of
from feedmill.tasklogs.plan import TasklogsPlan
from feedmill.tasklogs.report import DeviceReport, TasklogsReport
from feedmill.tasklogs.stragglers import MEETING_FIGURES, find_runs

KERNEL_SUMMARY, STREAM_SUMMARY, OPERATOR_SUMMARY = "kernel_summary.csv", "stream_summary.csv", "operator_summary.csv"
REPORTED_KERNELS = 20


def _warnings(device: DeviceReport, done: DoneBundle) -> Iterator[str]:
    counts, suspects = device.counts, device.suspect_pairs
    hung = [title_of((task.kernel_name, task.kernel_type)) for task in device.never_ended if task.is_last_on_stream]
    found = {
        f"{name_some(hung, 3)} never ended": len(hung),
        f"{count(device.unmatched, 'unmatched record')} (see Unmatched in {build.DATABASE})": device.unmatched,
        f"{count(counts.bad_magic, 'damaged record')}": counts.bad_magic,
        f"{count(counts.skipped_bytes, 'byte')} outside whole records": counts.skipped_bytes,
        f"{count(counts.missing_slices, 'missing slice')}": counts.missing_slices,
        f"{count(counts.sequence_gaps, 'sequence gap')}, where records were lost": counts.sequence_gaps,
        f"{count(suspects, 'pair')} across a loss, perhaps too long (see {build.SUSPECTS})": suspects,
    }
    if notes := [text for text, number in found.items() if number] + done.receipt.tally.notes:
        yield f"{device.name}: {name_some(notes, 10, '; ')}."
    if timeline := done.receipt.files.get(build.TIMELINE):
        path = f"{device.name}/{build.TIMELINE}"
        yield from traces.warn_if_large(path, timeline.size_bytes, "from_ms, to_ms or streams")


def _write_streams(devices: list[DeviceReport], write: Write) -> None:
    uses = [(device.name, use) for device in devices for use in device.streams]
    columns: dict[str, object] = {"device": [name for name, _ in uses]}
    columns |= {name: [getattr(use, name) for _, use in uses] for name in ("stream_id", "tasks")}
    for name in ("busy", "idle", "waiting"):
        columns[f"{name}(us)"] = decimals(pa.array([getattr(use, f"{name}_ns") for _, use in uses], pa.int64()), 3)
    write_csv(write, columns, [columns.values()])


def publish_tasklogs(plan: TasklogsPlan, done: list[DoneBundle], publisher: Publisher) -> TasklogsReport:
    config, stage, key = plan.config, plan.devices.stage, plan.devices.key(done)
    devices = [
        DeviceReport(
            name=item.unit.bundle.name,
            source=item.unit.bundle.folder,
            **dict(DeviceFacts.model_validate_json(stage.read_bytes(item.receipt, build.FACTS_ROLE))),
        )
        for item in done
    ]
    if not any(device.counts.records for device in devices):
        raise InputError(
            f"{name_some([device.source for device in devices], 3)}: no slices (data/stars_soc.data.N.slice_K) with "
            "a whole record. Capture with task time on, and copy the data folders too."
        )
    with_tasks = {item.unit.bundle.name: item.receipt for item in done if build.DURATIONS_ROLE in item.receipt.files}
    by_kernel = kernels.summarize(stage.read_bytes(receipt, build.DURATIONS_ROLE) for receipt in with_tasks.values())
    operators = operator_times.gather(
        (name, stage.read_bytes(each, build.OPERATORS_ROLE)) for name, each in with_tasks.items()
    )
    meetings = [
        np.frombuffer(stage.read_bytes(each, build.MEETINGS_ROLE), "<i8").reshape(-1, MEETING_FIGURES)
        for each in with_tasks.values()
    ]
    runs = find_runs(list(with_tasks), [device for device in devices if device.name in with_tasks], meetings)
    compared, notes = compare(
        list(operator_times.timings(operators)),
        plan.baseline,
        config.max_slowdown,
        lambda each: (each.now_ms - each.before_ms) * each.count_now,
    )
    files = {
        f"{item.unit.bundle.name}/{role}": NewFile.copy_of(
            stage, item.receipt, role, item.receipt.tally.holds.get(role)
        )
        for item in done
        for role in (build.DATABASE, build.TASK_TIMES, build.OPERATIONS, build.TIMELINE, build.SUSPECTS)
        if role in item.receipt.files
    }
    files[KERNEL_SUMMARY] = NewFile(key, partial(kernels.write_summary, by_kernel))
    files[STREAM_SUMMARY] = NewFile(key, partial(_write_streams, devices))
    files[OPERATOR_SUMMARY] = NewFile(key, partial(operator_times.write_summary, operators))
    slowest = runs[0].straggler if len(runs) == 1 else None
    rows = sum((item.receipt.tally.rows for item in done), Rows())

    def write(staging: Staging) -> None:
        staging.owed = {PAIRED: rows.written, UNMATCHED: rows.dropped.get("unmatched", 0)}
        staging.add_files(files, threads_for(config))

    known = (
        plan.devices.report_fields(done)
        | compared
        | {
            "rows": rows,
            "warnings": [text for device, item in zip(devices, done, strict=True) for text in _warnings(device, item)]
            + notes,
            "key": key_of(key, config.max_slowdown, plan.baseline and plan.baseline.key),
            "runs": runs,
            "operators": list(operator_times.summarize(operators, REPORTED_KERNELS)),
            "devices": devices,
            "slowest_device": slowest.device if slowest else None,
            "kernels": by_kernel[:REPORTED_KERNELS],
        }
    )
    report = publisher.publish(TasklogsReport, config, known, write)
    plan.devices.finish(done, config.keep_subsets)
    return report
