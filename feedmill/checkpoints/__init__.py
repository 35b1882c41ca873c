"""Sparse embedding checkpoints: the job `checkpoint`, and `diff`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feedmill.checkpoints.tables import Table


def open_checkpoint(path: str, step: int | None = None) -> dict[str, "Table"]:
    """The tables of a checkpoint in any known format, or of one step of a folder of those, by name."""
    from feedmill.checkpoints.formats import open_tables

    return open_tables(path, step)
