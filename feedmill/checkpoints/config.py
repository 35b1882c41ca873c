"""The settings of `diff` and `checkpoint`."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from feedmill.core import storage
from feedmill.core.job import JobConfig
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import AS_JSON, NOT_IN_KEY, Location, Model, RunSettings, Share, Text, as_list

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


def _locate(path: str) -> str:
    return storage.absolute(path, is_any_scheme=True)


DumpPath = Annotated[Text, AfterValidator(_locate)]
StepOrPath = Annotated[
    Text,
    BeforeValidator(lambda value: str(value) if isinstance(value, int) else value),
    AfterValidator(lambda text: text if text.isdecimal() else _locate(text)),
]


class DiffConfig(RunSettings):
    """Check a dump's health, or compare it with a golden one."""

    input_key = "test"

    test: Annotated[DumpPath, NOT_IN_KEY]
    """The dump to check: a checkpoint of a known format, or a folder of those. Local, `s3://` or any fsspec scheme."""
    golden: Annotated[DumpPath | None, NOT_IN_KEY] = None
    """The dump to compare with. It may hold `{step}`. Without it, the check is of health alone."""
    previous: Annotated[StepOrPath | None, NOT_IN_KEY] = None
    """An earlier step of `test`, or an earlier checkpoint's path, to report drift since."""
    step: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=0)
    """The step to check. By default every step."""
    rank: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=0)
    """The rank whose batch and loss are checked. By default every rank."""
    parts: Annotated[list[Part], BeforeValidator(as_list), NOT_IN_KEY] = Field(["sparse"], min_length=1)
    """Any of `sparse`, `dense`, `loss` and `batch`. `dense` needs the `tensorflow` extra."""
    rtol: Bound = 1e-10
    """An element is close if it differs by at most `atol` + `rtol` * the golden one's magnitude."""
    atol: Bound = 1e-8
    """See `rtol`."""
    equal_nan: bool = False
    """Let NaN match NaN."""
    allow_infinity: Annotated[bool, NOT_IN_KEY] = False
    """Let infinity pass as healthy, and as a match if both sides have it."""
    tolerances: Annotated[dict[str, Tolerance] | None, AS_JSON] = None
    """Those three keys for a `table`, a `table/slot`, a variable, a feature or `loss`. `*` is a wildcard."""
    tables: Annotated[dict[Text, Text | None] | None, AS_JSON, NOT_IN_KEY] = None
    """The golden side's name for a `table` or `table/slot` of `test`. Null leaves one out, and may have a `*`."""
    feature_map: Annotated[Location | None, NOT_IN_KEY] = None
    """A feature map of `records`, or its output folder, to name the column and value behind each reported key."""
    min_key_overlap: Annotated[Share, NOT_IN_KEY] = 1.0
    """The least share of a table's keys that both sides must have."""
    max_magnitude: Annotated[Bound, NOT_IN_KEY] = 1e30
    """A larger value is unhealthy; in a comparison it gives a warning."""
    read_rank_slices: Annotated[bool, NOT_IN_KEY] = False
    """Read a dump whose job died before merging its ranks' slices. It cannot be proved whole."""
    ranks: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1, le=2**20)
    """The job's number of ranks, if no `dump_info.json` gives it."""
    max_keys: Annotated[int, NOT_IN_KEY] = Field(1000, ge=1)
    """The most keys that a list in the report has. Counts are always whole."""

    def tolerance_keys(self, name: str) -> list[str]:
        """The keys of `tolerances` that apply to a `table/slot` or another name, the most exact one last."""
        names = (name, name.partition("/")[0], name.rpartition("/")[0])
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


class CheckpointConfig(DiffConfig, JobConfig):
    """Wait for a dump, then check its health or compare it with a golden one."""

    main_keys = ("test", "output", "golden", "step", "rtol", "atol", "ready")

    output: Annotated[Location, NOT_IN_KEY]
    """The folder that gets the report, and the export."""
    export: Annotated[bool, NOT_IN_KEY] = False
    """Write each of the dump's tables as Parquet, with the columns `key` and one for each slot."""
    ready: Annotated[Literal["auto", "marker", "quiet", "now"], NOT_IN_KEY] = "auto"
    """What says that the dump is finished. `auto` takes the trainer's own signal or the marker, or else quiet."""
    marker: Annotated[Text, NOT_IN_KEY] = "_SUCCESS"
    """The file that a copier writes last, in the checkpoint folder or in `test`."""
    quiet_seconds: Annotated[Bound, NOT_IN_KEY] = 30
    """How long no file may change for the dump to count as quiet."""
    timeout_seconds: Annotated[Bound, NOT_IN_KEY] = 600
    """How long to wait before the verdict is `incomplete`."""
    earlier_report: Annotated[Location | None, NOT_IN_KEY] = None
    """The `output` of an earlier step's check, whose figures this one is compared with. A watch sets it."""
    listing: Annotated[Text | None, NOT_IN_KEY] = None
    """The hash of the files that a watch has seen finished. If they are others now, the verdict is `incomplete`."""

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, "checkpoint", self)
