"""What a device's small files say: its platform, and its clocks."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.work.bundles import BundleReader
from feedmill.profiling.clocks import LATEST_NS, SECOND_NS, InfoFile, to_ns
from feedmill.profiling.text_columns import batches
from feedmill.tasklogs.folders import info_file
from feedmill.tasklogs.platforms import PLATFORMS, Platform


@dataclass(frozen=True)
class Clock:
    """From a counter's ticks to nanoseconds on the host's monotonic clock."""

    hz: int
    base_ticks: int
    base_ns: int

    def __call__(self, ticks: Array) -> Array:
        times = (ticks - np.uint64(self.base_ticks % 2**64)).view(np.int64)
        for part in batches(len(times)):  # the steps between then stay in the CPU's cache
            times[part] = to_ns(times[part], self.hz) + self.base_ns
        return times

    def is_in_range(self, ticks: Array) -> Array:
        """Whether the times stay inside int64, with room for their differences."""
        reach = min((LATEST_NS - abs(self.base_ns)) * self.hz // SECOND_NS, LATEST_NS)
        return (ticks > self.base_ticks - reach) & (ticks < self.base_ticks + reach)


@dataclass(frozen=True)
class Device:
    platform: Platform
    number: int
    pid: int
    clock: Clock
    host_clock: Clock
    unix_offset_ns: int


def _read(reader: BundleReader, stem: str, parse: Callable[[str, bytes], InfoFile]) -> InfoFile:
    if not (name := info_file(reader.bundle, stem)):
        raise InputError(
            f"{reader.bundle.folder} has no {stem}.N, without which its times cannot be worked out. "
            f"Copy it from the capture; the {stem} in host/ is not the same."
        )
    return parse(reader.bundle.files[name].uri, reader.read(name))


def read_platform(reader: BundleReader) -> tuple[Platform, InfoFile]:
    info = _read(reader, "info.json", InfoFile.from_json)
    if not (version := info.text("platform_version")):
        raise info.refusal(("platform_version",), "")
    if version not in PLATFORMS:
        raise InputError(
            f"{info.uri}: platform_version {version:.40} is not supported. feedmill reads the task logs of platforms "
            f"{', '.join(PLATFORMS)}; use msprof for this capture."
        )
    return PLATFORMS[version], info


def read_device(reader: BundleReader) -> Device:
    platform, info = read_platform(reader)
    hz, host_hz = info.hz("DeviceInfo", 0, "hwts_frequency"), info.host_hz()
    device_start, host_start = (_read(reader, f"{side}_start.log", InfoFile.from_log) for side in ("dev", "host"))
    delay_ns = round(Fraction(host_start.integer("cntvct_diff", 0) * SECOND_NS, host_hz or SECOND_NS))
    if abs(base_ns := host_start.integer("clock_monotonic_raw") + delay_ns) >= LATEST_NS:
        raise host_start.refusal(("clock_monotonic_raw",), "a time in nanoseconds")
    if not 0 <= info.integer("devices") < 2**16:
        raise info.refusal(("devices",), "a device's number")
    return Device(
        platform,
        number=info.integer("devices"),
        pid=info.integer("pid", 0) % 2**22 if info.text("pid") != "NA" else 0,
        clock=Clock(hz, device_start.integer("cntvct"), base_ns),
        host_clock=Clock(host_hz, host_start.integer("cntvct"), base_ns) if host_hz else Clock(SECOND_NS, 0, 0),
        unix_offset_ns=_read(reader, "start_info", InfoFile.from_json).unix_offset_ns(),
    )
