"""`feedmill up`: a server, the deployments, and a runner that serves them."""

import asyncio
import signal
from collections.abc import Callable
from pkgutil import resolve_name
from typing import cast
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from feedmill.core.errors import NotReadyError, first_line
from feedmill.deployments.specs import Spec
from feedmill.flows.connection import without_credentials
from feedmill.flows.exit_with_parent import runs_leashed
from feedmill.flows.server import lasting_server

POLL_SECONDS = 3


def _register(spec: Spec, runner: Runner) -> None:
    schedules = [Cron(each["cron"], **{key: each[key] for key in each if key != "cron"}) for each in spec["schedules"]]
    deployment = resolve_name(spec["entrypoint"]).to_deployment(
        spec["name"], parameters=spec["parameters"], schedules=schedules, entrypoint_type=EntrypointType.MODULE_PATH
    )
    deployment_id, client = cast(UUID, runner.add_deployment(deployment)), get_client(sync_client=True)
    # Prefect replaces a deployment's schedules only if there are new ones.
    for stale in () if schedules else client.read_deployment_schedules(deployment_id):
        client.delete_deployment_schedule(deployment_id, stale.id)


def serve(specs: list[Spec], port: int, announce: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM, which cancel the runs under way. `announce` gets the UI's address."""
    with lasting_server(port), runs_leashed():
        # Schedules stay on, so that a night which falls into a restart runs late and is not lost.
        runner = Runner("feedmill", query_seconds=POLL_SECONDS, prefetch_seconds=0, pause_on_shutdown=False)
        for spec in specs:
            _register(spec, runner)
        signal.signal(signal.SIGINT, runner.handle_sigterm)
        announce(without_credentials(str(get_current_settings().api.url)).removesuffix("/").removesuffix("/api"))
        try:
            asyncio.run(runner.start())
        except (ExceptionGroup, RuntimeError, httpx.HTTPError) as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            raise NotReadyError(
                f"Serving has stopped ({first_line(cause)}). Check the server, and start again."
            ) from error
