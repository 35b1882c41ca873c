"""The toy job of docs/architecture.md, added to a copy of the source."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import yaml

from support import FEEDMILL, PROJECT
from support.files import put

REGISTRY_LINE = '    words=("words.job:Words", "count the words of text files"),\n'


def test_a_package_a_task_a_flow_and_a_registry_line_make_a_whole_job(prefect):
    shutil.copytree(PROJECT / "feedmill", "source/feedmill")
    for top in ("feedmill", "tasks", "flows"):
        shutil.copytree(
            PROJECT / "examples/new_job" / top,
            f"source/feedmill/{top}".replace("feedmill/feedmill", "feedmill"),
            dirs_exist_ok=True,
        )
    registry = Path("source/feedmill/jobs.py")
    registry.write_text(registry.read_text().replace("    tokenize=", f"{REGISTRY_LINE}    tokenize="))

    def feedmill(*words, status=0):
        environment = os.environ | {"PYTHONPATH": os.path.abspath("source")}
        process = subprocess.run([*FEEDMILL, *words], env=environment, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        return json.loads(process.stdout) if "--json" in words else process.stdout

    assert "count the words of text files" in feedmill("--help")
    assert "How often a word must occur" in feedmill("words", "--help")
    assert "feedmill.flows.words.words" in [
        each["entrypoint"] for each in yaml.safe_load(feedmill("deployments"))["deployments"]
    ]

    put("in/a.txt", b"to be or not to be")
    keys = ["input=in", "output=out", "--least", "2", "--json"]
    assert feedmill("words", *keys)["subsets"] == {"total": 1, "reused": 0}
    assert Path("out/a.txt.words").read_text() == "be 2\nto 2\n"
    put("in/b.txt", b"so so")
    assert [each["action"] for each in feedmill("words", *keys, "--dry-run")["plan"]] == ["reuse", "rebuild"]
    assert feedmill("words", *keys)["subsets"] == {"total": 2, "reused": 1}
    assert "out/b.txt.words" in feedmill("inspect", "out")
    assert "2 files as the manifest says" in feedmill("verify", "out")
    put("out/b.txt.words", b"so 3\n")
    assert "b.txt.words has changed" in feedmill("verify", "out", status=1)

    put("plan.yaml", b"{output: nights, keep: 1, jobs: {count: {job: words, config: {input: in}}}}")
    nights = [
        feedmill("nightly", "plan.yaml", "--date", f"2026-03-0{day}", "--json")["jobs"]["count"] for day in (1, 2)
    ]
    assert [night["subsets"]["reused"] for night in nights] == [0, 2]
    assert nights[1]["pruned"] == [nights[0]["folder"]]
    assert feedmill("verify", "nights/count/latest").startswith("OK")
