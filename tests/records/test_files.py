"""How rows become files, what a rerun touches, and what is published."""

import itertools
import os
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError, NotReadyError
from feedmill.core.publish.publisher import Publisher
from feedmill.records import load_dataset, load_feature_map
from feedmill.records.config import output_at
from support import cli, settle
from support.corpus import read_rejects
from support.files import put
from support.records import read, record_files, records, table

COLUMNS = {"y": "label", "c": "categorical", "n": "dense"}


def day(path, start, end):
    return table(path, *(f"{number},v{number % 7},{number / 4}" for number in range(start, end)))


def labels(**options):
    return [label for record in read("label", **options) for label in record]


def test_records_and_files_never_span_inputs_and_left_over_rows_are_listed():
    (
        day("data/a", 0, 14),
        day("data/b", 20, 23),
        day("data/c", 30, 38),
        put("data/_SUCCESS", b""),
        put("data/empty", b""),
    )
    report = records(COLUMNS, train="data", rows_per_record=4, rows_per_file=5)
    assert [(file.path, file.records) for file in report.files] == [
        ("train/a.00000.tfrecord", 2),
        ("train/a.00001.tfrecord", 1),
        ("train/c.00000.tfrecord", 2),
    ]
    assert labels() == [*range(12), *range(30, 38)]
    assert report.rows.model_dump() == {"read": 25, "written": 20, "dropped": {"left_over": 5}}
    assert [(entry["source"][-1], entry["line"]) for entry in read_rejects("out/records")] == [
        ("a", 13),
        ("a", 14),
        ("b", 1),
        ("b", 2),
        ("b", 3),
    ]


def test_too_few_rows_for_the_record_size_fail():
    with pytest.raises(InputError, match="none has the 4 rows of one record"):
        records(COLUMNS, train=day("a", 0, 3), rows_per_record=4)
    with pytest.raises(InputError, match="476 of 1,500 rows would be left over"):
        records(COLUMNS, train=day("a", 0, 1500), rows_per_record=1024)


@pytest.mark.parametrize(
    "paths", [["d/day_1", "d/day_10", "d/day_2"], ["1/part", "2/part"], ["z.csv", "a.csv", "a"], ["a", "a-b"]]
)
def test_name_order_is_row_order(paths):
    records(COLUMNS, train=[day(path, number, number + 1) for number, path in enumerate(paths)])
    assert labels() == list(range(len(paths)))


@pytest.mark.parametrize(
    "settings", [{}, {"gzip": True}, {"shuffle": True, "seed": 5}, {"shuffle": True, "gzip": True}], ids=str
)
def test_bytes_depend_on_neither_subsets_nor_workers(settings, monkeypatch):
    monkeypatch.setattr("feedmill.records.shards.BATCH_VALUES", 20)
    settings |= {"train": [day("a", 0, 100), day("b", 100, 160)], "rows_per_record": 3, "rows_per_file": 40}
    records(COLUMNS, **settings)
    records(COLUMNS, **settings, output="other", subset_mb=0.0001, workers=2)
    assert record_files() == record_files("other")
    compression = "GZIP" if settings.get("gzip") else ""
    found = labels(compression=compression)
    assert (sorted(found[:99]), sorted(found[99:])) == (list(range(99)), list(range(100, 160)))
    assert (found == sorted(found)) != settings.get("shuffle", False)
    assert [n for record in read("dense_feature", compression=compression) for n in record] == [n / 4 for n in found]


def test_another_seed_gives_another_order():
    orders = []
    for seed in (1, 2):
        records(COLUMNS, train=day("a", 0, 50), shuffle=True, seed=seed)
        orders.append(labels())
    assert orders[0] != orders[1]


def test_a_new_day_leaves_the_earlier_days_files_alone(root, prefect):
    records(COLUMNS, train=day("a", 0, 1), output="unused")
    words = ["records", "recipe=recipe.yaml", f"train={root}/data", f"output={root}/out", "--json"]
    day(f"{root}/data/day_2", 0, 3)
    cli(*words)
    assert cli(*words).json["pieces"] == {"total": 1, "reused": 1}
    for task in ("scan_subset", "build_feature_map", "write_tfrecords", "publish_records"):
        assert prefect.states(task, 1) == ["Cached"]
    earlier = f"{root}/out/train/day_2.tfrecord"

    def written_at():
        return storage.stat(earlier).version if storage.is_s3(root) else os.stat(earlier).st_mtime_ns

    before = written_at()
    day(f"{root}/data/day_10", 3, 9)
    report = cli(*words).json
    assert (report["subsets"]["reused"], report["pieces"]["reused"], report["feature_map"]["new_ids"]) == (1, 1, 4)
    assert prefect.states("write_tfrecords", 2) == ["Cached", "Completed"]
    assert written_at() == before
    assert cli("verify", f"{root}/out").status == 0
    assert [int(row["label"][0]) for row in load_dataset(f"{root}/out")] == [*range(3, 9), 0, 1, 2]


def test_processes_give_the_same_bytes(prefect):
    records(COLUMNS, train=day("a", 0, 50))
    assert cli("records", "recipe=recipe.yaml", "train=a", "output=other", "runner=processes", "workers=1").status == 0
    assert record_files("other") == record_files()


def test_an_earlier_day_is_written_again_when_its_ids_change():
    columns = {"c": {"role": "categorical", "min_count": 2}}
    table("data/1", "rare", "usual", "usual"), table("data/2", "usual")
    records(columns, train="data")
    table("data/3", "rare")
    assert records(columns, train="data").pieces.reused == 1
    assert read() == [[2], [1], [1], [1], [2]]


def test_nothing_that_is_not_ours_is_removed_not_even_inputs_in_the_output(root):
    theirs = [put(f"{root}/notes.txt", b"mine"), put(f"{root}/test/notes.txt", b"mine"), day(f"{root}/train/a", 0, 6)]
    records(COLUMNS, train=f"{root}/train", test=day(f"{root}/test/b", 6, 9), output=root, rows_per_file=2)
    records(COLUMNS, train=f"{root}/train", output=root)
    assert list(record_files(root)) == ["train/a.tfrecord"]
    assert all(map(storage.stat, theirs))
    put(f"{root}/train/old.tfrecord", b"")
    with pytest.raises(ConfigError, match=r"old\.tfrecord: feedmill did not write this"):
        records(COLUMNS, train=theirs[2], output=root)
    assert "old.tfrecord is not in the manifest" in cli("verify", root).out


def test_a_failed_run_keeps_the_output_and_a_damaged_file_is_repaired():
    records(COLUMNS, train=day("a", 0, 6))
    before = record_files()
    with pytest.raises(InputError):
        records(COLUMNS, train=table("bad", "x,y,z"))
    assert record_files() == before
    settle()
    os.truncate("out/train/a.tfrecord", len(before["train/a.tfrecord"]) // 2)  # between two records
    assert "but the manifest says" in cli("verify", "out/train/a.tfrecord").out
    with pytest.raises(InputError, match="another size"):
        load_dataset("out")
    records(COLUMNS, train="a")
    assert record_files() == before


def test_a_rerun_reads_no_file_of_records(monkeypatch):
    records(COLUMNS, train=day("a", 0, 6))
    records(COLUMNS, train=["a", day("b", 6, 9)])
    monkeypatch.setattr("feedmill.core.work.receipts.hash_blocks", None)
    assert records(COLUMNS, train=["a", "b"]).pieces.reused == 2


def test_outputs_share_no_file_with_a_work_folder_that_lies_elsewhere():
    for night in ("1", "2"):
        report = records(COLUMNS, train=day("a", 0, 6), output=f"{night}/out", work_dir="work")
    assert report.pieces.reused == 1
    assert record_files("1/out") == record_files("2/out")
    assert [os.stat(f"{night}/out/train/a.tfrecord").st_nlink for night in "12"] == [1, 1]


def test_an_edit_that_keeps_size_and_time_is_repaired():
    records(COLUMNS, train=day("a", 0, 6))
    before, status = record_files(), os.stat(path := "out/train/a.tfrecord")
    settle()
    with open(path, "r+b") as file:
        file.write(b"\xff")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert records(COLUMNS, train="a").pieces.reused == 1  # its work file is unharmed
    assert record_files() == before


def test_s3_copies_large_records_on_the_server(bucket, s3):
    records(COLUMNS, train=day("a", 0, 70_000))
    s3.reset()
    records(COLUMNS, train="a", output=bucket)
    assert 0 < s3.fetched_bytes() < len(record_files()["train/a.tfrecord"]) / 2
    assert record_files(bucket) == record_files()
    assert cli("verify", bucket).status == 0


def test_more_small_files_than_requests_at_once_give_the_same_records_on_s3(bucket):
    days = [day(f"d{number:02}", 3 * number, 3 * number + 3 + number % 2) for number in range(20)]
    records(COLUMNS, train=days), records(COLUMNS, train=days, output=bucket, workers=2)
    assert len(record_files()) == len(days)
    assert record_files(bucket) == record_files()


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_shows_a_whole_set_or_none_and_always_a_map(monkeypatch):
    old_days, new_days = [day("a", 0, 2), day("b", 2, 4)], ["a", day("c", 4, 7), day("d", 7, 8)]
    records(COLUMNS, train=old_days, output="old"), records(COLUMNS, train=new_days, feature_map="old", output="new")
    for step in itertools.count():
        records(COLUMNS, train=old_days, map_mode="fit")
        steps = itertools.count()

        def mortal(action, steps=steps, step=step):
            def act(*arguments):
                if "/.feedmill/records/encoded" not in arguments[0] and next(steps) >= step:
                    raise Killed
                return action(*arguments)

            return act

        with monkeypatch.context() as patch:
            for name in ("commit", "remove", "rename", "remove_local_tree"):
                patch.setattr(storage, name, mortal(getattr(storage, name)))
            try:
                records(COLUMNS, train=new_days)
                break
            except Killed:
                pass
        seen, table_size = record_files(), load_feature_map("out").layout.table_size
        assert (seen, table_size) in [(record_files("old"), 5), (record_files("new"), 8), ({}, 5), ({}, 8)]
        if Path("out/records.journal.json").exists():
            with pytest.raises(NotReadyError, match="half published"):
                load_dataset("out")
        Publisher(output_at(os.path.abspath("out")), "records").release()
        assert record_files() in (record_files("old"), record_files("new"))
        assert cli("verify", "out").status == 0
    assert step > 15


def test_the_loader_gives_rows_whatever_the_record_size_and_compression():
    records(COLUMNS, train=day("a", 0, 2), test=day("b", 1, 5), rows_per_record=2, gzip=True)
    dataset = load_dataset("out", "test")
    assert {name: values.tolist() for name, values in next(dataset.batch(9).as_numpy_iterator()).items()} == {
        "dense_feature": [[0.25], [0.5], [0.75], [1]],
        "label": [[1], [2], [3], [4]],
        "sparse_feature": [[2], [0], [0], [0]],
    }
    assert len(dataset) == 4
