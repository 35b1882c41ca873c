"""A dump's tables, slots and shapes, for `inspect`."""

from typing import Any

from feedmill.checkpoints.dumps import Dump
from feedmill.checkpoints.findings import Findings
from feedmill.checkpoints.formats import check_tables
from feedmill.core import storage
from feedmill.core.examining import FileFormat, Inspection
from feedmill.core.report.summaries import Summary, count


def describe_checkpoints(path: str) -> list[dict[str, Any]]:
    """Nothing if the path is no dump."""
    dump, described = Dump(storage.absolute(path, is_any_scheme=True)), []
    places = [dump.path] if dump.is_checkpoint_folder else [place for _, place in dump.checkpoints()]
    formats = {dump.format_at(place).format for place in places}
    if "unknown" in formats and formats <= {"unknown", "RecSDK"}:
        return []
    if dump.is_checkpoint_folder and formats == {"RecSDK"} and not dump.has_recsdk_tables:
        return []
    for step in sorted(dump.steps(with_others=False), key=lambda step: step or 0):
        tables, found = {}, Findings()
        for name, table in check_tables(dump, step, found).items():
            if table:
                keys = table.stored_rows if len(table.layers) < 2 else len(table.keys())
                shapes = {slot: [keys, each.dim] for slot, each in table.slots.items()}
                tables[name] = {
                    "keys": keys,
                    "slots": shapes,
                    "types": {slot: table.slots[slot].dtype for slot in shapes},
                }
        folder = dump.checkpoint_folder(step) or dump.path
        described.append(
            {
                "folder": folder,
                "format": dump.format_at(folder).format,
                "step": step,
                "tables": tables,
                "problems": found.problems,
            }
        )
    return described


class Dumps(FileFormat):
    def inspect_alone(self, path: str) -> Inspection | None:
        lines = []
        for each in (checkpoints := describe_checkpoints(path)):
            lines.append(f"{each['folder']} ({each['format']})")
            lines += [f"  {problem['code']}: {problem['message']}" for problem in each["problems"]]
            for name, table in each["tables"].items():
                lines.append(f"  {name}: {count(table['keys'], 'key')}")
                lines += [f"    {slot}: {table['types'][slot]} {shape}" for slot, shape in table["slots"].items()]
        return Inspection(summary=Summary(lines), checkpoints=checkpoints) if checkpoints else None
