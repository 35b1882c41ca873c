"""Reading profiles, whole and damaged."""

import json
import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from feedmill.core.errors import InputError
from support import CASES
from support.files import put
from support.serving import EPOCH_NS, add_events, call, column, event, events, profile, serving, trace

EXPORTED = CASES / "serving/msprof_counter_clock/input/0528-2026"


def snapshot():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("in").rglob("*") if path.is_file()}


def test_rows_that_lie_only_in_the_wal_are_read_and_the_input_stays_as_it_is():
    with closing(sqlite3.connect(profile(call("a"), root="live"))) as running:
        add_events(running, call("b", 20), 1)
        shutil.copytree("live", "in")
    before = snapshot()
    serving()
    assert (column("request", "http_rid"), snapshot()) == (["a", "b"], before)
    os.truncate(wal := "in/ms_service_a-1.db-wal", os.path.getsize(wal) - 100)
    with pytest.raises(InputError, match=r"-wal file that is cut short.*skip_unreadable"):
        serving()
    assert "-wal file that is cut short" in serving(skip_unreadable=True).warnings[0]
    os.remove("in/ms_service_a-1.db")
    with pytest.raises(InputError, match=r"db-wal has no database beside it"):
        serving()


def test_both_tables_of_one_file_are_read_and_slices_come_first():
    profile([event("old", 1), event("earliest", 0)], table="Mstx")
    profile([event("new", 1)])
    serving()
    assert [each["name"] for each in events()] == ["earliest", "new", "old"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"<html>" * 4096, "cannot be read .file is not a database"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:-4096], "cannot be read .database disk image is malformed"),
        (lambda data: data[:-100], "is cut short"),
    ],
)
def test_a_file_that_is_no_database_is_named_and_fails_the_run_unless_it_is_skipped(damage, message):
    profile(call("a"))
    path = profile(call("b"), pid=2)
    path.write_bytes(damage(path.read_bytes()))
    assert "ms_service_a-2.db" in serving(skip_unreadable=True, output="lenient").warnings[0]
    for output in ("lenient", "out"):
        with pytest.raises(InputError, match=f"in/ms_service_a-2.db {message}"):
            serving(output=output)
    assert not os.path.exists("out/request.csv")


@pytest.mark.parametrize(
    ("value", "message"), [(None, "is missing or"), ("soon", "no whole number"), (-5, "before 1970")]
)
def test_a_row_without_a_time_is_refused(value, message):
    with closing(sqlite3.connect(profile(call("a")))) as database, database:
        database.execute("UPDATE slice SET timestamp = ? WHERE id = 2", [value])
    with pytest.raises(InputError, match=message):
        serving()


def test_attributes_stay_apart_from_columns_and_bad_ones_cost_no_event():
    like_columns = {"duration": 5, "name": "other", "pid": "x", "start_ns": [1]}
    payloads = [json.dumps(like_columns), '{"rid": "say "hi""}', b'{"rid": "\xff"}', "[1]", "[" * 9999]
    profile([event("x", 0, payload=each) for each in [*payloads, '{"rid": "a\tb", "hitCache": NaN}']])
    assert "has 4 events whose attributes are not valid JSON" in serving().warnings[0]
    first, *bad, lenient = events()
    assert (first["name"], first["pid"], json.loads(first["attributes"])) == ("x", 1, like_columns)
    assert [each["attributes"] for each in bad] == [None] * 4
    assert (lenient["rids"], len(trace("I"))) == (["a\tb"], 6)


def test_every_shape_of_rid_gives_its_ids():
    shapes = [
        [["a", ["b"]], None, ""],
        {"rid": ["a", 7], "iter": 0},
        [{"iter": 1}, "b"],
        ["b", {"rid": "a"}],
        0,
        [],
        {},
    ]
    profile([event("x", at, shape) for at, shape in enumerate(shapes)])
    serving()
    assert [each["rids"] for each in events()] == [["a", "b"], ["a", "7"], ["b"], ["b", "a"], ["0"], [], []]


def test_a_simulators_logical_times_and_pid_replace_the_real_ones():
    logical = {
        "logical_start_time_": 1_780_000_000_000_002.25,
        "logical_end_time_": 1_780_000_000_000_005,
        "logical_pid_": 9,
    }
    profile([event("x", 50, **logical), event("y", 60)], service_type="liuren_simulation")
    profile([event("z", 70, **logical)], pid=2)
    serving()
    found = [(each["pid"], each["start_ns"] - EPOCH_NS, each["end_ns"] - EPOCH_NS) for each in events()]
    assert found == [(9, 2250, 5000), (1, 60 * 10**6, 60 * 10**6), (2, 70 * 10**6, 70 * 10**6)]


def link(rid, number):
    return event("", 0, **{"from": rid, "to": number})


def test_a_worker_uses_its_parents_links_and_never_a_strangers_integers():
    for host in "ab":
        profile([link(f"of-{host}", 0)], host=host)
        profile([event("forward", 1, [{"rid": "0"}], 1)], pid=2, host=host, ppid=1)
    profile([event("forward", 2, ["0", "e1"], 1)], pid=3, ppid=99)
    assert serving().rows.dropped == {"link": 2}
    assert [each["rids"] for each in events()] == [["of-a"], ["of-b"], ["0", "e1"]]
    profile([link("of-c", "e1")], host="c")
    serving()
    assert events()[-1]["rids"] == ["0", "of-c"]


def test_a_number_that_is_linked_to_two_requests_is_joined_to_neither():
    profile([link("a", 0), link("b", 0), event("Enqueue", 1, 0)])
    assert "linked to several requests" in serving().warnings[-1]
    assert events()[0]["rids"] == ["0"]


def test_a_profile_that_was_copied_twice_counts_once():
    profile(call("a"), root="in/one")
    shutil.copy("in/one/ms_service_a-1.db", "in/ms_service_a-1 (1).db")
    profile(call("b", 20), root="in/one")
    report = serving()
    assert (report.rows.dropped, column("request", "reply_token_size")) == ({"copied_profile": 4}, ["3", "3"])


def test_a_folder_without_profiles_names_the_profiler():
    put("in/ascend_service_profiler_a-1.db", b"")
    put("in/x_ascend_pt/PROF_1/msprof_1.json", b"[]")
    with pytest.raises(InputError, match="msserviceprofiler"):
        serving()


def test_a_folder_that_is_not_exported_is_reported_and_one_with_traces_alone_adds_them():
    profile(call("a"))
    put("in/PROF_1/host/data/all_file.complete", b"")
    ready = [{"ph": "s", "id": 7, "pid": 1, "ts": "1.5"}, {"ph": "M", "name": "process_sort_index", "pid": 1}]
    for number in (2, 3):
        for export in "ab":
            put(f"in/PROF_{number}/output/msprof_{export}.json", json.dumps(ready).encode("utf-8-sig"))
    with pytest.raises(InputError, match=r"PROF_1 is not exported.*skip_unreadable"):
        serving()
    assert "PROF_1 is not exported" in serving(skip_unreadable=True).warnings[0]
    added = [each for each in trace("sM") if each["pid"] != 1]
    assert [(each["id"], each["ts"]) for each in added] == [("7_0", "1.5"), ("7_1", "1.5")]
    assert added[0]["pid"] != added[1]["pid"]


def test_an_exported_folder_without_a_frequency_has_nanoseconds_and_needs_its_clock_files():
    shutil.copytree(min(EXPORTED.iterdir()), "in/PROF_1")
    put("in/PROF_1/host/info.json", b'{"hostname": "h", "CPU": [{"Frequency": ""}]}')
    put(
        "in/PROF_1/host/start_info",
        b'{"collectionTimeBegin": "1780000000000000", "clockMonotonicRaw": "8700070987000"}',
    )
    serving(input="in/PROF_1")
    assert events()[0]["start_ns"] == EPOCH_NS + 124
    os.remove("in/PROF_1/host/start_info")
    with pytest.raises(InputError, match="PROF_1 has no start_info"):
        serving()


@pytest.mark.parametrize("case", ["vllm_basic", "mindie_mstx_links", "msprof_counter_clock"])
def test_damaged_bytes_give_a_result_or_a_refusal(case):
    rng = random.Random(0)
    shutil.copytree(CASES / "serving" / case / "input", "in")
    files, results = {path: data for path, (data, _) in sorted(snapshot().items()) if data}, 0
    for _ in range(int(os.environ.get("FEEDMILL_FUZZ_ROUNDS", 15))):
        path = rng.choice(list(files))
        data = bytearray(files[path])
        for at in rng.choices([at for at, byte in enumerate(data) if byte], k=rng.choice([1, 1, 20])):
            data[at] = rng.choice([rng.randrange(256), *b'0"^[{,'])
        path.write_bytes(data)
        with suppress(InputError):
            rows = serving().rows
            assert rows.read == len(events()) + sum(rows.dropped.values())
            results += bool(trace("XI"))
        path.write_bytes(files[path])
    assert results


def test_a_refused_read_is_not_remembered_as_damage(s3, bucket):
    put(f"{bucket}/in/ms_service_a-1.db", profile(call("a")).read_bytes())
    s3.fail("GET", ".db", 403, times=1)
    with pytest.raises(InputError, match="access is refused"):
        serving(input=f"{bucket}/in")
    assert serving(input=f"{bucket}/in").rows.written == 4
