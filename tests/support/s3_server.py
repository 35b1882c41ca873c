import datetime
import logging
import threading
import time
from dataclasses import dataclass

import boto3
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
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


class S3Server:
    """moto on loopback, behind a proxy that can be told to spoil some requests."""

    def __init__(self, port):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.faults, self.requests, self.mishaps = [], [], {}
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", port, self._serve, threaded=True)
        self.client = boto3.client("s3")

    def fail(self, method, path_part, mishap, times=10**6):
        self.faults.append(Fault(method, path_part, mishap, times))

    def reset(self):
        """`mishaps` are by the request's number."""
        self.faults.clear(), self.requests.clear(), self.mishaps.clear()

    def fetched_bytes(self, path_part=""):
        """Of the ranges that were asked for since the last reset."""
        asked = (each for each in self.requests if path_part in each["PATH_INFO"] and "HTTP_RANGE" in each)
        ranges = (each["HTTP_RANGE"].removeprefix("bytes=").split("-") for each in asked)
        return sum(int(last) - int(first) + 1 for first, last in ranges)

    def let_leases_expire(self, bucket):
        for lease in (each for key, each in objects_in(bucket).items() if key.endswith("lock")):
            lease.last_modified -= datetime.timedelta(minutes=1)

    def open_uploads(self, bucket):
        return self.client.list_multipart_uploads(Bucket=bucket.split("/")[2]).get("Uploads", [])

    def _serve(self, environ, start_response):
        self.requests.append({key: value for key, value in environ.items() if isinstance(value, str)})
        mishap, target = self.mishaps.pop(len(self.requests), None), f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        for fault in self.faults:
            is_hit = fault.method in (None, environ["REQUEST_METHOD"]) and fault.path_part in target
            if is_hit and fault.times and not mishap:
                fault.times, mishap = fault.times - 1, fault.mishap
        return (self._spoil(mishap, environ) if mishap else self._moto)(environ, start_response)

    def _spoil(self, mishap, environ):
        if mishap in ("cut", "lost answer"):
            answer = Response.from_app(self._moto, environ, buffered=True)
            if mishap == "cut" and len(body := answer.get_data()) > 1:
                answer.headers["Content-Length"], answer.response = len(body), [body[: len(body) // 2]]
                return answer
        else:
            Request(environ).get_data()
            time.sleep(STALL_SECONDS * (mishap == "stall"))
        code = CODES[status := mishap if mishap in CODES else 500]
        return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
