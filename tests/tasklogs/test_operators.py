"""Operators' names, where a device's time goes, the card that others wait for, and the gate on slowdowns."""

import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from feedmill.core.report.manifest import FailedRunError
from feedmill.tasklogs import stragglers
from support import SHARED, cli
from support.files import put
from support.serving import rows
from support.tasklogs import (
    DEVICE,
    END,
    START,
    SUBTASK_END,
    SUBTASK_START,
    capture,
    launch,
    numbered,
    record,
    story,
    tasklogs,
    timeline,
)

MS, EVENT_WAIT, NOTIFY_WAIT, WAITING_SUBTASK, COPYING_SUBTASK = 10**6, 5, 7, 3, 8
OPERATORS = SHARED / "tasklogs/operators"


def task(start, end, number, *subtasks, **fields):
    """Its records with their times. A subtask is a start, an end and a type."""
    made = [(start, record(START, start, number, **fields)), (end, record(END, end, number, **fields))]
    for place, (*times, kind) in enumerate(subtasks):
        for function, at in zip((SUBTASK_START, SUBTASK_END), times, strict=True):
            data = record(function, at, number, subtask=place, **fields)
            made.append((at, data[:16] + bytes([kind]) + data[17:]))
    return made


def in_order(tasks):
    return numbered(data for _, data in sorted((pair for each in tasks for pair in each), key=lambda pair: pair[0]))


def api(start, end, name_hash, thread=0, level=10000):
    return struct.pack("<HH4xI4xQQQ", 0x5A5A, level, thread, start, end, name_hash)


@pytest.mark.skipif(not OPERATORS.is_dir(), reason="the real captures are not in the repository")
@pytest.mark.parametrize("name", ["p5_mixed_kernels", "p5_torch_div"])
def test_every_row_of_a_real_capture_has_the_vendors_operator(name):
    shutil.copytree(SHARED / "tasklogs/real" / name, "in"), shutil.copytree(OPERATORS / name, "in", dirs_exist_ok=True)
    report = tasklogs()
    ours, theirs = rows(f"out/{report.devices[0].name}/op_summary.csv"), rows("in/op_summary.csv")
    texts = [key for key in ours[0] if not key.endswith("(us)")]
    assert [[row[key] for key in texts] for row in ours] == [[row[key] for key in texts] for row in theirs]
    for key, slack in (("Task Duration(us)", 0.0011), ("Task Wait Time(us)", 0.5)):
        assert [float(row[key]) for row in ours] == pytest.approx([float(row[key]) for row in theirs], abs=slack)
    assert (
        report.operators[0].name
        == theirs[0]["Op Name"]
        in {event["name"] for event in timeline(report.devices[0].name)}
    )


def tensors(at, *described):
    words = [
        number
        for side, form, dtype, *dims in described
        for number in (side, form, dtype, *dims, *[0] * (8 - len(dims)))
    ]
    return struct.pack(f"<HH12xQQI{len(words)}I", 0x5A5A, 10000, at, 1, len(described), *words).ljust(256, b"\0")


def test_a_launch_belongs_to_the_call_that_holds_it_on_its_thread():
    calls = [
        api(10, 50, 1),
        api(12, 14, 2),
        api(60, 2**64 - 1, 2),
        api(60, 80, 2, thread=4),
        api(60, 80, 2, level=20000),
    ]
    host = {
        "additional.hash_dic": b"1:=aclnnMm\n2:Tiling\n3:MatMul\n7:kernel",
        "api_event.data": b"".join([*calls, api(90, 99, 1)]),
        "compact.task_track": launch(20, 1) + launch(70, 2),
        "compact.task_track_v2": struct.pack("<HH12xQH2xIIIQ16x", 0x5A5A, 5000, 95, 0, 1, 3, 0, 7),
        "compact.node_basic_info": struct.pack("<HH12xQQIQHH16x", 0x5A5A, 10000, 50, 1, 4, 3, 24, 2),
        "additional.tensor_info": tensors(50, (0, 2, 27, 8, 16), (0, 29, 1, 4)) + tensors(50, (1, 2, 0, 8, 4)),
    }
    capture(in_order(task(at * 1000, at * 1000 + 400, at) for at in (1, 2, 3)), host=host)
    tasklogs()
    first, *others = rows(f"out/{DEVICE}/op_summary.csv")
    assert list(first.values())[3:6] + list(first.values())[9:] == [
        *("'=aclnnMm", "MatMul", "MIX_AIC", "24", "48"),
        *("8,16;4", "DT_BF16;FLOAT16", "ND;FRACTAL_NZ", "8,4", "FLOAT", "ND"),
    ]
    assert [(row["Op Name"], row["OP Type"], row["Task Wait Time(us)"]) for row in others] == [
        ("kernel", "N/A", "0.600"),
        ("'=aclnnMm", "N/A", "0.600"),
    ]
    assert [(event["name"], event["args"]["Kernel Name"]) for event in timeline()][:2] == [
        ("=aclnnMm", "kernel"),
        ("kernel", "kernel"),
    ]


def test_a_devices_time_is_split_and_all_tasks_of_a_collective_count_as_one():
    host = {"additional.hash_dic": b"1:hcom_allReduce_", "api_event.data": api(1, 9, 1)}
    host["compact.task_track"] = launch(2, 2, stream=2) + launch(3, 3, stream=3)
    tasks = [task(0, 30, 1), task(20, 35, 2, stream=2, task_type=NOTIFY_WAIT), task(40, 50, 3, stream=3, task_type=11)]
    capture(in_order([*tasks, task(45, 57, 4, task_type=EVENT_WAIT), task(90, 100, 5)]), host=host)
    report = tasklogs()
    assert list(dict(report.devices[0].time_use).values()) == [40, 20, 7, 33]
    assert [(each.name, each.count, each.total_ns) for each in report.operators] == [
        ("AI_CORE", 2, 40),
        ("hcom_allReduce_", 1, 30),
    ]


def test_an_outlier_is_named_with_its_place():
    capture(in_order(task(at * MS, at * MS + (900_000 if at == 7 else 1000 + at), at) for at in range(30)))
    line = tasklogs().summarize().lines[1]
    assert line.startswith("AI_CORE has 1 outlier, where its median is 1.02 µs. The longest took 900.00 µs on")
    assert line.endswith("device_0, stream 1, task 7, at 7.0 ms.")
    assert rows("out/operator_summary.csv")[0]["outliers"] == "1"


def test_the_orphan_start_of_a_reused_id_never_ended():
    capture(story("S10 S20 E30"))
    (device,) = tasklogs().devices
    assert [(each.start_unix_ns % 100, each.is_last_on_stream) for each in device.never_ended] == [(10, False)]


def simulate(seed, cards, root="in", steps=12, layers=4, late=None, how="", slower=1.0, noise=0.05, graphs=True, day=0):
    """In each layer, every card computes two operators and then meets the others."""
    rng, now, number = random.Random(seed), MS, 0
    tasks, calls, launches = ([[] for _ in range(cards)] for _ in range(3))
    for layer in [*range(layers)] * steps:
        ready, number = [], number + 3
        for card in range(cards):
            at = now + rng.randrange(20_000) + 5 * MS * (card == late and how == "idle" and not layer)
            for place, usual in enumerate([(1 + layer) * MS, 0.4 * MS * slower]):
                length = usual * rng.lognormvariate(0, noise) * (1.3 if card == late and how == "more_work" else 1)
                (
                    calls[card].append(api(at - 9, at - 1, place + 1)),
                    launches[card].append(launch(at - 5, number + place, device=card)),
                )
                tasks[card].append(task(at, at := at + round(length), number + place))
            ready.append(at + 10)
        now = max(ready) + MS // 2
        for card, at in enumerate(ready):
            inner = [(at + 1, max(ready) + 2, WAITING_SUBTASK), (max(ready) + 2, now - 1, COPYING_SUBTASK)]
            tasks[card].append(
                task(at, now, number + 2, *inner, stream=5)
                if graphs
                else task(at, now, number + 2, task_type=NOTIFY_WAIT)
            )
        now += 10
    for card in range(cards):
        host = {"additional.hash_dic": b"1:MatMul\n2:Softmax", "api_event.data": b"".join(calls[card])}
        host["compact.task_track"] = b"".join(launches[card])
        capture(in_order(tasks[card]), root, f"PROF_{day}{card}/device_{card}", host, base_ns=day * 86_400 * 10**9)
    return {"input": root, "output": f"{root}-out"}


@pytest.mark.parametrize("how", ["more_work", "idle", ""])
@pytest.mark.parametrize(("seed", "cards"), list(enumerate([2, 2, 3, 4, 8, 16])))
def test_a_planted_straggler_is_named_with_its_reason_and_no_other(seed, cards, how):
    late = random.Random(seed).randrange(cards)
    report = tasklogs(**simulate(seed, cards, late=late, how=how, graphs=seed % 3 > 0))
    (run,) = report.runs
    assert (report.slowest_device, run.meetings) == (f"PROF_0{late}/device_{late}" if how else None, 48)
    assert (run.straggler.reason if how else "") == how
    assert ("collective" in [each.name for each in report.operators]) == (seed % 3 > 0)


@pytest.mark.parametrize(
    ("how", "graphs", "words"), [("more_work", True, "more work"), ("idle", False, "idle, not busy")]
)
def test_three_steady_steps_are_enough(how, graphs, words, monkeypatch):
    monkeypatch.setattr(random.Random, "randrange", lambda *_: 10)
    report = tasklogs(**simulate(0, 2, steps=3, layers=1, late=1, how=how, noise=0, graphs=graphs))
    assert (report.slowest_device, words in report.summarize().lines[1]) == ("PROF_01/device_1", True)
    assert all(use.waiting_ns > 0.3 * use.busy_ns for use in report.devices[0].streams[-1:])


@pytest.mark.parametrize("seed", range(3))
def test_cards_that_are_alike_have_no_straggler_however_long_the_capture(seed):
    assert tasklogs(**simulate(seed, 4, steps=200, noise=0.4)).slowest_device is None


def test_one_hiccup_hides_no_straggler():
    arrivals = np.random.default_rng(0).normal([[10 * MS], [10 * MS], [11 * MS], [10 * MS]], MS / 10, (4, 100))
    arrivals[1, 50] += 500 * MS
    ends = np.cumsum(lasts := arrivals.max(axis=0) + MS)
    cards = [np.stack([ends, lasts - own, np.cumsum(own)], axis=1).astype(int) for own in arrivals]
    assert stragglers._judge(list("abcd"), cards).straggler.device == "c"


@pytest.mark.parametrize(("cut", "how"), [(0, "idle"), (2, "more_work")])
def test_a_capture_that_starts_late_is_matched_by_the_clock(cut, how):
    settings = simulate(0, 3, late=2, how=how)
    path = Path(f"in/PROF_0{cut}/device_{cut}/data/stars_soc.data.{cut}.slice_0")
    path.write_bytes(path.read_bytes()[64 * 10 * 15 :])
    (run,) = tasklogs(**settings).runs
    assert (run.meetings, run.straggler.device, run.straggler.reason) == (33, "PROF_02/device_2", how)


def test_devices_are_compared_only_within_one_run():
    simulate(0, 2, slower=3)
    report = tasklogs(**simulate(1, 2, day=1, late=0, how="idle"))
    assert (report.slowest_device, [run.straggler and run.straggler.device for run in report.runs]) == (
        None,
        [None, "PROF_10/device_0"],
    )


@pytest.mark.parametrize("seed", range(0, 15, 3))
def test_a_slower_operator_fails_the_gate_and_is_named_first_but_new_noise_passes(seed):
    cards = 2 + seed // 3
    gate = {"baseline": tasklogs(**simulate(seed, cards, "old", noise=0.15)).folder, "max_slowdown": 0.1}
    assert tasklogs(**simulate(seed + 1, cards, "same", noise=0.15) | gate).compared == 3
    with pytest.raises(FailedRunError, match="SLOWER: Softmax, mean"):
        tasklogs(**simulate(seed + 2, cards, "slow", steps=12 + seed % 2, slower=1.3, noise=0.15) | gate)


def test_a_slow_night_fails_with_its_report_and_latest_stays(prefect):
    keys = {"input": "{date}", "baseline": "nights/npu/latest", "max_slowdown": "10%"}
    put("plan.yaml", json.dumps({"output": "nights", "jobs": {"npu": {"job": "tasklogs", "config": keys}}}).encode())
    dates = [simulate(day, 2, f"2026-03-0{day}", slower=slower)["input"] for day, slower in enumerate([1, 1, 1.3], 1)]
    assert [cli("nightly", "plan.yaml", "--date", date).status for date in dates] == [0, 0, 1]
    assert json.loads(Path("nights/npu/latest").read_text())["date"] == dates[1]
    assert "SLOWER: Softmax" in Path(f"nights/npu/{dates[2]}/report.html").read_text()
