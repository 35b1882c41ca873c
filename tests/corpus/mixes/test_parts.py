"""`merge: false` over many runs: which parts a blend lists, and how long the others stay."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from feedmill.core.errors import InputError
from support import cli, settle
from support.corpus import small_tokenizer, tokenize
from support.files import put
from support.histories import blended_texts
from support.plans import run_nightly, write_plan


def run(**settings):
    return tokenize(
        **{"input": "in", "merge": False, "part_mb": 0.005, "tokenizer_model": small_tokenizer()} | settings
    )


def texts(name, count=100):
    return [f"{name}{number:03}{'x' * 60}" for number in range(count)]


def parts(folder="out/c_parts"):
    return {path.stem for path in Path(folder).glob("*.bin")}


@pytest.mark.parametrize(
    "where",
    [
        {"input": ["a.jsonl", "b.jsonl", "a.jsonl"]},
        {
            "input": [],
            "sources": [{"name": "one", "input": ["a.jsonl", "b.jsonl"]}, {"name": "two", "input": "a.jsonl"}],
        },
    ],
    ids=["one source", "two sources"],
)
def test_a_file_that_is_named_twice_is_blended_twice_on_every_run(where):
    put("a.jsonl", texts("a")), put("b.jsonl", texts("b")), settle()
    for _ in range(3):
        assert run(**where).rows.written == 300
        assert blended_texts("out/c.blend.json") == Counter(texts("a") * 2 + texts("b"))


@pytest.mark.parametrize("then", [{}, {"merge": True}], ids=["parts", "merged"])
def test_the_previous_blends_parts_last_one_more_publication(then):
    put("in/a.jsonl", texts("a", 3)), run()
    first, old_blend = parts(), Path("out/c.blend.json").read_bytes()
    put("in/a.jsonl", texts("b", 3)), run(**then), run(**then)
    assert blended_texts(put("trainer.json", old_blend)) == Counter(texts("a", 3))
    put("in/a.jsonl", texts("c", 3)), run(**then)
    assert (first & parts(), len(parts())) == (set(), 0 if then else 2)


def test_a_copy_of_a_blend_keeps_its_parts():
    put("in/a.jsonl", texts("a", 3)), run(), shutil.copy("out/c.blend.json", "out/run7.blend.json")
    for name in "bcd":
        put("in/a.jsonl", texts(name, 3)), run()
    assert blended_texts("out/run7.blend.json") == Counter(texts("a", 3))


def test_a_failed_runs_parts_go_with_the_next_merged_run():
    put("in/a.jsonl", texts("a")), put("in/b.jsonl", b"broken\n")
    with pytest.raises(InputError):
        run()
    assert parts()
    os.remove("in/b.jsonl"), run(merge=True)
    assert not Path("out/c_parts").exists()


def test_a_rename_rebuilds_nothing():
    for count, name in enumerate("abcdef", 25):
        put(f"in/{name}.jsonl", texts(name, count))
    put("in/large.jsonl", texts("l", 200)), run()
    before = parts()
    (
        os.rename("in/a.jsonl", "in/z.jsonl"),
        os.rename("in/b.jsonl", "in/a.jsonl"),
        os.rename("in/large.jsonl", "in/0.jsonl"),
    )
    reports = [run()]
    os.rename("in", "moved")
    reports.append(run(input="moved"))
    assert ([report.subsets.total - report.subsets.reused for report in reports], parts()) == ([0, 0], before)


@pytest.mark.parametrize("merge", [True, False])
def test_verify_finds_a_copied_blend_whose_datasets_are_gone_or_changed(merge):
    put("in/a.jsonl", texts("a")), run(merge=merge, valid_fraction=0.2)
    shutil.copytree("out", "copy")
    assert cli("verify", "copy/c").status == 0
    shutil.rmtree("out")
    outcome = cli("verify", "copy/c")
    assert (outcome.status, "is missing" in outcome.out) == (1, True)
    run(merge=merge, valid_fraction=0.2, output_prefix="copy/c")
    assert cli("verify", "copy/c").status == 0


def move_to_another_disk(night):
    os.rename(night, "elsewhere"), os.symlink(os.path.abspath("elsewhere"), night)


@pytest.mark.parametrize(
    "accident",
    [
        lambda night: os.rename(f"{night}/text.manifest.json", "moved.json"),
        lambda night: os.rename(night, "out/text/good"),
        lambda night: os.remove("out/text/nights.json"),
        lambda night: (move_to_another_disk(night), os.remove("out/text/nights.json")),
    ],
    ids=["manifest moved", "folder renamed", "ledger lost", "folder linked"],
)
def test_a_nights_parts_stay_while_any_blend_under_the_job_names_them(accident):
    config = {"input": "{date}.jsonl", "tokenizer_model": small_tokenizer(), "merge": False}
    plan = write_plan(keep=1, jobs={"text": {"job": "tokenize", "config": config}})
    for day in (1, 2, 3):
        put(f"2026-03-0{day}.jsonl", [f"day{day}"]), run_nightly(plan, day)
        if day == 1:
            blend = put("trainer.json", Path("out/text/2026-03-01/text.blend.json").read_bytes())
            put("out/text/2026-03-01/PINNED", b""), accident("out/text/2026-03-01")
    assert (blended_texts(blend), len(parts("out/text/parts"))) == ({"day1": 1}, 2)


def test_no_part_goes_while_a_night_is_out_of_reach():
    config = {"input": "{date}.jsonl", "tokenizer_model": small_tokenizer(), "merge": False}
    plan = write_plan(keep=1, jobs={"text": {"job": "tokenize", "config": config}})
    put("2026-03-01.jsonl", ["a"]), put("2026-03-02.jsonl", ["b"]), run_nightly(plan, 1)
    move_to_another_disk("out/text/2026-03-01"), os.rename("elsewhere", "unmounted")
    assert "leads nowhere" in run_nightly(plan, 2)["text"].warnings[0]
    assert len(parts("out/text/parts")) == 2
