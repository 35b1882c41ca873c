"""The settings of `diff` and `checkpoint`."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from feedmill.core import storage
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import AS_JSON, JobConfig, Model, Share, Text, as_list

Part = Literal["batch", "sparse", "dense", "loss"]
PARTS: tuple[Part, ...] = ("batch", "sparse", "dense", "loss")
"""In the order in which a fault travels through a step."""
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tolerance(Model):
    rtol: Bound | None = None
    atol: Bound | None = None
    equal_nan: bool | None = None


class Closeness(Model):
    rtol: float
    atol: float
    equal_nan: bool


class DiffConfig(JobConfig):
    """Check a dump's health, or compare it with a golden one."""

    test: Text
    """The dump to check: a checkpoint folder, or a folder that holds some. Local, `s3://` or any fsspec scheme."""
    golden: Text | None = None
    """The dump to compare with. It may hold `{step}`. Without it, the check is of health alone."""
    previous: Text | None = None
    """An earlier step of `test`, or an earlier checkpoint's path, to report drift since. It gets no verdict."""
    step: int | None = Field(None, ge=0)
    """The step to check. By default every step."""
    rank: int | None = Field(None, ge=0)
    """The rank whose batch and loss are checked. By default every rank."""
    parts: Annotated[list[Part], BeforeValidator(as_list)] = Field(["sparse"], min_length=1)
    """Any of `sparse`, `dense`, `loss` and `batch`. `dense` needs the `tensorflow` extra."""
    rtol: Bound = 1e-10
    """An element is close if it differs by at most `atol` + `rtol` * the golden one's magnitude."""
    atol: Bound = 1e-8
    """See `rtol`."""
    equal_nan: bool = False
    """Let NaN match NaN."""
    tolerances: Annotated[dict[str, Tolerance] | None, AS_JSON] = None
    """Those three keys for a `table`, a `table/slot`, a variable, a feature or `loss`. `*` is a wildcard."""
    min_key_overlap: Share = 1.0
    """The least share of a table's keys that both sides must have."""
    max_magnitude: Bound = 1e30
    """A larger value is unhealthy; in a comparison it gives a warning."""
    read_rank_slices: bool = False
    """Read a dump whose job died before merging its ranks' slices. It cannot be proved whole."""
    ranks: int | None = Field(None, ge=1, le=2**20)
    """The job's number of ranks, if no `dump_info.json` gives it."""
    max_keys: int = Field(1000, ge=1)
    """The most keys that a list in the report has. Counts are always whole."""

    @model_validator(mode="before")
    @classmethod
    def _a_step_is_text(cls, values: object) -> object:
        is_number = isinstance(values, dict) and isinstance(values.get("previous"), int)
        return values | {"previous": str(values["previous"])} if isinstance(values, dict) and is_number else values

    def resolved(self) -> Self:
        paths = {key: getattr(self, key) for key in ("test", "golden", "previous")}
        if self.previous and self.previous.isdecimal():
            del paths["previous"]
        changes = {key: path and storage.absolute(path, is_any_scheme=True) for key, path in paths.items()}
        return super().resolved().model_copy(update=changes)

    def tolerance_keys(self, name: str) -> list[str]:
        """The keys of `tolerances` that apply to a `table/slot` or another name, the most exact one last."""
        names = (name, name.partition("/")[0])
        keys = [key for key in self.tolerances or {} if any(key == each or fnmatchcase(each, key) for each in names)]
        return sorted(keys, key=lambda key: (key == name, "/" in key, "*" not in key))

    def is_stricter(self, key: str) -> bool:
        """Whether this entry of `tolerances` could fail what the general bounds pass."""
        own = (self.tolerances or {})[key].model_dump(exclude_none=True)
        return any(bound < getattr(self, name) for name, bound in own.items())

    def closeness(self, name: str) -> Closeness:
        values = self.model_dump(include=set(Closeness.model_fields))
        for key in self.tolerance_keys(name):
            values |= (self.tolerances or {})[key].model_dump(exclude_none=True)
        return Closeness(**values)


class CheckpointConfig(DiffConfig):
    """Wait for a dump, then check its health or compare it with a golden one."""

    main_keys = ("test", "output", "golden", "step", "rtol", "atol", "ready")

    output: Text
    """The folder that gets the report, and the export."""
    export: bool = False
    """Write each of the dump's tables as Parquet, with the columns `key` and one for each slot."""
    ready: Literal["auto", "marker", "quiet", "now"] = "auto"
    """What says that the dump is finished. `auto` takes the trainer's own signal or the marker, or else quiet."""
    marker: Text = "_SUCCESS"
    """The file that a copier writes last, in the checkpoint folder or in `test`."""
    quiet_seconds: Bound = 30
    """How long no file may change for the dump to count as quiet."""
    timeout_seconds: Bound = 600
    """How long to wait before the verdict is `incomplete`."""

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, "checkpoint", self)

    def resolved(self) -> Self:
        return super().resolved().model_copy(update={"output": storage.absolute(self.output)})
