"""What the flow adds to `diff`: receipts for each piece of work, the export, and the stored report."""

import json
import uuid
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from feedmill import storage
from feedmill.checkpoints.arrays import PartCheck
from feedmill.checkpoints.comparison import TableComparison
from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.examination import Work, all_work
from feedmill.checkpoints.findings import EXIT_STATUSES, Finding, Verdict
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.survey import STEP_PLACEHOLDER, Survey, take_survey
from feedmill.checkpoints.tables import Table
from feedmill.errors import FeedmillError
from feedmill.hashing import key_of
from feedmill.inputs import check_unchanged
from feedmill.manifest import InputFile, Report, Rows, SubsetCounts, library_versions
from feedmill.outputs import PAGE
from feedmill.publishing import NewFile, Publisher
from feedmill.receipts import Receipt, Stage, Tally
from feedmill.storage import FileInfo

STAGE_VERSION = 1
"""Raise it with any change to what is reported for the same files and settings."""
FACTS_ROLE = "facts"
ROW_GROUP_BYTES = 32 * 2**20


class CheckpointReport(Report):
    """Its further fields are those of `diff`. Its rows are the dump's stored rows, and its subsets pieces of work."""

    verdict: Verdict
    notes: list[Finding]

    def warning_texts(self) -> list[str]:
        """`warnings` has only their codes."""
        return [note["message"] for note in self.notes]


class VerdictError(FeedmillError):
    """Fails the flow run, and carries the report."""

    has_report = True

    def __init__(self, report: CheckpointReport) -> None:
        super().__init__(report)
        self.report, self.exit_status = report, EXIT_STATUSES[report.verdict]

    def __str__(self) -> str:
        return f"The verdict is {self.report.verdict}. See {self.report.folder}/{PAGE}."


def _identity(value: Any) -> Any:
    """A piece of work as JSON. A listing stands in for content, since hashing would cost as much as the work."""
    if isinstance(value, FileInfo):
        return [value.uri, value.version if value.settled else uuid.uuid4().hex]
    if isinstance(value, DiffConfig):
        return value.model_dump(mode="json", include={"rtol", "atol", "equal_nan", "tolerances"})
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return [type(value).__name__, _identity(vars(value))]
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    return list(map(_identity, value)) if isinstance(value, list) else value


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


def find_receipt(work: Work, stage: Stage) -> Receipt | None:
    return stage.find(stage.key(_identity(work)))


def complete_work(work: Work, stage: Stage, threads: int, force: bool) -> Outcome:
    if not force and (receipt := find_receipt(work, stage)):
        return Outcome(json.loads(stage.read_bytes(receipt, FACTS_ROLE)), receipt, reused=True)
    facts = work.run(threads)
    check_unchanged(_files_of(work))
    with stage.writing() as files:
        files.put(FACTS_ROLE, json.dumps(facts).encode())
    return Outcome(facts, stage.save(stage.key(_identity(work)), files, Tally()), reused=False)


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
        config.target.refuse_inside(source, STEP_PLACEHOLDER)


def _export(table: Table, write: storage.Write) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    keys, is_live = table.stored_keys(), np.zeros(table.stored_rows, bool)
    is_live[table.index()[1]] = True
    schema = pa.schema(
        {"key": pa.int64()} | {name: pa.list_(pa.float32(), slot.dim or 1) for name, slot in table.slots.items()}
    )
    rows = max(1, ROW_GROUP_BYTES // (4 * sum(slot.dim or 1 for slot in table.slots.values())))
    with pq.ParquetWriter(storage.Sink(write), schema, use_dictionary=False) as parquet:
        for blocks in zip(*(slot.blocks(rows * 4 * slot.dim) for slot in table.slots.values()), strict=True):
            span = slice(blocks[0][0], blocks[0][0] + rows)
            lists = [
                pa.FixedSizeListArray.from_arrays(block[is_live[span]].ravel(), block.shape[1]) for _, block in blocks
            ]
            parquet.write_table(pa.table([keys[span][is_live[span]], *lists], schema=schema))
    check_unchanged(table.files)


def publish_report(
    config: CheckpointConfig, survey: Survey, facts: Facts, outcomes: list[Outcome], publisher: Publisher
) -> tuple[CheckpointReport, bool]:
    """Also for a bad verdict, so that an earlier good one does not stay. Says whether nothing had to be written."""
    output, tables = publisher.output, dict[str, Table]()
    for step, sides in survey.steps.items():
        folder = "export" if len(survey.steps) == 1 else f"export/step-{step}"
        tables |= {f"{folder}/{name}.parquet": table for name, table in sides["test"].whole_tables.items()}
    exports = {
        path: NewFile(key_of(_identity(table)), partial(_export, table))
        for path, table in tables.items()
        if config.export and not facts["problems"]
    }
    inputs = [
        InputFile(path=file.uri, size_bytes=file.size_bytes, fingerprint=file.version)
        for file in survey.files("test", "golden", "previous")
    ]
    rows = sum(table.stored_rows for table in tables.values())
    report = CheckpointReport(
        job="checkpoint",
        status="failed" if EXIT_STATUSES[facts["verdict"]] else "ok",
        folder=output.folder,
        name=output.name,
        outputs=[],
        subsets=SubsetCounts(total=len(outcomes), reused=sum(outcome.reused for outcome in outcomes)),
        rows=Rows() if facts["problems"] else Rows(read=rows, written=rows),
        key=key_of(facts, {path: file.key for path, file in exports.items()}, [file.model_dump() for file in inputs]),
        config=config.model_dump(mode="json"),
        inputs=inputs,
        versions=library_versions("numpy", "prefect"),
        **facts,
    )
    report, is_unchanged = publisher.publish_files(exports, report, config)
    if not facts["problems"]:
        stage_of(config).keep_only(outcome.receipt for outcome in outcomes)
    return report.model_copy(update={"warnings": facts["warnings"]}), is_unchanged
