"""Removing the parts that no blend names any more. In doubt, a part stays."""

import json
import re
from collections.abc import Iterable

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.ownership import listed_files
from feedmill.core.reading.listing import walk
from feedmill.corpus.megatron import names

_OUR_NAMES = re.compile(rf"({names.PART_NAME})\.(bin|idx)|[0-9a-f]{{32}}\.part")
_NAMES_PARTS = re.compile(r"\.(blend|manifest|journal)\b")
# A part is known by the hash in its name, which no move or copy of its folder changes.
_PART_HASH = re.compile(rf"-([0-9a-f]{{{names.PART_HASH_LETTERS}}})\b")


def part_hashes(texts: Iterable[str]) -> set[str]:
    return {found for text in texts for found in _PART_HASH.findall(text)}


def prune_shared_parts(folder: str, users_folder: str) -> None:
    """Keep those that a blend, manifest or journal in `users_folder` names, even that of a renamed night."""
    if not storage.list_folder(folder).files:
        return
    needed: set[str] = set()
    for uri in (file.uri for file in walk(users_folder)):
        if storage.is_link(uri) and not storage.stat(uri):
            raise InputError(f"{uri} leads nowhere, so it is unknown which parts it needs. Mend or remove it.")
        if _NAMES_PARTS.search(storage.name(uri)):
            text = storage.read_bytes(uri).decode(errors="replace")
            try:
                json.loads(text if uri.endswith(".json") else "0")
            except ValueError as error:
                raise InputError(f"{uri} is damaged, so it is unknown which parts it needs. Remove it.") from error
            needed |= part_hashes([text])
    remove_other_parts(folder, needed)


def remove_other_parts(folder: str, needed: set[str]) -> None:
    """Also those of failed runs. Only the holder of the lock on all that uses this folder may."""
    if storage.is_link(folder):  # other outputs may lead there too
        return
    for file in reversed(storage.list_folder(folder).files):  # so each index goes before its data
        ours = _OUR_NAMES.fullmatch(storage.name(file.uri))
        if ours and (ours[1] or "")[-names.PART_HASH_LETTERS :] not in needed:
            storage.remove(file.uri)
    storage.abandon_uploads(f"{folder}/")
    storage.remove_folder_if_empty(folder)


def published_parts(output: Output) -> set[str]:
    """The hashes of the parts that a trainer may now be reading."""
    blends = (
        storage.read_if_present(output.prefix + suffix) for suffix in (names.PER_SPLIT_SUFFIX, names.DATA_PATH_SUFFIX)
    )
    texts = [*(file.path for file in listed_files(output)), *(data.decode(errors="replace") for data in blends if data)]
    return part_hashes(texts)


def prune_own_parts(output: Output, needed: set[str]) -> None:
    """A copy of an older blend that lies beside the output keeps its parts too."""
    folder = output.prefix + names.PARTS_SUFFIX
    listing = storage.list_folder(output.folder)
    if folder in listing.folders:
        blends = [file.uri for file in listing.files if ".blend" in storage.name(file.uri)]
        texts = (data.decode(errors="replace") for data in map(storage.read_if_present, blends) if data)
        remove_other_parts(folder, needed | part_hashes(texts))
