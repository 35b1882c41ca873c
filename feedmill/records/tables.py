"""Reading CSV, TSV and Parquet in chunks of rows. Every cell stays text, and nothing about it is guessed."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedmill import limits, progress, storage
from feedmill.csv_files import DELIMITERS, QuoteTracker, could_be_several_rows, cut_csv, read_start, refuse_late_header
from feedmill.errors import InputError
from feedmill.inputs import compression_of, name_some
from feedmill.records.recipe import Recipe
from feedmill.records.splitting import choose_runs, split_columns
from feedmill.rejects import MALFORMED, NOT_UTF8, Reject
from feedmill.storage import FileInfo
from feedmill.subsets import Subset, SubsetReader, cut_parquet, line_in_file, read_head

CHUNK_BYTES = 21_400_000  # a third of a default subset
PARQUET_CHUNK_ROWS = 2**16


class CutInsideCellError(InputError):
    """A subset ends at a line break within quotes, so its file must be cut anew, with `follows_quotes`."""


@dataclass
class Chunk:
    cells: dict[str, Any]
    """By column: an Arrow array of text, perhaps dictionary-encoded, or of lists of text."""
    lines: NDArray[np.int64]
    """Each row's line within its subset."""
    last_line: int
    rejects: dict[int, Reject] = field(default_factory=dict)


def is_parquet(uri: str) -> bool:
    with storage.open_file(uri) as file:
        return not compression_of(uri) and (file.read(4) == b"PAR1" or uri.lower().endswith(".parquet"))


def first_rows(uri: str, delimiter: str | None = None) -> dict[str, list[str]]:
    """The first line's cells under each delimiter that it may have."""
    text = read_start(uri, checked_characters=1000).lstrip("\r\n")
    readers = {
        each: csv.reader(io.StringIO(text, newline=""), delimiter=each, skipinitialspace=True)
        for each in delimiter or DELIMITERS
    }
    return {each: [cell.strip() for cell in next(reader, [])] for each, reader in readers.items()}


def _positions(uri: str, header: list[str], recipe: Recipe) -> dict[str, int]:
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


def csv_layout(uri: str, recipe: Recipe) -> dict[str, Any]:
    rows, names = first_rows(uri, recipe.delimiter), {name.casefold() for name in recipe.columns}
    named = {each: len(names & {cell.casefold() for cell in cells}) for each, cells in rows.items()}
    delimiter = max(rows, key=lambda each: (named[each], len(rows[each]) == len(recipe.columns), len(rows[each])))
    cells = rows[delimiter]
    has_header = 2 * named[delimiter] >= len(recipe.used) if recipe.header is None else recipe.header
    if len(recipe.used) > 1 and named[delimiter] < len(recipe.used):
        refuse_late_header(uri, recipe.used)
    if has_header and cells:
        width, positions = len(cells), _positions(uri, cells, recipe)
    else:
        width, positions = len(recipe.columns), {n: at for at, n in enumerate(recipe.columns) if n in recipe.used}
    dialect = {"delimiter": delimiter, "quoting": recipe.quoting}
    return {"format": "csv", **dialect, "has_header": has_header, "width": width, "positions": positions}


def _track_quotes(layout: dict[str, Any]) -> QuoteTracker | None:
    return None if layout["quoting"] is False else QuoteTracker(layout["delimiter"], skips_blank=True)


def cut_table(file: FileInfo, recipe: Recipe, subset_bytes: int, follows_quotes: bool) -> list[Subset]:
    """Few tables have line breaks in their cells. Unless its start shows one, a file is not read just to cut it."""
    if is_parquet(file.uri):
        return cut_parquet(file, subset_bytes, {"format": "parquet", "unit": "row"})
    layout = csv_layout(file.uri, recipe)
    if not follows_quotes and file.size_bytes > subset_bytes and (quotes := _track_quotes(layout)):
        follows_quotes = any(map(quotes.ends_inside, io.BytesIO(read_head(file.uri))))
    return cut_csv(file, subset_bytes, layout, _track_quotes(layout) if follows_quotes else None)


class _CsvParser:
    def __init__(self, subset: Subset) -> None:
        self._subset, self._delimiter = subset, subset.layout["delimiter"]
        self._width, self._positions = subset.layout["width"], subset.layout["positions"]
        self._is_quoting = subset.layout["quoting"] is not False
        self._is_unsure = subset.layout["quoting"] is None and self._delimiter == "\t"
        ends = re.escape(self._delimiter.encode()) + rb"\r\n"
        self._plain_quotes = re.compile(rb'(?:[^"]++|(?<![^%s])"(?:[^"\r\n]++|"")*+"(?![^%s]))*+' % (ends, ends))
        self._runs: list[range] = []

    def blocks(self, stream: BinaryIO) -> Iterator[bytes]:
        """Each ends at a row's end."""
        quotes, file = _track_quotes(self._subset.layout), self._subset.file
        while block := stream.read(CHUNK_BYTES) + stream.readline():
            last, rest = block, bytearray()
            while quotes and quotes.ends_inside(last) and (last := stream.readline()):
                rest += last
                if len(rest) > limits.MOST_RECORD_BYTES:
                    raise limits.record_too_long(file.uri, "Close each quoted cell, or set quoting")
            if not last and self._subset.end < file.size_bytes:
                raise CutInsideCellError(f"{file.uri} has a line break in a quoted cell at byte {self._subset.end:,}.")
            yield block + rest if rest else block

    def quickly(self, block: bytes, lines_before: int, has_header: bool) -> Chunk | None:
        """If each line is one good row."""
        has_quotes, wanted = self._is_quoting and b'"' in block, set(self._positions.values())
        if has_quotes and not self._plain_quotes.fullmatch(block):
            return None
        if b"\r" in block and block.count(b"\r") != block.count(b"\r\n"):
            return None
        rows = block.partition(b"\n")[2] if has_header else block
        rows = rows if rows.endswith(b"\n") else rows + b"\n"
        if self._width == 1 and re.search(rb"(?m)^\r?\n", rows):  # an empty line is no row
            return None
        self._runs = self._runs or choose_runs(rows, self._delimiter, self._width, wanted)
        if not (columns := split_columns(rows, self._delimiter, self._runs, wanted, has_quotes)):
            return None
        lines = np.arange(len(columns[min(wanted)])) + lines_before + has_header + 1
        return Chunk({name: columns[position] for name, position in self._positions.items()}, lines, int(lines[-1]))

    def exactly(self, block: bytes, lines_before: int, has_header: bool) -> Chunk:
        text = io.StringIO(block.decode("utf-8", "surrogateescape"), newline="")
        quoting: Any = csv.QUOTE_MINIMAL if self._is_quoting else csv.QUOTE_NONE
        reader = csv.reader(text, delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        rows, lines, rejects, line = [], [], {}, lines_before + 1
        try:
            for cells in reader:
                if len(cells) < 2 and not "".join(cells).strip() and (self._width > 1 or not cells):
                    pass
                elif has_header:
                    has_header = False
                elif self._is_unsure and could_be_several_rows(cells):
                    raise csv.Error("this may be one quoted row, or several with quotes in their text")
                elif len(cells) != self._width:
                    rejects[line] = Reject(MALFORMED, f"{len(cells)} cells, but a row has {self._width}")
                elif not _is_unicode("".join(row := [cells[at] for at in self._positions.values()])):
                    rejects[line] = NOT_UTF8
                else:
                    rows.append(row)
                    lines.append(line)
                line = lines_before + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._subset.file.uri}, line {line_in_file(self._subset, line)}: broken quoting ({error}). "
                "Close each quoted cell and double the quotes inside it, or set quoting in the recipe."
            ) from None
        columns = list(zip(*rows, strict=True)) or [()] * len(self._positions)
        arrays = {name: pa.array(column, pa.string()) for name, column in zip(self._positions, columns, strict=True)}
        return Chunk(arrays, np.array(lines, np.int64), lines_before + reader.line_num, rejects)


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\udc80-\udcff]", text)


def _csv_chunks(reader: SubsetReader) -> Iterator[Chunk]:
    subset, parser, lines_before = reader.subset, _CsvParser(reader.subset), 0
    with reader.stream() as stream:
        for number, block in enumerate(parser.blocks(stream)):
            is_first = number == subset.start == 0
            rest = (block.removeprefix(b"\xef\xbb\xbf") if is_first else block), lines_before
            has_header = is_first and subset.layout["has_header"]
            starts_blank = rest[0][:1] in (b"\r", b"\n")
            chunk = (None if starts_blank else parser.quickly(*rest, has_header)) or parser.exactly(*rest, has_header)
            lines_before = chunk.last_line
            yield chunk


def as_text(array: Any) -> Any:
    """A Parquet column as it would be written in a CSV file. Lists stay lists."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if hasattr(array.type, "value_type"):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, as_text(array.flatten()))
    if not pa.types.is_floating(array.type):
        return array.cast(pa.string())
    # pandas turns a column of integers into floats on any day on which it has a null.
    wide = array.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    integers = pc.if_else(is_whole, wide, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(is_whole, integers, pc.if_else(pc.is_nan(wide), None, wide).cast(pa.string()))


def _column_as_text(array: Any, name: str, is_category: bool, uri: str) -> Any:
    try:
        if is_category and pa.types.is_floating(array.type):
            largest = 2.0 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
            if (pc.max(pc.abs(array.cast(pa.float64()))).as_py() or 0) > largest:
                raise InputError(
                    f'{uri}: column "{name}" is {array.type}, which rounds its ids. Store them as integers.'
                )
        return as_text(array)
    except pa.ArrowException as error:
        raise InputError(
            f'{uri}: column "{name}" is {array.type}, not text or numbers. Convert or ignore it.'
        ) from error


def _parquet_chunks(reader: SubsetReader, recipe: Recipe) -> Iterator[Chunk]:
    subset = reader.subset
    with reader.parquet() as parquet:
        schema, rows_before = parquet.schema_arrow, 0
        fields = {name: schema.field(at) for name, at in _positions(subset.file.uri, schema.names, recipe).items()}
        for name, column in fields.items():
            is_list = hasattr(column.type, "value_type") and not pa.types.is_dictionary(column.type)
            if pa.types.is_nested(column.type) and not (is_list and recipe.columns[name].role == "multi"):
                raise InputError(
                    f'{subset.file.uri}: column "{name}" is {column.type}. Only a multi column may be a list.'
                )
        groups, stored = list(range(subset.start, subset.end)), [column.name for column in fields.values()]
        for batch in parquet.iter_batches(PARQUET_CHUNK_ROWS, groups, stored, use_threads=False):
            progress.check()
            cells = {
                name: _column_as_text(batch[column.name], name, name in recipe.categories, subset.file.uri)
                for name, column in fields.items()
            }
            yield Chunk(cells, np.arange(1, batch.num_rows + 1) + rows_before, rows_before + batch.num_rows)
            rows_before += batch.num_rows


def read_chunks(reader: SubsetReader, recipe: Recipe) -> Iterator[Chunk]:
    is_csv = reader.subset.layout["format"] == "csv"
    return _csv_chunks(reader) if is_csv else _parquet_chunks(reader, recipe)
