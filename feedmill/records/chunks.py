"""Scanned rows, as work files hold them.

Each chunk of rows has two. `keys.N` lists the distinct values of every categorical column, in the order of their first
appearance, with counts. `rows.N` holds the numbers, and for categories the places in that list.
"""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.core.work.receipts import Receipt, Stage, Tally
from feedmill.core.work.subsets import DoneSubset
from feedmill.core.work.workers import mostly_waits, overlapping
from feedmill.records.figures import Figures
from feedmill.records.recipe import Recipe

SUMMARY_ROLE = "chunks"
WORD_BYTES = 8


def pack_tables(tables: list[Any]) -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, pa.schema({"key": pa.large_string(), "count": pa.int64()})) as writer:
        for table in tables:
            writer.write_batch(table)
    return sink.getvalue()


class ChunkSummary(Model):
    rows: int
    ranges: dict[str, tuple[float, float]]
    """The least and greatest value that is present, for each column with buckets."""
    large: dict[str, list[float]]
    longest: dict[str, int]
    """The most bytes in a cell, for each column of text."""
    figures: dict[str, Figures]


def pack_arrays(arrays: list[Array]) -> bytes:
    """A line with their types and shapes, then their bytes, each padded to whole words. `np.load` is far slower."""
    header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode() + b"\n"
    parts = [np.frombuffer(header, np.uint8), *(array.ravel().view(np.uint8) for array in arrays)]
    return b"".join(piece for part in parts for piece in (part.data, bytes(-part.nbytes % WORD_BYTES)))


def unpack_arrays(data: bytes) -> list[Array]:
    end, arrays = data.index(b"\n") + 1, list[Array]()
    for dtype, shape in json.loads(data[:end]):
        start = end + -end % WORD_BYTES
        arrays.append(np.ndarray(shape, dtype, data, start))
        end = start + arrays[-1].nbytes
    return arrays


@dataclass(frozen=True)
class StoredChunk:
    """A scanned chunk, with no more of its receipt than it needs, so that it is cheap to send to a worker."""

    stage: Stage
    receipt: Receipt
    summary: ChunkSummary
    source: str
    lines_before: int

    def read_keys(self) -> list[Any]:
        """For each categorical column, a table of `key` and `count`."""
        return list(pa.ipc.open_stream(self.stage.read_bytes(self.receipt, "keys")))

    def read_rows(self, recipe: Recipe) -> tuple[Array, dict[str, Array]]:
        """Each row's line in its file, and the columns."""
        lines, *columns = unpack_arrays(self.stage.read_bytes(self.receipt, "rows"))
        return lines.astype(np.int64) + self.lines_before, dict(zip(recipe.used, columns, strict=True))


def stored_chunks(stage: Stage, done: list[DoneSubset]) -> list[StoredChunk]:
    """Of one input file's subsets."""
    chunks, lines_before = [], 0
    for item in done:
        for number, summary in enumerate(json.loads(stage.read_bytes(item.receipt, SUMMARY_ROLE))):
            files = {role: item.receipt.files[f"{role}.{number}"] for role in ("rows", "keys")}
            receipt = Receipt(key=item.receipt.key, files=files, tally=Tally())
            chunks.append(StoredChunk(stage, receipt, ChunkSummary(**summary), item.unit.subset.file.uri, lines_before))
        lines_before += item.receipt.tally.lines
    return chunks


def keys_of(chunks: list[StoredChunk]) -> Iterator[list[Any]]:
    """`read_keys` of each, with the small ones of a remote store fetched ahead."""
    if chunks and mostly_waits(chunks[0].stage.folder, (each.receipt.files["keys"].size_bytes for each in chunks)):
        return overlapping(StoredChunk.read_keys, chunks, chunks[0].stage.folder)
    return map(StoredChunk.read_keys, chunks)
