"""`feedmill diff` on checkpoints that differ everywhere, and `export`: 2 million shuffled keys, dim 64, two slots."""

import shutil
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from embeddings import DIM, SLOTS, write_table
from measure import FEEDMILL, Cost, measure, medians, print_table, workplace

KEYS, RUNS = 2_000_000, 5


def write_sides(folder: Path) -> pa.Table:
    """Gives the golden side."""
    rng = np.random.default_rng(0)
    keys, rows = rng.integers(-(2**63), 2**63, KEYS), rng.standard_normal((KEYS, DIM), np.float32)
    noise, order = rng.standard_normal(rows.shape, np.float32), rng.permutation(KEYS)
    sides = {"equal": 0, "plus 1e-6": 1e-6, "noise of 1e-6": noise * 1e-6, "noise of 1": noise}
    write_table(folder / "golden", keys, rows.__getitem__)
    for name, change in sides.items():
        write_table(folder / name, keys[order], (rows + change)[order].__getitem__)
    return pa.table({"key": keys} | dict.fromkeys(SLOTS, pa.FixedSizeListArray.from_arrays(rows.ravel(), DIM)))


def main() -> None:
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        table, out = write_sides(folder / "in"), folder / "out"
        sides = [path for path in sorted((folder / "in").iterdir()) if path.name != "golden"]
        for _ in range(RUNS):
            for side in sides:
                command = [*FEEDMILL, "diff", side, folder / "in/golden"]
                costs[f"diff, {side.name}"].append(measure(command, status=int(side.name != "equal")))
            for export in ("false", "true"):
                shutil.rmtree(out, ignore_errors=True)
                keys = [f"test={folder}/in/golden", f"output={out}", "ready=now", f"export={export}"]
                costs[f"checkpoint, export={export}"].append(measure([*FEEDMILL, "checkpoint", *keys]))
            start, cpu_start = time.perf_counter(), time.process_time()
            pq.write_table(table, out / "peer.parquet", use_dictionary=False)
            costs["pyarrow, from memory"].append(Cost(time.perf_counter() - start, time.process_time() - cpu_start, 0))
    print_table(costs, {f"diff, {side.name}": "diff, equal" for side in sides[1:]})
    without, whole, peer = (medians(runs).wall_seconds for runs in list(costs.values())[-3:])
    print(f"\nThe export adds {whole - without:.3g} s, which is {(whole - without) / peer:.2f} times pyarrow's time.")


if __name__ == "__main__":
    main()
