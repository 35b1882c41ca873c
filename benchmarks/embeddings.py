"""`feedmill diff` on equal checkpoints whose rows are in different orders: dim 64, two slots."""

import sys
import tempfile
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measure import FEEDMILL, HERE, Cost, measure, print_table

from feedmill.checkpoints.config import DiffConfig
from feedmill.checkpoints.examination import diff

DIM, BLOCK_ROWS, RUNS = 64, 50_000, 3
SLOTS = ("embedding", "Adagrad_accumulator")
READ_ALL = """
import pathlib, sys
buffer = bytearray(2**18)
for path in pathlib.Path(sys.argv[1]).rglob("slice.data"):
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def write_table(folder: Path, keys: np.ndarray, rows_of: Callable[[slice], np.ndarray]) -> None:
    for slot in ("key", *SLOTS):
        (place := folder / "table" / slot).mkdir(parents=True, exist_ok=True)
        np.array([len(keys), 8] if slot == "key" else [len(keys), DIM, 4], "<i8").tofile(place / "slice.attribute")
        with (place / "slice.data").open("wb") as file:
            for span in (slice(start, start + BLOCK_ROWS) for start in range(0, len(keys), BLOCK_ROWS)):
                file.write(keys[span] if slot == "key" else rows_of(span))


def write_checkpoints(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    keys, some_rows = rng.integers(-(2**63), 2**63, count), rng.normal(size=(10_007, DIM)).astype("<f4")
    for side in ("test", "golden"):
        keys = rng.permutation(keys)
        write_table(folder / side, keys, lambda span, keys=keys: some_rows[keys[span] % len(some_rows)])


def main() -> None:
    costs: dict[str, list[Cost]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="feedmill-bench-") as name:
        test, golden, allocated = Path(name, "test"), Path(name, "golden"), {}
        peers = {
            500_000: ("np.allclose", [HERE / "allclose_peer.py", test / "table", golden / "table"]),
            5_000_000: ("reading both sides", ["-c", READ_ALL, name]),
        }
        for count, (peer, arguments) in peers.items():
            write_checkpoints(Path(name), count)
            for _ in range(RUNS):
                costs[f"{peer}, {count:,} keys"].append(measure([sys.executable, *arguments]))
                costs[f"feedmill, {count:,} keys"].append(measure([*FEEDMILL, "diff", test, golden]))
            tracemalloc.start()
            diff(DiffConfig(test=str(test), golden=str(golden)))
            allocated[count] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    print_table(costs, {f"feedmill, {count:,} keys": f"{peer}, {count:,} keys" for count, (peer, _) in peers.items()})
    print(
        "\nAllocated at the peak, a key:", ", ".join(f"{size / n:.0f} bytes at {n:,}" for n, size in allocated.items())
    )


if __name__ == "__main__":
    main()
