"""The Prefect server that a command's flow runs on."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from feedmill.errors import ConfigError, NotReadyError, first_line

START_TIMEOUT_SECONDS = 180
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


def prepare_environment() -> None:
    """Call this before Prefect is imported. Workers and the temporary server inherit it."""
    os.environ.update(NO_TELEMETRY)
    # The command prints its own messages; Prefect's log still goes to the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@contextmanager
def _connected(api_url: str) -> Iterator[None]:
    """The flow takes over the client that checks the server."""
    import httpx
    from prefect.context import SyncClientContext

    parts = urlsplit(api_url)
    shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    with ExitStack() as stack:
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
                "Start it, or unset PREFECT_API_URL to use a temporary one."
            ) from error
        yield


@contextmanager
def prefect_server() -> Iterator[None]:
    """Use the server that Prefect's settings name, or else a temporary one for the length of the block."""
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if settings.api.url:
        with _connected(settings.api.url):
            yield
        return

    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.server.api.server import SubprocessASGIServer

    server = SubprocessASGIServer()
    settings.home.mkdir(parents=True, exist_ok=True)
    try:
        with (settings.home / "feedmill-start.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # two servers that migrate one new database break it
            server.start(START_TIMEOUT_SECONDS)
        with temporary_settings({PREFECT_API_URL: server.api_url}):
            yield
    finally:
        EventsWorker.drain_all()
        APILogWorker.drain_all()
        server.stop()
