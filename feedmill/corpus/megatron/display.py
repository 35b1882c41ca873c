"""A sequence as text, in runs that are trained or not."""

from collections.abc import Callable, Sequence
from itertools import groupby

from feedmill.core.report.summaries import count
from feedmill.core.settings import Model
from feedmill.corpus.megatron.names import IGNORED

Decode = Callable[[list[int]], str]


class Run(Model):
    text: str
    is_trained: bool = False
    label: str | None = None
    """What is trained here, where that is not the text itself."""


class Shown(Model):
    dataset: str
    tokens: int
    trained_tokens: int | None
    """None where there are no labels."""
    text: str
    runs: list[Run]
    is_cut: bool

    def lines(self, title: str) -> list[str]:
        """With the trained tokens in brackets."""
        trained = "" if self.trained_tokens is None else f", {self.trained_tokens:,} ⟦trained⟧"
        marked = (
            f"⟦{run.text}{f' → {run.label}' * (run.label is not None)}⟧" if run.is_trained else run.text
            for run in self.runs
        )
        text = "".join(marked) + " ..." * self.is_cut
        return [f"  {title}: {count(self.tokens, 'token')}{trained}", "  | " + text.replace("\n", "\n  | ")]


def as_numbers(ids: list[int]) -> str:
    """The `Decode` for when there is no tokenizer."""
    return "".join(f"{token} " for token in ids)


def show(
    dataset: str, ids: Sequence[int], labels: Sequence[int] | None, decode: Decode, most: int | None = None
) -> Shown:
    shown = list(ids[:most])
    kinds = [
        "untrained" if label == IGNORED else "trained" if label == token else "other label"
        for token, label in zip(shown, labels or [IGNORED] * len(shown), strict=False)
    ]
    runs, start, before = [], 0, ""
    for kind, members in groupby(kinds):
        end = start + len(list(members))
        # Some tokenizers drop a blank from the start of whatever they decode, so the context is decoded along.
        through = decode(shown[:end])
        text = through[len(before) :] if through.startswith(before) else decode(shown[start:end])
        label = decode(list(labels[start:end])) if labels and kind == "other label" else None
        runs.append(Run(text=text, is_trained=kind != "untrained", label=label))
        start, before = end, through
    trained = None if labels is None else sum(label != IGNORED for label in labels)
    return Shown(
        dataset=dataset, tokens=len(ids), trained_tokens=trained, text=before, runs=runs, is_cut=len(shown) < len(ids)
    )
