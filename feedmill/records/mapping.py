"""The step between scanning and writing: choose the feature map, and look up the ids of every chunk in it.

Each chunk's ids become a small work file. So writers never load the map, and a chunk is written again only if
one of its own ids has changed.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from feedmill.core import progress, storage
from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.hashing import content_hasher, hash_blocks
from feedmill.core.publish.outputs import HIDDEN_FOLDER
from feedmill.core.storage import locks
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit, complete
from feedmill.records import numbering
from feedmill.records.chunks import StoredChunk, pack_arrays
from feedmill.records.config import MAP_FILE
from feedmill.records.earlier_maps import earlier_map, keep_stamp, refuse_renumbering
from feedmill.records.feature_map import NO_ID, FeatureMap, Layout, Stamp
from feedmill.records.gate import Gate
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
    """By column."""
    cells_without_own_id: dict[str, int]
    """By column: the cells that went to an unknown id or a hash bucket."""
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


def _in_batches(chunks: list[StoredChunk], least_keys: int) -> Iterator[list[tuple[StoredChunk, list[Any]]]]:
    batch, keys = [], 0
    for number, chunk in enumerate(chunks, 1):
        progress.check()
        batch.append((chunk, chunk.read_keys()))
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


def _look_up(
    feature_map: FeatureMap, old: FeatureMap | None, gate: Gate, chunks: list[StoredChunk], unowned: Counter[str]
) -> Iterator[list[Array]]:
    """For each chunk and column, the ids of its keys. Each look-up hashes the whole map, so it serves many chunks."""
    recipe = gate.recipe
    least_keys = max(sum(map(len, feature_map.entries.values())) // 2, numbering.LEAST_KEYS_AT_ONCE)
    for batch in _in_batches(chunks, least_keys):
        by_chunk: list[list[Array]] = [[] for _ in batch]
        for place, name in enumerate(recipe.categories):
            tables = [key_tables[place] for _, key_tables in batch]
            ids, is_own = feature_map.look_up(name, keys := pa.concat_arrays([table["key"] for table in tables]))
            if recipe.columns[name].key == "text" and name not in gate.config.accept_drift:
                refuse_twins(name, keys, feature_map, old)
            unowned[name] += int(np.concatenate([table["count"] for table in tables])[~is_own].sum())
            for at, part in enumerate(np.split(ids, np.cumsum(list(map(len, tables)))[:-1])):
                if (part == NO_ID).any():
                    raise _no_id(batch[at][0], recipe, name, tables[at]["key"], part)
                by_chunk[at].append(part)
        yield from by_chunk


def _build_mapping(gate: Gate, train: list[StoredChunk], test: list[StoredChunk], stage: Stage) -> Mapping:
    config, recipe = gate.config, gate.recipe
    old, fitted = earlier_map(config, recipe), train + test if recipe.fit_on == "all" else train
    mode: Mode = "fit" if old is None else "frozen" if config.map_mode == "frozen" else "extend"
    baseline = gate.check(old)
    if old is None:
        feature_map = numbering.fit(recipe, numbering.count_values(fitted, recipe), fitted, config.max_ids)
        refuse_renumbering(config, feature_map)
    elif mode == "extend":
        feature_map = numbering.extend(old, recipe, numbering.count_values(fitted, recipe), config.max_ids)
    else:
        feature_map = old
    slots = feature_map.layout.slots.items()
    new_ids = {slot.column: slot.values - (old.layout.slots[name].values if old else 0) for name, slot in slots}
    late = sum(int(np.sum(entries["is_hashed"])) for entries in feature_map.entries.values() if len(entries))
    warnings = [f"{late:,} values came after max_ids was reached, and share hashed ids."] if late else []
    if mode == "fit" and storage.stat(config.target.uri(MAP_FILE)):
        warnings.append("The earlier feature map is replaced, so embeddings trained with it may no longer fit the ids.")
    unowned: Counter[str] = Counter()
    by_chunk = _look_up(feature_map, old, gate, train + test, unowned)
    ids = [complete(_Stored(stage, pack_arrays(arrays))).receipt for arrays in by_chunk]
    map_receipt = complete(_Stored(stage, data := feature_map.to_bytes())).receipt
    stamp = feature_map.stamp().model_copy(update={"sha256": hashlib.sha256(data).hexdigest()})
    gate.keep(baseline)
    is_unchanged = old is not None and old.layout == feature_map.layout
    return Mapping(mode, feature_map.layout, stamp, map_receipt, ids, new_ids, dict(+unowned), is_unchanged, warnings)


def build_mapping(gate: Gate, train: list[StoredChunk], test: list[StoredChunk], stage: Stage) -> Mapping:
    """A history's new head is stored before any record uses it, so that no crash lets two runs give out one id."""
    if not (history := gate.config.map_history):
        return _build_mapping(gate, train, test, stage)
    hidden = storage.join(history, HIDDEN_FOLDER)
    with locks.held(storage.join(hidden, "map-lock"), history, waits=True) as lock:
        mapping = _build_mapping(gate, train, test, stage)
        head, uri = stage.read_bytes(mapping.map_receipt, DATA_ROLE), storage.join(history, MAP_FILE)
        if head != storage.read_if_present(uri):
            lock.check()
            storage.write_bytes(uri, head, scratch_folder=hidden)
        keep_stamp(history, mapping.stamp)
    return mapping
