"""The step between scanning and writing: choose the feature map, and look up the ids of every chunk in it.

Each chunk's ids become a small work file. So writers never load the map, and a chunk is written again only if
one of its own ids has changed.
"""

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from feedmill.core import process, progress, storage
from feedmill.core.arrays import Array
from feedmill.core.errors import ConfigError, InputError
from feedmill.core.hashing import content_hasher, hash_blocks
from feedmill.core.publish.outputs import HIDDEN_FOLDER
from feedmill.core.storage import locks
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit, complete
from feedmill.core.work.workers import map_in_order, overlapping, threads_for
from feedmill.records import counting, numbering
from feedmill.records.chunks import StoredChunk, keys_of, pack_arrays
from feedmill.records.config import MAP_FILE, RecordsConfig
from feedmill.records.earlier_maps import earlier_map, keep_stamp, refuse_renumbering
from feedmill.records.feature_map import NO_ID, FeatureMap, Stamp
from feedmill.records.gate import Baseline, Gate, TrainingFile, keep_baseline
from feedmill.records.layout import Layout
from feedmill.records.recipe import Recipe
from feedmill.records.slips import refuse_twins

Mode = Literal["fit", "extend", "frozen"]
DATA_ROLE = "data"


@dataclass(frozen=True)
class Mapping:
    mode: Mode
    layout: Layout
    stamp: Stamp
    map_receipt: Receipt
    ids: list[Receipt]
    """For each chunk."""
    new_ids: dict[str, int]
    """By table."""
    cells_without_own_id: dict[str, int]
    """By column: the cells that went to an unknown id or a hash bucket."""
    baseline: Baseline
    is_unchanged: bool
    warnings: list[str]


@dataclass
class _Stored(Unit):
    """Bytes that are at hand. Their receipt only spares writing them again."""

    stage: Stage
    data: bytes
    name, size_bytes = DATA_ROLE, 0

    def key(self) -> str:
        return self.stage.key(hash_blocks([self.data], content_hasher()))

    def build(self, files: WorkFiles) -> Tally:
        files.put(DATA_ROLE, self.data)
        return Tally()


def _store_once(stage: Stage, contents: Iterable[bytes]) -> list[Receipt]:
    """Equal contents share one receipt, which two threads must not write at once."""
    keys: list[str] = []

    def distinct() -> Iterator[_Stored]:
        seen = set()
        for unit in (_Stored(stage, data) for data in contents):
            keys.append(key := unit.key())
            if key not in seen:
                seen.add(key)
                yield unit

    receipts = {done.receipt.key: done.receipt for done in overlapping(complete, distinct(), stage.folder)}
    return [receipts[key] for key in keys]


def _in_batches(chunks: list[StoredChunk], least_keys: int) -> Iterator[list[tuple[StoredChunk, list[Any]]]]:
    batch, keys = [], 0
    for number, (chunk, tables) in enumerate(zip(chunks, keys_of(chunks), strict=True), 1):
        progress.check()
        batch.append((chunk, tables))
        keys += sum(map(len, batch[-1][1]))
        if keys >= least_keys or number == len(chunks):
            yield batch
            batch, keys = [], 0


def _no_id(chunk: StoredChunk, recipe: Recipe, name: str, keys: Any, ids: Array) -> InputError:
    code, (lines, columns) = int(np.argmax(ids == NO_ID)), chunk.read_rows(recipe)
    line = lines[np.argwhere(columns[name] == code)[0][0]]
    return InputError(
        f'{chunk.source}, line {line}: column "{name}" is {keys[code].as_py()!r:.80}, which has no id in the map. '
        "Use map_mode=extend, or a recipe with reserve_unknown or hash_buckets."
    )


@dataclass(frozen=True)
class Scanned:
    """All that the scan has found."""

    config: RecordsConfig
    recipe: Recipe
    training_files: list[TrainingFile]
    chunks: list[StoredChunk]
    """Of all splits, in their order."""


def _look_up(
    feature_map: FeatureMap, old: FeatureMap | None, scanned: Scanned, unowned: Counter[str]
) -> Iterator[list[Array]]:
    """For each chunk and column, the ids of its keys. Each look-up hashes the whole map, so it serves many chunks."""
    recipe, chunks = scanned.recipe, scanned.chunks
    least_keys = max(sum(map(len, feature_map.entries.values())), 2 * counting.LEAST_KEYS_AT_ONCE)

    def look_up(of_column: tuple[str, Sequence[Any]]) -> tuple[Array, int]:
        """The ids, and how many cells have none of their own."""
        name, tables = of_column
        table, keys = recipe.columns[name].table or name, pa.concat_arrays([each["key"] for each in tables])
        ids, is_own = feature_map.look_up(table, keys)
        if recipe.columns[name].key == "text" and set(recipe.members[table]).isdisjoint(scanned.config.accept_drift):
            refuse_twins(name, keys, feature_map, old)
        return ids, int(np.concatenate([each["count"] for each in tables])[~is_own].sum())

    for batch in _in_batches(chunks, least_keys):
        by_chunk: list[list[Array]] = [[] for _ in batch]
        columns = list(zip(recipe.categories, zip(*(key_tables for _, key_tables in batch), strict=True), strict=True))
        found = map_in_order(look_up, columns, threads_for(scanned.config))
        for (name, tables), (ids, cells) in zip(columns, found, strict=True):
            unowned[name] += cells
            for at, part in enumerate(np.split(ids, np.cumsum(list(map(len, tables)))[:-1])):
                if (part == NO_ID).any():
                    raise _no_id(batch[at][0], recipe, name, tables[at]["key"], part)
                by_chunk[at].append(part)
        yield from by_chunk


def _check_and_number(scanned: Scanned, old: FeatureMap | None) -> tuple[FeatureMap, Baseline]:
    config, recipe = scanned.config, scanned.recipe
    if old and config.is_frozen and (lacking := old.layout.lacking(recipe)):
        raise ConfigError(f'The map is frozen, and lacks what column "{lacking[0]}" now needs. Extend it first.')
    gate = Gate(config, scanned.training_files, old)
    counted = counting.count_values(new := gate.new_chunks, recipe, threads := threads_for(config))
    baseline = gate.check(counted, {name: column.table or name for name, column in recipe.categories.items()})
    if old and config.is_frozen:
        return old, baseline
    fitted = (
        scanned.chunks if recipe.fit_on == "all" else [each for file in scanned.training_files for each in file.chunks]
    )
    if not all(map(operator.is_, new, fitted)):
        new, counted = [], {}
    counted = counting.count_values(fitted[len(new) :], recipe, threads, counted)
    feature_map = numbering.extend(old, recipe, counted, fitted, config.max_ids)
    if old is None:
        refuse_renumbering(config, feature_map)
    return feature_map, baseline


def _build_mapping(scanned: Scanned, stage: Stage) -> Mapping:
    config = scanned.config
    pa.default_memory_pool().release_unused()
    process.release_memory()
    old = earlier_map(config, scanned.recipe)
    mode: Mode = "fit" if old is None else "frozen" if config.is_frozen else "extend"
    feature_map, baseline = _check_and_number(scanned, old)
    earlier = {table: slot.values for table, slot in old.layout.slots.items()} if old else {}
    new_ids = {table: slot.values - earlier.get(table, 0) for table, slot in feature_map.layout.slots.items()}
    late = sum(int(np.sum(entries["is_hashed"])) for entries in feature_map.entries.values() if len(entries))
    warnings = [f"{late:,} values came after max_ids was reached, and share hashed ids."] if late else []
    if mode == "fit" and storage.stat(config.target.uri(MAP_FILE)):
        warnings.append("The earlier feature map is replaced, so embeddings trained with it may no longer fit the ids.")
    unowned: Counter[str] = Counter()
    by_chunk = _look_up(feature_map, old, scanned, unowned)
    ids = _store_once(stage, map(pack_arrays, by_chunk))
    map_receipt = complete(_Stored(stage, data := feature_map.to_bytes())).receipt
    stamp = feature_map.stamp().model_copy(update={"sha256": hashlib.sha256(data).hexdigest()})
    keep_baseline(config, baseline)
    is_unchanged = old is not None and old.layout == feature_map.layout
    return Mapping(
        mode, feature_map.layout, stamp, map_receipt, ids, new_ids, dict(+unowned), baseline, is_unchanged, warnings
    )


def build_mapping(scanned: Scanned, stage: Stage) -> Mapping:
    """A history's new head is stored before any record uses it, so that no crash lets two runs give out one id."""
    if not (history := scanned.config.map_history):
        return _build_mapping(scanned, stage)
    hidden = storage.join(history, HIDDEN_FOLDER)
    with locks.held(storage.join(hidden, "map-lock"), history, waits=True) as lock:
        mapping = _build_mapping(scanned, stage)
        head, uri = stage.read_bytes(mapping.map_receipt, DATA_ROLE), storage.join(history, MAP_FILE)
        if head != storage.read_if_present(uri):
            lock.check()
            storage.write_bytes(uri, head, scratch_folder=hidden)
        keep_stamp(history, mapping.stamp)
    return mapping
