import ast
import copy
import json
import warnings
from collections import Counter
from decimal import Decimal
from itertools import pairwise

import pandas as pd
import pytest

from feedmill.core.errors import InputError
from feedmill.serving import merge_frames
from support import CASES, SHARED
from support.browser import assert_perfetto_agrees
from support.serving import column, events, rows, serving, trace

FOLDER = CASES / "serving"
MERGED = [path.parent for path in sorted(FOLDER.glob("*/corrected"))] + [SHARED / "serving/cases/real_mindie_2024"]
REQUEST_COLUMNS = {
    "recv_token_size": "recv_tokens",
    "reply_token_size": "reply_tokens",
    "execution_time(ms)": "execution_ms",
    "queue_wait_time(ms)": "queue_wait_ms",
    "first_token_latency(ms)": "ttft_ms",
    "cache_hit_rate": "cache_hit_rate",
}


@pytest.fixture(params=MERGED, ids=lambda path: path.name)
def case(request):
    if not request.param.exists():
        pytest.skip("the real capture is not in the repository")
    serving(input=str(request.param / "input"))
    return request.param


def number(cell, scale=1):
    return None if cell == "" else Decimal(cell) * scale


def test_events_ids_and_requests_are_the_corrected_ones(case):
    found = [
        {
            key: str(each[key] if each[key] is not None else "")
            for key in ("host", "pid", "seq", "name", "start_ns", "end_ns")
        }
        | {"rids": ",".join(each["rids"])}
        for each in events()
    ]
    assert found == rows(case / "corrected/events.csv")
    assert rows("out/id_map.csv") == rows(case / "corrected/id_map.csv")
    assert [
        [row["http_rid"], number(row["start_time(ms)"], 10**6), *(number(row[key]) for key in REQUEST_COLUMNS)]
        for row in rows("out/request.csv")
    ] == [
        [row["rid"], number(row["arrival_ns"]), *(number(row[key]) for key in REQUEST_COLUMNS.values())]
        for row in rows(case / "corrected/requests.csv")
    ]


def is_unknown(key, ours):
    """Where the original writes 0 for what it does not know, or for what does not apply."""
    items = json.loads(ours.get("res_list", "[]"))
    if key.endswith("_tokens"):
        return not any(name.startswith("num_scheduled_tokens") for item in items for name in item)
    if key.endswith("_batch_size"):
        return all(item.keys() == {"rid"} for item in items)
    if ours["name"] == "Free":
        return "block" in key and key != "free_blocks"
    has_no_status = ours["name"] in ("KVCache", "modelExec", "modelRunnerExec")
    return has_no_status and ("block" in key or key == "kvcache_usage_rate")


def assert_same_meaning(case, table, key, ours, cell):
    if key.endswith("datetime") or key == "start_time":
        expected = pd.Timestamp(f"{cell[:19]}.{cell[20:] or 0}", tz="Asia/Shanghai")
        assert abs((pd.Timestamp(ours[key]) - expected).total_seconds()) < (2e-6 if cell[20:] else 1)
    elif key == "res_list":
        wrong_there = {"rid": 0} if case in ("fault_parallel_sampling", "fault_false_prefix") else {}
        found, expected = ([item | wrong_there for item in ast.literal_eval(each)] for each in (ours[key], cell))
        assert found == expected
    elif key == "prof_id" and case == "msprof_counter_clock":
        assert ours[key].startswith("PROF_000001")
    elif cell in ("", "None", "<NA>") or is_unknown(key, ours):
        assert ours[key] == "", key
    elif (key, ours["name"]) == ("free_blocks", "Free"):
        assert int(ours[key]) == round(4096 * (1 - float(ours["kvcache_usage_rate"])))
    elif cell[0].isdigit():
        is_microseconds = table == "batch" and key in ("start_time(ms)", "end_time(ms)")
        tolerance = 0.006 if table == "forward" else 0.001 if "(ms)" in key else 1e-12
        assert abs(float(ours[key]) - float(cell) / (1000 if is_microseconds else 1)) <= tolerance, key
    else:
        assert ours[key] == cell


def test_batches_forwards_and_the_cache_have_the_originals_figures(case):
    paths = [path for path in (case / "original").glob("*.csv") if path.stem in ("batch", "kvcache", "forward")]
    if case.name == "fault_wrapped_msg":  # the original has lost every attribute
        assert set(column("kvcache", "total_blocks")) == {"4096", ""}
    elif not paths:
        assert rows("out/batch.csv") == rows("out/kvcache.csv") == []
    else:
        for path in paths:
            for ours, theirs in zip(rows(f"out/{path.name}"), rows(path), strict=True):
                assert [key for key in ours if key in theirs] == list(theirs)
                for key, cell in theirs.items():
                    assert_same_meaning(case.name, path.stem, key, ours, cell)


def test_idle_processes_alone_fail_and_say_so():
    with pytest.raises(InputError, match="no event in 2 profiles"):
        serving(input=str(FOLDER / "fault_all_idle/input"))


def test_perfetto_loads_the_trace_with_one_arrow_through_each_request():
    serving(input=str(FOLDER / "vllm_basic/input"))
    found = assert_perfetto_agrees(
        "out/chrome_tracing.json",
        arrows=(
            "a, b",
            "(select o.name a, i.name b from flow join slice o on o.id = slice_out join slice i on i.id = slice_in)",
        ),
        counters=("value", "counter join counter_track t on t.id = track_id where name like '%Device Block'"),
    )
    rids, flows = column("request", "http_rid"), trace("stf")
    for phase in "sf":
        assert sorted(each["name"] for each in flows if each["ph"] == phase) == sorted(f"flow_{rid}" for rid in rids)
    steps = Counter()
    for rid in rids:
        way = [each["name"] for each in events() if rid in each["rids"] and "KVCache" not in each["domain"]]
        steps.update(pairwise(way))
    assert Counter(map(tuple, found["arrows"])) == steps
    assert [value for (value,) in found["counters"]] == list(map(float, column("kvcache", "free_blocks")))


def test_exported_folders_add_their_traces_and_name_their_batches():
    serving(input=str(FOLDER / "msprof_counter_clock/input"))
    assert [each["pid"] for each in trace("X") if each["name"] == "MatMul"] == [9001, 9002]
    assert {prof_id[:11] for prof_id in column("batch", "prof_id")} == {"PROF_000001"}


def thaw(value):
    if isinstance(value, dict):
        return tuple(value["$tuple"]) if "$tuple" in value else {key: thaw(each) for key, each in value.items()}
    return list(map(thaw, value)) if isinstance(value, list) else value


def plain(value):
    if not isinstance(value, pd.DataFrame):
        return value
    return value.astype(object).where(value.notna(), None).to_dict("records")


@pytest.mark.parametrize(
    "step", json.loads((FOLDER / "merge_step_cases.json").read_text()), ids=lambda step: step["name"]
)
def test_dataframes_merge_as_in_the_original(step):
    given, expected = thaw(step["input"]), thaw(step["original"])
    parts = [
        {key: pd.DataFrame(each) if key.endswith("_df") and each is not None else each for key, each in part.items()}
        for part in copy.deepcopy(given)
    ]
    before = copy.deepcopy([{key: plain(each) for key, each in part.items()} for part in parts])
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        merged = merge_frames(parts)
    assert {key: plain(each) for key, each in merged.items()} == (given[0] if "$error" in expected else expected)
    assert [{key: plain(each) for key, each in part.items()} for part in parts] == before
    if step["name"] == "fault_no_name_column":
        assert "a, a-0123abcd" in str(warned[0].message)


def test_dataframes_keep_ties_in_order_and_nanoseconds_whole():
    late = 1_780_000_000_000_000_001
    timed, untimed = (
        pd.DataFrame({"start_time": [late + 1, late + 1, late, late], "n": range(4)}),
        pd.DataFrame({"n": [4]}),
    )
    merged = merge_frames([{"tx_data_df": untimed}, {"tx_data_df": timed}])["tx_data_df"]
    assert (merged["n"].tolist(), merged["start_time"][0]) == ([2, 3, 0, 1, 4], late)
    with pytest.raises(InputError, match="no event"):
        merge_frames([{"tx_data_df": timed[:0]}])
