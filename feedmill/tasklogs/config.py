"""The settings of `tasklogs`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from feedmill.core.publish.outputs import Output
from feedmill.core.settings import as_list
from feedmill.profiling.config import ProfileJobConfig


class TasklogsConfig(ProfileJobConfig):
    """Pair the start and end records of an Ascend profiling folder into tasks, a summary and a timeline."""

    streams: Annotated[list[Annotated[int, Field(ge=0, le=65535)]] | None, BeforeValidator(as_list)] = None
    """The streams that the timeline shows. By default all."""

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, "tasklogs", self)
