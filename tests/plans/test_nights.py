import asyncio
import datetime
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.storage import locks
from feedmill.jobs import JOBS
from feedmill.plans import run_night as running_nights
from feedmill.plans.config import Plan
from feedmill.plans.history import Nights
from feedmill.plans.placeholders import fill
from feedmill.records import publish
from support import PROJECT, cli, settle
from support.corpus import write_dataset
from support.files import put
from support.plans import CLICKS, ids, latest, run_nightly, write_day, write_plan
from support.records import records
from support.serving import call, profile, serving

DAY = datetime.date(2026, 3, 1)


def run_records(job, config):
    assert job == "records"
    return records(**config.model_dump(exclude_none=True))


def run_night(day, only=None, run_job=run_records):
    """Without Prefect."""
    return running_nights.run_night(Plan.load("plan.yaml"), datetime.date(2026, 3, day), only, run_job).jobs


def nights(job="clicks"):
    return sorted(name for name in os.listdir(f"out/{job}") if name.startswith("2026"))


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("a/{date}/{step}", "a/2026-03-01/{step}"),
        ("{date-1:%Y/%m/%d}_{date+1}", "2026/02/28_2026-03-02"),
        (["x", "{date-2..date-1:%d}"], ["x", "27", "28"]),
        ("{2026-02-26..date:%Y}/{2026-02-26..date:%m}", ["2026/02", "2026/03"]),
        ("{needs.a}/x", "/{date}/x"),
    ],
)
def test_dates_and_needs_are_filled_in(written, filled):
    assert fill(written, DAY, {"a": "/{date}"}) == filled


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"jobs": {"a": CLICKS | {"needs": "b"}, "b": CLICKS | {"needs": "a"}}}, "need each other"),
        ({"jobs": {"clicks": CLICKS | {"needs": "click"}}}, "no job. Did you mean clicks"),
        ({"jobs": {"a": CLICKS | {"waitfor": "x"}}}, "jobs.a: Unknown key waitfor. Did you mean wait_for"),
        ({"jobs": {"a": CLICKS | {"wait_for": "{date - 1}"}}}, "does not fill in {date - 1}"),
        ({"jobs": {"a": CLICKS | {"wait_for": "{date..date-1}"}}}, "A range needs 1 to"),
        ({"jobs": {"a": CLICKS | {"wait_for": "{date:YYYYMMDD}"}}}, "does not fill in {date:YYYYMMDD}"),
        ({"watch": {"a": {"config": {"test": "x/{step}"}}}}, "finds the steps itself"),
        ({"jobs": {"../a": CLICKS}}, "must be a name of letters, digits"),
        ({"jobs": {"a": CLICKS}, "timezone": "CEST"}, "no time zone"),
        ({"jobs": {"a": CLICKS}, "output": "out/{date}"}, "dated folder"),
        ({"jobs": {"a": {"job": "records", "config": CLICKS["config"] | {"output": "x"}}}}, "the plan chooses output"),
        ({"jobs": {"a": {"job": "records", "config": CLICKS["config"] | {"map_mode": "fit"}}}}, "job a: map_mode=fit"),
        ({"jobs": {"a": {"job": "serving", "config": {"input": "{needs.b}"}}}}, "b, which is not in needs"),
        ({"watch": {"a": {"config": {"test": "x", "rtoll": 1}}}}, "watch a: Unknown key rtoll"),
        ({}, "needs jobs or watch"),
    ],
)
def test_a_wrong_plan_is_refused_when_it_is_loaded(plan, message):
    with pytest.raises(ConfigError, match=f"plan.yaml.*{message}"):
        Plan.load(write_plan(**plan))


def test_values_keep_their_types_and_paths_start_from_the_plans_folder():
    chat = {"handler_name": "ChatHandler", "chat_template_kwargs": {"think": False}, "tokenizer_model": "local"}
    put("plans/local/tokenizer.json", b"{}")
    plan = Plan.load(write_plan("plans", jobs={"a": {"job": "tokenize", "config": chat | {"input": "../007"}}}))
    config = plan.job_config("a", DAY, "/x", {})
    assert (config.input, config.tokenizer) == ([os.path.abspath("007")], os.path.abspath("plans/local"))
    assert config.chat_template_kwargs == {"think": False}


def test_a_night_has_the_date_of_the_plans_time_zone():
    plan = Plan.load(write_plan(jobs={"a": CLICKS}, timezone="Asia/Shanghai"))
    assert plan.date_at(datetime.datetime(2026, 2, 28, 18, tzinfo=datetime.UTC)) == DAY
    assert "has not come yet" in cli("nightly", "plan.yaml", "--date", "2999-01-01").err


def test_nights_reuse_work_keep_ids_and_are_pruned(prefect, root):
    window = {"job": "records", "config": CLICKS["config"] | {"train": "logs/{date-1..date}.csv"}}
    plan = write_plan(root, jobs={"clicks": window}, keep=1)
    for day, cities in (("02-28", "ba"), ("03-01", "c"), ("03-02", "dA")):
        write_day(f"2026-{day}", *cities, folder=root)
    settle()
    assert cli("nightly", plan, "--date", "2026-03-01").status == 0
    before = ids(f"{root}/out/clicks/2026-03-01")
    report = cli("nightly", plan, "--date", "2026-03-02", "--json").json["jobs"]["clicks"]
    assert (report["subsets"], report["pruned"]) == ({"total": 2, "reused": 1}, [f"{root}/out/clicks/2026-03-01"])
    assert before.items() < ids(latest(f"{root}/out/clicks")["path"]).items()
    assert list(map(storage.name, storage.list_folder(f"{root}/out/clicks").folders)) == [".feedmill", "2026-03-02"]
    assert cli("verify", f"{root}/out/clicks/latest").status == 0
    assert prefect.runs("nightly")[-1]["name"] == "nightly 2026-03-02"
    assert "now latest; reused 1 of 2 subsets" in prefect.artifacts(prefect.runs("nightly")[-1])[0]


def test_the_example_plan_runs_every_job(prefect):
    shutil.copytree(PROJECT / "examples", "examples")
    ahead = cli("nightly", "examples/nightly/plan.yaml", "--dry-run", "--json").json
    assert not os.path.exists("out")
    assert cli("nightly", "examples/nightly/plan.yaml", "--date", ahead["date"]).status == 0
    once, twice = (Path(latest(f"out/nightly/{job}")["path"]) for job in ("text", "twice"))
    assert (twice / "twice.bin").read_bytes() == (once / "text_text_document.bin").read_bytes() * 2
    assert ahead["jobs"]["twice"]["config"]["input"] == [str(once)] * 2


def test_a_backfill_extends_the_same_ids_and_leaves_latest_alone():
    write_plan(jobs={"clicks": CLICKS})
    for day, city in ((5, "e"), (3, "c"), (6, "f"), (6, "g")):
        write_day(f"2026-03-0{day}", city)
        assert run_night(day)["clicks"].is_latest == (day != 3)
        assert latest("out/clicks")["date"] == f"2026-03-0{max(day, 5)}"
    assert (nights(), latest("out/clicks")["folder"]) == (
        ["2026-03-03", "2026-03-05", "2026-03-06", "2026-03-06.2"],
        "2026-03-06.2",
    )
    head = ids("out/clicks")
    assert sorted(head, key=head.get) == list("ecfg")
    assert all(ids(f"out/clicks/{name}").items() <= head.items() for name in nights())
    os.remove("out/clicks/feature_map.parquet")
    assert "values would get new ids" in run_night(6)["clicks"].error
    shutil.copy("out/clicks/2026-03-06/feature_map.parquet", "out/clicks")
    assert run_night(6)["clicks"].error.endswith("2026-03-06.2/feature_map.parquet there.")


def test_a_frozen_job_can_be_run_again_on_an_earlier_nights_map():
    frozen = CLICKS["config"] | {"feature_map": "{needs.clicks}", "map_mode": "frozen"}
    write_plan(jobs={"clicks": CLICKS, "holdout": CLICKS | {"needs": "clicks", "config": frozen}})
    for day, city in enumerate("ab", 1):
        write_day(f"2026-03-0{day}", city)
        run_night(day)
    assert ids(run_night(1, ["holdout"])["holdout"].folder) == ids("out/clicks/2026-03-01")


def test_pruning_follows_no_link_and_counts_no_night_that_is_gone():
    write_plan(jobs={"clicks": CLICKS}, keep=2)
    for day in range(1, 5):
        write_day(f"2026-03-0{day}", "a")
    run_night(1), run_night(2)
    os.symlink(os.path.abspath(shutil.move("out/clicks/2026-03-01", "archive")), "out/clicks/2026-03-01")
    run_night(3)
    shutil.rmtree("out/clicks/2026-03-03")
    assert (run_night(4)["clicks"].pruned, cli("verify", "archive").status) == ([], 0)


def test_ids_of_a_run_that_dies_before_publishing_are_never_given_again(monkeypatch):
    write_plan(jobs={"clicks": CLICKS})
    for day, city in enumerate("abc", 1):
        write_day(f"2026-03-0{day}", city)
    run_night(1)
    with monkeypatch.context() as patched:
        patched.setattr(publish.Publisher, "publish", lambda *_: 1 / 0)
        assert run_night(2)["clicks"].exit_status == 4
    assert (latest("out/clicks")["date"], "b" in ids("out/clicks")) == ("2026-03-01", True)
    run_night(3)
    assert (nights(), len(set(ids("out/clicks/2026-03-03").values()))) == (["2026-03-01", "2026-03-03"], 3)


def test_keep_counts_good_nights_and_spares_pinned_ones_running_ones_and_other_peoples_files():
    write_plan(jobs={"clicks": CLICKS})
    put("out/clicks/2026-03-07/theirs.txt", b"")
    for day in (1, 2, 3, 4, 5, 7):
        write_day(f"2026-03-0{day}", "a")
    for day in range(1, 7):
        run_night(day)
    put("out/clicks/2026-03-01/PINNED", b"")
    put("out/clicks/2026-03-02/train/notes.txt", b"")
    write_plan(jobs={"clicks": CLICKS}, keep=2)
    with Nights(os.path.abspath("out/clicks")).in_use(os.path.abspath("out/clicks/2026-03-03")):
        run_night(7)
    assert [name[8:] for name in nights()] == ["01", "02", "03", "05", "07", "07.2"]
    assert [str(path) for path in Path("out/clicks/2026-03-02").rglob("*.*")] == [
        "out/clicks/2026-03-02/train/notes.txt"
    ]
    assert cli("verify", "out/clicks/2026-03-01").status == cli("verify", "out/clicks/2026-03-03").status == 0
    assert "keep will remove" in run_night(4)["clicks"].warnings[0]
    assert [name[8:] for name in nights()] == ["01", "02", "04.2", "05", "07", "07.2"]


def test_a_failed_job_stops_only_those_that_need_it_and_fails_the_run(prefect):
    frozen = CLICKS["config"] | {"feature_map": "{needs.late}", "map_mode": "frozen"}
    late = CLICKS | {"wait_for": "logs/{date}.done", "timeout_minutes": 0}
    write_plan(jobs={"after": CLICKS | {"needs": "late", "config": frozen}, "late": late, "apart": CLICKS})
    write_day(DAY, "a")
    outcome = cli("nightly", "plan.yaml", "--date", DAY, "--json")
    assert {name: job["status"] for name, job in outcome.json["jobs"].items()} == {
        "late": "failed",
        "apart": "ok",
        "after": "skipped",
    }
    assert (outcome.status, prefect.runs("nightly")[-1]["state_type"], os.listdir("out")) == (3, "FAILED", ["apart"])
    assert "has no good run" in run_night(1, ["after"])["after"].error
    put(f"logs/{DAY}.done", b"")
    assert [run_night(1, [name])[name].status for name in ("late", "after")] == ["ok", "ok"]
    assert ids("out/after/2026-03-01") == ids("out/late/latest")


def test_a_job_that_waits_for_a_marker_or_another_run_holds_up_no_other(monkeypatch):
    monkeypatch.setattr("feedmill.plans.run_night.POLL_SECONDS", 0.05)
    write_plan(jobs={"marked": CLICKS | {"wait_for": "done"}, "busy": CLICKS, "free": CLICKS})
    write_day(DAY, "a")
    other_run = locks.acquire(os.path.abspath("out/busy/.feedmill/nights-lock"), "/")

    def run_job(job, config):
        if "/free/" in config.output:
            threading.Timer(0.3, other_run.release).start()
        if "/busy/" in config.output:
            put("done", b"")
        return run_records(job, config)

    assert list(run_night(1, run_job=run_job)) == ["free", "busy", "marked"]


def test_a_newer_latest_file_is_refused_by_name():
    put("out/latest", json.dumps({"format_version": 2}).encode())
    assert "latest has format version 2" in cli("inspect", "out/latest").err


def test_a_plan_knows_every_job():
    assert set(Plan.model_json_schema()["$defs"]["PlannedJob"]["properties"]["job"]["enum"]) == set(JOBS)


def test_keep_prunes_a_tokenize_that_hands_over_to_merge():
    write_dataset("in/a_labels", [[[1]]])
    plan = write_plan(
        keep=1, jobs={"all": {"job": "tokenize", "config": {"input": "in", "merge_group_keys": "labels"}}}
    )
    run_nightly(plan, 1)
    assert (run_nightly(plan, 2)["all"].warnings, nights("all")) == ([], ["2026-03-02"])


def test_the_first_night_runs_without_its_baseline():
    profile(call("a"))
    plan = write_plan(jobs={"times": {"job": "serving", "config": {"input": "in", "baseline": "out/times/latest"}}})
    manifests = (Path(run_nightly(plan, day)["times"].folder, "serving.manifest.json") for day in (1, 2))
    assert [json.loads(path.read_text())["baseline"] is None for path in manifests] == [True, False]
    with pytest.raises(ConfigError, match="is no output"):
        serving(output="other", baseline="out/typo/latest")


def test_ids_are_kept_when_the_head_is_lost_with_the_ledger():
    write_plan(jobs={"clicks": CLICKS}), write_day("2026-03-01", "x"), write_day("2026-03-02", "y"), run_night(1)
    (
        os.remove("out/clicks/nights.json"),
        os.remove("out/clicks/feature_map.parquet"),
        shutil.rmtree("out/clicks/.feedmill"),
    )
    assert "2026-03-01/feature_map.parquet there" in run_night(2)["clicks"].error


@pytest.mark.parametrize("cron", ["30 23 * * *", "30 0 * * *", "0 23 * * *", "0 2 * * *"])
@pytest.mark.parametrize("zone", ["America/Nuuk", "America/Havana", "America/Santiago", "Europe/Berlin"])
def test_each_date_is_scheduled_once_where_the_clocks_change(zone, cron):
    from prefect.server.schemas.schedules import CronSchedule

    from feedmill.flows.plans import scheduled_date

    plan = Plan.load(write_plan(cron=cron, timezone=zone, jobs={"clicks": CLICKS}))
    start = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    dates = [
        scheduled_date(plan, time) for time in asyncio.run(CronSchedule(cron=cron, timezone=zone).get_dates(365, start))
    ]
    assert dates == [dates[0] + datetime.timedelta(days) for days in range(365)]
