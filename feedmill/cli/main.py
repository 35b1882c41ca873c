"""The `feedmill` command. It imports only the command that is asked for, so that help comes at once."""

import gc
import importlib
import os
import signal
import sys
import traceback
from typing import NoReturn

from feedmill.cli import terminal
from feedmill.core import process
from feedmill.core.errors import ConfigError, ExitStatus, FeedmillError, describe_fault
from feedmill.core.version import VERSION
from feedmill.jobs import JOBS, TOOLS

# name: (module in this package, summary)
OWN_COMMANDS = {
    "up": ("operations", "serve every job, and a plan's schedules, with Prefect's UI"),
    "nightly": ("operations", "run one night of a plan now"),
    "notify": ("operations", "have a served feedmill check a new embedding dump"),
    "deployments": ("operations", "print a prefect.yaml for a work pool"),
    "inspect": ("examine", "show what an output holds"),
    "verify": ("examine", "check that an output is whole"),
}
COMMANDS = JOBS.entries | TOOLS.entries | OWN_COMMANDS


def _usage() -> str:
    commands = "".join(f"  {name:<13}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return f"usage: feedmill COMMAND ...\n\n{commands}\n`feedmill COMMAND --help` lists a command's options."


def _dispatch(words: list[str]) -> ExitStatus:
    command = words[0] if words else "--help"
    if command in ("-h", "--help", "--version"):
        terminal.say(f"feedmill {VERSION}" if command == "--version" else _usage())
        return ExitStatus.DONE
    if command not in COMMANDS:
        raise ConfigError(f"Unknown command {command}. The commands are {', '.join(COMMANDS)}.")
    if command not in OWN_COMMANDS:
        from feedmill.cli.jobs import run_job, run_tool

        return (run_tool if command in TOOLS.entries else run_job)(command, words[1:])
    module = importlib.import_module(f"feedmill.cli.{COMMANDS[command][0]}")
    return ExitStatus(getattr(module, command)(words[1:]))


def run(words: list[str]) -> ExitStatus:
    try:
        return _dispatch(words)
    except FeedmillError as error:
        status, message = error.exit_status, str(error)
    except KeyboardInterrupt:
        status, message = ExitStatus.INTERRUPTED, "Interrupted. Run again to go on from the finished subsets."
    except BrokenPipeError:
        raise
    except Exception as error:
        traceback.print_exc()
        status, message = ExitStatus.OUR_FAULT, describe_fault(error)
    terminal.tell(f"Error: {message}")
    if "--json" in words:
        from feedmill.core.report.manifest import FORMAT_VERSION

        report = {"job": words[0], "format_version": FORMAT_VERSION, "status": "failed", "error": message}
        terminal.print_json(report | {"exit_status": status})
    return status


def _leave(status: int) -> NoReturn:
    if (connection := sys.modules.get("feedmill.flows.connection")) and connection.outage.since:
        gc.collect()  # which frees the workers' semaphores
        os._exit(status)  # Prefect would try for minutes to send its last events
    gc.freeze()  # or the last collection would walk through everything that was imported
    sys.exit(status)


def main() -> NoReturn:
    process.set_up()
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os._exit(128 + signal.SIGPIPE)
    _leave(status)
