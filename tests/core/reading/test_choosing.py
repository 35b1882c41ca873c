"""Which files a folder or pattern means."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

from feedmill.core.errors import InputError
from support import CASES
from support.corpus import read_texts, tokenize
from support.files import jsonl, put
from support.plans import CLICKS, run_nightly, write_day, write_plan
from support.records import ids, records, table

COLUMNS = {"city": "categorical", "clicked": "label"}
SPARK = CASES / "tables" / "spark_temporary"


@pytest.mark.parametrize("location", ["d", "d/*", "d/**"])
def test_documents_configs_and_notes_are_no_data_and_are_named(root, location):
    names = ["README.txt", "LICENSE-MIT.txt", "notes.txt", "dataset_info.json", "job.yaml"]
    for name in names:
        put(f"{root}/d/{name}", b"{}\n")
    put(f"{root}/d/license_terms.jsonl", ["a", "b", "c"])
    (warning,) = tokenize(input=f"{root}/{location}").warnings
    assert (read_texts(), all(name in warning for name in names)) == (["a", "b", "c"], True)


def test_a_folder_of_tables_may_hold_a_readme_and_its_recipe():
    table("d/README.md", "Clicks"), table("d/other.yaml", "a: b"), table("d/a.csv", "city,clicked", "x,1")
    report = records(recipe=table("d/recipe", "columns: {city: categorical, clicked: label}"), train="d")
    assert (report.rows.read, "left out README.md, other.yaml" in report.warnings[0]) == (1, True)


def test_a_folder_whose_data_lies_only_in_subfolders_is_read_whole(root):
    put(f"{root}/d/README.txt", b"Read me\n"), put(f"{root}/d/b/x/1.jsonl", ["c"]), put(f"{root}/d/a/2.jsonl", ["b"])
    put(f"{root}/d/B/book.txt", b"a\n")
    tokenize(input=f"{root}/d")
    assert read_texts() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "data", "pattern"),
    [
        ("below/b.jsonl", jsonl(["b"]), "d/**"),
        ("b.json", jsonl(["b"]), "d/*.json"),
        ("large.txt", b"more text than all the rest has\n" * 3, "d/*.txt"),
        ("part-00001", jsonl(["b"]), "d/*.jsonl"),
        ("b.csv.1", b"text\nb\n", "d/*.jsonl"),
        ("wiki_00", b"text\n" * 10**6, "d/*.jsonl"),
        ("b.tar.gz", gzip.compress(b"b"), "d/*.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_would_be_left_out_is_refused_with_the_patterns_that_choose(name, data, pattern):
    put("d/a.jsonl", ["a"]), put("d/c.jsonl", ["c"]), put(f"d/{name}", data)
    with pytest.raises(InputError) as raised:
        tokenize(input="d")
    assert f"'{os.path.abspath(pattern)}'" in str(raised.value)
    assert tokenize(input="d/*.jsonl").rows.read == 2


def test_advice_names_the_jobs_own_key():
    table("d/a.csv", "city,clicked", "x,1"), table("d/more/b.csv", "city,clicked", "y,1")
    with pytest.raises(InputError, match=r"test='.*/d/\*\*'"):
        records(COLUMNS, train=table("train.csv", "city,clicked", "z,1"), test="d")


@pytest.mark.parametrize("ending", ["", "/**"])
def test_what_spark_leaves_unfinished_is_skipped_at_every_depth(ending):
    assert tokenize(input=f"{SPARK}/corpus{ending}").rows.read == 3
    assert records(recipe=SPARK / "recipe.yaml", train=f"{SPARK}/table{ending}", output="tables").rows.read == 3


def test_a_name_with_an_underscore_is_read_if_it_is_asked_for_or_is_a_partition():
    put("_d/_day=1/a.jsonl", ["a"]), put("_d/_b.jsonl", ["b"])
    assert [tokenize(input=location).rows.read for location in ("_d", "_d/_*.jsonl")] == [1, 1]


@pytest.mark.parametrize("location", ["lake", "lake/t", "lake/t/**", "lake/*/*.csv"])
def test_a_delta_table_is_refused_since_its_folder_holds_removed_rows_too(location):
    table("lake/t/a.csv", "city,clicked", "x,1"), put("lake/t/_delta_log/0.json", b"{}")
    with pytest.raises(InputError, match="which of the files"):
        records(COLUMNS, train=location)


def test_a_saved_datasets_test_split_is_not_read_through_its_parent_folder():
    put("d/saved/dataset_dict.json", b"{}"), put("d/saved/test/data.arrow", b"")
    with pytest.raises(InputError, match="all of whose splits"):
        tokenize(input="d")


def test_data_is_not_taken_for_a_note_or_a_config():
    table("d/day_0.txt", "city,clicked", "x,1"), table("d/day_1.csv", "city,clicked", "x,1", "y,1")
    assert records(COLUMNS, train="d/day_*", output="tables").rows.read == 3
    put("e/state.json", ["a", "b"]), put("e/city.json", ["c"])
    assert tokenize(input="e").rows.read == 3
    put("f/books.txt", b"a" * 10**6), put("f/web.jsonl", ["a" * 10**6])
    with pytest.raises(InputError, match="several kinds"):
        tokenize(input="f")


def test_one_table_in_two_formats_is_not_read_twice():
    put("d/2024/a.json", ["a"]), put("d/2024/a.jsonl", ["a"])
    with pytest.raises(InputError, match="two copies of one file"):
        tokenize(input="d")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_a_folder_reaches_twice_is_refused(link):
    put("d/a.jsonl", ["a"])
    with pytest.raises(InputError, match="would be read twice"):
        tokenize(input=["d", "d/*.jsonl"])
    assert tokenize(input=["d", "d"]).rows.read == 2
    link(os.path.abspath("d/a.jsonl"), "d/latest.jsonl")
    with pytest.raises(InputError, match=r"a\.jsonl is the same file"):
        tokenize(input="d")


@pytest.mark.parametrize("location", ["d/*.txt", ["d/a.txt", "d/c.blend.txt"], "d", "d/**"])
@pytest.mark.parametrize("input_format", ["auto", "text"])
def test_our_own_files_are_no_input_also_without_their_manifest(location, input_format):
    put("d/a.txt", b"a\n\xff\n" + b"b" * 5000 + b"\n")
    tokenize(input="d/a.txt", output_prefix="d/c", merge=False, max_malformed=1, work_dir="d/work")
    os.remove("d/c.manifest.json")
    assert tokenize(input=location, input_format=input_format, max_malformed=1).rows.read == 3


def test_a_page_a_ledger_and_another_outputs_work_are_no_tables():
    write_day("2026-03-01", "x", folder="d"), run_nightly(write_plan("d", jobs={"clicks": CLICKS}), 1)
    for output in ("d/own", "d/own", "d/other"):
        assert records(COLUMNS, train="d/**", output=output, work_dir="d/work").rows.read == 1
    shutil.copy("d/own/records.manifest.json", "d/old.manifest.json")
    assert records(COLUMNS, train="d").rows.read == 1
    assert ids("city") == {"x": 1}


def test_data_that_is_only_named_like_our_files_is_read():
    for name in ("train.manifest.json", "a.rejects.jsonl", "nights.json"):
        put(f"d/{name}", [name])
    tokenize(input="d/*")
    assert read_texts() == sorted(path.name for path in Path("d").iterdir())
