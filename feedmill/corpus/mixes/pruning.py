"""Removing the parts that no blend names any more. In doubt, a part stays."""

import json
import re
from collections.abc import Iterable

from feedmill.core import storage
from feedmill.core.publish.outputs import PARTS_SUFFIX, Output
from feedmill.core.publish.ownership import listed_files
from feedmill.core.report.manifest import DamagedRecordError
from feedmill.corpus.megatron.keys import PART_HASH_LETTERS, PART_NAME
from feedmill.corpus.mixes.blend import DATA_PATH_SUFFIX, PER_SPLIT_SUFFIX

_OUR_NAMES = re.compile(rf"({PART_NAME})\.(bin|idx)|[0-9a-f]{{32}}\.part")
# A part is known by the hash in its name, which no move or copy of its folder changes.
_PART_HASH = re.compile(rf"-([0-9a-f]{{{PART_HASH_LETTERS}}})\b")


def part_hashes(texts: Iterable[str]) -> set[str]:
    return {found for text in texts for found in _PART_HASH.findall(text)}


def parts_named_in(uris: Iterable[str]) -> set[str]:
    """The hashes of the parts that these blends, manifests or journals name."""
    hashes: set[str] = set()
    for uri in uris:
        text = storage.read_bytes(uri).decode(errors="replace")
        try:
            json.loads(text if uri.endswith(".json") else "0")
        except ValueError as error:
            raise DamagedRecordError(f"{uri} is damaged, so it is unknown which parts it needs. Remove it.") from error
        hashes |= part_hashes([text])
    return hashes


def remove_other_parts(folder: str, needed: set[str]) -> None:
    """Also those of failed runs. Only the holder of the lock on all that uses this folder may."""
    if storage.is_link(folder):  # other outputs may lead there too
        return
    for file in reversed(storage.list_folder(folder).files):  # so each index goes before its data
        if (ours := _OUR_NAMES.fullmatch(storage.name(file.uri))) and (ours[1] or "")[
            -PART_HASH_LETTERS:
        ] not in needed:
            storage.remove(file.uri)
    storage.abandon_uploads(f"{folder}/")
    storage.remove_folder_if_empty(folder)


def published_parts(output: Output) -> set[str]:
    """The hashes of the parts that a trainer may now be reading."""
    blends = (storage.read_if_present(output.prefix + suffix) for suffix in (PER_SPLIT_SUFFIX, DATA_PATH_SUFFIX))
    texts = [*(file.path for file in listed_files(output)), *(data.decode(errors="replace") for data in blends if data)]
    return part_hashes(texts)


def prune_own_parts(output: Output, needed: set[str]) -> None:
    """A copy of an older blend that lies beside the output keeps its parts too."""
    folder = output.prefix + PARTS_SUFFIX
    listing = storage.list_folder(output.folder)
    if folder in listing.folders:
        blends = [file.uri for file in listing.files if ".blend" in storage.name(file.uri)]
        texts = (data.decode(errors="replace") for data in map(storage.read_if_present, blends) if data)
        remove_other_parts(folder, needed | part_hashes(texts))
