import numpy as np

from feedmill.checkpoints import examination
from feedmill.checkpoints.config import DiffConfig
from support.files import put


def diff(test="test", golden="golden", **settings):
    return examination.diff(DiffConfig.parse({"test": test, "golden": golden} | settings))


def int64(*numbers):
    return np.array(numbers, "<i8").tobytes()


def table_files(keys, size_first=False, **slots):
    """A table's files by path. Without slots, a key's row is [key, key / 2]."""
    slots = slots or {"embedding": [[key, key / 2] for key in keys]}
    arrays = {"key": np.array(keys, "<i8")} | {name: np.array(rows, "<f4") for name, rows in slots.items()}
    files = {}
    for name, array in arrays.items():
        files[f"{name}/slice.data"] = array.tobytes()
        shape = (array.itemsize, *array.shape) if size_first else (*array.shape, array.itemsize)
        files[f"{name}/slice.attribute"] = int64(*shape)
    return files


def write_table(folder, keys, size_first=False, **slots):
    for path, data in table_files(keys, size_first, **slots).items():
        put(f"{folder}/{path}", data)


def codes(report):
    return [problem["code"] for problem in report["problems"]]
