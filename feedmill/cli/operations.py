"""The commands for running unattended: `up`, `nightly`, `notify` and `deployments`."""

import argparse
import datetime
import os
import sys
from dataclasses import asdict
from typing import Any

import yaml

from feedmill.cli import terminal
from feedmill.cli.jobs import run_flow
from feedmill.cli.options import Parser, parse_config, whole_number
from feedmill.core.errors import ConfigError, ExitStatus
from feedmill.core.process import prepare_for_prefect
from feedmill.deployments.specs import DEFAULT_NAME, deployment_specs, prefect_yaml
from feedmill.plans.config import Plan
from feedmill.plans.history import Nights
from feedmill.plans.run_night import chosen_jobs

NAME_FLAG: dict[str, Any] = {
    "default": DEFAULT_NAME,
    "help": "the deployments' name; each plan on a server needs its own",
}


def _parse_with_plan(parser: Parser, words: list[str]) -> tuple[Plan | None, argparse.Namespace]:
    parser.add_argument("plan", nargs="?", metavar="PLAN.yaml", help="a plan, whose schedules and watches are added")
    parser.add_argument("--name", **NAME_FLAG)
    arguments = parser.parse_args(words)
    if not arguments.name or set(arguments.name) & set("/%&<>"):
        raise ConfigError("--name must not be empty or hold any of / % & < >.")
    return Plan.load(arguments.plan) if arguments.plan else None, arguments


def up(words: list[str]) -> ExitStatus:
    parser = Parser("up", "Start a Prefect server, or use the configured one, and serve a deployment of every flow.")
    parser.add_argument(
        "--port", type=whole_number, default=4200, help="the port of the server that it starts (default: 4200)"
    )
    plan, arguments = _parse_with_plan(parser, words)
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "INFO")
    prepare_for_prefect()
    specs = deployment_specs(plan, arguments.name)
    from feedmill.deployments.up import serve
    from feedmill.flows.server import stored_password

    def announce(address: str) -> None:
        password = stored_password()
        if arguments.json:
            terminal.print_json({"status": "ok", "ui": address, "password_file": password and str(password)})
        else:
            for spec, schedule in ((each, schedule) for each in specs for schedule in each["schedules"]):
                what = " ".join([spec["entrypoint"].rpartition(".")[2], *schedule.get("parameters", {}).values()])
                terminal.say(f"Scheduled {what}: {schedule['cron']} ({schedule['timezone']})")
            if password:
                terminal.say(f"The UI asks for the text in {password}.")
            terminal.say(f"The UI is at {address} until you press Ctrl-C.")
        sys.stdout.flush()

    serve(specs, arguments.port, announce)
    return ExitStatus.DONE


def deployments(words: list[str]) -> ExitStatus:
    parser = Parser("deployments", "Print the deployments of `feedmill up` as a prefect.yaml for a work pool.")
    parser.add_argument("--work-pool", default="feedmill", help="its name (default: feedmill)")
    plan, arguments = _parse_with_plan(parser, words)
    prepare_for_prefect()
    print(prefect_yaml(plan, arguments.name, arguments.work_pool), end="")
    return ExitStatus.DONE


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2026-01-31") from None


def _print_night_ahead(plan: Plan, date: datetime.date, names: list[str], as_json: bool) -> None:
    folders, jobs = {name: Nights(plan.folder_of(name)).new_folder(date) for name in plan.jobs}, {}
    for name in plan.jobs.keys() - names:
        folders[name] = Nights(plan.folder_of(name)).good_folder(date) or folders[name]
    for name in names:
        config = plan.job_config(name, date, folders[name], {need: folders[need] for need in plan.jobs[name].needs})
        jobs[name] = {
            "wait_for": plan.markers(name, date),
            "config": config.model_dump(mode="json", exclude_defaults=True),
        }
    if as_json:
        terminal.print_json({"job": "nightly", "status": "dry_run", "date": str(date), "jobs": jobs})
    else:
        terminal.say(yaml.safe_dump({"date": date, "jobs": jobs}, allow_unicode=True, sort_keys=False))


def nightly(words: list[str]) -> ExitStatus:
    parser = Parser("nightly", "Run a plan's jobs for one night, each into a new folder.")
    parser.add_argument("plan", metavar="PLAN.yaml", help="the plan, which lists the jobs")
    parser.add_argument("--date", type=_date, help="the night to make (default: today, in the plan's time zone)")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="run only these jobs")
    parser.add_argument("--dry-run", action="store_true", help="show each job's keys for that night, and write nothing")
    arguments = parser.parse_args(words)
    plan = Plan.load(arguments.plan)
    names = chosen_jobs(plan, date := arguments.date or plan.date_at(), arguments.only)
    if arguments.dry_run:
        _print_night_ahead(plan, date, names, arguments.json)
        return ExitStatus.DONE
    return run_flow("feedmill.flows.plans.nightly", plan.uri, date, arguments.only, as_json=arguments.json)


def notify(words: list[str]) -> ExitStatus:
    prepare_for_prefect()
    from feedmill.deployments import notifying

    model = notifying.NotifyConfig
    config, arguments = parse_config("notify", model, words, {"--name": NAME_FLAG}, (model.input_key,))
    run = notifying.notify(config, arguments.name)
    if arguments.json:
        terminal.print_json({"job": "notify", "status": "ok"} | asdict(run))
    else:
        terminal.say(f"Flow run {run.flow_run_id} is {run.state}.")
    return ExitStatus.DONE
