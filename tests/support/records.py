"""Running `records` without Prefect, and reading its output with TensorFlow's own parser."""

import json

import numpy as np

from feedmill.core import storage
from feedmill.records import load_feature_map
from support.files import put
from support.inline import run_job


def records(columns=None, options=None, **settings):
    """With `columns`, the recipe is written first."""
    if columns:
        settings["recipe"] = put("recipe.yaml", json.dumps({"columns": columns} | (options or {})).encode())
    return run_job("records", **{"train": "train.csv", "output": "out", "workers": 1} | settings)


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
