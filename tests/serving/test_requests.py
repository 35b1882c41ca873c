"""Ids, latencies, the summary and the trace."""

import json
import random
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.profiling import text_columns
from feedmill.serving import databases
from support import CASES, cli, settle
from support.browser import assert_perfetto_agrees
from support.files import put
from support.serving import HASH, call, column, event, events, profile, rows, serving, trace

BASIC = CASES / "serving/vllm_basic/input"
WAITING = {"scope#QueueName": "WAITING"}


def test_a_rerun_is_cached_and_only_a_changed_profile_is_loaded_again(prefect, root):
    def upload(path):
        put(f"{root}/in/{path.name}", path.read_bytes())
        settle()

    upload(profile(call("a"), root="made"))
    upload(profile(call("b"), pid=2, root="made"))
    words = ["serving", f"input={root}/in", f"output={root}/out", "--json"]
    first = cli(*words).json
    assert cli(*words).json == first | {"subsets": {"total": 2, "reused": 2}}
    assert prefect.states("load_profile", 2) + prefect.states("merge_profiles", 1) == ["Cached"] * 3
    upload(profile(call("c"), pid=2, root="made"))
    assert [each["action"] for each in cli(*words, "--dry-run").json["plan"]] == ["reuse", "rebuild"]
    assert cli(*words).json["figures"]["requests"] == 3
    assert prefect.states("load_profile", 2) == ["Cached", "Completed"]
    assert storage.read_bytes(f"{root}/out/request.csv").count(b"\n") == 4
    assert cli("verify", f"{root}/out").status == 0
    assert "Time to first token" in cli("inspect", f"{root}/out").out


def test_processes_and_small_chunks_give_the_same_bytes(prefect, monkeypatch):
    expected = cli("serving", f"input={BASIC}", "output=other", "runner=processes", "--json").json["outputs"]
    monkeypatch.setattr(databases, "CHUNK_ROWS", 3)
    assert [file.model_dump() for file in serving(input=str(BASIC)).outputs] == expected
    in_one_batch = events(), rows("out/batch.csv"), rows("out/forward.csv"), trace("XIstfC")
    monkeypatch.setattr(text_columns, "BATCH_ROWS", 5)
    serving(input=str(BASIC), force=True)
    assert (events(), rows("out/batch.csv"), rows("out/forward.csv"), trace("XIstfC")) == in_one_batch


def test_ids_are_opaque_text_everywhere():
    rids = ["007", "7", "a:{b}", "x,y", "x", "y", " x", "nan", "None", 'q"\\\n', "=1+1", "@a", "<b>\x1b[2J", "汉\x00字"]
    batch = event("batchFrameworkProcessing", 1, [{"rid": rid + HASH, "iter": 0} for rid in rids], 1)
    profile([*(each for at, rid in enumerate(rids) for each in call(rid, at)), batch])
    report = serving()
    assert column("request", "http_rid") == [f"'{rid}" if rid[0] in "=@" else rid for rid in rids]
    assert set(column("request", "execution_time(ms)")) == {"10.000000"}
    assert [item["rid"] for item in json.loads(column("batch", "res_list")[0])] == rids
    assert [each["rids"][0] for each in events() if each["name"] == "httpReq"] == rids
    assert sorted(each["name"] for each in trace("s")) == sorted(f"flow_{rid}" for rid in rids)
    assert ([each.rid for each in report.figures.slowest], report.warnings) == (rids[:10], [])
    serving(request="007")
    assert [each["name"] for each in trace("sf")] == ["flow_007"] * 2


def test_an_unknown_text_with_commas_stays_one_id():
    profile([*call("a"), event("Enqueue", 1, "a,stranger")])
    assert "1 id left unjoined" in serving().warnings[0]
    assert column("request", "http_rid") == ["a", "a,stranger"]


def test_the_same_pid_on_two_hosts_is_two_processes():
    for rank, host in enumerate("ab"):
        profile([*call(host), event("modelExec", rank, [host], 5)], host=host, dpRankId=rank)
    assert "clocks of a, b are compared uncorrected" in serving().warnings[0]
    assert column("batch", "dp_rank") == ["0", "1"]
    labels = {each["pid"]: each["args"]["labels"] for each in trace("M") if each["name"] == "process_labels"}
    assert [labels[each["pid"]] for each in trace("X")] == ["a,dp0", "b,dp1,pid 1"]


def test_a_preempted_request_waits_only_while_it_is_queued():
    raw = "a" + HASH
    steps = [
        event("batchFrameworkProcessing", at, [{"rid": raw}, *others], 1) for at, others in ((3, []), (70, ["b", "c"]))
    ]
    queued = [event("Enqueue", at, raw, **WAITING) for at in (1, 2, 60)]
    cache = [
        event("KVCacheStatus", at, domain="KVCache", UsagePercent_=use) for at, use in ((5, 0.5), (55, 98), (200, 1))
    ]
    steps += [event("modelExec", at, [raw], length) for at, length in ((4, 40), (71, 20), (72, 5))]
    profile([*call("a", for_ms=100, tokens=6), *queued, *steps, *cache, event("Enqueue", 90, raw, status="running")])
    figures = serving().figures
    assert figures.slowest[0].model_dump() == {
        "rid": "a",
        "total_ms": 100,
        "queue_wait_ms": 14,
        "arrival_s": 0,
        "before_queue_ms": 1,
        "prefill_ms": 40,
        "decode_ms": 20,
        "unexplained_ms": 25,
        "preemptions": 1,
        "prompt_tokens": 7,
        "reply_tokens": 6,
        "peak_kvcache_usage": 0.98,
        "mean_batch_size": 2,
    }
    assert (figures.latencies_ms["per_output_token"].p50, figures.output_tokens_per_second) == (10, 60)


def test_queue_waits_follow_the_rule_for_any_order_of_events():
    rng, made, expected = random.Random(0), [], []
    for number in range(300):
        kinds = rng.choices(["Enqueue", "Dequeue", "BatchSchedule", "Queue"], k=rng.randint(1, 8))
        opened, waits = None, []
        for kind, end in zip(kinds, sorted(rng.sample(range(50, 999), len(kinds))), strict=True):
            queue, length = rng.choice(["waiting", "waiting", "running"]), rng.randrange(50)
            made.append(event(kind, end - length, [f"{number:03}"], length, status=queue))
            if kind == "Enqueue" and queue == "waiting" and opened is None:
                opened = end
            elif opened is not None and (kind == "BatchSchedule" or (kind, queue) == ("Dequeue", "waiting")):
                waits, opened = [*waits, end - opened], None
        expected.append(f"{sum(waits)}.000000" if waits else "")
    profile(rng.sample(made, len(made)))
    serving()
    assert column("request", "queue_wait_time(ms)") == expected


def test_an_unfinished_request_keeps_its_place_and_has_empty_cells():
    profile([event("httpReq", 0.5, "cut"), *call("whole", 1)])
    figures = serving().figures
    assert (figures.finished, figures.oldest_unfinished[0]) == (1, "cut")
    assert list(rows("out/request.csv")[0].values()) == [
        *("cut", "2026-05-28T20:26:40.000500000Z", "", "", "", "", "", "", "1780000000000.500000")
    ]


def test_output_steps_count_as_reply_tokens():
    profile([*call("a", tokens=9), *(event("outputSync", at, ["a" + HASH]) for at in (3, 12))])
    serving()
    assert (column("request", "reply_token_size"), column("request", "execution_time(ms)")) == (["2"], ["12.000000"])


def test_an_id_that_is_sent_twice_is_named_and_left_out_of_the_percentiles():
    profile([*call("twice"), *call("twice", 500), *call("once"), event("httpReq", 1, "forwarded")])
    profile([event("httpReq", 2, "forwarded")], pid=2)
    report = serving()
    assert report.warnings[0].startswith("Several httpReq events in one process have the same id: twice.")
    assert report.warnings[1].startswith("1 id arrived at several processes")
    assert report.figures.latencies_ms["total"].max == 10


def test_captures_that_share_an_id_are_refused_and_the_pause_between_others_lowers_no_throughput():
    profile(call("a"))
    profile(call("b", 3_600_000), pid=2)
    assert serving().figures.requests_per_second == 100
    profile(call("a", 7_200_000), pid=3)
    with pytest.raises(InputError, match=r"a-1\.db and ms_service_a-3\.db are of different captures"):
        serving()


def test_a_request_with_an_open_child_or_without_its_end_flag_is_unfinished():
    children = [event("httpRes", 5, f"0_a{HASH}"), event("detokenize", 500, [f"1_a{HASH}"])]
    sent = [event("sendResponse", 6, rid, endFlag=rid == "c") for rid in "bc"]
    profile([*(event("httpReq", 0, rid) for rid in "abc"), *children, *sent])
    assert [each.rid for each in serving().figures.slowest] == ["c"]


def test_each_of_mindies_caches_has_its_own_size():
    for pid, scale in ((1, 1), (2, 10)):
        left = {"Allocate": 100, "AppendSlot": 10, "Free": 20}
        profile([event(name, pid, domain="KVCache", deviceBlock_=n * scale) for name, n in left.items()], pid=pid)
    serving()
    assert column("kvcache", "kvcache_usage_rate") == ["0", "0.9", "0.8"] * 2


def test_a_baseline_shows_what_got_slower():
    for root, total_ms in (("before", 10), ("in", 20)):
        spans = [
            event(name, at, for_ms=length) for at in range(9) for name, length in (("forward", total_ms), ("same", 1))
        ]
        profile([*(each for at in range(20) for each in call(f"r{at}", at, total_ms)), *spans], root=root)
    serving(input="before", output="old")
    slower = serving(baseline="old").summarize().tables[1].rows
    assert ["Total time, p50", "10.00 ms", "20.00 ms", "+100%", "20 and 20"] in slower
    assert [row[0] for row in slower if row[0].startswith("Span")] == ["Span forward, mean"]
    serving(output="old")
    assert serving(baseline="old").slower == []
    Path("latest").write_text('{"format_version": 1, "date": "2026-01-01", "folder": "old", "path": ""}')
    assert serving(baseline="latest").slower == []
    for folder in ("before", "out"):
        with pytest.raises(ConfigError, match="baseline"):
            serving(baseline=folder)


def test_a_request_and_a_window_cut_the_trace_alone():
    samples = [event("sample", 5, for_ms=1), event("sample", 30, for_ms=1)]
    profile([*call("a"), *call("b", 4), *call("chat7", 50), *samples])
    serving(request="b" + HASH)
    assert [each["name"] for each in trace("XI")] == ["httpReq", "sample", "detokenize", "httpRes", "detokenize"]
    assert serving(from_ms=30.5, to_ms=55).subsets.reused == 1
    assert [each["name"] for each in trace("XI")] == ["sample", "httpReq", "detokenize"]
    assert [each["ph"] for each in trace("stf")] == ["s", "f"]
    assert len(events()) == 14
    with pytest.raises(ConfigError, match=r"no event names chat1\. Did you mean chat7"):
        serving(request="chat1")
    serving(trace=False)
    assert not Path("out/chrome_tracing.json").exists()


def test_perfetto_keeps_spans_that_cross_on_one_thread():
    profile([event("decode", at, f"r{at % 2}", 2.5, "Request") for at in range(6)])
    serving()
    assert len(assert_perfetto_agrees("out/chrome_tracing.json", arrows=("id", "flow"))["arrows"]) == 4
