"""What a run shows: its page, its artifacts and its name."""

import os
from pathlib import Path

from support import PROJECT, cli
from support.browser import open_page
from support.checkpoints import write_table
from support.files import put
from support.plans import RECIPE, write_day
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


def test_a_refused_run_has_a_summary_and_a_long_one_shows_progress(prefect, monkeypatch):
    from feedmill.flows import showing

    assert cli("serving", "input=nowhere", "output=out").status == 2
    assert "Failed: " in prefect.artifacts(prefect.last_run())[0]
    monkeypatch.setattr(showing, "PROGRESS_EVERY_SECONDS", 0)
    assert cli("serving", f"input={EXAMPLES}/serving", "output=out").status == 0
    assert prefect.artifacts(prefect.last_run(), "progress") == [100]


def test_a_page_never_outlives_its_output_and_is_no_input(prefect, monkeypatch):
    put("recipe.yaml", RECIPE), write_day("a", "x")
    assert cli("records", "recipe=recipe.yaml", "train=logs", "output=out").status == 0
    write_day("b", "y")
    with monkeypatch.context() as patch:
        patch.setattr("feedmill.flows.records.present", lambda report, _: report)  # as if it were killed there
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
