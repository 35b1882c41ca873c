"""The end of a checkpoint run: its report, and publishing."""

from functools import partial

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.export import write_export
from feedmill.checkpoints.findings import EXIT_STATUSES
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.plan import EXPORT_FOLDER, Outcome, identity, stage_of
from feedmill.checkpoints.report import CheckpointReport
from feedmill.checkpoints.survey import Survey
from feedmill.checkpoints.tables import Table
from feedmill.core.hashing import key_of
from feedmill.core.publish.outputs import report_basics
from feedmill.core.publish.publisher import NewFile, Publisher
from feedmill.core.report.manifest import InputFile, Rows, SubsetCounts


def _count_keys(tables: list[Table], outcomes: list[Outcome]) -> int:
    """As their checks found them. No check counts the keys of a table that the golden side lacks."""
    counted = {
        each.table_file: each.facts[key] for each in outcomes for key in each.facts.keys() & {"keys", "keys_test"}
    }
    return sum(counted.get(table.files[0].uri) or len(table.index()[1]) for table in tables)


def publish_report(
    config: CheckpointConfig, survey: Survey, facts: Facts, outcomes: list[Outcome], publisher: Publisher
) -> tuple[CheckpointReport, bool]:
    """Also for a bad verdict, so that an earlier good one does not stay. Says whether nothing had to be written."""
    tables = dict[str, Table]()
    for step, sides in survey.steps.items():
        folder = EXPORT_FOLDER if len(survey.steps) == 1 else f"{EXPORT_FOLDER}/step-{step}"
        tables |= {f"{folder}/{name}.parquet": table for name, table in sides["test"].whole_tables.items()}
    exports = {
        path: NewFile(key_of(identity(table)), partial(write_export, table))
        for path, table in tables.items()
        if config.export and not facts["problems"]
    }
    inputs = [
        InputFile(path=file.uri, size_bytes=file.size_bytes, fingerprint=file.version)
        for file in survey.files("test", "golden", "previous")
    ]
    rows = sum(table.stored_rows for table in tables.values())
    report = CheckpointReport(
        **report_basics("checkpoint", config),
        status="failed" if EXIT_STATUSES[facts["verdict"]] else "ok",
        outputs=[],
        subsets=SubsetCounts(total=len(outcomes), reused=sum(outcome.reused for outcome in outcomes)),
        rows=Rows() if facts["problems"] else Rows(read=rows, written=rows),
        key=key_of(facts, {path: file.key for path, file in exports.items()}, [file.model_dump() for file in inputs]),
        inputs=inputs,
        **facts,
    )
    owed = {"keys": _count_keys([tables[path] for path in exports], outcomes)}
    report, is_unchanged = publisher.publish_files(exports, report, config, owed)
    if not facts["problems"]:
        stage_of(config).keep_only(outcome.receipt for outcome in outcomes)
    return report.model_copy(update={"warnings": facts["warnings"]}), is_unchanged
