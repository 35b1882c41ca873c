"""Joining the tokens of finished subsets while later ones are still being tokenized, so that the merge finds it done.

This only saves time. A joined file has a receipt under its parts' hashes, and a merge that finds none copies those.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, product

from feedmill.core import storage
from feedmill.core.errors import FeedmillError
from feedmill.core.publish.swapping import Staging
from feedmill.core.work.receipts import Stage, Tally
from feedmill.core.work.subsets import Done
from feedmill.corpus.plan import TokenizePlan


class _GivenUpError(Exception):
    """The merge will meet the cause again, where it is retried or reported."""


@contextmanager
def _or_give_up() -> Iterator[None]:
    try:
        yield
    except FeedmillError as error:
        raise _GivenUpError from error


class EarlyJoin:
    def __init__(self, plan: TokenizePlan) -> None:
        self._plan, config, output = plan, plan.config, plan.config.target
        self._roles = [f"{dataset}.bin" for dataset in plan.build.handler.datasets]
        self._stage = Stage(folder=output.early_folder, recipe={}, writes_finals=True)
        # S3 joins on its server, and with Dask no data passes through the flow's process.
        is_local = storage.is_local(output.folder) and storage.is_local(output.work_folder) and not config.uses_dask
        self._is_on = is_local and not config.pack and 1 < plan.execution.workers < len(plan.work.subsets)

    def _key(self, done: Sequence[Done], role: str) -> str:
        return self._stage.key(role, [item.receipt.files[role].content_hash for item in done])

    def hand_over(self, done: Sequence[Done], role: str, staging: Staging, path: str) -> bool:
        """Make the joined file of one source's subsets the staged file `path`, if there is one."""
        if not (receipt := self._stage.find(self._key(done, role)) if self._is_on else None):
            return False
        return staging.take_over(path, self._stage, receipt, role, keeps_source=False)

    @contextmanager
    def cleared_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            with suppress(FeedmillError):  # the output's next owner tries again
                storage.remove_local_tree(self._stage.folder)

    def following(self, results: Iterable[Done]) -> Iterator[Done]:
        """The same results."""
        remaining = iter(results)
        with suppress(_GivenUpError):
            for own in self._plan.places.values() if self._is_on else ():
                yield from self._join(islice(remaining, own.stop - own.start))
        yield from remaining

    def _join(self, results: Iterable[Done]) -> Iterator[Done]:
        done, copied = list[Done](), 0
        with ExitStack() as stack:
            joined = {role: stack.enter_context(self._stage.writing()) for role in self._roles}
            for item in results:
                yield item
                done.append(item)
                if copied or not item.reused:  # until then, the published files may be the right ones
                    with _or_give_up():
                        for each, role in product(done[copied:], joined):
                            for block in self._plan.work.stage.read(each.receipt, role):
                                joined[role][role].write(block)
                    copied = len(done)
            with _or_give_up():
                for role in (role for role in joined if joined[role].writers):
                    joined[role].close(role)
                    self._stage.save(self._key(done, role), joined[role], Tally())
