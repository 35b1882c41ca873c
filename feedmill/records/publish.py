"""The end of a records run: its report, and publishing. A file that would be the same is not written again."""

from collections.abc import Iterator
from itertools import islice

from feedmill import progress
from feedmill.config import Model
from feedmill.hashing import key_of
from feedmill.manifest import OutputFile, Report, SubsetCounts, add_counts, library_versions
from feedmill.publishing import Publisher
from feedmill.records.config import MAP_FILE
from feedmill.records.mapping import DATA_ROLE, Mode
from feedmill.records.plan import LEFT_OVER, WritePlan
from feedmill.records.shards import Written, feature_widths
from feedmill.rejects import Reject, write_reject, write_rejects
from feedmill.swapping import Staging
from feedmill.workers import map_in_order, usable_cores


class Feature(Model):
    dtype: str
    width: int
    """Values for each row."""
    columns: list[str]


class RecordFile(Model):
    path: str
    source: str
    records: int
    rows: int
    key: str


class SlotReport(Model):
    column: str
    offset: int
    size: int
    values: int


class MapReport(Model):
    path: str = MAP_FILE
    mode: Mode
    table_size: int
    """The rows that the embedding table must now have."""
    new_ids: int
    slots: list[SlotReport]
    cells_without_own_id: dict[str, int]


class RecordsReport(Report):
    features: dict[str, Feature]
    rows_per_record: int
    gzip: bool
    files: list[RecordFile]
    pieces: SubsetCounts
    """Like `subsets`, which are scanned, for the pieces of files that are encoded."""
    feature_map: MapReport
    counts: dict[str, int]


def _left_over_lines(plan: WritePlan) -> Iterator[tuple[str, int]]:
    for source in plan.sources:
        lines: list[int] = []
        for chunk in reversed(source.chunks):
            if len(lines) < source.left_over:
                lines = chunk.read_rows(plan.scan.recipe)[0][len(lines) - source.left_over :].tolist() + lines
        yield from ((source.uri, line) for line in lines)


def _describe_map(plan: WritePlan) -> MapReport:
    mapping, fields = plan.mapping, set(SlotReport.model_fields)
    return MapReport(
        mode=mapping.mode,
        table_size=mapping.layout.table_size,
        new_ids=mapping.new_ids,
        slots=[SlotReport(**slot.model_dump(include=fields)) for slot in mapping.layout.slots.values()],
        cells_without_own_id=mapping.cells_without_own_id,
    )


def publish_records(plan: WritePlan, written: list[Written], publisher: Publisher) -> tuple[RecordsReport, bool]:
    """The report, and whether the published files were already the right ones."""
    scan, config, recipe, output = plan.scan, plan.scan.config, plan.scan.recipe, publisher.output
    all_pieces = ((item.receipt, str(piece)) for item in written for piece in range(len(item.receipt.files)))
    pieces = {file.path: list(islice(all_pieces, len(file.piece_rows))) for file in plan.files}
    files = [
        RecordFile(
            path=file.path,
            source=file.source,
            records=sum(file.piece_rows) // scan.rows_per_record,
            rows=sum(file.piece_rows),
            key=key_of([receipt.files[role].content_hash for receipt, role in pieces[file.path]]),
        )
        for file in plan.files
    ]
    scanned = [(item.subset.file.uri, item.receipt.key) for item in plan.done]
    key = key_of([file.model_dump() for file in files], plan.mapping.map_receipt.key, scanned)

    def report(outputs: list[OutputFile]) -> RecordsReport:
        return RecordsReport(
            job="records",
            folder=output.folder,
            name=output.name,
            outputs=outputs,
            rows=plan.rows,
            warnings=scan.warnings + plan.mapping.warnings,
            key=key,
            config=config.model_dump(mode="json"),
            versions=library_versions("numpy", "pyarrow", "prefect"),
            features={
                feature: Feature(dtype=recipe.dtype_of(feature), width=width, columns=recipe.features[feature])
                for feature, width in feature_widths(recipe).items()
            },
            rows_per_record=scan.rows_per_record,
            gzip=config.gzip,
            files=files,
            pieces=SubsetCounts(total=len(written), reused=sum(item.reused for item in written)),
            feature_map=_describe_map(plan),
            counts=add_counts(item.receipt.tally.counts for item in plan.done),
            **scan.work.report_fields(plan.done),
        )

    def write(staging: Staging) -> RecordsReport:
        published = {} if config.force else publisher.intact_files()
        earlier_keys = {file["path"]: file["key"] for file in getattr(output.read_manifest(), "files", [])}

        def stage_file(file: RecordFile) -> None:
            if not (
                earlier_keys.get(file.path) == file.key
                and file.path in published
                and staging.keep(published[file.path])
            ):
                with staging.create(file.path) as writer:
                    for block in (
                        block for receipt, role in pieces[file.path] for block in plan.stage.read(receipt, role)
                    ):
                        writer.write(block)
                        progress.advance(len(block))

        progress.begin("Publishing", sum(file.size_bytes for item in written for file in item.receipt.files.values()))
        list(map_in_order(stage_file, files, config.workers or usable_cores()))
        with staging.create(MAP_FILE, is_never_absent=True) as writer:
            writer.write(plan.stage.read_bytes(plan.mapping.map_receipt, DATA_ROLE))
        if plan.rows.dropped:
            with staging.create(output.rejects_path) as writer:
                write_rejects(scan.work.stage, plan.done, writer)
                for source, line in _left_over_lines(plan):
                    write_reject(source, line, Reject(LEFT_OVER), writer)
        return report(staging.outputs)

    kept = None if config.force else publisher.unchanged(key, RecordsReport)
    result = report(kept.outputs) if kept else publisher.publish(write)
    scan.work.finish(plan.done, config.keep_subsets)
    needed = [plan.mapping.map_receipt, *plan.mapping.ids, *(item.receipt for item in written)]
    plan.stage.keep_only(needed if config.keep_subsets else [])
    return result, kept is not None
