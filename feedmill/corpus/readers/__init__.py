"""A corpus file's format: how it is cut into subsets, and how a subset gives rows."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import cast

from feedmill.core.errors import InputError
from feedmill.core.reading import cutting
from feedmill.core.reading.compressions import compression_of, extension_of, refuse_archive
from feedmill.core.reading.csv_files import Dialect, cut_csv
from feedmill.core.reading.cutting import Subset, SubsetReader, read_head
from feedmill.core.reading.reasons import NOT_UTF8
from feedmill.core.storage import FileInfo
from feedmill.corpus.readers import json_rows, table_rows
from feedmill.corpus.readers.reshaping import reshaped
from feedmill.corpus.readers.rows import BlockReader, Fields, RowReader, in_blocks

FORMATS = {"jsonl": "jsonl", "ndjson": "jsonl", "parquet": "parquet", "arrow": "arrow", "json": "jsonl"}
FORMATS |= {"csv": "csv", "tsv": "csv", "txt": "text"}
_ARRAY_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[]{]")


def _check_text(uri: str, stated: str) -> None:
    first_line = read_head(uri).partition(b"\n")[0]
    if b"\0" in first_line:
        raise InputError(f"{uri}: {NOT_UTF8.detail}. {NOT_UTF8.fix}.")
    with suppress(ValueError, RecursionError):
        if stated == "auto" and isinstance(json.loads(first_line), dict):
            raise InputError(f"{uri} is named as text, but starts as JSON Lines. Set input_format to jsonl or text.")


def cut_file(
    file: FileInfo, fields: Fields, subset_bytes: int, stated: str, unknown_is_jsonl: bool, trusts_names: bool
) -> list[Subset]:
    """`stated` is the user's `input_format`. With `trusts_names`, a `.jsonl` file is never taken for an array."""
    fields = fields.in_file
    if stated != "parquet":  # which may be named after its pages, as `a.parquet.snappy` is
        refuse_archive(file.uri)
    kind = FORMATS.get(extension_of(file.uri), "jsonl" if unknown_is_jsonl else None) if stated == "auto" else stated
    if kind is None or (stated == "auto" and extension_of(file.uri) == "py"):
        raise InputError(
            f"{file.uri}: feedmill reads {', '.join(FORMATS)}, also if they are compressed. "
            "For another name, set input_format."
        )
    if kind == "parquet":
        if compression_of(file.uri) and not cutting.is_parquet(file.uri):
            raise InputError(f"{file.uri}: Parquet is compressed inside, not as a whole. Decompress or rename it.")
        return cutting.cut_parquet(file, subset_bytes, {"format": kind, "unit": "row"})
    if kind == "arrow":
        return cutting.whole_file(file, {"format": kind, "unit": "row"})
    if kind in ("csv", "tsv"):
        layout = table_rows.csv_layout(file.uri, fields, stated)
        return cut_csv(file, subset_bytes, layout, Dialect(**layout["dialect"]).track_quotes())
    is_trusted = trusts_names and extension_of(file.uri) in ("jsonl", "ndjson")
    if kind == "text":
        _check_text(file.uri, stated)
        fields.columns_of(file.uri, ["text"])
    elif not is_trusted and _ARRAY_START.match(read_head(file.uri)):
        return cutting.whole_file(file, {"format": "json_array", "unit": "record"})
    return cutting.cut_lines(file, subset_bytes, {"format": kind})


def read_blocks(reader: SubsetReader, fields: Fields, as_texts: bool) -> BlockReader:
    """With `as_texts`, there is one field, and records in which it is a text may come many at once."""
    subset = reader.subset
    rows: BlockReader
    if fields.in_file is not fields:
        return (yield from reshaped(read_rows(reader, fields.in_file), fields, subset))
    if (kind := subset.layout["format"]) == "parquet":
        return (yield from table_rows.read_parquet(reader, fields, as_texts))
    with reader.stream(has_lines=kind not in ("json_array", "arrow")) as stream:
        if kind == "jsonl":
            exactly, quickly = partial(json_rows.read_json_lines, fields), partial(json_rows.json_texts, fields)
            rows = in_blocks(stream, quickly, exactly) if as_texts else exactly(stream)
        elif kind == "json_array":
            rows = json_rows.read_json_array(stream, subset.file.uri, fields)
        elif kind == "csv":
            rows = table_rows.read_csv(stream, subset, fields)
        elif kind == "arrow":
            rows = table_rows.read_arrow(stream, subset.file.uri, fields, as_texts)
        else:
            exactly = partial(table_rows.read_text, subset.start == 0)
            rows = in_blocks(stream, table_rows.plain_texts, exactly) if as_texts else exactly(stream)
        return (yield from rows)


def read_rows(reader: SubsetReader, fields: Fields) -> RowReader:
    return cast(RowReader, read_blocks(reader, fields, as_texts=False))
