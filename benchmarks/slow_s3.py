"""MinIO on loopback, behind a proxy that adds the latency of a real object store to each request."""

import asyncio
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

REQUEST_SECONDS = 0.02


async def _relay(port: int, client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
    server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    has_asked = False

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_answer: bool) -> None:
        nonlocal has_asked
        with suppress(OSError):
            while data := await reader.read(2**22):
                if is_answer and has_asked:
                    await asyncio.sleep(REQUEST_SECONDS)
                has_asked = not is_answer
                writer.write(data)
                await writer.drain()
        writer.close()

    await asyncio.gather(copy(client_reader, server_writer, False), copy(server_reader, client_writer, True))


@contextmanager
def slow_s3(program: Path, folder: Path) -> Iterator[None]:
    """It sets the environment for feedmill and s3fs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loop = asyncio.new_event_loop()
    starting = asyncio.start_server(lambda *ends: _relay(port, *ends), "127.0.0.1", 0, limit=2**22)
    own_port = loop.run_until_complete(starting).sockets[0].getsockname()[1]
    threading.Thread(target=loop.run_forever, daemon=True).start()
    os.environ.update(
        dict.fromkeys(
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], "benchmark"
        ),
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{own_port}",
        AWS_EC2_METADATA_DISABLED="true",
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
    )
    with subprocess.Popen([program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=9)) as client:
                while not client.get(f"http://127.0.0.1:{port}/minio/health/cluster").is_success:
                    threading.Event().wait(0.1)
            yield
        finally:
            server.terminate()
