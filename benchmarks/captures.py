"""`tasklogs` as a library call, beside inserting its rows into SQLite and nothing else."""

import argparse
import json
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from measure import time_calls

from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.bundles import BundleReader
from feedmill.core.work.units import complete
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.database import write_database
from feedmill.tasklogs.folders import find_devices
from feedmill.tasklogs.pairing import match
from feedmill.tasklogs.plan import plan_devices
from feedmill.tasklogs.publish import publish_tasklogs

STREAMS, KERNELS, SLICE_RECORDS, LOST_SHARE = 4, 200, 2**15, 85e-6


def write_capture(folder: Path, records: int) -> None:
    """Four streams whose ids wrap, an operator's call and a launch for each task, and a few lost records."""
    rng, tasks = np.random.default_rng(0), records // 2
    device, host = folder / "PROF_1/device_0", folder / "PROF_1/host/data"
    (device / "data").mkdir(parents=True), host.mkdir(parents=True)
    info = {"platform_version": "5", "devices": "0", "pid": "1", "DeviceInfo": [{"hwts_frequency": "49.999001"}]}
    (device / "info.json.0").write_text(json.dumps(info))
    (device / "dev_start.log.0").write_text("cntvct: 0\n")
    (device / "host_start.log.0").write_text("clock_monotonic_raw: 70000000000000\ncntvct: 0\n")
    (device / "start_info.0").write_text(
        '{"collectionTimeBegin": "1780000000000000", "clockMonotonicRaw": "70000000000000"}'
    )
    (host / "aging.additional.hash_dic.slice_0").write_text("".join(f"{n}:name_{n}_fp16\n" for n in range(2 * KERNELS)))
    (host / "aging.additional.type_info_dic.slice_0").write_text("5000_0:KERNEL_AICORE\n")

    # As on real hardware, most tasks start one tick after the last one has ended.
    steps = np.stack([rng.choice([1, 1, 1, 400], tasks), rng.integers(50, 2000, tasks)], axis=1)
    ticks = steps.reshape(STREAMS, -1).cumsum(axis=1).ravel()
    for number, rows in enumerate(
        np.split(np.argsort(ticks, kind="stable"), range(SLICE_RECORDS, records, SLICE_RECORDS))
    ):
        words = np.zeros((len(rows), 32), "<u2")
        words[:, 0], words[:, 1] = rows % 2 | np.arange(len(rows)) % 16 << 6, 0x6BD3
        words[:, 2], words[:, 3] = np.divmod(rows // 2, tasks // STREAMS)
        words.view("<u8")[:, 1] = ticks[rows]
        words[rng.random(len(rows)) > LOST_SHARE].tofile(device / f"data/stars_soc.data.0.slice_{number}")
        starts = words[rows % 2 == 0]
        launches = np.zeros_like(starts)
        launches[:, 0], launches[:, 1], launches[:, 13:15] = 0x5A5A, 5000, starts[:, 2:4]
        launches.view("<u8")[:, 2] = starts.view("<u8")[:, 1] * 20 + 7 * 10**13
        launches.view("<u8")[:, 5] = rng.integers(0, KERNELS, len(starts))
        launches.tofile(host / f"aging.compact.task_track.slice_{number}")
        calls, at, names = np.zeros((len(starts), 5), "<u8"), *launches.view("<u8")[:, [2, 5]].T
        calls[:, 0], calls[:, 2], calls[:, 3], calls[:, 4] = 0x5A5A | 10000 << 16, at - 5, at + 5, names // 2 + KERNELS
        calls.tofile(host / f"aging.api_event.data.slice_{number}")


def to_sqlite(folder: Path) -> None:
    write_database(match(BundleReader(find_devices(f"{folder}/in")[0], {})), f"{folder}/out/soc_log.db")


def to_all_outputs(folder: Path) -> None:
    config = TasklogsConfig(input=f"{folder}/in", output=f"{folder}/out")
    plan = plan_devices(config)
    with Publisher(config.target, "tasklogs") as publisher:
        publish_tasklogs(plan, list(map(complete, plan.devices.units)), publisher)


def insert_alone(folder: Path) -> float:
    """The rows are ready in a list before the clock starts."""
    to_sqlite(folder)
    with closing(sqlite3.connect(folder / "out/soc_log.db")) as database:
        (create,) = database.execute("SELECT sql FROM sqlite_master").fetchone()
        rows = database.execute("SELECT * FROM AcsqTask").fetchall()
    start = time.perf_counter()
    with closing(sqlite3.connect(folder / "out/alone.db")) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {create}")
        database.executemany("INSERT INTO AcsqTask VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        database.commit()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    with tempfile.TemporaryDirectory(prefix="feedmill-bench-") as scratch:
        one, ten = Path(scratch, "one"), Path(scratch, "ten")
        write_capture(one / "in", 10**6), write_capture(ten / "in", 10**7)
        calls = {
            "Only inserting the rows of a million records": (insert_alone, one, None),
            "A million records to SQLite": (to_sqlite, one, 0),
            "A million records to all outputs": (to_all_outputs, one, 0),
            "Ten million records to SQLite": (to_sqlite, ten, 1),
            "Ten million records to all outputs": (to_all_outputs, ten, 2),
        }
        time_calls(calls, parser.parse_args().runs)


if __name__ == "__main__":
    main()
