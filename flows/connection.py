"""Talking to a Prefect server that may be busy or gone."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx
from prefect import context
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from feedmill.core.errors import ConfigError, FeedmillError, NotReadyError, first_line

OUTAGE_SECONDS = 60


class ServerDownError(NotReadyError):
    """The Prefect server does not answer, or answers with a failure of its own."""

    @property
    def what(self) -> str:
        """Without the advice."""
        return str(self).rpartition(". ")[0] + "."


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def server_failure(raised: BaseException) -> FeedmillError | None:
    """The error in our words, if it comes from a call to the Prefect server."""
    url = without_credentials(get_current_settings().api.url or "")
    said = f"The Prefect server at {url}"
    # Prefect's check of the server's version wraps a failed request, and raises a bare error on a mismatch.
    is_check = isinstance(raised, RuntimeError) and str(raised).startswith("Failed to reach API")
    error = (raised.__cause__ if is_check else getattr(raised, "http_exc", None)) or raised
    if isinstance(error, RuntimeError) and "incompatible versions" in str(error):
        return ConfigError(f"{said} cannot be used: {first_line(error)}")
    if not (is_check or (isinstance(error, httpx.HTTPError) and _is_call_to(url, error))):
        return None
    if isinstance(error, httpx.HTTPStatusError):
        if (status := error.response.status_code) >= 500 or status in (408, 429):
            return ServerDownError(f"{said} answers {status}. Check its log, and run again.")
        return ConfigError(
            f"{said} answers {status}. Check PREFECT_API_URL, which ends in /api, and PREFECT_API_AUTH_STRING."
        )
    return ServerDownError(
        f"{said} is unreachable ({first_line(error)}). Start it, or correct or unset PREFECT_API_URL."
    )


def _is_call_to(url: str, error: httpx.HTTPError) -> bool:
    try:
        return error.request.url.netloc == httpx.URL(url).netloc
    except RuntimeError:  # it names no request
        return False


@contextmanager
def server_failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explained := server_failure(error):
            raise explained from error
        raise


class Outage:
    """Prefect repeats each call for a minute. Once that has been in vain, later calls get one try each."""

    def __init__(self) -> None:
        self.since: float | None = None

    def before(self, request: httpx.Request) -> None:
        self.since = self.since or time.monotonic()
        if request.extensions.get("was_tried") and time.monotonic() - self.since > OUTAGE_SECONDS:
            raise httpx.RequestError(f"no answer for {OUTAGE_SECONDS} seconds", request=request)
        request.extensions["was_tried"] = True

    def after(self, response: httpx.Response) -> None:
        if response.status_code < 500:
            self.since = None


outage = Outage()


@contextmanager
def _in_every_thread(api_url: str, password: str | None) -> Iterator[None]:
    """The thread that passes on the workers' events has no context, and would start a server of its own for them."""
    before = context.GLOBAL_SETTINGS_CONTEXT
    with temporary_settings({PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: password}):
        context.GLOBAL_SETTINGS_CONTEXT = context.get_settings_context()
        try:
            yield
        finally:
            context.GLOBAL_SETTINGS_CONTEXT = before


@contextmanager
def connected(api_url: str, password: str | None) -> Iterator[None]:
    """A flow takes over this client."""
    outage.since = None
    with ExitStack() as stack:
        if password or get_current_settings().api.url != api_url:
            stack.enter_context(_in_every_thread(api_url, password))
        stack.enter_context(server_failures_explained())
        try:
            client = context.SyncClientContext()
        except httpx.InvalidURL as error:
            raise ConfigError(f"PREFECT_API_URL is no address ({first_line(error)}).") from error
        # Given as settings, they would make each task build a client of its own, which takes 25 ms.
        client.client._client.event_hooks = {"request": [outage.before], "response": [outage.after]}
        stack.enter_context(client)
        yield
