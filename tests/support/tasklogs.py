"""Made-up captures, and reading what `tasklogs` wrote."""

import csv
import json
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

from support.files import put
from support.inline import run_job

DEVICE = "PROF_1/device_0"
START, END, SUBTASK_START, SUBTASK_END = 0, 1, 34, 35


def record(function, ticks, task=1, stream=1, task_type=0, subtask=0, counter=0):
    head = struct.pack("<4HQ", function | counter % 16 << 6 | task_type << 10, 0x6BD3, stream, task, ticks)
    return (head + struct.pack("<HH", 8, subtask)).ljust(64, b"\0")


def numbered(records):
    """With the sequence counter rising."""
    return [
        struct.pack("<H", each[0] & 63 | (each[1] & 252) << 8 | at % 16 << 6) + each[2:]
        for at, each in enumerate(records)
    ]


def story(text, **fields):
    """`S100 E110`: a start at tick 100, and an end."""
    return numbered(record("SE".index(word[0]), int(word[1:]), **fields) for word in text.split())


def launch(ticks, task=1, stream=1, name_hash=7, kind=0, device=0):
    return struct.pack("<HH12xQHHHHQQ16x", 0x5A5A, 5000, ticks, device, stream, task, 0, kind, name_hash)


def capture(slices, root="in", device=DEVICE, host=None, base_ns=0, **info):
    """A tick is a nanosecond, counted from `base_ns`, unless `info` says otherwise."""
    number = device.rpartition("_")[2]
    facts = {"platform_version": "5", "devices": number, "pid": "9", "DeviceInfo": [{"hwts_frequency": "1000"}]}
    files = {
        f"info.json.{number}": json.dumps(facts | info).encode(),
        f"dev_start.log.{number}": b"cntvct: 0\n",
        f"host_start.log.{number}": f"[Device0]\nclock_monotonic_raw: {base_ns}\ncntvct: 0\n".encode(),
        f"start_info.{number}": b'{"collectionTimeBegin": "1780000000000000", "clockMonotonicRaw": "0"}',
        f"end_info.{number}": b"{}",
    }
    for at, data in slices.items() if isinstance(slices, dict) else [(0, b"".join(slices))]:
        files[f"data/stars_soc.data.{number}.slice_{at}"] = data
    for name, data in files.items():
        put(f"{root}/{device}/{name}", data)
    for name, data in (host or {}).items():
        put(f"{root}/{device.rpartition('/')[0]}/host/data/aging.{name}.slice_0", data)


def tasklogs(**settings):
    return run_job("tasklogs", **{"input": "in", "output": "out"} | settings)


def tables(device=DEVICE, output="out"):
    with closing(sqlite3.connect(f"{output}/{device}/soc_log.db")) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        cursors = {name: database.execute(f"SELECT * FROM {name}") for name in names}
        return {
            name: {"columns": [column[0] for column in cursor.description], "rows": list(map(list, cursor))}
            for name, cursor in cursors.items()
        }


def pairs():
    return [tuple(row[4:6]) for row in tables()["AcsqTask"]["rows"]]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return [[cell.rstrip("\t") for cell in row] for row in csv.reader(file)]


def timeline(device=DEVICE, phase="X"):
    return [event for event in json.loads(Path(f"out/{device}/timeline.json").read_bytes()) if event["ph"] == phase]
