import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core import storage
from feedmill.core.errors import NotReadyError
from feedmill.corpus.build import SubsetTokenizer
from support import cli, settle
from support.corpus import GPT2, SMOL, dataset_files, folder_of, read_rejects, read_texts, some_texts, tokenize
from support.files import jsonl, put

TEXTS = some_texts(60)
SUBSET_MB = 0.001


def rerun(**settings):
    """Run, check the result against a fresh run's, and return how many subsets were built."""
    settle()
    report = tokenize(subset_mb=SUBSET_MB, **settings)
    shutil.rmtree("fresh", ignore_errors=True)
    tokenize(**settings | {"output_prefix": "fresh/c", "work_dir": None})
    assert dataset_files(report.folder) == dataset_files("fresh")
    return report.subsets.total - report.subsets.reused


def work_files():
    return sorted(Path("out/.feedmill/c/subsets").glob("*.work"), key=os.path.getsize)


def test_only_what_changed_is_rebuilt(root):
    where = {"input": f"{root}/data", "output_prefix": f"{root}/out/c"}
    put(f"{root}/data/b.jsonl", TEXTS)
    assert rerun(**where) > 5
    assert rerun(**where) == 0
    put(f"{root}/data/b.jsonl", [*TEXTS, "one more"])
    assert rerun(**where) == 1
    put(f"{root}/data/a.jsonl", ["a new file comes first"])
    assert rerun(**where) == 1
    storage.remove(f"{root}/data/a.jsonl")
    assert rerun(**where) == 0


def test_an_unchanged_run_reads_no_input_and_writes_no_output(monkeypatch):
    put("in.jsonl", TEXTS)
    rerun()
    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("c*") if path.suffix != ".html"}
    monkeypatch.setattr(storage, "open_file", None)
    assert tokenize(subset_mb=SUBSET_MB, workers=2, max_malformed=3, log_interval=5).warnings == []
    assert {path: path.stat().st_mtime_ns for path in Path("out").glob("c*") if path.suffix != ".html"} == before


def test_touching_or_renaming_rebuilds_nothing_and_rejects_follow_the_name():
    put("in.jsonl", jsonl(TEXTS) + b"oops\n")
    rerun(max_malformed=1)
    Path("in.jsonl").touch()
    assert rerun(max_malformed=1) == 0
    os.rename("in.jsonl", "new.jsonl")
    assert rerun(input="new.jsonl", max_malformed=1) == 0
    assert read_rejects()[0]["source"].endswith("new.jsonl")


def test_an_edit_that_keeps_size_and_modification_time_is_seen():
    put("in.jsonl", TEXTS)
    rerun()
    before = os.stat("in.jsonl")
    with open("in.jsonl", "r+b") as file:
        file.seek(len(b'{"text": "'))
        file.write(b"X")
    os.utime("in.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rerun() == 1
    assert read_texts()[0].startswith("X")


@pytest.mark.parametrize(
    "change",
    [{"append_eod": True}, {"tokenizer": SMOL}, {"handler_name": "GeneralPretrainHandler"}, {"force": True}],
    ids=str,
)
def test_another_setting_is_never_served_from_the_cache(change):
    put("in.jsonl", TEXTS)
    assert rerun() == rerun(**change)


def test_an_edited_tokenizer_of_the_same_name_is_never_served_from_the_cache():
    shutil.copytree(folder_of(GPT2), "tokenizer")
    put("in.jsonl", TEXTS)
    total = rerun(tokenizer_model="tokenizer", append_eod=True)
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    assert rerun(tokenizer_model="tokenizer", append_eod=True) == total
    assert dataset_files()["c_text_document.bin"][-2:] == (50257).to_bytes(2, "little")


def test_swapped_csv_headers_rebuild_every_subset():
    rows = "".join(f"left {number},right {number}\n" for number in range(300))
    put("in.csv", f"text,note\n{rows}".encode())
    total = rerun(input="in.csv")
    put("in.csv", f"note,text\n{rows}".encode())
    assert rerun(input="in.csv") == total > 1


def test_a_new_row_group_is_all_that_a_parquet_file_rebuilds():
    pq.write_table(pa.table({"text": TEXTS}), "in.parquet", 20)
    assert rerun(input="in.parquet") == 3
    pq.write_table(pa.table({"text": [*TEXTS, "more"]}), "in.parquet", 20)
    assert rerun(input="in.parquet") == 1
    pq.write_table(pa.table({"text": ["X" + TEXTS[0][1:], *TEXTS[1:], "more"]}), "in.parquet", 20)
    assert rerun(input="in.parquet") == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_a_lost_or_damaged_work_file_is_rebuilt(harm):
    put("in.jsonl", TEXTS)
    rerun()
    harm(work_files()[-1])
    Path("out/c_text_document.idx").unlink()
    assert rerun() == 1


def test_damage_that_leaves_no_trace_in_the_metadata_is_caught_while_merging(monkeypatch):
    put("in.jsonl", TEXTS)
    rerun()
    work_files()[-1].write_bytes(bytes(work_files()[-1].stat().st_size))
    Path("out/c_text_document.idx").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("feedmill.core.work.receipts.Stage._is_intact", lambda *_: True)
        with pytest.raises(NotReadyError, match="work file is damaged"):
            rerun()
    assert rerun() == 1


def test_a_damaged_output_is_written_again_from_the_subsets():
    put("in.jsonl", TEXTS)
    rerun()
    with open("out/c_text_document.bin", "r+b") as file:
        file.write(b"\xff")
    assert rerun() == 0


def test_an_input_that_changes_during_the_run_fails_it(monkeypatch):
    put("data/a.jsonl", ["a"]), put("data/b.jsonl", ["b"])
    build = SubsetTokenizer.__call__

    def build_while_a_is_rewritten(self, reader, files):
        if reader.subset.name == "b.jsonl":
            put("data/a.jsonl", ["x"])
        return build(self, reader, files)

    monkeypatch.setattr(SubsetTokenizer, "__call__", build_while_a_is_rewritten)
    with pytest.raises(NotReadyError, match=r"a\.jsonl changed during the run"):
        tokenize(input="data")
    assert dataset_files() == {}


def test_work_that_is_no_longer_needed_is_removed_and_other_files_are_not():
    put("in.jsonl", TEXTS)
    total = rerun()
    put("out/.feedmill/c/subsets/notes.json", b"mine")
    rerun(append_eod=True)
    assert len(work_files()) == 2 * total
    rerun(append_eod=True, keep_subsets=False)
    assert sorted(os.listdir("out/.feedmill/c/subsets")) == ["last-tokenizer.json", "memo.json", "notes.json"]


def test_outputs_can_share_a_work_dir_and_reuse_across_folders():
    put("in.jsonl", TEXTS)
    rerun(work_dir="work", output_prefix="monday/c")
    tokenize(work_dir="work", output_prefix="other/d", append_eod=True)
    assert rerun(work_dir="work", output_prefix="tuesday/c") == 0


def test_dry_run_says_what_would_be_rebuilt_and_why_and_writes_nothing():
    words = [
        "tokenize",
        "input=data",
        "output_prefix=out/c",
        f"tokenizer_model={folder_of(GPT2)}",
        "--dry-run",
        "--json",
    ]
    put("data/a.jsonl", ["a"]), put("data/b.jsonl", ["b"])
    first = cli(*words, "--partitions", "4").json
    assert (first["keys_without_effect"], first["config"]["input"]) == (["partitions"], [os.path.abspath("data")])
    assert not Path("out").exists()
    settle()
    tokenize(input="data")
    put("data/b.jsonl", ["B"]), put("data/c.jsonl", ["c"])
    assert [each["why"] for each in cli(*words).json["plan"]] == [None, "its content changed", "the file is new"]
    assert {each["why"] for each in cli(*words, "--append-eod").json["plan"]} == {"append_eod changed"}
