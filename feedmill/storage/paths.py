"""URIs: absolute local paths and `s3://bucket/key`, as plain strings."""

import os

from feedmill.errors import ConfigError


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def absolute(path: str) -> str:
    """The one spelling of a user's path, with no closing slash."""
    scheme, separator, rest = path.removeprefix("file://").partition("://")
    if not separator:
        expanded = os.path.expanduser(scheme)
        # After a link, ".." is the parent of the link's target, which only the file system knows.
        before, dots, after = f"{expanded}/".rpartition("../")
        return os.path.abspath(os.path.join(os.path.realpath(before + dots), after) if dots else expanded)
    if scheme != "s3":
        raise ConfigError(f"{scheme}:// is not supported. Use a local path or s3://bucket/key.")
    if "@" in rest.partition("/")[0]:
        raise ConfigError("An s3:// path must not hold credentials. Set AWS_ACCESS_KEY_ID and its secret.")
    return f"s3://{rest.rstrip('/')}"


def real(uri: str) -> str:
    """Without links."""
    return uri if is_s3(uri) else os.path.realpath(uri)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *names])


def parent(uri: str) -> str:
    return uri.rpartition("/")[0] or "/"


def name(uri: str) -> str:
    return uri.rpartition("/")[2]
