"""The one list of jobs, and of their further commands. Nothing of one is imported until it is asked for."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from feedmill.core.job import Job, Tool

Command = TypeVar("Command")


class _Registry(Mapping[str, Command]):
    def __init__(self, **entries: tuple[str, str]) -> None:
        """For each command, its class within `feedmill` and its line in the help."""
        self.entries = entries

    def __getitem__(self, name: str) -> Command:
        command: Command = resolve_name(f"feedmill.{self.entries[name][0]}")()
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


JOBS: "_Registry[Job[Any]]" = _Registry(
    tokenize=("corpus.job:Tokenize", "turn text, instructions or chats into a trainer's datasets"),
    merge=("corpus.job:Merge", "join existing Megatron datasets"),
    records=("records.job:Records", "turn tables into a feature map and TFRecords"),
    checkpoint=("checkpoints.job:Checkpoint", "wait for an embedding dump, then check or compare it"),
    tasklogs=("tasklogs.job:Tasklogs", "match an NPU's task logs into tasks, a summary and a timeline"),
    serving=("serving.job:Serving", "merge an LLM server's profiles into a trace and request latencies"),
)
TOOLS: "_Registry[Tool[Any]]" = _Registry(
    preview=("corpus.job:Preview", "show a tokenize config's first rows as the model will see them"),
    recipe=("records.job:DraftRecipe", "draft a recipe for a table"),
    diff=("checkpoints.job:Diff", "check or compare embedding dumps at once, without Prefect"),
)
WATCHED_JOB = "checkpoint"
"""What a plan's watches run."""
