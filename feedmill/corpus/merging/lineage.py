"""What datasets were merged from. A dataset is known by its content, so a link, a move or a copy does not hide it."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.hashing import hash_blocks
from feedmill.core.publish.outputs import Output, outputs_in
from feedmill.core.report.manifest import DamagedRecordError
from feedmill.corpus.megatron.names import SUFFIXES, parse_dataset
from feedmill.corpus.report import Ingredient, MergeReport


def real_prefix(prefix: str) -> str:
    return storage.real(f"{prefix}.bin").removesuffix(".bin")


@dataclass(frozen=True)
class Merged:
    """A merge's dataset, as its manifest describes it."""

    dataset: Ingredient
    ingredients: list[Ingredient]
    places: list[set[str]]
    """Where each ingredient lay, and where it lies if it has moved along with the manifest."""


def merged_datasets(output: Output) -> Iterator[Merged]:
    if not (manifest := output.read_manifest()) or manifest.job != "merge":
        return
    report = MergeReport.model_validate(manifest.model_dump())
    files = {file.path: (file.size_bytes, file.fingerprint) for file in report.inputs}
    files |= {file.path: (file.size_bytes, file.sha256 or "") for file in report.outputs}

    def described(key: str, prefix: str) -> Ingredient:
        sizes, hashes = zip(*(files[key + suffix] for suffix in SUFFIXES), strict=True)
        return Ingredient(prefix=prefix, sizes=sizes, hashes=hashes)

    def places(prefix: str) -> set[str]:
        with storage.starting_from(output.folder):
            moved = storage.absolute("./" + posixpath.relpath(f"/{prefix}", f"/{report.folder}"))
        is_on_one_storage = storage.is_s3(prefix) == storage.is_s3(report.folder)
        return {real_prefix(each) for each in ([prefix, moved] if is_on_one_storage else [prefix])}

    for name, members in report.groups.items():
        ingredients = [*(described(prefix, prefix) for prefix in members), *report.inherited.get(name, [])]
        yield Merged(described(name, output.uri(name)), ingredients, [places(prefix) for prefix in members])


def _tells_rows_apart(dataset: Ingredient) -> bool:
    """Different samples can have the same masks or the same short answers."""
    return bool(dataset.sizes[0]) and (not (parsed := parse_dataset(dataset.prefix)) or parsed[1].endswith("input_ids"))


class Lineage:
    """Of some datasets, from the manifests beside them. A file is hashed only if its sizes are those of another."""

    def __init__(self, prefixes: list[str], own: Output) -> None:
        found = storage.stat_many(prefix + suffix for prefix in prefixes for suffix in SUFFIXES)
        self._sizes = {
            prefix: tuple(found[prefix + suffix].size_bytes for suffix in SUFFIXES)
            for prefix in prefixes
            if all(prefix + suffix in found for suffix in SUFFIXES)
        }
        self._hashes: dict[str, str] = {}
        merges = list(merged_datasets(own))
        for folder in sorted({storage.parent(real_prefix(prefix)) for prefix in prefixes}):
            for output in outputs_in(folder):
                with suppress(DamagedRecordError):  # the merge refuses it, if it describes an input
                    merges += merged_datasets(output)
        self._by_place = {real_prefix(merge.dataset.prefix): merge for merge in merges}
        self._by_size: dict[object, list[Merged]] = defaultdict(list)
        for merge in self._by_place.values():
            self._by_size[merge.dataset.sizes].append(merge)

    def _hash(self, uri: str) -> str:
        if uri not in self._hashes:
            self._hashes[uri] = hash_blocks(storage.read_blocks(uri), hashlib.sha256())
        return self._hashes[uri]

    def has_content_of(self, prefix: str, other: Ingredient) -> bool:
        index_first = zip(reversed(SUFFIXES), reversed(other.hashes), strict=True)
        return self._sizes.get(prefix) == other.sizes and all(self._hash(prefix + s) == h for s, h in index_first)

    def merges_behind(self, prefix: str) -> list[Merged]:
        """A copy is known by its content. So is the only input of a merge, which is no merge for that."""
        if named := self._by_place.get(real_prefix(prefix)):
            return [named]
        as_large = self._by_size[self._sizes.get(prefix)]
        alike = (merge for merge in as_large if self.has_content_of(prefix, merge.dataset))
        return [merge for merge in alike if not any(real_prefix(prefix) in places for places in merge.places)]

    def ingredients_of(self, prefix: str) -> list[Ingredient]:
        return list(dict.fromkeys(each for merge in self.merges_behind(prefix) for each in merge.ingredients))

    def overlaps(self, prefixes: list[str]) -> Iterator[tuple[str, str]]:
        """Pairs that are one file under two names, or of which the first is a merge that holds some of the second."""
        by_place, by_size = dict[str, str](), defaultdict(list)
        for prefix in prefixes:
            by_size[self._sizes.get(prefix)].append(prefix)
            if (twin := by_place.setdefault(real_prefix(prefix), prefix)) != prefix:
                yield twin, prefix
        holders: dict[tuple[str, str], str] = {}
        for prefix in prefixes:
            places = (place for merge in self.merges_behind(prefix) for each in merge.places for place in sorted(each))
            others = [by_place[place] for place in places if place in by_place]
            for each in (each for each in self.ingredients_of(prefix) if _tells_rows_apart(each)):
                others += [other for other in by_size[each.sizes] if self.has_content_of(other, each)]
                others.append(holders.setdefault(each.hashes, prefix))
            yield from ((prefix, other) for other in others if other != prefix)
