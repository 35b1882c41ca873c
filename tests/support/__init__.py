"""Helpers that tests of all jobs share."""

import contextlib
import io
import json
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parents[2]
CASES = PROJECT / "tests" / "cases"
SHARED = PROJECT.parent / "shared" / "data"
FEEDMILL = [sys.executable, "-m", "feedmill"]
TALLY = Counter()
"""What the experiments have tried, for the end of pytest's report."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)
    return result


def settle():
    """Let new files grow old enough for their change times to be trusted."""
    time.sleep(0.06)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*words):
    """Run a command in this process."""
    from feedmill.cli.main import run

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run([str(word) for word in words])
    return Outcome(status, out.getvalue(), err.getvalue())
