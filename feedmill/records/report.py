"""The report of `records`, and its summary."""

from feedmill.core import storage
from feedmill.core.report.manifest import Report, SubsetCounts
from feedmill.core.report.summaries import Bar, Chart, Summary, count, name_some
from feedmill.core.settings import Model
from feedmill.records.config import MAP_FILE, SPLITS
from feedmill.records.feature_map import Stamp
from feedmill.records.mapping import Mode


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


class SlotReport(Model):
    column: str
    offset: int
    size: int
    values: int
    new_ids: int = 0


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
    """Like `subsets`, which are scanned, for what is encoded: each file, or with `shuffle` all of one input."""
    feature_map: MapReport
    map_stamp: Stamp | None = None
    has_test_labels: bool = True
    """False if the test tables lack the recipe's labels, and so their records lack that feature."""
    counts: dict[str, int]

    def summarize(self) -> Summary:
        lines, feature_map = [], self.feature_map
        for split in SPLITS:
            if files := [file for file in self.files if file.path.startswith(f"{split}/")]:
                rows, records = sum(file.rows for file in files), sum(file.records for file in files)
                held = f"{count(rows, 'row')} in {count(records, 'record')}, {count(len(files), 'file')}"
                lines.append(f"{storage.join(self.folder, split)}: {held}")
        lines += [] if self.has_test_labels else ["The test tables have no label, so their records have none."]
        lines.append(
            f"{storage.join(self.folder, feature_map.path)} ({feature_map.mode}): "
            f"{count(feature_map.new_ids, 'new id')}; the embedding table needs {count(feature_map.table_size, 'row')}."
        )
        if unowned := [f"{name} {cells:,}" for name, cells in feature_map.cells_without_own_id.items()]:
            lines.append(f"Cells with an unknown or hashed id: {name_some(unowned)}.")
        lines += [f"{name.replace('_', ' ').capitalize()}: {number:,}." for name, number in self.counts.items()]
        slots = sorted(feature_map.slots, key=lambda slot: -slot.size)
        sizes = [Bar(slot.column, [slot.values, max(slot.size - slot.values, 0)], f"{slot.size:,}") for slot in slots]
        charts = [
            Chart("Slot sizes", sizes, ["Values", "Reserved or free"]),
            Chart.of_counts("New ids", {slot.column: slot.new_ids for slot in slots if slot.new_ids}),
            Chart.of_counts("Cells with an unknown or hashed id", feature_map.cells_without_own_id),
        ]
        return Summary(lines, charts=charts)
