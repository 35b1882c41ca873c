"""Which earlier feature map a run must keep the ids of, and the proof that it is the newest.

A map's stamp is kept in the manifest, and in the hidden folder beside the map. So a map that was set back is noticed
also in a shared history, which has no manifest, and when the manifest was set back with it.
"""

import hashlib
from dataclasses import replace

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError, NotReadyError
from feedmill.core.hashing import hash_blocks
from feedmill.core.report.summaries import count
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.records.config import MAP_FILE, RecordsConfig, output_at
from feedmill.records.feature_map import FeatureMap, Stamp, locate
from feedmill.records.recipe import Recipe
from feedmill.records.recipe_changes import refuse_other_ids, refuse_other_meanings


def _stamp_uri(folder: str) -> str:
    return storage.join(output_at(folder).control_folder, "feature_map.stamp")


def keep_stamp(folder: str, stamp: Stamp) -> None:
    if read_checked(_stamp_uri(folder), Stamp) != stamp:
        write_checked(_stamp_uri(folder), stamp)


def drop_stamp(folder: str) -> None:
    """Before the map is replaced by one that has not grown from it."""
    storage.remove(_stamp_uri(folder))


def _read_map(uri: str, recipe: Recipe) -> FeatureMap:
    feature_map = FeatureMap.read(uri)
    refuse_other_ids(uri, feature_map, recipe)
    return feature_map


def _choose(config: RecordsConfig, recipe: Recipe) -> dict[str, FeatureMap]:
    """The maps that a run can see, by their paths. The last one contains the others."""
    published_uri = config.target.uri(MAP_FILE)
    own_uri = storage.join(config.map_history or config.target.folder, MAP_FILE)
    maps = {uri: _read_map(uri, recipe) for uri in dict.fromkeys([published_uri, own_uri]) if storage.stat(uri)}
    if len(maps) > 1 and not maps[own_uri].contains(maps[published_uri]):
        raise ConfigError(f"{published_uri} has ids that {own_uri} lacks. Choose another output.")
    if config.feature_map and (named_uri := locate(config.feature_map)) != own_uri:
        named, own = _read_map(named_uri, recipe), next(reversed(maps.values()), None)
        if storage.is_s3(named_uri) and storage.stat((owner := output_at(storage.parent(named_uri))).journal_uri):
            raise NotReadyError(
                f"{owner.folder} is being replaced, and its map may yet be taken back. Finish that run first."
            )
        if own is None or named.contains(own):
            return {uri: each for uri, each in maps.items() if uri != named_uri} | {named_uri: named}
        # Extending the named map once more could renumber what the last run added to it.
        if config.is_frozen or not own.contains(named):
            raise ConfigError(
                f"{own_uri} has ids that {config.feature_map} lacks, and they would be lost. Choose another output."
            )
    elif not maps and (config.map_mode != "auto" or config.feature_map or config.target.read_manifest()):
        raise InputError(
            f"{own_uri} is missing. Restore it or name one in feature_map; map_mode=fit numbers all values anew."
        )
    return maps


def _set_back(maps: dict[str, FeatureMap], witness: str, values: int, sha256: str) -> InputError:
    found = "There is no feature map"
    for uri, feature_map in maps.items():
        digest = hash_blocks(storage.read_blocks(uri), hashlib.sha256())
        found = f"{uri} has {count(sum(map(len, feature_map.entries.values())), 'value')} (SHA-256 {digest})"
    instead = f"To give up its ids, remove {witness}" if witness.endswith(".stamp") else "map_mode=fit gives up all ids"
    return InputError(
        f"{found}, but {witness} records a version with {count(values, 'value')} (SHA-256 {sha256}), whose ids would "
        f"be given out again. Restore that version, or name it in feature_map. {instead}."
    )


def earlier_map(config: RecordsConfig, recipe: Recipe) -> FeatureMap | None:
    """The map whose ids must stay."""
    if config.map_mode == "fit":
        return None
    maps, output, stamps = _choose(config, recipe), config.target, dict[str, Stamp | None]()
    newest, manifest = next(reversed(maps.values()), None), output.read_manifest()
    if manifest and not config.train and any(file.path.startswith("train/") for file in manifest.outputs):
        raise ConfigError(f"Without train, a run would remove the records in {output.folder}. Choose another output.")
    if manifest and (stated := getattr(manifest, "map_stamp", None)):
        stamps[output.manifest_uri] = Stamp.model_validate(stated)
    elif manifest:  # without a stamp, only the very same file will do
        listed = next(file for file in manifest.outputs if file.path == MAP_FILE)
        if not any(map(listed.has_its_hash, maps)):
            values = sum(slot["values"] for slot in manifest.model_dump()["feature_map"]["slots"])
            raise _set_back(maps, output.manifest_uri, values, listed.sha256 or "")
    for folder in filter(None, [config.map_history, output.folder if maps else None]):
        if (stamp := read_checked(_stamp_uri(folder), Stamp)) not in stamps.values():
            stamps[_stamp_uri(folder)] = stamp
    for witness, stamp in stamps.items():
        if stamp and not (newest and newest.has_grown_from(stamp)):
            raise _set_back(maps, witness, sum(stamp.entries.values()), stamp.sha256)
    if not newest:
        return None
    uri, layout = next(reversed(maps)), newest.layout
    # A map that lacks the order of its columns gets it from the records that were written with it.
    if not layout.features and (written := manifest or output_at(storage.parent(uri)).read_manifest()):
        features = {name: each["columns"] for name, each in written.model_dump()["features"].items()}
        layout = layout.model_copy(update={"features": features})
    refuse_other_meanings(uri, layout, recipe, config.accept_drift)
    return replace(newest, layout=layout.following(recipe))


def refuse_renumbering(config: RecordsConfig, fitted: FeatureMap) -> None:
    """An output that has lost its map and its manifest may be made again, if every id comes out as it was."""
    stamp = read_checked(uri := _stamp_uri(config.target.folder), Stamp) if config.map_mode != "fit" else None
    if stamp and not fitted.has_grown_from(stamp):
        raise _set_back({}, uri, sum(stamp.entries.values()), stamp.sha256)


def check_history(folder: str, most_ids: int, fullest_night: str, latest_night: str) -> None:
    """A shared map that is lost, or restored from too old a copy, would give out ids again."""
    uri = storage.join(folder, MAP_FILE)
    head, newer = FeatureMap.read(uri) if storage.stat(uri) else None, None
    if most_ids > sum(slot.values for slot in (head.layout.slots.values() if head else ())):
        newer = storage.join(fullest_night, MAP_FILE)
    # The plan's list of nights may have been lost or set back with it.
    elif storage.stat(last := storage.join(latest_night, MAP_FILE)):
        newer = None if head and head.contains(FeatureMap.read(last)) else last
    if newer:
        raise InputError(f"{uri} is missing or out of date, so values would get new ids. Copy {newer} there.")
