"""What the formats that hold named tensors share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.slots import FLOATS, STORED, Piece, Slot
from feedmill.checkpoints.tables import EMBEDDING, Table
from feedmill.core.errors import first_line
from feedmill.core.report.summaries import name_some
from feedmill.core.storage import FileInfo


@contextmanager
def parsing(file: FileInfo, what: str) -> Iterator[None]:
    """A damaged header can hold anything."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, MemoryError) as error:
        raise UnreadableError("bad_file", file.uri, f"it is no {what} ({first_line(error)})") from error


def need_bytes(file: FileInfo, size_bytes: int) -> None:
    if file.size_bytes < size_bytes:
        raise UnreadableError("short_data", file.uri, f"it has {file.size_bytes:,} bytes, but needs {size_bytes:,}")


def whole_numbers(*numbers: object) -> None:
    if not all(type(number) is int and 0 <= number < 2**62 for number in numbers):
        raise ValueError("a size or an offset is not a whole number")


def is_table(shape: tuple[int, ...], dtype: str) -> bool:
    return len(shape) == 2 and shape[1] > 0 and dtype in FLOATS


def _covers_once(rows: int, dim: int, pieces: list[Piece]) -> bool:
    """Between any two neighbouring edges of columns, the pieces must follow each other from the top to the bottom."""
    edges = sorted({0, dim, *(edge for each in pieces for edge in (each.column, each.column + each.columns))})
    for left in edges[:-1]:
        spans = sorted((each.row, each.row + each.rows) for each in pieces if 0 <= left - each.column < each.columns)
        if any(above[1] != below[0] for above, below in pairwise([(0, 0), *spans, (rows, rows)])):
            return False
    return edges[-1] == dim


def tiled(name: str, shape: tuple[int, ...], dtype: str, pieces: list[Piece]) -> Slot:
    """A tensor of one dimension is one column."""
    rows, dim = (*shape, 1)[:2]
    for each in pieces:
        whole_numbers(each.start_byte, each.rows, each.columns, each.row, each.column, *each.strides or ())
    whole_numbers(rows, dim)
    if not _covers_once(rows, dim, pieces := [each for each in pieces if each.elements]):
        raise ValueError(f"the chunks of {name} do not cover it once")
    for each in pieces:
        need_bytes(each.file, each.start_byte + each.elements * STORED[dtype].itemsize)
    return Slot(rows, dim, dtype, pieces)


def table_of(name: str, slots: dict[str, Slot], index: list[FileInfo], keys: Slot | None = None) -> Table:
    """`index` has the files that describe it."""
    layers, slots = [keys] if keys else [], {EMBEDDING: slots[EMBEDDING]} | dict(sorted(slots.items()))
    files = [file for slot in (*layers, *slots.values()) for file in slot.files]
    return Table(name, layers, slots, list(dict.fromkeys(index + files)))


def warn_of_others(shapes: dict[str, tuple[int, ...]], found: Findings) -> None:
    """`shapes` has the tensors that are in no table. A single number, such as a step count, is not worth a warning."""
    if names := [name for name, shape in shapes.items() if any(size > 1 for size in shape)]:
        names.sort(key=lambda name: len(shapes[name]) != 2)
        found.warn("not_compared", f"Tensors that are no table of floats are not checked: {name_some(names, 3)}.")
