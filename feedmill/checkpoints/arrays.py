"""The parts that are whole arrays: dense variables, batches and losses. Nothing is unpickled."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError
from typing import Any

import numpy as np

from feedmill.checkpoints.config import Closeness, DiffConfig, Part
from feedmill.checkpoints.differences import ROUNDING, is_close, strict_number, widened
from feedmill.checkpoints.dumps import Dump, Step, read_json
from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.errors import first_line, import_extra
from feedmill.core.storage import FileInfo

Arrays = dict[str, Callable[[], Array]]
"""By name. Each is loaded when it is needed."""
Files = dict[str, FileInfo]


def _with_rank(name: str, rank: int, ranks: list[int]) -> str:
    return name if len(ranks) == 1 else f"{name}@rank{rank}"


def find_files(dump: Dump, part: Part, step: Step, ranks: list[int], found: Findings) -> Files:
    """A part's files, by the name of what each holds."""
    step = dump.own_step if step is None else step
    if part == "dense":
        files = dump.dense_files(step)
        shards = [name for file in files[1:] if (name := re.search(r"\.data-\d+-of-(\d+)$", file.uri))]
        if not shards or len(shards) < int(shards[0][1]):
            absent = f"{dump.path} has no dense checkpoint{'' if step is None else f' of step {step}'}"
            what = f"{files[0].uri} lacks a data file" if files else absent
            found.problem("missing_file" if files else "not_found", f"{what}.")
        return {storage.name(file.uri): file for file in files}
    by_name: Files = {}
    for rank in ranks:
        loss = dump.losses().get(rank) if part == "loss" else None
        if loss and isinstance(losses := read_json(loss.uri), dict) and str(step) in losses:
            by_name[_with_rank("loss", rank, ranks)] = loss
        elif part == "batch" and (features := dump.batches().get((rank, step or 0))):
            of_others = (name for other in ranks for name in dump.batches().get((other, step or 0), ()))
            for feature in sorted(set(of_others) - features.keys()):
                message = f"{dump.path} has the feature {feature} of step {step}, but not on rank {rank}."
                found.problem("missing_file", message)
            by_name |= {_with_rank(name, rank, ranks): file for name, file in features.items()}
        else:
            found.problem("not_found", f"{dump.path} has no {part} of step {step} on rank {rank}.", rank=rank)
    return by_name


def _load_batch(file: FileInfo) -> Array:
    data = io.BytesIO(storage.read_bytes(file.uri))
    try:
        array = np.lib.format.read_array(data, allow_pickle=False)
    except (ValueError, EOFError, MemoryError, OverflowError, TypeError, SyntaxError, TokenError) as error:
        code = "short_data" if "EOF:" in str(error) or isinstance(error, MemoryError) else "bad_file"
        raise UnreadableError(code, file.uri, f"no whole array without pickles ({first_line(error)})") from error
    if data.read(1):
        raise UnreadableError("long_data", file.uri, "more bytes follow the array")
    return array


def _load_loss(file: FileInfo, step: Step) -> Array:
    try:
        return np.array(read_json(file.uri)[str(step)], np.float64)
    except (ValueError, TypeError, LookupError) as error:
        raise UnreadableError("bad_file", file.uri, f"the loss of step {step} is no number") from error


@contextmanager
def _open_dense(files: Files) -> Iterator[Arrays]:
    tf, index = import_extra("tensorflow", "tensorflow", "parts=[dense]"), next(iter(files.values())).uri

    def guarded(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            is_short = isinstance(error, tf.errors.OutOfRangeError | IndexError)
            raise UnreadableError("short_data" if is_short else "bad_file", index, first_line(error)) from error

    # TensorFlow reads only local files, and takes some characters of a path as a pattern.
    with TemporaryDirectory(prefix="feedmill-") as folder:
        for name, file in files.items():
            local = Path(folder, "model" + name.removeprefix(storage.name(index).removesuffix(".index")))
            if storage.is_local(file.uri):
                local.symlink_to(file.uri)
            else:
                with local.open("wb") as copy:
                    copy.writelines(storage.read_blocks(file.uri))
        reader = guarded(lambda: tf.train.load_checkpoint(f"{folder}/model"))

        def load(name: str) -> Array:
            value = guarded(lambda: reader.get_tensor(name))
            return np.asarray(value, object if isinstance(value, bytes) else None)

        yield {name: partial(load, name) for name in sorted(reader.get_variable_to_shape_map())}


@contextmanager
def _open(part: Part, files: Files, step: Step) -> Iterator[Arrays]:
    if part == "dense":
        with _open_dense(files) as arrays:
            yield arrays
    else:
        yield {
            name: partial(_load_loss, f, step) if part == "loss" else partial(_load_batch, f)
            for name, f in files.items()
        }


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name  # bfloat16 has a kind of its own


def _health(array: Array) -> dict[str, Any]:
    values = widened(array) if _is_float(array) else np.zeros(0)
    return {
        "shape": list(array.shape),
        "nan": int(np.isnan(values).sum()),
        "inf": int(np.isinf(values).sum()),
        "max_magnitude": float(np.abs(values[np.isfinite(values)]).max(initial=0)),
    }


def _compare(test: Array, golden: Array, closeness: Closeness) -> dict[str, Any]:
    forms = [f"{'text' if each.dtype.kind in 'SU' else each.dtype.name}{list(each.shape)}" for each in (test, golden)]
    facts: dict[str, Any] = {"form_test": forms[0], "form_golden": forms[1]}
    if forms[0] != forms[1]:
        return facts
    is_mismatch = weights = np.asarray(test != golden)
    if _is_float(test):
        facts["type"] = test.dtype.name if test.dtype.name in ROUNDING else "float32"
        test, golden = widened(test), widened(golden)
        is_finite, is_mismatch = np.isfinite(test) & np.isfinite(golden), ~is_close(test, golden, closeness)
        gaps = np.abs(np.where(is_finite, test, 0) - np.where(is_finite, golden, 0))
        beyond, weights = (
            gaps - closeness.rtol * np.abs(np.where(is_finite, golden, 0)),
            np.where(is_mismatch, gaps, -1),
        )
        facts |= {
            "max_abs_diff": strict_number(float(gaps.max(initial=0))),
            "least_atol": None if (is_mismatch & ~is_finite).any() else strict_number(float(beyond.max(initial=0))),
            "not_finite": int((~is_finite).sum()),
            "inf_test": int(np.isinf(test).sum()),
            "elements_beyond_rounding": int((is_mismatch & ~is_close(test, golden, ROUNDING[facts["type"]])).sum()),
        }
    facts |= {"elements_compared": test.size, "elements_mismatched": int(is_mismatch.sum()), "index": None}
    if facts["elements_mismatched"]:
        at = np.unravel_index(np.argmax(weights), test.shape)
        values = [each.item(at) for each in (test, golden)]
        shown = [strict_number(value) if isinstance(value, float) else f"{value!r:.200}" for value in values]
        facts |= {"index": list(map(int, at)), "test": shown[0], "golden": shown[1]}
    return facts


@dataclass(frozen=True)
class PartCheck:
    part: Part
    files: dict[str, Files]
    """By side."""
    steps: dict[str, Step]
    config: DiffConfig

    def _examine(self, sides: dict[str, Arrays]) -> dict[str, Any]:
        test, golden = sides["test"], sides.get("golden")
        if golden is None:
            return {"arrays": {name: _health(load()) for name, load in test.items()}}
        arrays = {
            name: _compare(load(), golden[name](), self.config.closeness(name.partition("@rank")[0]))
            for name, load in test.items()
            if name in golden
        }
        return {
            "arrays": arrays,
            "only_in_test": sorted(test.keys() - golden),
            "only_in_golden": sorted(golden.keys() - test),
        }

    def run(self, threads: int) -> dict[str, Any]:
        try:
            with ExitStack() as stack:
                opened = {side: _open(self.part, files, self.steps[side]) for side, files in self.files.items()}
                return self._examine({side: stack.enter_context(arrays) for side, arrays in opened.items()})
        except UnreadableError as error:
            side = "test" if any(file.uri == error.uri for file in self.files["test"].values()) else "golden"
            return {"problem": {"code": error.code, "side": side, "message": str(error)}}
