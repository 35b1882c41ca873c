"""Which format a place holds, going by the names of its files. A place is a folder, a file or a TensorFlow prefix."""

import re
from dataclasses import dataclass
from typing import Literal

from feedmill.core import storage
from feedmill.core.storage import FileInfo, Listing

Format = Literal["RecSDK", "DynamicEmb", "torch.distributed", "TFRA", "safetensors", "TensorFlow", "unknown"]

DYNAMIC_EMB = re.compile(
    r"(?P<table>.+?)_emb_(?P<part>keys|values|opt_values)\.rank_(?P<rank>\d+)\.world_size_(?P<ranks>\d+)"
)
TFRA = re.compile(
    r"(?P<table>.+)_mht_(?P<shard>\d+)of(?P<shards>\d+)(_rank(?P<rank>\d+)_size(?P<ranks>\d+))?-(?P<part>keys|values)"
)
_TFRA_FOLDERS = ("TFRADynamicEmbedding", "variables/TFRADynamicEmbedding")
METADATA, INDEX = ".metadata", ".index"
_FOREIGN = re.compile(
    r".+\.(pth?|bin|ckpt|h5|hdf5|keras|npy|npz|pkl|gguf|onnx|pdparams|msgpack|parquet|tar|zip)|_CHECKPOINT_METADATA"
)
_NAMES: dict[Format, re.Pattern[str]] = {
    "torch.distributed": re.compile(r"\.metadata|.+\.distcp"),
    "safetensors": re.compile(r"[^.].*\.safetensors(\.index\.json)?"),
    "TFRA": TFRA,
    "DynamicEmb": re.compile(rf"{DYNAMIC_EMB.pattern}|.+_opt_args\.json"),
}


@dataclass(frozen=True)
class Recognised:
    format: Format
    files: list[FileInfo]


class Listings:
    """One look at storage. Each folder is listed once."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}

    def list_folder(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = storage.list_folder(folder)
        return self._listings[folder]

    def list_ahead(self, folder: str) -> None:
        """For a caller that will go through all the folders below this one."""
        if storage.is_s3(folder):
            self._listings = storage.list_tree(folder) | self._listings

    def files_below(self, folder: str) -> list[FileInfo]:
        listing = self.list_folder(folder)
        return listing.files + [file for below in listing.folders for file in self.files_below(below)]

    def named(self, pattern: re.Pattern[str], *folders: str) -> list[FileInfo]:
        files = (file for folder in folders for file in self.list_folder(folder).files)
        return [file for file in files if pattern.fullmatch(storage.name(file.uri))]

    def with_data_files(self, index: FileInfo) -> list[FileInfo]:
        """A TensorFlow checkpoint's `.index`, then its data files."""
        start = index.uri.removesuffix(INDEX) + ".data-"
        return [index, *(file for file in self.list_folder(storage.parent(start)).files if file.uri.startswith(start))]

    def recognise_file(self, place: str) -> Recognised | None:
        listing = self.list_folder(place)
        if listing.files or listing.folders or not (file := storage.stat(place + INDEX) or storage.stat(place)):
            return None
        if file.uri.endswith(INDEX):
            return Recognised("TensorFlow", self.with_data_files(file))
        return Recognised("safetensors" if file.uri.endswith(".safetensors") else "unknown", [file])

    def recognise_directly(self, folder: str) -> Recognised | None:
        """By the files that mark a folder as one checkpoint, whatever else lies in it."""
        for name, pattern in _NAMES.items():
            below = (storage.join(folder, each) for each in _TFRA_FOLDERS if name == "TFRA")
            if files := self.named(pattern, folder, *below):
                return Recognised(name, files)
        return None

    def indexes_in(self, folder: str) -> list[FileInfo]:
        """A SavedModel has its own in `variables`."""
        folders = [folder, *(uri for uri in self.list_folder(folder).folders if storage.name(uri) == "variables")]
        return self.named(re.compile(r"[^.].*\.index"), *folders)

    def is_known_checkpoint(self, place: str) -> bool:
        return (found := self.recognise(place)) is not None and found.format != "unknown"

    def recognise(self, place: str) -> Recognised | None:
        if found := self.recognise_file(place) or self.recognise_directly(place):
            return found
        below = self.list_folder(place).folders
        if files := self.named(_NAMES["DynamicEmb"], *below):  # a folder for each module
            return Recognised("DynamicEmb", files)
        if len(indexes := self.indexes_in(place)) == 1:
            return Recognised("TensorFlow", self.with_data_files(indexes[0]))
        return Recognised("unknown", files) if (files := indexes or self.named(_FOREIGN, place, *below)) else None
