"""One profile's work: from its files to columns of events."""

import re
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core import progress
from feedmill.core.errors import InputError, StorageError
from feedmill.core.report.manifest import Rows, add_counts
from feedmill.core.report.summaries import count
from feedmill.core.settings import Model
from feedmill.core.work.bundles import BundleReader
from feedmill.core.work.receipts import Tally, WorkFiles
from feedmill.profiling.clocks import LATEST_NS
from feedmill.serving import msprof
from feedmill.serving.chunks import write_chunks
from feedmill.serving.databases import RawRows, open_database
from feedmill.serving.folders import DATABASE, MSPROF_DATABASE, is_msprof, trace_names
from feedmill.serving.payloads import LOGICAL_PID, LOGICAL_TIMES, Codes, as_text, to_columns

FACTS_ROLE, EVENTS_ROLE, TRACES_ROLE = "facts", "events", "traces"


class ProfileFacts(Model):
    problem: str | None = None
    """Why it cannot be read, as words that follow its path."""
    host: str = ""
    ppid: int | None = None
    dp_rank: int | None = None
    pids: list[int] = []
    first_row: list[int] = []
    """What it shares only with earlier and later copies of itself."""
    ids: list[str] = []
    """By their codes."""
    links: list[tuple[str, str]] = []
    """An engine's number for a request, and that request's id."""


def _labels(values: Sequence[bytes | None]) -> Any:
    coded = pa.array(values, pa.large_binary()).dictionary_encode()
    texts = [text.decode(errors="replace") or None for text in coded.dictionary.to_pylist()]
    return pa.array(texts, pa.large_string()).take(coded.indices)


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text.strip()) else None


class _Loader:
    def __init__(self, uri: str) -> None:
        self._uri, self._codes, self._links = uri, Codes(), list[tuple[str, str]]()
        self._pids, self._written = set[int](), 0
        self._odd: Counter[str] = Counter()
        self._first_row: list[int] = []
        self.notes: list[str] = []
        self.meta: dict[str, str] = {}
        self.dropped: Counter[str] = Counter()

    def _times(self, rows: RawRows, logical: dict[str, Any]) -> dict[str, Any]:
        integers = dict(rows.integers)
        if self.meta.get("service_type") == "liuren_simulation":
            for key, name, scale in zip(("start_ns", "end_ns", "pid"), logical, (1000, 1000, 1), strict=True):
                fraction, whole = np.modf(np.nan_to_num(logical[name]).clip(-1, LATEST_NS // 1000 + 1))
                exact = whole.astype(np.int64) * scale + np.round(fraction * scale).astype(np.int64)
                integers[key] = np.where(np.isnan(logical[name]), integers[key], exact)
        starts, ends = integers["start_ns"], integers["end_ns"]
        if (is_wild := (starts < 0) | (np.maximum(starts, ends) >= LATEST_NS)).any():
            raise InputError(
                f"{self._uri}: the time of row {integers['seq'][is_wild][0]} lies before 1970 or a century ahead. "
                "Copy the profile again."
            )
        self._odd["ending before it starts, which counts as an instant"] += int((ends < starts).sum())
        return integers | {"end_ns": np.maximum(starts, ends)}

    def to_chunk(self, rows: RawRows) -> Any:
        progress.check()
        self._first_row = self._first_row or [rows.layout, *(int(each[0]) for each in rows.integers.values())]
        # Spans of one step, and steps of one batch, mostly have the same payload.
        places = Codes()
        taken = np.fromiter(map(places.__getitem__, rows.payloads), np.int64, len(rows.payloads))
        texts = [text if isinstance(text, bytes) else as_text(text).encode() for text in places]
        parsed = pa.record_batch(to_columns(texts, rows.parse, self._codes)).take(taken)
        columns = dict(zip(parsed.column_names, parsed.columns, strict=True))
        columns |= self._times(rows, {key: columns.pop(key).to_numpy() for key in (*LOGICAL_TIMES, LOGICAL_PID)})
        columns |= {key: _labels(values) for key, values in rows.labels.items()}
        columns["layout"] = np.full(len(taken), rows.layout, np.int8)
        self._pids.update(np.unique(columns["pid"]).tolist())
        self._odd["whose attributes are not valid JSON, and so are left out"] += columns["attributes"].null_count
        numbers, ids = columns.pop("to"), columns.pop("from")
        chunk, is_link = pa.record_batch(columns), pc.and_(numbers.is_valid(), ids.is_valid())
        if is_link.true_count:
            self._links += zip(numbers.filter(is_link).to_pylist(), ids.filter(is_link).to_pylist(), strict=True)
            self.dropped["link"] += is_link.true_count
            chunk = chunk.filter(pc.invert(is_link))
        self._written += len(chunk)
        return chunk

    def facts(self) -> ProfileFacts:
        return ProfileFacts(
            host=self.meta.get("hostname", ""),
            ppid=_whole_number(self.meta.get("ppid", "")),
            dp_rank=_whole_number(self.meta.get("dpRankId", "")),
            first_row=self._first_row,
            pids=sorted(self._pids),
            ids=list(map(as_text, self._codes)),
            links=list(dict.fromkeys(self._links)),
        )

    def tally(self) -> Tally:
        read = self._written + self.dropped.total()
        rows = Rows(read=read, written=self._written, dropped=add_counts([self.dropped]))
        oddities = [f"{count(number, 'event')} {what}" for what, number in (+self._odd).items()]
        return Tally(rows=rows, notes=self.notes + oddities)


def _raw_rows(reader: BundleReader, files: WorkFiles, loader: _Loader) -> Generator[RawRows, None, None]:
    if not is_msprof(reader.bundle):
        with open_database(reader, DATABASE, files) as database:
            loader.meta, loader.notes = database.meta(), database.notes
            yield from database.rows()
    elif MSPROF_DATABASE in reader.bundle.files:
        loader.meta = {"hostname": msprof.read_info(reader, "info.json").text("hostname")}
        with open_database(reader, MSPROF_DATABASE, files) as database:
            loader.notes = database.notes
            yield from msprof.read_rows(reader, database, loader.dropped)


def load_profile(reader: BundleReader, files: WorkFiles) -> Tally:
    """A bad profile gets a receipt too, so that `skip_unreadable` is no part of the key."""
    bundle, loader = reader.bundle, _Loader(reader.bundle.folder)
    try:
        with closing(_raw_rows(reader, files, loader)) as raw_rows:
            write_chunks(filter(len, map(loader.to_chunk, raw_rows)), files[EVENTS_ROLE].write)
        if trace_names(bundle):
            msprof.copy_traces(reader, files[TRACES_ROLE].write)
        facts, tally = loader.facts(), loader.tally()
    except InputError as error:
        if isinstance(error, StorageError) or not str(error).startswith(bundle.folder):
            raise
        facts, tally = ProfileFacts(problem=str(error).removeprefix(bundle.folder)), Tally()
    files.put(FACTS_ROLE, facts.model_dump_json().encode())
    return tally
