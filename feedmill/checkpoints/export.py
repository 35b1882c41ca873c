"""A table as Parquet."""

from feedmill.checkpoints.tables import Table, live_blocks
from feedmill.core import storage
from feedmill.core.reading.listing import check_unchanged
from feedmill.core.report.manifest import Counts

ROW_GROUP_BYTES = 32 * 2**20


def write_export(table: Table, write: storage.Write) -> Counts:
    import pyarrow as pa
    import pyarrow.parquet as pq

    keys, written = table.stored_keys()[is_live := table.live_rows()], 0
    columns = {name: pa.list_(pa.float32(), slot.dim or 1) for name, slot in table.slots.items()}
    schema = pa.schema({"key": pa.int64()} | columns)
    rows = max(1, ROW_GROUP_BYTES // (4 * sum(slot.dim or 1 for slot in table.slots.values())))
    with pq.ParquetWriter(storage.Sink(write), schema, use_dictionary=False) as parquet:
        for blocks in zip(*(live_blocks(slot, is_live, rows) for slot in table.slots.values()), strict=True):
            lists = [pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1]) for block in blocks]
            parquet.write_table(
                pa.table([keys[written : (written := written + len(blocks[0]))], *lists], schema=schema)
            )
    check_unchanged(table.files)
    return {"keys": parquet.writer.metadata.num_rows}
