"""CSV, Parquet, Arrow and text files. Cells stay as they are written: no type or null word is guessed."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

from feedmill.core import progress, storage
from feedmill.core.reading.compressions import compression_of
from feedmill.core.reading.csv_files import find_dialect, parse_rows, refuse_late_header
from feedmill.core.reading.cutting import Subset, SubsetReader, unreadable_as
from feedmill.core.reading.reasons import EMPTY_ROW, NOT_UTF8, Reject
from feedmill.corpus.readers.rows import BlockReader, Fields, RowReader, Texts

ARROW_FILE_MAGIC = b"ARROW1"
BATCH_ROWS = 256


def plain_texts(block: bytes) -> Texts | None:
    with suppress(UnicodeDecodeError):
        if not (block.startswith(BOM_UTF8) or block.endswith(b"\r")):
            return Texts(block.decode().replace("\r\n", "\n").removesuffix("\n").split("\n"))
    return None


def read_text(is_file_start: bool, stream: BinaryIO, lines_before: int = 0) -> RowReader:
    number = lines_before
    for number, line in enumerate(stream, lines_before + 1):
        try:
            text = line.decode("utf-8-sig" if number == 1 and is_file_start else "utf-8")
        except UnicodeDecodeError:
            yield number, NOT_UTF8, 0
        else:
            yield number, {"text": text.removesuffix("\n").removesuffix("\r")}, len(line)
    return number


def csv_layout(uri: str, fields: Fields, stated: str) -> dict[str, Any]:
    """`stated` is the user's `input_format`. The header's names may differ from ours in case."""
    ours = {name.casefold(): name for name in (*fields.watched, *fields.names)}
    dialect, (cells, *_) = find_dialect(uri, ours)
    # A blank after each of the header's delimiters is part of them, and so of no text.
    has_blanks = len(cells) > 1 and all(name.startswith(" ") for name in cells[1:])
    header = [name.strip().strip('"') if has_blanks else name.strip() for name in cells]
    header = [own if (own := ours.get(name.casefold(), name)) not in header else name for name in header]
    if header:
        if ours and set(ours.values()).isdisjoint(header):
            refuse_late_header(uri, list(fields.required) or fields.names[:1])
        fields.columns_of(uri, header)
    changes = {"skips_blanks": has_blanks, "quoting": None if stated == "auto" else stated == "csv"}
    return {"format": "csv", "header": header, "dialect": dialect.model_dump() | changes}


def read_csv(stream: BinaryIO, subset: Subset, fields: Fields) -> RowReader:
    text = io.TextIOWrapper(stream, "utf-8" if subset.start else "utf-8-sig", "surrogateescape", newline="")
    header, hint = subset.layout["header"], "set input_format: csv has quoting, and tsv has none"
    head_rows = 0 if subset.start else 1 + subset.layout["dialect"]["has_delimiter_line"]
    for line, cells in parse_rows(text, subset, len(header), head_rows, hint):
        if isinstance(cells, Reject):
            yield line, cells, 0
        elif cells and len(cells) > 1 and not any(cells):  # as spreadsheets leave them below a table
            yield line, EMPTY_ROW, 0
        elif cells:
            values = [cell or None for cell in cells] if fields.as_written and not fields.is_for_steps else cells
            yield line, fields.check(dict(zip(header, values, strict=True))), sum(map(len, cells))
    return line


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _read_batches(batches: Iterable[Any], columns: list[str], fields: Fields, as_texts: bool) -> BlockReader:
    number = 0
    for whole in batches:
        for start in range(0, whole.num_rows, BATCH_ROWS):
            progress.check()
            batch = whole.select(columns).slice(start, BATCH_ROWS)
            if as_texts and str(batch[0].type) in ("string", "large_string") and not batch[0].null_count:
                yield number + 1, Texts(batch[0].to_pylist()), batch.nbytes
                number += batch.num_rows
                continue
            size_bytes = batch.nbytes // batch.num_rows
            for record in batch.to_pylist():
                number += 1
                yield number, record | _without_nulls(record) if fields.drops_nulls else record, size_bytes
    return number


def read_parquet(reader: SubsetReader, fields: Fields, as_texts: bool) -> BlockReader:
    subset = reader.subset
    with reader.parquet() as parquet:
        columns = fields.columns_of(subset.file.uri, parquet.schema_arrow.names)
        groups = list(range(subset.start, subset.end))
        batches = parquet.iter_batches(BATCH_ROWS, groups, columns, use_threads=False)
        return (yield from _read_batches(batches, columns, fields, as_texts))


def read_arrow(stream: BinaryIO, uri: str, fields: Fields, as_texts: bool) -> BlockReader:
    """An Arrow stream, as `datasets` writes, or an Arrow file, which is a stream between a header and a footer."""
    import pyarrow.ipc

    with unreadable_as("Arrow", uri):
        if stream.peek(8).startswith(ARROW_FILE_MAGIC):  # type: ignore[attr-defined]
            with io.BytesIO(stream.read()) if compression_of(uri) else storage.open_file(uri) as file:
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
                return (yield from _read_batches(batches, fields.columns_of(uri, table.schema.names), fields, as_texts))
        reader = pyarrow.ipc.open_stream(stream)
        return (yield from _read_batches(reader, fields.columns_of(uri, reader.schema.names), fields, as_texts))
