"""A scheduler and two workers in processes of their own, with storage on S3."""

import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import NotReadyError
from feedmill.core.storage import locks
from support import PROJECT, cli, free_port
from support.corpus import GPT2, dataset_files, some_texts
from support.files import put
from support.plans import RECIPE
from support.records import record_files

DASK = [Path(sys.executable).with_name("dask")]
ON_LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


class Cluster:
    """Its workers start in an empty folder, with an empty cache and no way to the hub."""

    def __init__(self, stack, folder):
        self._stack, self._folder, port = stack, folder, free_port()
        self.address, self.workers = f"tcp://127.0.0.1:{port}", []
        self._start("scheduler", "--port", str(port))

    def _start(self, *words):
        offline = ["env", "HF_HUB_OFFLINE=1", f"HF_HOME={self._folder}", f"XDG_CACHE_HOME={self._folder}"]
        process = subprocess.Popen([*offline, *DASK, *words, *ON_LOOPBACK], cwd=self._folder, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait), self._stack.callback(process.kill)
        return process

    def fill_up(self):
        from distributed import Client

        self.workers = [each for each in self.workers if each.poll() is None]
        while len(self.workers) < 2:
            self.workers.append(self._start("worker", self.address, "--nthreads", "1", "--no-nanny"))
        with Client(self.address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, 60)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("dask"))


def run_with_a_death(cluster, s3, *words):
    """One worker is killed once the first work file is written, and so while both are busy."""

    def kill():
        while not has_ended.wait(0.01):
            if any(each["PATH_INFO"].endswith(".work") for each in s3.requests):
                return cluster.workers[0].kill()
        return None

    has_ended = threading.Event()

    cluster.fill_up()
    s3.requests.clear()
    (killer := threading.Thread(target=kill)).start()
    outcome = cli(*words, f"dask_address={cluster.address}")
    has_ended.set(), killer.join()
    assert outcome.status == 0, outcome.err
    assert cluster.workers[0].wait(5) == -9


@pytest.fixture
def no_data_here(monkeypatch):
    """Switches off, for this process alone, the reading of inputs and work files."""

    def switch_off():
        for name in ("read_blocks", "read_once"):
            monkeypatch.setattr(storage, name, None)

    return switch_off


@pytest.mark.served
@pytest.mark.parametrize(
    ("settings", "folder"), [([], ""), (["merge=false", "part_mb=0.01", "valid_fraction=0.1"], "/c_parts")]
)
def test_tokenize_gives_the_same_bytes_though_a_worker_is_killed(
    prefect, cluster, s3, bucket, no_data_here, settings, folder
):
    words = ["tokenize", f"input={put(f'{bucket}/in.jsonl', some_texts(1000))}", f"tokenizer_model={GPT2}", *settings]
    assert cli(*words, "output_prefix=out/c").status == 0
    no_data_here()
    run_with_a_death(cluster, s3, *words, f"output_prefix={bucket}/out/c", "subset_mb=0.01")
    assert dataset_files(f"{bucket}/out{folder}") == dataset_files(f"out{folder}") != {}


@pytest.mark.served
def test_records_gives_the_same_bytes_though_a_worker_is_killed(prefect, cluster, s3, bucket, no_data_here):
    table = put(
        f"{bucket}/in.csv", ("city,clicked\n" + "".join(f"c{n * n % 997},{n % 2}\n" for n in range(9000))).encode()
    )
    words = ["records", f"recipe={put(f'{bucket}/recipe.yaml', RECIPE)}", f"train={table}", "--json"]
    expected = cli(*words, "output=out").json["outputs"]
    no_data_here()
    run_with_a_death(cluster, s3, *words, f"output={bucket}/out", "subset_mb=0.005")
    assert record_files(f"{bucket}/out") == record_files() != {}
    assert storage.read_bytes(f"{bucket}/out/{expected[0]['path']}") == Path("out", expected[0]["path"]).read_bytes()


@pytest.mark.served
@pytest.mark.parametrize(
    "words",
    [
        ["tasklogs", "input=EXAMPLES/tasklogs"],
        ["serving", "input=EXAMPLES/serving"],
        [
            "checkpoint",
            "test=EXAMPLES/checkpoints/test",
            "golden=EXAMPLES/checkpoints/golden",
            "ready=now",
            "export=true",
        ],
    ],
    ids=lambda words: words[0],
)
def test_the_other_jobs_give_the_same_bytes_on_a_shared_disk(prefect, cluster, words, no_data_here):
    words = [word.replace("EXAMPLES", f"{PROJECT}/examples") for word in words]
    expected = cli(*words, "output=here", "--json").json["outputs"]
    cluster.fill_up(), no_data_here()
    assert cli(*words, "output=there", f"dask_address={cluster.address}", "--json").json["outputs"] == expected != []


@pytest.mark.served
def test_a_scheduler_without_workers_means_try_again(prefect, tmp_path, monkeypatch):
    monkeypatch.setattr("feedmill.flows.running.FIRST_WORKER_SECONDS", 1)
    with ExitStack() as stack:
        address = Cluster(stack, tmp_path).address
        outcome = cli("tasklogs", f"input={PROJECT}/examples/tasklogs", "output=out", f"dask_address={address}")
    assert (outcome.status, "has no worker" in outcome.err) == (3, True), outcome.err


def test_a_workers_copy_of_a_lock_fails_once_another_run_has_it(root):
    lock = locks.acquire(f"{root}/lock", root)
    (lent := lock.lent()).check()
    lock.release()
    with locks.held(f"{root}/lock", root), pytest.raises(NotReadyError, match="lost its lock"):
        lent.check()
