"""The user's own functions from a record to a record or None.

A module travels to the workers as its source, so no process runs an older one that it has imported before.
"""

import functools
import importlib.util
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from feedmill.core import storage
from feedmill.core.errors import ConfigError, first_line
from feedmill.core.hashing import key_of

_STEP = re.compile(r"(?:(.*)/)?([\w.-]+?)(?:\.py)?:(\w+)")
_loading = threading.RLock()


def _file_of(folder: str, module: str) -> str:
    return storage.join(folder, module.replace(".", "/") + ".py")


def locate_step(text: str) -> str:
    """With its folder in front, unless it is an installed module."""
    if not (parts := _STEP.fullmatch(text)):
        raise ValueError(f"write {text} as module:function, or as folder/file.py:function")
    folder, module, function = parts.groups()
    is_in_folder = folder is not None or storage.stat(_file_of(storage.absolute("."), module))
    return f"{storage.absolute(folder or '.')}/{module}:{function}" if is_in_folder else text


@functools.lru_cache(32)
def _run_module(folder: str | None, name: str, file: str, source: bytes) -> ModuleType:
    if folder and storage.is_local(folder) and folder not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    own_name = f"_step_{key_of(file, source.hex()):.16}"
    module = sys.modules[own_name] = ModuleType(own_name)
    module.__file__, module.__package__ = file, name if file.endswith("__init__.py") else name.rpartition(".")[0]
    exec(compile(source, file, "exec"), vars(module))
    return module


@dataclass(frozen=True)
class Step:
    folder: str | None
    module: str
    function: str
    file: str
    source: bytes

    @classmethod
    def load(cls, located: str) -> "Step":
        folder, module, function = _STEP.findall(located)[0]
        spec = None
        try:
            spec = None if folder else importlib.util.find_spec(module)
            file = _file_of(folder, module) if folder else str(spec and spec.origin)
            step = cls(folder or None, module, function, file, storage.read_bytes(file))
            step.callable()
        except Exception as error:  # loading runs the user's code
            why = first_line(error) if folder or spec else "there is no such module here"
            raise ConfigError(f"steps: {module}:{function} cannot be loaded ({why}). Correct it.") from error
        return step

    @property
    def name(self) -> str:
        return f"{self.module}:{self.function}"

    @property
    def key(self) -> str:
        return key_of(self.name, self.source.hex())

    def callable(self) -> Callable[[dict[str, Any]], Any]:
        with _loading:
            own = _run_module(self.folder, self.module, self.file, self.source) if self.file.endswith(".py") else None
            module = own or importlib.import_module(self.module)
        function: Callable[[dict[str, Any]], Any] = getattr(module, self.function)
        return function
