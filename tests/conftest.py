import atexit
import gc
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import nullcontext

import httpx
import pytest

from support import TALLY, free_port, wait_for

# In a shell's background, SIGINT is ignored. Our children would inherit that, and Prefect's worker could not stop.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before Prefect and botocore are imported, so that no test can reach a real server or account.
HOME = tempfile.mkdtemp(prefix="feedmill-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
PREFECT_PORT, S3_PORT = free_port(), free_port()
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[name]
os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
os.environ.update(
    PREFECT_HOME=f"{HOME}/prefect",
    PREFECT_API_URL=f"http://127.0.0.1:{PREFECT_PORT}/api",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
    DO_NOT_TRACK="1",
    XDG_CACHE_HOME=f"{HOME}/cache",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}",
)


# Only served deployments need these of the server's services, which would keep taking time from the tests.
SERVING_SERVICES = "CANCELLATION_CLEANUP FOREMAN LATE_RUNS SCHEDULER PAUSE_EXPIRATIONS REPOSSESSOR TRIGGERS"


def pytest_collection_finish():
    """Each full collection would walk through all that the tests have imported."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long set of the tests in tests/promises")
    parser.addoption("--minio", metavar="PROGRAM", help="serve S3 with this MinIO in place of moto")


def pytest_terminal_summary(terminalreporter):
    for name, number in sorted(TALLY.items()):
        terminalreporter.write_line(f"{number:>7,} {name}")


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def prefect(request):
    """One real server for all flow tests."""
    # Prefect's import closes all log handlers. TensorFlow's would close pytest's stream, were it redirected by then.
    importlib.import_module("feedmill.flows.running")
    from support.prefect_api import PrefectApi

    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(PREFECT_PORT)]
    is_serving = any(item.get_closest_marker("served") for item in request.session.items)
    services = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": str(is_serving) for name in SERVING_SERVICES.split()}
    with open(f"{HOME}/server.log", "w") as log:
        server = subprocess.Popen([*command, "--no-ui"], stdout=log, stderr=log, cwd=HOME, env=os.environ | services)

    def is_up():
        try:
            return httpx.get(f"{os.environ['PREFECT_API_URL']}/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up, seconds=180)
        yield PrefectApi(os.environ["PREFECT_API_URL"])
        if "prefect.events.worker" in sys.modules:
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            EventsWorker.drain_all()
            APILogWorker.drain_all()
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def _s3_server(request):
    from support.s3_server import S3Server, minio

    program = request.config.getoption("--minio")
    with minio(program, f"{HOME}/minio") if program else nullcontext() as store, S3Server(S3_PORT, store) as server:
        yield server


@pytest.fixture
def s3(_s3_server):
    yield _s3_server
    _s3_server.reset()


@pytest.fixture
def bucket(s3):
    name = f"b{uuid.uuid4().hex}"
    s3.client.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """A test that takes this runs on a local folder and on S3."""
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("bucket")
