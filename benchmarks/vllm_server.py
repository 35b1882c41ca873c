"""A simulated vLLM server's profiles: an API server, an engine and four workers."""

import json
import random
import sqlite3
from collections import deque
from dataclasses import dataclass
from pathlib import Path

API, ENGINE, WORKERS = 4100, 4110, range(4120, 4124)
MOST_RUNNING, BLOCKS, MS = 32, 4096, 10**6
SLICE = """
    CREATE TABLE slice(id INTEGER PRIMARY KEY AUTOINCREMENT, timestamp INTEGER, duration INTEGER, name TEXT,
    depth INTEGER, track_id INTEGER, cat TEXT, args TEXT, cname TEXT, end_time INTEGER, flag_id TEXT,
    pid INTEGER, tid INTEGER)
"""


@dataclass
class Request:
    engine_id: str
    prompt_tokens: int
    reply_tokens: int
    steps: int = 0

    def as_item(self) -> dict[str, object]:
        computed = self.prompt_tokens + self.steps - 1 if self.steps else 0
        return {
            "rid": self.engine_id,
            "iter": self.steps,
            "type": min(self.steps, 1),
            "num_scheduled_tokens": 1 if self.steps else self.prompt_tokens,
            "num_prompt_tokens": self.prompt_tokens,
            "num_computed_tokens": computed,
        }


class Server:
    def __init__(self, folder: Path, workers: range) -> None:
        folder.mkdir(parents=True)
        self.rng, self.now_ns, self.events, self.workers = random.Random(0), 1_780_000_000 * 10**9, 0, workers
        self.waiting, self.running = deque(), []
        self.files = {pid: sqlite3.connect(folder / f"ms_service_node-a-{pid}.db") for pid in (API, ENGINE, *workers)}
        for pid, file in self.files.items():
            file.executescript(f"CREATE TABLE Meta(name TEXT, value TEXT, slice TEXT); {SLICE}")
            parent = {API: 1, ENGINE: API}.get(pid, ENGINE)
            file.executemany("INSERT INTO Meta VALUES (?, ?, '')", [("hostname", "node-a"), ("ppid", parent)])

    def emit(self, pid: int, domain: str, name: str, attributes: dict, since_ns: int | None = None) -> None:
        self.now_ns += self.rng.randrange(5_000, 30_000)
        start_ns = since_ns or self.now_ns
        text = json.dumps(attributes | {"type": 2 if since_ns else 0})
        row = start_ns, self.now_ns - start_ns, name, pid, domain, text, self.now_ns, pid, pid
        self.files[pid].execute("INSERT INTO slice VALUES (NULL, ?, ?, ?, 0, ?, ?, ?, '', ?, '', ?, ?)", row)
        self.events += 1

    def queue(self, name: str, rid: object, queue: str) -> None:
        size = len(self.waiting if queue == "WAITING" else self.running)
        self.emit(ENGINE, "Schedule", name, {"rid": rid, "QueueSize=": size, "scope#QueueName": queue})

    def arrive(self) -> None:
        rid, rng = f"chatcmpl-{self.rng.getrandbits(64):016x}", self.rng
        self.emit(API, "Engine", "httpReq", {"rid": rid})
        self.emit(API, "Engine", "tokenize", {"rid": rid})
        self.waiting.append(Request(f"{rid}-{rng.getrandbits(32):08x}", rng.randint(10, 900), rng.randint(2, 78)))
        self.queue("Enqueue", self.waiting[-1].engine_id, "WAITING")

    def schedule(self) -> dict[str, object]:
        start_ns = self.now_ns
        while self.waiting and len(self.running) < MOST_RUNNING:
            self.running.append(request := self.waiting.popleft())
            self.emit(ENGINE, "Schedule.KVCache", "CacheHitRate", {"rid": request.engine_id, "hitCache": 0.0})
            self.queue("Enqueue", request.engine_id, "RUNNING")
            self.queue("Dequeue", [request.engine_id], "WAITING")
        used = sum((each.prompt_tokens + each.steps) // 16 + 1 for each in self.running)
        blocks = {"TotalBlocks=": BLOCKS, "UsedBlocks=": used, "FreeBlocks=": BLOCKS - used}
        status = {"rid": [each.engine_id for each in self.running], **blocks, "UsagePercent=": used / BLOCKS}
        self.emit(ENGINE, "Schedule.KVCache", "KVCacheStatus", status)
        phases = sorted({"Decode" if each.steps else "Prefill" for each in self.running}, reverse=True)
        batch = {"rid": [each.as_item() for each in self.running], "batch_type": ",".join(phases)}
        self.emit(ENGINE, "Schedule", "batchFrameworkProcessing", batch, start_ns)
        return batch

    def step(self) -> None:
        batch, ids = self.schedule(), [each.engine_id for each in self.running]
        start_ns, items, length_ns = self.now_ns, {"rid": [{"rid": each} for each in ids]}, 9 * MS + len(ids) * MS // 5
        for pid in self.workers:
            self.now_ns = start_ns + MS // 2
            self.emit(pid, "Execute", "prepare input", {}, start_ns + 2000)
            forward_ns, self.now_ns = self.now_ns + 1000, self.now_ns + length_ns
            self.emit(pid, "Execute", "set_forward_context", items, forward_ns + 1000)
            self.emit(pid, "Execute", "forward", {"rid": ids}, forward_ns)
            self.emit(pid, "Execute", "post process", {}, self.now_ns + 1000)
            self.emit(pid, "Execute", "modelRunnerExec", items, start_ns + 1000)
            self.emit(pid, "Execute", "sample_token", {}, self.now_ns + 1000)
        self.emit(ENGINE, "Execute", "modelExec", batch | {"batch_size": len(ids)}, start_ns + 500)
        for request in self.running:
            request.steps += 1
            if request.steps == request.reply_tokens:
                tokens = {"recvTokenSize=": request.prompt_tokens, "replyTokenSize=": request.reply_tokens}
                self.emit(API, "Engine", "httpRes", {"rid": request.engine_id, **tokens})
        self.emit(API, "Engine", "detokenize", {"rid": ids})
        self.running = [each for each in self.running if each.steps < each.reply_tokens]


def write_profiles(folder: Path, events: int, workers: range = WORKERS) -> None:
    """Batches hold about 16 requests."""
    server = Server(folder, workers)
    while server.events < events:
        while server.rng.random() < 0.285 or not (server.waiting or server.running):
            server.arrive()
        server.step()
    for file in server.files.values():
        file.commit()
        file.close()
