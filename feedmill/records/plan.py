"""Planning a records run: first its subsets, and once they are scanned, its output files."""

from dataclasses import dataclass, replace
from functools import partial

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.core.hashing import key_of
from feedmill.core.publish.ownership import own_paths
from feedmill.core.reading.compressions import estimate_mb
from feedmill.core.reading.cutting import Subset, is_parquet
from feedmill.core.report.manifest import Rows
from feedmill.core.report.summaries import name_some
from feedmill.core.settings import nearest
from feedmill.core.storage import FileInfo
from feedmill.core.work.drop_limits import by_file, find_excess
from feedmill.core.work.receipts import Stage
from feedmill.core.work.rejects import total_rows
from feedmill.core.work.subsets import DoneSubset, SubsetPlan, make_plan
from feedmill.core.work.workers import Execution, Workload, choose_execution, overlapping
from feedmill.records.chunks import StoredChunk, stored_chunks
from feedmill.records.config import MAP_FILE, SPLITS, RecordsConfig
from feedmill.records.csv_tables import cut_rows
from feedmill.records.earlier_maps import earlier_map
from feedmill.records.features import Features
from feedmill.records.gate import TrainingFile
from feedmill.records.mapping import Mapping, Scanned, build_mapping
from feedmill.records.naming import name_files
from feedmill.records.parquet_tables import cut_row_groups
from feedmill.records.recipe import Recipe, load_recipe
from feedmill.records.scan import SubsetScanner
from feedmill.records.shards import Format, WriteUnit, cut_into, plan_units
from feedmill.records.slips import check_separators, refuse_leak, refuse_missing_labels, refuse_rounding
from feedmill.records.tables import choose_tables

STAGE_VERSION = 6

LEFT_OVER = "left_over"
PARSING_KEYS = {"columns", "header", "delimiter", "decimal", "quoting", "missing"}
SCAN_SECONDS_PER_MB = {"python": 0.001, "native": 0.008}
WRITE_SECONDS_PER_ROW = {"python": 4e-7, "native": 1e-6}


@dataclass(frozen=True)
class ScanPlan:
    config: RecordsConfig
    recipe: Recipe
    splits: list[str]
    """Of each of `work.files`."""
    work: SubsetPlan
    execution: Execution
    build: SubsetScanner
    warnings: list[str]

    @property
    def rows_per_record(self) -> int:
        if self.config.output_format == "parquet":
            return 1
        return self.config.rows_per_record or self.recipe.rows_per_record

    @property
    def has_test_labels(self) -> bool:
        return all(subset.layout["has_labels"] for subset in self.work.subsets)

    def stage(self, may_reuse: bool = True, writes_finals: bool = False, **recipe: object) -> Stage:
        """For what comes after the scan."""
        stage = self.config.stage(f"records {STAGE_VERSION}", recipe, folder="encoded")
        return stage.model_copy(update={"may_reuse": may_reuse and stage.may_reuse, "writes_finals": writes_finals})


@dataclass(frozen=True)
class Source:
    """An input file, scanned."""

    split: str
    uri: str
    chunks: list[StoredChunk]
    left_over: int

    @property
    def rows(self) -> int:
        """Those that are written."""
        return sum(chunk.summary.rows for chunk in self.chunks) - self.left_over


@dataclass(frozen=True)
class PlannedFile:
    path: str
    source: str
    rows: int


@dataclass(frozen=True)
class WritePlan:
    scan: ScanPlan
    done: list[DoneSubset]
    sources: list[Source]
    rows: Rows
    single_valued: list[str]
    """The multi columns in which no cell has several values."""
    mapping: Mapping
    files: list[PlannedFile]
    stage: Stage
    units: list[WriteUnit]
    """In the order of the files."""
    execution: Execution


def plan_scan(config: RecordsConfig, follows_quotes: bool = False) -> ScanPlan:
    recipe = load_recipe(config.recipe)
    for key, names in (("accept_drift", config.accept_drift), ("max_shift", config.max_shift)):
        for name in set(names) - set(recipe.columns) if isinstance(names, list | dict) else ():
            raise ConfigError(f"{key}: the recipe has no column {name}.{nearest(name, list(recipe.columns))}")
    inputs = {split: choose_tables(split, getattr(config, split) or [], config.recipe) for split in SPLITS}
    files: list[FileInfo] = [file for split in SPLITS for file in inputs[split].files]
    splits, tests = [split for split in SPLITS for _ in inputs[split].files], set(inputs["test"].files)
    refuse_leak((split, file.uri, storage.identity(file)) for split, file in zip(splits, files, strict=True))
    parsing = recipe.model_dump(mode="json", include=PARSING_KEYS)
    stage = config.stage(f"scan {STAGE_VERSION}", {"recipe": parsing})

    def cut(file: FileInfo) -> list[Subset]:
        if is_parquet(file.uri):
            return cut_row_groups(file, recipe, config.subset_bytes, file in tests)
        return cut_rows(file, recipe, config.subset_bytes, file in tests, follows_quotes)

    work = make_plan(stage, files, cut, [parsing, config.subset_bytes])
    pending_mb = estimate_mb((subset.file.uri, subset.size_bytes) for subset in work.pending())
    execution = choose_execution(config, Workload.of(len(work.pending()), pending_mb, **SCAN_SECONDS_PER_MB))
    refuse_missing_labels(work.subsets, {file.uri for file in tests})
    _refuse_strangers(config)  # this and the earlier map are checked before any work is done
    earlier_map(config, recipe)
    warnings = [warning for each in inputs.values() for warning in each.warnings]
    found = {name for subset in work.subsets for key in ("positions", "partition") for name in subset.layout[key]}
    warnings += [f'No file has the optional column "{name}".' for name in sorted(recipe.optional - found)]
    return ScanPlan(config, recipe, splits, work, execution, SubsetScanner(recipe, execution.threads), warnings)


def _account(plan: ScanPlan, done: list[DoneSubset], sources: list[Source]) -> Rows:
    left_over, size = sum(source.left_over for source in sources), plan.rows_per_record
    rows = total_rows(done) + Rows(written=-left_over, dropped={LEFT_OVER: left_over})
    for split in dict.fromkeys(plan.splits):
        if not any(source.rows for source in sources if source.split == split):
            fix = f"none has the {size:,} rows of one record. Lower rows_per_record" if size > 1 else "they have no row"
            raise InputError(f"{name_some([each.uri for each in sources if each.split == split])}: {fix}.")
    kept = [
        total_rows(own) + Rows(written=-each.left_over, dropped={LEFT_OVER: each.left_over})
        for own, each in zip(by_file(plan.work, done), sources, strict=True)
    ]
    if excess := find_excess(plan.work, kept, {}, plan.config.max_dropped):
        raise InputError(
            f"{excess.rows.dropped[LEFT_OVER]:,} of {excess.rows.read:,} rows{excess.scope} would be left over after "
            f"each file's last full record of {size:,}. "
            f"Lower rows_per_record, use larger input files, or {excess.limit}."
        )
    return rows


def _plan_files(plan: ScanPlan, sources: list[Source]) -> list[list[PlannedFile]]:
    """For each source."""
    least, size = plan.config.rows_per_file or plan.recipe.rows_per_file, plan.rows_per_record
    planned = []
    for split in dict.fromkeys(plan.splits):
        members = [source for source in sources if source.split == split]
        file_rows = [cut_into(source.rows, -(-(least or source.rows or 1) // size) * size) for source in members]
        names = name_files(
            [source.uri for source in members], list(map(len, file_rows)), bool(least), plan.config.suffix
        )
        for source, counts, of_source in zip(members, file_rows, names, strict=True):
            pairs = zip(of_source, counts, strict=True)
            planned.append([PlannedFile(f"{split}/{name}", source.uri, rows) for name, rows in pairs])
    return planned


def _refuse_strangers(config: RecordsConfig) -> None:
    output, ours = config.target, set(map(config.target.uri, own_paths(config.target)))
    present = [file.uri for split in SPLITS for file in storage.list_folder(output.uri(split)).files]
    if strangers := [uri for uri in present if uri.endswith(config.suffix) and uri not in ours]:
        raise ConfigError(
            f"{name_some(strangers, 3)}: feedmill did not write this, yet a trainer would read it too. "
            "Move it away, or choose another output."
        )
    for uri in map(output.uri, [output.rejects_path, *[MAP_FILE] * (config.map_mode == "fit")]):
        if uri not in ours and storage.stat(uri):
            raise ConfigError(f"{uri}: feedmill did not write this here, and may replace it. Move it away.")


def plan_writing(plan: ScanPlan, done: list[DoneSubset]) -> WritePlan:
    config, recipe, sources, stage = plan.config, plan.recipe, [], plan.work.stage
    all_chunks = overlapping(partial(stored_chunks, stage), by_file(plan.work, done), stage.folder)
    for split, file, chunks in zip(plan.splits, plan.work.files, all_chunks, strict=True):
        left_over = sum(chunk.summary.rows for chunk in chunks) % plan.rows_per_record
        sources.append(Source(split, file.uri, chunks, left_over))
    rows = _account(plan, done, sources)
    contents = (key_of([item.unit.subset.content_hash for item in own]) for own in by_file(plan.work, done))
    hashed = [(each, content) for each, content in zip(sources, contents, strict=True) if each.chunks]
    refuse_leak((each.split, each.uri, content) for each, content in hashed)
    chunks = [chunk for source in sources for chunk in source.chunks]
    single_valued = check_separators(recipe, done, chunks)
    refuse_rounding(recipe, chunks)
    training = [TrainingFile(each.uri, content, each.chunks) for each, content in hashed if each.split == "train"]
    stored = set() if config.force else plan.stage().stored_keys()
    mapping = build_mapping(Scanned(config, recipe, training, chunks), plan.stage(may_reuse=bool(stored)))

    seed, features = config.seed if config.shuffle else None, Features(mapping.layout)
    form = Format(recipe, features, config.output_format == "parquet", plan.rows_per_record, config.is_gzip, seed)
    slots = mapping.layout.slots.values()
    stage = plan.stage(
        may_reuse=bool(stored),
        writes_finals=storage.is_s3(config.target.folder) and storage.is_s3(config.target.work_folder),
        **config.settings_in_key() | {"rows_per_record": plan.rows_per_record},
        recipe=[plan.work.stage.recipe, mapping.layout.kind, mapping.layout.features],
        buckets=[slot.model_dump() for slot in slots if slot.edges is not None],
        scalings={name: each.model_dump() for name, each in mapping.layout.scalings.items()},
        padding=[slot.padding_id for slot in slots],
    )
    files, ids, units = _plan_files(plan, sources), iter(mapping.ids), []
    for source, of_source in zip(sources, files, strict=True):
        with_ids = [(chunk, next(ids)) for chunk in source.chunks]
        has_labels = source.split != "test" or plan.has_test_labels
        names = [name for name, feature in features.described.items() if has_labels or not feature.is_label]
        units += plan_units(stage, form, with_ids, [file.rows for file in of_source], names)
    pending = [sum(unit.file_rows) for unit in units if unit.key() not in stored]
    execution = choose_execution(config, Workload.of(len(pending), sum(pending), **WRITE_SECONDS_PER_ROW))
    units = [replace(unit, threads=execution.threads) for unit in units]
    flat = [file for of_source in files for file in of_source]
    return WritePlan(plan, done, sources, rows, single_valued, mapping, flat, stage, units, execution)
