"""Pairing starts with ends: within one key and in order of time, a start whose next record is an end.

Keys repeat, and records get lost. Unlike a queue of starts, this rule lets no loss shift the pairs that follow it.
"""

from dataclasses import dataclass

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.work.bundles import BundleReader
from feedmill.profiling.text_columns import batches
from feedmill.tasklogs.decoding import Counts, decode
from feedmill.tasklogs.device import Device, read_device
from feedmill.tasklogs.host import Host, read_host
from feedmill.tasklogs.platforms import Kind
from feedmill.tasklogs.slices import Columns


@dataclass(frozen=True)
class Matched:
    kind: Kind
    pairs: Columns
    """The start record's fields, with `start_time`, `end_time` and `may_hide_loss`, in order of their starts."""
    unmatched: Columns
    """With `time`, and `is_last` for the last record of its key."""

    def __len__(self) -> int:
        return len(self.pairs["key"])


@dataclass(frozen=True)
class Log:
    """All that one device did."""

    device: Device
    host: Host
    counts: Counts
    tables: dict[str, Matched]

    def streams(self, keys: Array) -> Array:
        return self.host.stream_of(keys) if self.device.platform.is_v6 else keys >> 16

    def tasks(self, keys: Array) -> Array:
        return keys if self.device.platform.is_v6 else keys & 0xFFFF


def _by_key(kind: Kind, records: Columns, by_time: Array) -> tuple[Array, Array]:
    """Places in `by_time` in order of key, and for each whether the next one has the same key."""
    if kind.key_fields:
        keys = records["key"].astype(np.uint64)
        for name in kind.key_fields:
            keys = keys << np.uint64(kind.fields[name].count) | records[name]
        places = np.argsort(keys := keys[by_time], kind="stable")
        keys = keys[places]
    else:  # the place fits beside the key, and a plain sort is several times faster
        packed = np.empty((len(by_time), 2), "<u4")
        places, keys = packed.T
        for part in batches(len(by_time)):
            keys[part] = records["key"][by_time[part]]
            places[part] = np.arange(*part.indices(len(by_time)))
        packed.view("<u8").sort(axis=0)
    return places, np.append(keys[1:] == keys[:-1], False)[: len(keys)]


def _pair(kind: Kind, records: Columns, device: Device, losses: Array) -> Matched:
    by_time = np.argsort(records["ticks"], kind="stable").astype(np.uint32)
    places, goes_on = _by_key(kind, records, by_time)
    rows = by_time[places]
    is_end = records["is_end"][rows]
    opens = goes_on & ~is_end & np.roll(is_end, -1)
    is_alone = ~opens & ~np.roll(opens, 1)
    end_of, is_start = np.empty_like(by_time), np.zeros(len(rows), bool)
    end_of[places[opens]], is_start[places[opens]] = rows[1:][opens[:-1]], True
    starts, ends, alone = by_time[is_start], end_of[is_start], rows[is_alone]

    unmatched = {name: column[alone] for name, column in records.items()}
    unmatched |= {"time": device.clock(unmatched.pop("ticks")), "is_last": ~goes_on[is_alone]}
    ticks, indices = records.pop("ticks"), records.pop("record_index")
    pairs = {name: column[starts] for name, column in records.items() if name != "is_end"}
    pairs |= {"start_time": device.clock(ticks[starts]), "end_time": device.clock(ticks[ends])}
    # Two records lie across a loss if they are not in the same stretch between losses.
    bounds = np.searchsorted(indices, losses)
    stretches = np.repeat(np.arange(len(losses) + 1, dtype=np.uint32), np.diff(bounds, prepend=0, append=len(indices)))
    return Matched(kind, pairs | {"may_hide_loss": stretches[starts] != stretches[ends]}, unmatched)


def match(reader: BundleReader) -> Log:
    device = read_device(reader)
    host = read_host(reader, device)
    decoded = decode(reader, device, host.has_expanded_ids)
    kinds = device.platform.kinds
    tables = {kind.table: _pair(kind, decoded.records.pop(kind.table), device, decoded.losses) for kind in kinds}
    return Log(device, host, decoded.counts, tables)
