"""Samples in Parquet and Arrow files, for `inspect` and `verify`."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any

from feedmill.core import storage
from feedmill.core.examining import FileFormat, Target
from feedmill.core.reading.cutting import open_parquet, unreadable_as
from feedmill.core.report.summaries import count
from feedmill.core.settings import Model
from feedmill.corpus.megatron.display import Decode, Shown, as_numbers, show
from feedmill.corpus.megatron.format import find_decoder
from feedmill.corpus.megatron.inspection import LABELLED_SAMPLE_TOKENS
from feedmill.corpus.megatron.names import IGNORED

_NAME = re.compile(r"(_(train|valid)\.parquet|/(train|validation)/data-\d+-of-\d+\.arrow)$")


class TableInspection(Model):
    name: str
    rows: int
    columns: list[str]
    samples: list[Shown]


def _batches(uri: str) -> Iterator[Any]:
    import pyarrow.ipc

    if uri.endswith(".parquet"):
        with open_parquet(uri) as parquet:
            yield from parquet.iter_batches(256)
    else:
        with storage.open_file(uri) as file, unreadable_as("Arrow", uri):
            yield from pyarrow.ipc.open_stream(file)


def _rows(uri: str) -> Iterator[dict[str, Any]]:
    return (batch.slice(at, 1).to_pylist()[0] for batch in _batches(uri) for at in range(batch.num_rows))


def _show_row(row: dict[str, Any], decode: Decode) -> Iterator[Shown]:
    for name in (name for name in row if name.endswith(("input_ids", "chosen_ids", "rejected_ids"))):
        ids, labels = row[name], row.get(re.sub("(input_)?ids$", "labels", name))
        if "loss_mask" in row:
            labels = [token if flag else IGNORED for token, flag in zip(ids, [0, *row["loss_mask"]], strict=False)]
        yield show(name, ids, labels, decode, LABELLED_SAMPLE_TOKENS)


class SampleTables(FileFormat):
    """Only those that a manifest lists, whose hashes then prove them whole."""

    key, noun, only_job = "sample_tables", "sample table", "tokenize"

    def among(self, listed: Iterable[str]) -> list[str]:
        return list(filter(_NAME.search, listed))

    def differences(self, items: list[str], old_items: list[str], target: Target) -> Iterator[str]:
        for new, old in zip_longest(items, old_items):
            if not (new and old):
                yield f"{new or old} has no counterpart."
                continue
            unequal = (at for at, (one, other) in enumerate(zip_longest(_rows(new), _rows(old))) if one != other)
            yield from (f"{new}: row {at:,} is the first that differs from {old}." for at in islice(unequal, 1))

    def inspect(self, items: list[str], target: Target, samples: int) -> tuple[list[TableInspection], list[str]]:
        found, lines = [], []
        for output, manifest in target.manifests.items():
            for table in (each for each in getattr(manifest, "tables", ()) if output.uri(each["path"]) in items):
                decode, uri = find_decoder(target, (output, manifest)) or as_numbers, output.uri(table["path"])
                rows = list(islice(_rows(uri), max(samples, 1)))
                shown = [(at, each) for at, row in enumerate(rows[:samples]) for each in _show_row(row, decode)]
                found.append(
                    TableInspection(name=uri, rows=table["rows"], columns=[*rows[0]], samples=[s for _, s in shown])
                )
                lines += [
                    uri,
                    f"  {count(table['rows'], 'row')}, {count(table['tokens'], 'token')}: {', '.join(rows[0])}",
                ]
                lines += [line for at, each in shown for line in each.lines(f"row {at}, {each.dataset}")]
        return found, lines
