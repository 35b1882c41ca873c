"""A dump's tables, slots and shapes, for `inspect`."""

from typing import Any

from feedmill.checkpoints.dumps import Dump
from feedmill.checkpoints.findings import Findings
from feedmill.checkpoints.structure import KEYS, check_tables
from feedmill.core import storage
from feedmill.core.examining import FileFormat, Inspection
from feedmill.core.report.summaries import Summary, count


def _has_tables(dump: Dump) -> bool:
    folders = (uri for table in dump.list_folder(dump.path).folders for uri in dump.list_folder(table).folders)
    return any(storage.name(uri) in (KEYS, "rank0") for uri in folders)


def describe_checkpoints(path: str) -> list[dict[str, Any]]:
    """Nothing if the path is no dump."""
    dump, described = Dump(storage.absolute(path, is_any_scheme=True)), []
    if dump.is_checkpoint_folder and not _has_tables(dump):
        return []
    for step in sorted(dump.steps(with_others=False), key=lambda step: step or 0):
        tables, found = {}, Findings()
        for name, table in check_tables(dump, step, found).items():
            if table:
                keys = table.stored_rows if len(table.layers) == 1 else len(table.keys())
                tables[name] = {"keys": keys, "slots": {slot: [keys, each.dim] for slot, each in table.slots.items()}}
        folder = dump.checkpoint_folder(step) or dump.path
        described.append({"folder": folder, "step": step, "tables": tables, "problems": found.problems})
    return described


class Dumps(FileFormat):
    def inspect_alone(self, path: str) -> Inspection | None:
        lines = []
        for each in (checkpoints := describe_checkpoints(path)):
            lines += [each["folder"], *(f"  {problem['code']}: {problem['message']}" for problem in each["problems"])]
            for name, table in each["tables"].items():
                lines.append(f"  {name}: {count(table['keys'], 'key')}")
                lines += [f"    {slot}: float32 {shape}" for slot, shape in table["slots"].items()]
        return Inspection(summary=Summary(lines), checkpoints=checkpoints) if checkpoints else None
