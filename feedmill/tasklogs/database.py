"""`soc_log.db`, with the vendor's names for tables and columns."""

import errno
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.report.manifest import Counts
from feedmill.profiling.text_columns import batches
from feedmill.tasklogs import platforms
from feedmill.tasklogs.pairing import Log, Matched
from feedmill.tasklogs.slices import Columns, join_columns

UNMATCHED_COLUMNS = ("record_index", "table_name", "side", "stream_id", "task_id", "time")
PAIRED, UNMATCHED = "paired records", "unmatched records"
TEXT_COLUMNS = {"task_type", "subtask_type", "ffts_type", "fusion_task_type", "table_name", "side"}
# A statement for each row would take twice as long. Old builds of SQLite take at most 999 values in one.
ROWS_A_STATEMENT = 64


def _named(names: list[Any], codes: Array) -> Array:
    return np.array(names, object).take(codes)


def _with_ids(log: Log, columns: Columns) -> Columns:
    return columns | {"stream_id": log.streams(columns["key"]), "task_id": log.tasks(columns["key"])}


def _rows(log: Log, table: Matched, part: slice) -> Columns:
    rows = _with_ids(log, {name: column[part] for name, column in table.pairs.items()})
    rows["task_time"] = rows["dur_time"] = rows["end_time"] - rows["start_time"]
    named: dict[str, tuple[str, list[Any]]] = {
        "task_type": ("task_type", log.device.platform.task_types),
        "subtask_type": ("subtask_type", platforms.SUBTASK_TYPES),
        "ffts_type": ("ffts_type", platforms.FFTS_TYPES),
        "fusion_task_type": ("unit_mask", platforms.FUSION_UNITS),
        "ccu_die_id": ("unit_mask", platforms.CCU_DIES),
    }
    return rows | {name: _named(names, rows[field]) for name, (field, names) in named.items() if field in rows}


def _unmatched(log: Log) -> Iterable[Columns]:
    rows = join_columns(
        [
            {name: table.unmatched[name] for name in ("record_index", "is_end", "key", "time")}
            | {"table": np.full(len(table.unmatched["key"]), number, np.uint8)}
            for number, table in enumerate(log.tables.values())
        ]
    )
    order = np.argsort(rows["record_index"])
    for part in batches(len(order)):
        some = _with_ids(log, {name: column[order[part]] for name, column in rows.items()})
        sides = _named(["start", "end"], some["is_end"].view(np.uint8))
        yield some | {"table_name": _named(list(log.tables), some["table"]), "side": sides}


def _write_table(database: sqlite3.Connection, table: str, names: tuple[str, ...], parts: Iterable[Columns]) -> None:
    declared = ", ".join(f"{name} {'TEXT' if name in TEXT_COLUMNS else 'INTEGER'}" for name in names)
    database.execute(f"CREATE TABLE {table} ({declared})")
    for columns in parts:
        progress.check()
        values = np.empty((len(columns["key"]), len(names)), object)
        for place, name in enumerate(names):
            values[:, place] = columns[name]
        whole = len(values) - len(values) % ROWS_A_STATEMENT
        for rows, count in ((values[:whole], ROWS_A_STATEMENT), (values[whole:], 1)):
            marks = ",".join([f"({','.join('?' * len(names))})"] * count)
            database.executemany(f"INSERT INTO {table} VALUES {marks}", rows.reshape(-1, count * len(names)).tolist())


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error)) from error


def write_database(log: Log, path: str) -> Counts:
    """To a local scratch file, which need not survive a crash. Gives the records that the database then holds."""
    with _as_os_errors(), closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
        for name, table in log.tables.items():
            _write_table(database, name, table.kind.columns, (_rows(log, table, part) for part in batches(len(table))))
        _write_table(database, "Unmatched", UNMATCHED_COLUMNS, _unmatched(log))
        database.commit()
        queries = (f"SELECT max(rowid) FROM {name}" for name in (*log.tables, "Unmatched"))
        *pairs, unmatched = (database.execute(query).fetchone()[0] or 0 for query in queries)
    return {PAIRED: 2 * sum(pairs), UNMATCHED: unmatched}
