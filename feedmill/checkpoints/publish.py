"""The end of a checkpoint run: its report, and publishing."""

import re
from functools import partial

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.export import write_export
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.plan import EXPORT_FOLDER, CheckUnit, identity, stage_of
from feedmill.checkpoints.report import CheckpointReport
from feedmill.checkpoints.survey import Survey
from feedmill.checkpoints.tables import Table
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.staging import NewFile, Staging
from feedmill.core.report.manifest import InputFile, Rows
from feedmill.core.work.units import Done, count_reuse
from feedmill.core.work.workers import threads_for


def _file_name(table: str) -> str:
    """A tensor's name may be any text."""
    return re.sub(r"^\.|[/\x00-\x1f]|%(?=[0-9A-F]{2})", lambda found: f"%{ord(found[0]):02X}", table) + ".parquet"


def _count_keys(tables: list[Table], outcomes: list[Done[CheckUnit]]) -> int:
    """As their checks found them. No check counts the keys of a table that the golden side lacks."""
    counted = {}
    for unit in (item.unit for item in outcomes):
        for key in unit.facts.keys() & {"keys", "keys_test"}:
            counted[unit.files[0].uri, unit.name.partition(" ")[2]] = unit.facts[key]
    return sum(counted.get((table.files[0].uri, table.name)) or int(table.live_rows().sum()) for table in tables)


def publish_report(
    config: CheckpointConfig, survey: Survey, facts: Facts, outcomes: list[Done[CheckUnit]], publisher: Publisher
) -> CheckpointReport:
    """Also for a bad verdict, so that an earlier good one does not stay."""
    tables = dict[str, Table]()
    for step, sides in survey.steps.items():
        folder = EXPORT_FOLDER if len(survey.steps) == 1 else f"{EXPORT_FOLDER}/step-{step}"
        tables |= {f"{folder}/{_file_name(name)}": table for name, table in sides["test"].whole_tables.items()}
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

    def write(staging: Staging) -> None:
        staging.owed = {"keys": _count_keys([tables[path] for path in exports], outcomes)}
        staging.add_files(exports, threads_for(config))

    known = facts | {
        "subsets": count_reuse(outcomes),
        "rows": Rows() if facts["problems"] else Rows(read=rows, written=rows),
        "key": key_of(facts, {path: file.key for path, file in exports.items()}, list(map(dict, inputs))),
        "inputs": inputs,
    }
    report = publisher.publish(CheckpointReport, config, known, write)
    if not facts["problems"]:
        stage_of(config).keep_only(item.receipt for item in outcomes if config.keep_subsets)
    return report.model_copy(update={"warnings": facts["warnings"]})
