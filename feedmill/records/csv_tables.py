"""Reading CSV and TSV in chunks of rows. Every cell stays text, and nothing about it is guessed."""

import io
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from feedmill.core import limits
from feedmill.core.errors import InputError
from feedmill.core.reading.csv_files import (
    DELIMITERS,
    JOINT,
    Dialect,
    cut_csv,
    find_dialect,
    one_character,
    parse_rows,
    refuse_late_header,
)
from feedmill.core.reading.cutting import Subset, SubsetReader, read_head
from feedmill.core.reading.reasons import NOT_UTF8, Reject
from feedmill.core.storage import FileInfo
from feedmill.records.recipe import Recipe
from feedmill.records.splitting import choose_runs, split_columns
from feedmill.records.tables import Chunk, column_layout, find_columns, partition_of

CHUNK_BYTES = 16_100_000  # a quarter of a default subset


class CutInsideCellError(InputError):
    """A subset ends at a line break within quotes, so its file must be cut anew, with `follows_quotes`."""


def first_rows(uri: str, names: Collection[str] = (), delimiter: str | None = None) -> tuple[Dialect, list[list[str]]]:
    """Blanks around a cell do not count."""
    delimiters = [delimiter] if delimiter else [*DELIMITERS, "::"]
    dialect, rows = find_dialect(uri, names, len(names), delimiters, skips_blanks=True)
    return dialect, [[cell.strip() for cell in row] for row in rows]


def _columns_without_header(rows: list[list[str]], recipe: Recipe, lacking: list[set[str]]) -> list[str]:
    """All of the recipe's, unless every row is as much narrower as one of the sets that it may lack."""
    choices = ([name for name in recipe.columns if name not in absent] for absent in lacking)
    fitting = (names for names in choices if {len(names)} == set(map(len, rows)) and recipe.used.keys() & names)
    return next(fitting, list(recipe.columns))


def _unclear(uri: str, rows: list[list[str]], label: str) -> InputError:
    return InputError(
        f'{uri} has {len(rows[0])} columns, and it is unclear whether the one that it lacks is "{label}". '
        "Give the file a header line."
    )


def _refuse_a_shifted_label(uri: str, rows: list[list[str]], recipe: Recipe) -> None:
    """Rows that are too narrow may lack another column, and then have the label at its place or one before."""
    for at, (name, column) in enumerate(recipe.columns.items()):
        for place in {at - 1, at}.intersection(range(len(rows[0]))) if column.role == "label" else ():
            if {row[place] for row in rows} <= set(column.values or ("0", "1", "-1")):
                raise _unclear(uri, rows, name)


def csv_layout(uri: str, recipe: Recipe, may_lack_labels: bool) -> dict[str, Any]:
    dialect, rows = first_rows(uri, recipe.columns, recipe.delimiter)
    named = set(map(str.casefold, recipe.columns)).intersection(map(str.casefold, rows[0]))
    partition, labels = set(partition_of(uri, recipe)), set(recipe.having("label") if may_lack_labels else ())
    absent = partition | labels | recipe.optional
    needed = [name for name in recipe.used if name not in absent] or list(recipe.used)
    cells = [cell for cell in rows[0] if cell or dialect.delimiter != " "]
    has_header = 2 * len(named) >= len(needed) if recipe.header is None else recipe.header
    if len(recipe.used) > 1 and len(named) < len(needed):
        refuse_late_header(uri, needed)
    if has_header and cells:
        width, positions = len(cells), find_columns(uri, cells, recipe, may_lack_labels)
    else:
        lacking = [partition, labels, partition | labels]
        stored = _columns_without_header(rows, recipe, lacking + [each | recipe.optional for each in (set(), *lacking)])
        if labels and len(labels) == len(recipe.optional) and labels.difference(stored, partition):
            raise _unclear(uri, rows, min(labels))
        if labels.difference(stored, partition):
            _refuse_a_shifted_label(uri, rows, recipe)
        width, positions = len(stored), {name: at for at, name in enumerate(stored) if name in recipe.used}
    layout = {"format": "csv", "dialect": dialect.model_dump() | {"quoting": recipe.quoting}, "has_header": has_header}
    return layout | {"width": width, **column_layout(uri, recipe, positions)}


def cut_rows(
    file: FileInfo, recipe: Recipe, subset_bytes: int, may_lack_labels: bool, follows_quotes: bool
) -> list[Subset]:
    """Few tables have line breaks in their cells. Unless its start shows one, a file is not read just to cut it."""
    layout = csv_layout(file.uri, recipe, may_lack_labels)
    dialect = Dialect(**layout["dialect"])
    if not follows_quotes and file.size_bytes > subset_bytes and (quotes := dialect.track_quotes()):
        follows_quotes = any(map(quotes.ends_inside, io.BytesIO(read_head(file.uri))))
    return cut_csv(file, subset_bytes, layout, dialect.track_quotes() if follows_quotes else None)


class _CsvParser:
    def __init__(self, subset: Subset, recipe: Recipe) -> None:
        self._subset, self._dialect = subset, Dialect(**subset.layout["dialect"])
        self._delimiter = self._dialect.delimiter
        self._width, self._positions = subset.layout["width"], subset.layout["positions"]
        ends = re.escape(self._delimiter.encode()) + rb"\r\n"
        self._plain_quotes = re.compile(rb'(?:[^"]++|(?<![^%s])"(?:[^"\r\n]++|"")*+"(?![^%s]))*+' % (ends, ends))
        self._runs: list[range] = []
        self._numbers = {at for name, at in self._positions.items() if recipe.columns[name].role == "dense"}

    def blocks(self, stream: BinaryIO) -> Iterator[bytes]:
        """Each ends at a row's end."""
        quotes, file = self._dialect.track_quotes(), self._subset.file
        while block := stream.read(CHUNK_BYTES) + stream.readline():
            if len(self._delimiter) > 1 and JOINT.encode() in block:
                raise InputError(f"{file.uri} holds the control character 0x1F. Remove it, or use a shorter delimiter.")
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
        has_quotes, wanted = self._dialect.quoting is not False and b'"' in block, set(self._positions.values())
        if has_quotes and (len(self._delimiter) > 1 or not self._plain_quotes.fullmatch(block)):
            return None
        if len(self._delimiter) > 1:
            block = block.replace(self._delimiter.encode(), JOINT.encode())
        if b"\r" in block and block.count(b"\r") != block.count(b"\r\n"):
            return None
        rows = block.partition(b"\n")[2] if has_header else block
        rows = rows if rows.endswith(b"\n") else rows + b"\n"
        if self._width == 1 and re.search(rb"(?m)^\r?\n", rows):  # an empty line is no row
            return None
        delimiter = one_character(self._delimiter)
        self._runs = self._runs or choose_runs(rows, delimiter, self._width, wanted)
        if not (columns := split_columns(rows, delimiter, self._runs, wanted, has_quotes, self._numbers)):
            return None
        lines = np.arange(len(columns[min(wanted)])) + lines_before + has_header + 1
        return Chunk({name: columns[position] for name, position in self._positions.items()}, lines, int(lines[-1]))

    def exactly(self, block: bytes, lines_before: int, has_header: bool) -> Chunk:
        text, rows, lines, rejects = io.StringIO(block.decode("utf-8", "surrogateescape"), newline=""), [], [], {}
        parsed = parse_rows(text, self._subset, self._width, has_header, "set quoting in the recipe", lines_before)
        for line, cells in parsed:
            if isinstance(cells, Reject):
                rejects[line] = cells
            elif cells and _is_unicode("".join(row := [cells[at] for at in self._positions.values()])):
                rows.append(row)
                lines.append(line)
            elif cells:
                rejects[line] = NOT_UTF8
        columns = list(zip(*rows, strict=True)) or [()] * len(self._positions)
        arrays = {name: pa.array(column, pa.string()) for name, column in zip(self._positions, columns, strict=True)}
        return Chunk(arrays, np.array(lines, np.int64), line, rejects)


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\udc80-\udcff]", text)


def csv_chunks(reader: SubsetReader, recipe: Recipe) -> Iterator[Chunk]:
    subset, parser, lines_before = reader.subset, _CsvParser(reader.subset, recipe), 0
    with reader.stream() as stream:
        if subset.start == 0 and subset.layout["dialect"]["has_delimiter_line"]:
            stream.readline()
            lines_before = 1
        for number, block in enumerate(parser.blocks(stream)):
            is_first = number == subset.start == 0
            rest = (block.removeprefix(b"\xef\xbb\xbf") if is_first else block), lines_before
            has_header = is_first and subset.layout["has_header"]
            starts_blank = rest[0][:1] in (b"\r", b"\n")
            chunk = (None if starts_blank else parser.quickly(*rest, has_header)) or parser.exactly(*rest, has_header)
            lines_before = chunk.last_line
            yield chunk
