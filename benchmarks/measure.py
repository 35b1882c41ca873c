"""Timing whole commands side by side."""

import argparse
import compileall
import hashlib
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import httpx
import psutil
import pyarrow

import feedmill

FEEDMILL = [sys.executable, "-m", "feedmill"]
HERE = Path(__file__).parent
SAMPLE_SECONDS = 0.1

# As pip does for an installed package, and has done for the peers.
for source in (Path(feedmill.__file__).parent / name for name in ("", "tasks", "flows", "deployments")):
    compileall.compile_dir(source.resolve(), quiet=1)


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The most that all the command's processes held at one time."""


def measure(command: Sequence[object], status: int = 0, **environment: str) -> Cost:
    """Memory and CPU time are sampled, so that they include workers which the command does not wait for."""
    cpu_seconds, peak_bytes, ended = {}, 0, threading.Event()

    def sample() -> None:
        nonlocal peak_bytes
        while not ended.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
                cpu_seconds.update({member.pid: sum(member.cpu_times()[:2]) for member in family})

    os.sync()  # or this command would wait for the disk to take the last one's output
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment)
        (sampler := threading.Thread(target=sample)).start()
        process.wait()
        wall_seconds = time.perf_counter() - start
        ended.set()
        sampler.join()
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return Cost(wall_seconds, sum(cpu_seconds.values()), peak_bytes)


def parse_corpus_and_runs(description: str | None, runs: int = 3) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--runs", type=int, default=runs)
    return parser.parse_args()


def check_same(*sides: Iterable[Path]) -> None:
    """Each side's files, joined in the order of their names."""
    hashers = [hashlib.sha256() for _ in sides]
    for hasher, files in zip(hashers, sides, strict=True):
        for path in sorted(files):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda hasher=hasher: hasher)
    if (digests := {hasher.digest() for hasher in hashers}) == {hashlib.sha256().digest()} or len(digests) > 1:
        sys.exit("The outputs differ, or are empty.")


def medians(runs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def print_table(costs: dict[str, list[Cost]], baselines: dict[str, str]) -> None:
    """Medians. `baselines` names the row that a row is compared with: the last column is that one's figures by its."""
    print("| Command | Wall s | CPU s | Peak MB | Times less wall, CPU, memory |\n|---|---|---|---|---|")
    for name, runs in costs.items():
        own, ratios = medians(runs), ""
        if name in baselines:
            pairs = zip(astuple(medians(costs[baselines[name]])), astuple(own), strict=True)
            ratios = ", ".join(f"{theirs / ours:.3g}" if ours else "?" for theirs, ours in pairs)
        print(f"| {name} | {own.wall_seconds:.3g} | {own.cpu_seconds:.1f} | {own.peak_bytes / 10**6:,.0f} | {ratios} |")


def own_peak_bytes() -> int:
    """Unlike getrusage's, this peak does not start from the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _time_call(call: Callable[[Path], float | None], folder: Path) -> tuple[float, int]:
    pyarrow.array([])  # its first call imports pandas
    start = time.perf_counter()
    return call(folder) or time.perf_counter() - start, own_peak_bytes()


def time_calls(calls: dict[str, tuple[Callable[[Path], float | None], Path, int | None]], runs: int) -> None:
    """Library calls in turns, each in a new process and with an empty `out` in its folder.

    A call may return its own time. It comes with the number of the row that it is compared with.
    """
    results = defaultdict(list)
    for name, (call, folder, _) in list(calls.items()) * runs:
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()
        os.sync()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name].append(pool.submit(_time_call, call, folder).result())
    walls = [statistics.median(seconds for seconds, _ in results[name]) for name in calls]
    print("| Call | Wall s | Peak MB | Times as long |\n|---|---|---|---|")
    for (name, (*_, row)), seconds in zip(calls.items(), walls, strict=True):
        ratio = "" if row is None else f"{seconds / walls[row]:.3g} x row {row + 1}"
        print(f"| {name} | {seconds:.3g} | {max(peak for _, peak in results[name]) / 10**6:,.0f} | {ratio} |")


@contextmanager
def workplace() -> Iterator[Path]:
    """A scratch folder, with a Prefect server of its own running."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="feedmill-bench-") as folder:
        api_url = f"http://127.0.0.1:{port}/api"
        os.environ.update(
            PREFECT_HOME=folder, PREFECT_API_URL=api_url, PREFECT_SERVER_ANALYTICS_ENABLED="false", DO_NOT_TRACK="1"
        )
        command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen([*command, "--no-ui"], stdout=subprocess.DEVNULL)
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=9)) as client:
                client.get(f"{api_url}/health").raise_for_status()
            yield Path(folder)
        finally:
            server.terminate()
            server.wait()
