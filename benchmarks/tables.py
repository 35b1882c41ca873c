"""`feedmill records` beside pandas and a `tf.train.Example` loop on the census data, and alone on Criteo's shape."""

import argparse
import filecmp
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import FEEDMILL, HERE, Cost, measure, print_table, workplace

CRITEO_ROWS, CRITEO_BLOCK_ROWS = 2_500_000, 100_000
LARGE_COLUMNS = (0, 9, 19, 21)


def write_criteo(path: Path, distinct: int) -> None:
    """Four columns share the distinct values; the other 22 have three each."""
    rng, digits = np.random.default_rng(0), np.frombuffer(b"0123456789abcdef", np.uint8)
    with path.open("wb") as file:
        for start in range(0, CRITEO_ROWS, CRITEO_BLOCK_ROWS):
            values = rng.integers(0, 3, (CRITEO_BLOCK_ROWS, 26))
            values[:, LARGE_COLUMNS] = (np.arange(start, start + CRITEO_BLOCK_ROWS) % (distinct // 4) * 13)[:, None]
            cells = [
                digits[rng.integers(0, 2, (CRITEO_BLOCK_ROWS, 1, 1))],
                digits[rng.integers(1, 10, (CRITEO_BLOCK_ROWS, 13, 3))],
                digits[values[..., None] >> np.arange(28, -1, -4) & 15],
            ]
            ended = [np.pad(each, [(0, 0), (0, 0), (0, 1)], constant_values=ord("\t")) for each in cells]
            lines = np.hstack([each.reshape(CRITEO_BLOCK_ROWS, -1) for each in ended])
            lines[:, -1] = ord("\n")
            file.write(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("census", type=Path, help="a folder with UCI's census-income.data and census-income.test")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs = folder / "ours", folder / "theirs"
        once = [arguments.census / f"census-income.{ending}" for ending in ("data", "test")]
        tenfold = [folder / path.name for path in once]
        for source, target in zip(once, tenfold, strict=True):
            target.write_bytes(source.read_bytes() * 10)

        def records(*settings: str) -> Cost:
            shutil.rmtree(ours, ignore_errors=True)
            return measure([*FEEDMILL, "records", f"output={ours}", *settings])

        records("recipe=census", f"train={once[1]}")  # warms the server
        for name, (train, test) in (("census", once), ("ten times census", tenfold)):
            for _ in range(arguments.runs):
                shutil.rmtree(theirs, ignore_errors=True)
                costs[f"pandas, {name}"].append(measure([sys.executable, HERE / "pandas_peer.py", train, test, theirs]))
                costs[f"feedmill, {name}"].append(records("recipe=census", f"train={train}", f"test={test}"))
                if not all(filecmp.cmp(theirs / s, next((ours / s).iterdir()), False) for s in ("train", "test")):
                    sys.exit("The outputs differ.")
        for distinct in (10_000, 10_000_000):
            write_criteo(folder / "day_0", distinct)
            costs[f"feedmill, Criteo's shape, {distinct:,} values"].append(
                records("recipe=criteo-dlrm", f"train={folder}/day_0")
            )
    print_table(costs, {f"feedmill, {name}": f"pandas, {name}" for name in ("census", "ten times census")})


if __name__ == "__main__":
    main()
