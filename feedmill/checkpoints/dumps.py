"""A dump's folders: which steps it has, and where each step's files lie."""

import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from feedmill.checkpoints.recognising import INDEX, METADATA, Listings, Recognised
from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.storage import FileInfo

MODELS, BATCHES, LOSSES, INFO = "02dump_model", "01dump_dataset", "03dump_loss", "dump_info.json"
SAVES = "model_index.json"
CHECKPOINT_NAME = re.compile(r"(?P<delta>delta-)?sparse-(?P<name>.+?)(-(?P<step>\d+))?")
_DENSE_NAME = re.compile(r".+?(-(?P<step>\d+))?\.index")
_NUMBERED = re.compile(r"(?:.*(?:step|iter|iteration|epoch|ckpt|checkpoint|dump|save)[-_=]?)?([0-9]+)")
_OF_A_PREFIX = re.compile(r"(.+)\.(index|data-\d+-of-\d+)")
_BATCH_NAME = re.compile(r"data_rank_(\d+)_batch_(\d+)_(.+)\.npy")
_LOSS_NAME = re.compile(r"(\d+)_rank_loss\.json")

Step = int | None


def _step_of(name: re.Match[str]) -> Step:
    return None if name["step"] is None else int(name["step"])


def _number_of(uri: str, is_prefix: bool = False) -> Step:
    """The step in a name such as `100`, `checkpoint-100` or `global_step100`."""
    name = storage.name(uri).removesuffix(".safetensors").removesuffix(INDEX)
    found = _NUMBERED.fullmatch(name) or (re.fullmatch(r".+-(\d+)", name) if is_prefix else None)
    return int(found[1]) if found else None


def read_json(uri: str) -> Any:
    """None if the file is absent or broken, as it is while it is being written."""
    with suppress(ValueError):
        return json.loads(storage.read_if_present(uri) or b"")
    return None


def read_saves(uri: str) -> list[tuple[str, int]]:
    """The kind and step of each save that an incremental run lists; none if its list is absent or broken."""
    try:
        return [(entry["type"], int(entry["global_step"])) for entry in read_json(uri)]
    except (TypeError, LookupError, ValueError):
        return []


class Dump(Listings):
    """One look at a path."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self._own_name = path, CHECKPOINT_NAME.fullmatch(storage.name(path))

    @cached_property
    def _names(self) -> set[str]:
        listing = self.list_folder(self.path)
        return {storage.name(uri) for uri in (*listing.folders, *(file.uri for file in listing.files))}

    @cached_property
    def has_recsdk_tables(self) -> bool:
        folders = (uri for table in self.list_folder(self.path).folders for uri in self.list_folder(table).folders)
        return any(storage.name(uri) in ("key", "rank0") for uri in folders)

    @cached_property
    def _is_recsdk(self) -> bool:
        folders = map(storage.name, self.list_folder(self.path).folders)
        if self._names & {MODELS, BATCHES, LOSSES, INFO} or any(map(CHECKPOINT_NAME.fullmatch, folders)):
            return True
        return storage.name(self.path) == MODELS or self.has_recsdk_tables

    @cached_property
    def _other_steps(self) -> list[tuple[Step, str]]:
        """The numbered checkpoints of another format that the path holds: folders, files or prefixes."""
        if self._is_recsdk:
            return []
        listing = self.list_folder(self.path)
        files = [file.uri for file in listing.files if file.uri.endswith(".safetensors")]
        if len(files) > 1 and None not in (numbers := list(map(_number_of, files))) and len(set(numbers)) == len(files):
            return list(zip(numbers, files, strict=True))
        return [] if self.recognise_directly(self.path) else self._other_checkpoints

    @cached_property
    def _other_checkpoints(self) -> list[tuple[Step, str]]:
        """Its folders and prefixes, if a numbered one is a checkpoint. Other numbered ones may yet become one."""
        listing = self.list_folder(self.path)
        prefixes = {found[1] for file in listing.files if (found := _OF_A_PREFIX.fullmatch(file.uri))}
        places = [(_number_of(uri, uri in prefixes), uri) for uri in [*listing.folders, *sorted(prefixes)]]
        if not any(step is not None and self.recognise(uri) for step, uri in places):
            return []
        return [(step, uri) for step, uri in places if step is not None or self.is_known_checkpoint(uri)]

    def format_at(self, place: str) -> Recognised:
        """Of a place that `checkpoint_folder` has given. An empty one may yet become RecSDK's."""
        return (None if self._is_recsdk else self.recognise(place)) or Recognised("RecSDK", [])

    @cached_property
    def _is_other_checkpoint(self) -> bool:
        return not self._other_steps and self.format_at(self.path).format != "RecSDK"

    @cached_property
    def is_checkpoint_folder(self) -> bool:
        """Whether the path is one checkpoint, and does not hold some."""
        if self._other_steps or self._names & {MODELS, BATCHES, LOSSES, INFO}:
            return False
        holds_steps = any(CHECKPOINT_NAME.fullmatch(name) or _DENSE_NAME.fullmatch(name) for name in self._names)
        return self._is_other_checkpoint or not holds_steps or bool(self._own_name and self._own_name["step"])

    @cached_property
    def root(self) -> str:
        """Where batches, losses and `dump_info.json` lie."""
        folder = storage.parent(self.path) if self.is_checkpoint_folder and self._own_name else self.path
        return storage.parent(folder) if storage.name(folder) == MODELS else folder

    @property
    def _model_folders(self) -> list[str]:
        if self.is_checkpoint_folder:
            return [storage.parent(self.path)] if self._own_name else []
        return [self.path, storage.join(self.path, MODELS)]

    @cached_property
    def info(self) -> dict[str, Any]:
        info = None if self._is_other_checkpoint else read_json(storage.join(self.root, INFO))
        return info if isinstance(info, dict) else {}

    @property
    def task_config(self) -> dict[str, Any]:
        return config if isinstance(config := self.info.get("task_config"), dict) else {}

    @property
    def rank_count(self) -> int | None:
        return count if isinstance(count := self.task_config.get("global_rank_size"), int) and count > 0 else None

    @property
    def own_step(self) -> Step:
        if self._is_other_checkpoint:
            return _number_of(self.path, is_prefix=not self._names and self.format_at(self.path).format == "TensorFlow")
        return _step_of(self._own_name) if self.is_checkpoint_folder and self._own_name else None

    def checkpoints(self) -> list[tuple[Step, str]]:
        folders = (uri for folder in self._model_folders for uri in self.list_folder(folder).folders)
        named = [(_step_of(name), uri) for uri in folders if (name := CHECKPOINT_NAME.fullmatch(storage.name(uri)))]
        return self._other_steps or named

    def _dense_indexes(self) -> list[tuple[Step, FileInfo]]:
        files = (file for folder in self._model_folders for file in self.list_folder(folder).files)
        return [(_step_of(name), file) for file in files if (name := _DENSE_NAME.fullmatch(storage.name(file.uri)))]

    def steps(self, with_others: bool) -> set[Step]:
        """Those that were promised, and those that are there. `with_others` counts parts other than the sparse one."""
        if self.is_checkpoint_folder:
            return {self.own_step}
        promised = self.task_config.get("precision_dump_step")
        steps: set[Step] = {step for step in promised if isinstance(step, int)} if isinstance(promised, list) else set()
        steps |= {step for step, _ in self.checkpoints()}
        # A new base deletes the deltas before it, so only those since the last one must be there.
        for folder in self._model_folders:
            saves = read_saves(storage.join(folder, SAVES))
            steps |= {step for _, step in takewhile(lambda save: save[0] == "delta", reversed(saves))}
        if with_others:
            steps |= {step for step, _ in self._dense_indexes()} | {step for _, step in self.batches()}
        return steps

    def loss_steps(self) -> set[Step]:
        losses = (read_json(file.uri) for file in self.losses().values())
        return {int(step) for each in losses if isinstance(each, dict) for step in each if step.isdecimal()}

    def checkpoint_folder(self, step: Step) -> str | None:
        # A final model may lie beside the checkpoints that led to it.
        if step is not None and self._is_other_checkpoint and self.own_step is None:
            folders = self.list_folder(self.path).folders
            if numbered := {at: uri for at, uri in self._other_checkpoints if at is not None and uri in folders}:
                return numbered.get(step)
        if self.is_checkpoint_folder:
            return self.path if step is None or self.own_step in (None, step) else None
        found = [uri for number, uri in self.checkpoints() if number == step]
        found = [uri for uri in found if not storage.name(uri).startswith("delta-")] or found
        if len(found) > 1:
            raise ConfigError(f"Both {found[0]} and {found[1]} are step {step}. Name the checkpoint folder itself.")
        return found[0] if found else None

    def dense_files(self, step: Step) -> list[FileInfo]:
        """The step's `.index`, then its data files."""
        step = self.own_step if step is None else step
        found = [file for number, file in self._dense_indexes() if number == step]
        if not self._is_recsdk and (place := self.checkpoint_folder(step)) and (other := self.format_at(place)).files:
            found = other.files[:1] if other.format == "TensorFlow" else self.indexes_in(place)
        if self.is_checkpoint_folder and self._own_name and len(found) > 1:
            found = [file for file in found if storage.name(file.uri).startswith(f"{self._own_name['name']}-")]
        if len(found) > 1:
            raise ConfigError(
                f"Both {found[0].uri} and {found[1].uri} are step {step}. Name the checkpoint folder itself."
            )
        return self.with_data_files(found[0]) if found else []

    def end_signal(self, step: Step) -> FileInfo | None:
        """The file that the trainer writes last, if its format has one."""
        held = self.format_at(self.checkpoint_folder(step) or self.path)
        if held.format in ("RecSDK", "TensorFlow"):
            return next(iter(self.dense_files(step)), None)
        return next((file for file in held.files if storage.name(file.uri) == METADATA), None)

    def batches(self) -> dict[tuple[int, int], dict[str, FileInfo]]:
        """By rank and step, each feature's file."""
        found: dict[tuple[int, int], dict[str, FileInfo]] = {}
        for file in self.list_folder(storage.join(self.root, BATCHES)).files:
            if name := _BATCH_NAME.fullmatch(storage.name(file.uri)):
                found.setdefault((int(name[1]), int(name[2])), {})[name[3]] = file
        return found

    def losses(self) -> dict[int, FileInfo]:
        """By rank."""
        files = self.list_folder(storage.join(self.root, LOSSES)).files
        return {int(name[1]): file for file in files if (name := _LOSS_NAME.fullmatch(storage.name(file.uri)))}
