"""The settings of `records`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from feedmill.core import storage
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import NOT_IN_KEY, Text, Texts
from feedmill.core.work.rejects import RowJobConfig
from feedmill.records.recipe import SHIPPED

OUTPUT_NAME = "records"
MAP_FILE = "feature_map.parquet"
SUFFIX = ".tfrecord"
SPLITS = ("train", "test")
CENSUS_NAMES = {"train": "train_data_path", "test": "test_data_path", "output": "output_path"}


def output_at(folder: str) -> Output:
    return Output.in_folder(folder, OUTPUT_NAME)


class RecordsConfig(RowJobConfig):
    """Turn tables into a feature map and TFRecords."""

    main_keys = ("recipe", "train", "output", "test", "feature_map")

    recipe: Annotated[Text | None, NOT_IN_KEY] = None
    """Required: `census`, `criteo-dlrm`, `criteo-widedeep`, or a YAML file. `feedmill recipe TABLE` drafts one."""
    train: Annotated[Texts, NOT_IN_KEY] = []
    """Required: the training tables, as files, folders or patterns, local or `s3://`, read in order."""
    test: Annotated[Texts | None, NOT_IN_KEY] = None
    """The test tables, if there are any."""
    output: Annotated[Text | None, NOT_IN_KEY] = None
    """Required: the folder that gets `train/`, `test/` and the feature map."""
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
    feature_map: Annotated[Text | None, NOT_IN_KEY] = None
    """An earlier feature map to start from: its file, or the output folder that holds it."""
    map_history: Annotated[Text | None, NOT_IN_KEY] = None
    """A folder with the one feature map that several outputs share. Each run extends it before it writes records."""
    map_mode: Annotated[Literal["auto", "fit", "extend", "frozen"], NOT_IN_KEY] = "auto"
    """`fit` numbers all values anew, `extend` keeps old ids, `frozen` adds none. `auto` extends if it can."""
    max_ids: Annotated[int | None, NOT_IN_KEY] = Field(None, ge=1)
    """The most rows that the embedding table may have. Past it, `extend` hashes new values to shared ids."""
    train_data_path: Annotated[Text | None, NOT_IN_KEY] = None
    """The census script's name for `train`. It implies `recipe: census`."""
    test_data_path: Annotated[Text | None, NOT_IN_KEY] = None
    """The census script's name for `test`."""
    output_path: Annotated[Text | None, NOT_IN_KEY] = None
    """The census script's name for `output`."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, other in CENSUS_NAMES.items():
            if getattr(self, key) and getattr(self, other):
                raise ValueError(f"{key} and {other} are the same setting. Keep one.")
            if key != "test" and not (getattr(self, key) or getattr(self, other)):
                raise ValueError(f"{key} is required.")
        if not (self.recipe or self.train_data_path):
            raise ValueError(f"recipe is required: a YAML file, or one of {', '.join(SHIPPED)}.")
        for key in ("feature_map", "map_history"):
            if getattr(self, key) and self.map_mode == "fit":
                raise ValueError(f"map_mode=fit would ignore {key}. Remove one of them.")
        return self

    @property
    def target(self) -> Output:
        assert self.output, "the config is not resolved"
        return Output.in_folder(self.output, OUTPUT_NAME, self)

    def resolved(self) -> Self:
        train = [self.train_data_path] if self.train_data_path else self.train
        test = [self.test_data_path] if self.test_data_path else self.test
        recipe = self.recipe or "census"
        paths = {
            "recipe": recipe if recipe in SHIPPED else storage.absolute(recipe),
            "train": list(map(storage.absolute, train)),
            "test": test and list(map(storage.absolute, test)),
            "output": storage.absolute(self.output or self.output_path or ""),
            "feature_map": self.feature_map and storage.absolute(self.feature_map),
            "map_history": self.map_history and storage.absolute(self.map_history),
        }
        return super().resolved().model_copy(update=paths | dict.fromkeys(CENSUS_NAMES.values()))

    def keys_without_effect(self) -> list[str]:
        return ["seed"] if "seed" in self.model_fields_set and not self.shuffle else []
