"""URIs: absolute local paths and `s3://bucket/key`, as plain strings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from feedmill.core.errors import ConfigError

_start: ContextVar[str | None] = ContextVar("start", default=None)


@contextmanager
def starting_from(folder: str) -> Iterator[None]:
    """In this block, relative paths start from `folder` and not from the working directory."""
    token = _start.set(folder)
    try:
        yield
    finally:
        _start.reset(token)


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def is_local(uri: str) -> bool:
    return "://" not in uri


def absolute(path: str | os.PathLike[str], is_any_scheme: bool = False) -> str:
    """The one spelling of a user's path, with no closing slash. Schemes other than S3 can only be read."""
    scheme, separator, rest = os.fspath(path).removeprefix("file://").partition("://")
    if not separator:
        expanded, start = os.path.expanduser(scheme), _start.get()
        if start and not os.path.isabs(expanded):
            start_scheme, separator, start = start.rpartition("://")
            expanded = os.path.join(start, expanded)
            if separator:
                return f"{start_scheme}://{os.path.normpath(expanded)}"
        # After a link, ".." is the parent of the link's target, which only the file system knows.
        before, dots, after = f"{expanded}/".rpartition("../")
        return os.path.abspath(os.path.join(os.path.realpath(before + dots), after) if dots else expanded)
    if scheme != "s3" and not is_any_scheme:
        raise ConfigError(f"{scheme}:// is not supported. Use a local path or s3://bucket/key.")
    if "@" in rest.partition("/")[0]:
        raise ConfigError("A path must not hold credentials. Set them in the environment, as AWS_ACCESS_KEY_ID is.")
    return f"{scheme}://{rest.rstrip('/')}"


def real(uri: str) -> str:
    """Without links."""
    return os.path.realpath(uri) if is_local(uri) else uri


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *names])


def parent(uri: str) -> str:
    return uri.rpartition("/")[0] or "/"


def name(uri: str) -> str:
    return uri.rpartition("/")[2]
