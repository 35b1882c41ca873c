"""What a job's package tells the rest of feedmill. The command line, plans and deployments know jobs only by this."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import ConfigDict

from feedmill.core import process, storage
from feedmill.core.dry_run import DryRun
from feedmill.core.forms import lay_out_form
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report, Result
from feedmill.core.settings import NOT_IN_KEY, RunSettings, Settings

if TYPE_CHECKING:
    from feedmill.core.work.receipts import Stage


class JobConfig(RunSettings):
    """The keys that every job has."""

    model_config = ConfigDict(json_schema_extra=lay_out_form)

    keep_subsets: Annotated[bool, NOT_IN_KEY] = True
    """Keep finished work for the next run. This can double the storage; without it nothing is reused."""

    @property
    def target(self) -> Output:
        raise NotImplementedError

    def stage(self, name: str, recipe: dict[str, Any] | None = None, folder: str = "subsets") -> "Stage":
        """`name` holds a version, to be raised when a change makes the same input and recipe give other bytes."""
        from feedmill.core.work.receipts import Stage

        folder = storage.join(self.target.work_folder, folder)
        return Stage(folder=folder, recipe={"stage": name, **(recipe or {})}, may_reuse=not self.force)


Config = TypeVar("Config", bound=JobConfig)
ToolConfig = TypeVar("ToolConfig", bound=Settings)


class Job(ABC, Generic[Config]):
    """Parts that are slow to import are named by their paths, or are imported by the methods that use them."""

    config: type[Config]
    flow_path: ClassVar[str]
    report_path: ClassVar[str]
    format_paths: ClassVar[tuple[str, ...]] = ()
    """The `FileFormat`s of its files. Without any, `verify` checks their hashes and `inspect` shows the summary."""
    output_type: ClassVar[type[Output]] = Output
    chosen_by_plans: ClassVar[tuple[str, ...]] = ("output",)
    builds_arrow_arrays: ClassVar[bool] = False

    def flow(self) -> Any:
        return resolve_name(self.flow_path)

    def typed(self, manifest: Report) -> Report:
        model: type[Report] = resolve_name(self.report_path)
        return model(**dict(manifest))

    @abstractmethod
    def dry_run(self, config: Config) -> DryRun:
        """What a run would do. This writes nothing."""

    def prepare_process(self, config: Config) -> None:
        """Called before the flow is imported, and only in a process that runs nothing but this job."""
        if self.builds_arrow_arrays:
            process.keep_arrow_from_pandas()

    def night_keys(self, values: dict[str, Any], name: str, folder: str, shared_folder: str) -> dict[str, str]:
        """The keys that put a planned job's output into a night's `folder`. All its nights lie in `shared_folder`."""
        return {"output": folder}

    def ids_given(self, config: Config, report: Any) -> int:
        """How many ids its nights have given out by the end of this run, if they share any."""
        return 0

    def check_history(self, config: Config, most_ids: int, fullest_night: str, latest_night: str) -> None:
        """Refuse a night if what its nights share is older than these earlier nights' folders show it to have been."""

    def prune_shared(self, shared_folder: str) -> None:
        """Remove what only pruned nights have needed."""


class Tool(ABC, Generic[ToolConfig]):
    """A job's further command that is a plain call: it needs no Prefect and writes nothing."""

    config: type[ToolConfig]
    positional_keys: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def run(self, config: ToolConfig) -> Result: ...
