"""The end of a records run: its report, and publishing. A file that would be the same is not written again."""

from collections.abc import Iterator
from functools import partial

from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.staging import NewFile, Staging
from feedmill.core.reading.reasons import Reject
from feedmill.core.report.manifest import Counts, add_counts
from feedmill.core.storage import Write
from feedmill.core.work.drop_limits import by_file
from feedmill.core.work.rejects import total_rows, write_reject, write_rejects
from feedmill.core.work.units import Done, count_reuse
from feedmill.core.work.workers import threads_for
from feedmill.records.config import MAP_FILE
from feedmill.records.earlier_maps import drop_stamp, keep_stamp
from feedmill.records.features import Features
from feedmill.records.figures import ColumnReport
from feedmill.records.mapping import DATA_ROLE
from feedmill.records.plan import LEFT_OVER, ScanPlan, WritePlan
from feedmill.records.report import MapReport, RecordFile, RecordsReport, SlotReport
from feedmill.records.shards import WriteUnit


def _left_over_lines(plan: WritePlan) -> Iterator[tuple[str, int]]:
    for source in plan.sources:
        lines: list[int] = []
        for chunk in reversed(source.chunks):
            if len(lines) < source.left_over:
                lines = chunk.read_rows(plan.scan.recipe)[0][len(lines) - source.left_over :].tolist() + lines
        yield from ((source.uri, line) for line in lines)


def _write_rejects(plan: WritePlan, write: Write) -> None:
    write_rejects(plan.scan.work.stage, plan.done, write)
    for source, line in _left_over_lines(plan):
        write_reject(source, line, Reject(LEFT_OVER), write)


def _doubts(plan: WritePlan) -> Iterator[str]:
    columns = plan.scan.recipe.used
    if not any(column.role == "label" for column in columns.values()):
        yield "The recipe has no column with the role label, so the records have none."
    for name in plan.single_valued:
        yield f'No cell of column "{name}" has several values. Check its separator, {columns[name].separator!r}.'


def _describe_map(plan: WritePlan) -> MapReport:
    mapping, fields = plan.mapping, set(SlotReport.model_fields)
    return MapReport(
        mode=mapping.mode,
        table_size=mapping.layout.table_size,
        table_sizes=mapping.layout.table_sizes,
        new_ids=sum(mapping.new_ids.values()),
        slots=[
            SlotReport(**slot.model_dump(include=fields), new_ids=mapping.new_ids[slot.column])
            for slot in mapping.layout.slots.values()
        ],
        cells_without_own_id=mapping.cells_without_own_id,
    )


def _rows_in(file: RecordFile, encoded: Counts, scan: ScanPlan) -> Counts:
    return {f"{file.path.partition('/')[0]} rows": encoded["records"] * scan.rows_per_record}


def _owed(plan: WritePlan) -> Counts:
    """What the scan has found in each input file, without what is left over after its last full record."""
    scan = plan.scan
    scanned = (total_rows(own).written for own in by_file(scan.work, plan.done))
    pairs = zip(scan.splits, scanned, strict=True)
    return add_counts({f"{split} rows": rows - rows % scan.rows_per_record} for split, rows in pairs)


def publish_records(plan: WritePlan, written: list[Done[WriteUnit]], publisher: Publisher) -> RecordsReport:
    scan, config, recipe, output = plan.scan, plan.scan.config, plan.scan.recipe, publisher.output
    files = [
        RecordFile(path=file.path, source=file.source, records=file.rows // scan.rows_per_record, rows=file.rows)
        for file in plan.files
    ]
    scanned = key_of([(item.unit.subset.file.uri, item.receipt.key) for item in plan.done], scan.rows_per_record)
    encoded = ((item.receipt, str(number)) for item in written for number in range(len(item.receipt.files)))
    new_files = {
        file.path: NewFile.copy_of(plan.stage, receipt, role, _rows_in(file, receipt.tally.holds[role], scan))
        for file, (receipt, role) in zip(files, encoded, strict=True)
    }
    map_key = key_of(plan.mapping.map_receipt.files[DATA_ROLE].content_hash)
    keys = [*(file.key for file in new_files.values()), map_key, *[scanned] * bool(plan.rows.dropped)]
    if plan.rows.dropped:
        new_files[output.rejects_path] = NewFile(scanned, partial(_write_rejects, plan))

    def write(staging: Staging) -> None:
        staging.owed = _owed(plan)
        staging.add_files(new_files, threads_for(config))
        with staging.create(MAP_FILE, is_never_absent=True) as writer:
            for block in plan.stage.read(plan.mapping.map_receipt, DATA_ROLE):
                writer.write(block)

    baseline = plan.mapping.baseline
    known = scan.work.report_fields(plan.done) | {
        "rows": plan.rows,
        "warnings": scan.warnings + plan.mapping.warnings + list(_doubts(plan)),
        "key": key_of([file.model_dump() for file in files], keys, scanned),
        "features": Features(plan.mapping.layout).described,
        "output_format": config.output_format,
        "columns": {name: ColumnReport.of(each) for name, each in baseline.figures.items() if name in recipe.used},
        "shifts": baseline.shifts,
        "rows_per_record": scan.rows_per_record,
        "gzip": config.is_gzip,
        "files": files,
        "pieces": count_reuse(written),
        "feature_map": _describe_map(plan),
        "map_stamp": plan.mapping.stamp,
        "has_test_labels": scan.has_test_labels,
        "counts": add_counts(item.receipt.tally.counts for item in plan.done),
    }
    if config.map_mode == "fit":
        drop_stamp(output.folder)
    report = publisher.publish(RecordsReport, config, known, write)
    keep_stamp(output.folder, plan.mapping.stamp)
    scan.work.finish(plan.done, config.keep_subsets)
    needed = [plan.mapping.map_receipt, *plan.mapping.ids, *(item.receipt for item in written)]
    plan.stage.keep_only(needed if config.keep_subsets else [])
    return report
