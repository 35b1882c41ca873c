"""The settings that the two jobs for profiles share."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from feedmill.core.job import JobConfig
from feedmill.core.settings import NOT_IN_KEY, Location, Ratio

Milliseconds = Annotated[float, Field(ge=0, le=10**12)]


class ProfileJobConfig(JobConfig):
    main_keys = ("input", "output")

    input: Annotated[Location, NOT_IN_KEY]
    """A folder that is searched to any depth. Nothing in it is changed."""
    output: Annotated[Location, NOT_IN_KEY]
    """The folder that gets the results."""
    baseline: Annotated[Location | None, NOT_IN_KEY] = None
    """The output folder of an earlier run, or a plan's `latest`. The summary then shows what got slower."""
    max_slowdown: Annotated[Annotated[Ratio, Field(gt=0)] | None, NOT_IN_KEY] = None
    """Fail if something is slower than in `baseline` by more than this share, such as `0.1`, and beyond noise."""
    from_ms: Milliseconds | None = None
    """The trace leaves out what has ended before this time, counted from its first event. Tables keep everything."""
    to_ms: Milliseconds | None = None
    """The trace leaves out what starts after this time."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.to_ms is not None and self.to_ms < (self.from_ms or 0):
            raise ValueError("to_ms lies before from_ms. Swap them.")
        if self.max_slowdown and not self.baseline:
            raise ValueError("max_slowdown needs a baseline. Name an earlier run's output.")
        return self

    def in_window(self, starts_ns: Any, ends_ns: Any, first_ns: int) -> Any:
        """Which of these spans the trace shows."""
        is_shown = ends_ns - first_ns >= round((self.from_ms or 0) * 10**6)
        return is_shown if self.to_ms is None else is_shown & (starts_ns - first_ns <= round(self.to_ms * 10**6))
