"""Plans, and `feedmill up` in a process of its own."""

import datetime
import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

from feedmill.core import storage
from support import FEEDMILL, free_port, records, wait_for
from support.files import put
from support.inline import run_inline
from support.prefect_api import PrefectApi

RECIPE = b"columns: {city: categorical, clicked: label}"
CLICKS = {"job": "records", "config": {"recipe": "recipe.yaml", "train": "logs/{date}.csv"}}


def write_plan(folder=".", **plan):
    put(f"{folder}/recipe.yaml", RECIPE)
    return storage.absolute(
        put(f"{folder}/plan.yaml", yaml.safe_dump({"output": "out"} | plan, sort_keys=False).encode())
    )


def write_day(day, *cities, folder="."):
    put(f"{folder}/logs/{day}.csv", "".join(["city,clicked\n", *(f"{city},1\n" for city in cities)]).encode())


def ids(folder):
    return records.ids("city", folder)


def latest(folder):
    return json.loads(storage.read_bytes(storage.absolute(f"{folder}/latest")))


class Served:
    """With a Prefect home and a server of its own."""

    def __init__(self, folder, secret):
        self.folder, self.secret, self.port = Path(folder), secret, free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self.environment = os.environ | {"PREFECT_HOME": f"{folder}/home", "PREFECT_API_AUTH_STRING": secret}
        del self.environment["PREFECT_API_URL"], self.environment["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"]
        self.api = PrefectApi(f"{self.address}/api", auth=tuple(secret.split(":")))

    def run(self, *words, **environment):
        changed = {key: value for key, value in (self.environment | environment).items() if value is not None}
        return subprocess.run(
            list(map(str, words)), env=changed, cwd=self.folder, capture_output=True, text=True, timeout=240
        )

    def feedmill(self, *words, **environment):
        return self.run(*FEEDMILL, *words, **environment)

    def family(self):
        return set(self._process.children(recursive=True))

    @contextmanager
    def up(self, *words, stop=signal.SIGTERM):
        """Afterwards, none of its processes may be left."""
        log = self.folder / "up.log"
        with log.open("w") as file:
            command = [*FEEDMILL, "up", *words, "--port", str(self.port)]
            self._process = process = psutil.Popen(
                command, env=self.environment, cwd=self.folder, stdout=file, stderr=file
            )
        try:
            wait_for(lambda: f"The UI is at {self.address}" in log.read_text() or process.poll() is not None, 240)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            family = process.children(recursive=True) if process.poll() is None else []
            process.send_signal(stop)
            status = process.wait(90)
        assert status == (-stop if stop == signal.SIGKILL else 0), log.read_text()
        wait_for(lambda: not any(map(is_alive, family)), 30 if stop == signal.SIGKILL else 2)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_nightly(plan, day):
    """The outcomes of the jobs, for that day of March 2026."""
    from feedmill.flows.plans import nightly

    return run_inline(nightly, plan, datetime.date(2026, 3, day)).jobs
