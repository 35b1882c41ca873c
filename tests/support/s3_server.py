import logging
import threading
from dataclasses import dataclass

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}


@dataclass
class Fault:
    method: str | None
    path_part: str
    status: int
    times: int


class S3Server:
    """moto on loopback, which can be told to fail some requests."""

    def __init__(self, port):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.faults, self.requests = [], []
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", port, self._serve, threaded=True)
        self.client = boto3.client("s3")

    def fail(self, method, path_part, status, times=10**6):
        self.faults.append(Fault(method, path_part, status, times))

    def open_uploads(self, bucket):
        return self.client.list_multipart_uploads(Bucket=bucket.removeprefix("s3://")).get("Uploads", [])

    def _serve(self, environ, start_response):
        self.requests.append({key: value for key, value in environ.items() if isinstance(value, str)})
        for fault in self.faults:
            is_hit = fault.method in (None, environ["REQUEST_METHOD"]) and fault.path_part in environ["PATH_INFO"]
            if is_hit and fault.times:
                fault.times -= 1
                Request(environ).get_data()
                body = f"<Error><Code>{CODES[fault.status]}</Code><Message>{CODES[fault.status]}</Message></Error>"
                return Response(body, fault.status)(environ, start_response)
        return self._moto(environ, start_response)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
