"""The card that the others wait for.

Cards meet in collectives, which end together. So the card whose collective is the shortest has come last, which
needs no common clock. Where a capture shows no collective, waits for a notification stand in.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.settings import Model
from feedmill.profiling.significance import is_mean_positive
from feedmill.tasklogs.facts import DeviceFacts, newly_covered_ns
from feedmill.tasklogs.lines import Lines
from feedmill.tasklogs.operations import Operations
from feedmill.tasklogs.pairing import Log
from feedmill.tasklogs.platforms import WAITING_FOR_A_CARD

LEAST_MEETINGS, LEAST_SHARE_LOST, BY_CHANCE = 3, 0.02, 1e-3
FAR_LONGER, LEAST_LONG_DELAYS = 4, 4
MEETING_FIGURES = 3
MOST_SKEW = 0.1
"""Between the ends of one meeting, as a share of the usual time from one meeting to the next."""


class Straggler(Model):
    device: str
    reason: Literal["more_work", "idle"]
    meetings: int
    """The collectives or waits that were matched across the run's cards."""
    came_last: int
    others_waited_ns: int
    """How much longer a typical other card spent in them."""
    more_computing_ns: int
    more_free_ns: int
    """The rest of that wait. All three are from the first meeting's end to the last one's."""


class Run(Model):
    """Devices whose captures overlap in time."""

    devices: list[str]
    meetings: int = 0
    straggler: Straggler | None = None


def find_meetings(log: Log, lines: Lines, operations: Operations) -> Array:
    """In order of their ends: each one's end since 1970, its duration, and the time spent computing until then."""
    spans, rows = operations.columns, operations.is_collective
    if not rows.any():
        spans, rows = lines.columns, log.device.platform.is_among(lines.columns["type"], WAITING_FOR_A_CARD)
    ends, computes = spans["end_time"][rows], ~operations.is_collective if rows.any() else np.empty(0, int)
    starts = operations.columns["start_time"][computes]
    computed = np.append(0, np.cumsum(newly_covered_ns(starts, operations.columns["end_time"][computes])))
    columns = (
        ends + log.device.unix_offset_ns,
        ends - spans["start_time"][rows],
        computed[np.searchsorted(starts, ends)],
    )
    return np.stack(columns, axis=1)[np.argsort(ends, kind="stable")].astype("<i8")


def _matched(cards: list[Array]) -> Array:
    """Each card's rows of the same meetings. They go by their order if they keep one rhythm, and else by the clock."""
    fewest = min(cards, key=len)[:, 0]
    if len(fewest) < LEAST_MEETINGS or len(cards) < 2:
        return np.empty((len(cards), 0, MEETING_FIGURES))
    skew = MOST_SKEW * np.median(gaps := np.diff(fewest))
    if all(len(each) == len(fewest) and np.median(np.abs(np.diff(each[:, 0]) - gaps)) <= skew for each in cards):
        return np.stack(cards)
    matched = np.stack([each[np.searchsorted(each[:-1, 0] + np.diff(each[:, 0]) // 2, fewest)] for each in cards])
    is_shared = (np.abs(matched[..., 0] - fewest) <= skew).all(axis=0)
    return matched[:, is_shared & (is_shared.mean() >= 0.5)]


def _lateness(durations: Array) -> Array:
    """How much longer the median of the other cards has taken."""
    below, above = np.sort(durations, axis=0)[len(durations) // 2 - 1 :][:2]
    return np.asarray(np.where(durations < above, above, below) - durations, float)


def _chance_of(hits: int, tries: int, chance: float) -> float:
    """Of at least that many, by Chernoff's bound."""
    if (share := hits / tries) <= chance:
        return 1
    misses = (1 - share) * math.log((1 - share) / (1 - chance)) if share < 1 else 0
    return math.exp(-tries * (share * math.log(share / chance) + misses))


def _owns_the_longest_delays(lateness: Array, card: int) -> bool:
    """A card that is late once in a step of many collectives hardly moves their mean."""
    others_longest = np.delete(lateness, card, axis=0).max()
    shows_noise = np.count_nonzero(lateness[card] < 0) >= LEAST_LONG_DELAYS
    if shows_noise and np.count_nonzero(lateness[card] > FAR_LONGER * others_longest) >= LEAST_LONG_DELAYS:
        return True
    is_own = (lateness.argmax(axis=0) == card)[np.argsort(-lateness.max(axis=0), kind="stable")]
    sizes = {min(2**power, len(is_own)) for power in range(2, len(is_own).bit_length() + 1)}
    chances = [_chance_of(int(is_own[:size].sum()), size, 1 / len(lateness)) for size in sizes]
    return min(chances, default=1) * len(lateness) < BY_CHANCE


def _steadily_late(lateness: Array, span_ns: float) -> int | None:
    """The card that is later than every other, beyond noise. Each card is late at times, so 0 is no measure."""
    if lateness.shape[1] > LEAST_MEETINGS:
        lateness = lateness[:, 1:]  # cards start their captures at different times, which the first meeting pays for
    if lateness.shape[1] > 2 * LEAST_MEETINGS:  # one hiccup neither makes a straggler nor hides one
        lateness = lateness[:, (2 * lateness <= lateness.clip(0).sum(axis=1, keepdims=True)).all(axis=0)]
    *_, rival, card = np.argsort(lateness.sum(axis=1)).tolist()
    lead = lateness[card] - lateness[rival] if len(lateness) > 2 else lateness[card]
    if len(lead) < LEAST_MEETINGS or lead.sum() < LEAST_SHARE_LOST * span_ns:
        return None
    return card if is_mean_positive(lead) or _owns_the_longest_delays(lateness, card) else None


def _judge(names: list[str], cards: list[Array]) -> Run:
    ends, durations, computed = _matched(cards).transpose(2, 0, 1)
    if (meetings := durations.shape[1]) < LEAST_MEETINGS:
        return Run(devices=names)
    if (card := _steadily_late(lateness := _lateness(durations), ends[0, -1] - ends[0, 0])) is None:
        return Run(devices=names, meetings=meetings)
    computing_ns = computed[:, -1] - computed[:, 0]
    more_ns, waited_ns = computing_ns[card] - np.median(np.delete(computing_ns, card)), lateness[card, 1:].sum()
    straggler = Straggler(
        device=names[card],
        reason="more_work" if 2 * more_ns >= waited_ns else "idle",
        meetings=meetings,
        came_last=int((durations.argmin(axis=0) == card).sum()),
        others_waited_ns=round(waited_ns),
        more_computing_ns=round(more_ns),
        more_free_ns=round(waited_ns - more_ns),
    )
    return Run(devices=names, meetings=meetings, straggler=straggler)


def find_runs(names: Sequence[str], devices: Sequence[DeviceFacts], meetings: Sequence[Array]) -> list[Run]:
    """Of the devices that have tasks, in order of time."""
    groups, reach = list[list[int]](), -(2**63)
    for at in sorted((at for at, each in enumerate(devices) if each.streams), key=lambda at: devices[at].start_unix_ns):
        groups += [[]] * (devices[at].start_unix_ns > reach)
        groups[-1].append(at)
        reach = max(reach, devices[at].start_unix_ns + devices[at].span_ns)
    return [_judge([names[at] for at in own], [meetings[at] for at in own]) for own in map(sorted, groups)]
