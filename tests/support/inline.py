"""The real flows and tasks, with Prefect's engine taken out: no server, no retries, and one task after another."""

from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock
from uuid import uuid4

_is_inline = ContextVar("is_inline", default=False)


def _finished(task, *arguments, return_state=True, **keywords):
    from prefect.client.schemas.objects import State

    result = task.fn(*arguments, **keywords)
    return SimpleNamespace(result=lambda: result.data if isinstance(result, State) else result)


def _submit(task, parameters):
    return SimpleNamespace(result=lambda: _finished(task, **parameters).result())


def _divert(owner, name, inline):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: (inline if _is_inline.get() else real)(*arguments, **keywords))


@cache
def _install():
    from prefect import Flow, Task

    from feedmill.flows import defining, running, showing
    from feedmill.tasks import announcing

    def current():
        return Mock(), SimpleNamespace(id=uuid4(), run_count=1, deployment_id=None)

    _divert(Flow, "__call__", lambda flow, *arguments, return_state, **keywords: flow.fn(*arguments, **keywords))
    _divert(Task, "__call__", _finished)
    _divert(defining, "prefect_server", nullcontext)
    _divert(running, "_make_runner", lambda _: nullcontext(SimpleNamespace(submit=_submit)))
    _divert(running, "_settings_for", nullcontext)
    _divert(showing, "_current", current)
    _divert(announcing, "emit_event", Mock())


def run_inline(flow, *arguments):
    _install()
    token = _is_inline.set(True)
    try:
        return flow(*arguments)
    finally:
        _is_inline.reset(token)


def run_job(name, **settings):
    import feedmill

    return run_inline(lambda: feedmill.run(name, **settings))
