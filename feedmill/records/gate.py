"""Stopping new files that are plainly broken, before the map grows and anything is published."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from feedmill.core import storage
from feedmill.core.errors import ExitStatus, InputError
from feedmill.core.hashing import key_of
from feedmill.core.report.summaries import name_some
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.records.cells import MISSING
from feedmill.records.chunks import StoredChunk
from feedmill.records.config import RecordsConfig, output_at
from feedmill.records.feature_map import NO_ID, FeatureMap, locate
from feedmill.records.figures import Figures
from feedmill.records.numbering import count_values
from feedmill.records.recipe import Recipe

LEAST_ROWS, MOSTLY, ALMOST_NONE, BY_CHANCE, MOST_SCALING = 20, 0.5, 0.05, 1e-5, 10


class BrokenDataError(InputError):
    exit_status = ExitStatus.CHECK_FAILED


class Baseline(Model):
    paths: set[str] = set()
    contents: set[str] = set()
    """Hashes of the training files that have passed."""
    figures: dict[str, Figures] = {}
    """Of the new files of the last run that had enough rows."""


def _uri(folder: str) -> str:
    return storage.join(output_at(folder).control_folder, "figures.json")


def _breakage(old: Figures, new: Figures) -> Iterator[str]:
    if old.filled > MOSTLY * old.rows and new.filled <= ALMOST_NONE * new.rows:
        yield f"is filled in {new.filled / new.rows:.0%} of rows, down from {old.filled / old.rows:.0%}"
    if len(new.labels) == 1 and len(old.labels) > 1:
        (value,) = new.labels
        # If both sides are alike, the chance that all the other values fell on the old side.
        others = old.rows - old.labels.get(value, 0)
        taken = np.arange(min(others, 10**6))
        if np.prod((old.rows - taken) / (old.rows + new.rows - taken)) < BY_CHANCE:
            yield f"is always {value}, but used to vary"
    is_comparable = old.distinct > 1 and new.filled >= LEAST_ROWS and new.known_share is not None
    if is_comparable and (old.known_share or 0) > MOSTLY and (new.known_share or 0) <= ALMOST_NONE:
        yield f"has known values in {new.known_share:.0%} of its cells, down from {old.known_share:.0%}"
    have_scales = min(old.distinct, new.distinct) > 2 and min(old.nonzero, new.nonzero) >= LEAST_ROWS
    if have_scales and not 1 / MOST_SCALING <= new.scale / old.scale <= MOST_SCALING:
        yield f"is typically {new.scale:.3g}, but used to be {old.scale:.3g}"


def _known_shares(chunks: list[StoredChunk], recipe: Recipe, feature_map: FeatureMap) -> Iterator[tuple[str, float]]:
    for name, counted in count_values(chunks, recipe).items():
        filled = counted.keep(np.asarray(pc.not_equal(counted.keys, MISSING)))
        if len(filled.keys):
            yield name, float(np.average(feature_map.places_of(name, filled.keys) != NO_ID, weights=filled.counts))


@dataclass(frozen=True)
class Gate:
    config: RecordsConfig
    recipe: Recipe
    files: list[tuple[str, str, list[StoredChunk]]]
    """Each training file's path, the hash of its content, and its chunks."""

    def _stored(self) -> Baseline:
        config = self.config
        named = config.feature_map and storage.parent(locate(config.feature_map))
        folders = filter(None, [config.map_history, config.target.folder, named])
        return next(filter(None, (read_checked(_uri(folder), Baseline) for folder in folders)), Baseline())

    def check(self, earlier: FeatureMap | None) -> Baseline:
        """The baseline for the next run."""
        last = self._stored() if earlier else Baseline()
        new = [(uri, chunks) for uri, content, chunks in self.files if content[:16] not in last.contents]
        chunks = [chunk for _, own in new for chunk in own]
        figures = {name: sum((each.summary.figures[name] for each in chunks), Figures()) for name in self.recipe.used}
        if sum(chunk.summary.rows for chunk in chunks) < LEAST_ROWS:
            figures = last.figures
        elif earlier and last.figures:
            for name, share in _known_shares(chunks, self.recipe, earlier):
                figures[name] = figures[name].model_copy(update={"known_share": share})
            self._refuse_breakage(last.figures, figures, [uri for uri, _ in new])
            if any(key_of(uri)[:16] in last.paths for uri, _ in new):  # a corrected file knows even its own dates
                shares = {name: last.figures.get(name, Figures()).known_share for name in figures}
                figures = {
                    name: each.model_copy(update={"known_share": shares[name]}) for name, each in figures.items()
                }
        paths = last.paths | {key_of(uri)[:16] for uri, _, _ in self.files}
        return Baseline(paths=paths, contents=last.contents | {each[1][:16] for each in self.files}, figures=figures)

    def _refuse_breakage(self, old: dict[str, Figures], new: dict[str, Figures], uris: list[str]) -> None:
        compared = [name for name in new if name in old and name not in self.config.accept_drift]
        if broken := {name: how for name in compared for how in _breakage(old[name], new[name])}:
            found = name_some([f'column "{name}" {how}' for name, how in broken.items()], 5)
            raise BrokenDataError(f"{name_some(uris, 3)}: {found}. Correct that, or name the column in accept_drift.")

    def keep(self, baseline: Baseline) -> None:
        for uri in map(_uri, filter(None, [self.config.map_history, self.config.target.folder])):
            if read_checked(uri, Baseline) != baseline:
                write_checked(uri, baseline)
