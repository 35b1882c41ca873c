"""Splitting CSV lines into dictionary-encoded columns, without copying each cell.

Hashing a cell costs more than finding it. Neighbouring columns with few values have few combinations too, so such a
run of columns is hashed as one text, and only one row with each distinct text is taken apart.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array

SEARCHED_AT_ONCE_BYTES = 2**20  # fits the CPU's cache
SAMPLE_BYTES, SAMPLE_ROWS = 2**18, 2048
# A run grows while each of its texts comes this often in the sample, on average.
LEAST_REPEATS = 4
NEWLINE, QUOTE = b'\n"'


def choose_runs(block: bytes, delimiter: str, width: int, wanted: Collection[int]) -> list[range]:
    """Runs that cover all columns, going by the block's first lines. They change the speed alone."""
    if len(block) < SAMPLE_BYTES:  # choosing would cost more than it saves
        return [range(position, position + 1) for position in range(width)]
    rows = (line.split(delimiter.encode()) for line in block[:SAMPLE_BYTES].splitlines())
    columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True)) or [()] * width
    starts, texts = [0], list(map(hash, columns[0]))
    for position, cells in enumerate(columns[1:], 1):
        texts = list(map(hash, zip(texts, cells, strict=True)))
        if (position in wanted) != (position - 1 in wanted) or len(set(texts)) * LEAST_REPEATS > len(texts):
            starts.append(position)
            texts = list(map(hash, cells))
    return [range(*ends) for ends in pairwise([*starts, width])]


def _cell_starts(data: Array, delimiter: int, width: int, has_quotes: bool) -> Array | None:
    """Followed by the last cell's end. None unless each line has `width` cells."""
    is_unquoted = ~np.logical_xor.accumulate(data == QUOTE) if has_quotes else None
    parts, lines = [np.zeros(1, np.int32)], 0
    for start in range(0, len(data), SEARCHED_AT_ONCE_BYTES):
        piece = slice(start, start + SEARCHED_AT_ONCE_BYTES)
        is_end = data[piece] == NEWLINE
        lines += int(np.count_nonzero(is_end))
        is_end |= data[piece] == delimiter
        if is_unquoted is not None:
            is_end &= is_unquoted[piece]
        parts.append(np.add(is_end.nonzero()[0], start + 1, dtype=np.int32, casting="unsafe"))
    starts = np.concatenate(parts)
    return starts if len(starts) - 1 == lines * width and (data[starts[width::width] - 1] == NEWLINE).all() else None


def _texts_between(block: bytes, starts: Array) -> Any:
    return pa.Array.from_buffers(pa.binary(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(block)])


def _tidy(column: Any, has_quotes: bool) -> Any:
    """Without their delimiters and quotes. Only here, with each distinct cell once, is UTF-8 checked."""
    texts, indices = pc.binary_slice(column.dictionary, 0, -1).cast(pa.string()), column.indices
    if has_quotes:
        encoded = pc.replace_substring(
            pc.replace_substring_regex(texts, r'^"(.*)"\r?$', r"\1"), '""', '"'
        ).dictionary_encode()
        texts, indices = encoded.dictionary, encoded.indices.take(indices)
    return pa.DictionaryArray.from_arrays(indices, texts, safe=False)


def _repeat(texts: Any, rows: int) -> bool:
    return bool(LEAST_REPEATS * len((sample := texts[:rows]).unique()) <= len(sample))


def _encode_runs(texts: Any, count: int, wanted: list[int], unhashed: Collection[int]) -> Iterator[Any]:
    """`texts` has each row's runs in turn. One hash table for all spares a copy of each run, if it fits the cache."""
    if _repeat(texts, SAMPLE_ROWS * count):
        shared = texts.dictionary_encode()
        for run in wanted:
            own = pa.array(shared.indices.to_numpy()[run::count]).dictionary_encode()
            yield pa.DictionaryArray.from_arrays(own.indices, shared.dictionary.take(own.dictionary), safe=False)
        return
    for run in wanted:
        own = texts.take(np.arange(run, len(texts), count))
        if run in unhashed and not _repeat(own, SAMPLE_ROWS):
            yield pa.DictionaryArray.from_arrays(np.arange(len(own), dtype=np.int32), own, safe=False)
        else:
            yield own.dictionary_encode()


def split_columns(
    block: bytes,
    delimiter: str,
    runs: list[range],
    wanted: Collection[int],
    has_quotes: bool,
    numbers: Collection[int] = (),
) -> dict[int, Any] | None:
    """The wanted columns by position, each with its texts in the order of their first appearance.

    The block ends with a line break, and any quotes enclose whole cells within one line. None unless every line is a
    row of the right width, in UTF-8. A last cell keeps its carriage return. A column of `numbers` that seldom repeat is
    not hashed, since parsing a cell costs less.
    """
    width = runs[-1].stop
    if len(block) >= 2**31 or not delimiter.isascii():
        return None
    if (starts := _cell_starts(np.frombuffer(block, np.uint8), ord(delimiter), width, has_quotes)) is None:
        return None
    run_starts = starts[:-1].reshape(-1, width).take([run.start for run in runs], axis=1)
    cells = _texts_between(block, starts)
    run_texts, first_cells = _texts_between(block, np.append(run_starts, starts[-1])), np.arange(0, len(cells), width)
    kept, columns = [at for at, run in enumerate(runs) if run.start in wanted], {}
    unhashed = [at for at, run in enumerate(runs) if len(run) == 1 and run.start in numbers]
    for run, in_run in zip((runs[at] for at in kept), _encode_runs(run_texts, len(runs), kept, unhashed), strict=True):
        if len(run) == 1:
            columns[run.start] = in_run
            continue
        codes, examples = in_run.indices.to_numpy().astype(np.intp), np.empty(len(in_run.dictionary), np.intp)
        examples[codes] = first_cells
        for position in run:
            encoded = cells.take(examples + position).dictionary_encode()
            columns[position] = pa.DictionaryArray.from_arrays(
                encoded.indices.to_numpy().take(codes), encoded.dictionary, safe=False
            )
    try:
        return {position: _tidy(column, has_quotes) for position, column in columns.items()}
    except pa.ArrowInvalid:
        return None
