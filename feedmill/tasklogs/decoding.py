"""From a device's records to columns, for each kind of record."""

from dataclasses import dataclass

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.settings import Model
from feedmill.core.work.bundles import BundleReader
from feedmill.tasklogs import platforms
from feedmill.tasklogs.device import Device
from feedmill.tasklogs.folders import SLICES, slices_of
from feedmill.tasklogs.platforms import FUNCTION, MAGIC, MAGIC_VALUE, Bits, Kind
from feedmill.tasklogs.slices import Columns, GrowingColumns, RecordReader

DECODED_BYTES = 32
"""No field lies further into a record."""


class Counts(Model):
    records: int = 0
    bad_magic: int = 0
    other_records: int = 0
    skipped_bytes: int = 0
    missing_slices: int = 0
    sequence_gaps: int = 0


@dataclass(frozen=True)
class Decoded:
    records: dict[str, Columns]
    """By table, in file order. `key` is stream and task in 32 bits, or on v6 the task."""
    counts: Counts
    losses: Array
    """The index of each record before which others may be lost."""


def _field(words: Array, bits: Bits) -> Array:
    values = words[:, bits.offset // 2] >> bits.first & (1 << bits.count) - 1
    return values.astype(np.uint8) if bits.count <= 8 else values


def _keys(words: Array, device: Device, has_expanded_ids: bool) -> Array:
    a, b = (_field(words, word).astype(np.uint32) for word in (platforms.STREAM_WORD, platforms.TASK_WORD))
    if device.platform.is_v6:
        return b << 16 | a
    if has_expanded_ids:
        task_type = _field(words, platforms.TASK_TYPE)
        is_swapped = (a & 0x8000 > 0) & (task_type != 3) & (task_type != 4)
        return np.where(is_swapped, (b & 0x7FFF) << 16 | b & 0x8000 | a & 0x7FFF, (a & 0x7FFF) << 16 | b)
    swapped = (b & 0x07FF) << 16 | a & 0x0FFF | b & 0xF000
    plain = np.where(a & 0x2000, swapped, (a & 0x07FF) << 16 | b)
    return np.where(a & 0x1000, (a & 0x07FF) << 16 | b & 0x1FFF | a & 0xE000, plain)


class _Decoder:
    def __init__(self, folder: str, device: Device, has_expanded_ids: bool) -> None:
        self._folder, self._device, self._has_expanded_ids = folder, device, has_expanded_ids
        self._last_sequence = np.empty(0, np.uint8)
        self.tables = {kind.table: GrowingColumns() for kind in device.platform.kinds}
        self.gaps: list[Array] = []
        self.good_records = 0

    def add(self, block: Array, first_index: int) -> None:
        words = np.ascontiguousarray(block[:, :DECODED_BYTES]).view("<u2")
        is_good = _field(words, MAGIC) == MAGIC_VALUE
        good = np.flatnonzero(is_good)
        sequence = np.append(self._last_sequence, _field(words, platforms.SEQUENCE)[good])
        self.gaps.append(good[1 - len(self._last_sequence) :][np.diff(sequence) % 16 != 1] + first_index)
        self._last_sequence, self.good_records = sequence[-1:], self.good_records + len(good)
        starts = _field(words, FUNCTION) & 0b111110
        for kind in self._device.platform.kinds:
            rows = np.flatnonzero(is_good & (starts == kind.start_function))
            self.tables[kind.table].add(self._columns(kind, words.take(rows, axis=0), rows + first_index))

    def _columns(self, kind: Kind, words: Array, indices: Array) -> Columns:
        ticks = words.view("<u8")[:, platforms.TICKS_OFFSET // 8].copy()
        if not (is_possible := self._device.clock.is_in_range(ticks)).all():
            raise InputError(
                f"{self._folder}: record {indices[is_possible.argmin()]:,} lies more than a century from the capture's "
                "start, so the slices or the clock files are damaged. Copy them again."
            )
        return {
            "record_index": indices,
            "ticks": ticks,
            "is_end": _field(words, FUNCTION) != kind.start_function,
            "key": _keys(words, self._device, self._has_expanded_ids),
            "task_type": _field(words, platforms.TASK_TYPE),
        } | {name: _field(words, bits) for name, bits in kind.fields.items()}


def decode(reader: BundleReader, device: Device, has_expanded_ids: bool) -> Decoded:
    size_bytes, decoder = device.platform.record_bytes, _Decoder(reader.bundle.folder, device, has_expanded_ids)
    source = RecordReader(reader, size_bytes, MAGIC_VALUE, MAGIC.offset)
    decoder.add(np.empty((0, size_bytes), np.uint8), 0)  # gives each column its type
    for block in source.read(slices_of(reader.bundle, SLICES)):
        decoder.add(block, source.records)
    records = {table: columns.finish() for table, columns in decoder.tables.items()}
    gaps = np.concatenate(decoder.gaps)
    counts = Counts(
        records=source.records,
        bad_magic=source.records - decoder.good_records,
        other_records=decoder.good_records - sum(len(columns["key"]) for columns in records.values()),
        skipped_bytes=source.skipped_bytes,
        missing_slices=source.missing_slices,
        sequence_gaps=len(gaps),
    )
    # A whole slice usually holds a multiple of 16 records, so the counter does not show that it is missing.
    return Decoded(records, counts, np.union1d(gaps, np.array(source.run_starts, np.int64)))
