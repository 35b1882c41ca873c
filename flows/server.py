"""The Prefect server that a run uses: the configured one, else that of `feedmill up`, else one of its own."""

import atexit
import fcntl
import functools
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from feedmill.core.errors import ConfigError, NotReadyError
from feedmill.core.process import NO_TELEMETRY

START_TIMEOUT_SECONDS, START_POLL_SECONDS = 180, 0.2
UP_FILE, SERVER_LOG = "feedmill-up", "feedmill-server.log"
"""In Prefect's home. `feedmill up` keeps the first locked while it lives, with its server's address in it."""
PASSWORD_FILE = "feedmill-password"
"""There too, and for its owner's eyes only. It is for a server of `feedmill up` that was given no other."""

_one_start_at_a_time = threading.Lock()


def _in_home(name: str) -> Path:
    from prefect.settings import get_current_settings

    (home := get_current_settings().home).mkdir(parents=True, exist_ok=True)
    return home / name


def _url_of_up() -> str | None:
    with suppress(FileNotFoundError), _in_home(UP_FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read() or None
    return None


def _known_api_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or _url_of_up()


def _new_password() -> str:
    return f"feedmill:{secrets.token_hex(16)}"


def _password_of_up() -> str:
    """Without one, every user of the machine could read our runs, and have any code run in our name."""
    from prefect.settings import get_current_settings

    if given := (settings := get_current_settings()).api.auth_string or settings.server.api.auth_string:
        return given.get_secret_value()
    (path := _in_home(PASSWORD_FILE)).touch(0o600)
    if not path.read_text().strip():
        path.write_text(_new_password())
    return path.read_text().strip()


def stored_password() -> Path | None:
    """The file with the password that is in use, if it is our own."""
    from prefect.settings import get_current_settings

    secret, path = get_current_settings().api.auth_string, _in_home(PASSWORD_FILE)
    return path if secret and path.exists() and path.read_text().strip() == secret.get_secret_value() else None


@contextmanager
def _alone_at_starting() -> Iterator[None]:
    """Two servers that migrate one new database break it."""
    with _in_home("feedmill-start.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _connected(api_url: str, password: str | None = None) -> AbstractContextManager[None]:
    from feedmill.flows.connection import connected

    return connected(api_url, password or (_password_of_up() if api_url == _url_of_up() else None))


@contextmanager
def running_server() -> Iterator[None]:
    """For work that must outlive this command."""
    if not (api_url := _known_api_url()):
        raise NotReadyError("No Prefect server is running. Start feedmill up, or set PREFECT_API_URL.")
    with _connected(api_url):
        yield


def _wait_for_start(process: subprocess.Popen[bytes], api_url: str) -> None:
    import httpx

    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{api_url}/health", trust_env=False, timeout=1).is_success:
                return
        time.sleep(START_POLL_SECONDS)
    raise NotReadyError(f"The Prefect server did not start. See {_in_home(SERVER_LOG)}.")


def _tell_to_end(server: subprocess.Popen[bytes], owner_pid: int) -> None:
    """Closing its input is not enough while a forked child of ours has that open too."""
    if server.stdin and os.getpid() == owner_pid:
        with suppress(BrokenPipeError):
            os.write(server.stdin.fileno(), b"\n")


@contextmanager
def _started(listener: socket.socket, lifetime: str, password: str) -> Iterator[str]:
    """The server ends when its standard input closes, and so when we do, however that comes about."""
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    defaults = {
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address,  # or any web page could call the API
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    environment = defaults | os.environ | NO_TELEMETRY | {"PREFECT_SERVER_API_AUTH_STRING": password}
    command = [sys.executable, "-m", "feedmill.flows.server_process", str(listener.fileno()), lifetime]
    with ExitStack() as stack:
        with listener, _alone_at_starting(), _in_home(SERVER_LOG).open("wb") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = stack.enter_context(
                subprocess.Popen(
                    command, env=environment, start_new_session=True, pass_fds=[listener.fileno()], **pipes
                )
            )
            stack.callback(_tell_to_end, process, os.getpid())
            _wait_for_start(process, f"{address}/api")
        stack.callback(_send_the_rest)
        yield f"{address}/api"


def _listen_on(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port or -1))
    except (OSError, OverflowError):
        raise ConfigError(f"Port {port} is not free. Set --port, or PREFECT_API_URL to use the server there.") from None


@contextmanager
def lasting_server(port: int) -> Iterator[None]:
    """For `feedmill up`. Other commands find a server that it starts."""
    with ExitStack() as stack:
        if not (api_url := _known_api_url()):
            file = stack.enter_context(_in_home(UP_FILE).open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NotReadyError("Another feedmill up is starting its server. Wait, then start again.") from None
            file.truncate(0)
            api_url = stack.enter_context(_started(_listen_on(port), "lasting", _password_of_up()))
            print(api_url, end="", file=file, flush=True)
        stack.enter_context(_connected(api_url))
        yield


def _send_the_rest() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all()
    APILogWorker.drain_all()


@functools.cache
def _temporary_server() -> tuple[str, str]:
    """Its address and password. It lives as long as this process, which may call many flows."""
    stack, password = ExitStack(), _new_password()
    atexit.register(stack.close)
    return stack.enter_context(_started(socket.create_server(("127.0.0.1", 0)), "temporary", password)), password


def prefect_server() -> AbstractContextManager[None]:
    api_url = _known_api_url()
    with _one_start_at_a_time:
        return _connected(api_url) if api_url else _connected(*_temporary_server())
