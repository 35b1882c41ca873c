"""What a recipe says of one column."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from feedmill.core.settings import Model, Text, nearest

Role = Literal["categorical", "multi", "dense", "label", "passthrough", "ignored"]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

OF_TABLES = ("key", "modulo", "min_count", "slot_size", "hash_buckets", "missing_last")
"""The options that all columns of one table share."""
_OF_INPUTS = {"missing", "optional"}
_OF_CATEGORIES = {*_OF_INPUTS, *OF_TABLES, "table"}
_OF_BUCKETS = {"buckets", "quantiles", "tolerant_edges"}
OPTIONS: dict[Role, set[str]] = {
    "categorical": _OF_CATEGORIES,
    "multi": _OF_CATEGORIES | {"separator", "length", "truncate", "keep", "may_be_single"},
    "dense": _OF_INPUTS | _OF_BUCKETS | {"fill", "shift", "log", "standardize", "may_round", "separator", "length"},
    "label": {"missing", "values", "type", "may_round"},
    "passthrough": _OF_INPUTS | {"type", "fill", "may_round"},
    "ignored": set(),
}


def refuse_unknown(keys: Iterable[Any], known: list[str], what: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"{what} has no key {key}.{nearest(str(key), known)}".rstrip("."))


class Column(Model):
    role: Role
    """What the column is. `name: dense` is short for `name: {role: dense}`."""
    missing: list[str] = []
    """Texts that mean "no value" in this column, beside the recipe's."""
    optional: bool = False
    """A file may lack the column, as older files lack a new one. Its cells then count as missing."""
    table: Text | None = None
    """Columns that name the same table share its values and ids. By default a column has its own, under its name."""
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
    """How many values each row has. A multi column with fewer is padded, and a dense one becomes a vector."""
    truncate: bool = False
    """Cut a cell with more than `length` values, and count it. Otherwise it is malformed."""
    keep: Literal["first", "last"] = "first"
    """Which of its values such a cell keeps. Giving this implies `truncate`."""
    may_be_single: bool = False
    """Go on although no cell holds the separator and most hold another likely one, such as a comma."""
    fill: FiniteFloat | None = None
    """What a missing number becomes, before `shift` and `log`. A dense column takes 0 by default."""
    shift: FiniteFloat = 0
    """Added to each number."""
    log: bool = False
    """Take the natural logarithm, after `shift`."""
    standardize: bool = False
    """Subtract the mean and divide by the standard deviation, both fitted once. A missing number gets the mean."""
    buckets: Annotated[int, Field(ge=1, le=2**20)] | list[FiniteFloat] | None = None
    """Turn the result into an id: by this many equal steps from its least to its greatest value, or by these edges."""
    quantiles: int | None = Field(None, ge=2, le=2**16)
    """Turn the result into an id by at most this many buckets with equally many rows, fitted once."""
    tolerant_edges: bool = False
    """Count a number within 0.001% of an edge as having reached it, as RecSDK's Wide&Deep converter does."""
    may_round: bool = False
    """Go on although float32 stores different whole numbers as one, which it can from 16,777,217 up."""
    values: dict[str, Int64] | None = None
    """Each text that the label may be, with its number. Without it, the label must be a number."""
    type: Literal["int64", "float32", "text"] = "int64"
    """How a label or a passthrough column is stored. A label cannot be text."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, values: Any) -> Any:
        values = {"role": values} if isinstance(values, str) else values
        if isinstance(values, dict) and str(values.get("role")) in OPTIONS:
            refuse_unknown(values, ["role", *sorted(OPTIONS[values["role"]])], f"the role {values['role']}")
            return ({"truncate": True} if "keep" in values else {}) | values
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role == "multi" and not self.length:
            raise ValueError("give the length, which is the most values that a cell has")
        if self.modulo and self.key != "hex":
            raise ValueError("modulo needs key: hex")
        if isinstance(self.buckets, list) and not (self.buckets and all(a < b for a, b in pairwise(self.buckets))):
            raise ValueError("bucket edges must rise")
        if sum(map(bool, (self.buckets, self.quantiles, self.standardize))) > 1:
            raise ValueError("choose one of buckets, quantiles and standardize")
        if self.is_vector and self.has_slot:
            raise ValueError("a vector cannot have buckets")
        if self.standardize and self.fill is not None:
            raise ValueError("with standardize, a missing number gets the mean, so remove fill")
        if self.type == "text" and (self.role == "label" or self.fill is not None):
            raise ValueError("type: text is for a passthrough column without fill")
        fill = float(self.fill or 0)
        if self.role == "passthrough" and self.type == "int64" and not (fill.is_integer() and abs(fill) <= 2**53):
            raise ValueError("the fill of an int64 column must be a whole number of at most 15 digits")
        if self.role == "passthrough" and self.optional and self.type != "text" and self.fill is None:
            raise ValueError("give the fill, which files without this column get")
        return self

    @property
    def is_category(self) -> bool:
        return self.role in ("categorical", "multi")

    @property
    def is_vector(self) -> bool:
        return self.role == "dense" and self.length is not None

    @property
    def has_slot(self) -> bool:
        return self.is_category or self.buckets is not None or self.quantiles is not None

    @property
    def is_fitted(self) -> bool:
        """Whether figures are fitted to its numbers. Until then, a missing one is kept as NaN."""
        return self.standardize or self.quantiles is not None

    @property
    def dtype(self) -> str:
        """By TensorFlow's name."""
        if self.has_slot:
            return "int64"
        return "float32" if self.role == "dense" else "string" if self.type == "text" else self.type
