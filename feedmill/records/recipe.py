"""A recipe says what each column of a table is, and how it becomes numbers."""

from functools import cached_property
from importlib import resources
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.settings import Model
from feedmill.core.wrong_values import describe_invalid, matching
from feedmill.core.yaml_text import load_yaml
from feedmill.records.columns import OF_TABLES, Column, Role, refuse_unknown

SHIPPED = ("census", "criteo-dlrm", "criteo-widedeep")
DENSE, LABEL, SPARSE = "dense_feature", "label", "sparse_feature"
OF_IDS = {*OF_TABLES, "role", "separator", "fill", "shift", "log", "buckets", "quantiles", "tolerant_edges"} - {
    "min_count"
}

LayoutName = Literal["stacked", "columns"]


def _by_table(columns: dict[str, Column]) -> dict[str, list[str]]:
    tables: dict[str, list[str]] = {}
    for name, column in columns.items():
        if column.has_slot:
            tables.setdefault(column.table or name, []).append(name)
    return tables


def _shared_options(table: str, members: list[Column]) -> dict[str, Any]:
    if not all(column.is_category for column in members):
        raise ValueError(f"the table {table} has the name of a column with buckets")
    given = {key: {getattr(each, key) for each in members if key in each.model_fields_set} for key in OF_TABLES}
    for key in (key for key, values in given.items() if len(values) > 1):
        raise ValueError(f"the columns of the table {table} differ in {key}. Give it for one of them")
    return {key: values.pop() for key, values in given.items() if values}


def _options(column: Column, keys: set[str] | None = None) -> dict[str, Any]:
    """Those that differ from their defaults."""
    is_usual_fill = column.role == "dense" and column.fill == 0
    return column.model_dump(mode="json", include=keys, exclude=set(["fill"] * is_usual_fill), exclude_defaults=True)


class Recipe(Model):
    columns: dict[str, Column] = Field(min_length=1)
    """Each column by name. For a table without a header: all of them, in its order."""
    layout: LayoutName = "stacked"
    """`stacked` gives three features with one range of ids. `columns` gives each column a feature of its own."""
    header: bool | None = None
    """Whether the table has a header line. By default, a first line with the columns' names is one."""
    delimiter: Annotated[str, matching(r"[\t -!#-~]{1,8}", "one to eight ASCII characters, and no quote")] | None = None
    """By default, the one of `,` `;` `|` `::` and tab that fits the first line."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of a CSV file's numbers. A number with the other mark is malformed."""
    quoting: bool | None = None
    """Whether double quotes enclose cells. By default they do, but a TSV file that leaves doubt is refused."""
    missing: list[str] = []
    """Texts that mean "no value", beside the empty cell. No other text does, not even `NA`."""
    labels: list[str] | None = None
    """The order of the labels, if not that of the columns."""
    fit_on: Literal["train", "all"] = "train"
    """Which rows give the map its values and bucket edges."""
    reserve_unknown: bool = True
    """Give each categorical column an id for the values that have none of their own, unless it has `hash_buckets`."""
    buckets_in: Literal["sparse_feature", "dense_feature"] = "sparse_feature"
    """The feature that gets the ids of bucketed columns."""
    rows_per_record: int = Field(1, ge=1)
    """The default for the key of this name."""
    rows_per_file: int | None = Field(None, ge=1)
    """The default for the key of this name."""

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        refuse_unknown(values if isinstance(values, dict) else [], list(cls.model_fields), "A recipe")
        return values

    @field_validator("columns")
    @classmethod
    def _share_within_tables(cls, columns: dict[str, Column]) -> dict[str, Column]:
        for table, names in _by_table(columns).items():
            if table in columns and (other := columns[table].table) not in (None, table):
                raise ValueError(f"{names[0]} names the table {table}, but the column {table} has the table {other}")
            if len(names) > 1:
                shared = _shared_options(table, [columns[name] for name in names])
                columns = columns | {name: columns[name].model_copy(update=shared) for name in names}
        return columns

    @model_validator(mode="after")
    def _check(self) -> Self:
        labels = self.having("label")
        if not self.used:
            raise ValueError("Every column is ignored.")
        if self.labels is not None and sorted(self.labels) != sorted(labels):
            raise ValueError(f"labels must list each label column once: {', '.join(labels)}.")
        if self.layout == "stacked" and len({column.type for column in labels.values()}) > 1:
            raise ValueError("All labels share one feature, so they need the same type. Or set layout: columns.")
        for name in {DENSE, LABEL, SPARSE}.intersection(self.having("passthrough") if self.layout == "stacked" else ()):
            raise ValueError(f"A passthrough column cannot be called {name}, as a feature is. Set layout: columns.")
        if self.buckets_in == DENSE and not all(column.has_slot for column in self.having("dense").values()):
            raise ValueError("With buckets_in: dense_feature, every dense column needs buckets.")
        for name, column in self.tables.items():
            if column.slot_size and column.slot_size < self.unknown_ids(column) + self.has_padding(column):
                raise ValueError(f"The slot_size of {name} leaves no room for its reserved ids.")
            if column.min_count > 1 and not (self.reserve_unknown or column.hash_buckets):
                raise ValueError(f"With min_count, {name} needs hash_buckets or reserve_unknown for its rare values.")
        return self

    def having(self, *roles: Role) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.role in roles}

    @cached_property
    def used(self) -> dict[str, Column]:
        return self.having("categorical", "multi", "dense", "label", "passthrough")

    @cached_property
    def categories(self) -> dict[str, Column]:
        return self.having("categorical", "multi")

    @cached_property
    def optional(self) -> set[str]:
        return {name for name, column in self.columns.items() if column.optional}

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """The columns of each table of ids."""
        return _by_table(self.columns)

    @cached_property
    def tables(self) -> dict[str, Column]:
        """For each table of ids, the column that stands for it: a multi column, if it has one."""
        members = {table: [self.columns[name] for name in names] for table, names in self.members.items()}
        return {table: max(columns, key=lambda column: column.role == "multi") for table, columns in members.items()}

    def unknown_ids(self, column: Column) -> int:
        return column.hash_buckets or int(self.reserve_unknown)

    def has_padding(self, column: Column) -> bool:
        """With `layout: columns` every table has, so that it is still 0 when a multi column joins it later."""
        return column.role == "multi" or self.layout == "columns"

    @cached_property
    def features(self) -> dict[str, list[str]]:
        """The columns of each feature that has any, with the features in TensorFlow's deterministic order."""
        if self.layout == "columns":
            return {name: [name] for name in sorted(self.used)}
        dense = [name for name, c in self.having("dense").items() if not c.has_slot or self.buckets_in == DENSE]
        taken = set(dense)
        sparse = [name for name, column in self.columns.items() if column.has_slot and name not in taken]
        features = {DENSE: dense, LABEL: self.labels or list(self.having("label")), SPARSE: sparse}
        features |= {name: [name] for name in self.having("passthrough")}
        return {feature: names for feature, names in sorted(features.items()) if names}

    @cached_property
    def id_rules(self) -> dict[str, Any]:
        """For each table, all that decides what an id means. A map serves only recipes that agree on it."""
        return {
            table: _options(column, OF_IDS) | ({"unknown_ids": self.unknown_ids(column)} if column.is_category else {})
            for table, column in self.tables.items()
        }

    @property
    def meanings(self) -> dict[str, dict[str, Any]]:
        """Each used column's options, with all that means "missing" in it."""
        whole = {name: each.model_copy(update={"missing": self.missing_in(each)}) for name, each in self.used.items()}
        return {name: _options(column) for name, column in whole.items()}

    def missing_in(self, column: Column) -> list[str]:
        markers = [text.strip() for text in self.missing + column.missing]
        return markers + [f"{text}.0" for text in markers if column.key == "integer" and text.lstrip("-").isdecimal()]


def load_recipe(name: str) -> Recipe:
    """A shipped recipe by its name, or a file by its absolute path."""
    if name in SHIPPED:
        data = resources.files(__package__).joinpath("recipes", f"{name}.yaml").read_bytes()
    elif storage.stat(name):
        data = storage.read_bytes(name)
    else:
        raise ConfigError(f"{name}: no such recipe. Name a YAML file, or one of {', '.join(SHIPPED)}.")
    try:
        return Recipe.model_validate(load_yaml(data, name))
    except ValidationError as error:
        raise ConfigError(f"{name}: {describe_invalid(error)}") from None
