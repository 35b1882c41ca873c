"""The compose file's commands as plain processes, with its hosts and ports moved to loopback."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from support import PROJECT, free_port, wait_for
from support.plans import CLICKS, latest, write_day, write_plan
from support.prefect_api import PrefectApi

SERVICES = yaml.safe_load((PROJECT / "docker/compose.yaml").read_text())["services"]
VARIABLES = {"FEEDMILL_AUTH": "admin:s3cr3t", "POSTGRES_PASSWORD": "0ther5ecret"}
POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)


def test_ports_are_on_loopback_and_lasting_services_have_health_checks():
    assert all(port.startswith("127.0.0.1:") for service in SERVICES.values() for port in service.get("ports", ()))
    assert [name for name, service in SERVICES.items() if "healthcheck" not in service] == ["deploy"]


def test_one_service_builds_the_image_and_clients_get_the_settings_of_stores_and_the_hub():
    assert [name for name, service in SERVICES.items() if "build" in service] == ["server"]
    assert all(
        service["pull_policy"] in ("never", "build") for service in SERVICES.values() if service["image"] == "feedmill"
    )
    assert SERVICES["minio"]["image"].startswith("quay.io/")
    for name in ("worker", "dask-worker"):
        assert {"AWS_SESSION_TOKEN", "AWS_CONFIG_FILE", "HF_ENDPOINT"} <= SERVICES[name]["environment"].keys()


class Stack(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.ports = (
            folder,
            {port: str(free_port()) for port in ("4200", "5432", "8080", "8786", "8787", "8790")},
        )

    def local(self, text):
        text = re.sub(r"\$\{(\w+)[^}]*\}", lambda found: VARIABLES[found[1]], text).replace("$$", "$")
        text = re.sub(r"(server|postgres|scheduler)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub(rf"\b({'|'.join(self.ports)})\b", lambda found: self.ports[found[1]], text).replace(
            "/data", str(self.folder)
        )

    def options(self, name):
        own = {key: self.local(value) for key, value in SERVICES[name]["environment"].items() if value}
        inherited = {key: value for key, value in os.environ.items() if key != "PREFECT_API_URL"}
        paths = {
            "PREFECT_HOME": f"{self.folder}/.{name}",
            "PATH": f"{Path(sys.executable).parent}:{POSTGRES}:{os.environ['PATH']}",
        }
        return {"env": inherited | paths | own, "cwd": self.folder}

    def run(self, name, words=None):
        words = map(self.local, words or SERVICES[name]["command"])
        return subprocess.run(list(words), **self.options(name), capture_output=True, text=True, timeout=240)

    def start(self, name, words=None, **options):
        log = self.enter_context(open(self.folder / f"{name}.log", "w"))  # noqa: SIM115
        words = list(map(self.local, words or SERVICES[name]["command"]))
        process = subprocess.Popen(words, **self.options(name) | options, stdout=log, stderr=log)
        self.callback(process.wait), self.callback(process.terminate)
        check = SERVICES[name]["healthcheck"]["test"][1:]
        wait_for(lambda: process.poll() is not None or self.run(name, check).returncode == 0, 240, every=1)
        assert process.poll() is None, Path(log.name).read_text()

    def start_postgres(self):
        """What its image does. PostgreSQL refuses to run as root."""
        home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (home / "password").write_text(VARIABLES["POSTGRES_PASSWORD"])
        user = {"cwd": home} | ({"user": "postgres"} if os.geteuid() == 0 else {})
        if "user" in user:
            shutil.chown(home, "postgres")
        initdb = [POSTGRES / "initdb", "db", "--username=prefect", "--pwfile=password", "--auth=scram-sha-256"]
        subprocess.run(initdb, **user, check=True, capture_output=True)
        create = {"input": b"CREATE DATABASE prefect", "check": True, "capture_output": True}
        subprocess.run([POSTGRES / "postgres", "--single", "-D", "db", "postgres"], **user, **create)
        self.start("postgres", ["postgres", "-D", "db", "-h", "127.0.0.1", "-p", "5432", "-k", ""], **user)


@pytest.mark.served
@pytest.mark.skipif(not POSTGRES, reason="Debian's postgresql is not installed")
def test_a_scheduled_plan_and_an_announced_dump_run_through_the_work_pool(tmp_path):
    shutil.copytree(PROJECT / "examples/checkpoints", "dumps")
    write_day("a", "x")
    with Stack(tmp_path) as stack:
        config = CLICKS["config"] | {"train": "logs", "dask_address": stack.local("tcp://scheduler:8786")}
        watch = {"config": {"test": "dumps/test", "golden": "dumps/golden", "ready": "now"}, "cron": "0 0 1 1 *"}
        write_plan(cron="* * * * *", jobs={"clicks": CLICKS | {"config": config}}, watch={"model": watch})
        stack.start_postgres()
        stack.start("server")
        stack.start("scheduler")
        stack.start("dask-worker", [*SERVICES["dask-worker"]["command"], "--host", "127.0.0.1"])
        for _ in range(2):  # as after a restart
            assert (deployed := stack.run("deploy")).returncode == 0, deployed.stdout + deployed.stderr
        stack.start("worker")
        url = stack.local("http://server:4200/api")
        assert httpx.post(f"{url}/flows/filter").status_code == 401
        api = PrefectApi(url, tuple(VARIABLES["FEEDMILL_AUTH"].split(":")))
        assert stack.run("worker", ["feedmill", "notify", "dumps/test", "--step", "100"]).returncode == 0
        dump, night = (
            api.ended(wait_for(lambda f=flow: api.runs(f), 180, every=1)[0]["id"]) for flow in ("dump", "nightly")
        )
        assert [(run["state_type"], run["work_pool_name"]) for run in (dump, night)] == [("COMPLETED", "feedmill")] * 2
        assert ("MATCH" in api.artifacts(dump)[0], night["auto_scheduled"]) == (True, True)
        assert Path(latest("out/clicks")["path"], "train").is_dir()
        api.client.post(f"/deployments/{night['deployment_id']}/pause_deployment")
    assert not list(tmp_path.rglob("prefect.db"))
