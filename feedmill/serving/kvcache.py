"""The state of the KV cache, and `kvcache.csv`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import batches, write_csv
from feedmill.profiling.traces import by_track
from feedmill.serving.cells import dates
from feedmill.serving.events import Events, with_values
from feedmill.serving.vocabulary import CACHE_HIT, KV_DOMAINS

USAGE = "kvcache_usage_rate"
_MINDIE_GROWTH = ("Allocate", "AppendSlot")


@dataclass(frozen=True)
class CacheSamples:
    rows: Array
    is_mindie: bool
    columns: dict[str, Array]
    """vLLM's six, whichever server it is."""


def _first_known(*choices: Array) -> Array:
    return choices[0] if len(choices) == 1 else np.where(np.isnan(choices[0]), _first_known(*choices[1:]), choices[0])


def sample_cache(events: Events) -> CacheSamples:
    rows = np.flatnonzero(events.domain.among(*KV_DOMAINS) & ~events.name.among(CACHE_HIT))
    total, before, after, free, left, allocated, usage = (
        events.numbers(f"{key}=", rows)
        for key in (
            *("TotalBlocks", "FreeBlocksBefore", "FreeBlocksAfter", "FreeBlocks"),
            *("deviceBlock", "AllocatedBlocks", "UsagePercent"),
        )
    )
    free, growth = _first_known(after, free, left), _first_known(allocated, before - after)
    usage = _first_known(np.where(usage > 1, usage / 100, usage), (total - free) / np.where(total > 0, total, np.nan))
    if is_mindie := bool(events.name.among(*_MINDIE_GROWTH)[rows].any()):
        # MindIE never states the size of a cache. Once blocks are freed, the most that was ever free stands in for it.
        most, is_free = np.full(len(rows), np.nan), events.name.among("Free")[rows]
        ranks = np.unique(events.numbers("scope#dp", rows), return_inverse=True)[1]
        for own in by_track(ranks * len(events.profiles) + events.profile[rows]):
            most[own] = (is_free[own].any() and np.fmax.reduce(left[own])) or np.nan
        usage = np.where(events.name.among(*_MINDIE_GROWTH)[rows] | is_free, (most - left) / most, usage)
    columns = {"total_blocks": total, "used_blocks": total - free, "free_blocks": free}
    columns |= {"blocks_allocated": np.maximum(growth, 0), "blocks_freed": np.maximum(0 - growth, 0), USAGE: usage}
    return CacheSamples(rows, is_mindie, columns)


def write_cache(events: Events, samples: CacheSamples, write: Write) -> None:
    rids = pa.array(events.ids.rids, pa.large_string()).take(events.ids.request_of)
    figures = samples.columns
    if samples.is_mindie:
        figures = {"device_kvcache_left": figures["free_blocks"], USAGE: figures[USAGE]}

    def columns(part: slice) -> list[object]:
        rows = samples.rows[part]
        names = pc.coalesce(events.name[rows].dictionary_decode(), events.domain[rows].dictionary_decode())
        cells = [names, dates(events.start_ns[rows]), *(column[part] for column in figures.values())]
        if not samples.is_mindie:
            return cells
        raw = events.raw_ids(rows)
        return [pc.binary_join(with_values(raw, rids.take(raw.values)), pa.scalar(",", rids.type)), *cells]

    header = ["rid"] * samples.is_mindie + ["name", "start_time", *figures]
    write_csv(write, header, map(columns, batches(len(samples.rows))))
