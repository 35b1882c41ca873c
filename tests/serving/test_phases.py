"""Where a request's time goes, SGLang's events, and the gate on slowdowns."""

import random
import shutil
from pathlib import Path

import pytest

from feedmill.core.report.manifest import FailedRunError
from support import SHARED
from support.serving import call, column, event, profile, rows, serving

WAITING, WRITER = {"scope#QueueName": "WAITING"}, SHARED / "serving/writer"
needs_captures = pytest.mark.skipif(not WRITER.is_dir(), reason="the real captures are not in the repository")


def phases():
    return {
        row.pop("http_rid"): [cell and float(cell) for cell in row.values()] for row in rows("out/request_phases.csv")
    }


def step(at_ms, for_ms, **types):
    items = [{"rid": rid, "type": kind} for rid, kind in types.items()]
    return [event("batchFrameworkProcessing", at_ms, items, 1), event("modelExec", at_ms + 1, list(types), for_ms - 1)]


def test_prefill_comes_from_spans_also_in_mixed_batches_and_for_a_reply_that_is_not_streamed():
    ends = [event(name, 500, rid) for rid in "abc" for name in ("detokenize", "httpRes")]
    queue = [event("Enqueue", 2, "b", **WAITING), event("Dequeue", 30, "b", **WAITING)]
    steps = [*step(10, 20, a=0), *step(30, 25, a=1, b=0), *step(55, 400, a=1, b=1)]
    profile([*(event("httpReq", 0, rid) for rid in "abc"), *queue, *steps, *ends])
    report = serving()
    assert phases() == {"a": [10, "", 20, 425, 45], "b": [2, 28, 25, 400, 45], "c": ["", "", "", "", 500]}
    assert report.figures.phases_ms["prefill"].mean == 22.5


def test_the_slowest_first_token_is_tied_to_its_moment():
    made = [each for at in range(10) for each in call(f"r{at}", at * 1000, 900)]
    made += [event("httpReq", 6000, "late"), event("Enqueue", 6001, "late", **WAITING), *step(6700, 10, late=0)]
    profile([*made, event("detokenize", 6711, ["late"]), event("Status", 6050, domain="KVCache", UsagePercent_=0.9)])
    figures = serving().figures
    first = figures.slowest_to_first_token[0]
    assert (first.rid, first.arrival_s, first.total_ms, first.queue_wait_ms, first.prefill_ms) == (
        "late",
        6,
        711,
        700,
        9,
    )
    assert max(figures.course["first_token_ms"], key=lambda point: point[1]) == (pytest.approx(6, abs=0.1), 711)
    assert all(5.9 < at < 6.8 for at, length in figures.course["queue_length"] if length)
    assert max(length for _, length in figures.course["queue_length"]) == 1
    assert Path("out/report.html").read_text().count("<polyline") == 3


def test_sglang_ends_a_request_in_its_scheduler_and_not_with_each_chunk():
    made = [event("httpReq", 0, rid) for rid in ("cut", "short", "split", "whole")]
    made += [event("httpRes", at, rid, stream=True) for rid in ("cut", "split") for at in (10, 20, 30)]
    made += [event("detokenize", at, ["cut", "split", "whole"]) for at in (9, 19, 29)]
    made += [event("PrefillEnd", 8, rid, recvTokenSize_=7, replyTokenSize_=1) for rid in ("short", "split")]
    made += [event("DecodeEnd", 28, rid, replyTokenSize_=3) for rid in ("split", "whole")]
    for at, queue in ((1, "PrefillBootstrap"), (11, "DecodePrealloc")):
        made += [
            event("Enqueue", at, "split", **{"scope#QueueName": queue}),
            event("Dequeue", at + 2, "split", **WAITING),
        ]
    profile([*made, event("httpRes", 31, "whole", stream=False)])
    figures = serving().figures
    assert (figures.finished, figures.oldest_unfinished[0], figures.latencies_ms["per_output_token"].count) == (
        3,
        "cut",
        1,
    )
    assert column("request", "reply_token_size") == ["", "1", "3", "3"]
    assert column("request", "first_token_latency(ms)") == ["10.000000", "", "10.000000", "31.000000"]
    assert column("request", "queue_wait_time(ms)")[2] == "4.000000"


@needs_captures
@pytest.mark.parametrize(("server", "prefill_ms"), [("vllm", 30.3), ("sglang", 33.9)])
def test_the_real_writers_captures(server, prefill_ms):
    report = serving(input=shutil.copytree(WRITER / server, "in"))
    assert (report.figures.finished, report.warnings, column("request", "reply_token_size")) == (2, [], ["4", "4"])
    for _, queued, prefill, decode, unexplained in phases().values():
        assert (queued, prefill, decode, unexplained) == pytest.approx((20.7, prefill_ms, 92.4, 1), abs=1.3)
    if server == "vllm":
        vendors = [float(row["queue_wait_time(ms)"]) for row in rows(WRITER / "vllm_vendor_request.csv")]
        assert list(map(float, column("request", "queue_wait_time(ms)"))) == pytest.approx(vendors, abs=0.001)


def simulate(root, seed, prefill=1.0, count=150):
    """A server that prefills first. Only the prompts and replies are the same for every seed."""
    workload, noise, made, now, running = random.Random(0), random.Random(seed), [], 0.0, {}
    coming = [(f"r{at}", workload.randint(5, 60), workload.randint(2, 9)) for at in range(count)]
    coming = list(zip(sorted(noise.uniform(0, count * 110) for _ in coming), coming, strict=True))
    while coming or running:
        if coming and (coming[0][0] <= now or not running):
            arrival, (rid, length, tokens) = coming.pop(0)
            made += [event("httpReq", arrival, rid), event("Enqueue", arrival, rid, **WAITING)]
            now, running[rid], batch, length = max(now, arrival), [tokens, tokens], {rid: 0}, length * prefill
        else:
            batch, length = dict.fromkeys(running, 1), 8 + len(running)
        made += step(now, length := length * noise.lognormvariate(0, 0.08), **batch)
        made.append(event("detokenize", now := now + length, list(batch)))
        for rid in batch:
            running[rid][0] -= 1
            if not running[rid][0]:
                made.append(event("httpRes", now, rid, replyTokenSize_=running.pop(rid)[1]))
    profile(made, root=root)
    return {"input": root, "output": f"{root}-out", "trace": False}


@pytest.mark.parametrize("seed", range(0, 18, 3))
def test_a_slower_prefill_fails_the_gate_and_is_named_first_but_new_noise_passes(seed):
    gate = {"baseline": serving(**simulate("old", seed)).folder, "max_slowdown": 0.1}
    assert serving(**simulate("same", seed + 1) | gate).compared > 10
    with pytest.raises(FailedRunError, match="SLOWER: Prefill") as error:
        serving(**simulate("slow", seed + 2, prefill=1.3) | gate)
    assert (error.value.exit_status, error.value.report.slower[0].share) == (1, pytest.approx(0.3, abs=0.1))


def test_a_few_slow_samples_are_no_regression():
    profile(call("a", for_ms=10), root="old"), profile(call("a", for_ms=30))
    report = serving(baseline=serving(input="old", output="first").folder, max_slowdown=0.1)
    assert (report.slower, "too few samples" in report.warnings[0]) == ([], True)
