"""The end of a records run: its report, and publishing. A file that would be the same is not written again."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from feedmill.core.hashing import key_of
from feedmill.core.publish.outputs import report_basics
from feedmill.core.publish.publisher import NewFile, Publisher
from feedmill.core.report.manifest import Counts, SubsetCounts, add_counts
from feedmill.core.storage import Write
from feedmill.core.work.drop_limits import by_file
from feedmill.core.work.rejects import Reject, total_rows, write_reject, write_rejects
from feedmill.records.config import MAP_FILE
from feedmill.records.earlier_maps import drop_stamp, keep_stamp
from feedmill.records.mapping import DATA_ROLE
from feedmill.records.plan import LEFT_OVER, ScanPlan, WritePlan
from feedmill.records.report import Feature, MapReport, RecordFile, RecordsReport, SlotReport
from feedmill.records.shards import Written, feature_widths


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


def publish_records(plan: WritePlan, written: list[Written], publisher: Publisher) -> tuple[RecordsReport, bool]:
    """The report, and whether the published files were already the right ones."""
    scan, config, recipe, output = plan.scan, plan.scan.config, plan.scan.recipe, publisher.output
    files = [
        RecordFile(path=file.path, source=file.source, records=file.rows // scan.rows_per_record, rows=file.rows)
        for file in plan.files
    ]
    scanned = key_of([(item.subset.file.uri, item.receipt.key) for item in plan.done], scan.rows_per_record)
    encoded = ((item.receipt, str(number)) for item in written for number in range(len(item.receipt.files)))
    new_files = {
        file.path: NewFile.copy_of(plan.stage, receipt, role, _rows_in(file, receipt.tally.holds[role], scan))
        for file, (receipt, role) in zip(files, encoded, strict=True)
    }
    feature_map = NewFile.copy_of(plan.stage, plan.mapping.map_receipt, DATA_ROLE)
    new_files[MAP_FILE] = replace(feature_map, is_never_absent=True)
    if plan.rows.dropped:
        new_files[output.rejects_path] = NewFile(scanned, partial(_write_rejects, plan))
    report = RecordsReport(
        **report_basics("records", config, "pyarrow"),
        outputs=[],
        rows=plan.rows,
        warnings=scan.warnings + plan.mapping.warnings + list(_doubts(plan)),
        key=key_of([file.model_dump() for file in files], [file.key for file in new_files.values()], scanned),
        features={
            feature: Feature(dtype=recipe.dtype_of(feature), width=width, columns=recipe.features[feature])
            for feature, width in feature_widths(recipe).items()
        },
        rows_per_record=scan.rows_per_record,
        gzip=config.gzip,
        files=files,
        pieces=SubsetCounts(total=len(written), reused=sum(item.reused for item in written)),
        feature_map=_describe_map(plan),
        map_stamp=plan.mapping.stamp,
        has_test_labels=scan.has_test_labels,
        counts=add_counts(item.receipt.tally.counts for item in plan.done),
        **scan.work.report_fields(plan.done),
    )
    if config.map_mode == "fit":
        drop_stamp(output.folder)
    result = publisher.publish_files(new_files, report, config, _owed(plan))
    keep_stamp(output.folder, plan.mapping.stamp)
    scan.work.finish(plan.done, config.keep_subsets)
    needed = [plan.mapping.map_receipt, *plan.mapping.ids, *(item.receipt for item in written)]
    plan.stage.keep_only(needed if config.keep_subsets else [])
    return result
