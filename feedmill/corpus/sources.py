"""Finding a corpus's files, also those of a hub dataset or a `save_to_disk` folder."""

import json
from collections.abc import Collection

from feedmill.core import storage
from feedmill.core.errors import InputError, NotReadyError, first_line
from feedmill.core.reading.choosing import Chooser, Inputs
from feedmill.core.storage import FileInfo

HUB_SCHEME = "hf://"


def find_corpus(locations: list[str], chooser: Chooser, split: str | None, hub_config: str | None) -> Inputs:
    """Without `split`, a dataset gives all its splits but `train`, or that if it has no other."""

    def listed_files(location: str) -> list[FileInfo] | None:
        is_hub = location.startswith(HUB_SCHEME)
        uris = _download_from_hub(location, split, hub_config) if is_hub else _saved_dataset_files(location, split)
        return None if uris is None else _existing(uris)

    return chooser.choose(locations, listed_files)


def _existing(uris: list[str]) -> list[FileInfo]:
    found = storage.stat_many(uris)
    if missing := [uri for uri in uris if uri not in found]:
        raise InputError(f"{missing[0]} is missing from its dataset. Save or copy the dataset again.")
    return [found[uri] for uri in uris]


def _choose_splits(location: str, split: str | None, splits: Collection[str]) -> list[str]:
    if split is None:
        return [each for each in splits if each != "train"] or list(splits)
    if split not in splits:
        raise InputError(f"{location} has no split {split}. Set dataset_split to one of: {', '.join(splits)}.")
    return [split]


def _saved_dataset_files(folder: str, split: str | None) -> list[str] | None:
    """The Arrow files that `datasets` lists. Its cache files lie beside them, and are not part of the data."""
    names = {storage.name(file.uri) for file in storage.list_folder(folder).files}
    parts = [folder]
    try:
        if "dataset_dict.json" in names:
            splits = json.loads(storage.read_bytes(storage.join(folder, "dataset_dict.json")))["splits"]
            parts = [storage.join(folder, each) for each in _choose_splits(folder, split, splits)]
        elif not {"state.json", "dataset_info.json"} <= names:
            return None
        states = {part: json.loads(storage.read_bytes(storage.join(part, "state.json"))) for part in parts}
        return [storage.join(part, file["filename"]) for part in parts for file in states[part]["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder}: the list of this saved dataset's files is damaged. Save it again.") from error


def _download_from_hub(location: str, split: str | None, hub_config: str | None) -> list[str]:
    """The split's own files. `datasets` only finds and fetches them, since its loaders alter values."""
    import datasets

    name, _, revision = location.removeprefix(HUB_SCHEME).removeprefix("datasets/").partition("@")
    try:
        builder = datasets.load_dataset_builder(name, hub_config, revision=revision or None)
        files = {str(key): list(uris) for key, uris in (builder.config.data_files or {}).items()}
        chosen = [uri for each in _choose_splits(location, split, files) for uri in files[each]]
        return [str(path) for path in datasets.DownloadManager().download(chosen)]
    except ConnectionError as error:
        raise NotReadyError(f"{location}: the hub is unreachable ({first_line(error)}). Try again later.") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{location}: cannot load this dataset ({first_line(error)}). Check its name, dataset_config and HF_TOKEN."
        ) from error
