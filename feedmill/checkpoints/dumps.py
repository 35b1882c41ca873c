"""A dump's folders: which steps it has, and where each step's files lie."""

import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.storage import FileInfo, Listing

MODELS, BATCHES, LOSSES, INFO = "02dump_model", "01dump_dataset", "03dump_loss", "dump_info.json"
SAVES = "model_index.json"
CHECKPOINT_NAME = re.compile(r"(?P<delta>delta-)?sparse-(?P<name>.+?)(-(?P<step>\d+))?")
_DENSE_NAME = re.compile(r".+?(-(?P<step>\d+))?\.index")
_BATCH_NAME = re.compile(r"data_rank_(\d+)_batch_(\d+)_(.+)\.npy")
_LOSS_NAME = re.compile(r"(\d+)_rank_loss\.json")

Step = int | None


def _step_of(name: re.Match[str]) -> Step:
    return None if name["step"] is None else int(name["step"])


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


class Dump:
    """One look at a path. Each folder is listed once."""

    def __init__(self, path: str) -> None:
        self.path, self._listings = path, dict[str, Listing]()
        self._own_name = CHECKPOINT_NAME.fullmatch(storage.name(path))

    def list_folder(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = storage.list_folder(folder)
        return self._listings[folder]

    @cached_property
    def is_checkpoint_folder(self) -> bool:
        listing = self.list_folder(self.path)
        names = {storage.name(uri) for uri in (*listing.folders, *(file.uri for file in listing.files))}
        if names & {MODELS, BATCHES, LOSSES, INFO}:
            return False
        holds_steps = any(CHECKPOINT_NAME.fullmatch(name) or _DENSE_NAME.fullmatch(name) for name in names)
        return not holds_steps or bool(self._own_name and self._own_name["step"])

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
        info = read_json(storage.join(self.root, INFO))
        return info if isinstance(info, dict) else {}

    @property
    def task_config(self) -> dict[str, Any]:
        return config if isinstance(config := self.info.get("task_config"), dict) else {}

    @property
    def rank_count(self) -> int | None:
        return count if isinstance(count := self.task_config.get("global_rank_size"), int) and count > 0 else None

    @property
    def own_step(self) -> Step:
        return _step_of(self._own_name) if self.is_checkpoint_folder and self._own_name else None

    def checkpoints(self) -> list[tuple[Step, str]]:
        folders = (uri for folder in self._model_folders for uri in self.list_folder(folder).folders)
        return [(_step_of(name), uri) for uri in folders if (name := CHECKPOINT_NAME.fullmatch(storage.name(uri)))]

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

    def files_below(self, folder: str) -> list[FileInfo]:
        listing = self.list_folder(folder)
        return listing.files + [file for below in listing.folders for file in self.files_below(below)]

    def checkpoint_folder(self, step: Step) -> str | None:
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
        if self.is_checkpoint_folder and self._own_name and len(found) > 1:
            found = [file for file in found if storage.name(file.uri).startswith(f"{self._own_name['name']}-")]
        if len(found) > 1:
            raise ConfigError(
                f"Both {found[0].uri} and {found[1].uri} are step {step}. Name the checkpoint folder itself."
            )
        if not found:
            return []
        start = found[0].uri.removesuffix("index") + "data-"
        return found + [file for file in self.list_folder(storage.parent(start)).files if file.uri.startswith(start)]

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
