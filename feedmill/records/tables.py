"""What the readers of all table formats share."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.choosing import Chooser, Inputs, warn_of_repeats
from feedmill.core.reading.own_files import OwnFiles
from feedmill.core.reading.reasons import Reject
from feedmill.core.report.summaries import name_some
from feedmill.core.settings import nearest
from feedmill.records.recipe import Recipe

OWN_FILES = OwnFiles(by_path=r"/feature_map\.parquet$|\.tfrecord$")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Chunk:
    cells: dict[str, Any]
    """By column: an Arrow array of text, perhaps dictionary-encoded, or of float64, or of lists of either."""
    lines: NDArray[np.int64]
    """Each row's line within its subset."""
    last_line: int
    rejects: dict[int, Reject] = field(default_factory=dict)


def choose_tables(key: str, locations: list[str], recipe: str = "") -> Inputs:
    def is_recipe(uri: str) -> bool:
        return storage.name(uri) == storage.name(recipe) and storage.real(uri) == storage.real(recipe)

    inputs = Chooser(key, OWN_FILES, is_no_input=is_recipe).choose(locations)
    return Inputs(inputs.files, inputs.warnings + warn_of_repeats(inputs.files, key))


def folder_values(uri: str) -> dict[str, str]:
    """The columns that the folders right above a file give a value, as Hive's `site=web/day=1/` does."""
    folders = list(takewhile(lambda folder: "=" in folder, reversed(uri.split("/")[:-1])))
    pairs = (map(unquote, folder.split("=", 1)) for folder in reversed(folders))
    return {name: "" if value == HIVE_NULL else value for name, value in pairs}


def partition_of(uri: str, recipe: Recipe) -> dict[str, str]:
    values = {name.casefold(): value for name, value in folder_values(uri).items()}
    return {name: values[name.casefold()] for name in recipe.columns if name.casefold() in values}


def find_columns(uri: str, header: list[str], recipe: Recipe, may_lack_labels: bool) -> dict[str, int]:
    """The positions of the columns that the file holds."""
    exact, folded = defaultdict(list), defaultdict(list)
    for at, name in enumerate(header):
        exact[name].append(at)
        folded[name.casefold()].append(at)
    places = {name: exact[name] or folded[name.casefold()] for name in recipe.used}
    labels, optional = recipe.having("label"), {*partition_of(uri, recipe), *recipe.optional}
    # A column that the recipe does not know may be the label under another name.
    known = set(map(str.casefold, recipe.columns)).issuperset(filter(None, map(str.casefold, header)))
    if may_lack_labels and known and not any(places[name] or name in optional for name in labels):
        optional.update(labels)
    owners: dict[int, str] = {}
    for name, found in places.items():
        if len(found) == 1 and owners.setdefault(found[0], name) != name:
            raise InputError(f'{uri}: two of the recipe\'s columns both mean "{header[found[0]]}". Remove one.')
        if len(found) > 1 or not (found or (name in optional and any(places.values()))):
            has = name_some([f'"{other:.40}"' for other in header], 8)
            hint = " (optional lets older files lack a column)" * (not found and name not in labels)
            near = "" if found else nearest(name, [other for other in header if other not in recipe.columns])
            raise InputError(
                f'{uri}: {"two columns are" if found else "no column is"} called "{name}" (it has {has}).{near} '
                f"Correct the table's header or the recipe{hint}."
            )
    return {name: at for at, name in owners.items()}


def column_layout(uri: str, recipe: Recipe, positions: dict[str, int]) -> dict[str, Any]:
    """Where each of the recipe's columns comes from: the file, its folders' names, or perhaps nowhere."""
    folders = partition_of(uri, recipe)
    partition = {name: folders[name] for name in recipe.used if name in folders and name not in positions}
    has_labels = all(name in positions or name in partition for name in recipe.having("label"))
    return {"positions": positions, "partition": partition, "has_labels": has_labels}
