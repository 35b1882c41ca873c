"""A checkpoint run's checks as units."""

import json
import uuid
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from pydantic import BaseModel

from feedmill.checkpoints.arrays import PartCheck
from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.examination import Work, bytes_read_by
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.history import MOST_EARLIER_STEPS, StepPoint
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.survey import STEP_PLACEHOLDER, Survey
from feedmill.core.errors import ConfigError
from feedmill.core.publish.outputs import Output
from feedmill.core.reading.listing import check_unchanged
from feedmill.core.storage import FileInfo
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit

STAGE_VERSION = 3
FACTS_ROLE, EXPORT_FOLDER = "facts", "export"


def identity(value: Any) -> Any:
    """A piece of work as JSON. A listing stands in for content, since hashing would cost as much as the work."""
    if isinstance(value, FileInfo):
        return [value.uri, value.version if value.settled else uuid.uuid4().hex]
    if isinstance(value, DiffConfig):
        return value.settings_in_key()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return [type(value).__name__, identity(vars(value))]
    if isinstance(value, dict):
        return {key: identity(item) for key, item in value.items()}
    return list(map(identity, value)) if isinstance(value, list) else value


def stage_of(config: CheckpointConfig) -> Stage:
    return config.stage(f"checkpoint {STAGE_VERSION}")


@dataclass
class CheckUnit(Unit):
    stage: Stage
    work: Work
    threads: int = 1
    facts: Facts = field(init=False)
    """Known once it is found or built."""

    @property
    def files(self) -> list[FileInfo]:
        """Those of the test side come first."""
        if isinstance(work := self.work, PartCheck):
            return [file for files in work.files.values() for file in files.values()]
        return work.table.files if isinstance(work, TableCheck) else work.test.files + work.golden.files

    @property
    def name(self) -> str:
        if isinstance(work := self.work, TableCheck):
            return f"parse {work.table.name}"
        return f"compare {work.part if isinstance(work, PartCheck) else work.test.name}"

    @property
    def size_bytes(self) -> int:
        return bytes_read_by(self.work)

    @property
    def source(self) -> str:
        return self.files[0].uri if self.files else self.stage.folder

    def key(self) -> str:
        return self.stage.key(identity(self.work))

    def find(self) -> Receipt | None:
        if receipt := super().find():
            self.facts = json.loads(self.stage.read_bytes(receipt, FACTS_ROLE))
        return receipt

    def build(self, files: WorkFiles) -> Tally:
        self.facts = self.work.run(self.threads)
        check_unchanged(self.files)
        files.put(FACTS_ROLE, json.dumps(self.facts).encode())
        return Tally()


def earlier_steps(config: CheckpointConfig, survey: Survey) -> list[StepPoint]:
    """The figures in `earlier_report`, of the steps before this run's."""
    if not config.earlier_report:
        return []
    if not (manifest := Output.in_folder(config.earlier_report, "checkpoint").read_manifest()):
        raise ConfigError(f"earlier_report: {config.earlier_report} holds no report of feedmill checkpoint.")
    first = next(iter(survey.steps.values()))["test"].step
    points = getattr(manifest, "history", [])
    return [each for each in points if None in (first, each["step"]) or each["step"] < first][-MOST_EARLIER_STEPS:]


def refuse_writing_into_inputs(config: CheckpointConfig) -> None:
    for source in filter(None, (config.test, config.golden, config.previous)):
        config.target.refuse_inside(source, STEP_PLACEHOLDER, subfolders=[EXPORT_FOLDER] * config.export)
