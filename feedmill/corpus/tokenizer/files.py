"""Finding a tokenizer's files: in a folder, on S3, or in one revision of a hub repository."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from feedmill.core import storage
from feedmill.core.errors import ConfigError, FeedmillError, NotReadyError, first_line
from feedmill.core.hashing import content_hasher, hash_blocks, key_of
from feedmill.core.process import environment_default

# Whatever a tokenizer may load, and none of a model's weights.
FILE_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.codes", "*.vocab", "*.py"]
TEMPLATES_FOLDER = "additional_chat_templates"
PIPELINE_FILE = "pipeline.json"
LARGEST_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Fetched:
    contents: dict[str, bytes]
    commit: str | None
    """Of a tokenizer from the hub."""


def hash_files(contents: dict[str, bytes]) -> str:
    return key_of({path: hash_blocks([data], content_hasher()) for path, data in sorted(contents.items())})


def absolute_if_path(name: str) -> str:
    """A hub name stays as it is."""
    is_path = name.startswith((".", "/", "~")) or "://" in name or name.partition("@")[0].count("/") > 1
    return storage.absolute(name) if is_path or os.path.exists(storage.absolute(name)) else name


def read_files(folder: str) -> dict[str, bytes]:
    """A tokenizer folder's files, by their path within it."""
    found = storage.list_folder(folder).files + storage.list_folder(storage.join(folder, TEMPLATES_FOLDER)).files
    return {
        file.uri.removeprefix(f"{folder}/"): storage.read_bytes(file.uri)
        for file in found
        if file.size_bytes <= LARGEST_FILE_BYTES and any(fnmatch(file.uri, pattern) for pattern in FILE_PATTERNS)
    }


@contextmanager
def as_folder(files: dict[str, bytes]) -> Iterator[str]:
    with TemporaryDirectory(prefix="feedmill-") as folder:
        for path, data in files.items():
            Path(folder, path).parent.mkdir(exist_ok=True)
            Path(folder, path).write_bytes(data)
        yield folder


def fetch(name: str) -> Fetched:
    commit = None
    if not name.startswith("/") and not storage.is_s3(name):
        files, commit = read_files(snapshot := _download(name)), storage.name(snapshot)
    elif not storage.stat(name):
        files = read_files(name)
    elif storage.name(name) == "tokenizer.json":
        files = read_files(storage.parent(name))
    else:
        raise ConfigError(f"{name} is a file. Name the folder that holds a Hugging Face tokenizer, or its hub name.")
    if not files:
        raise ConfigError(f"{name}: there is no tokenizer here. Name a folder that holds tokenizer.json.")
    return Fetched(files, commit)


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    (model, _, revision), ignored = name.partition("@"), ["*/*.[!j]*", "*/*.json"]
    try:
        with disable_progress_bars():
            return snapshot_download(
                model, revision=revision or None, allow_patterns=FILE_PATTERNS, ignore_patterns=ignored
            )
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no narrower class
        raise _explain(name, error) from error


def _explain(name: str, error: Exception) -> FeedmillError:
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return ConfigError(
            f"The tokenizer {name} is not a folder and not in the hub's cache, and HF_HUB_OFFLINE is set. "
            "Copy its files to a folder and name that."
        )
    responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
    statuses = [response.status_code for response in responses if response is not None]
    if isinstance(error, ValueError) or {401, 403, 404} & set(statuses):
        return ConfigError(
            f"The tokenizer {name} is not a folder, and the hub has no such model or revision, or refuses it. "
            "Check the name. For a private or gated model, set HF_TOKEN."
        )
    return NotReadyError(
        f"The tokenizer {name} is not a folder, and cannot be fetched ({first_line(error)}). "
        "Try again later, or copy its files to a folder and name that."
    )


@functools.cache
def import_transformers() -> Any:
    with environment_default("TRANSFORMERS_VERBOSITY", "error"):  # or it warns that torch is missing
        return importlib.import_module("transformers")
