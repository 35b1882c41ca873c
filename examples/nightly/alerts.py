"""Has the Prefect server post to FEEDMILL_ALERT_URL whenever a run fails, crashes or has warnings. Run it once."""

import os
from datetime import timedelta

from prefect.automations import Automation, ChangeFlowRunState, EventTrigger, Posture, SendNotification
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.schemas.objects import StateType

RUNS = {"prefect.resource.id": "prefect.flow-run.*"}

webhook = CustomWebhookNotificationBlock(
    name="feedmill",
    url="{{url}}",
    secrets={"url": os.environ["FEEDMILL_ALERT_URL"]},  # a chat's webhook address is its password
    json_data={"text": "{{body}}"},
)
Automation(
    name="feedmill: tell of failures",
    trigger=EventTrigger(
        expect={f"prefect.flow-run.{state}" for state in ("Failed", "Crashed", "CompletedWithWarnings")}, match=RUNS
    ),
    actions=[
        SendNotification(
            block_document_id=webhook.save("feedmill-alerts", overwrite=True),
            body="{{ flow_run.name }}: {{ flow_run.state.name }}. {{ flow_run.state.message }}",
        )
    ],
).create()

# A run whose host has died would stay Running for ever. A live one sends a heartbeat every three minutes.
Automation(
    name="feedmill: mark silent runs as crashed",
    trigger=EventTrigger(
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        match=RUNS,
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=timedelta(minutes=10),
    ),
    actions=[ChangeFlowRunState(state=StateType.CRASHED, message="It has sent no heartbeat for ten minutes.")],
).create()
