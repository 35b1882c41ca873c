"""Features by name, shared tables, fitted numbers, and the three ways to get them."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedmill
from feedmill.core.errors import ConfigError, InputError
from feedmill.records import load_dataset, load_feature_map, load_transform
from support import cli
from support.records import ids, record_files, records, table

BY_NAME = {"layout": "columns"}
HISTORY = {
    "user": {"role": "passthrough"},
    "item": {"role": "categorical", "key": "integer"},
    "history": {"role": "multi", "table": "item", "length": 3, "keep": "last"},
    "city": "categorical",
    "click": "label",
}


def loaded(split="train", folder="out"):
    return next(load_dataset(folder, split).batch(10**6).as_numpy_iterator())


def as_lists(features):
    return {name: values.tolist() for name, values in features.items()}


@pytest.fixture
def history():
    table("train.csv", ",".join(HISTORY), f"{2**63 - 1},7,5|6|07|8,Lyon,1", "-3,8,,Oslo,0", "4,9,7,Lyon,0")
    return records(HISTORY, BY_NAME)


def test_a_history_shares_its_ids_with_the_item_and_keeps_its_end(history):
    assert as_lists(loaded()) == {
        "user": [2**63 - 1, -3, 4],
        "item": [2, 3, 4],
        "history": [[5, 2, 3], [0, 0, 0], [2, 0, 0]],
        "city": [2, 3, 2],
        "click": [1, 0, 0],
    }
    assert history.feature_map.table_sizes == {"item": 6, "city": 4}
    assert (history.features["history"].table, history.counts) == ("item", {"truncated_cells": 1})
    feature_map = load_feature_map("out")
    assert [feature_map.id_of("history", cell) for cell in ("07", "5", "")] == [2, 1, 0]
    assert [feature_map.value_of(n, "history")[1] for n in range(3)] == ["<padding>", "<unknown>", "7"]
    with pytest.raises(ConfigError, match="Give value_of the column"):
        feature_map.value_of(2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (HISTORY | {"history": HISTORY["history"] | {"key": "hex"}}, "table item differ in key"),
        (HISTORY | {"item": {"role": "dense", "buckets": 3}}, "name of a column with buckets"),
        ({"x": {"role": "dense", "standardize": True, "quantiles": 4}}, "choose one"),
        ({"x": {"role": "dense", "length": 2, "buckets": 4}}, "vector cannot"),
        ({"x": {"role": "passthrough", "optional": True}}, "give the fill"),
        ({"x": {"role": "passthrough", "fill": 2**63 - 1}}, "15 digits"),
        (HISTORY | {"item": {"role": "categorical", "table": "items"}}, "the column item has the table items"),
        ({"x": {"role": "label", "type": "text"}}, "passthrough"),
        ({"label": "passthrough"}, "cannot be called label"),
    ],
)
def test_a_recipe_that_contradicts_itself_is_refused(columns, message):
    with pytest.raises(ConfigError, match=message):
        records(columns)


def test_fitted_figures_leave_out_missing_numbers_and_then_stay():
    columns = {"x": {"role": "dense", "standardize": True}, "q": {"role": "dense", "quantiles": 4, "fill": 3}}
    numbers = [1772323200 + at for at in range(8)]
    table("train.csv", "x,q", *(f"{x},{q}" for x, q in zip(numbers, [0, 0, 0, 0, 1, 2, 3, 4], strict=True)), ",")
    assert records(columns, BY_NAME).feature_map.table_sizes == {"q": 3}
    expected = (np.array(numbers) - np.mean(numbers)) / np.std(numbers)
    assert as_lists(loaded()) == {"x": [*expected.astype("f4").tolist(), 0], "q": [0, 0, 0, 0, 1, 1, 2, 2, 2]}
    records(columns, BY_NAME, train=table("later.csv", "x,q", f"{numbers[0]},9"))
    assert as_lists(loaded()) == {"x": [expected.astype("f4")[0]], "q": [2]}


def test_a_sample_for_fitting_does_not_depend_on_subsets(monkeypatch):
    monkeypatch.setattr("feedmill.records.fitting.MOST_SAMPLED_ROWS", 50)
    columns = {"x": {"role": "dense", "standardize": True}, "q": {"role": "dense", "quantiles": 5}}
    table("train.csv", "x,q", *(f"{at**2 if at % 7 else ''},{at}" for at in range(600)))
    records(columns), records(columns, output="cut", subset_mb=0.001)
    assert record_files() == record_files("cut")
    assert np.bincount(loaded()["sparse_feature"][:, 0]) == pytest.approx([120] * 5, abs=60)


@pytest.mark.parametrize(("separator", "cell"), [("|", "1|2.5"), (",", '"[1, 2.5]"'), (" ", "[ 1.   2.5]")])
def test_a_vector_as_pandas_writes_it(separator, cell):
    columns = {"v": {"role": "dense", "length": 2, "separator": separator, "fill": -1}, "y": "label"}
    table("train.csv", "v,y", f"{cell},1", ",0", "[],0", "3,1", f'"x{separator}1",1')
    assert records(columns, BY_NAME, max_malformed=2).rows.dropped == {"malformed": 2}
    assert loaded()["v"].tolist() == [[1, 2.5], [-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("separator", "kind"), [(",", list), (" ", np.array), (",", lambda cell: list(np.array(cell)))]
)
@pytest.mark.parametrize("values", [[5, 6, 7], ["a", "b", "c"]])
def test_a_history_as_pandas_writes_it(separator, kind, values):
    pd.DataFrame({"item": values, "h": [kind(values), kind(values[2:]), kind([])]}).to_csv("train.csv", index=False)
    columns = {"item": "categorical", "h": {"role": "multi", "table": "item", "length": 3, "separator": separator}}
    records(columns, BY_NAME)
    assert loaded()["h"].tolist() == [[2, 3, 4], [4, 0, 0], [0, 0, 0]]
    pd.DataFrame({"item": [5], "h": [kind(["a, b"])]}).to_csv("train.csv", index=False)
    with pytest.raises(InputError, match="cannot be split"):
        records(columns, BY_NAME)


def test_float32_cells_get_the_buckets_and_markers_of_their_decimals():
    prices, columns = (
        [0.99, 4.99, 9.99, 19.99, 49.9, -999.9],
        {"p": {"role": "dense", "quantiles": 5, "missing": ["-999.9"], "fill": 10}},
    )
    records(columns, BY_NAME, train=table("train.csv", "p", *prices))
    assert (
        load_transform("out")({"p": np.float32(prices)})["p"].tolist() == loaded()["p"].tolist() == [0, 1, 2, 3, 4, 2]
    )


def test_a_vector_that_is_all_nan_is_missing_and_a_list_of_lists_is_refused():
    columns = {"v": {"role": "dense", "length": 2}}
    pd.DataFrame({"v": [np.nan]}).to_parquet("train.parquet"), records(columns, BY_NAME, train="train.parquet")
    transform = load_transform("out")
    assert (loaded()["v"].tolist(), transform({"v": np.ones((1, 2))})["v"].tolist()) == ([[0, 0]], [[1, 1]])
    for batch, message in [({"v": [[[1, 2]]]}, "flat list"), ({"v": "12"}, "list of cells"), ([{"v": 1}], "DataFrame")]:
        with pytest.raises(InputError, match=message):
            transform(batch)


def test_scoring_never_replaces_training_records():
    table("train.csv", "u", "a"), records({"u": "categorical"}, map_history="history")
    with pytest.raises(ConfigError, match="would remove the records"):
        records({"u": "categorical"}, train=[], test=table("new.csv", "u", "b"), feature_map="history")


def test_a_hexadecimal_value_cannot_become_a_marker():
    table("train.csv", "u", "ff"), records({"u": {"role": "categorical", "key": "hex"}})
    with pytest.raises(ConfigError, match="'ff' is a value"):
        records({"u": {"role": "categorical", "key": "hex", "missing": ["ff"]}})


@pytest.mark.parametrize("values", [("web", "app"), ("x" * 70 + "1" + "x" * 70, "x" * 70 + "2" + "x" * 70)])
def test_shares_of_files_with_one_value_each_and_of_long_values_are_compared(values):
    def night(day, *counts):
        files = [
            table(f"{day}-{n}.csv", "site,row", *[f"{value},{day}"] * n)
            for value, n in zip(values, counts, strict=True)
        ]
        records({"site": "categorical"}, train=files, max_shift=0.1)

    night(1, 90, 10), night(2, 88, 12)
    with pytest.raises(InputError, match=r"shifted by 0\.78"):
        night(3, 10, 90)


def test_what_cannot_be_passed_through_exactly_is_malformed():
    columns = {"n": "passthrough", "t": {"role": "passthrough", "type": "text"}}
    for row, message in [(",a", "set fill"), ("1.5,a", "not a whole number"), (f"1,{'é' * 257}", "512 bytes")]:
        with pytest.raises(InputError, match=message):
            records(columns, train=table("train.csv", "n,t", row))


ALL_KINDS = {
    "item": {"role": "categorical", "key": "integer", "min_count": 2, "hash_buckets": 3},
    "history": {"role": "multi", "table": "item", "length": 3, "keep": "last"},
    "tags": {"role": "multi", "length": 2, "truncate": True},
    "ad": {"role": "categorical", "key": "hex"},
    "price": {"role": "dense", "shift": 1, "log": True, "missing": ["-1"]},
    "score": {"role": "dense", "standardize": True},
    "age": {"role": "dense", "quantiles": 4},
    "hour": {"role": "dense", "buckets": 3},
    "vector": {"role": "dense", "length": 2, "standardize": True},
    "user": {"role": "passthrough", "fill": -1},
    "weight": {"role": "passthrough", "type": "float32"},
    "request": {"role": "passthrough", "type": "text"},
    "label": "label",
}


def random_rows(rng, count, items):
    def sometimes(value):
        return None if rng.random() < 0.15 else value

    return [
        {
            "item": sometimes(rng.randrange(items)),
            "history": sometimes([rng.randrange(items) for _ in range(rng.randrange(6))]),
            "tags": rng.choices(["a", "é", "NA"], k=rng.randrange(4)),
            "ad": f"{rng.randrange(items):x}",
            "price": sometimes(rng.choice([-1, 0, rng.random() * 99])),
            "score": sometimes(rng.gauss(1e9, 5)),
            "age": sometimes(rng.randrange(90)),
            "hour": rng.randrange(24),
            "vector": sometimes([rng.random(), rng.gauss(0, 9)]),
            "user": sometimes(rng.randrange(-(2**63), 2**63)),
            "weight": rng.random(),
            "request": sometimes("é" * rng.choice([1, 63, 64, 200])),
            "label": rng.randrange(2),
        }
        for _ in range(count)
    ]


def as_cell(value):
    return "|".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


@pytest.mark.parametrize("seed", range(8))
def test_the_transform_tfrecords_and_parquet_agree(seed, monkeypatch):
    monkeypatch.setattr("feedmill.records.shards.BATCH_VALUES", 300)
    rng, options = random.Random(seed), BY_NAME if seed % 2 else {}
    rows = {"train": random_rows(rng, 60, 20), "valid": random_rows(rng, 24, 40)}
    for split, own in rows.items():
        table(f"{split}.csv", ",".join(ALL_KINDS), *(",".join(map(as_cell, row.values())) for row in own))
        pq.write_table(pa.Table.from_pylist(own), f"{split}.parquet")
    one, other = ("csv", "parquet")[:: rng.choice([1, -1])]
    records(ALL_KINDS, options, train=f"train.{one}", valid=f"valid.{one}", rows_per_record=rng.choice([1, 3]))
    settings = {"output": "torch", "output_format": "parquet", "rows_per_file": 25, "workers": 2}
    records(ALL_KINDS, options, train=f"train.{other}", valid=f"valid.{other}", **settings)
    transform = load_transform("out")
    for split in rows:
        expected, stored = loaded(split), pq.read_table(f"torch/{split}")
        texts = stored["request"].cast(pa.binary())
        assert stored.to_pydict() | {"request": texts.to_pylist()} == as_lists(expected)
        frame = pd.read_csv(f"{split}.csv", dtype=str, keep_default_na=False)
        for batch in (
            frame,
            pq.read_table(f"{split}.parquet"),
            pd.read_parquet(f"{split}.parquet", dtype_backend="pyarrow"),
        ):
            found = transform(batch)
            assert as_lists(found) == as_lists(expected)
            assert [found[name].dtype for name in found] == [expected[name].dtype for name in found]
        assert as_lists(transform(frame[7:8])) == {name: each[7:8].tolist() for name, each in expected.items()}
        assert [each.shape for each in transform(frame[:0]).values()] == [expected[name][:0].shape for name in found]


def test_the_transform_needs_no_label_and_names_a_bad_cell(history):
    transform, batch = load_transform("out"), {"user": [1], "Item": [99], "history": [[8, 7]], "city": ["Oslo"]}
    assert as_lists(transform(batch)) == {"user": [1], "item": [1], "history": [[3, 2, 0]], "city": [3]}
    with pytest.raises(InputError, match="""row 0: column "user" is 'x'"""):
        transform(batch | {"user": ["x"]})
    with pytest.raises(InputError, match="rounds its ids"):
        transform(batch | {"user": [2.0**60]})
    with pytest.raises(InputError, match='no column "user"'):
        transform({name: cells for name, cells in batch.items() if name != "user"})
    records({"city": "categorical"}, {"reserve_unknown": False}, output="strict")
    with pytest.raises(InputError, match=r"""row 1: column "city" is 'Rome', which has no id"""):
        load_transform("strict")({"city": ["Oslo", "Rome"]})


def test_tables_without_labels_are_scored_from_the_command_line(history, prefect):
    table("new.csv", "user,item,history,city", "11,9,99|8,Rome")
    before, words = record_files(), ["records", "recipe=recipe.yaml", "test=new.csv", "feature_map=out"]
    assert cli(*words, "output=scored").status == 0
    assert as_lists(loaded("test", "scored")) == {"user": [11], "item": [4], "history": [[1, 3, 0]], "city": [1]}
    assert (cli(*words, "output=out").status, record_files()) == (2, before)


def test_a_file_in_valid_and_test_is_a_leak(history):
    table("other.csv", ",".join(HISTORY), "1,7,,Lyon,1")
    with pytest.raises(InputError, match="in both valid and test"):
        records(HISTORY, BY_NAME, valid="other.csv", test="other.csv")


def test_another_format_replaces_the_files_and_keeps_the_ids(history):
    before = ids("item")
    records(HISTORY, BY_NAME, output_format="parquet")
    assert ([path.name for path in Path("out/train").iterdir()], ids("item")) == (["train.csv.parquet"], before)
    assert feedmill.verify("out").status == "ok"
    with pytest.raises(InputError, match="holds Parquet"):
        loaded()


def test_older_files_lack_a_new_column_only_if_the_recipe_says_so():
    old, new = table("1.csv", "a,y", "p,1"), table("2.csv", "a,b,n,y", "q,r,5,0")
    records({"a": "categorical", "y": "label"}, BY_NAME, train=old)
    columns = {"a": "categorical", "b": "categorical", "n": {"role": "dense", "fill": 2}, "y": "label"}
    with pytest.raises(InputError, match="optional lets older files lack"):
        records(columns, BY_NAME, train=[old, new])
    columns |= {"b": {"role": "categorical", "optional": True}, "n": columns["n"] | {"optional": True}}
    with pytest.raises(ConfigError, match='frozen, and lacks what column "b"'):
        records(columns, BY_NAME, train=[old, new], map_mode="frozen")
    records(columns, BY_NAME, train=[old, new, table("3.csv", "q,0")])
    assert as_lists(loaded()) == {"a": [2, 3, 3], "b": [2, 3, 2], "n": [2, 5, 2], "y": [1, 0, 0]}
    assert records(columns, BY_NAME, train=old).warnings[0] == 'No file has the optional column "b".'


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (HISTORY, {}, "in their layout"),
        (HISTORY | {"history": {"role": "multi", "length": 3, "keep": "last"}}, BY_NAME, "in the table of"),
        (HISTORY | {"history": HISTORY["history"] | {"keep": "first"}}, BY_NAME, "another keep"),
        ({"user": "categorical"}, BY_NAME, "another role"),
        ({"other": {"role": "categorical", "optional": True}, "click": "label"}, BY_NAME, "in every column"),
    ],
)
def test_a_change_that_would_move_ids_is_refused(history, columns, options, message):
    with pytest.raises(ConfigError, match=message):
        records(columns, options)


def test_more_hash_buckets_would_move_hashed_values_and_so_need_consent():
    table("train.csv", "u", *"aab")
    for count in (0, 4):
        records({"u": {"role": "categorical", "min_count": 2, "hash_buckets": count}})
    assert loaded()["sparse_feature"][:, 0].tolist() == [1, 1, load_feature_map("out").id_of("u", "b")]
    assert load_feature_map("out").id_of("u", "b") in range(2, 6)
    more = {"u": {"role": "categorical", "min_count": 2, "hash_buckets": 8}}
    with pytest.raises(ConfigError, match="another number of ids for unknown values"):
        records(more)
    assert records(more, accept_drift="u").feature_map.table_size == 14


def test_a_map_from_before_a_change_of_the_recipe_is_noticed():
    table("train.csv", "u,x", "a,1", "a,2"), records({"u": "categorical"}, map_history="history")
    older = Path("history/feature_map.parquet").read_bytes()
    columns = {"u": "categorical", "x": {"role": "dense", "standardize": True}}
    records(columns, map_history="history")
    Path("history/feature_map.parquet").write_bytes(older)
    with pytest.raises(InputError, match="records a version"):
        records(columns, map_history="history", output="next")


CHOICES = {
    "item": {"role": "categorical"},
    "seen": {"role": "multi", "table": "item", "length": 2, "keep": "last", "may_be_single": True},
    "city": {"role": "categorical", "min_count": 2},
    "shop": {"role": "categorical", "slot_size": 40},
    "age": {"role": "dense", "quantiles": 3},
    "cost": {"role": "dense", "standardize": True},
}


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_recipe_changes_and_nights_moves_an_id(seed):
    rng, options = random.Random(seed), BY_NAME if seed % 2 else {}
    columns, given, owners = {"anchor": {"role": "categorical"}}, {}, {}
    settings = {"map_history": "history"} if seed % 4 > 1 else {}
    for night in range(10):
        name = rng.choice(list(CHOICES))
        if name in columns and name in ("city", "shop") and "hash_buckets" not in columns[name]:
            columns[name] = CHOICES[name] | {"hash_buckets": 3}
        elif name in columns and "hash_buckets" not in columns[name]:
            del columns[name]
        else:
            columns.setdefault(name, CHOICES[name])
        columns = dict(rng.sample(list(columns.items()), len(columns)))
        rows = [{name: str(rng.randrange(night * 3 + 4)) for name in ["anchor", *CHOICES]} for _ in range(15)]
        table("train.csv", ",".join(rows[0]), *(",".join(row.values()) for row in rows))
        settings |= {"output": f"out{night if 'map_history' in settings else ''}"}
        report = records(columns, options, output_format="parquet", **settings)
        stored, feature_map = (
            pq.read_table(f"{settings['output']}/train").to_pydict(),
            load_feature_map(settings["output"]),
        )
        for feature, described in report.features.items():
            places = [name for name in described.columns for _ in range(columns[name].get("length", 1))]
            for row, values in zip(rows, np.reshape(stored[feature], (15, -1)).tolist(), strict=True):
                for name in described.columns:
                    owner, value, number = columns[name].get("table", name), row[name], values[places.index(name)]
                    is_own = name in ("age", "cost") or value in feature_map.entries[owner]["value"].to_pylist()
                    if is_own or (owner, value) in given:
                        assert given.setdefault((owner, value), number) == number
                    if name != "cost":
                        meaning = owner, value if is_own and name != "age" else None
                        assert owners.setdefault((described.table, number), meaning) == meaning
                        assert number < report.feature_map.table_sizes.get(owner, report.feature_map.table_size)
    assert json.loads(Path(settings["output"], "records.manifest.json").read_text())["feature_map"]["mode"] == "extend"
