"""A corpus file's format: how it is cut into subsets, and how a subset gives rows."""

import codecs
import json
from contextlib import suppress

from feedmill import storage
from feedmill.corpus.readers import json_rows, table_rows
from feedmill.corpus.readers.rows import Fields, RowReader
from feedmill.errors import InputError
from feedmill.inputs import compression_of, extension_of
from feedmill.storage import FileInfo
from feedmill.subsets import Subset, SubsetReader, cut_csv, cut_lines, cut_parquet, decompressed, whole_file

# In a folder with equally many files of two kinds, the earlier kind is read.
FORMATS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "arrow": "arrow",
    "json": "jsonl",
    "csv": "csv",
    "tsv": "csv",
    "txt": "text",
}
HEAD_BYTES = 2**16


def _head(uri: str) -> bytes:
    """The file's first bytes, up to a line end if one is near."""
    with storage.open_file(uri) as file, decompressed(uri, file) as stream:
        return stream.read(HEAD_BYTES) + stream.readline(16 * HEAD_BYTES)


def _refuse_json_as_text(uri: str) -> None:
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(_head(uri).partition(b"\n")[0]), dict):
            raise InputError(f"{uri} is named as text, but starts as JSON Lines. Set input_format to jsonl or text.")


def cut_file(file: FileInfo, fields: Fields, subset_bytes: int, stated: str, unknown_is_jsonl: bool) -> list[Subset]:
    """`stated` is the user's `input_format`."""
    kind = FORMATS.get(extension_of(file.uri), "jsonl" if unknown_is_jsonl else None) if stated == "auto" else stated
    if kind is None:
        raise InputError(f"{file.uri}: feedmill reads {', '.join(FORMATS)}. For another name, set input_format.")
    if kind == "parquet":
        if compression_of(file.uri):
            raise InputError(f"{file.uri}: Parquet is compressed inside, not as a whole. Decompress or rename it.")
        return cut_parquet(file, subset_bytes, {"format": kind, "unit": "row"})
    if kind == "arrow":
        return whole_file(file, {"format": kind, "unit": "row"})
    if kind == "csv":
        header, delimiter = table_rows.find_csv_header(_head(file.uri), file.uri, fields)
        return cut_csv(file, subset_bytes, {"format": kind, "header": header, "delimiter": delimiter}, delimiter)
    if kind == "text":
        if stated == "auto":
            _refuse_json_as_text(file.uri)
        fields.columns_of(file.uri, ["text"])
    elif _head(file.uri).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return whole_file(file, {"format": "json_array", "unit": "record"})
    return cut_lines(file, subset_bytes, {"format": kind})


def read_rows(reader: SubsetReader, fields: Fields) -> RowReader:
    subset = reader.subset
    if (kind := subset.layout["format"]) == "parquet":
        return (yield from table_rows.read_parquet(subset, fields))
    with reader.stream() as stream:
        if kind == "jsonl":
            rows = json_rows.read_json_lines(stream, fields)
        elif kind == "json_array":
            rows = json_rows.read_json_array(stream, subset.file.uri, fields)
        elif kind == "csv":
            rows = table_rows.read_csv(stream, subset, fields)
        elif kind == "arrow":
            rows = table_rows.read_arrow(stream, subset.file.uri, fields)
        else:
            rows = table_rows.read_text(stream, subset.start == 0)
        return (yield from rows)
