"""The report of `records`, and its summary."""

from collections.abc import Iterator

from feedmill.core import storage
from feedmill.core.report.manifest import Report, SubsetCounts
from feedmill.core.report.summaries import Bar, Chart, Summary, count, name_some
from feedmill.core.settings import Model
from feedmill.records.config import MAP_FILE, SPLITS
from feedmill.records.feature_map import Stamp
from feedmill.records.features import Feature
from feedmill.records.figures import ColumnReport
from feedmill.records.mapping import Mode
from feedmill.records.shifts import Shift

NOTABLE_SHIFT, DRAWN_SHIFTS, DRAWN_SHARES = 0.1, 4, 10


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
    """The rows that the embedding table must now have, or all tables together."""
    table_sizes: dict[str, int] = {}
    """With `layout: columns`, those of each table."""
    new_ids: int
    slots: list[SlotReport]
    cells_without_own_id: dict[str, int]


class RecordsReport(Report):
    features: dict[str, Feature]
    output_format: str = "tfrecord"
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
    columns: dict[str, ColumnReport] = {}
    """Of the newest training files."""
    shifts: list[Shift] = []
    """From the files before those, largest first."""

    def _shift_charts(self) -> Iterator[Chart]:
        bars = [Bar(f"{each.column}, {each.description}", [each.size], f"{each.size:.3f}") for each in self.shifts[:20]]
        yield Chart("Shifts since the last good run", bars)
        for shift in self.shifts[:DRAWN_SHIFTS]:
            changed = sorted(shift.now, key=lambda what: -abs(shift.now[what] - shift.before[what]))[:DRAWN_SHARES]
            bars = [
                Bar(f"{what}, {when}", [0] * place + [shares[what]] + [0] * (1 - place), f"{shares[what]:.1%}")
                for what in filter(changed.__contains__, shift.now)
                for place, (when, shares) in enumerate([("now", shift.now), ("before", shift.before)])
            ]
            yield Chart(f"Column {shift.column}", bars, ["Now", "Before"])

    def summarize(self) -> Summary:
        lines, feature_map = [], self.feature_map
        for split in SPLITS:
            if files := [file for file in self.files if file.path.startswith(f"{split}/")]:
                rows, records = sum(file.rows for file in files), sum(file.records for file in files)
                in_records = f" in {count(records, 'record')}" * (self.output_format == "tfrecord")
                held = f"{count(rows, 'row')}{in_records}, {count(len(files), 'file')}"
                lines.append(f"{storage.join(self.folder, split)}: {held}")
        lines += [] if self.has_test_labels else ["The test tables have no label, so their records have none."]
        needs = f"the embedding table needs {count(feature_map.table_size, 'row')}"
        if sizes := sorted(feature_map.table_sizes.items(), key=lambda pair: -pair[1]):
            needs = f"rows of the embedding tables: {name_some([f'{table} {rows:,}' for table, rows in sizes])}"
        path = storage.join(self.folder, feature_map.path)
        lines.append(f"{path} ({feature_map.mode}): {count(feature_map.new_ids, 'new id')}; {needs}.")
        if notable := [f"{each.column} ({each.description})" for each in self.shifts if each.size >= NOTABLE_SHIFT]:
            lines.append(f"Largest shifts: {name_some(notable, 3)}.")
        if unowned := [f"{name} {cells:,}" for name, cells in feature_map.cells_without_own_id.items()]:
            lines.append(f"Cells with an unknown or hashed id: {name_some(unowned)}.")
        lines += [f"{name.replace('_', ' ').capitalize()}: {number:,}." for name, number in self.counts.items()]
        slots = sorted(feature_map.slots, key=lambda slot: -slot.size)
        bars = [Bar(slot.column, [slot.values, max(slot.size - slot.values, 0)], f"{slot.size:,}") for slot in slots]
        charts = [
            *self._shift_charts(),
            Chart("Slot sizes", bars, ["Values", "Reserved or free"]),
            Chart.of_counts("New ids", {slot.column: slot.new_ids for slot in slots if slot.new_ids}),
            Chart.of_counts("Cells with an unknown or hashed id", feature_map.cells_without_own_id),
        ]
        return Summary(lines, charts=charts)
