"""A checkpoint run's checks as units."""

import json
import uuid
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from pydantic import BaseModel

from feedmill.checkpoints.arrays import PartCheck
from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.examination import Work
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.survey import STEP_PLACEHOLDER
from feedmill.core.reading.listing import check_unchanged
from feedmill.core.storage import FileInfo
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit

STAGE_VERSION = 2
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
        return sum(file.size_bytes for file in self.files)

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


def refuse_writing_into_inputs(config: CheckpointConfig) -> None:
    for source in filter(None, (config.test, config.golden, config.previous)):
        config.target.refuse_inside(source, STEP_PLACEHOLDER, subfolders=[EXPORT_FOLDER] * config.export)
