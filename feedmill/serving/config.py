"""The settings of `serving`."""

from feedmill.core.publish.outputs import Output
from feedmill.core.settings import Texts
from feedmill.profiling.config import ProfileJobConfig


class ServingConfig(ProfileJobConfig):
    """Merge the profiles of a vLLM, SGLang or MindIE server into one trace and each request's latencies."""

    request: Texts | None = None
    """The trace shows only these requests, named by any of their ids, and what ran meanwhile without naming one."""
    trace: bool = True
    """Write `chrome_tracing.json`, which takes most of the time and space."""
    skip_unreadable: bool = False
    """Go on without the profiles, or the ends of them, that are damaged or not exported. Requests then lack events."""

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, "serving", self)
