"""Writing an object only if it is absent or unchanged, on which a lock on S3 rests."""

import os

from feedmill.core.errors import ConfigError, TransientStorageError
from feedmill.core.storage import s3

ONE_WRITER = "FEEDMILL_ONE_WRITER"

_proven_buckets: set[str] = set()


def _has_one_writer() -> bool:
    return os.environ.get(ONE_WRITER, "").lower() in ("1", "true", "yes")


def unsupported(uri: str) -> ConfigError:
    return ConfigError(
        f"s3://{s3.split(uri)[0]} has no working conditional writes, so feedmill cannot keep two runs from writing one "
        f"output. If you make sure that only one runs at a time, set {ONE_WRITER}=1 in the environment."
    )


def put_if(uri: str, body: bytes, etag: str | None) -> str | None:
    """The new ETag, or None unless the object had `etag`, which for an absent object is None."""
    conditions: list[dict[str, str]] = [{"IfNoneMatch": "*"}]
    if _has_one_writer():
        found = s3.S3Backend().stat(uri)
        conditions = [{}] if (found and found.version) == etag else []
    elif etag:
        conditions = [{"IfMatch": etag}, {"IfMatch": etag.strip('"')}]  # Ceph and Spaces match only the second
    for condition in conditions:
        try:
            return str(s3.call("put_object", uri, Body=body, **condition)["ETag"])
        except OSError as error:
            status, code = s3.http_status(error), s3.error_code(error)
            if status == 501 or code == "NotImplemented":
                raise unsupported(uri) from error
            if status == 409 and etag:
                raise TransientStorageError(f"{uri}: another request for it was under way. Try again later.") from error
            if not (status in (409, 412) or (etag and code == "NoSuchKey")):
                raise
    return None


def prove(uri: str, body: bytes) -> None:
    """Once for each bucket, on an object that is ours: some stores take the conditions and ignore them."""
    if (bucket := s3.split(uri)[0]) not in _proven_buckets and not _has_one_writer():
        if put_if(uri, body, None) or put_if(uri, body, f'"{"0" * 32}"'):
            raise unsupported(uri)
        _proven_buckets.add(bucket)
