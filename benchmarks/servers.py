"""`serving` as a library call, beside reading every row and parsing its JSON."""

import argparse
import json
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import orjson
from measure import time_calls
from vllm_server import write_profiles

from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.units import complete
from feedmill.serving.config import ServingConfig
from feedmill.serving.plan import plan_profiles
from feedmill.serving.publish import merge_profiles


def read_alone(parse: Callable[[str], object], folder: Path) -> None:
    """Nothing is kept."""
    for path in (folder / "in").glob("*.db"):
        with closing(sqlite3.connect(path)) as database:
            for row in database.execute("SELECT * FROM slice"):
                parse(row[7])


def to_outputs(trace: bool, folder: Path) -> None:
    """On one core, as the reading is."""
    config = ServingConfig(input=f"{folder}/in", output=f"{folder}/out", trace=trace, workers=1)
    plan = plan_profiles(config)
    with Publisher(config.target, "serving") as publisher:
        report = merge_profiles(plan, list(map(complete, plan.profiles.units)), publisher)
    assert (report.unjoined_ids, report.rows.dropped) == (0, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    with tempfile.TemporaryDirectory(prefix="feedmill-bench-") as scratch:
        one, ten = Path(scratch, "one"), Path(scratch, "ten")
        write_profiles(one / "in", 300_000), write_profiles(ten / "in", 3_000_000)
        calls = {
            "Only reading 300,000 events and parsing them with `json`": (partial(read_alone, json.loads), one, None),
            "The same with `orjson`": (partial(read_alone, orjson.loads), one, 0),
            "300,000 events to CSV and Parquet": (partial(to_outputs, False), one, 0),
            "300,000 events to all outputs": (partial(to_outputs, True), one, 0),
            "3 million events to CSV and Parquet": (partial(to_outputs, False), ten, 2),
        }
        time_calls(calls, parser.parse_args().runs)


if __name__ == "__main__":
    main()
