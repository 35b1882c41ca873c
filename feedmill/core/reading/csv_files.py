"""What the jobs that read CSV share: finding a file's dialect, cutting it between rows, and parsing those exactly."""

import importlib.util
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from feedmill.core import limits, storage
from feedmill.core.errors import InputError
from feedmill.core.reading.compressions import compression_of
from feedmill.core.reading.cutting import Cut, Subset, cut_at, line_in_file, read_head, whole_file
from feedmill.core.reading.reasons import EMPTY_ROW, MALFORMED, Reject
from feedmill.core.settings import Model
from feedmill.core.storage import BLOCK_BYTES, FileInfo

DELIMITERS = ",\t;|"
CACHED_BYTES = 2**19  # fits the CPU's cache
MOST_LINES_ABOVE_HEADER = 20
_REST_OF_QUOTED = re.compile(rb'(?:[^"]++|"")*+"')
_DELIMITER_LINE = re.compile(r'\A\ufeff?"?sep=([\t -~])"?[,;\t|]*\r?\n')
JOINT = "\x1f"
"""Stands in for a delimiter of several characters, which no parser here takes."""

LOOKED_AT_ROWS = 20


def _load_parser() -> Any:
    """Python's parser keeps its limit on a cell's size in its module. Our own copy leaves the host program's alone."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(limits.MOST_RECORD_BYTES)
    return module


_csv = _load_parser()


class Dialect(Model):
    delimiter: str
    quoting: bool | None = None
    """Whether quotes enclose cells. By default they do, but a tab-separated row that could be read both ways fails."""
    skips_blanks: bool = False
    """Whether blanks after a delimiter are part of it."""
    has_delimiter_line: bool = False

    @property
    def is_unsure(self) -> bool:
        return self.quoting is None and self.delimiter == "\t"

    def track_quotes(self) -> "QuoteTracker | None":
        return None if self.quoting is False else QuoteTracker(self.delimiter, self.skips_blanks)

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        """A `csv.reader`."""
        if len(self.delimiter) > 1:
            lines = (line.replace(self.delimiter, JOINT) for line in lines)
        quoting = _csv.QUOTE_NONE if self.quoting is False else _csv.QUOTE_MINIMAL
        options = {"delimiter": one_character(self.delimiter), "skipinitialspace": self.skips_blanks}
        return _csv.reader(lines, quoting=quoting, strict=strict, **options)


def read_start(uri: str, checked_characters: int = 100) -> str:
    text = read_head(uri).decode("utf-8-sig", "replace")
    if "\0" in text[:checked_characters]:
        raise InputError(f"{uri}: the text is not valid UTF-8, or holds NUL bytes. Save the file as UTF-8.")
    return text


def split_delimiter_line(text: str) -> tuple[str | None, str]:
    """The delimiter that a first line such as `sep=;` tells Excel, and the text after that line."""
    return (found[1], text[found.end() :]) if (found := _DELIMITER_LINE.match(text)) else (None, text)


def one_character(delimiter: str) -> str:
    return delimiter if len(delimiter) == 1 else JOINT


def find_dialect(
    uri: str, names: Collection[str], width: int = 0, delimiters: Sequence[str] = DELIMITERS, skips_blanks: bool = False
) -> tuple[Dialect, list[list[str]]]:
    """With the first rows. The delimiter is the one under which the first row has most of `names`, or else `width`."""
    told, text = split_delimiter_line(read_start(uri, 1000 if width else 100))  # a corpus's texts may hold a NUL
    wanted, usual = {name.casefold() for name in names}, "\t" if ".tsv" in storage.name(uri).lower() else ","

    def read_as(delimiter: str) -> tuple[Dialect, list[list[str]]]:
        skips = skips_blanks and delimiter != " "
        dialect = Dialect(delimiter=delimiter, skips_blanks=skips, has_delimiter_line=bool(told))
        rows = filter(None, dialect.reader(io.StringIO(text, newline="")))
        return dialect, list(islice(rows, LOOKED_AT_ROWS)) or [[]]

    def fitness(found: tuple[Dialect, list[list[str]]]) -> tuple[int, ...]:
        dialect, (first, *_) = found
        named = wanted.intersection(cell.strip().strip('"').casefold() for cell in first)
        return len(named), len(first) == width, len(first), dialect.delimiter == usual

    return max(map(read_as, [told] if told and len(delimiters) > 1 else delimiters), key=fitness)


def refuse_late_header(uri: str, names: Collection[str]) -> None:
    """For a file whose first row is not its header."""
    wanted = {name.casefold() for name in names}
    has_delimiter_line = bool(_DELIMITER_LINE.match(text := read_start(uri)))
    for number, line in enumerate(text.splitlines()[:MOST_LINES_ABOVE_HEADER], 1):
        cells = {cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", line.casefold())}
        if number > 1 + has_delimiter_line and wanted <= cells:
            raise InputError(f"{uri}: its header is on line {number}. Remove the lines above it.")


class QuoteTracker:
    """Follows a CSV file's quotes from line end to line end, as a parser would."""

    def __init__(self, delimiter: str, skips_blank: bool) -> None:
        # A quote opens a cell only at the cell's start; elsewhere, as in 5" disk, it is text.
        self._long_delimiter = delimiter.encode() if len(delimiter) > 1 else b""
        ends = re.escape(one_character(delimiter).encode()) + rb"\r\n"
        at_start = rb"(?:(?<![^%s])|(?<=\A\xef\xbb\xbf)%s)" % (ends, rb"|(?<=[%s] )" % ends if skips_blank else b"")
        self._outside = re.compile(rb'(?:[^"]++|%s"(?:[^"]++|"")*+"|(?!%s)")*+' % (at_start, at_start))
        self._is_inside = False

    def ends_inside(self, lines: bytes) -> bool:
        if b'"' in lines:
            lines = lines.replace(self._long_delimiter, JOINT.encode()) if self._long_delimiter else lines
            closing = _REST_OF_QUOTED.match(lines) if self._is_inside else None
            if closing or not self._is_inside:
                scanned = self._outside.match(lines, closing.end() if closing else 0)
                self._is_inside = scanned is not None and scanned.end() < len(lines)
        return self._is_inside


def cut_csv(file: FileInfo, subset_bytes: int, layout: dict[str, Any], quotes: QuoteTracker | None) -> list[Subset]:
    """Cut at line ends: at any, or at those outside `quotes`, which takes one pass over the file."""
    if compression_of(file.uri) or file.size_bytes <= subset_bytes:
        return whole_file(file, layout)
    starts, position, has_record = [0], 0, False
    block_bytes = CACHED_BYTES if storage.is_local(file.uri) else BLOCK_BYTES
    with storage.open_file(file.uri) as source:
        while position < file.size_bytes:
            next_cut = (starts[-1] // subset_bytes + 1) * subset_bytes
            if has_record and not quotes:
                position = source.seek(min(next_cut - 1, file.size_bytes))
            block = source.read(min(max(next_cut - position - 1, 0), block_bytes))
            block += (rest := source.readline(limits.MOST_RECORD_BYTES))
            if len(rest) == limits.MOST_RECORD_BYTES:
                raise limits.record_too_long(file.uri)
            if not block:
                break
            position += len(block)
            has_record = has_record or bool(split_delimiter_line(block.decode(errors="replace"))[1].strip("\ufeff\r\n"))
            if not (quotes and quotes.ends_inside(block)) and has_record and next_cut <= position < file.size_bytes:
                starts.append(position)
    return cut_at(file, Cut.BYTES, starts, layout)


def _could_be_several_rows(cells: list[str]) -> bool:
    """Whether a tab-separated row with a quoted line break would also make sense if its quotes were text."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def parse_rows(
    lines: Iterable[str], subset: Subset, width: int, head_rows: int, fix: str, lines_before: int = 0
) -> Iterator[tuple[int, list[str] | Reject | None]]:
    """Each row after the head, under the number of its first line. At the end, None under that of the last line.

    `fix` says how the user can tell that quotes are only text.
    """
    dialect = Dialect(**subset.layout["dialect"])
    reader, line = dialect.reader(lines, strict=True), lines_before + 1
    try:
        for cells in reader:
            if dialect.delimiter == " " and len(cells) != width:  # columns that are aligned by runs of blanks
                cells = list(filter(None, cells))
            elif len(dialect.delimiter) > 1:
                cells = [cell.replace(JOINT, dialect.delimiter) for cell in cells]
            if not cells or (len(cells) == 1 < width and not cells[0].strip()):
                pass
            elif head_rows:
                head_rows -= 1
            elif dialect.is_unsure and _could_be_several_rows(cells):
                raise _csv.Error("this may be one quoted row, or several with quotes in their text")
            elif len(cells) == width:
                yield line, cells
            elif any(cells):
                detail = f"{len(cells)} cells, but a row has {width}"
                yield line, Reject(MALFORMED, detail, "Put cells that hold the delimiter in double quotes")
            else:
                yield line, EMPTY_ROW
            line = lines_before + reader.line_num + 1
    except _csv.Error as error:
        raise InputError(
            f"{subset.file.uri}, line {line_in_file(subset, line)}: broken quoting ({error}). "
            f"Close each quoted cell and double the quotes inside it, or {fix}."
        ) from None
    yield lines_before + reader.line_num, None
