"""One device's work: from its slices to its files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.report.manifest import Rows, add_counts
from feedmill.core.work.bundles import BundleReader
from feedmill.core.work.receipts import Tally, WorkFiles
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.database import write_database
from feedmill.tasklogs.device import read_platform
from feedmill.tasklogs.facts import DeviceFacts, gather_facts
from feedmill.tasklogs.folders import SLICES, info_file, slices_of
from feedmill.tasklogs.kernels import write_durations
from feedmill.tasklogs.lines import Lines, make_lines, write_suspects, write_task_times
from feedmill.tasklogs.operations import find_operations, write_operations
from feedmill.tasklogs.operator_times import write_operator_durations
from feedmill.tasklogs.pairing import Log, match
from feedmill.tasklogs.stragglers import find_meetings
from feedmill.tasklogs.timeline import write_timeline

DATABASE, TASK_TIMES, TIMELINE, SUSPECTS = "soc_log.db", "task_time.csv", "timeline.json", "suspect_pairs.csv"
OPERATIONS = "op_summary.csv"
FACTS_ROLE, DURATIONS_ROLE, OPERATORS_ROLE, MEETINGS_ROLE = "facts", "durations", "operators", "meetings"


def _notes(reader: BundleReader) -> Iterator[str]:
    files = reader.bundle.files
    if not info_file(reader.bundle, "end_info"):
        yield "it has no end_info, so the capture was cut off or is still running"
    for name in slices_of(reader.bundle, SLICES).values():
        mark = reader.read(f"{name}.done") if f"{name}.done" in files else b""
        stated = re.search(rb"filesize\s*:\s*([0-9]{1,19})", mark)
        if stated and int(stated[1]) != files[name].size_bytes:
            yield f"{name} has {files[name].size_bytes:,} bytes, but its .done file says {int(stated[1]):,}"


def _write_operations(log: Log, lines: Lines, files: WorkFiles) -> DeviceFacts:
    """They are let go before the timeline is written, which takes the most memory."""
    write_operations(log, operations := find_operations(log, lines), files[OPERATIONS].write)
    write_operator_durations(log, operations, files[OPERATORS_ROLE].write)
    files.put(MEETINGS_ROLE, find_meetings(log, lines, operations).tobytes())
    return gather_facts(log, lines, operations)


@dataclass(frozen=True)
class DeviceMatcher:
    config: TasklogsConfig

    def __call__(self, reader: BundleReader, files: WorkFiles) -> Tally:
        if not slices_of(reader.bundle, SLICES):
            if info_file(reader.bundle, "info.json"):
                read_platform(reader)  # other platforms have other files
            files.put(FACTS_ROLE, DeviceFacts().model_dump_json().encode())
            return Tally(notes=["it has no slices (data/stars_soc.data.N.slice_K), so nothing is written for it"])
        log = match(reader)
        if log.counts.records and log.counts.bad_magic == log.counts.records:
            raise InputError(f"{reader.bundle.folder}: its slices hold no task log record. Copy them again.")
        with files.scratch_folder() as folder:
            stored = write_database(log, path := storage.join(folder, DATABASE))
            for block in storage.read_once(path):
                files[DATABASE].write(block)
        facts = _write_operations(log, lines := make_lines(log), files)
        write_task_times(log, lines, files[TASK_TIMES].write)
        write_timeline(log, lines, self.config, files[TIMELINE].write)
        if facts.suspect_pairs:
            write_suspects(log, files[SUSPECTS].write)
        write_durations(lines, files[DURATIONS_ROLE].write)
        files.put(FACTS_ROLE, facts.model_dump_json().encode())
        dropped = {"unmatched": facts.unmatched} | facts.counts.model_dump(include={"other_records", "bad_magic"})
        rows = Rows(read=facts.counts.records, written=2 * sum(facts.pairs.values()), dropped=add_counts([dropped]))
        notes = [*_notes(reader), *log.host.notes, *["its slices hold no whole record"] * (not rows.read)]
        return Tally(rows=rows, holds={DATABASE: stored}, notes=notes)
