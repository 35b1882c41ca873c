"""The `feedmill` command. It imports only the command that is asked for, so that help comes at once."""

import importlib
import os
import signal
import sys
import traceback
from typing import NoReturn

from feedmill import __version__
from feedmill.cli import process, terminal
from feedmill.core.errors import ConfigError, ExitStatus, FeedmillError, describe_fault

# name: (module in this package, summary)
COMMANDS = {
    "tokenize": ("corpus", "turn a corpus into Megatron .bin/.idx datasets"),
    "merge": ("corpus", "join existing Megatron datasets"),
    "preview": ("corpus", "show a tokenize config's first rows as the model will see them"),
    "records": ("records", "turn tables into a feature map and TFRecords"),
    "recipe": ("records", "draft a recipe for a table"),
    "checkpoint": ("checkpoints", "wait for an embedding dump, then check or compare it"),
    "diff": ("checkpoints", "check or compare embedding dumps at once, without Prefect"),
    "tasklogs": ("profiles", "match an NPU's task logs into tasks, a summary and a timeline"),
    "serving": ("profiles", "merge an LLM server's profiles into a trace and request latencies"),
    "up": ("operations", "serve every job, and a plan's schedules, with Prefect's UI"),
    "nightly": ("operations", "run one night of a plan now"),
    "notify": ("operations", "have a served feedmill check a new embedding dump"),
    "deployments": ("operations", "print a prefect.yaml for a work pool"),
    "inspect": ("examine", "show what an output holds"),
    "verify": ("examine", "check that an output is whole"),
}


def _usage() -> str:
    commands = "".join(f"  {name:<13}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return f"usage: feedmill COMMAND ...\n\n{commands}\n`feedmill COMMAND --help` lists a command's options."


def _dispatch(words: list[str]) -> ExitStatus:
    command = words[0] if words else "--help"
    if command in ("-h", "--help", "--version"):
        terminal.say(f"feedmill {__version__}" if command == "--version" else _usage())
        return ExitStatus.DONE
    if command not in COMMANDS:
        raise ConfigError(f"Unknown command {command}. The commands are {', '.join(COMMANDS)}.")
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


def main() -> NoReturn:
    process.set_up()
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os._exit(128 + signal.SIGPIPE)
    process.leave(status)
