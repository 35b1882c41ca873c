"""What a run shows: its page, its artifacts and its name."""

import os
import re
from itertools import product
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from feedmill.core.errors import ConfigError
from feedmill.jobs import JOBS
from support import PROJECT, cli, wait_for
from support.browser import open_page
from support.checkpoints import write_table
from support.corpus import write_dataset
from support.files import put
from support.plans import CLICKS, RECIPE, write_day, write_plan
from support.records import records
from support.serving import call, profile

HOSTILE = "<img src=x>`|[a](b)"
EXAMPLES = PROJECT / "examples"


def test_every_job_writes_a_page_with_its_plots_in_which_text_stays_text(prefect):
    put("recipe.yaml", f'columns: {{"{HOSTILE}": categorical, clicked: label}}'.encode())
    put("table.csv", f"{HOSTILE},clicked\na,1\n".encode())
    write_table(f"test/{HOSTILE}", [1], embedding=[[1, 2]]), write_table(f"golden/{HOSTILE}", [1], embedding=[[1, 3]])
    profile(call(HOSTILE))
    tokenizer = "tokenizer_model=openai-community/gpt2"
    runs = {
        "out/c.report.html": ["tokenize", f"input={put('c.jsonl', ['a b c', ''])}", "output_prefix=out/c", tokenizer],
        "out/m.report.html": ["merge", "input=out/c_text_document", "output_prefix=out/m"],
        "r/report.html": ["records", "recipe=recipe.yaml", "train=table.csv", "output=r"],
        "c/report.html": ["checkpoint", "test=test", "golden=golden", "output=c", "ready=now"],
        "t/report.html": ["tasklogs", f"input={EXAMPLES}/tasklogs", "output=t"],
        "s/report.html": ["serving", "input=in", "output=s"],
    }
    for page_path, words in runs.items():
        assert cli(*words).status == (words[0] == "checkpoint")
        (artifact,) = prefect.artifacts(prefect.last_run())
        assert os.path.abspath(page_path) in artifact
    assert prefect.last_run()["name"] == f"serving {Path.cwd().name}/s"
    plots = ["by length in tokens", "by length in tokens", "New ids", "Differences by size", "Stream use", "Total time"]
    with open_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for path, plot in zip(runs, plots, strict=True):
            page.goto(Path(path).absolute().as_uri())
            assert page.locator(".charts section", has_text=plot).locator(".bars i").first.bounding_box()["width"] > 1
            assert (page.locator("img, script, a").count(), HOSTILE in page.inner_text("body")) == (0, path[0] in "rcs")
        assert len(requests) == len(runs)


def test_a_run_shows_progress_only_while_it_lasts(prefect, monkeypatch):
    from feedmill.flows import serving, showing

    def present(*arguments):
        assert wait_for(lambda: prefect.artifacts(prefect.last_run(), "progress"))
        return showing.present(*arguments)

    monkeypatch.setattr(showing, "PROGRESS_EVERY_SECONDS", 0.05)
    monkeypatch.setattr(serving, "present", present)
    assert cli("serving", f"input={EXAMPLES}/serving", "output=out").status == 0
    assert prefect.artifacts(prefect.last_run(), "progress") == []


def test_every_run_has_one_summary_with_its_cause(prefect, monkeypatch):
    from feedmill.flows import plans
    from feedmill.flows.serving import serving

    def summary():
        (only,) = prefect.artifacts(prefect.last_run())
        return only

    assert cli("serving", "input=nowhere", "output=out").status == 2
    assert "Failed: " in summary()
    with pytest.raises(ConfigError):
        serving({"input": "in", "outptu": "out"})
    assert "Did you mean output?" in summary()
    write_dataset("in/a_text", [[[1, 2]]])
    JOBS["tokenize"].flow()({"input": "in", "output_prefix": "m/c", "merge_group_keys": "text"})
    assert (prefect.last_run()["name"], "Read 1 document" in summary()) == ("tokenize m/c", True)
    for error, words in ((KeyboardInterrupt, "Cancelled or stopped"), (ZeroDivisionError, "a fault in feedmill")):
        monkeypatch.setattr(plans, "run_night", Mock(side_effect=error))
        cli("nightly", write_plan(jobs={"clicks": CLICKS}))
        assert words in summary()


def test_a_wait_and_a_refusal_are_in_the_runs_log_and_look_like_no_crash(prefect):
    plan = write_plan(jobs={"clicks": CLICKS | {"wait_for": "marker", "timeout_minutes": 0.001}})
    with patch("feedmill.plans.run_night.POLL_SECONDS", 0.1):
        assert cli("nightly", plan).status == 3
    log = prefect.log(prefect.last_run())
    assert ("clicks waits up to" in log, "did not appear" in log, "xception" in log) == (True, True, False)


def test_warnings_show_in_the_state_and_a_new_output_is_announced_once(prefect):
    from prefect.events.worker import EventsWorker

    put("in/a.jsonl", ["One text.", "Another."])
    words = ["tokenize", "input=in", "output_prefix=out/c", "tokenizer_model=openai-community/gpt2"]
    states = []
    for change in (
        int,
        Path("out/c.report.html").unlink,
        lambda: (put("in/README.md", b"a note"), put("in/b.jsonl", ["More."])),
    ):
        change()
        assert cli(*words).status == 0
        states.append((prefect.last_run()["state_type"], prefect.last_run()["state_name"]))
    assert states == [("COMPLETED", "Completed")] * 2 + [("COMPLETED", "CompletedWithWarnings")]
    EventsWorker.drain_all()

    def payloads():
        query = {"filter": {"resource": {"id": [f"file://{Path.cwd()}/out/c"]}, "order": "ASC"}}
        found = [event["payload"] for event in prefect.post("/events/filter", query)["events"]]
        return found if found and found[-1]["rows"]["written"] == 3 else None

    assert [(each["path"], each["rows"]["written"]) for each in wait_for(payloads)] == [
        (f"{Path.cwd()}/out/c", rows) for rows in (2, 3)
    ]


def test_each_job_gives_its_own_figures_in_its_own_words(prefect):
    put("recipe.yaml", RECIPE), write_day("a", "x", "y"), write_table("dump/users", [1, 2])
    for words, expected in (
        (["records", "recipe=recipe.yaml", "train=logs"], r"Slot sizes - city: \d"),
        (["checkpoint", "test=dump", "ready=now"], r"Read 2 stored rows\. Reused"),
        (["tasklogs", f"input={EXAMPLES}/tasklogs"], r"log records, paired .* device"),
    ):
        assert cli(*words, f"output={words[0]}").status == 0
        assert re.search(expected, prefect.artifacts(prefect.last_run())[0])


def test_a_page_is_readable_on_a_phone_and_long_labels_keep_their_ends(prefect):
    name = "model.layers.self_attention." * 3
    profile([*call(f"{name}first"), *call(f"{name}second")])
    assert cli("serving", "input=in", "output=s").status == 0
    assert cli("tasklogs", f"input={EXAMPLES}/tasklogs", "output=t").status == 0
    with open_page() as page:
        for width, folder in product((390, 1280), "ts"):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(Path(folder, "report.html").absolute().as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert max(row.bounding_box()["height"] for row in page.locator("section tr").all()) < 120
            is_cut = "spans => spans.some(span => span.scrollWidth > span.clientWidth)"
            assert not page.locator(".bars span").evaluate_all(is_cut)
        assert page.locator(".bars span", has_text=re.compile("second$")).count()


@pytest.mark.parametrize("job", JOBS)
def test_a_form_starts_short_and_has_an_input_for_every_key_that_has_an_effect(job):
    from prefect.utilities.schema_tools import validate

    model, schema = JOBS[job].config, JOBS[job].flow().parameters.model_dump_for_openapi()
    main, whole = schema["definitions"][model.__name__]["anyOf"]
    assert whole["properties"].keys() == model.model_fields.keys()
    assert 2 <= len(main["required"]) <= len(main["properties"]) <= 7
    assert main["required"] == list(main["properties"])[: len(main["required"])]
    for entry in whole["properties"].values():
        assert "`" not in entry["description"]
        assert all(kind.get("type") != "object" for kind in entry.get("anyOf", []))
    needed = {key: ["a"] if main["properties"][key].get("type") == "array" else "a" for key in main["required"]}
    defaults = {key: field.default for key, field in model.model_fields.items() if not field.is_required()}
    assert validate({"config": defaults | needed}, schema) == []
    assert validate({"config": needed | {"typo": 1}}, schema)
    theirs = {ours: key for key, ours in model.renamed_keys.items()}
    as_before = {theirs.get(key, key): value for key, value in needed.items()} | dict.fromkeys(model.ignored_keys, 1)
    assert validate({"config": as_before}, schema) == []


def test_blanks_around_a_path_are_trimmed_and_those_of_a_token_stay():
    values = {
        "input": [" in.jsonl\n"],
        "output_prefix": "nl\n",
        "tokenizer_name_or_path": " gpt2",
        "placeholder_token": " k\n",
    }
    config = JOBS["tokenize"].config.parse(values | {"handler_name": "AlpacaStyleProcessRewardHandler"})
    assert [getattr(config, key) for key in values] == [
        [os.path.abspath("in.jsonl")],
        os.path.abspath("nl"),
        "gpt2",
        " k\n",
    ]


def test_a_page_never_outlives_its_output_and_is_no_input(prefect, monkeypatch):
    put("recipe.yaml", RECIPE), write_day("a", "x")
    assert cli("records", "recipe=recipe.yaml", "train=logs", "output=out").status == 0
    write_day("b", "y")
    with monkeypatch.context() as patched:
        patched.setattr("feedmill.flows.records.present", lambda report, _: report)  # as if it were killed there
        records(recipe="recipe.yaml", train="logs", output="out")
    assert not os.path.exists("out/report.html")
    put("texts/a.txt", b"one line\n")
    words = [
        "input=texts",
        "input_format=text",
        "output_prefix=texts/c",
        "tokenizer_model=openai-community/gpt2",
        "--json",
    ]
    assert [cli("tokenize", *words).json["rows"]["read"] for _ in range(2)] == [1, 1]
