"""Writing serving profiles, and running the job on them."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

from support.inline import run_job

EPOCH_NS = 1_780_000_000 * 10**9
HASH = "-0123abcd"
TABLES = {
    "slice": "id INTEGER PRIMARY KEY, timestamp INTEGER, duration INTEGER, name TEXT, cat TEXT, args TEXT, pid, tid",
    "Mstx": "message TEXT, flag INTEGER, markId INTEGER, timestamp INTEGER, endTimestamp INTEGER, pid, tid",
}


def event(name, at_ms, rid=None, for_ms=0, domain="Engine", payload=None, **attributes):
    """A closing underscore in a key stands for `=`."""
    attributes = {key[:-1] + "=" if key.endswith("_") else key: value for key, value in attributes.items()}
    attributes = attributes if rid is None else {"rid": rid} | attributes
    return name, domain, EPOCH_NS + round(at_ms * 10**6), round(for_ms * 10**6), attributes, payload


def add_events(database, events, pid, table="slice"):
    if events:
        database.execute(f"CREATE TABLE IF NOT EXISTS {table}({TABLES[table]})")
    for seq, (name, domain, start, length, attributes, payload) in enumerate(events):
        if table == "slice":
            row = None, start, length, name, domain, payload or json.dumps(attributes), pid, pid
        else:
            message = json.dumps(attributes | {"name": name, "domain": domain})[1:-1].replace('"', "^") + ","
            row = payload or message, 2 if length else 1, seq, start, start + length, pid, pid
        database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    database.commit()


def profile(events, pid=1, host="a", table="slice", root="in", **meta):
    path = Path(root, f"ms_service_{host}-{pid}.db")
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS Meta(name TEXT, value TEXT)")
        database.executemany("INSERT INTO Meta VALUES (?, ?)", ({"hostname": host, "ppid": 0} | meta).items())
        add_events(database, events, pid, table)
    return path


def call(rid, at_ms=0, for_ms=10, tokens=3):
    """What an API server writes for one request. The first token comes halfway."""
    engine_id, end_ms = rid + HASH, at_ms + for_ms
    return [
        event("httpReq", at_ms, rid),
        event("detokenize", at_ms + for_ms / 2, [engine_id]),
        event("httpRes", end_ms, engine_id, recvTokenSize_=7, replyTokenSize_=tokens),
        event("detokenize", end_ms, [engine_id]),
    ]


def serving(**settings):
    return run_job("serving", **{"input": "in", "output": "out"} | settings)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(table, name):
    return [row[name] for row in rows(f"out/{table}.csv")]


def events():
    return pq.read_table("out/events.parquet").to_pylist()


def trace(phases):
    return [each for each in json.loads(Path("out/chrome_tracing.json").read_bytes()) if each["ph"] in phases]
