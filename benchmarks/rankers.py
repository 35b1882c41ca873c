"""`records` on 3 million rows of 12 categorical and 5 float columns, and `verify`, `inspect` and the transform."""

import argparse
import json
import shutil
import statistics
import timeit
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import FEEDMILL, Cost, measure, print_table, workplace

from feedmill.records import load_transform

ROWS, BATCH_ROWS = 3_000_000, 500
VALUES = (200_000, 50_000, 5_000, 1_000, 300, 100, 50, 30, 24, 7, 3, 2)


def make_table(seed: int, rows: int) -> pa.Table:
    """Values are as skewed as ids are in logs, and floats have four decimals."""
    rng = np.random.default_rng(seed)
    ids = {f"c{at}": pa.array((rng.random(rows) ** 3 * most).astype(int)) for at, most in enumerate(VALUES)}
    floats = {f"f{at}": rng.lognormal(at - 1, 1, rows).round(4) for at in range(5)}
    return pa.table(
        {name: each.cast(pa.string()) for name, each in ids.items()} | floats | {"y": rng.integers(0, 2, rows)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, costs = parser.parse_args().runs, defaultdict[str, list[Cost]](list)
    with workplace() as folder:
        table, out = make_table(0, ROWS), folder / "out"
        pyarrow.csv.write_csv(
            table, folder / "t.csv", pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        )
        pq.write_table(table, folder / "t.parquet")
        pq.write_table(make_table(1, ROWS), folder / "next.parquet")
        columns = {name: {"c": "categorical", "f": "dense", "y": "label"}[name[0]] for name in table.column_names}
        for layout in ("stacked", "columns"):
            (folder / layout).write_text(json.dumps({"layout": layout, "columns": columns}))

        def records(layout: str, train: str, *settings: str, is_first: bool = True) -> Cost:
            if is_first:
                shutil.rmtree(out, ignore_errors=True)
            return measure(
                [
                    *FEEDMILL,
                    "records",
                    f"recipe={folder / layout}",
                    f"train={folder / train}",
                    f"output={out}",
                    *settings,
                ]
            )

        records("stacked", "t.parquet")  # warms the server
        for _ in range(runs):
            costs["By name, Parquet to Parquet"].append(records("columns", "t.parquet", "output_format=parquet"))
            costs["By name, Parquet to TFRecords"].append(records("columns", "t.parquet"))
            costs["Parquet to TFRecords"].append(records("stacked", "t.parquet"))
            costs["The next night, compared and extended"].append(records("stacked", "next.parquet", is_first=False))
            costs["CSV to TFRecords"].append(records("stacked", "t.csv"))
            for command in ("verify", "inspect"):
                costs[command].append(measure([*FEEDMILL, command, out]))
        print_table(costs, {"verify": "Parquet to TFRecords"})
        transform, batch = load_transform(str(out)), table.drop_columns("y").slice(0, BATCH_ROWS)
        for name, cells in (("an Arrow table", batch), ("a DataFrame", batch.to_pandas())):
            seconds = statistics.median(timeit.repeat(lambda cells=cells: transform(cells), number=1, repeat=200))
            print(f"The transform takes {seconds * 1000:.1f} ms for {BATCH_ROWS} rows as {name}.")


if __name__ == "__main__":
    main()
