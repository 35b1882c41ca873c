"""Reading torch's pickles as plain records. Nothing that a file names is imported or called."""

import io
import pickle
import re
from typing import Any, ClassVar, Self

KNOWN_NAMES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)\._?[A-Z]\w+"
    r"|torch\.(Size|\w+Storage|storage\.UntypedStorage|b?float[\de_mfnuzx]+|u?int\d+|bool|complex\d+)"
    r"|torch\.serialization\._get_layout|torch\._utils\._rebuild_tensor_v[23]"
    r"|collections\.OrderedDict|pathlib(\._local)?\.\w*Path"
)


class Record:
    """Stands for an object, or for the result of a call."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if not KNOWN_NAMES.fullmatch(f"{module}.{name}"):
            raise ValueError(f"its pickle names {f'{module}.{name}'!r:.100}, which is never loaded")
        return type("Named", (Record,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def load_inert(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(error) from error
