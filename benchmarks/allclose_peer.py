"""Compare two checkpoint tables with a dictionary of rows and `np.allclose`: `python allclose_peer.py TEST GOLDEN`."""

import sys
from pathlib import Path

import numpy as np


def rows_by_key(table: Path, slot: str) -> dict[int, np.ndarray]:
    keys = np.fromfile(table / "key/slice.data", "<i8").tolist()
    return dict(zip(keys, np.fromfile(table / slot / "slice.data", "<f4").reshape(len(keys), -1), strict=True))


if __name__ == "__main__":
    for slot in ("embedding", "Adagrad_accumulator"):
        test, golden = (rows_by_key(Path(table), slot) for table in sys.argv[1:])
        if not all(np.allclose(row, golden[key], rtol=1e-10) for key, row in test.items()):
            sys.exit(f"{slot} differs")
