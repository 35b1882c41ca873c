"""The report of `records` in words."""

from typing import TYPE_CHECKING

from feedmill import storage
from feedmill.inputs import name_some
from feedmill.records.config import SPLITS
from feedmill.summaries import Bar, Chart, Summary, count

if TYPE_CHECKING:
    from feedmill.records.publish import RecordsReport


def summarize(report: "RecordsReport") -> Summary:
    lines, feature_map = [], report.feature_map
    for split in SPLITS:
        if files := [file for file in report.files if file.path.startswith(f"{split}/")]:
            rows, records = sum(file.rows for file in files), sum(file.records for file in files)
            where = storage.join(report.folder, split)
            lines.append(f"{where}: {count(rows, 'row')} in {count(records, 'record')}, {count(len(files), 'file')}")
    lines.append(
        f"{storage.join(report.folder, feature_map.path)} ({feature_map.mode}): "
        f"{count(feature_map.new_ids, 'new id')}; the embedding table needs {count(feature_map.table_size, 'row')}."
    )
    if unowned := [f"{name} {cells:,}" for name, cells in feature_map.cells_without_own_id.items()]:
        lines.append(f"Cells with an unknown or hashed id: {name_some(unowned)}.")
    lines += [f"{name.replace('_', ' ').capitalize()}: {number:,}." for name, number in report.counts.items()]
    slots = sorted(feature_map.slots, key=lambda slot: -slot.size)
    sizes = [Bar(slot.column, [slot.values, max(slot.size - slot.values, 0)], f"{slot.size:,}") for slot in slots]
    charts = [
        Chart("Slot sizes", sizes, ["Values", "Reserved or free"]),
        Chart.of_counts("New ids", {slot.column: slot.new_ids for slot in slots if slot.new_ids}),
        Chart.of_counts("Cells with an unknown or hashed id", feature_map.cells_without_own_id),
    ]
    return Summary(lines, charts=charts)
