"""What the jobs that read CSV share: finding the header, following quotes, and cutting between rows."""

import csv
import re
from collections.abc import Collection
from typing import Any

from feedmill.core import limits, storage
from feedmill.core.errors import InputError
from feedmill.core.reading.compressions import compression_of
from feedmill.core.reading.cutting import Cut, Subset, cut_at, read_head, whole_file
from feedmill.core.storage import BLOCK_BYTES, FileInfo

DELIMITERS = ",\t;|"
CACHED_BYTES = 2**19  # fits the CPU's cache
MOST_LINES_ABOVE_HEADER = 20
_REST_OF_QUOTED = re.compile(rb'(?:[^"]++|"")*+"')
_DELIMITER_LINE = re.compile(r'\A\ufeff?"?sep=([\t -~])"?[,;\t|]*\r?\n')
JOINT = "\x1f"
"""Stands in for a delimiter of several characters, which no parser here takes."""

csv.field_size_limit(limits.MOST_RECORD_BYTES)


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


def refuse_late_header(uri: str, names: Collection[str]) -> None:
    """For a file whose first row is not its header."""
    wanted = {name.casefold() for name in names}
    has_delimiter_line = bool(_DELIMITER_LINE.match(text := read_start(uri)))
    for number, line in enumerate(text.splitlines()[:MOST_LINES_ABOVE_HEADER], 1):
        if number > 1 + has_delimiter_line and wanted <= {
            cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", line.casefold())
        }:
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


def could_be_several_rows(cells: list[str]) -> bool:
    """Whether a tab-separated row with a quoted line break would also make sense if its quotes were text."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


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
