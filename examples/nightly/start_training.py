"""Has the Prefect server start a deployment of yours, with the parameter `data`, for each new output. Run it once.

python start_training.py train/ranker 's3://bucket/prepared/clicks/*'
"""

import sys

from prefect.automations import Automation, EventTrigger, RunDeployment
from prefect.client.orchestration import get_client

deployment, outputs = sys.argv[1:]
Automation(
    name=f"feedmill: start {deployment}",
    trigger=EventTrigger(expect={"prefect.asset.materialization.succeeded"}, match={"prefect.resource.id": outputs}),
    actions=[
        RunDeployment(
            deployment_id=get_client(sync_client=True).read_deployment_by_name(deployment).id,
            parameters={"data": "{{ event.payload.path }}"},
        )
    ],
).create()
