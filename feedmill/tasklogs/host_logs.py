"""The host's log files. Each has an `unaging` and an `aging` part, in slices."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from feedmill.core.arrays import Array
from feedmill.core.work.bundles import BundleReader
from feedmill.tasklogs.folders import HOST_FOLDER, slices_of
from feedmill.tasklogs.slices import RecordReader, runs_of

MAGIC = 0x5A5A
_HEAD = {"magic": ("<u2", 0), "level": ("<u2", 2), "thread": ("<u4", 8), "ticks": ("<u8", 16)}


def record_type(size_bytes: int, **fields: tuple[Any, int]) -> np.dtype[Any]:
    """Each field with its type and offset, beside those that all records start with."""
    formats, offsets = zip(*(_HEAD | fields).values(), strict=True)
    return np.dtype({"names": list(_HEAD | fields), "formats": formats, "offsets": offsets, "itemsize": size_bytes})


class HostLogs:
    def __init__(self, reader: BundleReader) -> None:
        self._reader, self.notes = reader, list[str]()

    def _slices(self, name: str) -> list[dict[int, str]]:
        return [
            slices_of(self._reader.bundle, re.escape(f"{HOST_FOLDER}/{age}.{name}")) for age in ("unaging", "aging")
        ]

    def contents(self, name: str) -> list[bytes]:
        contents = []
        for slices in self._slices(name):
            runs = [b"".join(map(self._reader.read, names)) for names in runs_of(slices)]
            # Before a missing slice, the last line may be half a name.
            contents += [run.rpartition(b"\n")[0] for run in runs[:-1]] + runs[-1:]
        return contents

    def dictionary(self, name: str, prefix: str = "") -> dict[int, str]:
        text = "\n".join(data.decode("utf-8-sig", "replace") for data in self.contents(f"additional.{name}"))
        return {int(number): entry for number, entry in re.findall(rf"(?m)^{prefix}([0-9]{{1,20}}):([^\r\n]+)", text)}

    def records(self, name: str, kind: np.dtype[Any]) -> Iterator[Array]:
        """Blocks of the records that are not damaged. The first is empty, so that there always is one."""
        reader, is_damaged = RecordReader(self._reader, kind.itemsize, MAGIC, 0), False
        blocks = (block.view(kind)[:, 0] for slices in self._slices(name) for block in reader.read(slices))
        for rows in chain([np.empty(0, kind)], blocks):
            is_damaged |= not (is_good := rows["magic"] == MAGIC).all()
            yield rows if is_good.all() else rows[is_good]
        if is_damaged or reader.missing_slices:
            log = name.removesuffix(".data").rpartition(".")[2]
            self.notes.append(f"the host's {log} is damaged or lacks slices, so some names may be missing or wrong")
