"""feedmill prepares the data that training jobs eat, and checks what they leave behind.

    import feedmill

    report = feedmill.run("tokenize", input="corpus/", output_prefix="out/c", tokenizer_model="openai-community/gpt2")
    assert feedmill.verify("out/c").status == "ok"

Each function takes its command's keys or its config model, and returns the report that `--json` prints.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feedmill.core.version import VERSION as __version__  # noqa: F401, N811

if TYPE_CHECKING:
    from feedmill.api import diff, dry_run, inspect, run, verify
    from feedmill.core.errors import ConfigError, FeedmillError, InputError, NotReadyError

__all__ = ["ConfigError", "FeedmillError", "InputError", "NotReadyError", "diff", "dry_run", "inspect", "run", "verify"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'feedmill' has no attribute {name!r}")
    return getattr(importlib.import_module("feedmill.core.errors" if name.endswith("Error") else "feedmill.api"), name)
