"""Tables as warehouses, spreadsheets and public data sets write them."""

import os
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import InputError
from feedmill.records import csv_tables, load_dataset
from support import CASES, cli
from support.corpus import read_texts, tokenize
from support.files import put
from support.records import ids, parse, read, record_files, records, table

TABLES = CASES / "tables"
COLUMNS = {"town": "categorical", "site": "categorical", "sold": "label"}


def test_partition_names_are_columns():
    records(recipe=TABLES / "partition_column/recipe.yaml", train=TABLES / "partition_column/table")
    assert list(ids("site")) == ["app", "web"]
    assert "site: categorical" in cli("recipe", TABLES / "partition_column/table").out


@pytest.mark.parametrize("header", [["town,sold"], []], ids=["with a header", "without"])
def test_a_partitions_value_is_unescaped_and_follows_a_renamed_folder(header):
    table("t/site=a%2Fb/0.csv", *header, "Ash,1"), table("t/site=__HIVE_DEFAULT_PARTITION__/0.csv", *header, "Ash,1")
    records(COLUMNS, train="t")
    assert (ids("site"), read()) == ({"": 3, "a/b": 4}, [[1, 3], [1, 4]])
    os.rename("t/site=a%2Fb", "t/site=c"), records(COLUMNS, train="t")
    assert read() == [[1, 3], [1, ids("site")["c"]]]


def test_a_files_own_column_wins_over_its_folder():
    records(COLUMNS, train=table("site=web/0.csv", "town,site,sold", "Ash,app,1"))
    assert list(ids("site")) == ["app"]


def test_a_delimiter_of_two_characters():
    records(recipe=TABLES / "double_colon/recipe.yaml", train=TABLES / "double_colon/ratings.dat")
    assert (list(ids("film")), read("label")) == (["11", "12", "13"], [[5], [3], [4], [1]])
    table("train.csv", "town::site::sold", 'A: "b"::"c::\nd"::1', "e::f::0")
    for subset_mb in (64, 0.00001):
        records(COLUMNS, output="detected", subset_mb=subset_mb)
        assert (list(ids("town", "detected")), list(ids("site", "detected"))) == (['A: "b"', "e"], ["c::\nd", "f"])


def test_decimal_commas_are_read_once_the_recipe_says_so():
    settings = {
        "columns": {"town": "categorical", "price": "dense", "sold": "label"},
        "train": TABLES / "excel/comma.csv",
    }
    with pytest.raises(InputError, match=r"line 2.*set decimal: ") as raised:
        records(**settings)
    assert "max_malformed" not in str(raised.value)
    records(**settings, options={"decimal": ","})
    assert read("dense_feature") == [[1.5], [2.25]]
    with pytest.raises(InputError, match=r"1\.234"):
        records(**settings | {"train": table("t.csv", "town;price;sold", "Ash;1.234;1")}, options={"decimal": ","})
    pq.write_table(pa.table({"town": ["Ash"], "price": [0.5], "sold": [1]}), "t.parquet")
    records(**settings | {"train": "t.parquet"}, options={"decimal": ","})
    assert read("dense_feature") == [[0.5]]


@pytest.mark.parametrize("path", ["excel/comma.csv", "excel/sep.csv", "double_colon/ratings.dat"])
def test_a_drafted_recipe_reads_its_table(path):
    draft = cli("recipe", TABLES / path).out
    assert records(recipe=put("recipe.yaml", draft.encode()), train=TABLES / path).rows.written >= 2
    assert "price: categorical" not in draft


@pytest.mark.parametrize("subset_mb", [64, 0.000001])
def test_the_line_with_which_excel_names_the_delimiter(subset_mb):
    records(recipe=TABLES / "excel/recipe.yaml", train=TABLES / "excel/sep.csv", subset_mb=subset_mb)
    assert read("dense_feature") == [[1.5], [2.25]]
    tokenize(input=TABLES / "excel/sep.csv", json_keys="town", output_prefix="texts/c", subset_mb=subset_mb)
    assert read_texts("texts/c_town_document") == ["Ash", "Elm"]


def test_a_test_table_without_its_label_gives_records_without_one():
    folder = TABLES / "test_without_label"
    labelled = [f"0\t{line}" for line in (folder / "test.txt").read_text().splitlines()]
    settings = {"recipe": "criteo-widedeep", "train": folder / "train.txt", "rows_per_record": 1}
    records(**settings, test=folder / "test.txt"), records(**settings, test=table("test.txt", *labelled), output="full")
    found, full = (parse(f"{out}/{path}" for path in record_files(out) if "test/" in path) for out in ("out", "full"))
    assert {name: each.tolist() for name, each in found.items()} == {n: full[n].tolist() for n in full if n != "label"}
    assert set(next(iter(load_dataset("out", "test")))) == set(found)
    assert "label" in next(iter(load_dataset("out", "train")))
    with pytest.raises(InputError, match="lacks the label"):
        records(**settings | {"train": folder / "test.txt"})


def test_only_test_tables_may_lack_the_label_and_then_all_of_them():
    table("train.csv", "town,site,sold", "Ash,web,1"), table("bare.csv", "town,site", "Elm,web")
    records(COLUMNS, test=["bare.csv", table("empty.csv")])
    with pytest.raises(InputError, match=r"bare\.csv lacks the label, which other test tables have"):
        records(COLUMNS, test=["bare.csv", table("full.csv", "town,site,sold", "Oak,web,0")])
    with pytest.raises(InputError, match=r"bare\.csv.*(label|sold)"):
        records(COLUMNS, train="bare.csv")


@pytest.mark.parametrize(
    "twin", [lambda name, _: name, os.symlink, os.link, shutil.copy], ids=["same", "link", "hard link", "copy"]
)
def test_one_table_as_train_and_test_is_refused_as_a_leak(twin):
    table("train.csv", "town,site,sold", "Ash,web,1")
    with pytest.raises(InputError, match="leak"):
        records(COLUMNS, test=twin("train.csv", "test.csv") or "test.csv")


def test_lists_under_another_separator_do_not_get_ids():
    table("train.csv", "tags;sold", "a,b;1", "b,c;0", "a;1")
    with pytest.raises(InputError, match=r"most hold ','.*may_be_single"):
        records({"tags": {"role": "multi", "length": 2}, "sold": "label"})
    records({"tags": {"role": "multi", "length": 2, "may_be_single": True}, "sold": "label"})
    assert list(ids("tags")) == ["a,b", "b,c", "a"]


@pytest.mark.parametrize("subset_mb", [64, 0.00002])
def test_blanks_as_the_delimiter_give_one_answer(subset_mb):
    table("train.csv", "town site sold", *["Ash web 1"] * 24, *["Elm  0"] * 5, "Oak    app   1")
    assert records(COLUMNS, {"delimiter": " "}, subset_mb=subset_mb, max_malformed=9).rows.written == 30
    assert list(ids("site")) == ["web", "", "app"]


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "::"])
def test_the_quick_parser_and_the_exact_one_agree(delimiter, monkeypatch):
    def outcome(**settings):
        try:
            report = records(COLUMNS, options, max_malformed=99, map_mode="fit", force=True, **settings)
        except InputError as error:
            return str(error).partition(" Check the settings")[0]
        return report.rows, record_files(), ids("town"), ids("site")

    cells = [
        "a",
        "b",
        "a",
        "",
        " ",
        " a",
        "a ",
        '"a"',
        '""',
        '" a"',
        ' "a"',
        '"a" ',
        'a"b',
        f'"a{delimiter}b"',
        ":",
        "é",
    ]
    for rng in map(random.Random, range(25)):
        options = {"delimiter": delimiter, "header": False, "quoting": rng.choice([None, True, False])}
        end = rng.choice(["\n", "\r\n"])
        rows = [[*rng.choices(cells, k=rng.choice([2] * 9 + [1, 3])), "1"] for _ in range(4)]
        put("train.csv", "".join(delimiter.join(row) + end for row in [["a", "b", "1"], *rows]).encode())
        by_line = outcome(subset_mb=0.000001)
        with monkeypatch.context() as patch:
            patch.setattr(csv_tables._CsvParser, "quickly", lambda *_: None)
            assert by_line == outcome(), rows


@pytest.mark.parametrize(
    ("lines", "message"), [(["town,site,bought", "Elm,web,1"], 'no column is called "sold"'), (["web,1"], "unclear")]
)
def test_a_misnamed_label_or_another_missing_column_is_not_taken_for_a_missing_label(lines, message):
    table("train.csv", "Ash,web,1")
    with pytest.raises(InputError, match=message):
        records(COLUMNS, test=table("test.csv", *lines))


def test_a_folder_far_above_a_table_is_no_partition():
    with pytest.raises(InputError, match='no column is called "site"'):
        records(COLUMNS, train=table("site=old/data/0.csv", "town,site_name,sold", "Ash,web,1"))
