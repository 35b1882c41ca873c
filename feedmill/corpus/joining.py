"""Joining the tokens of finished subsets while later ones are still being tokenized, so that the merge finds it done.

This only saves time. Joined files have a receipt under their parts' hashes, and a merge that finds none copies those.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from feedmill import storage
from feedmill.corpus.plan import TokenizePlan
from feedmill.errors import FeedmillError
from feedmill.planning import Done
from feedmill.receipts import Receipt, Stage, Tally


class EarlyJoin:
    def __init__(self, plan: TokenizePlan) -> None:
        self._plan, output = plan, plan.config.target
        self._roles = [f"{dataset}.bin" for dataset in plan.build.handler.datasets]
        self.stage = Stage(folder=storage.join(output.control_folder, "joined"), recipe={})
        # S3 joins on its server, and with Dask no data passes through the flow's process.
        is_local = (
            storage.is_local(output.folder) and storage.is_local(output.work_folder) and not plan.config.uses_dask
        )
        is_worth_it = 1 < plan.execution.workers < len(plan.work.subsets)
        self._is_on = is_local and is_worth_it and not plan.config.pack

    def _key(self, done: Sequence[Done]) -> str:
        return self.stage.key([item.receipt.files[role].content_hash for item in done for role in self._roles])

    def find(self, done: Sequence[Done]) -> Receipt | None:
        """Of one source's subsets. Its files have their roles."""
        return self.stage.find(self._key(done)) if self._is_on else None

    @contextmanager
    def cleared_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            with suppress(FeedmillError):  # the next run tries again
                storage.remove_local_tree(self.stage.folder)

    def following(self, results: Iterable[Done]) -> Iterator[Done]:
        """The same results."""
        remaining = iter(results)
        if self._is_on:
            storage.remove_local_tree(self.stage.folder)  # what a killed run left
            for own in self._plan.places.values():
                yield from self._join(islice(remaining, own.stop - own.start))
        yield from remaining

    def _join(self, results: Iterable[Done]) -> Iterator[Done]:
        done, copied = list[Done](), 0
        with self.stage.writing(are_final=True) as files:
            for item in results:
                yield item
                done.append(item)
                if copied or not item.reused:  # until then, the published files may be the right ones
                    for each, role in ((each, role) for each in done[copied:] for role in self._roles):
                        for block in self._plan.work.stage.read(each.receipt, role):
                            files[role].write(block)
                    copied = len(done)
        if copied:
            self.stage.save(self._key(done), files, Tally())
