"""A matrix that lies in pieces of files, and reading its rows. Every format's tables are described by these."""

import mmap
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from feedmill.core import progress, storage
from feedmill.core.arrays import Array
from feedmill.core.errors import NotReadyError
from feedmill.core.storage import FileInfo

KEY, VALUE = np.dtype("<i8"), np.dtype("<f4")
BLOCK_BYTES = 4 * 2**20

STORED: dict[str, np.dtype[np.generic]] = {
    "float32": VALUE,
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
    "int64": KEY,
    "int32": np.dtype("<i4"),
}
FLOATS = ("float32", "float16", "bfloat16")
"""From the finest to the coarsest. float32 holds each of them exactly."""


@dataclass(frozen=True)
class Piece:
    """A rectangle of a matrix."""

    file: FileInfo
    start_byte: int
    rows: int
    columns: int
    row: int = 0
    column: int = 0
    """Where it lies in the matrix."""
    strides: tuple[int, int] | None = None
    """In elements, unless its rows lie one after another."""

    @property
    def elements(self) -> int:
        """From its first to its last."""
        down, across = self.strides or (self.columns, 1)
        return (self.rows - 1) * down + (self.columns - 1) * across + 1 if self.rows and self.columns else 0


def _changed(uri: str) -> NotReadyError:
    return NotReadyError(f"{uri} changed while it was read. Run again.")


class _Reader:
    """Each piece's file stays open while its rows are asked for, so that it is read once, from start to end."""

    def __init__(self, slot: "Slot") -> None:
        self._slot, self._stored, self._files = slot, STORED[slot.dtype], dict[int, BinaryIO]()
        self._starts = np.array([piece.row for piece in slot.pieces], np.int64)
        self._ends = self._starts + [piece.rows for piece in slot.pieces]

    def close(self, but: list[int] | None = None) -> None:
        for number in self._files.keys() - (but or ()):
            self._files.pop(number).close()

    def _fill(self, array: Array, number: int, skipped: int) -> Array:
        piece, rest = self._slot.pieces[number], array.data.cast("B")
        file = self._files[number] = self._files.get(number) or storage.open_file(piece.file.uri)
        file.seek(piece.start_byte + skipped * array.itemsize)
        while rest:
            if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
                raise _changed(piece.file.uri)
            progress.advance(count)
            rest = rest[count:]
        return array

    def _part(self, number: int, first: int, rows: int) -> Array:
        piece, stored = self._slot.pieces[number], self._stored
        down, across = piece.strides or (piece.columns, 1)
        if across > down and piece.columns > 1:  # column by column
            size, starts = (rows - 1) * down + 1, first * down + across * np.arange(piece.columns)
            return np.stack(
                [self._fill(np.empty(size, stored), number, int(at))[np.arange(rows) * down] for at in starts], axis=1
            )
        flat = self._fill(np.empty(replace(piece, rows=rows).elements, stored), number, first * down)
        return np.ndarray((rows, piece.columns), stored, flat, 0, (down * stored.itemsize, across * stored.itemsize))

    def read(self, start: int, stop: int) -> Array:
        slot = self._slot
        block = np.empty((stop - start, slot.dim), VALUE if slot.dtype in FLOATS else KEY)
        self.close(but=(numbers := np.flatnonzero((self._starts < stop) & (self._ends > start)).tolist()))
        for number in numbers:
            piece = slot.pieces[number]
            first, last = max(start, piece.row), min(stop, piece.row + piece.rows)
            target = block[first - start : last - start, piece.column : piece.column + piece.columns]
            if piece.strides is None and piece.columns == slot.dim and self._stored == block.dtype:
                self._fill(target, number, (first - piece.row) * slot.dim)
            elif slot.dtype == "bfloat16":  # the upper half of a float32
                np.left_shift(
                    self._part(number, first - piece.row, last - first), 16, out=target.view("<u4"), dtype="<u4"
                )
            else:
                target[:] = self._part(number, first - piece.row, last - first)
            if last < stop:
                self._files.pop(number).close()
        return block


@dataclass(frozen=True)
class Slot:
    """Its rows are given as float32, or for keys as int64."""

    rows: int
    dim: int
    dtype: str
    pieces: list[Piece]
    """They cover it once, and none is empty."""

    @classmethod
    def in_file(cls, file: FileInfo, rows: int, dim: int, dtype: str, start_byte: int = 0) -> "Slot":
        return cls(rows, dim, dtype, [Piece(file, start_byte, rows, dim)] if rows and dim else [])

    @classmethod
    def stacked(cls, parts: list["Slot"]) -> "Slot":
        """Of parts with one type, and with one dim unless they are empty."""
        pieces, rows, first = list[Piece](), 0, max(parts, key=lambda part: (part.rows > 0, part.dim > 0))
        for part in parts:
            pieces += [replace(piece, row=rows + piece.row) for piece in part.pieces]
            rows += part.rows
        return cls(rows, first.dim, first.dtype, pieces)

    @property
    def files(self) -> list[FileInfo]:
        return list(dict.fromkeys(piece.file for piece in self.pieces))

    @property
    def size_bytes(self) -> int:
        return self.rows * self.dim * STORED[self.dtype].itemsize

    def rows_in(self, size_bytes: int) -> int:
        return max(1, size_bytes // (VALUE.itemsize * max(self.dim, 1)))

    def blocks(self, rows: int | None = None) -> Iterator[tuple[int, Array]]:
        """Rows in order, that many at a time, each block with the number of its first."""
        step = rows or self.rows_in(BLOCK_BYTES)
        with closing(_Reader(self)) as reader:
            for start in range(0, self.rows, step):
                yield start, reader.read(start, min(start + step, self.rows))

    def whole(self) -> Array:
        with closing(_Reader(self)) as reader:
            return reader.read(0, self.rows)

    def take(self, rows: Array) -> Array:
        found = np.empty((len(rows), self.dim), VALUE)
        with closing(_Reader(self)) as reader:
            for place in np.argsort(rows):
                found[place] = reader.read(int(rows[place]), int(rows[place]) + 1)
        return found

    def mapped(self) -> Array | None:
        """All rows, if they lie in one local file as they do in memory."""
        piece = self.pieces[0] if len(self.pieces) == 1 and self.dtype == "float32" else None
        if (
            not piece
            or piece.strides
            or piece.start_byte % VALUE.itemsize
            or not storage.is_local(uri := piece.file.uri)
        ):
            return None
        # Populating reads the file in order, where later faults would jump around in it.
        flags, skipped = (
            mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
            piece.start_byte % mmap.ALLOCATIONGRANULARITY,
        )
        with storage.backend(uri), open(uri, "rb") as file:
            try:
                size, offset = skipped + self.size_bytes, piece.start_byte - skipped
                mapped = mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ, offset=offset)
            except ValueError as error:
                raise _changed(uri) from error
        return np.frombuffer(mapped, VALUE, offset=skipped).reshape(-1, self.dim)
