"""Promise 1 over many runs: whatever happened before, a green run gives what a fresh one would."""

import random

import pytest

from support import TALLY
from support.histories import HISTORIES

LENGTH = 25


@pytest.mark.parametrize("kind", HISTORIES, ids=lambda kind: kind.__name__.lower())
@pytest.mark.slow
def test_after_any_history_a_run_is_right_or_refused(kind, soak, tmp_path):
    green, seeds = 0, range(12 if soak else 1)
    for seed in seeds:
        history = kind(random.Random(seed), tmp_path / str(seed))
        try:
            green += history.walk(LENGTH)
        except BaseException as error:
            error.add_note("\n".join([f"Seed {seed}, after:", *(line[:300] for line in history.log)]))
            raise
    TALLY["steps of histories"] += LENGTH * len(seeds)
    TALLY["green runs among them"] += green
    assert green > LENGTH * len(seeds) / 3
