"""How far input may go. Each limit lies well above real data, and keeps a wrong file from taking all memory."""

import io
from typing import Any

from typing_extensions import Buffer

from feedmill.core.errors import InputError

MOST_RECORD_BYTES = 256 * 10**6
MOST_NESTING = 100
MOST_YAML_VALUES = 10**6
MOST_TFRECORD_BYTES = 2**31 - 1
"""Protobuf's own limit."""


def record_too_long(uri: str, hint: str = "Check its format and line ends, or split that record") -> InputError:
    return InputError(f"{uri}: a record is longer than the limit of {MOST_RECORD_BYTES // 10**6} MB. {hint}.")


def is_nested_too_deeply(value: object) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


class ShortLines(io.RawIOBase):
    """A stream that fails at a line which is too long, before anyone has gathered it."""

    def __init__(self, raw: Any, uri: str) -> None:
        self._raw, self._uri, self._line_bytes = raw, uri, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        count = int(self._raw.readinto(target))
        # Looking for the last line feed copies what it searches, and mostly finds it near the end.
        for start in (max(0, count - 2**14), 0):
            if (at := bytes(target[start:count]).rfind(b"\n")) >= 0:
                self._line_bytes = count - start - at - 1
                return count
        self._line_bytes += count
        if self._line_bytes > MOST_RECORD_BYTES:
            raise record_too_long(self._uri)
        return count
