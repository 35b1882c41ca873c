"""What the readers of all table formats share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedmill.errors import InputError
from feedmill.inputs import name_some
from feedmill.records.recipe import Recipe
from feedmill.rejects import Reject


@dataclass
class Chunk:
    cells: dict[str, Any]
    """By column: an Arrow array of text, perhaps dictionary-encoded, or of lists of text."""
    lines: NDArray[np.int64]
    """Each row's line within its subset."""
    last_line: int
    rejects: dict[int, Reject] = field(default_factory=dict)


def find_columns(uri: str, header: list[str], recipe: Recipe) -> dict[str, int]:
    positions: dict[str, int] = {}
    for name in recipe.used:
        found = [at for at, other in enumerate(header) if other == name]
        found = found or [at for at, other in enumerate(header) if other.casefold() == name.casefold()]
        if len(found) == 1 and found[0] in positions.values():
            raise InputError(f'{uri}: two of the recipe\'s columns both mean "{header[found[0]]}". Remove one.')
        if len(found) != 1:
            has = name_some([f'"{other:.40}"' for other in header], 8)
            raise InputError(
                f'{uri}: {"two columns are" if found else "no column is"} called "{name}" (it has {has}). '
                "Correct the table's header or the recipe."
            )
        positions[name] = found[0]
    return positions
