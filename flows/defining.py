"""What makes a function one of our flows: its server, the checking of its parameters, and how its run ends."""

import functools
import inspect
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Completed, Failed
from pydantic import TypeAdapter, ValidationError

from feedmill.core import storage
from feedmill.core.errors import ConfigError, FeedmillError, describe_fault
from feedmill.core.job import JobConfig
from feedmill.core.report.manifest import FailedRunError
from feedmill.core.report.pages import storable
from feedmill.core.report.summaries import Summary
from feedmill.core.wrong_values import describe_invalid
from feedmill.flows import showing
from feedmill.flows.connection import ServerDownError, server_failures_explained
from feedmill.flows.exit_with_parent import stop_when_up_ends
from feedmill.flows.running import cluster_for
from feedmill.flows.server import prefect_server
from feedmill.tasks import without_telemetry
from feedmill.tasks.common import log

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

WITH_WARNINGS = "CompletedWithWarnings"
# Prefect refuses a run whose parameters take more than 512 KiB.
MOST_PARAMETER_BYTES, MOST_VALUE_BYTES = 400_000, 4000


@dataclass
class _Outcome:
    """What a flow's function did, whether or not the server has heard of it."""

    has_ended: bool = False
    result: Any = None
    error: FeedmillError | None = None


_outcome: ContextVar[_Outcome] = ContextVar("outcome")


def _abridged(value: Any) -> Any:
    if len(json.dumps(value)) <= MOST_VALUE_BYTES:
        return value
    if isinstance(value, dict):
        shorter = {key: _abridged(each) for key, each in value.items()}
        if len(json.dumps(shorter)) <= MOST_PARAMETER_BYTES:
            return shorter
    return f"{json.dumps(value):.200}… ({len(value):,} in all; the manifest has them)"


class _Flow(Flow[Parameters, Result]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the UI shows of a call. The run itself gets the real ones."""
        shown = super().serialize_parameters(parameters)
        fits = len(json.dumps(shown)) <= MOST_PARAMETER_BYTES
        return {name: value if fits else _abridged(value) for name, value in shown.items()}

    def with_options(self, **options: Any) -> Flow[Parameters, Result]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)
        return copy

    def __call__(self, *arguments: Any, return_state: bool = False, **keywords: Any) -> Any:  # type: ignore[override]
        is_nested, token = FlowRunContext.get() or TaskRunContext.get(), _outcome.set(outcome := _Outcome())
        try:
            with without_telemetry(), server_failures_explained() if is_nested else prefect_server():
                state = cast(Any, super()).__call__(*arguments, return_state=True, **keywords)
        except ServerDownError as error:
            if return_state or not outcome.has_ended:
                raise
            if not (is_nested or outcome.error):
                log.warning("Warning: The work is done, but its run is not recorded as ended. %s", error.what)
        finally:
            _outcome.reset(token)
        if return_state:
            return state
        if outcome.error:
            raise outcome.error
        return outcome.result if outcome.has_ended else state.result()


def _checked(name: str, kind: Any, value: Any) -> Any:
    if isinstance(value, JobConfig) and isinstance(value, kind):
        return value
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(describe_invalid(error, () if name == "config" else (name,))) from None


def _run(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Parameters are checked here and not by Prefect, so that a mistake in them gets our words and a summary."""
    kinds = inspect.get_annotations(function)
    try:
        with server_failures_explained():
            showing.clear_earlier_try()
            return function(**{name: _checked(name, kinds[name], value) for name, value in values.items()})
    except FeedmillError as error:
        if not isinstance(error, FailedRunError):
            showing.show(Summary([f"Failed: {error}"]))
        raise
    except Exception as error:
        showing.show(Summary([f"Failed: {describe_fault(error)}"]))
        raise
    except BaseException:
        showing.show(Summary(["Cancelled or stopped before its end. Run it again to go on from the finished work."]))
        raise


def _end_state(function: Callable[..., Any], values: dict[str, Any]) -> State[Any]:
    stop_when_up_ends()
    outcome = _outcome.get(_Outcome())
    outcome.has_ended, outcome.error = False, None  # Prefect may be trying again
    try:
        result = _run(function, values)
    except FeedmillError as error:
        outcome.has_ended, outcome.error = True, error
        return Failed(message=storable(str(error)), data=error)
    outcome.has_ended, outcome.result = True, result
    if hasattr(result, "warning_texts") and (warnings := result.warning_texts()):
        return Completed(name=WITH_WARNINGS, message=storable(" ".join(warnings)[:MOST_VALUE_BYTES]), data=result)
    return Completed(data=result)


def shown_flow(function: Callable[Parameters, Result]) -> Flow[Parameters, Result]:
    """A flow whose every run ends with one summary. The function shows that of a run which reaches its end."""

    @functools.wraps(function)
    def in_a_state(*arguments: Any, **keywords: Any) -> State[Any]:  # Prefect pickles this, with all that it names
        return _end_state(function, inspect.signature(function).bind(*arguments, **keywords).arguments)

    with without_telemetry():
        return _Flow(cast(Any, in_a_state), function.__name__, persist_result=False, validate_parameters=False)


def job_flow(function: Callable[Parameters, Result]) -> Flow[Parameters, Result]:
    """A flow with one parameter, `config`. Its runs are named after their output."""
    job = function.__name__

    @functools.wraps(function)
    def named(config: JobConfig) -> Result:
        place = config.target.place
        showing.name_run(f"{job} {storage.name(storage.parent(place))}/{storage.name(place)}")
        with cluster_for(config), showing.progress_shown():
            return cast(Callable[[JobConfig], Result], function)(config)

    return shown_flow(cast(Callable[Parameters, Result], named))
