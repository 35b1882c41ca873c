"""The settings of `records`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.job import JobConfig
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import AS_JSON, NEEDED, NOT_IN_KEY, Location, Locations, Settings, Share, Text, as_list
from feedmill.core.work.rejects import RowSettings
from feedmill.records.recipe import SHIPPED

OUTPUT_NAME = "records"
MAP_FILE = "feature_map.parquet"
SUFFIX = ".tfrecord"
SPLITS = ("train", "valid", "test")


def output_at(folder: str) -> Output:
    return Output.in_folder(folder, OUTPUT_NAME)


def _locate_recipe(name: str) -> str:
    return name if name in SHIPPED else storage.absolute(name)


class DraftConfig(Settings):
    """Print a first draft of a recipe for a table, to be edited."""

    table: Location
    """A CSV, TSV or Parquet file. Of a folder or pattern, the first file is read."""


class RecordsConfig(RowSettings, JobConfig):
    """Turn tables into a feature map, and TFRecords or Parquet."""

    main_keys = ("recipe", "train", "output", "test", "feature_map")
    renamed_keys = {"train_data_path": "train", "test_data_path": "test", "output_path": "output"}
    input_key = "train"

    recipe: Annotated[Text, AfterValidator(_locate_recipe), NOT_IN_KEY]
    """`census`, `criteo-dlrm`, `criteo-widedeep`, or a YAML file. `feedmill recipe TABLE` drafts one."""
    train: Annotated[Locations, NEEDED, NOT_IN_KEY] = []
    """The training tables, as files, folders or patterns, local or `s3://`, read in order."""
    valid: Annotated[Locations | None, NOT_IN_KEY] = None
    """The validation tables, if there are any."""
    test: Annotated[Locations | None, NOT_IN_KEY] = None
    """The test tables, which may lack the label. To score them alone, give `feature_map` in place of `train`."""
    output: Annotated[Location, NOT_IN_KEY]
    """The folder that gets `train/`, `valid/`, `test/` and the feature map."""
    output_format: Literal["tfrecord", "parquet"] = "tfrecord"
    """Both have the same features and ids."""
    rows_per_record: int | None = Field(None, ge=1)
    """Rows in each record; the recipe's, or 1, by default. What is left over of each input file is dropped."""
    rows_per_file: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """A file closes once it has this many rows. By default the recipe's number, or one file for each input file."""
    gzip: bool = False
    """Compress the files. A reader must then be told so; RecSDK's trainers read only plain files."""
    shuffle: bool = False
    """Shuffle the rows within each input file."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of `shuffle`."""
    feature_map: Annotated[Location | None, NOT_IN_KEY] = None
    """An earlier feature map to start from: its file, or the output folder that holds it."""
    map_history: Annotated[Location | None, NOT_IN_KEY] = None
    """A folder with the one feature map that several outputs share. Each run extends it before it writes records."""
    map_mode: Annotated[Literal["auto", "fit", "extend", "frozen"], NOT_IN_KEY] = "auto"
    """`fit` numbers all values anew, `extend` keeps old ids, `frozen` adds none. `auto` extends if it can."""
    max_ids: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """The most rows that an embedding table may have. Past it, `extend` hashes new values to shared ids."""
    accept_drift: Annotated[list[Text], BeforeValidator(as_list), NOT_IN_KEY] = []
    """Columns that may change: their data in the new files, or their meaning in the recipe."""
    max_shift: Annotated[Share | dict[str, Share] | None, AS_JSON, NOT_IN_KEY] = None
    """Fail if a column has shifted by more than this since the last run: one limit from 0 to 1, or one by column."""

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The census script's key implies its recipe."""
        if not (values.get("recipe") or values.get("train_data_path")):
            raise ValueError(f"recipe is required: a YAML file, or one of {', '.join(SHIPPED)}.")
        return super().translate(values | {"recipe": values.get("recipe") or "census"})

    @classmethod
    def check_file(cls, path: str, values: dict[str, Any]) -> None:
        if "columns" in values:
            raise ConfigError(f"{path} is a recipe, not a config. Write recipe={path}.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in ("feature_map", "map_history"):
            if getattr(self, key) and self.map_mode == "fit":
                raise ValueError(f"map_mode=fit would ignore {key}. Remove one of them.")
        if not self.train and not (self.feature_map and (self.test or self.valid)):
            raise ValueError("train is required. To score tables with an earlier map, give test and feature_map.")
        if not self.train and (self.map_mode == "extend" or self.map_history):
            raise ValueError("Without train, the map stays frozen. Remove map_mode and map_history.")
        return self

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, OUTPUT_NAME, self)

    @property
    def is_frozen(self) -> bool:
        return self.map_mode == "frozen" or not self.train

    @property
    def suffix(self) -> str:
        return f".{self.output_format}"

    @property
    def is_gzip(self) -> bool:
        return self.gzip and self.output_format == "tfrecord"

    def limit_for(self, column: str) -> float:
        limit = self.max_shift.get(column) if isinstance(self.max_shift, dict) else self.max_shift
        return math.inf if limit is None else limit

    def keys_without_effect(self) -> list[str]:
        unused = ["seed"] * (not self.shuffle) + ["rows_per_record", "gzip"] * (self.output_format == "parquet")
        return [key for key in unused if key in self.model_fields_set]
