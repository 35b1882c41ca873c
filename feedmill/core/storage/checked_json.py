"""JSON files that only save work. Each starts with a checksum of its rest, and a damaged one counts as absent."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from feedmill.core import storage
from feedmill.core.hashing import content_hasher, hash_blocks

Value = TypeVar("Value", bound=BaseModel)


def _head(rest: bytes | memoryview) -> bytes:
    return b'{"checksum":"%b",' % hash_blocks([rest], content_hasher()).encode()


_HEAD_BYTES = len(_head(b""))


def write_checked(uri: str, value: BaseModel) -> None:
    rest = memoryview(value.model_dump_json().encode())[1:]
    with storage.create(uri) as writer:
        writer.write(_head(rest))
        writer.write(rest)


def parse_checked(data: bytes | None, model: type[Value]) -> Value | None:
    if not data or data[:_HEAD_BYTES] != _head(memoryview(data)[_HEAD_BYTES:]):
        return None
    try:
        return model.model_validate_json(b"{" + data[_HEAD_BYTES:])
    except ValidationError:
        return None


def read_checked(uri: str, model: type[Value]) -> Value | None:
    return parse_checked(storage.read_if_present(uri), model)
