import datetime
import logging
import os
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection

import boto3
import httpx
import pytest
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from support import free_port, wait_for

CODES = {400: "InvalidPart", 403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
STALL_SECONDS = 3
MISHAPS = (500, 503, "stall", "cut", "lost answer")


@dataclass
class Fault:
    method: str | None
    path_part: str
    mishap: int | str
    times: int


def objects_in(bucket):
    keys = s3_backends["123456789012"]["aws"].get_bucket(bucket.split("/")[2]).keys
    return {key: keys[key] for key in list(keys)}


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def forwarding_to(port):
    """With the Host header unchanged, so that signatures still hold."""

    @Request.application
    def forward(request):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(request.method, request.environ["RAW_URI"], request.get_data(), dict(request.headers))
            answer = connection.getresponse()
            headers = [(name, value) for name, value in answer.getheaders() if name.lower() != "transfer-encoding"]
            response = Response([answer.read()], answer.status, headers)
        response.headers.pop("Date", None)  # the proxy adds its own
        return response

    return forward


@contextmanager
def minio(program, folder):
    port, keys = free_port(), (os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    settings = {
        "MINIO_ROOT_USER": keys[0],
        "MINIO_ROOT_PASSWORD": keys[1],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster").is_success

    with subprocess.Popen(command, env=os.environ | settings) as process:
        try:
            wait_for(is_ready)
            yield forwarding_to(port)
        finally:
            process.terminate()


class S3Server:
    """moto or another store on loopback, behind a proxy that can spoil requests, or take on a store's `habits`."""

    def __init__(self, port, store=None, certificate=None):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.faults, self.requests, self.mishaps = [], [], {}
        self.habits, self.is_moto = [], not store
        self.store = store or DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", port, self._serve, threaded=True, ssl_context=certificate)
        self.client = boto3.client("s3")

    def fail(self, method, path_part, mishap, times=10**6):
        self.faults.append(Fault(method, path_part, mishap, times))

    def reset(self):
        """`mishaps` are by the request's number."""
        self.faults.clear(), self.requests.clear(), self.mishaps.clear(), self.habits.clear()

    def fetched_bytes(self, path_part=""):
        """Of the ranges that were sent since the last reset."""
        return sum(each.get("range_bytes", 0) for each in self.requests if path_part in each["PATH_INFO"])

    def needs_moto(self):
        if not self.is_moto:
            pytest.skip("it reaches into moto")

    def let_leases_expire(self, bucket):
        self.needs_moto()
        for lease in (each for key, each in objects_in(bucket).items() if key.endswith("lock")):
            lease.last_modified -= datetime.timedelta(minutes=1)

    def open_uploads(self, bucket):
        return self.client.list_multipart_uploads(Bucket=bucket.split("/")[2]).get("Uploads", [])

    def _serve(self, environ, start_sending):
        def start_response(status, headers, *rest):
            if "HTTP_RANGE" in environ:
                noted["range_bytes"] = sum(int(value) for name, value in headers if name.lower() == "content-length")
            return start_sending(status, headers, *rest)

        self.requests.append(noted := {key: value for key, value in environ.items() if isinstance(value, str)})
        mishap, target = self.mishaps.pop(len(self.requests), None), f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        for fault in self.faults:
            is_hit = fault.method in (None, environ["REQUEST_METHOD"]) and fault.path_part in target
            if is_hit and fault.times and not mishap:
                fault.times, mishap = fault.times - 1, fault.mishap
        for habit in self.habits:
            if answer := habit(environ):
                Request(environ).get_data()
                return answer(environ, start_response)
        return (self._spoil(mishap, environ) if mishap else self.store)(environ, start_response)

    def _spoil(self, mishap, environ):
        if mishap in ("cut", "lost answer"):
            answer = Response.from_app(self.store, environ, buffered=True)
            if mishap == "cut" and len(body := answer.get_data()) > 1:
                answer.headers["Content-Length"], answer.response = len(body), [body[: len(body) // 2]]
                return answer
        else:
            Request(environ).get_data()
            time.sleep(STALL_SECONDS * (mishap == "stall"))
        return refusal(status := mishap if mishap in CODES else 500, CODES[status])

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
