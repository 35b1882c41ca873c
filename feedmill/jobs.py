"""The jobs by name. A job's code is imported only when it is asked for."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from feedmill.core import storage
from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import Summary
from feedmill.core.settings import JobConfig


@dataclass(frozen=True)
class Job:
    name: str
    package: str
    summarizer: str = "summarize"

    @property
    def config(self) -> type[JobConfig]:
        model: type[JobConfig] = resolve_name(f"feedmill.{self.package}.config:{self.name.title()}Config")
        return model

    @property
    def flow_path(self) -> str:
        return f"feedmill.flows.{self.package}.{self.name}"

    def output_settings(self, folder: str, name: str) -> dict[str, str]:
        """The keys that put the job's output into `folder`. Datasets get `name` as their prefix."""
        is_prefixed = "output_prefix" in self.config.model_fields
        return {"output_prefix": storage.join(folder, name)} if is_prefixed else {"output": folder}

    def flow(self) -> Any:
        return resolve_name(self.flow_path)

    def summarize(self, report: Report) -> Summary:
        """Also of a report that was read as a plain manifest."""
        model = resolve_name(f"feedmill.{self.package}.report:{self.name.title()}Report")
        own = report if isinstance(report, model) else model.model_validate(report.model_dump())
        summary: Summary = resolve_name(f"feedmill.{self.package}.report:{self.summarizer}")(own)
        return summary


JOBS = {
    job.name: job
    for job in (
        Job("tokenize", "corpus"),
        Job("merge", "corpus", "summarize_merge"),
        Job("records", "records"),
        Job("checkpoint", "checkpoints"),
        Job("tasklogs", "tasklogs"),
        Job("serving", "serving"),
    )
}
