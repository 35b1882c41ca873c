"""The Prefect server that a command uses: the configured one, else that of `feedmill up`, else one of its own."""

import fcntl
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from feedmill.errors import ConfigError, NotReadyError, first_line

START_TIMEOUT_SECONDS, START_POLL_SECONDS = 180, 0.2
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
UP_FILE, SERVER_LOG = "feedmill-up", "feedmill-server.log"
"""In Prefect's home. `feedmill up` keeps the first locked while it lives, with its server's address in it."""
PASSWORD_FILE = "feedmill-password"
"""There too, and for its owner's eyes only. It is for a server of `feedmill up` that was given no other."""


def prepare_environment() -> None:
    """Call this before Prefect is imported. Workers and the temporary server inherit it."""
    os.environ.update(NO_TELEMETRY)
    # The command prints its own messages; Prefect's log still goes to the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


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


@contextmanager
def _in_every_thread(api_url: str, password: str | None) -> Iterator[None]:
    """The thread that passes on the workers' events has no context, and would start a server of its own for them."""
    from prefect import context
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    before = context.GLOBAL_SETTINGS_CONTEXT
    with temporary_settings({PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: password}):
        context.GLOBAL_SETTINGS_CONTEXT = context.get_settings_context()
        try:
            yield
        finally:
            context.GLOBAL_SETTINGS_CONTEXT = before


@contextmanager
def _connected(api_url: str, password: str | None = None) -> Iterator[None]:
    """The flow takes over the client that checks the server."""
    import httpx
    from prefect.context import SyncClientContext
    from prefect.settings import get_current_settings

    shown = without_credentials(api_url)
    with ExitStack() as stack:
        password = password or (_password_of_up() if api_url == _url_of_up() else None)
        if password or get_current_settings().api.url != api_url:
            stack.enter_context(_in_every_thread(api_url, password))
        try:
            stack.enter_context(SyncClientContext.get_or_create()).client.api_version()
        except (httpx.HTTPError, httpx.InvalidURL, RuntimeError) as raised:
            # Prefect's version check wraps a failed request in a RuntimeError, and raises a bare one on a mismatch.
            error = raised.__cause__ if isinstance(raised, RuntimeError) else raised
            if error is None:
                raise ConfigError(f"The Prefect server at {shown} cannot be used: {first_line(raised)}") from raised
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code < 500:
                raise ConfigError(
                    f"The Prefect server at {shown} answers {error.response.status_code}. "
                    "Check PREFECT_API_URL, which ends in /api, and PREFECT_API_AUTH_STRING."
                ) from error
            raise NotReadyError(
                f"The Prefect server at {shown} is unreachable ({first_line(error)}). "
                "Start it, or correct or unset PREFECT_API_URL."
            ) from error
        yield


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


@contextmanager
def _started(command: list[str], port: int, password: str, log: IO[bytes], *shared_fds: int) -> Iterator[str]:
    """`command` ends when its standard input closes, and so when we do, however that comes about."""
    address = f"http://127.0.0.1:{port}"
    defaults = {
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address,  # or any web page could call the API
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    environment = defaults | os.environ | {"PREFECT_SERVER_API_AUTH_STRING": password}
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": shared_fds}
    with ExitStack() as stack:
        with _alone_at_starting():
            process = stack.enter_context(subprocess.Popen(command, env=environment, start_new_session=True, **options))
            _wait_for_start(process, f"{address}/api")
        try:
            yield f"{address}/api"
        finally:
            _send_the_rest()


def _lasting_command(port: int) -> list[str]:
    try:
        socket.create_server(("127.0.0.1", port or -1)).close()
    except (OSError, OverflowError):
        raise ConfigError(f"Port {port} is not free. Set --port, or PREFECT_API_URL to use the server there.") from None
    server = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    return [sys.executable, "-m", "feedmill.deployments.leash", *server]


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
            log = stack.enter_context(_in_home(SERVER_LOG).open("wb"))
            api_url = stack.enter_context(_started(_lasting_command(port), port, _password_of_up(), log))
            print(api_url, end="", file=file, flush=True)
        stack.enter_context(_connected(api_url))
        yield


def _send_the_rest() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all()
    APILogWorker.drain_all()


@contextmanager
def prefect_server() -> Iterator[None]:
    """Without a running server, a temporary one for the length of the block."""
    if api_url := _known_api_url():
        with _connected(api_url):
            yield
        return

    with socket.create_server(("127.0.0.1", 0)) as listener, _in_home(SERVER_LOG).open("wb") as log:
        command = [sys.executable, "-m", "feedmill.deployments.temporary", str(listener.fileno())]
        port, password = listener.getsockname()[1], _new_password()
        with _started(command, port, password, log, listener.fileno()) as api_url, _connected(api_url, password):
            listener.close()
            yield
