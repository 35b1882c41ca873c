"""Events as compressed chunks of columns, which is how work files and the merge both hold them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core import progress, storage
from feedmill.core.arrays import Array
from feedmill.profiling.text_columns import batches


def write_chunks(chunks: Iterable[Any], write: storage.Write) -> None:
    """Of record batches. Without any, nothing is written."""
    chunks = iter(chunks)
    if (first := next(chunks, None)) is not None:
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_file(pa.PythonFile(storage.Sink(write), "w"), first.schema, options=options) as writer:
            for chunk in chain([first], chunks):
                writer.write_batch(chunk)


class Chunks:
    """Of several files, whose rows count on from one to the next."""

    def __init__(self, files: Sequence[bytes]) -> None:
        self._files, self._schema = files, pa.ipc.open_file(files[0]).schema
        sizes = [[len(chunk) for chunk in each.column(0).chunks] for each in self.by_file("layout")]
        self.rows_by_file = np.array(list(map(sum, sizes)))
        self._places = [(file, number) for file, own in enumerate(sizes) for number in range(len(own))]
        self._starts = np.cumsum([0, *chain(*sizes)])

    def _open(self, file: int, columns: Sequence[str]) -> Any:
        fields = sorted(map(self._schema.get_field_index, columns))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(self._files[file], options=options)

    def by_file(self, *columns: str) -> Iterator[Any]:
        return (self._open(file, columns).read_all() for file in range(len(self._files)))

    def column(self, name: str) -> Any:
        return pa.concat_tables(self.by_file(name)).column(0)

    def stream(self, rows: Array, columns: Sequence[str], are_long: bool) -> Iterator[tuple[slice, Any]]:
        """These rows in batches. A chunk stays unpacked until its last use, which in time order comes soon."""
        chunk_of = np.searchsorted(self._starts, rows, "right") - 1
        uses, unpacked = np.bincount(chunk_of), {}
        for part in batches(len(rows), are_long):
            progress.check()
            pieces = []
            for chunk in np.unique(chunk_of[part]).tolist():
                if chunk not in unpacked:
                    file, number = self._places[chunk]
                    unpacked[chunk] = self._open(file, columns).get_batch(number)
                pieces.append(unpacked[chunk].take(rows[part][chunk_of[part] == chunk] - self._starts[chunk]))
                uses[chunk] -= len(pieces[-1])
                if not uses[chunk]:
                    del unpacked[chunk]
            yield part, pa.concat_batches(pieces).take(np.argsort(np.argsort(chunk_of[part], kind="stable")))
