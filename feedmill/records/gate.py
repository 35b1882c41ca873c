"""Stopping new files that are plainly broken, before the map grows and anything is published."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from feedmill.core import storage
from feedmill.core.errors import ExitStatus, InputError
from feedmill.core.hashing import key_of
from feedmill.core.report.summaries import name_some, shorten
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.records.chunks import StoredChunk
from feedmill.records.config import RecordsConfig, output_at
from feedmill.records.counting import Counted
from feedmill.records.feature_map import NO_ID, FeatureMap, locate
from feedmill.records.figures import TOP_VALUES, Figures
from feedmill.records.shifts import LEAST_ROWS, Shift, breakage, rank_shifts
from feedmill.records.texts import MISSING


class BrokenDataError(InputError):
    exit_status = ExitStatus.CHECK_FAILED


@dataclass(frozen=True)
class TrainingFile:
    uri: str
    content: str
    """Its hash."""
    chunks: list[StoredChunk]

    @property
    def marks(self) -> tuple[str, str]:
        """Short hashes of its path and its content."""
        return key_of(self.uri)[:16], self.content[:16]


class Baseline(Model):
    paths: set[str] = set()
    contents: set[str] = set()
    """The marks of the training files that have passed."""
    figures: dict[str, Figures] = {}
    """Of the new files of the last run that had enough rows."""
    shifts: list[Shift] = []
    """Of the last new files."""


def _uri(folder: str) -> str:
    return storage.join(output_at(folder).control_folder, "figures.json")


def _stored(config: RecordsConfig) -> Baseline:
    named = config.feature_map and storage.parent(locate(config.feature_map))
    folders = filter(None, [config.map_history, config.target.folder, named])
    return next(filter(None, (read_checked(_uri(folder), Baseline) for folder in folders)), Baseline())


def keep_baseline(config: RecordsConfig, baseline: Baseline) -> None:
    for uri in map(_uri, filter(None, [config.map_history, config.target.folder])):
        if read_checked(uri, Baseline) != baseline:
            write_checked(uri, baseline)


def _label(value: str) -> str:
    return value if (short := shorten(value)) == value else f"{short} ({key_of(value)[:6]})"


def _with_values(figures: Figures, counted: Counted, table: str, earlier: FeatureMap | None) -> Figures:
    counts = np.where(pc.equal(counted.keys, MISSING), 0, counted.counts)
    if not (total := counts.sum()):
        return figures
    least = max(np.partition(counts, -min(TOP_VALUES, len(counts)))[-min(TOP_VALUES, len(counts))], 1)
    frequent = np.flatnonzero(counts >= least)
    top = frequent[np.argsort(-counts[frequent], kind="stable")[:TOP_VALUES]]
    shares = {_label(counted.keys[at].as_py()): float(counts[at] / total) for at in top}
    if not earlier or table not in earlier.entries:
        return figures.model_copy(update={"top_shares": shares})
    known = counts[earlier.places_of(table, counted.keys) != NO_ID].sum() / total
    return figures.model_copy(update={"top_shares": shares, "known_share": float(known)})


class Gate:
    def __init__(self, config: RecordsConfig, files: list[TrainingFile], earlier: FeatureMap | None) -> None:
        self._config, self._earlier = config, earlier
        self._last = _stored(config) if earlier and config.train else Baseline()
        self._files, self._new = files, [file for file in files if file.marks[1] not in self._last.contents]
        self.new_chunks = [chunk for file in self._new for chunk in file.chunks]

    def _measure(self, counted: dict[str, Counted], tables: dict[str, str]) -> dict[str, Figures]:
        summaries = [chunk.summary.figures for chunk in self.new_chunks]
        figures = {name: Figures.total([each[name] for each in summaries]) for name in summaries[0]}
        return figures | {
            name: _with_values(figures[name], counted[name], tables[name], self._earlier) for name in counted
        }

    def _refuse(self, figures: dict[str, Figures], shifts: list[Shift]) -> None:
        old, config = self._last.figures, self._config
        found = {
            shift.column: f"has shifted by {shift.size:.2g}, past max_shift ({shift.description})"
            for shift in shifts
            if shift.size > config.limit_for(shift.column)
        }
        found |= {name: how for name in figures if name in old for how in breakage(old[name], figures[name])}
        if texts := [f'column "{name}" {how}' for name, how in found.items() if name not in config.accept_drift]:
            files = name_some([file.uri for file in self._new], 3)
            raise BrokenDataError(f"{files}: {name_some(texts, 5)}. Correct that, or name the column in accept_drift.")

    def check(self, counted: dict[str, Counted], tables: dict[str, str]) -> Baseline:
        """The baseline for the next run. `counted` is of the new chunks, and `tables` has each column's table."""
        last = self._last
        figures, shifts = last.figures, [] if self._new else last.shifts
        if sum(chunk.summary.rows for chunk in self.new_chunks) >= LEAST_ROWS:
            figures = self._measure(counted, tables)
            if any(file.marks[0] in last.paths for file in self._new):  # a corrected file knows even its own dates
                kept = {name: last.figures.get(name, Figures()).known_share for name in figures}
                self._refuse(figures, [])
                figures = {name: each.model_copy(update={"known_share": kept[name]}) for name, each in figures.items()}
            watched = self._config.max_shift if isinstance(self._config.max_shift, dict) else {}
            self._refuse(figures, shifts := rank_shifts(last.figures, figures, watched))
        paths, contents = ({file.marks[place] for file in self._files} for place in (0, 1))
        return Baseline(paths=last.paths | paths, contents=last.contents | contents, figures=figures, shifts=shifts)
