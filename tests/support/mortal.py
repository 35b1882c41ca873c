"""The real command in a process of its own, which can meet an accident at a chosen change to storage.

Each is forked from a server that has imported everything, so that hundreds of runs take minutes.
"""

import errno
import functools
import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from feedmill.cli import main
from feedmill.core import process, storage
from feedmill.core.storage import local, s3
from feedmill.jobs import JOBS
from feedmill.tasks import common
from support import Outcome

S3_READS = ("head_object",)
STEPS, SPRUNG = "steps.log", "sprung"


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    os.killpg(0, signal.SIGINT)  # as a terminal does; the run has a session of its own


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def write_files(files):
    for uri, data in files.items():
        storage.write_bytes(uri, data)


@dataclass
class Trap:
    """Springs once, before the change with this number. In a worker, it counts that worker's changes."""

    step: int = -1
    accident: object = kill
    is_in_worker: bool = False

    def arm(self):
        numbers = itertools.count()

        def watched(owner, name, describe):
            def act(*arguments, **keywords):
                if (what := describe(*arguments)) and not what.endswith("lock"):  # leases are renewed by the clock
                    with open(STEPS, "a") as log:
                        print(what, file=log)
                    if next(numbers) == self.step and self._is_first():
                        self.accident()
                return action(*arguments, **keywords)

            action = getattr(owner, name)
            setattr(owner, name, act)

        watched(local.LocalUpload, "finish", lambda upload: f"finish {upload._scratch}")
        watched(local.LocalBackend, "commit", lambda _, uri, *__: f"commit {uri}")
        watched(local.LocalBackend, "remove", lambda _, uri: f"remove {uri}")
        watched(storage, "link", lambda _, uri: f"link {uri}")
        watched(storage, "remove_local_tree", lambda uri: os.path.isdir(uri) and f"clear {uri}")
        watched(s3, "call", lambda method, uri: method not in S3_READS and f"{method} {uri}")

    def _is_first(self):
        try:
            return Path(SPRUNG).touch(exist_ok=False) is None
        except FileExistsError:
            return False


def _start_worker(trap, leash):
    from feedmill.flows import running

    trap.arm()
    running._prepare_worker(leash)


def _live(words, trap, name, environment):
    from feedmill.flows import running

    os.setsid()
    os.environ.clear(), os.environ.update(environment, TMPDIR=os.path.abspath("tmp"))
    for number in (1, 2):
        os.dup2(os.open(f"{name}.{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.modules["tempfile"].tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process.set_up()
    if trap.is_in_worker:
        running._prepare_worker = functools.partial(_start_worker, trap)
    else:
        trap.arm()
    sys.exit(main.run([*words, "--json"]))


class Run:
    def __init__(self, words, trap=None, name="run"):
        Path("tmp").mkdir(exist_ok=True)
        Path(STEPS).write_text(""), Path(SPRUNG).unlink(missing_ok=True)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["support.mortal_imports"])
        self._name, self._start = name, time.monotonic()
        self._process = context.Process(target=_live, args=(words, trap or Trap(), name, dict(os.environ)))
        self._process.start()

    def kill_after(self, seconds):
        self._process.join(seconds)
        self._process.kill()
        return self.wait()

    def wait(self):
        self._process.join(120)
        self._process.kill()
        self.seconds = time.monotonic() - self._start
        self.steps = Path(STEPS).read_text().splitlines()
        out, err = (Path(f"{self._name}.{number}") for number in (1, 2))
        self.outcome = Outcome(
            self._process.exitcode, *(each.read_text() if each.exists() else "" for each in (out, err))
        )
        return self

    @property
    def status(self):
        return self.outcome.status

    @property
    def report(self):
        return json.loads(self.outcome.out)


def import_everything():
    """With short waits, so that faults are retried and stalls given up at once."""
    common.RETRY_DELAYS_SECONDS[:] = [0.01] * len(common.RETRY_DELAYS_SECONDS)
    s3.READ_TIMEOUT_SECONDS = 2
    for job in JOBS.values():
        job.flow()
