"""`feedmill up` with a server of its own and authentication on: schedules, notices, the UI and a work pool."""

import datetime
import json
import queue
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from werkzeug.wrappers import Response

from support import PROJECT, cli, settle, wait_for
from support.browser import open_page
from support.checkpoints import write_table
from support.corpus import GPT2, dataset_files, folder_of, some_texts, write_dataset
from support.files import jsonl, put
from support.plans import CLICKS, Served, ids, is_alive, latest, write_day, write_plan
from support.proxy import Proxy

pytestmark = pytest.mark.served

PASSWORD = "s3cr3t-of-the-tests"
WATCH = {"test": "dumps", "golden": "golden", "ready": "marker"}
PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
NEVER = "0 0 1 1 *"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One home for all, so that its database is migrated once."""
    return Served(tmp_path_factory.mktemp("served"), f"admin:{PASSWORD}")


def save(served, step, keys=(1, 2)):
    for side, own in (("golden", (1, 2)), ("dumps", keys)):
        write_table(f"{served.folder}/{side}/sparse-model-{step}/users", list(own))
        put(f"{served.folder}/{side}/sparse-model-{step}/_SUCCESS", b"")
    settle()


def first_run(served, flow):
    return served.api.ended(wait_for(lambda: served.api.runs(flow), 150, every=1)[0]["id"])


def assert_no_secret(served):
    stored = [path.read_bytes() for path in served.folder.rglob("*") if path.is_file()]
    assert any(b"feedmill.flows" in data for data in stored)
    assert not any(secret in data for data in stored for secret in (PASSWORD.encode(), b"test-secret"))


def test_schedules_fire_by_themselves_and_a_sweep_makes_up_for_a_failed_notice(served):
    today, folder = datetime.datetime.now(datetime.UTC).date(), served.folder
    save(served, 1)
    for environment in ({}, {"PREFECT_API_URL": f"{served.address}/api"}):
        assert served.feedmill("notify", "dumps", "--step", 1, **environment).returncode == 3
    for day, cities in (("a", "xy"), ("b", "z")):
        write_day(day, *cities, folder=folder)
    clicks = CLICKS | {"config": CLICKS["config"] | {"train": "logs"}}
    write_plan(
        folder, cron="* * * * *", jobs={"clicks": clicks}, watch={"model": {"config": WATCH, "cron": "* * * * *"}}
    )
    with served.up("plan.yaml", stop=signal.SIGINT):
        night, sweep = first_run(served, "nightly"), first_run(served, "sweep")
        assert [(run["auto_scheduled"], run["state_type"]) for run in (night, sweep)] == [(True, "COMPLETED")] * 2
        assert "Step 1: match" in served.api.artifacts(sweep)[0]
        for run in (night, sweep):
            served.api.client.post(f"/deployments/{run['deployment_id']}/pause_deployment").raise_for_status()
        before = ids(latest(folder / "out/clicks")["path"])
        write_day("b", "a", "z", folder=folder)
        second = served.feedmill("nightly", "plan.yaml", "--date", today + datetime.timedelta(1), "--json")
        assert json.loads(second.stdout)["jobs"]["clicks"]["subsets"] == {"total": 2, "reused": 1}
        assert before.items() < ids(latest(folder / "out/clicks")["path"]).items()
        assert (
            served.api.runs("nightly")[-1]["name"] == f"nightly {today + datetime.timedelta(1)}"
        )  # it found the server


class TestServed:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _up(cls, served):
        write_day("2026-03-01", "x", folder=served.folder)
        jobs, watch = {"dated": CLICKS}, {"model": {"config": WATCH, "cron": NEVER}}
        write_plan(served.folder, cron=NEVER, timezone="Asia/Shanghai", jobs=jobs, watch=watch)
        with served.up("plan.yaml"):
            yield
        assert_no_secret(served)

    def deployment(self, served, flow, name="feedmill"):
        return served.api.client.get(f"/deployments/name/{flow}/{name}").raise_for_status().json()

    def notify(self, served, *words, **environment):
        return json.loads(served.feedmill("notify", "dumps", *words, "--json", **environment).stdout)

    def test_a_late_run_has_the_date_for_which_it_was_scheduled(self, served):
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2026-02-28T18:00:00Z"}}
        run = served.api.post(
            f"/deployments/{self.deployment(served, 'nightly')['id']}/create_flow_run", {"state": state}
        )
        assert served.api.ended(run["id"])["state_type"] == "COMPLETED"
        assert latest(served.folder / "out/dated")["date"] == "2026-03-01"

    def test_a_dump_that_is_announced_twice_gives_one_run_and_a_rewritten_one_another(self, served):
        save(served, 2)
        before = [len(served.api.runs(flow)) for flow in ("dump", "checkpoint")]
        first, second = (self.notify(served, "--step", 2)["flow_run_id"] for _ in range(2))
        assert served.api.ended(first)["state_type"] == "COMPLETED"
        assert first == second == self.notify(served, "--step", 2)["flow_run_id"]
        assert [len(served.api.runs(flow)) - 1 for flow in ("dump", "checkpoint")] == before
        save(served, 2, keys=(1, 3))
        run = served.api.ended(self.notify(served, "--step", 2)["flow_run_id"])
        assert (run["state_type"], run["name"]) == ("FAILED", "dump dumps step 2")
        assert "MISMATCH" in served.api.artifacts(run)[0]

    def test_a_run_without_a_result_is_no_answer_to_the_next_notice_and_sends_an_alert(self, served):
        alerts = queue.Queue()

        class Chat(BaseHTTPRequestHandler):
            def do_POST(self):
                alerts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
                self.send_response(204), self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Chat) as chat:
            threading.Thread(target=chat.serve_forever, daemon=True).start()
            urls = {
                "FEEDMILL_ALERT_URL": f"http://127.0.0.1:{chat.server_port}/",
                "PREFECT_API_URL": f"{served.address}/api",
            }
            made = served.run(sys.executable, PROJECT / "examples/nightly/alerts.py", **urls)
            assert made.returncode == 0, made.stderr
            first = self.notify(served, "--step", 9, "timeout_seconds=0")["flow_run_id"]
            assert "The verdict is incomplete" in alerts.get(timeout=120)
            served.api.ended(first)
            assert served.api.ended(self.notify(served, "--step", 9, "timeout_seconds=0")["flow_run_id"])["id"] != first
            chat.shutdown()

    def call_with_curl(self, served, url, step):
        (script,) = re.findall(r"```sh\n(id=.*?)```", (PROJECT / "docs/unattended.md").read_text(), re.DOTALL)
        values = {"PREFECT_API_URL": url, "DUMPS": f"{served.folder}/dumps", "STEP": str(step)}
        return json.loads(served.run("sh", "-ec", script, **values).stdout)

    def test_the_documented_http_call_starts_a_check(self, served):
        save(served, 3)
        run = served.api.ended(self.call_with_curl(served, f"{served.address}/api", 3)["id"])
        assert "MATCH (checked step 3)" in served.api.artifacts(run)[0]

    @contextmanager
    def form(self, served, flow):
        with open_page() as page:
            page.set_default_timeout(60_000)
            page.goto(served.address)
            page.get_by_placeholder("admin:pass").fill(served.secret)
            page.keyboard.press("Enter")
            page.get_by_role("link", name="Deployments").wait_for()
            page.goto(f"{served.address}/v2/deployments/deployment/{self.deployment(served, flow)['id']}/run")
            yield page

    def test_the_form_of_tokenize_starts_a_run_that_shows_its_summary(self, served):
        put(served.folder / "texts/a.jsonl", ["One text.", "Another."])
        with self.form(served, "tokenize") as page:
            page.get_by_role("button", name="Add item").first.click()
            page.get_by_role("tabpanel", name="Form").get_by_role("textbox").first.fill("texts")
            page.get_by_role("textbox", name="output_prefix").fill("ui/[a](b)<i>")
            page.get_by_role("textbox", name="tokenizer_name_or_path", exact=True).fill(" openai-community/gpt2\n")
            page.get_by_role("switch", name="append_eod").click()
            page.get_by_role("textbox", name="Run name").fill("my first corpus")
            page.get_by_role("button", name="Submit").click()
            run = first_run(served, "tokenize")
            assert run["name"] == "my first corpus"
            page.goto(f"{served.address}/v2/runs/flow-run/{run['id']}?tab=Artifacts")
            page.get_by_text("Completed").first.wait_for()
            page.get_by_role("link", name="Summary").first.click()
            page.get_by_text("and .idx: 2 documents, 2 sequences, 7 tokens").first.wait_for()
            assert page.get_by_text("ui/[a](b)<i>_text_document.bin").count()
            for width in (1280, 390):
                page.set_viewport_size({"width": width, "height": 900})
                overflows = "lines => lines.some(line => line.scrollWidth > line.clientWidth + 1)"
                assert not page.locator("li:has(code):visible").evaluate_all(overflows)
        assert cli("verify", served.folder / "ui").status == 0

    @pytest.mark.parametrize("runner", ["threads", "processes"])
    def test_a_cancel_stops_the_run_within_seconds_and_leaves_no_process(self, served, runner):
        put(served.folder / "long.jsonl", jsonl(some_texts(2000)) * 400)
        config = {"input": ["long.jsonl"], "output_prefix": f"{runner}/c", "tokenizer_model": folder_of(GPT2)}
        body = {"parameters": {"config": config | {"engine": "reference", "runner": runner}}}
        before = served.family()
        run = served.api.post(f"/deployments/{self.deployment(served, 'tokenize')['id']}/create_flow_run", body)
        wait_for(lambda: list((served.folder / runner).glob(".feedmill/c/subsets/*.part")), 120)
        started = served.family() - before
        served.api.post(f"/flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})  # as the UI does
        assert started
        wait_for(lambda: not any(map(is_alive, started)), 25)
        assert served.api.ended(run["id"])["state_type"] == "CANCELLED"
        assert dataset_files(served.folder / runner) == {}

    def start(self, served, flow, parameters, **fields):
        body = {"parameters": parameters} | fields
        return served.api.post(f"/deployments/{self.deployment(served, flow)['id']}/create_flow_run", body)["id"]

    def test_a_mapping_can_be_typed_among_all_keys(self, served):
        save(served, 7)
        with self.form(served, "checkpoint") as page:
            page.get_by_role("tab", name="All keys").click()
            for key, value in (("test", "dumps/sparse-model-7"), ("output", "typed")):
                page.get_by_role("textbox", name=key, exact=True).fill(value)
            for at, mapping in enumerate(('{"users": {"atol": 0.5}}', '{"dense": null}')):
                page.locator(".cm-content").nth(at).fill(mapping)
            with page.expect_response("**/create_flow_run") as answer:
                page.get_by_role("button", name="Submit").click()
            run_id = answer.value.json()["id"]
        assert served.api.ended(run_id)["state_type"] == "COMPLETED"
        manifest = json.loads((served.folder / "typed/checkpoint.manifest.json").read_text())
        assert manifest["config"]["tolerances"]["users"]["atol"] == 0.5
        assert manifest["config"]["tables"] == {"dense": None}

    def test_a_typed_name_stays_and_a_retry_replaces_the_summary(self, served):
        config = {"input": ["retried"], "output_prefix": "again/c", "multimodal": True}
        run = served.api.ended(self.start(served, "merge", {"config": config}, name="second-try"))
        assert (run["state_type"], run["name"], "Failed: " in served.api.artifacts(run)[0]) == (
            "FAILED",
            "second-try",
            True,
        )
        assert "Traceback" not in served.api.log(run)
        write_dataset(f"{served.folder}/retried/a", [[[1, 2]]])
        again = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}, "force": True}  # as the UI does
        served.api.post(f"/flow_runs/{run['id']}/set_state", again)
        assert served.api.ended(run["id"])["state_type"] == "COMPLETED"
        assert ["1 document" in summary for summary in served.api.artifacts(run)] == [True]

    def test_a_lost_answer_gives_no_second_run(self, served):
        save(served, 5), save(served, 6)
        lost = []

        def lose_first_answers(request, forward):
            answer = forward()
            if request.path.endswith("create_flow_run") and answer.status_code == 201 and len(lost) in (0, 1):
                lost.append(served.api.ended(answer.json["id"])["id"])
                return Response(status=502)
            return answer

        before = len(served.api.runs("dump"))
        with Proxy(lose_first_answers, served.address) as proxy:
            assert self.notify(served, "--step", 5, PREFECT_API_URL=proxy.url)["flow_run_id"] == lost[0]
            assert self.call_with_curl(served, proxy.url, 6)["id"] == lost[1]
        assert len(served.api.runs("dump")) == before + 2

    def test_nights_in_a_row_complete_and_the_documented_automation_starts_a_deployment(self, served):
        settings = {
            "PREFECT_API_URL": f"{served.address}/api",
            "FEEDMILL_WATCHED": f"file://{served.folder}/out/dated/*",
        }
        flow_id = served.api.post("/flows/", {"name": "train"})["id"]
        deployment = served.api.post("/deployments/", {"name": "ranker", "flow_id": flow_id})
        made = served.run(
            sys.executable,
            PROJECT / "examples/nightly/start_training.py",
            "train/ranker",
            settings.pop("FEEDMILL_WATCHED"),
            **settings,
        )
        assert made.returncode == 0, made.stderr
        for day in range(2, 5):
            write_day(f"2026-03-0{day}", "x", folder=served.folder)
            run = served.api.ended(self.start(served, "nightly", {"date": f"2026-03-0{day}"}))
            assert run["state_type"] == "COMPLETED"

        def trainings():
            runs = served.api.post("/flow_runs/filter", {"deployments": {"id": {"any_": [deployment["id"]]}}})
            return len(runs) >= 3 and sorted(run["parameters"]["data"] for run in runs)

        assert wait_for(trainings, every=0.5) == [f"{served.folder}/out/dated/2026-03-0{day}" for day in range(2, 5)]
        served.api.client.delete(f"/deployments/{deployment['id']}").raise_for_status()

    def test_twelve_commands_at_once_all_succeed(self, served):
        write_dataset(f"{served.folder}/twelve/a", [[[1, 2]]])

        def merge(number):  # without a client's retries, any 503 would show
            return served.feedmill(
                "merge", "input=twelve", f"output_prefix=at-once/{number}", PREFECT_CLIENT_MAX_RETRIES="0"
            )

        with ThreadPoolExecutor(12) as pool:
            assert [(each.returncode, each.stderr) for each in pool.map(merge, range(12))] == [(0, "")] * 12

    def test_without_the_secret_notices_workers_and_other_sites_are_refused(self, served):
        without = {"PREFECT_API_AUTH_STRING": None, "PREFECT_API_URL": f"{served.address}/api"}
        refusal = self.notify(served, "--step", 1, **without)
        assert (refusal["exit_status"], "answers 401" in refusal["error"]) == (2, True)
        assert "answers 401" in served.feedmill("up", **without).stderr
        worker = served.run(
            *PREFECT, "worker", "start", "--pool", "feedmill", "--type", "process", "--run-once", **without
        )
        assert (worker.returncode, "401" in worker.stdout + worker.stderr) == (1, True)
        assert "credentials" in self.notify(served, f"golden=s3://key:{PASSWORD}@bucket/golden")["error"]
        reply = served.api.client.get("/admin/version", headers={"Origin": "https://example.org"})
        assert "access-control-allow-origin" not in reply.headers

    def test_a_work_pool_gets_the_same_deployments_and_its_worker_runs_them(self, served):
        api = {"PREFECT_API_URL": f"{served.address}/api"}
        assert cli("deployments").out == (PROJECT / "deployments/prefect.yaml").read_text()
        (served.folder / "prefect.yaml").write_text(
            served.feedmill("deployments", "plan.yaml", "--name", "pool").stdout
        )
        served.api.post("/work_pools/", {"name": "feedmill", "type": "process"})
        deployed = served.run(*PREFECT, "deploy", "--all", **api)
        assert deployed.returncode == 0, deployed.stdout + deployed.stderr
        by_name = {"feedmill": {}, "pool": {}}
        for each in served.api.post("/deployments/filter", {}):
            schedules = [
                [schedule[key] for key in ("schedule", "parameters", "active")] for schedule in each["schedules"]
            ]
            by_name[each["name"]][each["entrypoint"]] = each["parameters"], each["parameter_openapi_schema"], schedules
        assert (len(by_name["pool"]), by_name["pool"]) == (9, by_name["feedmill"])
        save(served, 4)
        run_id = self.notify(served, "--step", 4, "--name", "pool")["flow_run_id"]
        served.run(*PREFECT, "worker", "start", "--pool", "feedmill", "--run-once", **api)
        assert served.api.ended(run_id)["state_type"] == "COMPLETED"


@pytest.mark.parametrize("runner", ["threads", "processes"])
def test_a_command_outlives_its_server_and_a_served_night_ends_with_up(served, runner):
    put(served.folder / f"{runner}.jsonl", (jsonl(some_texts(2000)) * 30)[:8_000_000].rpartition(b"\n")[0])
    waiting = CLICKS | {"wait_for": "never"}
    write_plan(served.folder, cron=NEVER, jobs={"waiting": waiting})
    words = [f"input={runner}.jsonl", f"output_prefix=alone-{runner}/c", f"tokenizer_model={folder_of(GPT2)}"]
    with ThreadPoolExecutor() as pool:
        with served.up("plan.yaml", stop=signal.SIGKILL):  # which proves that none of its processes is left
            deployment = served.api.client.get("/deployments/name/nightly/feedmill").json()
            night = served.api.post(f"/deployments/{deployment['id']}/create_flow_run", {})
            query = {"logs": {"flow_run_id": {"any_": [night["id"]]}}}
            wait_for(lambda: "waiting waits up to" in str(served.api.post("/logs/filter", query)), every=0.5)
            options = ["engine=reference", f"runner={runner}", "subset_mb=2"]
            command = pool.submit(served.feedmill, "tokenize", *words, *options, PREFECT_CLIENT_MAX_RETRIES="0")
            wait_for(lambda: list((served.folder / f"alone-{runner}").glob(".feedmill/c/subsets/*")), 120)
        ended = command.result()
    assert (ended.returncode in (0, 3), ended.stderr.count("\n"), "Prefect server" in ended.stderr) == (True, 1, True)
    assert cli("verify", served.folder / f"alone-{runner}/c").status == (2 if ended.returncode else 0)


def test_up_makes_its_own_password_and_when_killed_leaves_no_server(served):
    del served.environment["PREFECT_API_AUTH_STRING"]
    with served.up(stop=signal.SIGKILL):
        assert served.api.client.get("/admin/version").status_code == 401
        password = served.folder / "home/feedmill-password"
        assert (password.stat().st_mode & 0o777, str(password) in (served.folder / "up.log").read_text()) == (
            0o600,
            True,
        )
        served.api.client.auth = tuple(password.read_text().split(":"))
        body = {
            "parameters": {"config": {"input": f"{PROJECT}/examples/tasklogs", "output": "own", "runner": "processes"}}
        }
        deployment = served.api.client.get("/deployments/name/tasklogs/feedmill").json()
        run = served.api.post(f"/deployments/{deployment['id']}/create_flow_run", body)
        assert served.api.ended(run["id"])["state_type"] == "COMPLETED"
        assert (
            served.feedmill("serving", f"input={PROJECT}/examples/serving", "output=own", "runner=processes").returncode
            == 0
        )
        assert served.api.states("load_profile", 3) == ["Completed"] * 3
        # The plan is gone, and so are its schedules.
        for flow in ("nightly", "sweep"):
            deployment = served.api.client.get(f"/deployments/name/{flow}/feedmill").json()
            assert (deployment["schedules"], deployment["parameters"]) == ([], {})
    with pytest.raises(httpx.ConnectError):
        served.api.client.get("/health")
