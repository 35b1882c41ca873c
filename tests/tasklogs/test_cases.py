import json
import random
from decimal import Decimal
from itertools import accumulate

import pytest

from support import CASES, SHARED
from support.browser import assert_perfetto_agrees
from support.tasklogs import DEVICE, capture, numbered, read_csv, record, tables, tasklogs, timeline

REAL = SHARED / "tasklogs/real"
CAPTURES = ["p5_mixed_kernels", "p5_torch_div", "p5_matmul_8k", "p7_single_kernel", "p7_kernel_never_ends"]
needs_captures = pytest.mark.skipif(not REAL.is_dir(), reason="the real captures are not in the repository")


def assert_as_expected(case, report):
    expected = json.loads((case / "expected.json").read_text())
    assert [device.name.rpartition("/")[2] for device in report.devices] == list(expected)
    for device, wanted in zip(report.devices, expected.values(), strict=True):
        found = tables(device.name)
        assert found.pop("Unmatched")["rows"] == wanted["unmatched"]
        assert (device.counts.model_dump(), found) == (wanted["counts"], wanted["tables"])
        assert read_csv(f"out/{device.name}/task_time.csv")[1:] == wanted["task_time"]
    assert report.rows.read == report.rows.written + sum(report.rows.dropped.values())


@pytest.mark.parametrize("case", sorted((CASES / "tasklogs").iterdir()), ids=lambda case: case.name)
def test_case(case):
    assert_as_expected(case, tasklogs(input=str(case)))


@needs_captures
@pytest.mark.parametrize("name", CAPTURES)
def test_a_real_capture_gives_the_vendors_lines(name):
    report = tasklogs(input=str(REAL / name))
    if (REAL / name / "expected.json").exists():
        assert_as_expected(REAL / name, report)
    ours, theirs = (
        read_csv(f"out/{report.devices[0].name}/task_time.csv"),
        read_csv(REAL / name / "shipped/task_time.csv"),
    )
    assert ours[0] == theirs[0]
    # The release of 2024 takes names from records that we do not read, and has another offset to the wall clock.
    texts, times = ([0, 1, 2, 3, 4], [5, 6, 7]) if name.startswith("p5") else ([0, 2, 3, 4], [5])
    for our, their in zip(ours[1:], theirs[1:], strict=True):
        assert [our[at] for at in texts] == [their[at] for at in texts]
        assert all(abs(Decimal(our[at]) - Decimal(their[at])) <= Decimal("0.001") for at in times)


@needs_captures
def test_a_real_timeline_has_the_vendors_events():
    report = tasklogs(input=str(REAL / "p5_mixed_kernels"))
    shipped = json.loads((REAL / "p5_mixed_kernels/shipped/timeline_hardware.json").read_text())
    theirs = sorted((event for event in shipped if event["ph"] == "X"), key=lambda event: Decimal(event["ts"]))
    for our, their in zip(timeline(report.devices[0].name), theirs, strict=True):
        assert (our["pid"], our["tid"], our["dur"]) == (
            their["pid"],
            their["tid"],
            pytest.approx(their["dur"], abs=1e-3),
        )
        assert our["args"].items() <= their["args"].items()
        assert abs(Decimal(our["ts"]) - Decimal(their["ts"])) <= Decimal("0.001")


@pytest.mark.parametrize(
    "case",
    [
        *(CASES / "tasklogs" / name for name in ("basic", "subtasks", "v6_blocks")),
        *(pytest.param(REAL / name, marks=needs_captures) for name in ("p5_torch_div", "p5_matmul_8k")),
    ],
    ids=lambda case: case.name,
)
@pytest.mark.slow
def test_perfetto_finds_every_slice_with_its_duration(case):
    assert_perfetto_agrees(f"out/{tasklogs(input=str(case)).devices[0].name}/timeline.json")


def test_perfetto_keeps_tasks_that_follow_each_other_closer_than_it_rounds():
    ticks = list(accumulate(random.Random(0).choices([0, 20, 90, 3000], k=600)))
    capture(numbered(record(at % 2, tick, task=at // 2) for at, tick in enumerate(ticks)))
    tasklogs()
    assert_perfetto_agrees(f"out/{DEVICE}/timeline.json")
    assert [event["args"]["Physic Stream Id"] for event in timeline()] == [1] * 300
