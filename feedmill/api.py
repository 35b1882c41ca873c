"""The functions of the package `feedmill`, which the command line calls too."""

import os
from pkgutil import resolve_name
from typing import Any

from feedmill.core import examining
from feedmill.core.dry_run import DryRun
from feedmill.core.errors import ConfigError
from feedmill.core.job import JobConfig
from feedmill.core.settings import Settings, nearest
from feedmill.jobs import JOBS, TOOLS

Path = str | os.PathLike[str]


def _config(model: type[Settings], config: object, keys: dict[str, Any]) -> Any:
    if config is None:
        return model.parse(keys)
    if not isinstance(config, model):
        raise ConfigError(f"Give a {model.__name__}, or its keys as keyword arguments, not a {type(config).__name__}.")
    return config.model_copy(update=keys)


def _job_config(job: str, config: JobConfig | None, keys: dict[str, Any]) -> Any:
    if job not in JOBS:
        raise ConfigError(f"There is no job {job}. The jobs are {', '.join(JOBS)}.{nearest(str(job), list(JOBS))}")
    return _config(JOBS[job].config, config, keys)


def run(job: str, config: JobConfig | None = None, **keys: Any) -> Any:
    """Run a job's flow, and return its report. Within your own flow it is a subflow. Keys win over the config."""
    config = _job_config(job, config, keys)
    return JOBS[job].flow()(config)


def dry_run(job: str, config: JobConfig | None = None, **keys: Any) -> DryRun:
    """What `run` would reuse and rebuild. It writes nothing, and needs no Prefect server."""
    config = _job_config(job, config, keys)
    return JOBS[job].dry_run(config).model_copy(update={"job": job})


def diff(test: Path | Settings, golden: Path | None = None, **keys: Any) -> Any:
    """Check a dump's health, or compare it with a golden one. A bad verdict is returned, not raised."""
    config, keys = (test, keys) if isinstance(test, Settings) else (None, keys | {"test": test})
    return TOOLS["diff"].run(_config(TOOLS["diff"].config, config, keys | ({"golden": golden} if golden else {})))


def _formats() -> list[examining.FileFormat]:
    return [resolve_name(path)() for job in JOBS.values() for path in job.format_paths]


def inspect(path: Path, *, samples: int = 3, tokenizer: str | None = None) -> examining.Inspection:
    """The counts and first samples of an output, or of files that another tool wrote in one of its formats."""
    for inspection in filter(None, (kind.inspect_alone(os.fspath(path)) for kind in _formats())):
        return inspection
    target = examining.find_target(os.fspath(path), _formats(), tokenizer)
    return examining.inspect(target, samples, lambda manifest: JOBS[manifest.job].typed(manifest))


def verify(path: Path, *, against: Path | None = None, tokenizer: str | None = None) -> examining.Verification:
    """Check that an output is whole, and the same as `against`. Damage is returned in `problems`, not raised."""
    target = examining.find_target(os.fspath(path), _formats(), tokenizer)
    return examining.verify(target, os.fspath(against) if against else None)
