"""CSV, Parquet, Arrow and text files. Cells stay as they are written: no type or null word is guessed."""

import csv
import io
from collections.abc import Iterable
from typing import Any, BinaryIO

from feedmill.core import progress, storage
from feedmill.core.errors import InputError
from feedmill.core.reading.compressions import compression_of
from feedmill.core.reading.csv_files import (
    DELIMITERS,
    could_be_several_rows,
    read_start,
    refuse_late_header,
    split_delimiter_line,
)
from feedmill.core.reading.cutting import Subset, SubsetReader, line_in_file, unreadable_as
from feedmill.core.work.rejects import EMPTY_ROW, MALFORMED, NOT_UTF8, Reject
from feedmill.corpus.readers.rows import Fields, Record, RowReader

ARROW_FILE_MAGIC = b"ARROW1"
BATCH_ROWS = 256


def read_text(stream: BinaryIO, is_file_start: bool) -> RowReader:
    number = 0
    for number, line in enumerate(stream, 1):
        try:
            text = line.decode("utf-8-sig" if number == 1 and is_file_start else "utf-8")
        except UnicodeDecodeError:
            yield number, NOT_UTF8, 0
        else:
            yield number, {"text": text.removesuffix("\n").removesuffix("\r")}, len(line)
    return number


def _csv_reader(stream: BinaryIO, subset: Subset) -> Any:
    text = io.TextIOWrapper(stream, "utf-8" if subset.start else "utf-8-sig", "surrogateescape", newline="")
    quoting: Any = csv.QUOTE_NONE if subset.layout["quotes"] == "text" else csv.QUOTE_MINIMAL
    dialect = {"delimiter": subset.layout["delimiter"], "skipinitialspace": subset.layout["has_blanks"]}
    return csv.reader(text, quoting=quoting, strict=True, **dialect)


def find_csv_header(uri: str, fields: Fields) -> dict[str, Any]:
    """The delimiter is the one under which the header has the most of our fields. Their case may differ."""
    (told, text), ours = (
        split_delimiter_line(read_start(uri)),
        {n.casefold(): n for n in (*fields.watched, *fields.names)},
    )
    rows = {each: csv.reader(io.StringIO(text, newline=""), delimiter=each) for each in told or DELIMITERS}
    cells = {each: next(filter(None, rows[each]), []) for each in rows}
    found = {each: {name.strip(' "').casefold() for name in cells[each]} & ours.keys() for each in rows}
    usual = "\t" if ".tsv" in storage.name(uri).lower() else ","
    delimiter = max(rows, key=lambda each: (len(found[each]), each == usual))
    # A blank after each of the header's delimiters is part of them, and so of no text.
    has_blanks = len(cells[delimiter]) > 1 and all(name.startswith(" ") for name in cells[delimiter][1:])
    header = [name.strip().strip('"') if has_blanks else name.strip() for name in cells[delimiter]]
    header = [own if (own := ours.get(name.casefold(), name)) not in header else name for name in header]
    if header:
        if not found[delimiter]:
            refuse_late_header(uri, list(fields.required) or fields.names[:1])
        fields.columns_of(uri, header)
    return {"header": header, "delimiter": delimiter, "has_blanks": has_blanks, "head_rows": 1 + bool(told)}


def read_csv(stream: BinaryIO, subset: Subset, fields: Fields) -> RowReader:
    header = subset.layout["header"]
    reader = _csv_reader(stream, subset)
    is_unsure = subset.layout["quotes"] == "unsure"
    line, head_rows = 1, 0 if subset.start else subset.layout["head_rows"]
    try:
        for cells in reader:
            if len(cells) == 1 < len(header) and not cells[0].strip():
                cells = []
            if cells and not head_rows:
                record: Record | Reject
                if is_unsure and could_be_several_rows(cells):
                    raise InputError(
                        f"{subset.file.uri}, line {line_in_file(subset, line)}: this may be one quoted row, "
                        "or several with quotes in their text. Set input_format: csv means the first, tsv the second."
                    )
                if len(cells) > 1 and not any(cells):  # as spreadsheets leave them below a table
                    record = EMPTY_ROW
                elif len(cells) == len(header):
                    values = [cell or None for cell in cells] if fields.as_written else cells
                    record = fields.check(dict(zip(header, values, strict=True)))
                else:
                    detail = f"{len(cells)} cells, but the header has {len(header)}"
                    record = Reject(MALFORMED, detail, "Put cells that hold the delimiter in double quotes")
                yield line, record, sum(map(len, cells))
            line, head_rows = reader.line_num + 1, max(0, head_rows - bool(cells))
    except csv.Error as error:
        raise InputError(
            f"{subset.file.uri}, line {line_in_file(subset, line)}: broken quoting ({error}). "
            "Close each quoted cell, and double the quotes inside it."
            + " If quotes are only text here, set input_format=tsv."
            * is_unsure
        ) from None
    return int(reader.line_num)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _read_batches(batches: Iterable[Any], columns: list[str], fields: Fields) -> RowReader:
    number = 0
    for whole in batches:
        for start in range(0, whole.num_rows, BATCH_ROWS):
            progress.check()
            batch = whole.select(columns).slice(start, BATCH_ROWS)
            size_bytes = batch.nbytes // batch.num_rows
            for record in batch.to_pylist():
                number += 1
                yield number, record | _without_nulls(record) if fields.drops_nulls else record, size_bytes
    return number


def read_parquet(reader: SubsetReader, fields: Fields) -> RowReader:
    subset = reader.subset
    with reader.parquet() as parquet:
        columns = fields.columns_of(subset.file.uri, parquet.schema_arrow.names)
        groups = list(range(subset.start, subset.end))
        batches = parquet.iter_batches(BATCH_ROWS, groups, columns, use_threads=False)
        return (yield from _read_batches(batches, columns, fields))


def read_arrow(stream: BinaryIO, uri: str, fields: Fields) -> RowReader:
    """An Arrow stream, as `datasets` writes, or an Arrow file, which is a stream between a header and a footer."""
    import pyarrow.ipc

    with unreadable_as("Arrow", uri):
        if stream.peek(8).startswith(ARROW_FILE_MAGIC):  # type: ignore[attr-defined]
            with io.BytesIO(stream.read()) if compression_of(uri) else storage.open_file(uri) as file:
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
                return (yield from _read_batches(batches, fields.columns_of(uri, table.schema.names), fields))
        reader = pyarrow.ipc.open_stream(stream)
        return (yield from _read_batches(reader, fields.columns_of(uri, reader.schema.names), fields))
