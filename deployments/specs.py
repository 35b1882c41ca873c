"""The deployments, in the form of `prefect.yaml`. `feedmill up` serves the same ones."""

from typing import Any

import yaml

from feedmill.core.errors import ConfigError
from feedmill.jobs import JOBS
from feedmill.plans.config import Plan

DEFAULT_NAME = "feedmill"

Spec = dict[str, Any]


def _schedule(plan: Plan, cron: str, slug: str, **parameters: str) -> Spec:
    from prefect.client.schemas.schedules import CronSchedule

    try:
        CronSchedule(cron=cron, timezone=plan.timezone)
    except ValueError:
        raise ConfigError(f'{plan.uri}: "{cron}" is no cron schedule. Write one such as "0 2 * * *".') from None
    return {"cron": cron, "timezone": plan.timezone, "slug": slug} | ({"parameters": parameters} if parameters else {})


def deployment_specs(plan: Plan | None, name: str) -> list[Spec]:
    schedules: dict[str, list[Spec]] = {"nightly": [], "dump": [], "sweep": []}
    if plan:
        schedules["nightly"] = [_schedule(plan, plan.cron, "night")] if plan.cron and plan.jobs else []
        for number, (watch, entry) in enumerate(plan.watch.items(), 1):
            schedules["sweep"].append(_schedule(plan, entry.cron, f"watch-{number}", watch=watch))
    specs: list[Spec] = [{"entrypoint": job.flow_path, "parameters": {}, "schedules": []} for job in JOBS.values()]
    for flow, own in schedules.items():
        parameters = {"plan": plan.uri} if plan else {}
        specs.append({"entrypoint": f"feedmill.flows.plans.{flow}", "parameters": parameters, "schedules": own})
    return [{"name": name} | spec for spec in specs]


def prefect_yaml(plan: Plan | None, name: str, work_pool: str) -> str:
    deployments = [spec | {"work_pool": {"name": work_pool}} for spec in deployment_specs(plan, name)]
    # With no pull step, Prefect would record the folder of the host that deploys.
    pull = [{"prefect.deployments.steps.set_working_directory": {"directory": "."}}]
    header = "# Written by `feedmill deployments`, which also adds a plan's schedules.\n"
    return header + yaml.safe_dump({"pull": pull, "deployments": deployments}, sort_keys=False, allow_unicode=True)
