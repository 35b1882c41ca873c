"""Nothing is replaced or removed unless it is provably this output's, and never before the new output exists."""

import os
import shutil
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from support import cli
from support.checkpoints import write_table
from support.corpus import dataset_files, read_texts, tokenize
from support.files import put
from support.histories import contents
from support.inline import run_job
from support.killing import Killed, killed_at
from support.records import read, record_files, records, table
from support.serving import call, profile, serving
from support.tasklogs import capture, story, tasklogs

COLUMNS = {"city": "categorical", "clicked": "label"}


@pytest.mark.parametrize("order", [1, -1])
def test_two_prefixes_that_lead_to_one_name_are_refused_with_its_owner(root, order):
    runs = [
        {"sources": [{"name": "web", "input": put("a.jsonl", ["a"])}], "output_prefix": f"{root}/out/c"},
        {"input": put("b.jsonl", list("bcdefgh")), "valid_fraction": 0.01, "output_prefix": f"{root}/out/c_web"},
    ][::order]
    tokenize(**runs[0])
    before = dataset_files(f"{root}/out")
    with pytest.raises(ConfigError, match=f"belongs to the output {runs[0]['output_prefix']},"):
        tokenize(**runs[1])
    assert dataset_files(f"{root}/out") == before


@pytest.mark.parametrize("name", ["c_text_document.bin", "c.rejects.jsonl"])
def test_someone_elses_file_under_one_of_our_names_is_not_replaced(root, name):
    put("in.jsonl", b'{"text": "a"}\nbroken\n'), put(f"{root}/out/{name}", b"mine")
    with pytest.raises(ConfigError, match=f"{name}: feedmill did not write this"):
        tokenize(output_prefix=f"{root}/out/c", max_malformed=1)
    assert [storage.name(file.uri) for file in storage.list_folder(f"{root}/out").files] == [name]
    assert storage.read_bytes(f"{root}/out/{name}") == b"mine"


def test_files_stay_ours_when_the_manifest_is_lost_or_set_back():
    records(COLUMNS, train=table("a.csv", "city,clicked", "x,1"))
    old_manifest = Path("out/records.manifest.json").read_bytes()
    records(train=table("b.csv", "city,clicked", "x,1"), recipe="recipe.yaml")
    put("out/records.manifest.json", old_manifest)
    records(train=table("c.csv", "city,clicked", "x,1"), recipe="recipe.yaml")
    os.remove("out/records.manifest.json")
    records(train=table("d.csv", "city,clicked", "x,1"), recipe="recipe.yaml")
    assert list(record_files()) == ["train/d.csv.tfrecord"]


def test_the_same_bytes_may_replace_files_of_which_nothing_tells():
    put("in.jsonl", ["a"]), tokenize()
    os.remove("out/c.manifest.json"), shutil.rmtree("out/.feedmill")
    assert (tokenize().warnings, cli("verify", "out/c").status) == ([], 0)


def test_a_file_that_someone_has_changed_is_not_removed():
    put("in.jsonl", b'{"text": "a"}\nbroken\n'), tokenize(max_malformed=1)
    put("in.jsonl", ["a", "mended"]), put("out/c.rejects.jsonl", b"my notes")
    with pytest.raises(ConfigError, match=r"c\.rejects\.jsonl has changed since feedmill wrote it"):
        tokenize()
    assert (Path("out/c.rejects.jsonl").read_bytes(), read_texts()) == (b"my notes", ["a"])


@pytest.mark.parametrize("map_mode", ["auto", "fit"])
@pytest.mark.parametrize("last_change", ["journal.json", "manifest.json"])
def test_the_old_output_stays_when_a_killed_runs_new_files_are_lost(root, map_mode, last_change):
    settings = {"output": f"{root}/out", "map_mode": map_mode}
    table("train.csv", "city,clicked", "x,1"), records(COLUMNS, **settings)
    before = record_files(f"{root}/out")
    table("train.csv", "city,clicked", "x,1", "y,0")
    with pytest.raises(Killed), killed_at(after=last_change):
        records(recipe="recipe.yaml", **settings)
    if storage.is_s3(root):
        storage.abandon_uploads(f"{root}/out/")
    else:
        shutil.rmtree("out/.feedmill")
    with pytest.raises(InputError, match="no such file"):
        records(recipe="recipe.yaml", train="absent.csv", **settings)
    assert (record_files(f"{root}/out"), cli("verify", f"{root}/out").status) == (before, 0)
    assert records(recipe="recipe.yaml", **settings).rows.written == 2


def test_a_run_goes_on_after_the_new_files_were_lost_in_the_middle_of_a_swap():
    table("train.csv", "city,clicked", "x,1"), records(COLUMNS, map_mode="fit")
    table("train.csv", "city,clicked", "y,1", "x,0")
    with pytest.raises(Killed), killed_at(after="out/feature_map.parquet"):
        records(COLUMNS, map_mode="fit")
    shutil.rmtree("out/.feedmill")
    records(COLUMNS, map_mode="fit")
    assert read() == [[1], [2]]


@pytest.mark.parametrize("output", ["cap", "link"])
def test_task_logs_are_never_written_into_their_capture(output):
    capture(story("S1 E2"), root="cap"), os.symlink("cap", "link")
    before = contents("cap/PROF_1")
    with pytest.raises(ConfigError, match="never written to"):
        tasklogs(input="cap/PROF_1", output=output)
    assert contents("cap/PROF_1") == before


def test_an_export_is_never_written_into_its_dump():
    write_table("d/export/sparse-model-1/users", [1])
    with pytest.raises(ConfigError, match="never written to"):
        run_job("checkpoint", test="d/export", output="d", ready="now", export=True)


def test_someone_elses_page_is_left_alone(root):
    put(f"{root}/out/report.html", b"mine")
    for text in ("S1 E2", "S1 E3"):
        capture(story(text)), tasklogs(output=f"{root}/out")
    assert storage.read_bytes(f"{root}/out/report.html") == b"mine"
    assert b"feedmill tasklogs" in storage.read_bytes(f"{root}/out/tasklogs.report.html")


def test_two_jobs_in_one_folder_each_keep_their_page():
    capture(story("S1 E2")), profile(call("a"), root="profiles")
    tasklogs(), serving(input="profiles")
    assert "feedmill tasklogs" in Path("out/report.html").read_text()
    assert "feedmill serving" in Path("out/serving.report.html").read_text()


def test_a_power_cut_cannot_undo_what_a_green_run_has_published(monkeypatch):
    """A name lasts only if its folder was synced after the name came."""
    unsynced, replace, fsync = set(), os.replace, os.fsync

    def note_rename(source, target):
        replace(source, target)
        if str(target).startswith(os.getcwd()) and ".feedmill" not in str(target):
            unsynced.add(os.path.dirname(target))
            assert not str(target).endswith("manifest.json") or unsynced == {os.path.dirname(target)}

    def note_sync(descriptor):
        fsync(descriptor)
        unsynced.difference_update({each for each in unsynced if os.path.samestat(os.stat(each), os.fstat(descriptor))})

    (
        table("train.csv", "city,clicked", "x,1"),
        put("in.jsonl", ["a"]),
        put("recipe.yaml", b"columns: {city: categorical}"),
    )
    monkeypatch.setattr(os, "replace", note_rename), monkeypatch.setattr(os, "fsync", note_sync)
    records(recipe="recipe.yaml", map_history="history"), tokenize(merge=False, output_prefix="mix/c")
    assert (unsynced, os.path.exists("history/feature_map.parquet")) == (set(), True)
