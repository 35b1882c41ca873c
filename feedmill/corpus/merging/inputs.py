"""Which datasets a merge joins, and into which."""

import re
from collections import Counter

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.ownership import listed_files
from feedmill.core.reading.listing import files_below
from feedmill.core.report.summaries import name_some
from feedmill.corpus.config import MergeConfig
from feedmill.corpus.handlers.splitting import VALID
from feedmill.corpus.megatron.names import (
    PART_HASH_LETTERS,
    PART_NAME,
    PER_SPLIT_SUFFIX,
    SUFFIXES,
    DatasetsOutput,
    find_datasets,
    parse_dataset,
)
from feedmill.corpus.merging.lineage import Lineage, merged_datasets, real_prefix
from feedmill.corpus.mixes.blend import datasets_in
from feedmill.corpus.report import Ingredient


def _listed(output: Output) -> set[str]:
    files = listed_files(output)
    return {real_prefix(output.uri(file.path).removesuffix(".idx")) for file in files if file.path.endswith(".idx")}


def _without_old_parts(found: list[str]) -> list[str]:
    near = DatasetsOutput.near([f"{real_prefix(prefix)}.idx" for prefix in found])
    retired = {each for output in near for each in getattr(output.read_manifest(), "retired_parts", [])}
    parts = {prefix for prefix in found if re.fullmatch(PART_NAME, prefix)}
    listed = set().union(*map(_listed, near))
    unlisted = {prefix for prefix in parts if real_prefix(prefix) not in listed}
    if strays := [prefix for prefix in unlisted if prefix[-PART_HASH_LETTERS:] not in retired]:
        raise ConfigError(
            f"{min(strays)} is a part that no manifest beside it lists, so it may repeat the documents of others. "
            "List the inputs, from a blend."
        )
    for output in near if parts else ():
        blend = storage.read_if_present(output.prefix + PER_SPLIT_SUFFIX) or b"{}"
        times = Counter(storage.name(prefix) for prefixes in datasets_in(blend).values() for prefix in prefixes)
        for prefix in (prefix for prefix in sorted(parts) if times[storage.name(prefix)] > 1):
            raise ConfigError(f"{prefix} stands more than once in its blend. List the inputs, from that blend.")
    return [prefix for prefix in found if prefix not in unlisted]


def _refuse_both_sides(members: list[str], named: set[str]) -> None:
    """Unless the validation datasets are named one by one."""
    members, named = list(map(real_prefix, members)), set(map(real_prefix, named))
    for output in DatasetsOutput.near([f"{prefix}.idx" for prefix in members]):
        if (manifest := output.read_manifest()) and getattr(manifest, "sources", None):
            pattern = re.compile(rf"[/_]{VALID}_{re.escape(manifest.config['json_keys'][0])}_[^_/]+$")
            own = _listed(output).intersection(members)
            if (valid := set(filter(pattern.search, own))).difference(named) and own - valid:
                raise ConfigError(
                    f"{min(valid)} is for validation, and would be merged with {min(own - valid)}. "
                    "Merge each side alone, by a pattern such as *_train_*, or list the inputs."
                )


def _refuse_losing_the_only_copy(config: MergeConfig, found: list[str], own: set[str]) -> None:
    """A rerun over the folder that holds the output, after a part of it was deleted there."""
    if not (replaced := own.intersection(map(real_prefix, found))):
        return
    lineage = Lineage(others := [prefix for prefix in found if real_prefix(prefix) not in own], config.target)
    for merge in (each for each in merged_datasets(config.target) if real_prefix(each.dataset.prefix) in replaced):
        for ingredient, places in zip(merge.ingredients, merge.places, strict=False):
            is_in_place = any(storage.stat(f"{place}.idx") for place in places)
            if not (is_in_place or any(lineage.has_content_of(prefix, ingredient) for prefix in others)):
                raise ConfigError(
                    f"{merge.dataset.prefix} holds the only copy of {ingredient.prefix}, and would be replaced by a "
                    "merge without it. Choose another output_prefix, or use --force."
                )


def _search(config: MergeConfig, location: str, own: set[str]) -> list[str]:
    """The datasets of a folder or pattern, without the merge's own."""
    uris = [file.uri for file in files_below(location) if file.uri.endswith(SUFFIXES)]
    # A subfolder may hold other .bin files, such as a model's.
    below = (uri for uri in uris if storage.parent(uri) == location or uri.endswith((".idx", "_document.bin")))
    found = sorted({uri.rpartition(".")[0] for uri in below}) or find_datasets(location)
    if not config.force:
        _refuse_losing_the_only_copy(config, found, own)
    found = _without_old_parts([prefix for prefix in found if real_prefix(prefix) not in own])
    if not found:
        raise InputError(f"{location}: there is no .bin or .idx file here. Check input.")
    if len({storage.parent(prefix) == location for prefix in found}) > 1:
        raise InputError(
            f"{location} holds datasets both in itself and in subfolders. Choose by a pattern: "
            f"input='{location}/*' for those that lie directly in it; input='{location}/**' for its subfolders too."
        )
    return found


def _find_inputs(config: MergeConfig, own: set[str]) -> tuple[list[str], set[str]]:
    """The datasets in order, and those of them that are named one by one."""
    prefixes, named, finder = list[str](), set[str](), dict[str, str]()
    for location in config.input:
        prefix = re.sub(r"\.(bin|idx)$", "", location) if storage.stat(location) else location
        is_named = bool(storage.stat_many(prefix + suffix for suffix in SUFFIXES))
        named |= {prefix} if is_named else set()
        for each in [prefix] if is_named else _search(config, location, own):
            if (earlier := finder.setdefault(each, prefix)) != prefix:
                raise ConfigError(
                    f"{each} would count twice, since both {earlier} and {location} hold it. Name it once."
                )
            prefixes.append(each)
    return prefixes, named


def _refuse_doubles(members: list[str], named: set[str], lineage: Lineage) -> None:
    for pair in lineage.overlaps(list(dict.fromkeys(members))):
        if not named.issuperset(pair):
            is_link = real_prefix(pair[0]) == real_prefix(pair[1])
            cause = "is the same file as" if is_link else "was merged from documents that are also in"
            raise ConfigError(f"{pair[0]} {cause} {pair[1]}, so they would count twice. List the inputs one by one.")


def _refuse_uneven_keys(groups: dict[str, list[str]], keys: dict[str, str]) -> None:
    """A trainer pairs an output's keys by position, so every key must come from the same parts."""
    parts = {
        keys[name]: {
            parsed[0]
            for prefix in members
            if (parsed := parse_dataset(prefix)) and keys[name] not in storage.name(parsed[0])
        }
        for name, members in groups.items()
    }
    everywhere = set().union(*parts.values())
    for key, present in parts.items():
        if present and (lacking := everywhere - present):
            raise InputError(f'{min(lacking)} has no dataset for "{key}", so the merged keys would not line up.')


def group_inputs(config: MergeConfig, warnings: list[str]) -> tuple[dict[str, list[str]], dict[str, list[Ingredient]]]:
    """For each new dataset: its inputs, and what has gone into those."""
    output = config.target
    own = {real_prefix(merge.dataset.prefix) for merge in merged_datasets(output)}
    prefixes, named = _find_inputs(config, own)
    keys = {f"{output.name}_{key}": key for key in config.merge_group_keys or []} or {output.name: ""}
    groups = {name: [prefix for prefix in prefixes if key in storage.name(prefix)] for name, key in keys.items()}
    own |= {real_prefix(output.uri(name)) for name in groups}
    for prefix in (prefix for prefix in prefixes if real_prefix(prefix) in own):
        raise ConfigError(f"{prefix} is an input, and would be replaced. Choose another output_prefix.")
    lineage = Lineage(prefixes, output)
    for name, members in groups.items():
        if not members:
            names = name_some([storage.name(prefix) for prefix in prefixes]) or "none"
            raise ConfigError(
                f'No dataset has "{keys[name]}" in its name (there are: {names}). Check merge_group_keys.'
            )
        _refuse_both_sides(members, named)
        _refuse_doubles(members, named, lineage)
    if unmatched := sorted(set(prefixes).difference(*groups.values())):
        names = name_some(list(map(storage.name, unmatched)))
        if named.intersection(unmatched):
            raise ConfigError(f"No key of merge_group_keys matches {names}. Add one, or take that out of input.")
        warnings.append(f"Left out {names}, which no key of merge_group_keys matches.")
    _refuse_uneven_keys(groups, keys)
    inherited = {
        name: [each for prefix in members for each in lineage.ingredients_of(prefix)]
        for name, members in groups.items()
    }
    return groups, {name: each for name, each in inherited.items() if each}
