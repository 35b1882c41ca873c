"""`feedmill notify`: a confirmed hand-over of a dump to the deployment `dump`. An event could get lost."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.watching import DEFAULT_OUTPUT, Sighting, config_for
from feedmill.core.errors import FeedmillError, NotReadyError
from feedmill.core.hashing import key_of
from feedmill.core.settings import Location
from feedmill.flows.server import running_server
from feedmill.plans.config import Plan


class NotifyConfig(CheckpointConfig):
    """Have a served feedmill check a dump. Keys that are given here win over those of the plan's watch."""

    output: Location = DEFAULT_OUTPUT
    """The folder that gets a folder for each result. By default the watch's, or else one where `feedmill up` runs."""


@dataclass(frozen=True)
class Notified:
    flow_run_id: str
    state: str


def _look(parameters: dict[str, Any], plan: str | None) -> tuple[str | None, bool]:
    """The dump's identity, and whether it has a result, as far as this host can see them."""
    try:
        loaded = Plan.load(plan) if plan else None
    except FeedmillError:
        return None, False
    config = config_for(parameters["path"], parameters["step"], loaded, parameters["settings"])
    with suppress(FeedmillError):
        sighting = Sighting.now(config)
        return sighting.identity, bool(sighting.result())
    return None, False


def notify(config: NotifyConfig, name: str) -> Notified:
    """The same notice gives the same run, unless that has ended and left no result."""
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"test", "step"})
    parameters = {"path": config.test, "step": config.step, "settings": settings}
    with running_server(), get_client(sync_client=True) as client:
        try:
            deployment = client.read_deployment_by_name(f"dump/{name}")
            identity, has_result = _look(parameters, deployment.parameters.get("plan"))
            key = uuid.uuid4().hex if settings.get("force") else key_of(parameters, identity, name)
            # If an answer is lost and the request repeated, the run that we have made may have ended by then.
            ours = {"notice": uuid.uuid4().hex}
            while True:
                run = client.create_flow_run_from_deployment(
                    deployment.id, parameters=parameters, idempotency_key=key, context=ours
                )
                if run.context == ours or not (run.state and run.state.is_final()) or has_result:
                    return Notified(str(run.id), str(run.state_name))
                key = key_of(str(run.id))
        except ObjectNotFound:
            raise NotReadyError(
                f"The server has no deployment dump/{name}. Start feedmill up, or set --name."
            ) from None
