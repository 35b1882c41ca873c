"""What got slower than in an earlier run, beyond what noise explains, and whether that fails the run.

Neighbouring samples are alike, as the requests of one burst are. So a figure's noise is taken from how it varies
between stretches of the capture, and not from how single samples vary.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.core.errors import ConfigError, ExitStatus
from feedmill.core.publish.latest import awaits_first_night, follow_latest
from feedmill.core.publish.outputs import PAGE, Output
from feedmill.core.report.manifest import FailedRunError, Report
from feedmill.core.report.summaries import Table, count, duration
from feedmill.core.settings import Model
from feedmill.profiling.config import ProfileJobConfig
from feedmill.profiling.significance import is_above_noise, is_mean_positive

NOTABLY_SLOWER, STRETCHES, SHOWN_ROWS = 0.05, 10, 20
TRIMMED_VARIANCE = 2
"""Makes up for the spread that is lost with the worst stretches."""
LEAST_SAMPLES = {"mean": 5, "p50": 20, "p90": 100, "p99": 1000}


class Timing(Model):
    """One figure of one kind of duration."""

    name: str
    figure: str
    count: int
    ms: float
    stretches_ms: list[float]
    is_effect: bool = False
    """It follows from others, as waiting does from work, and so is named after them."""
    can_fail: bool = True

    @property
    def what(self) -> str:
        return f"{self.name}, {self.figure}"


def time_figures(name: str, times_ms: Array, figures: tuple[str, ...], **traits: bool) -> Iterator[Timing]:
    """Of durations in the order of their starts. A figure that has too few of them is left out."""
    times_ms = times_ms[~np.isnan(times_ms)]
    for figure in (figure for figure in figures if len(times_ms) >= LEAST_SAMPLES[figure]):
        parts = [times_ms, *np.array_split(times_ms, min(STRETCHES, len(times_ms)))]
        whole, *stretches = (
            each.mean() if figure == "mean" else np.percentile(each, int(figure[1:])) for each in parts
        )
        rounded = [float(f"{each:.6g}") for each in stretches]
        yield Timing(name=name, figure=figure, count=len(times_ms), ms=whole, stretches_ms=rounded, **traits)


class Slowdown(Model):
    what: str
    before_ms: float
    now_ms: float
    count_before: int = 0
    count_now: int = 0
    fails: bool = False
    """Whether it is past `max_slowdown`."""

    @property
    def share(self) -> float:
        return self.now_ms / self.before_ms - 1 if self.before_ms > 0 else np.inf


def _is_slower(old: Timing, new: Timing) -> bool:
    """Three tests, of which one must find it. Each is blind to something that another sees."""
    before, now = np.array(old.stretches_ms), np.array(new.stretches_ms)
    # With equal counts the workload may be the same, and then each stretch can be set against its twin.
    if old.count == new.count and min(before.min(), now.min()) > 0 and is_mean_positive(np.log(now / before)):
        return True
    # The worst fifth of the stretches may hold a warm-up or a hiccup.
    before, now = (np.sort(each)[: -(len(each) // 5)] for each in (before, now))
    gain, sizes = min(new.ms - old.ms, now.mean() - before.mean()), np.array([len(before), len(now)])
    variances = np.array([before.var(ddof=1), now.var(ddof=1)]) / sizes
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if variances.any() else 1
    if is_above_noise(gain, variances.sum() * TRIMMED_VARIANCE, freedom):
        return True
    # A slowdown that comes and goes would pass for noise, unless the baseline alone says what noise is.
    return not new.is_effect and is_above_noise(
        gain, before.var(ddof=1) * (1 / sizes).sum() * TRIMMED_VARIANCE, sizes[0] - 1
    )


class ProfileReport(Report):
    timings: list[Timing] = []
    """What a later run compares itself with."""
    compared: int | None = None
    """With a baseline, how many figures both runs have."""
    slower: list[Slowdown] = []
    """What takes over 5% longer than in the baseline, beyond noise. Likely causes come first."""

    def exit_status(self) -> ExitStatus:
        return ExitStatus.DONE if self.status == "ok" else ExitStatus.CHECK_FAILED

    def describe_slowdowns(self) -> list[str]:
        if failing := [each for each in self.slower if each.fails]:
            first, more = failing[0], f" So are {len(failing) - 1:,} more figures." * (len(failing) > 1)
            times = f"{duration(first.before_ms * 1e6)} to {duration(first.now_ms * 1e6)}"
            return [f"SLOWER: {first.what} is past max_slowdown, from {times}.{more}"]
        if not self.compared or self.slower:
            return []
        return [f"Of {count(self.compared, 'figure')}, none is clearly over {NOTABLY_SLOWER:.0%} slower than before."]

    def slowdown_table(self) -> Table:
        rows = [
            [
                each.what,
                *(duration(time_ms * 1e6) for time_ms in (each.before_ms, each.now_ms)),
                f"{each.share:+.0%}" if each.before_ms > 0 else "",
                f"{each.count_before:,} and {each.count_now:,}",
            ]
            for each in self.slower[:SHOWN_ROWS]
        ]
        return Table("Slower than the baseline", ["", "Before", "Now", "Change", "Samples"], rows)


AnyReport = TypeVar("AnyReport", bound=ProfileReport)


def read_baseline(config: ProfileJobConfig, model: type[AnyReport]) -> AnyReport | None:
    if not config.baseline or awaits_first_night(config.baseline):
        return None
    folder, own = follow_latest(config.baseline), config.target
    if storage.real(folder) == storage.real(own.folder):
        raise ConfigError("baseline is the output folder, which this run replaces. Choose another output.")
    if not (manifest := Output.in_folder(folder, own.name).read_manifest()):
        raise ConfigError(
            f"baseline: {folder} is no output of feedmill {own.name}. Run that on the earlier capture first."
        )
    if config.max_slowdown and not hasattr(manifest, "timings"):
        raise ConfigError(
            f"baseline: {folder} is too old for max_slowdown. Run its job again, or once without that key."
        )
    return model.model_validate(manifest.model_dump())


def compare(
    timings: list[Timing], baseline: ProfileReport | None, limit: float | None, weigh: Callable[[Slowdown], float]
) -> tuple[dict[str, Any], list[str]]:
    """The report's fields, and warnings. `weigh` says which slowdowns matter most."""
    if not baseline:
        return {"timings": timings}, []
    earlier, found = {each.what: each for each in baseline.timings}, []
    pairs, least = (
        [(earlier[new.what], new) for new in timings if new.what in earlier],
        min(limit or np.inf, NOTABLY_SLOWER),
    )
    for old, new in pairs:
        if new.ms > old.ms * (1 + least) and _is_slower(old, new):
            fails = bool(limit and new.can_fail and new.ms > old.ms * (1 + limit))
            each = Slowdown(
                what=new.what, before_ms=old.ms, now_ms=new.ms, count_before=old.count, count_now=new.count, fails=fails
            )
            found.append(((not new.can_fail, new.is_effect, -weigh(each)), each))
    slower = [each for _, each in sorted(found, key=lambda pair: pair[0])]
    status = "failed" if any(each.fails for each in slower) else "ok"
    why = (
        "The captures share too few samples"
        if "timings" in baseline.model_fields_set
        else "Run the baseline's job again"
    )
    warnings = [] if pairs else [f"Nothing was compared with {baseline.folder}. {why}."]
    return {"timings": timings, "compared": len(pairs), "slower": slower, "status": status}, warnings


def fail_if_slower(report: AnyReport) -> AnyReport:
    if report.status != "ok":
        raise FailedRunError(f"{report.describe_slowdowns()[0]} See {report.folder}/{PAGE}.", report)
    return report
