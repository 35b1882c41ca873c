"""Joining work files while later ones are still being built, so that the disk and the hash need no time of their own.

It only saves time: `Staging.join_work` takes such a file if it holds exactly the wanted pieces, and else joins anew.
"""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from feedmill.core import storage
from feedmill.core.errors import FeedmillError
from feedmill.core.publish.outputs import Output
from feedmill.core.work.receipts import Receipt, Stage
from feedmill.core.work.units import AnyUnit, Done

Pieces = tuple[str, ...]


def _pieces(receipts: Sequence[Receipt], role: str) -> Pieces:
    return tuple(receipt.files[role].name for receipt in receipts)


class EarlyJoin:
    """Only the holder of the output's lock may use one."""

    def __init__(self, output: Output) -> None:
        self._folder = storage.join(output.control_folder, "early")
        self._open: list[storage.Writer] = []
        self._finished: dict[Pieces, storage.Writer] = {}

    def clear(self) -> None:
        for writer in self._open:
            writer.abort()
        self._open, self._finished = [], {}
        storage.remove_local_tree(self._folder)  # also what a killed run has left

    def _begin(self) -> storage.Writer:
        uri = storage.join(self._folder, f"{uuid.uuid4().hex}.part")
        self._open.append(storage.Writer(uri, uri, hashlib.sha256(), durable=True))
        return self._open[-1]

    def _join(self, results: Iterable[Done[AnyUnit]], stage: Stage, roles: list[str]) -> Iterator[Done[AnyUnit]]:
        receipts, writers, written, has_failed = list[Receipt](), dict[str, storage.Writer](), 0, False
        for item in results:
            yield item
            receipts.append(item.receipt)
            if has_failed or (item.reused and not writers):  # while all is reused, the published file may stay
                continue
            has_failed = True
            with suppress(FeedmillError):  # the join that follows will meet it again, with retries
                writers = writers or {role: self._begin() for role in roles}
                for role, writer in writers.items():
                    for block in stage.read_all(receipts[written:], role):
                        writer.write(block)
                written, has_failed = len(receipts), False
        with suppress(FeedmillError):
            for role, writer in () if has_failed else writers.items():
                writer.finish()
                self._finished[_pieces(receipts, role)] = writer

    def following(
        self, results: Iterator[Done[AnyUnit]], sizes: Iterable[int], stage: Stage, roles: list[str]
    ) -> Iterator[Done[AnyUnit]]:
        """The same results. For each role, each run of `sizes` of them becomes one file."""
        if storage.is_local(self._folder) and storage.is_local(stage.folder):
            for size in sizes:
                yield from self._join(islice(results, size), stage, roles)
        yield from results

    def take(self, receipts: Sequence[Receipt], role: str, target: str) -> storage.Writer | None:
        """Move the join of these work files to `target`, if there is one."""
        if writer := self._finished.pop(_pieces(receipts, role), None):
            storage.rename(writer.uri, target)
        return writer
