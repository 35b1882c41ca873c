"""A table as Parquet."""

import numpy as np

from feedmill.checkpoints.tables import Table
from feedmill.core import storage
from feedmill.core.reading.listing import check_unchanged
from feedmill.core.report.manifest import Counts

ROW_GROUP_BYTES = 32 * 2**20


def write_export(table: Table, write: storage.Write) -> Counts:
    import pyarrow as pa
    import pyarrow.parquet as pq

    keys, is_live = table.stored_keys(), np.zeros(table.stored_rows, bool)
    is_live[table.index()[1]] = True
    columns = {name: pa.list_(pa.float32(), slot.dim or 1) for name, slot in table.slots.items()}
    schema = pa.schema({"key": pa.int64()} | columns)
    rows = max(1, ROW_GROUP_BYTES // (4 * sum(slot.dim or 1 for slot in table.slots.values())))
    with pq.ParquetWriter(storage.Sink(write), schema, use_dictionary=False) as parquet:
        for blocks in zip(*(slot.blocks(rows * 4 * slot.dim) for slot in table.slots.values()), strict=True):
            span = slice(blocks[0][0], blocks[0][0] + rows)
            live = (block[is_live[span]] for _, block in blocks)
            lists = [pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1]) for block in live]
            parquet.write_table(pa.table([keys[span][is_live[span]], *lists], schema=schema))
    check_unchanged(table.files)
    return {"keys": parquet.writer.metadata.num_rows}
