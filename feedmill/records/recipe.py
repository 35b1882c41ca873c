"""A recipe says what each column of a table is, and how it becomes numbers."""

from functools import cached_property
from importlib import resources
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, ValidationError, model_validator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.settings import Model, describe_invalid, nearest
from feedmill.core.yaml_text import load_yaml

SHIPPED = ("census", "criteo-dlrm", "criteo-widedeep")
DENSE, LABEL, SPARSE = "dense_feature", "label", "sparse_feature"

Role = Literal["categorical", "multi", "dense", "label", "ignored"]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

_OF_CATEGORIES = {"missing", "key", "modulo", "min_count", "slot_size", "hash_buckets", "missing_last"}
OPTIONS: dict[Role, set[str]] = {
    "categorical": _OF_CATEGORIES,
    "multi": _OF_CATEGORIES | {"separator", "length", "truncate", "may_be_single"},
    "dense": {"missing", "fill", "shift", "log", "buckets", "tolerant_edges", "may_round"},
    "label": {"missing", "values", "type", "may_round"},
    "ignored": set(),
}


def _refuse_unknown(keys: Any, known: list[str], what: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"{what} has no key {key}.{nearest(str(key), known)}".rstrip("."))


class Column(Model):
    role: Role
    """What the column is. `name: dense` is short for `name: {role: dense}`."""
    missing: list[str] = []
    """Texts that mean "no value" in this column, beside the recipe's."""
    key: Literal["text", "integer", "hex"] = "text"
    """How values are compared. With `integer`, `7`, `07` and `+7` are one value, and other text stays text."""
    modulo: int | None = Field(None, ge=1, lt=2**63)
    """With `key: hex`, values are compared modulo this."""
    min_count: int = Field(1, ge=1)
    """A value that is seen fewer times gets no id of its own."""
    slot_size: int | None = Field(None, ge=1, le=2**48)
    """A fixed number of ids for the column, reserved ones included. Without it, the slot is as large as needed."""
    hash_buckets: int = Field(0, ge=0, le=2**48)
    """Ids to which the values that have none of their own are hashed."""
    missing_last: bool = False
    """Give the missing value the id after the column's last real value, whether or not it occurs."""
    separator: str = Field("|", min_length=1)
    """What lies between a cell's values. A Parquet list needs none."""
    length: int | None = Field(None, ge=1, le=2**16)
    """How many ids each row gets. Fewer values are padded with a reserved id, and more are malformed."""
    truncate: bool = False
    """Keep the first `length` values of a cell that has more, and count it."""
    may_be_single: bool = False
    """Go on although no cell holds the separator and most hold another likely one, such as a comma."""
    fill: FiniteFloat = 0
    """What a missing number becomes, before `shift` and `log`."""
    shift: FiniteFloat = 0
    """Added to each number."""
    log: bool = False
    """Take the natural logarithm, after `shift`."""
    buckets: Annotated[int, Field(ge=1, le=2**20)] | list[FiniteFloat] | None = None
    """Turn the result into an id: by this many equal steps from its least to its greatest value, or by these edges."""
    tolerant_edges: bool = False
    """Count a number within 0.001% of an edge as having reached it, as RecSDK's Wide&Deep converter does."""
    may_round: bool = False
    """Go on although float32 stores different whole numbers as one, which it can from 16,777,217 up."""
    values: dict[str, Int64] | None = None
    """Each text that the label may be, with its number. Without it, the label must be a number."""
    type: Literal["int64", "float32"] = "int64"
    """How the label is stored."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, values: Any) -> Any:
        values = {"role": values} if isinstance(values, str) else values
        if isinstance(values, dict) and str(values.get("role")) in OPTIONS:
            _refuse_unknown(values, ["role", *sorted(OPTIONS[values["role"]])], f"the role {values['role']}")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role == "multi" and not self.length:
            raise ValueError("give the length, which is the most values that a cell has")
        if self.modulo and self.key != "hex":
            raise ValueError("modulo needs key: hex")
        if isinstance(self.buckets, list) and not (self.buckets and all(a < b for a, b in pairwise(self.buckets))):
            raise ValueError("bucket edges must rise")
        return self

    @property
    def is_category(self) -> bool:
        return self.role in ("categorical", "multi")

    @property
    def has_slot(self) -> bool:
        return self.is_category or self.buckets is not None


class Recipe(Model):
    columns: dict[str, Column] = Field(min_length=1)
    """Each column by name. For a table without a header: all of them, in its order."""
    header: bool | None = None
    """Whether the table has a header line. By default, a first line with the columns' names is one."""
    delimiter: str | None = Field(None, pattern=r"^[\t -!#-~]{1,8}$")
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
        _refuse_unknown(values if isinstance(values, dict) else [], list(cls.model_fields), "A recipe")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        labels = self.having("label")
        if not self.used:
            raise ValueError("Every column is ignored.")
        if self.labels is not None and sorted(self.labels) != sorted(labels):
            raise ValueError(f"labels must list each label column once: {', '.join(labels)}.")
        if len({column.type for column in labels.values()}) > 1:
            raise ValueError("All labels share one feature, so they need the same type.")
        if self.buckets_in == DENSE and not all(column.has_slot for column in self.having("dense").values()):
            raise ValueError("With buckets_in: dense_feature, every dense column needs buckets.")
        for name, column in self.columns.items():
            if column.slot_size and column.slot_size < self.reserved_ids(column):
                raise ValueError(f"The slot_size of {name} leaves no room for its reserved ids.")
            if column.min_count > 1 and not (self.reserve_unknown or column.hash_buckets):
                raise ValueError(f"With min_count, {name} needs hash_buckets or reserve_unknown for its rare values.")
        return self

    def having(self, *roles: Role) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.role in roles}

    @cached_property
    def used(self) -> dict[str, Column]:
        return self.having("categorical", "multi", "dense", "label")

    @cached_property
    def categories(self) -> dict[str, Column]:
        return self.having("categorical", "multi")

    def unknown_ids(self, column: Column) -> int:
        return column.hash_buckets or int(self.reserve_unknown)

    def reserved_ids(self, column: Column) -> int:
        return self.unknown_ids(column) + (column.role == "multi")

    @cached_property
    def features(self) -> dict[str, list[str]]:
        """The columns of each feature that has any, with the features in TensorFlow's deterministic order."""
        dense = [name for name, c in self.having("dense").items() if not c.has_slot or self.buckets_in == DENSE]
        taken = set(dense)
        sparse = [name for name, column in self.columns.items() if column.has_slot and name not in taken]
        features = {DENSE: dense, LABEL: self.labels or list(self.having("label")), SPARSE: sparse}
        return {feature: names for feature, names in features.items() if names}

    def dtype_of(self, feature: str) -> str:
        first = self.columns[self.features[feature][0]]
        return "int64" if first.has_slot else "float32" if first.role == "dense" else first.type

    @property
    def id_rules(self) -> dict[str, Any]:
        """For each column with ids, all that decides what an id means. A map serves only recipes that agree on it."""
        others = {"min_count", "length", "truncate", "may_be_single", "may_round", "missing"}
        of_ids = (OPTIONS["multi"] | OPTIONS["dense"] | {"role"}) - others
        return {
            name: column.model_dump(mode="json", include=of_ids, exclude_defaults=True)
            | ({"unknown_ids": self.unknown_ids(column)} if column.is_category else {})
            for name, column in self.columns.items()
            if column.has_slot
        }

    @property
    def meanings(self) -> dict[str, dict[str, Any]]:
        """Each used column's options, with all that means "missing" in it."""
        whole = {name: each.model_copy(update={"missing": self.missing_in(each)}) for name, each in self.used.items()}
        return {name: column.model_dump(mode="json", exclude_defaults=True) for name, column in whole.items()}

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
