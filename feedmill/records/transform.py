"""The transform of `records` for serving: from raw cells to the features that the records have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.errors import InputError, first_line
from feedmill.records.cells import convert
from feedmill.records.feature_map import NO_ID, FeatureMap, locate
from feedmill.records.features import Features
from feedmill.records.parquet_tables import as_cells
from feedmill.records.texts import MISSING, Converted

SOURCE = "The batch"


@dataclass(frozen=True)
class _IndexedMap(FeatureMap):
    """Arrow hashes a table's values for every look-up, which only a large batch repays."""

    places: dict[str, dict[str, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for table in filter(self.entries.__contains__, map(self.layout.table_of, Features(self.layout).columns)):
            if table not in self.places:
                self.places[table] = {key: place for place, key in enumerate(self.keys_of(table).to_pylist())}

    def places_of(self, table: str, keys: Any) -> Array:
        return np.fromiter(map(self.places[table].get, keys.to_pylist(), repeat(NO_ID)), np.int64, len(keys))


def _as_array(cells: Any, name: str) -> Any:
    if isinstance(cells, str | bytes) or not hasattr(cells, "__len__"):
        raise InputError(f'{SOURCE}: column "{name}" must be a list of cells, also for one row.')
    try:
        cells = list(cells) if getattr(cells, "ndim", 1) > 1 else cells
        array = cells if isinstance(cells, pa.Array | pa.ChunkedArray) else pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f'{SOURCE}: column "{name}" must have one type ({first_line(error)}).') from error
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


class Transform:
    """Call it with a pandas DataFrame, an Arrow table or a dictionary of columns. It may be shared by threads."""

    def __init__(self, path: str) -> None:
        stored = FeatureMap.read(uri := locate(path))
        if not stored.layout.meanings:
            raise InputError(f"{uri} does not hold its recipe yet. Run feedmill records on its output once more.")
        self._map, self._features = _IndexedMap(stored.layout, stored.entries), Features(stored.layout)
        self.features = self._features.described
        """Each feature's `dtype`, `shape`, `columns` and `table`."""
        self.table_size, self.table_sizes = stored.layout.table_size, stored.layout.table_sizes

    def _convert(self, name: str, array: Any) -> Converted:
        column = self._features.columns[name]
        is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
        decimal = self._map.layout.decimal if is_text else "."
        converted = convert(as_cells(array, name, column, SOURCE), column, column.missing, decimal)
        if converted.problems:
            row = min(converted.problems)
            raise InputError(f'{SOURCE}, row {row}: column "{name}" {converted.problems[row]}.')
        return converted

    def _look_up(self, name: str, converted: Converted) -> Array:
        ids, _ = self._map.look_up(self._map.layout.table_of(name), converted.keys)
        if (ids == NO_ID).any():
            for row, *place in np.argwhere(np.append(ids, 0)[converted.values] == NO_ID):
                value = converted.keys[converted.values[row, *place]].as_py()
                raise InputError(f'{SOURCE}, row {row}: column "{name}" is {value!r:.80}, which has no id in the map.')
        return ids

    def _arrays(self, batch: Any) -> dict[str, Any]:
        """By the recipe's names, which are found as they are in a file's header."""
        if not hasattr(batch, "keys") and not isinstance(batch, pa.Table | pa.RecordBatch):
            raise InputError(f"{SOURCE} must be a DataFrame, an Arrow table or a dictionary of columns.")
        given = list(batch.schema.names if isinstance(batch, pa.Table | pa.RecordBatch) else batch.keys())
        folded = {str(name).casefold(): name for name in given}
        found = {name: name if name in given else folded.get(name.casefold()) for name in self._features.columns}
        arrays = {name: _as_array(batch[own], name) for name, own in found.items() if own is not None}
        for name, column in self._features.columns.items():
            if name not in arrays and not (arrays and (column.optional or column.role == "label")):
                raise InputError(f'{SOURCE} has no column "{name}".')
        if len(lengths := set(map(len, arrays.values()))) > 1:
            raise InputError(f"{SOURCE} has columns of different lengths.")
        absent = [name for name, column in self._features.columns.items() if column.optional and name not in arrays]
        return arrays | dict.fromkeys(absent, pa.repeat(MISSING, lengths.pop()))

    def __call__(self, batch: Any | Mapping[str, Any]) -> dict[str, Array]:
        """Each feature as an array with one item for each row. Labels that the batch lacks are left out."""
        converted = {name: self._convert(name, array) for name, array in self._arrays(batch).items()}
        ids = {name: self._look_up(name, each) for name, each in converted.items() if each.keys is not None}
        values, found = {name: each.values for name, each in converted.items()}, {}
        for name, feature in self.features.items():
            if all(column in values for column in feature.columns):
                first, is_text = values[feature.columns[0]], feature.dtype == "string"
                matrix = np.empty((len(first), feature.width), object if is_text else feature.dtype)
                self._features.fill(matrix, name, values, ids)
                found[name] = matrix.reshape(len(first), *feature.shape)
        return found
