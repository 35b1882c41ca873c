"""Running `records` without Prefect, and reading its output with TensorFlow's own parser."""

import json

import numpy as np

from feedmill import storage
from feedmill.planning import complete_subset
from feedmill.publishing import Publisher
from feedmill.records import load_feature_map
from feedmill.records.config import RecordsConfig
from feedmill.records.plan import check_output, plan_scan, plan_writing
from feedmill.records.publish import publish_records
from feedmill.rejects import collect_within_limits
from support.files import put


def records(columns=None, options=None, **settings):
    """The flow's steps as plain calls. With `columns`, the recipe is written first."""
    if columns:
        settings["recipe"] = put("recipe.yaml", json.dumps({"columns": columns} | (options or {})).encode())
    config = RecordsConfig.parse({"train": "train.csv", "output": "out", "workers": 1} | settings).resolved()
    with Publisher(config.target, "records") as publisher:
        check_output(scan := plan_scan(config))
        work = scan.work
        results = (complete_subset(work.stage, subset, scan.build, work.may_reuse) for subset in work.subsets)
        plan = plan_writing(scan, collect_within_limits(work, results, config))
        written = [unit.complete(plan.stage, plan.form, plan.execution.threads, config.force) for unit in plan.units]
        return publish_records(plan, written, publisher)[0]


def table(path, *lines):
    return put(path, "".join(f"{line}\n" for line in lines).encode())


def record_files(folder="out"):
    folders = [storage.absolute(f"{folder}/{split}") for split in ("train", "test")]
    files = [file.uri for each in folders for file in storage.list_folder(each).files if file.uri.endswith(".tfrecord")]
    return {"/".join(uri.split("/")[-2:]): storage.read_bytes(uri) for uri in files}


def parse(paths, compression=""):
    """Each feature as a matrix with a row for each record."""
    import tensorflow as tf

    features = {}
    for payload in tf.data.TFRecordDataset(list(map(str, paths)), compression).as_numpy_iterator():
        for name, feature in tf.train.Example.FromString(payload).features.feature.items():
            kind = feature.WhichOneof("kind")
            values = np.array(getattr(feature, kind).value, "<f4" if kind == "float_list" else "<i8")
            features.setdefault(name, []).append(values)
    return {name: np.array(rows) for name, rows in features.items()}


def read(feature="sparse_feature", split="train", folder="out", compression=""):
    files = storage.list_folder(storage.absolute(f"{folder}/{split}")).files
    return parse([file.uri for file in files if file.uri.endswith(".tfrecord")], compression)[feature].tolist()


def ids(column, folder="out"):
    entries = load_feature_map(folder).entries[column]
    return dict(zip(entries["value"].to_pylist(), entries["id"].to_pylist(), strict=True))
