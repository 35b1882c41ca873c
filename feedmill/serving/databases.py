"""Reading a profile's SQLite file, without changing it or its folder."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedmill.core import storage
from feedmill.core.errors import InputError, NotReadyError
from feedmill.core.work.bundles import BundleReader
from feedmill.core.work.receipts import WorkFiles
from feedmill.serving.folders import WAL_SUFFIX
from feedmill.serving.payloads import Parse, parse_json, parse_message

CHUNK_ROWS = 2**12
WAL_HEADER_BYTES, FRAME_HEADER_BYTES = 32, 24
INTEGERS = ("seq", "start_ns", "end_ns", "pid", "tid")

DAMAGED_WAL = "a -wal file that is cut short or damaged, so its last rows may be lost"
_OF_THE_FILE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)


@dataclass(frozen=True)
class Layout:
    table: str
    columns: str
    """The payload, then `INTEGERS`, then the name and the domain unless the payload has them."""
    parse: Parse


LAYOUTS = (
    Layout(
        "slice",
        "args, id, timestamp, timestamp + duration, pid, tid, CAST(name AS TEXT), CAST(cat AS TEXT)",
        parse_json,
    ),
    Layout(
        "Mstx",
        "message, markId, timestamp, CASE flag WHEN 1 THEN timestamp ELSE endTimestamp END, pid, tid",
        parse_message,
    ),
)


@dataclass(frozen=True)
class RawRows:
    """Some rows of one table."""

    layout: int
    """Where the table comes in the order of events that start together."""
    parse: Parse
    payloads: Sequence[bytes | None]
    integers: dict[str, NDArray[np.int64]]
    labels: Mapping[str, Sequence[bytes | None]] = field(default_factory=dict)


class Database:
    def __init__(self, uri: str, connection: sqlite3.Connection) -> None:
        self.uri, self.execute, self.notes = uri, connection.execute, list[str]()

    def has(self, table: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE", [table]).fetchone())

    def meta(self) -> dict[str, str]:
        if not self.has("Meta"):
            raise InputError(
                f"{self.uri} has no table Meta, so it is empty or is no serving profile. "
                "Copy it again, with its -wal file if it has one."
            )
        rows = self.execute("SELECT CAST(name AS TEXT), CAST(value AS TEXT) FROM Meta ORDER BY rowid")
        return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in rows if name and value}

    def integers(self, table: str, columns: Sequence[Sequence[Any]]) -> dict[str, NDArray[np.int64]]:
        try:
            return {key: pa.array(each, pa.int64()).to_numpy() for key, each in zip(INTEGERS, columns, strict=True)}
        except (ValueError, TypeError):
            raise InputError(
                f"{self.uri}: in the table {table}, a time, pid or tid among the rows {columns[0][0]} to "
                f"{columns[0][-1]} is missing or is no whole number. Copy the file again."
            ) from None

    def rows(self) -> Iterator[RawRows]:
        for number, layout in enumerate(LAYOUTS):
            if self.has(layout.table):
                cursor = self.execute(f"SELECT {layout.columns} FROM {layout.table}")
                width = len(cursor.description)
                # Rows that were kept as tuples would keep the garbage collector busy.
                while cells := list(chain.from_iterable(islice(cursor, CHUNK_ROWS))):
                    payloads, *rest = (cells[column::width] for column in range(width))
                    labels = dict(zip(("name", "domain"), rest[len(INTEGERS) :], strict=False))
                    integers = self.integers(layout.table, rest[: len(INTEGERS)])
                    yield RawRows(number, layout.parse, payloads, integers, labels)


@contextmanager
def _readable_place(reader: BundleReader, name: str, work: WorkFiles) -> Iterator[str]:
    """SQLite writes beside whatever it opens, unless that is immutable, and then it ignores a -wal file."""
    files = reader.bundle.files
    if storage.is_local(files[name].uri) and name + WAL_SUFFIX not in files:
        reader.hash(name)
        yield f"{Path(files[name].uri).as_uri()}?immutable=1"
        return
    with work.scratch_folder() as folder:
        for part in filter(files.__contains__, (name, name + WAL_SUFFIX)):
            with storage.backend(folder), Path(folder, part).open("wb") as file:
                file.writelines(reader.blocks(part))
        yield Path(folder, name).as_uri()


@contextmanager
def open_database(reader: BundleReader, name: str, work: WorkFiles) -> Iterator[Database]:
    """With the rows that lie only in its -wal file."""
    files = reader.bundle.files
    if name not in files:
        raise InputError(f"{files[name + WAL_SUFFIX].uri} has no database beside it. Copy that too.")
    if not files[name].size_bytes:
        raise InputError(f"{files[name].uri} is empty. Copy it again.")
    uri = files[name].uri
    try:
        with _readable_place(reader, name, work) as place, closing(sqlite3.connect(place, uri=True)) as connection:
            connection.text_factory = bytes
            # Without this lock, WAL mode needs shared memory, which a network disk may not offer.
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF")
            # SQLite takes the missing end of a last page for zeros.
            if files[name].size_bytes % (page_bytes := connection.execute("PRAGMA page_size").fetchone()[0]):
                raise InputError(f"{uri} is cut short, or is no SQLite database. Copy it again.")
            database = Database(uri, connection)
            wal_bytes = files[name + WAL_SUFFIX].size_bytes if name + WAL_SUFFIX in files else 0
            if wal_bytes and (wal_bytes - WAL_HEADER_BYTES) % (FRAME_HEADER_BYTES + page_bytes):
                database.notes.append(DAMAGED_WAL)
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in _OF_THE_FILE:
            raise InputError(f"{uri} cannot be read ({error}). Copy it again, with any -wal file.") from error
        raise NotReadyError(f"{uri} cannot be read ({error}). Check its disk and the work folder's.") from error
