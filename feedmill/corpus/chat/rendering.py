"""Running a chat template as transformers does, without the seconds that importing it takes."""

import datetime
import functools
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from feedmill.core.errors import first_line
from feedmill.core.reading.reasons import RejectError
from feedmill.corpus.chat.messages import Message

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "find", "partition")


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@functools.cache
def _sandbox() -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _tojson
    return sandbox


@functools.lru_cache(8)
def _with_jinja2(source: str) -> Callable[..., str]:
    render: Callable[..., str] = _sandbox().from_string(source).render
    return render


@functools.lru_cache(64)
def _with_minijinja(source: str, thread: int) -> Callable[..., str]:
    """An environment has a lock, which a thread would hold while it waits for the GIL, so each gets its own."""
    from minijinja import Environment

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "debug": False}
    environment = Environment(templates={"chat": source}, filters={"tojson": _tojson}, **options)
    return functools.partial(environment.render_template, "chat")


@dataclass(frozen=True)
class Renderer:
    source: str
    variables: dict[str, Any]

    @classmethod
    def of(cls, template: str, variables: dict[str, Any], date: datetime.date) -> "Renderer":
        functions = {"raise_exception": _raise_exception, "strftime_now": date.strftime}
        # A generation block only marks text, so any block with a scope of its own stands in for it.
        return cls(
            _GENERATION_TAG.sub(r"\1with\2", template), {"tools": None, "documents": None} | functions | variables
        )

    def _context(self, messages: list[Message], tools: Any, prompts: bool) -> dict[str, Any]:
        context = self.variables | {"messages": messages, "add_generation_prompt": prompts}
        return context | {"tools": tools} if tools else context

    def exactly(self, messages: list[Message], tools: Any = None, prompts: bool = False) -> str:
        """With `prompts`, the text ends in the generation prompt."""
        try:
            return _with_jinja2(self.source)(self._context(messages, tools, prompts))
        except Exception as error:  # a template is a program, and can fail in any way
            raise RejectError("template_error", f"the chat template fails on it ({first_line(error)})") from error

    def quickly(self, messages: list[Message], tools: Any = None, prompts: bool = False) -> str:
        """Seven times as fast. It differs from `exactly` in corners, so its text may only confirm another."""
        try:
            return _with_minijinja(self.source, threading.get_ident())(**self._context(messages, tools, prompts))
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException:  # a Rust panic is no Exception
            return self.exactly(messages, tools, prompts)

    def variable_names(self) -> set[str]:
        from jinja2 import nodes

        return {node.name for node in _sandbox().parse(self.source).find_all(nodes.Name)}

    def sought_tags(self) -> set[str]:
        """What the template looks for within a text, such as `</think>` or `/no_think`."""
        from jinja2 import nodes

        tree = _sandbox().parse(self.source)
        sought = [node.expr for node in tree.find_all(nodes.Compare)]
        for call in tree.find_all((nodes.Call, nodes.Filter)):
            if getattr(call, "name", getattr(call.node, "attr", "")) in _SEARCHES:
                sought += call.args[:1]
        texts = (node.value for node in sought if isinstance(node, nodes.Const) and isinstance(node.value, str))
        return {text.strip() for text in texts if re.match(r"[<\[/]\S{2}", text.strip())}
