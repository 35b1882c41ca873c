"""Printing a sequence with its trained tokens set apart: in brackets, and on a terminal in colour too."""

import os
import sys

from feedmill.cli.terminal import harmless, say
from feedmill.core.report.summaries import count
from feedmill.corpus.megatron.display import Run, Shown

GREEN, PLAIN = "\x1b[32m", "\x1b[0m"


def _mark(run: Run) -> str:
    if not run.is_trained:
        return harmless(run.text)
    marked = harmless(f"⟦{run.text}⟧" if run.label is None else f"⟦{run.text} → {run.label}⟧")
    return f"{GREEN}{marked}{PLAIN}" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else marked


def print_sequence(title: str, shown: Shown) -> None:
    trained = "" if shown.trained_tokens is None else f", {shown.trained_tokens:,} ⟦trained⟧"
    say(f"  {title}: {count(shown.tokens, 'token')}{trained}")
    text = "".join(map(_mark, shown.runs)) + (" ..." if shown.is_cut else "")
    print("\n".join(f"  | {line}" for line in text.split("\n")))
