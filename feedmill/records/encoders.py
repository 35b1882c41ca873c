"""From batches of rows to a file, in each output format. A batch is a NumPy array with a field for each feature."""

import gzip
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.records.features import Feature
from feedmill.records.wire import encode_records

GZIP_LEVEL = 1


class Encoder(Protocol):
    def prepare(self, rows: Array) -> Any:
        """The part of the work that several threads may do at once."""

    def write(self, prepared: Iterable[Any], write: storage.Write) -> None:
        """One file."""


@dataclass(frozen=True)
class RecordEncoder:
    """Each batch is compressed on its own, and the results join to one gzip stream."""

    features: dict[str, Feature]
    rows_per_record: int
    is_gzip: bool

    def prepare(self, rows: Array) -> bytes | memoryview:
        count = len(rows) // self.rows_per_record
        data = encode_records({name: rows[name].reshape(count, -1) for name in self.features}).data
        return gzip.compress(data, GZIP_LEVEL, mtime=0) if self.is_gzip else data

    def write(self, prepared: Iterable[bytes | memoryview], write: storage.Write) -> None:
        for data in prepared:
            write(data)


@dataclass(frozen=True)
class ParquetEncoder:
    """Each batch is a row group."""

    features: dict[str, Feature]

    def prepare(self, rows: Array) -> Any:
        columns = {}
        for name, feature in self.features.items():
            values = pa.array(rows[name].ravel()).cast(feature.dtype)
            columns[name] = values if feature.is_scalar else pa.FixedSizeListArray.from_arrays(values, feature.width)
        return pa.table(columns)

    def write(self, prepared: Iterable[Any], write: storage.Write) -> None:
        first = next(tables := iter(prepared))
        # Ids are small numbers already, so a dictionary of them would cost time and save little.
        with pq.ParquetWriter(storage.Sink(write), first.schema, compression="zstd", use_dictionary=False) as writer:
            for table in chain([first], tables):
                writer.write_table(table, len(table))
