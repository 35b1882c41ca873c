"""Ids stay put."""

import os
import random
import shutil
from contextlib import nullcontext
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pytest

from feedmill.core.errors import ConfigError, InputError
from feedmill.records import load_feature_map
from support.records import ids, read, record_files, records, table

TWO = {"a": "categorical", "b": "categorical"}
NO_UNKNOWN = {"reserve_unknown": False}


def night(*rows, columns=TWO, options=None, **settings):
    table("train.csv", *(",".join(row) for row in rows))
    return records(columns, {"header": False} | (options or {}), **settings).feature_map


def test_new_values_come_after_the_table_so_that_no_column_moves():
    assert night("ax", "ax", "by", options=NO_UNKNOWN).mode == "fit"
    report = night("cz", "ax", "by", options=NO_UNKNOWN)
    assert (ids("a"), ids("b")) == ({"a": 0, "b": 1, "c": 4}, {"x": 2, "y": 3, "z": 5})
    assert (report.mode, report.new_ids, report.table_size) == ("extend", 2, 6)
    assert read() == [[4, 5], [0, 2], [1, 3]]
    before = Path("out/feature_map.parquet").read_bytes()
    assert night("cz", "ax", "by", options=NO_UNKNOWN, force=True).new_ids == 0
    assert Path("out/feature_map.parquet").read_bytes() == before


def test_a_value_seen_only_in_test_or_too_rarely_gets_the_reserved_id():
    columns = {"a": {"role": "categorical", "min_count": 2}, "b": "categorical"}
    report = night("ax", "ax", "bx", columns=columns, test=table("test.csv", "a,new", "b,x"))
    assert (read(), read(split="test")) == ([[1, 3], [1, 3], [0, 3]], [[1, 2], [0, 3]])
    assert report.cells_without_own_id == {"a": 2, "b": 1}


def test_the_map_leads_back_from_every_id_and_has_counts():
    table("train.csv", "a,0", "a,4", '"",4')
    records({"c": "categorical", "n": {"role": "dense", "buckets": 2}})
    feature_map = load_feature_map("out")
    assert [feature_map.value_of(number)[1] for number in range(6)] == [
        "<unknown>",
        "a",
        None,
        "<from -inf to 2>",
        "<from 2 to 4>",
        "<from 4 to inf>",
    ]
    assert (feature_map.id_of("c", "a"), feature_map.id_of("c", "other")) == (1, 0)
    assert feature_map.entries["c"]["count"].to_pylist() == [2, 1]


def test_a_frozen_map_adds_nothing():
    night("ax")
    assert night("ay", map_mode="frozen", feature_map="out", output="other").new_ids == 0
    assert read(folder="other") == [[1, 2]]
    night("ax", options=NO_UNKNOWN, output="strict")
    with pytest.raises(InputError, match="line 2: column \"b\" is 'y', which has no id"):
        night("ax", "ay", options=NO_UNKNOWN, output="strict", map_mode="frozen")


def test_bucket_edges_stay():
    columns = {"n": {"role": "dense", "buckets": 4}}
    night("0", "4", "8", columns=columns)
    night("4", "9", "2", columns=columns)
    assert read() == [[2], [4], [1]]


def test_a_fixed_slot_takes_new_values_until_it_is_full():
    columns = {
        "a": {"role": "categorical", "slot_size": 3},
        "b": {"role": "categorical", "slot_size": 3, "hash_buckets": 2},
    }
    night("ax", "ay", "ay", columns=columns)
    assert night("bz", columns=columns).table_size == 6
    assert (ids("a"), ids("b")) == ({"a": 1, "b": 2}, {"y": 5})
    assert read()[0][1] in (3, 4)
    with pytest.raises(InputError, match="too many for its slot_size"):
        night("cz", columns=columns)


def test_past_max_ids_new_values_share_counted_buckets_and_stay_there():
    night("ax", options=NO_UNKNOWN, max_ids=200)
    rows = [(f"v{number}", "x") for number in range(300)]
    report = night(*rows, options=NO_UNKNOWN, max_ids=200)
    assert (report.table_size, report.new_ids, report.cells_without_own_id) == (200, 196, {"a": 104})
    assert {row[0] for row in read()[196:]} == {198, 199}
    before = ids("a")
    night(("late", "x"), *rows, options=NO_UNKNOWN, max_ids=300)
    assert ids("a") == before | {"late": 200}
    with pytest.raises(ConfigError, match="already has 201 ids"):
        night("ax", options=NO_UNKNOWN, max_ids=100)


def test_another_recipes_map_is_refused_unless_a_new_fit_is_asked_for():
    night("ax")
    other = {"a": "categorical", "c": "categorical"}
    with pytest.raises(ConfigError, match='Column "c" has another place in sparse_feature'):
        night("ax", columns=other)
    assert night("ax", columns=other, map_mode="fit").mode == "fit"


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_lost_map_is_never_quietly_replaced(harm):
    night("ax")
    harm("out/feature_map.parquet")
    with pytest.raises(InputError, match="Restore it"):
        night("by")


def test_naming_the_same_base_map_every_night_moves_no_id():
    night("ax", output="base")
    night("bx", feature_map="base")
    before = ids("a")
    night("cx", "bx", feature_map="base/feature_map.parquet")
    assert ids("a").items() > before.items()
    night("zx", output="base")
    with pytest.raises(ConfigError, match="they would be lost"):
        night("ax", feature_map="base")


def test_a_map_is_reused_only_from_the_output_or_on_request():
    night("ax", work_dir="work", output="one/out")
    assert night("by", work_dir="work", output="two/out").mode == "fit"
    with pytest.raises(InputError, match="is missing"):
        night("ax", map_mode="extend")


@pytest.mark.parametrize("seed", range(4))
def test_over_many_nights_no_id_moves_or_is_shared(seed, monkeypatch):
    monkeypatch.setattr("feedmill.records.counting.LEAST_KEYS_AT_ONCE", 3)
    rng, known = random.Random(seed), {}
    for day in range(5):
        rows = [[f"v{rng.randrange(10 + 10 * day)}" for _ in TWO] for _ in range(40)]
        report = night(*rows, subset_mb=rng.choice([64, 0.00005]), workers=2)
        for row, numbers in zip(rows, read(), strict=True):
            for cell, number in zip(enumerate(row), numbers, strict=True):
                assert known.setdefault(cell, number) == number
        assert len(set(known.values())) == len(known) == report.table_size - 2
    assert len(record_files()) == 1


def test_a_value_cannot_become_a_missing_marker():
    night(("NA", "x"))
    night(("NA", "x"), options={"missing": ["null"]})
    with pytest.raises(ConfigError, match="'NA' is a value of column"):
        night(("NA", "x"), options={"missing": ["NA"]})


@pytest.mark.parametrize("name", ["feature_map.parquet", "records.rejects.jsonl"])
def test_a_file_of_ours_by_name_only_is_not_replaced(name):
    table(f"out/{name}", "mine")
    with pytest.raises(ConfigError, match="did not write this"):
        night("ax", map_mode="fit")


def test_an_older_map_that_is_copied_back_is_refused_with_both_versions():
    night("ax")
    old = Path("out/feature_map.parquet").read_bytes()
    night("ax", "by")
    new = Path(shutil.copy("out/feature_map.parquet", "newest.parquet")).read_bytes()
    Path("out/feature_map.parquet").write_bytes(old)
    versions = ".*".join(f"{count} values .SHA-256 {sha256(data).hexdigest()}" for count, data in ((2, old), (4, new)))
    with pytest.raises(InputError, match=versions):
        night("cz")
    night("cz", feature_map="newest.parquet")
    assert ids("a") == {"a": 1, "b": 4, "c": 6}


@pytest.mark.parametrize("restored", ["the manifest too", "a fork", "another map is named", "a history"])
def test_a_map_that_lacks_ids_in_use_is_refused_however_it_came(restored):
    settings = {"map_history": "history"} if restored == "a history" else {}
    night("ax", **settings), shutil.copytree("out", "backup"), night("by", **settings)
    if restored == "a fork":
        night("qr", "st", output="backup")
    if restored == "the manifest too":
        shutil.copy("backup/records.manifest.json", "out")
    shutil.copy("backup/feature_map.parquet", settings.get("map_history", "out"))
    if restored == "another map is named":
        os.remove("out/feature_map.parquet")
        settings["feature_map"] = "backup"
    with pytest.raises(InputError, match="would be given out again"):
        night("cz", **settings, output="next" if restored == "a history" else "out")


def test_a_newer_map_may_be_copied_into_an_output():
    night("ax"), night("by", output="other", feature_map="out"), shutil.copy("other/feature_map.parquet", "out")
    night("cz")
    assert ids("a") == {"a": 1, "b": 4, "c": 6}


def test_a_map_is_read_with_work_in_proportion_to_its_columns():
    def allocations(count):
        columns = {f"c{number}": "categorical" for number in range(count)}
        night(["x"] * count, columns=columns, output=f"out{count}")
        before = pa.default_memory_pool().num_allocations()
        assert ids(f"c{count - 1}", f"out{count}") == {"x": 2 * count - 1}
        return pa.default_memory_pool().num_allocations() - before

    assert allocations(160) < 6 * allocations(40)


def test_an_emptied_output_is_made_again_only_with_the_same_ids():
    night("bx", "cx")
    for is_same in (True, False):
        os.remove("out/feature_map.parquet"), os.remove("out/records.manifest.json")
        with nullcontext() if is_same else pytest.raises(InputError, match="There is no feature map"):
            night(*["ax"] * (not is_same), "bx", "cx")
    assert night("ax", "bx", map_mode="fit").mode == "fit"
