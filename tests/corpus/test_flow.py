"""The whole command, on a real Prefect server."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from feedmill.core import storage
from feedmill.core.errors import TransientStorageError
from feedmill.core.publish.early_join import EarlyJoin
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from support import FEEDMILL, cli, free_port, wait_for
from support.corpus import GPT2, dataset_files, folder_of, read_texts, some_texts
from support.files import jsonl, put
from support.plans import is_alive

TEXTS = some_texts(30)


def words(*more):
    return ["tokenize", "--input=in.jsonl", "output_prefix=out/c", f"tokenizer_model={folder_of(GPT2)}", *more]


def test_a_rerun_is_cached_and_an_append_rebuilds_one_subset(prefect, root):
    command = words(f"input={root}/in.jsonl", f"output_prefix={root}/out/c", "subset_mb=0.001", "--json")
    put(f"{root}/in.jsonl", TEXTS)
    total = cli(*command).json["subsets"]["total"]
    assert prefect.states("tokenize_subset", total) == ["Completed"] * total
    assert cli(*command).json["subsets"]["reused"] == total > 2
    assert prefect.states("tokenize_subset", total) == ["Cached"] * total
    assert prefect.states("merge_indexed", 1) == ["Cached"]
    put(f"{root}/in.jsonl", [*TEXTS, "more"])
    report = cli(*command).json
    assert prefect.states("tokenize_subset", total) == ["Cached"] * (total - 1) + ["Completed"]
    assert read_texts(f"{root}/out/c_text_document") == [*TEXTS, "more"]
    assert "Megatron caches sample indices by path" in report["warnings"][0]


def test_the_report_is_the_manifest_and_holds_no_secret(prefect):
    put("in.jsonl", TEXTS)
    outcome = cli(*words("--json"))
    assert outcome.json == json.loads(Path("out/c.manifest.json").read_text())
    assert outcome.json["rows"] == {"read": 30, "written": 30, "dropped": {}}
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in outcome.out


def test_a_rerun_reads_no_published_file(prefect, monkeypatch):
    put("in.jsonl", TEXTS)
    assert cli(*words("subset_mb=0.0005")).status == 0
    monkeypatch.setattr("feedmill.core.report.manifest.OutputFile.has_its_hash", None)
    assert cli(*words("subset_mb=0.0005")).status == 0


def test_many_subsets_share_few_tasks(prefect, monkeypatch):
    monkeypatch.setattr("feedmill.flows.running.MOST_TASKS", 3)
    put("in.jsonl", TEXTS)
    assert cli(*words("subset_mb=0.0001", "--json")).json["subsets"]["total"] > 20
    assert len(prefect.tasks("tokenize_subset", 3)) == 3
    assert read_texts() == TEXTS


def test_a_transient_storage_error_is_retried(prefect, s3, bucket):
    put(f"{bucket}/in.jsonl", TEXTS)
    s3.fail("PUT", ".work", 503, times=3)
    outcome = cli(*words(f"input={bucket}/in.jsonl", f"output_prefix={bucket}/out/c"))
    assert outcome.status == 0
    assert prefect.history(prefect.tasks("tokenize_subset", 1)[0])[-2:] == ["Retrying", "Completed"]
    assert read_texts(f"{bucket}/out/c_text_document") == TEXTS
    assert s3.open_uploads(bucket) == []


def test_the_run_completes_after_a_worker_is_killed(prefect, bucket, tmp_path):
    # The first worker to start tokenizing kills itself, as the kernel would for lack of memory.
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def die_once(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'tokenizers' and '--multiprocessing-fork' in sys.orig_argv:\n"
        "        if not os.path.exists('killed'):\n"
        "            open('killed', 'w')\n"
        "            os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(die_once)\n"
    )
    put(f"{bucket}/in.jsonl", TEXTS)
    more = (f"input={bucket}/in.jsonl", f"output_prefix={bucket}/c", "runner=processes", "workers=2", "subset_mb=0.001")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run([*FEEDMILL, *words(*more)], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "A worker was killed" in process.stderr
    assert "Traceback" not in process.stderr
    assert read_texts(f"{bucket}/c_text_document") == TEXTS
    assert "Completed" in prefect.states("tokenize_subset", 3)  # it waits until none is left Running


def test_dask_gives_the_same_result(prefect):
    put("in.jsonl", TEXTS)
    subprocess.run([*FEEDMILL, *words("runner=dask", "workers=1", "subset_mb=0.001")], check=True)
    assert read_texts() == TEXTS


@pytest.mark.parametrize(
    ("change", "message", "failed_task"),
    [
        ("input=broken.jsonl", "broken.jsonl, line 31: broken JSON", None),
        ("json_keys=[body]", 'in.jsonl, line 1: no field "body" (it has "text")', None),
        ("tokenizer_model=./nowhere", "there is no tokenizer here", "resolve_tokenizer"),
        ("tokenizer_model=feedmill-tests/no-such-model", "the hub has no such model", "resolve_tokenizer"),
        ("input=day-*.jsonl", "the pattern matches no file", "list_inputs"),
        ("input=s3://forbidden/in.jsonl", "access is refused", "list_inputs"),
        ("input=s3://absent/in.jsonl", "there is no such bucket", "list_inputs"),
        ("work_dir=s3://forbidden/work", "access is refused", "claim_output"),
    ],
)
def test_bad_input_gives_one_message_is_not_retried_and_keeps_the_output(prefect, s3, change, message, failed_task):
    put("in.jsonl", TEXTS), put("broken.jsonl", jsonl(TEXTS) + b'{"text": "cut')
    s3.fail(None, "/forbidden", 403)
    cli(*words())
    before = dataset_files()
    outcome = cli(*words(change, "--json"))
    assert (outcome.status, outcome.json["status"]) == (2, "failed")
    assert message in outcome.json["error"]
    assert outcome.err == f"Error: {outcome.json['error']}\n"
    assert prefect.last_run()["state_type"] == "FAILED"
    assert prefect.tasks(failed_task or "tokenize_subset", 1)[0]["run_count"] == 1
    assert dataset_files() == before
    assert cli("verify", "out/c").status == 0


@pytest.mark.slow
def test_without_a_server_a_temporary_one_runs_the_flow_quietly_and_never_outlives_it(tmp_path):
    put("in.jsonl", jsonl(["a"]) + b"oops\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment["PREFECT_HOME"] = str(tmp_path / "prefect")
    process = subprocess.run(
        [*FEEDMILL, *words("runner=processes")], env=environment, capture_output=True, text=True, timeout=240
    )
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1), process.stderr
    assert "line 2: broken JSON" in process.stderr

    put("in.jsonl", jsonl(some_texts(2000)) * 400)
    process = psutil.Popen([*FEEDMILL, *words("engine=reference", "output_prefix=long/c")], env=environment)
    wait_for(lambda: list(Path("long/.feedmill/c/subsets").glob("*.part")))
    (server,) = (each for each in process.children() if "feedmill.flows.server_process" in each.cmdline())
    port = next(each.laddr.port for each in server.net_connections() if each.status == "LISTEN")
    assert httpx.get(f"http://127.0.0.1:{port}/api/admin/version").status_code == 401
    process.kill(), process.wait()
    wait_for(lambda: not is_alive(server), 10)


def test_a_server_that_is_down_means_try_again():
    put("in.jsonl", ["a"])
    environment = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}
    process = subprocess.run([*FEEDMILL, *words()], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (3, 1), process.stderr


def test_a_server_address_with_a_wrong_path_is_a_bad_setting(prefect):
    put("in.jsonl", ["a"])
    environment = os.environ | {"PREFECT_API_URL": os.environ["PREFECT_API_URL"] + "/wrong"}
    process = subprocess.run([*FEEDMILL, *words()], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1), process.stderr
    assert "answers 404" in process.stderr


@pytest.mark.parametrize(("runner", "stop"), [("threads", signal.SIGTERM), ("processes", signal.SIGINT)])
def test_a_signal_stops_the_run_and_its_workers_and_publishes_nothing(prefect, runner, stop):
    put("in.jsonl", jsonl(some_texts(2000)) * 400)
    command = [*FEEDMILL, *words("engine=reference", f"runner={runner}")]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_for(lambda: list(Path("out/.feedmill/c/subsets").glob("*.part")))
    os.killpg(process.pid, stop)
    # The pipe closes only once no worker is left.
    assert process.communicate(timeout=30)[1] == "Error: Interrupted. Run again to go on from the finished subsets.\n"
    assert process.returncode == 130
    assert dataset_files() == {}


@pytest.mark.parametrize("more", [[], ["valid_fraction=0.3"]], ids=["plain", "mix"])
def test_subsets_that_were_joined_early_give_the_same_files_and_are_not_copied_again(prefect, monkeypatch, more):
    put("in.jsonl", TEXTS)
    with monkeypatch.context() as patched:
        patched.setattr(EarlyJoin, "take", lambda *_: None)
        cli(*words("output_prefix=alone/c", *more))
    monkeypatch.setattr("feedmill.core.publish.staging.Staging.join", None)
    assert cli(*words("subset_mb=0.0005", "workers=2", *more)).status == 0
    assert (dataset_files(), cli("verify", "out/c").status) == (dataset_files("alone"), 0)
    put("in.jsonl", [*TEXTS, "one more"])
    assert cli(*words("subset_mb=0.0005", "--json", *more)).json["subsets"]["reused"] > 1
    assert (cli("verify", "out/c").status, Path("out/.feedmill/c/early").exists()) == (0, False)


def test_an_early_join_that_meets_a_storage_error_leaves_the_work_to_the_merge(prefect, monkeypatch):
    put("in.jsonl", TEXTS)
    reads, read_once = itertools.count(), storage.read_once

    def failing_once(uri):
        if next(reads) == 2:
            raise TransientStorageError("stale")
        return read_once(uri)

    monkeypatch.setattr(storage, "read_once", failing_once)
    assert cli(*words("subset_mb=0.0005", "workers=2")).status == 0
    assert read_texts() == TEXTS


def test_an_outputs_next_owner_removes_what_a_killed_run_had_joined():
    put("out/.feedmill/c/early/left.part", b"tokens")
    with Publisher(Output.at_prefix(os.path.abspath("out/c")), "tokenize"):
        assert not Path("out/.feedmill/c/early").exists()
