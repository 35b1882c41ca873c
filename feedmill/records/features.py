"""From converted columns to features. Records and the transform for serving both get theirs here."""

from collections.abc import Mapping

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.records.layout import Layout, scaling_name
from feedmill.records.numbers import filled

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Feature(Model):
    dtype: str
    width: int
    """Values for each row."""
    columns: list[str]
    is_scalar: bool = False
    """Whether a row has one value, and not a list of them."""
    table: str | None = None
    """With `layout: columns`, the table that its ids belong to."""
    is_label: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""
        return () if self.is_scalar else (self.width,)


class Features:
    """Those of a map's layout."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.columns = {name: layout.column(name) for names in layout.features.values() for name in names}
        self.described = {feature: self._describe(names) for feature, names in layout.features.items()}

    def _describe(self, names: list[str]) -> Feature:
        first, is_by_name = self.columns[names[0]], self.layout.kind == "columns"
        return Feature(
            dtype=first.dtype,
            width=sum(self.columns[name].length or 1 for name in names),
            columns=names,
            is_scalar=(is_by_name or first.role == "passthrough") and not first.length,
            table=self.layout.table_of(names[0]) if is_by_name and first.has_slot else None,
            is_label=first.role == "label",
        )

    def _finish(self, name: str, values: Array, ids: Mapping[str, Array], dtype: np.dtype[np.generic]) -> Array:
        column, slot = self.columns[name], self.layout.slots.get(self.layout.table_of(name))
        if slot and column.is_category:  # the code of padding is -1, and so finds the id that is appended
            return np.append(ids[name], slot.padding_id or 0).astype(dtype).take(values)
        if slot and column.has_slot:
            return slot.bucket_ids(filled(values, column) if column.is_fitted else values)
        if column.standardize:
            scaling = self.layout.scalings[scaling_name(name, column)]
            with np.errstate(over="ignore"):
                return np.asarray(
                    np.nan_to_num((values - scaling.means) / scaling.deviations).clip(-FLOAT32_MAX, FLOAT32_MAX)
                )
        return values

    def fill(self, matrix: Array, feature: str, columns: Mapping[str, Array], ids: Mapping[str, Array]) -> None:
        """Write a feature's rows to `matrix`. `ids` has the id of each code of the categorical columns."""
        parts = [self._finish(name, columns[name], ids, matrix.dtype) for name in self.layout.features[feature]]
        matrix[:] = np.concatenate([np.atleast_2d(part.T) for part in parts]).T
