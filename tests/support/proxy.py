"""A proxy in front of a Prefect server, to make it busy or forgetful."""

import os
import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

from support.s3_server import forwarding_to


class Proxy:
    """`meddle(request, forward)` gives the answer. `forward()` gets the server's own. Websockets pass untouched."""

    def __init__(self, meddle, api_url=None):
        server = forwarding_to(port := urlsplit(api_url or os.environ["PREFECT_API_URL"]).port)

        @Request.application
        def serve(request):
            request.environ.pop("HTTP_ACCEPT_ENCODING", None)
            return meddle(request, lambda: Response.from_app(server, request.environ, buffered=True))

        class Tunnel(WSGIRequestHandler):
            def handle(self):
                if b"upgrade: websocket" not in self.connection.recv(4096, socket.MSG_PEEK).lower():
                    return super().handle()
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as theirs:
                    other = {self.connection: theirs, theirs: self.connection}
                    while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                        other[ready].sendall(data)
                return None

        self._server = make_server("127.0.0.1", 0, serve, threaded=True, request_handler=Tunnel)
        self.url = f"http://127.0.0.1:{self._server.port}/api"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
