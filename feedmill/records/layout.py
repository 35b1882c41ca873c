"""Where a feature map's ids lie, and what else it remembers of its recipe. It is stored as JSON in the map's file."""

from typing import Any, NamedTuple, Self

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.report.manifest import FORMAT_VERSION
from feedmill.core.settings import Model
from feedmill.records.columns import Column
from feedmill.records.recipe import LABEL, LayoutName, Recipe

OF_RECIPE = ("features", "meanings", "decimal", "read_as_integers")


class Slot(Model):
    """A table's first run of ids: those that are reserved for unknown values and padding, then its own values'."""

    column: str
    """The table's name, which is its column's unless the recipe gives another."""
    offset: int
    size: int
    unknown_ids: int = 0
    padding_id: int | None = None
    """It lies outside the slot if the table got its first multi column later."""
    added_buckets: list[tuple[int, int]] = []
    """The first id and the count of each set of hash buckets that came later. The last set is in use."""
    values: int = 0
    """How many values have an id of their own, also those that `extend` put after the last slot."""
    edges: list[float] | None = None
    """A number's id is the offset plus the count of edges that it has reached."""
    is_tolerant: bool = False
    """Whether a number within rounding of an edge has reached it."""

    @property
    def first_value_id(self) -> int:
        return (
            self.offset + self.unknown_ids + (self.padding_id is not None and self.padding_id < self.offset + self.size)
        )

    @property
    def unknown_ranges(self) -> list[tuple[int, int]]:
        """Each as its first id and count. Values without an id are hashed into the last."""
        return [(self.offset + (self.padding_id == self.offset), self.unknown_ids), *self.added_buckets]

    @property
    def room(self) -> int:
        """The ids that no value has yet, if its size is fixed."""
        return self.offset + self.size - self.first_value_id - self.values

    def bucket_ids(self, numbers: Array) -> Array:
        assert self.edges is not None
        reach = numbers + (1e-8 + 1e-5 * np.abs(numbers)) if self.is_tolerant else numbers
        return self.offset + np.searchsorted(self.edges, reach, side="right")


class Extent(NamedTuple):
    """Of one range of ids."""

    size: int = 0
    overflow_ids: tuple[int, int] | None = None


class Scaling(Model):
    """What `standardize` has fitted, with one figure for each element of a vector."""

    means: list[float]
    deviations: list[float]


def scaling_name(name: str, column: Column) -> str:
    """Figures hold for a column as it was read when they were fitted."""
    read_as = column.model_dump(include={"shift", "log", "length"}, exclude_defaults=True)
    return " ".join([name, *(f"{key}={value}" for key, value in read_as.items())])


class Layout(Model):
    format_version: int = FORMAT_VERSION
    kind: LayoutName = "stacked"
    id_rules: dict[str, Any] = {}
    """By table, as the recipe had them when the table was made."""
    slots: dict[str, Slot] = {}
    table_size: int = 0
    """The rows that the embedding table needs, or with `layout: columns` all tables together."""
    overflow_ids: tuple[int, int] | None = None
    """The range that values past `max_ids` are hashed to, if their column has no buckets of its own."""
    extents: dict[str, Extent] = {}
    """With `layout: columns`, those two figures for each table."""
    scalings: dict[str, Scaling] = {}
    features: dict[str, list[str]] = {}
    """The columns of each feature, in the order in which records hold them."""
    meanings: dict[str, dict[str, Any]] = {}
    """The options with which each column was last read. One that is left out for a while keeps its place here."""
    decimal: str = "."
    read_as_integers: list[str] = []
    """The tables that have got `key: integer` since they were made, and so may list 101 as `101.0`."""

    def following(self, recipe: Recipe) -> Self:
        """The columns that it knows keep their order, and new ones come last."""
        features, meanings = {}, recipe.meanings
        for feature, names in recipe.features.items():
            known = [*((recipe.labels or []) if feature == LABEL else self.meanings), *self.features.get(feature, [])]
            features[feature] = sorted(names, key=(known + names).index)
        in_order = {name: meanings[name] for names in features.values() for name in names}
        integers = {table for table, column in recipe.tables.items() if column.key == "integer"}
        switched = {table for table, rules in self.id_rules.items() if table in integers and "key" not in rules}
        changes = {"features": features, "meanings": self.meanings | in_order, "decimal": recipe.decimal}
        return self.model_copy(update=changes | {"read_as_integers": sorted(switched.union(self.read_as_integers))})

    def lacking(self, recipe: Recipe) -> list[str]:
        """The columns for which a map must get ids or figures before it can serve the recipe."""

        def lacks(name: str, column: Column) -> bool:
            if not column.has_slot:
                return column.standardize and scaling_name(name, column) not in self.scalings
            if (slot := self.slots.get(column.table or name)) is None or not column.is_category:
                return slot is None
            lacks_padding = column.role == "multi" and slot.padding_id is None
            return lacks_padding or slot.unknown_ranges[-1][1] != recipe.unknown_ids(column)

        return [name for name, column in recipe.used.items() if lacks(name, column)]

    def column(self, name: str) -> Column:
        if name in self.meanings:
            return Column.model_construct(**self.meanings[name])
        return Column.model_construct(
            **{key: each for key, each in self.id_rules[name].items() if key != "unknown_ids"}
        )

    def table_of(self, column: str) -> str:
        return str(self.meanings.get(column, {}).get("table", column))

    def extent(self, table: str) -> Extent:
        """Of the range that a table's ids lie in."""
        is_shared = self.kind == "stacked"
        return Extent(self.table_size, self.overflow_ids) if is_shared else self.extents.get(table, Extent())

    @property
    def table_sizes(self) -> dict[str, int]:
        """With `layout: columns`, the rows that each embedding table needs."""
        return {table: extent.size for table, extent in self.extents.items()}

    def promises(self) -> dict[str, Any]:
        """By name, all that must stay as it is in every later version of the map, beside its values' ids."""
        promises: dict[str, Any] = {f"scaling {name}": each.model_dump() for name, each in self.scalings.items()}
        for table, slot in self.slots.items():
            fixed = slot.model_dump(exclude={"values", "padding_id", "added_buckets"})
            promises[f"slot {table}"] = [self.kind, self.id_rules[table], fixed]
            promises |= {f"buckets {number} {table}": each for number, each in enumerate(slot.added_buckets)}
            promises |= {} if slot.padding_id is None else {f"padding {table}": slot.padding_id}
        return promises
