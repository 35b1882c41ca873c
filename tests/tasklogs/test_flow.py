import json
import os
import shutil
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from support import cli, settle
from support.files import put
from support.tasklogs import DEVICE, END, START, capture, launch, numbered, read_csv, record, story, tasklogs, timeline

EVENT_WAIT = 5


def spans(*each):
    """Of (start, end, fields)."""
    return numbered(
        record(side, span[side], task=task, **span[2]) for task, span in enumerate(each) for side in (START, END)
    )


def test_a_rerun_is_cached_and_new_slices_redo_only_their_device(prefect, root):
    records, where = story("S1 E2 S3 E4"), [f"input={root}/in", f"output={root}/out", "--json"]
    for device in (DEVICE, "PROF_1/device_10"):
        capture(records[:2], f"{root}/in", device)
    settle()
    before = storage.list_folder(f"{root}/in/{DEVICE}")
    first = cli("tasklogs", *where).json
    assert cli("tasklogs", *where).json["outputs"] == first["outputs"]
    assert prefect.states("match_logs", 2) + prefect.states("publish_tasklogs", 1) == ["Cached"] * 3
    assert storage.list_folder(f"{root}/in/{DEVICE}") == before

    capture({0: b"".join(records[:2]), 1: b"".join(records[2:])}, f"{root}/in", "PROF_1/device_10")
    assert [each["action"] for each in cli("tasklogs", *where, "--dry-run").json["plan"]] == ["reuse", "rebuild"]
    report = cli("tasklogs", *where).json
    assert prefect.states("match_logs", 2) == ["Cached", "Completed"]
    assert [device["pairs"]["AcsqTask"] for device in report["devices"]] == [1, 2]
    assert storage.read_bytes(f"{root}/out/PROF_1/device_10/task_time.csv").count(b"\n") == 3
    assert cli("verify", f"{root}/out").status == 0
    assert "3 tasks on 2 devices" in cli("inspect", f"{root}/out").out


def test_processes_give_the_same_bytes(prefect):
    for number in range(2):
        capture(story("S1 E2 S3"), device=f"PROF_1/device_{number}")
    assert cli("tasklogs", "input=in", "output=other", "runner=processes", "--json").json["outputs"] == [
        file.model_dump() for file in tasklogs().outputs
    ]


def test_touching_or_moving_the_input_redoes_nothing_and_a_hidden_edit_is_seen():
    capture(story("S1 E2"))
    settle()
    tasklogs()
    shutil.copytree("in", "copy")
    settle()
    assert tasklogs(input="copy").subsets.reused == 1
    status = os.stat(path := f"copy/{DEVICE}/data/stars_soc.data.0.slice_0")
    Path(path).write_bytes(b"".join(story("S1 E9")))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tasklogs(input="copy").kernels[0].total_ns == 8


def test_a_kernel_that_never_ends_is_named_first():
    host = {"compact.task_track": launch(50, task=3), "additional.hash_dic": b"7:Hangs"}
    records = [record(START, 10, 1), record(START, 20, 2), record(END, 30, 2), record(START, 50, 3)]
    capture(numbered(records), host=host)
    hung, lost, *_ = (report := tasklogs()).summarize().lines
    assert hung.endswith("it may have hung.")
    assert report.warnings[0].startswith(f"{DEVICE}: Hangs never ended;")
    assert hung.startswith(f"Never ended: Hangs on {DEVICE}, stream 1, task 3, started 2026-05-28T20:26:40")
    assert lost.endswith("Its stream went on, so its end record may be lost.")


def test_the_summary_has_kernels_streams_and_no_slowest_device_without_evidence():
    capture(spans((0, 1000, {}), (500, 2000, {}), (5000, 8000, {}), (0, 9000, {"stream": 2, "task_type": EVENT_WAIT})))
    capture(spans((0, 6000, {})), device="PROF_1/device_1")
    assert tasklogs().slowest_device is None
    assert [",".join(row) for row in read_csv("out/kernel_summary.csv")] == [
        "kernel_name,kernel_type,count,total(us),share(%),mean(us),min(us),p50(us),p90(us),p99(us),max(us)",
        "N/A,AI_CORE,4,11.500,56.098,2.875,1.000,2.250,5.100,5.910,6.000",
        "N/A,EVENT_WAIT_SQE,1,9.000,43.902,9.000,9.000,9.000,9.000,9.000,9.000",
    ]
    assert [row[1:] for row in read_csv("out/stream_summary.csv")[1:]] == [
        ["1", "3", "5.000", "3.000", "0.000"],
        ["2", "1", "9.000", "0.000", "9.000"],
        ["1", "1", "6.000", "0.000", "0.000"],
    ]


def test_a_window_and_streams_cut_the_timeline_alone():
    capture(spans(*((at * 10**6, at * 10**6 + 10, {"stream": at % 2}) for at in range(5, 11))))
    tasklogs(from_ms=1, to_ms=4, streams=0)
    assert [event["args"]["Task Id"] for event in timeline()] == [1, 3]
    assert len(read_csv(f"out/{DEVICE}/task_time.csv")) == 7


@pytest.mark.parametrize("name", ["info.json", "dev_start.log", "host_start.log", "start_info"])
def test_a_missing_or_empty_clock_file_is_named(name):
    capture(story("S1 E2"))
    put(f"in/{DEVICE}/{name}.0", b"")
    with pytest.raises(InputError, match=f"device_0/{name}.0"):
        tasklogs()
    os.rename(f"in/{DEVICE}/{name}.0", f"in/PROF_1/{name}")
    with pytest.raises(InputError, match=f"device_0 has no {name}"):
        tasklogs()


@pytest.mark.parametrize(
    ("slices", "info", "message"),
    [
        ({}, {"platform_version": "2"}, "platform_version 2 is not supported"),
        (story("S1 E2"), {"DeviceInfo": [{"hwts_frequency": "0"}]}, "hwts_frequency is '0', not a positive frequency"),
        (story(f"S1 E{2**63}"), {}, "record 1 lies more than a century"),
        ({}, {}, "no slices"),
        ([b"text" * 99], {}, "hold no task log record"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(slices, info, message):
    capture(slices, **info)
    with pytest.raises(InputError, match=message):
        tasklogs()


def test_an_empty_device_and_a_short_slice_are_reported():
    capture(story("S1 E2"))
    capture({}, device="PROF_1/device_1")
    put(f"in/{DEVICE}/data/stars_soc.data.0.slice_0.done", b"filesize:192\n")
    short, empty = tasklogs().warnings
    assert "has 128 bytes, but its .done file says 192" in short
    assert empty.startswith("PROF_1/device_1: it has no slices")


def test_devices_without_a_record_and_damaged_host_files_are_reported():
    capture(story("S1 E2"), host={"compact.task_track": launch(1) + b"junk" * 16, "additional.hash_dic": b"7:Mat"})
    put("in/PROF_1/host/data/aging.additional.hash_dic.slice_2", b"Norm\n")
    capture([b""], device="PROF_2/device_0")
    put("in/PROF_2/device_1/sample.json", b"{}")
    report = tasklogs()
    assert report.kernels[0].kernel_name == "N/A"
    for warning, part in zip(report.warnings, ("task_track is damaged", "no whole record", "no slices"), strict=True):
        assert part in warning


def test_captures_are_found_at_any_depth_and_namesakes_are_kept_apart():
    host = {"compact.task_track": launch(1), "additional.hash_dic": b"7:Add"}
    for root in ("in/a", "in/.b [old]"):
        capture(story("S1 E2"), root, host=host)
    os.symlink("a", "in/0-latest")
    assert [device.name for device in tasklogs().devices] == [f".b [old]/{DEVICE}", f"a/{DEVICE}"]
    for location in ("in/a/PROF_1", f"in/a/{DEVICE}"):
        report = tasklogs(input=location)
        assert ([device.name for device in report.devices], report.kernels[0].kernel_name) == ([DEVICE], "Add")
    assert not os.path.exists(f"out/a/{DEVICE}/soc_log.db")


def test_nothing_is_written_into_the_input(prefect):
    capture(story("S1 E2"))
    outcome = cli("tasklogs", "input=in", "output=in/results", "--json")
    assert (outcome.status, os.listdir("in")) == (2, ["PROF_1"])
    assert "output lies inside" in json.loads(outcome.out)["error"]
    with pytest.raises(ConfigError, match="work_dir lies inside"):
        tasklogs(work_dir="in")
