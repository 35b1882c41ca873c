"""Tables as people save them, and tables that are wrong."""

import csv
import gzip
import io
import itertools
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.records.csv_tables import cut_rows
from feedmill.records.recipe import Recipe, load_recipe
from feedmill.records.splitting import SAMPLE_BYTES, choose_runs, split_columns
from support import CASES, cli
from support.corpus import read_rejects
from support.files import put
from support.records import ids, read, record_files, records, table

CLEAN = (CASES / "records/census_small/train.csv").read_bytes()
NAMES = list(load_recipe("census").columns)
ROWS = [line.split(", ") for line in CLEAN.decode().splitlines()]
DAY = (CASES / "records/criteo_dlrm/train/day_0").read_text().splitlines()


def saved(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue().encode()


def as_parquet():
    def typed(name, cells):
        is_number = load_recipe("census").columns[name].role == "dense" or (
            name.endswith("_code") and name.startswith("det")
        )
        return pa.array(map(float, cells)) if is_number else pa.array(cells).dictionary_encode()

    out = io.BytesIO()
    pq.write_table(pa.table({name: typed(name, cells) for name, *cells in zip(NAMES, *ROWS, strict=True)}), out, 6)
    return out.getvalue()


FORMS = {
    "no_blanks.csv": saved(ROWS, lineterminator="\n"),
    "excel.csv": b"\xef\xbb\xbf" + saved([NAMES, *ROWS], delimiter=";") + b";" * 41 + b"\r\n",
    "quoted.csv": saved([NAMES, *ROWS], quoting=csv.QUOTE_ALL),
    "blank_then_quote.csv": saved(ROWS, quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "empty_lines.csv": b"\n" + saved([[name.upper() for name in NAMES]]) + CLEAN.replace(b"\n", b"\n\n \n").rstrip(),
    "old_mac.csv": CLEAN.replace(b"\n", b"\r"),
    "reordered.tsv": saved([["", *row[::-1]] for row in [NAMES, *ROWS]], delimiter="\t"),
    "packed.csv.gz": gzip.compress(CLEAN),
    "packed.csv.zst": pa.compress(CLEAN, "zstd", asbytes=True),
    "typed.parquet": as_parquet(),
}


@pytest.mark.parametrize("subset_mb", [64, 0.0005])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_tables_records(name, subset_mb):
    records(recipe="census", train=put("clean.csv", CLEAN), output="clean")
    records(recipe="census", train=put(name, FORMS[name]), subset_mb=subset_mb)
    assert list(record_files().values()) == list(record_files("clean").values())


def census(**changes):
    return ", ".join(changes.get(name, cell) for name, cell in zip(NAMES, ROWS[0], strict=True))


@pytest.mark.parametrize("subset_mb", [64, 0.0005])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (census(income_50k="50000+"), r"column \"income_50k\" is '50000\+', not one of '50000\+\.', '- 50000\.'"),
        (census(income_50k=""), 'column "income_50k" is missing'),
        (census(marital_stat="never married"), 'column "marital_stat"'),
        (census()[:60], r"\d+ cells, but a row has 42"),
        (census(age="?"), r"column \"age\" is '\?', not a number"),
        (census(age="nan"), "not a number"),
        (census(age="1e40"), "too large for float32"),
        (", ".join(NAMES), "column \"age\" is 'age'"),
        (census(race='"open'), "broken quoting"),
        (census(race="caf\udce9"), "not valid UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_refused_by_its_line_and_nothing_is_written(line, message, subset_mb):
    put("train.csv", CLEAN + b"\n" + line.encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=f"train.csv, line 22: .*{message}"):
        records(recipe="census", subset_mb=subset_mb)
    assert record_files() == {}


def test_a_skipped_row_is_counted_and_gives_the_map_no_value():
    table("train.csv", census(race="skipped", age="?"), census(race="kept"), "short")
    report = records(recipe="census", max_malformed=2)
    assert report.rows.model_dump() == {"read": 3, "written": 1, "dropped": {"malformed": 2}}
    assert list(ids("race")) == ["kept"]
    assert [entry["line"] for entry in read_rejects("out/records")] == [1, 3]


def test_a_header_with_a_wrong_name_is_not_read_as_a_row():
    put("train.csv", saved([["years", *NAMES[1:]], *ROWS]))
    with pytest.raises(InputError, match='no column is called "age"'):
        records(recipe="census", max_malformed=1)


def test_one_row_is_one_record_and_rows_that_differ_in_one_cell_are_two():
    records(
        recipe="census", train=table("one.csv", census(income_50k="50000+.", marital_stat="Never married", age=" "))
    )
    assert (read("label"), read("dense_feature")[0][0]) == ([[1, 1]], 0)
    records(recipe="census", train=table("two.csv", census(class_worker="a"), census(class_worker="b")), map_mode="fit")
    assert [row[0] for row in read()] == [0, 1]


def test_categories_are_text_and_only_the_empty_cell_is_missing():
    table(
        "train.csv",
        *(census(race=a, det_ind_code=b) for a, b in [("NA", "0"), ("None", ""), ("", "00"), (" NA ", "0")]),
    )
    records(
        recipe="census",
        test=table("test.csv", census(det_ind_code="?", race="007"), census(det_ind_code="0", race="7")),
    )
    assert list(ids("race")) == ["NA", "None", "", "007", "7"]
    assert list(ids("det_ind_code")) == ["0", "", "?"]
    assert read(split="test")[1][1] == read()[0][1]


def criteo(**changes):
    cells = dict(zip(load_recipe("criteo-dlrm").columns, DAY[0].split("\t"), strict=True))
    return "\t".join((cells | changes).values())


def test_a_dlrm_id_never_leaves_its_slot():
    table("train.csv", *(criteo(C6=f"{number:08x}") for number in range(5)))
    with pytest.raises(InputError, match='"C6" has 5 values, too many for its slot_size of 3'):
        records(recipe="criteo-dlrm", rows_per_record=1)
    with pytest.raises(InputError, match="line 1: column \"C1\" is 'xyz', not a hexadecimal"):
        records(recipe="criteo-dlrm", train=table("bad", criteo(C1="xyz")))


def test_widedeep_reads_hex_as_text_repeats_no_row_and_keeps_large_ids_exact():
    table("train.csv", *(criteo(C1="00000012", C2="1e500000", C26=f"{number:08x}") for number in range(5)))
    for _ in range(2):
        assert len(records(recipe="criteo-widedeep", rows_per_file=2).files) == 3
        assert [row[-1] for row in read()] == [33_775_630 - 142_573 + number for number in range(5)]
    assert (list(ids("C1")), list(ids("C2"))) == (["00000012", ""], ["1e500000", ""])


def test_dense_values_are_filled_shifted_logged_and_bucketed():
    table("train.csv", "-,0,10,2.5", "3,5,-1,0", "+1e1,10,,1")
    columns = {
        "a": {"role": "dense", "fill": 1, "shift": 1, "log": True, "missing": ["-"]},
        "b": {"role": "dense", "buckets": 2},
        "c": {"role": "dense", "buckets": [0, 10]},
        "y": {"role": "label", "type": "float32"},
    }
    records(columns)
    assert [row[0] for row in read("dense_feature")] == pytest.approx([math.log(2), math.log(4), math.log(11)])
    assert (read(), read("label")) == ([[0, 5], [1, 3], [2, 4]], [[2.5], [0], [1]])
    with pytest.raises(InputError, match="line 1: column \"a\" is '-1', which has no logarithm"):
        records(columns, train=table("bad.csv", "-1,0,0,0"))


def test_several_values_are_padded_and_never_cut_unasked():
    tags = {"role": "multi", "length": 2}
    table("train.csv", "tags,y", "a|b,1", ",0", " b ||,1")
    records({"tags": tags, "y": "label"})
    assert read() == [[2, 3], [1, 1], [3, 1]]
    pq.write_table(pa.table({"tags": [["a", "b"], None, [None, "b"]], "y": [True, False, True]}), "train.parquet")
    records({"tags": tags, "y": {"role": "label", "values": {"true": 1, "false": 0}}}, train="train.parquet")
    assert (read(), read("label")) == ([[2, 3], [1, 1], [3, 1]], [[1], [0], [1]])
    table("train.csv", "b|a|c,1")
    with pytest.raises(InputError, match='line 1: column "tags" has 3 values, but its length is 2'):
        records({"tags": tags, "y": "label"})
    assert records({"tags": tags | {"truncate": True}, "y": "label"}).counts == {"truncated_cells": 1}
    assert (read(), list(ids("tags"))) == ([[3, 2]], ["a", "b"])


@pytest.mark.parametrize("seed", range(6))
def test_quoted_cells_survive_any_cut_and_any_chunk(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("feedmill.records.csv_tables.CHUNK_BYTES", rng.randint(1, 60))
    cells = {'5" disk': '5" disk', '"a,\n""b"""': 'a,\n"b"', ' "x\r\n,y"': "x\r\n,y", '"q"': "q", "plain": "plain"}
    chosen = rng.choices(list(cells), k=50)
    table("train.csv", *(f"{number},{cell}" for number, cell in enumerate(chosen)))
    records({"y": "label", "c": "categorical"}, subset_mb=rng.randint(20, 200) / 10**6)
    assert read() == [[ids("c")[cells[cell]]] for cell in chosen]
    assert read("label") == [[number] for number in range(50)]


def test_a_late_line_break_in_a_cell_is_never_taken_for_a_cut(prefect):
    # Cut at its line break, the rest of the cell would pass for a good row.
    plain, late = ["1,plain"] * 20_000, '2,"a\n3,b"'
    records({"y": "label", "c": "categorical"}, train=table("train.csv", *plain, late, "4,z"), output="whole")
    result = cli("records", "recipe=recipe.yaml", "train=train.csv", "output=out", f"subset_mb={160_004 / 10**6}")
    assert (result.status, "Cutting again" in result.err) == (0, True)
    assert list(ids("c")) == ["plain", "a\n3,b", "z"]
    assert record_files() == record_files("whole")


def test_a_table_is_not_read_just_to_cut_it(bucket, s3):
    uri = table(f"{bucket}/train.csv", *['1,"' + "x" * 995 + '"'] * 20_000)
    recipe = Recipe.model_validate({"columns": {"y": "label", "c": "categorical"}})
    cuts, fetched = [], []
    for follows_quotes in (False, True):
        s3.reset()
        cuts.append(cut_rows(storage.stat(uri), recipe, 7_000_500, False, follows_quotes))
        fetched.append(s3.fetched_bytes())
    assert cuts[0] == cuts[1]
    assert [subset.start for subset in cuts[0]] == [0, 7_001_000, 14_001_000]
    assert fetched[0] < 6 * 2**20 < 20 * 10**6 <= fetched[1]  # a look at one place fetches 1 MiB


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": "catgorical"}, {}, "columns.a.role must be 'categorical', "),
        ({"a": {"role": "categorical", "min_cont": 2}}, {}, "Did you mean min_count"),
        ({"a": {"role": "categorical", "log": True}}, {}, "the role categorical has no key log"),
        ({"a": "multi"}, {}, "give the length"),
        ({"a": {"role": "dense", "buckets": [2, 1]}}, {}, "edges must rise"),
        ({"a": "ignored"}, {}, "Every column is ignored"),
        ({"a": "label"}, {"labels": ["b"]}, "labels must list"),
        ({"a": "label"}, {"fiton": "all"}, "Did you mean fit_on"),
    ],
)
def test_a_bad_recipe_is_refused(columns, options, message):
    with pytest.raises(ConfigError, match=message):
        records(columns, options)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_drafted_recipe_runs_as_it_is(name):
    columns = {
        "user_id": ["1", "2", "3"],
        "a: #b": ["x", "y", "x"],
        "price": ["1.5", "NA", "2"],
        "tags": ["a|b", "", "c"],
        "clicked": ["yes", "no", "no"],
    }
    put("a.csv", saved([list(columns), *zip(*columns.values(), strict=True)]))
    pq.write_table(pa.table(columns), "a.parquet")
    report = records(recipe=put("draft.yaml", cli("recipe", name).out.encode()), train=name)
    assert {feature: each.columns for feature, each in report.features.items()} == {
        "dense_feature": ["price"],
        "label": ["clicked"],
        "sparse_feature": ["user_id", "a: #b", "tags"],
    }
    assert read("label") == [[1], [0], [0]]


def test_equal_steps_are_exact_for_large_numbers():
    table("train.csv", 1_700_000_000, 1_700_003_600, 1_700_007_200, 1_700_010_000)
    records({"time": {"role": "dense", "buckets": 10}})
    assert read() == [[0], [3], [7], [10]]


def test_an_id_stays_one_value_when_parquet_stores_it_as_a_float():
    for day, values in enumerate([[12345678901], [12345678901.0, None], [2.0**60], [b"\xff"]]):
        pq.write_table(pa.table({"user": values}), f"{day}.parquet")
    records({"user": "categorical"}, train=["0.parquet", "1.parquet"])
    assert read() == [[1], [1], [2]]
    for day, message in ((2, "rounds its ids"), (3, "not text or numbers")):
        with pytest.raises(InputError, match=message):
            records({"user": "categorical"}, train=f"{day}.parquet")


def test_quotes_that_may_be_text_in_a_tab_separated_table_are_not_guessed_at():
    table("train.csv", '"Best of\t0', "plain\t0", 'TV 55"\t1')
    with pytest.raises(InputError, match=r"line 1: .*set quoting"):
        records({"title": "categorical", "y": "label"})
    records({"title": "categorical", "y": "label"}, {"quoting": False})
    assert list(ids("title")) == ['"Best of', "plain", 'TV 55"']


def test_markers_match_as_numbers_and_whole_cells_and_labels_as_written():
    table("train.csv", "-999.0,N/A,01", "1,a/b,1.0")
    tags, label = {"role": "multi", "separator": "/", "length": 2}, {"role": "label", "values": {"1": 0, "01": 1}}
    records({"n": "dense", "tags": tags, "y": label}, {"missing": ["-999", "N/A"]})
    assert (read("dense_feature"), read(), read("label")) == ([[0], [1]], [[1, 1], [2, 3]], [[1], [0]])


def test_a_repeated_header_is_no_row_even_without_a_label():
    table("train.csv", "a,b", "x,y", "a,b")
    with pytest.raises(InputError, match="line 3: this row repeats the header"):
        records({"a": "categorical", "b": "categorical"})


def test_a_draft_sees_through_empty_columns_and_makes_no_class_of_a_marker():
    draft = cli("recipe", table("a.csv", "k,label,,", "x,0,,", "y,NA,,", "x,1,,")).out
    assert "header: true" in draft
    assert "  label: label  #" in draft


@pytest.mark.parametrize("seed", range(12))
def test_splitting_by_runs_gives_the_cells_of_a_csv_parser_however_the_runs_lie(seed):
    rng, has_quotes = random.Random(seed), seed % 2 == 1
    texts = ["", "a", " b", "é", "ab", *(['"x,y"', '""', '"""q"" "', '","'] * has_quotes)]
    width = rng.randint(2, 7)
    block = "".join(",".join(rng.choices(texts, k=width)) + "\n" for _ in range(rng.randint(1, 200))).encode()
    wanted = {*rng.sample(range(width), rng.randint(1, width))}
    bounds = {at for at in range(1, width) if rng.random() < 0.3 or (at in wanted) != (at - 1 in wanted)}
    runs = [range(*ends) for ends in itertools.pairwise([0, *sorted(bounds), width])]
    expected = list(zip(*csv.reader(block.decode().splitlines()), strict=True))
    for each in (runs, choose_runs(block * (SAMPLE_BYTES // len(block) + 1), ",", width, wanted)):
        columns = split_columns(block, ",", each, wanted, has_quotes)
        assert {at: tuple(column.to_pylist()) for at, column in columns.items()} == {at: expected[at] for at in wanted}
    # One cell too many and one too few add up to the right count.
    assert split_columns(block + b"," * width + b"\n" + b"," * (width - 2) + b"\n", ",", runs, wanted, True) is None


@pytest.mark.parametrize("title", ["Report,,", "Report"])
def test_a_header_below_a_title_is_never_taken_for_a_row(title):
    table("train.csv", title, "label,b,a", "1,x,y")
    with pytest.raises(InputError, match="its header is on line 2"):
        records({"a": "categorical", "b": "categorical", "label": "label"}, max_malformed=9)
    assert "its first line is unlike the rest" in cli("recipe", "train.csv").err


def test_a_nul_byte_among_the_first_rows_is_refused():
    table("train.csv", "a,label", *["x,1"] * 100, "\0,1")
    with pytest.raises(InputError, match="holds NUL bytes"):
        records({"a": "categorical", "label": "label"})


def test_parquet_on_s3_gives_the_records_of_a_local_file(bucket):
    pq.write_table(pa.table({"a": list(map(str, range(900))), "label": [0, 1] * 450}), "t.parquet", row_group_size=200)
    with open("t.parquet", "rb") as file:
        remote = put(f"{bucket}/t.parquet", file.read())
    columns = {"a": "categorical", "label": "label"}
    expected = records(columns, train="t.parquet").outputs
    assert records(columns, train=remote, output="remote", subset_mb=0.001).outputs == expected


def test_a_draft_lists_the_columns_that_could_be_the_label_and_ignores_a_row_counter():
    draft = cli(
        "recipe", table("a.csv", "fraud,ride_id,weekend", *(f"{n % 2},{n + 7},{n // 60}" for n in range(100)))
    ).out
    assert 'with two values: ["fraud", "weekend"]' in draft
    assert "  ride_id: ignored" in draft


def test_likely_slips_in_a_recipe_are_warned_of_and_filled_numbers_counted():
    table("train.csv", "a|b,", "c,1", "d,")
    columns = {"tags": {"role": "multi", "length": 2, "separator": ";"}, "n": "dense"}
    report = records(columns)
    assert [text[:24] for text in report.warnings] == ["The recipe has no column", 'No cell of column "tags"']
    assert report.counts == {"missing_numbers_filled": 2}
    assert len(records(columns | {"tags": {"role": "multi", "length": 2}}, output="other").warnings) == 1
    assert "Write recipe=recipe.yaml" in cli("records", "recipe.yaml").err
