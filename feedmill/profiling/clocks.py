"""The files in which Ascend's profiler ties its counters to the wall clock, and time in whole nanoseconds."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from feedmill.core.errors import InputError

SECOND_NS = 10**9
MOST_HZ = 9 * 10**9  # so that `to_ns` stays inside int64
LATEST_NS = 2**62
"""The year 2116. The difference of two times below it fits int64."""


def to_ns(ticks: Any, hz: int) -> Any:
    """Of an integer or an int64 array, rounded half up."""
    seconds, rest = divmod(ticks, hz)
    return seconds * SECOND_NS + (rest * SECOND_NS + hz // 2) // hz


@dataclass(frozen=True)
class InfoFile:
    """A small file's fields. Every error names the file and the field."""

    uri: str
    fields: Any

    @classmethod
    def from_json(cls, uri: str, data: bytes) -> "InfoFile":
        try:
            return cls(uri, json.loads(data))
        except (ValueError, RecursionError):
            raise InputError(f"{uri} is not JSON. It may be cut short: copy it again.") from None

    @classmethod
    def from_log(cls, uri: str, data: bytes) -> "InfoFile":
        """Lines of the form `key: value`. A key with several values has no usable one."""
        values = defaultdict(set)
        for key, value in re.findall(r"(?m)^\s*(\w+)[ \t]*:[ \t]*(\S*)", data.decode("utf-8-sig", "replace")):
            values[key].add(value)
        return cls(uri, {key: " and ".join(sorted(each)) for key, each in values.items()})

    def text(self, *path: str | int) -> str:
        """Empty if the field is absent."""
        value = self.fields
        try:
            for step in path:
                value = value[step]
        except (LookupError, TypeError):
            return ""
        return "" if value is None else str(value).strip()

    def refusal(self, path: tuple[str | int, ...], wanted: str) -> InputError:
        found = f"is {text!r:.40}, not {wanted}" if (text := self.text(*path)) else "is missing"
        return InputError(f"{self.uri}: {'.'.join(map(str, path))} {found}. Copy the file again from the capture.")

    def integer(self, key: str, default: int | None = None) -> int:
        if default is not None and not self.text(key):
            return default
        if not re.fullmatch(r"-?[0-9]{1,19}", self.text(key)) or abs(int(self.text(key))) >= 2**63:
            raise self.refusal((key,), "a whole number")
        return int(self.text(key))

    def hz(self, *path: str | int) -> int:
        """Of a field in MHz."""
        is_number = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,20})?", self.text(*path))
        if not (is_number and 0 < (hz := round(Decimal(self.text(*path)) * 10**6)) <= MOST_HZ):
            raise self.refusal(path, "a positive frequency in MHz")
        return hz

    def host_hz(self) -> int | None:
        """Of `info.json`. Without it, the host's timestamps are nanoseconds already."""
        return self.hz("CPU", 0, "Frequency") if self.text("CPU", 0, "Frequency") else None

    def unix_offset_ns(self) -> int:
        """Of `start_info`: what takes the host's monotonic clock to the time since 1970."""
        offset_ns = self.integer("collectionTimeBegin") * 1000 - self.integer("clockMonotonicRaw")
        if abs(offset_ns) >= LATEST_NS:
            raise self.refusal(("collectionTimeBegin",), "a time in microseconds")
        return offset_ns
