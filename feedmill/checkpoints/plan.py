"""A checkpoint run's pieces of work: their receipts, and what a run would do."""

import json
import uuid
from dataclasses import dataclass, is_dataclass
from typing import Any

from pydantic import BaseModel

from feedmill.checkpoints.arrays import PartCheck
from feedmill.checkpoints.comparison import TableComparison
from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.examination import Work, all_work
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.survey import STEP_PLACEHOLDER, take_survey
from feedmill.core import storage
from feedmill.core.reading.listing import check_unchanged
from feedmill.core.storage import FileInfo
from feedmill.core.work.receipts import Receipt, Stage, Tally

STAGE_VERSION = 2
"""Raise it with any change to what is reported for the same files and settings."""
FACTS_ROLE, EXPORT_FOLDER = "facts", "export"


def identity(value: Any) -> Any:
    """A piece of work as JSON. A listing stands in for content, since hashing would cost as much as the work."""
    if isinstance(value, FileInfo):
        return [value.uri, value.version if value.settled else uuid.uuid4().hex]
    if isinstance(value, DiffConfig):
        return value.model_dump(mode="json", include={"rtol", "atol", "equal_nan", "tolerances"})
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return [type(value).__name__, identity(vars(value))]
    if isinstance(value, dict):
        return {key: identity(item) for key, item in value.items()}
    return list(map(identity, value)) if isinstance(value, list) else value


def _files_of(work: Work) -> list[FileInfo]:
    if isinstance(work, PartCheck):
        return [file for files in work.files.values() for file in files.values()]
    return work.table.files if isinstance(work, TableCheck) else work.test.files + work.golden.files


def name_of(work: Work) -> str:
    return (
        work.test.name
        if isinstance(work, TableComparison)
        else work.table.name
        if isinstance(work, TableCheck)
        else work.part
    )


def stage_of(config: CheckpointConfig) -> Stage:
    return Stage(
        folder=storage.join(config.target.work_folder, "subsets"), recipe={"stage": f"checkpoint {STAGE_VERSION}"}
    )


@dataclass(frozen=True)
class Outcome:
    facts: Facts
    receipt: Receipt
    reused: bool
    table_file: str | None
    """The first file of the test side's table, if the work was on a table."""

    @classmethod
    def of(cls, work: Work, facts: Facts, receipt: Receipt, reused: bool) -> "Outcome":
        return cls(facts, receipt, reused, None if isinstance(work, PartCheck) else _files_of(work)[0].uri)


def find_receipt(work: Work, stage: Stage) -> Receipt | None:
    return stage.find(stage.key(identity(work)))


def complete_work(work: Work, stage: Stage, threads: int, force: bool) -> Outcome:
    if not force and (receipt := find_receipt(work, stage)):
        return Outcome.of(work, json.loads(stage.read_bytes(receipt, FACTS_ROLE)), receipt, reused=True)
    facts = work.run(threads)
    check_unchanged(_files_of(work))
    with stage.writing() as files:
        files.put(FACTS_ROLE, json.dumps(facts).encode())
    return Outcome.of(work, facts, stage.save(stage.key(identity(work)), files, Tally()), reused=False)


def explain(config: CheckpointConfig) -> tuple[list[tuple[str, int, str | None]], list[str]]:
    """Each piece of work with its size and why a run would do it, and what is wrong with the dumps now."""
    refuse_writing_into_inputs(config)
    survey, stage, explained = take_survey(config, config.marker), stage_of(config), []
    for work in all_work(config, survey):
        why = (
            None if not config.force and find_receipt(work, stage) else "it has no result for these files and settings"
        )
        name = f"{'parse' if isinstance(work, TableCheck) else 'compare'} {name_of(work)}"
        explained.append((name, sum(file.size_bytes for file in _files_of(work)), why))
    return explained, [finding["message"] for finding in survey.found.problems + survey.found.warnings]


def refuse_writing_into_inputs(config: CheckpointConfig) -> None:
    for source in filter(None, (config.test, config.golden, config.previous)):
        config.target.refuse_inside(source, STEP_PLACEHOLDER, subfolders=[EXPORT_FOLDER] * config.export)
