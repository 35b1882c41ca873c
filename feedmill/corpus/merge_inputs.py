"""Which datasets a merge joins, and into which."""

import re

from feedmill import storage
from feedmill.corpus.config import MergeConfig
from feedmill.corpus.handlers.splitting import VALID
from feedmill.corpus.keys import PART_NAME, parse_dataset
from feedmill.errors import ConfigError, InputError
from feedmill.inputs import glob, name_some
from feedmill.outputs import Output, outputs_near

SUFFIXES = (".bin", ".idx")


def find_datasets(location: str) -> list[str]:
    """The prefixes of the datasets that a prefix, file, folder or pattern means, sorted by code point."""
    files = storage.stat_many(location + suffix for suffix in ("", *SUFFIXES)).values()
    uris = [file.uri for file in files if file.uri.endswith(SUFFIXES)]
    if not uris:
        listed = storage.list_folder(location).files or [
            *glob(location),
            *glob(f"{location}.idx"),
            *glob(f"{location}.bin"),
        ]
        uris = [
            file.uri for file in listed if file.uri.endswith(SUFFIXES) and not storage.name(file.uri).startswith(".")
        ]
    return sorted({uri.rpartition(".")[0] for uri in uris})


def _merged_from(output: Output) -> dict[str, set[str]]:
    """If this is a merge's output: its datasets, each with its inputs."""
    groups = getattr(output.read_manifest(), "groups", {})
    return {output.uri(name): set(members) for name, members in groups.items()}


def _listed(output: Output) -> set[str]:
    files = manifest.outputs if (manifest := output.read_manifest()) else []
    return {output.uri(file.path).removesuffix(".idx") for file in files if file.path.endswith(".idx")}


def _refuse_stray_parts(found: list[str], near: list[Output]) -> None:
    parts = {prefix for prefix in found if re.fullmatch(PART_NAME, prefix)}
    if strays := parts.difference(*map(_listed, near)):
        raise ConfigError(
            f"{min(strays)} is a part that no manifest beside it lists, so it may repeat the documents of others. "
            "List the inputs, from a blend."
        )


def _refuse_both_sides(members: list[str], named: list[str]) -> None:
    """Unless the validation datasets are named one by one."""
    for output in outputs_near([f"{prefix}.idx" for prefix in members]):
        if (manifest := output.read_manifest()) and getattr(manifest, "sources", None):
            pattern = re.compile(rf"[/_]{VALID}_{re.escape(manifest.config['json_keys'][0])}_[^_/]+$")
            own = _listed(output).intersection(members)
            if (valid := set(filter(pattern.search, own))).difference(named) and own - valid:
                raise ConfigError(
                    f"{min(valid)} is for validation, and would be merged with {min(own - valid)}. "
                    "Merge each side alone, by a pattern such as *_train_*, or list the inputs."
                )


def _find_inputs(config: MergeConfig, warnings: list[str]) -> list[str]:
    own, prefixes = _merged_from(config.target), list[str]()
    for location in config.input:
        if not (found := find_datasets(location)):
            raise InputError(f"{location}: there is no .bin or .idx file here. Check input.")
        if len(found) > 1 or location not in (found[0], *(found[0] + suffix for suffix in SUFFIXES)):
            for prefix in own.keys() & found:
                if (lost := [each for each in own[prefix] if not storage.stat(f"{each}.idx")]) and not config.force:
                    raise ConfigError(
                        f"{prefix} holds the only copy of {min(lost)}, and would be replaced by a merge without it. "
                        "Choose another output_prefix, or use --force."
                    )
            near = outputs_near([f"{prefix}.idx" for prefix in found])
            _refuse_stray_parts(found, near)
            merged = {name: parts for output in near for name, parts in _merged_from(output).items()}
            copies = [prefix for prefix in found if prefix not in own and merged.get(prefix, set()).intersection(found)]
            if copies:
                raise ConfigError(
                    f"{copies[0]} was merged from datasets beside it, so they would count twice. List the inputs."
                )
            found = [prefix for prefix in found if prefix not in own]
        if folders := [
            storage.name(uri) for uri in storage.list_folder(location).folders if storage.name(uri)[0] != "."
        ]:
            warnings.append(f"{location}: left out the folders {name_some(folders)}. To read them, list them in input.")
        prefixes += found
    return prefixes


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


def group_inputs(config: MergeConfig, warnings: list[str]) -> dict[str, list[str]]:
    output, prefixes = config.target, _find_inputs(config, warnings)
    keys = {f"{output.name}_{key}": key for key in config.merge_group_keys or []} or {output.name: ""}
    groups = {name: [prefix for prefix in prefixes if key in storage.name(prefix)] for name, key in keys.items()}
    if replaced := {*map(output.uri, groups), *_merged_from(output)}.intersection(prefixes):
        raise ConfigError(f"{min(replaced)} is an input, and would be replaced. Choose another output_prefix.")
    for name, members in groups.items():
        _refuse_both_sides(members, config.input)
        if not members:
            names = name_some([storage.name(prefix) for prefix in prefixes]) or "none"
            raise ConfigError(
                f'No dataset has "{keys[name]}" in its name (there are: {names}). Check merge_group_keys.'
            )
    if unmatched := [name for name in map(storage.name, prefixes) if not any(key in name for key in keys.values())]:
        warnings.append(f"Left out {name_some(unmatched)}, which no key of merge_group_keys matches.")
    _refuse_uneven_keys(groups, keys)
    return groups
