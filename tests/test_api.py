import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import feedmill
from feedmill.checkpoints.report import VerdictError
from feedmill.corpus.config import TokenizeConfig
from support import PROJECT, cli
from support.corpus import read_texts, small_tokenizer, tokenize
from support.files import put

TEST, GOLDEN = (PROJECT / "tests/cases/checkpoints/dumps" / name for name in ("disjoint", "base"))


def keys(name):
    put(f"{name}.jsonl", [f"{name} one", f"{name} two"])
    return {"input": f"{name}.jsonl", "output_prefix": f"{name}/c", "tokenizer_model": small_tokenizer()}


def run_script(text, **environment):
    Path("script.py").write_text(text)
    inherited = {name: value for name, value in os.environ.items() if environment.get(name, name)}
    process = subprocess.run([sys.executable, "script.py"], env=inherited, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_two_runs_at_once_are_subflows_of_the_users_own_flow(prefect, monkeypatch):
    from prefect import flow, task
    from prefect.runtime import flow_run

    from feedmill.flows import corpus

    both_are_running, present, parents = threading.Barrier(2, timeout=120), corpus.present, []

    def wait_for_the_other(*arguments):
        parents.append(flow_run.parent_flow_run_id)
        both_are_running.wait()
        return present(*arguments)

    @task
    def prepare(name):
        return feedmill.run("tokenize", **keys(name))

    @flow
    def training():
        return flow_run.id, prepare.map(["a", "b"]).result()

    monkeypatch.setattr(corpus, "present", wait_for_the_other)
    own_id, reports = training()
    assert parents == [own_id, own_id]
    assert [(report.folder, report.datasets[0].documents) for report in reports] == [
        (os.path.abspath(n), 2) for n in "ab"
    ]
    assert [feedmill.verify(name).status for name in "ab"] == ["ok", "ok"]


def test_a_plain_script_needs_no_server_and_keeps_its_settings():
    script = f"""
import csv, os
from concurrent.futures import ThreadPoolExecutor
before = dict(os.environ), csv.field_size_limit()
import feedmill, feedmill.flows.corpus, feedmill.flows.records, feedmill.flows.plans
assert (dict(os.environ), csv.field_size_limit()) == before
with ThreadPoolExecutor(2) as pool:
    reports = pool.map(lambda keys: feedmill.run("tokenize", **keys), {[keys("a"), keys("b")]})
print([each.rows.written for each in reports])
assert "DO_NOT_TRACK" not in os.environ
"""
    unset = ["PREFECT_API_URL", "DO_NOT_TRACK", "FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM"]
    assert run_script(script, **dict.fromkeys(unset)) == "[2, 2]\n"


def test_a_task_gives_the_users_flow_its_result_also_when_it_is_cached(prefect):
    from prefect import flow

    from feedmill.tasks import corpus as tasks
    from feedmill.tasks.common import Group

    @flow
    def own(config):
        plan = tasks.plan_subsets(config, tasks.list_inputs.submit(config), tasks.resolve_tokenizer(config))
        group = Group(plan.work.units(plan.build))
        done = tasks.tokenize_subset.with_options(name="own")(group)
        return [item.reused for item in done], tasks.tokenize_subset(group, return_state=True).name

    config = TokenizeConfig(**keys("a"))
    assert [own(config)[0], own(config)] == [[False], ([True], "Cached")]


def test_a_configs_paths_are_settled_when_it_is_made(monkeypatch):
    config, here = TokenizeConfig(**keys("a") | {"input": Path("a.jsonl"), "partitions": 2}), os.getcwd()
    os.mkdir("elsewhere"), monkeypatch.chdir("elsewhere")
    ahead = feedmill.dry_run("tokenize", config, append_eod=False)
    assert (ahead.config["output_prefix"], ahead.plan[0].action) == (f"{here}/a/c", "rebuild")
    assert feedmill.dry_run("tokenize", pickle.loads(pickle.dumps(config))).keys_without_effect == ["partitions"]


def test_the_functions_return_what_the_commands_print():
    put("in.jsonl", ["one", "two"]), tokenize()
    assert feedmill.inspect(Path("out/c"), samples=1).datasets[0].samples[0].text == read_texts()[0]
    assert feedmill.verify("out", against="out").model_dump() == cli("verify", "out", "--against", "out", "--json").json
    report = feedmill.diff(TEST, GOLDEN, rtol=0)
    assert report.model_dump() == cli("diff", TEST, GOLDEN, "rtol=0", "--json").json
    assert (report.verdict, report.first_divergence["part"]) == ("mismatch", "sparse")


def test_a_bad_verdict_is_raised_with_its_report(prefect):
    with pytest.raises(VerdictError) as raised:
        feedmill.run("checkpoint", test=TEST, golden=GOLDEN, output="out", ready="now", keep_subsets=False)
    assert pickle.loads(pickle.dumps(raised.value)).report.tables == feedmill.diff(TEST, GOLDEN).tables
    assert not os.listdir("out/.feedmill/checkpoint/subsets")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: feedmill.run("tokenise"), "Did you mean tokenize"),
        (lambda: feedmill.run("records", train="a"), "recipe is required"),
        (lambda: feedmill.run("merge", TokenizeConfig(**keys("a"))), "Give a MergeConfig"),
        (lambda: feedmill.dry_run("tokenize", **keys("a"), tokenizer_name_or_path="b"), "the same setting"),
        (lambda: feedmill.verify("absent"), "Check the path"),
    ],
)
def test_a_refusal_is_one_of_our_errors(call, message):
    with pytest.raises(feedmill.FeedmillError, match=message):
        call()


def test_a_changed_copy_of_a_config_is_checked_like_a_new_one():
    config = TokenizeConfig(**keys("a") | {"input": (Path("a.jsonl"),)})
    copy = config.model_copy(update={"tokenizer_model": "other/name", "output_prefix": "b/c"})
    assert (copy.tokenizer, copy.output_prefix, copy.input) == ("other/name", os.path.abspath("b/c"), config.input)
    with pytest.raises(feedmill.ConfigError, match="Did you mean append_eod"):
        feedmill.run("tokenize", config=config, apend_eod=True)


def test_an_ignored_flag_takes_the_values_of_the_replaced_tool_and_swallows_no_path():
    words = ["tokenize", *(f"{key}={value}" for key, value in keys("a").items()), "--dry-run", "--json"]
    ignored = cli(*words, "--interleave-probs", "0.5", "0.5", "--streaming", "--seed", "1").json["keys_without_effect"]
    assert sorted(ignored) == ["interleave_probs", "seed", "streaming"]
    assert cli(*words, "--streaming", "a.jsonl").status == 2
