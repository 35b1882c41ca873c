"""Runs beside a Prefect server that is busy, gone, or not the usual one."""

import asyncio
import os
import subprocess
import sys

import httpx
import pytest
from werkzeug.wrappers import Response

from feedmill.core.errors import NotReadyError
from support import FEEDMILL, PROJECT, cli
from support.corpus import write_dataset
from support.files import put
from support.proxy import Proxy

JOB = ["merge", "input=in", "output_prefix=out/c"]
PARSING_IN_TWO_THREADS = """
import ast, gc, threading, time
import feedmill.flows

def parse(depth):
    return parse(depth - 1) if depth else [ast.parse("f([1, {2: 3}])\\n" * 50) for _ in range(5)]

gc.callbacks.append(lambda *_: time.sleep(0.0001))  # as a finalizer that lets go of the GIL
gc.set_threshold(50)
for depth in (0, 7):
    threading.Thread(target=parse, args=(depth,)).start()
"""


def run(*command, **environment):
    changed = {key: value for key, value in (os.environ | environment).items() if value is not None}
    return subprocess.run(command, env=changed, capture_output=True, text=True, timeout=200)


def test_two_threads_can_parse_python_at_once():
    assert run(sys.executable, "-c", PARSING_IN_TWO_THREADS).stderr == ""


def test_our_server_repeats_a_request_that_its_database_was_too_busy_for(monkeypatch):
    from feedmill.flows import server_process

    bodies = []

    async def app(scope, receive, send):
        bodies.append((await receive())["body"])
        is_busy = len(bodies) < 3 or scope["path"] == "/always"
        await send({"type": "http.response.start", "status": 503 if is_busy else 201})
        await send({"type": "http.response.body", "body": b"busy" if is_busy else b"made"})
        if is_busy:
            raise TimeoutError

    def post(path):
        transport = httpx.ASGITransport(server_process.Retrying(app), raise_app_exceptions=False)
        return asyncio.run(httpx.AsyncClient(transport=transport).post(f"http://server{path}", content=b"run"))

    assert (post("/runs").text, bodies) == ("made", [b"run"] * 3)
    monkeypatch.setattr(server_process, "BUSY_SECONDS", 0.1)
    assert post("/always").status_code == 503


@pytest.mark.parametrize(("is_busy_from", "status"), [("/api/flow_runs/", 3), ("/api/artifacts/", 0)])
def test_a_server_that_stays_busy_fails_only_a_job_that_has_not_published(prefect, is_busy_from, status):
    paths = []
    write_dataset("in/a", [[[1, 2]]])

    def meddle(request, forward):
        paths.append(request.path)
        return Response(status=503) if is_busy_from in paths else forward()

    with Proxy(meddle) as proxy:
        process = run(*FEEDMILL, *JOB, PREFECT_API_URL=proxy.url, PREFECT_CLIENT_MAX_RETRIES="0")
    assert (process.returncode, process.stderr.count("\n"), "answers 503" in process.stderr) == (status, 1, True)
    assert (cli("verify", "out").status == 0) == (status == 0)


def test_after_a_long_outage_a_call_is_tried_once_and_an_answer_ends_the_outage(monkeypatch):
    from feedmill.flows import connection

    monkeypatch.setattr(connection, "OUTAGE_SECONDS", -1)
    outage, request = connection.Outage(), httpx.Request("GET", "http://server")
    outage.before(request)
    with pytest.raises(httpx.RequestError):
        outage.before(request)
    monkeypatch.setattr(connection, "OUTAGE_SECONDS", 60)
    outage.since -= 61
    outage.before(request := httpx.Request("GET", "http://server"))
    outage.after(httpx.Response(200))
    outage.before(request)


def test_a_server_like_prefect_cloud_is_accepted(prefect):
    write_dataset("in/a", [[[1, 2]]])
    with Proxy(lambda request, forward: Response(status=404) if "/admin/" in request.path else forward()) as proxy:
        process = run(*FEEDMILL, *JOB, PREFECT_API_URL=proxy.url, PREFECT_CLOUD_API_URL=proxy.url)
    assert process.returncode == 0, process.stderr


def test_more_paths_than_the_server_would_store_are_read_all_the_same(prefect):
    paths = [put(f"{'folder' * 40}/" * 12 + f"{number}.jsonl", [f"text {number}"]) for number in range(200)]
    outcome = cli(
        "tokenize", "output_prefix=out/c", "tokenizer_model=openai-community/gpt2", "--json", "--input", *paths
    )
    assert outcome.json["rows"]["written"] == 200
    assert "200 in all" in prefect.last_run()["parameters"]["config"]["input"]


def test_a_flow_that_succeeds_when_prefect_tries_it_again_gives_its_result(prefect):
    from feedmill.flows.defining import shown_flow

    def flaky():
        if not os.path.exists("tried"):
            raise NotReadyError(put("tried", b""))
        return "done"

    assert shown_flow(flaky).with_options(retries=1)() == "done"


CALLS_FROM_PYTHON = f"""
import httpx, multiprocessing, os, psutil, time
from feedmill.flows.tasklogs import tasklogs
from feedmill.tasklogs.config import TasklogsConfig

for flow, output in ((tasklogs.with_options(retries=1), "a"), (tasklogs, "b")):
    print(flow(TasklogsConfig(input="{PROJECT}/examples/tasklogs", output=output)).status)
(server,) = psutil.Process().children()
port = next(each.laddr.port for each in server.net_connections() if each.status == "LISTEN")
print(httpx.get(f"http://127.0.0.1:{{port}}/api/admin/version").status_code)
print(server.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"], server.environ()["DO_NOT_TRACK"])
print("DO_NOT_TRACK" in os.environ)
multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True).start()  # as a data loader
"""


@pytest.mark.served
def test_calls_from_python_share_one_temporary_server_with_a_password_and_no_telemetry(tmp_path):
    unset = dict.fromkeys(["PREFECT_API_URL", "PREFECT_SERVER_ANALYTICS_ENABLED", "DO_NOT_TRACK"])
    process = run(sys.executable, "-c", CALLS_FROM_PYTHON, **unset, PREFECT_HOME=str(tmp_path / "home"))
    assert process.stdout.split() == ["ok", "ok", "401", "false", "1", "False"], process.stderr
