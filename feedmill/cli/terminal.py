"""What the user sees. Results go to standard output, and all else to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from feedmill.core import progress
from feedmill.core.errors import ExitStatus
from feedmill.core.report.summaries import Summary, shorten

if TYPE_CHECKING:
    from feedmill.core.report.manifest import Result

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MARKED, IN_GREEN = re.compile("⟦[^⟧]*⟧"), "\x1b[32m\\g<0>\x1b[0m"


def harmless(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(*lines: str) -> None:
    for line in lines:
        text = harmless(line)
        print(_MARKED.sub(IN_GREEN, text) if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text)


def tell(line: str) -> None:
    print(harmless(line), file=sys.stderr)


def print_json(values: Any) -> None:
    print(json.dumps(values, indent=1))


def show(summary: Summary) -> None:
    say(*summary.lines)
    for table in (table for table in summary.tables if table.rows):
        rows = [[harmless(shorten(cell)).replace("\n", " ") for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<" * table.text_columns + ">" * (len(widths) - table.text_columns)
        lines = ("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)) for row in rows)
        say("", f"{table.title}:", *(f"  {line}".rstrip() for line in lines))
    if summary.tables:
        say("")


def print_result(result: "Result", as_json: bool, *last_lines: str) -> ExitStatus:
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        show(result.summarize())
        say(*last_lines)
    for warning in result.warning_texts():
        tell(f"Warning: {warning}")
    return result.exit_status()


@contextmanager
def progress_bar() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        line = bar.add_task("Starting", total=None)

        class Bar(progress.Display):
            def begin(self, step: str, total_bytes: int) -> None:
                bar.reset(line, description=step, total=total_bytes or None)

            def advance(self, size_bytes: int) -> None:
                bar.advance(line, size_bytes)

        with progress.shown_on(Bar()):
            yield
