"""Sparse embedding checkpoints: the job `checkpoint`, and `diff`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feedmill.checkpoints.tables import Table


def open_checkpoint(path: str, step: int | None = None) -> dict[str, "Table"]:
    """The tables of a checkpoint folder, or of one step of a dump folder, by name."""
    from feedmill.checkpoints.structure import open_tables

    return open_tables(path, step)
