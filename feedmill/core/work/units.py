"""The unit: anything that is built once and then reused. Finding its receipt, or else building it, is written here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, TypeVar

from feedmill.core import progress
from feedmill.core.report.manifest import SubsetCounts
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles

Explained = tuple[str, int, str | None]
"""A unit's name, its size in bytes, and the reason why a run would build it, or None."""


class Unit(Protocol):
    """It travels to a worker and back, so it holds plain values. It may note what it has learned of its input."""

    stage: Stage
    reports_progress: ClassVar[bool] = False
    """Whether `build` moves the progress bar while it works."""

    @property
    def name(self) -> str: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def source(self) -> str:
        """A place on the storage that it reads from."""
        return self.stage.folder

    def key(self) -> str:
        """The hash of all that decides its files. After `build`, it must stand for the input that was really read."""

    def build(self, files: WorkFiles) -> Tally: ...

    def find(self) -> Receipt | None:
        return self.stage.find(self.key())


AnyUnit = TypeVar("AnyUnit", bound=Unit)


@dataclass(frozen=True, slots=True)
class Done(Generic[AnyUnit]):
    unit: AnyUnit
    receipt: Receipt
    reused: bool


def find_done(unit: AnyUnit) -> Done[AnyUnit] | None:
    receipt = unit.find() if unit.stage.may_reuse else None
    return Done(unit, receipt, reused=True) if receipt else None


def build(unit: AnyUnit) -> Done[AnyUnit]:
    with unit.stage.writing() as files:
        tally = unit.build(files)
    return Done(unit, unit.stage.save(unit.key(), files, tally), reused=False)


def complete(unit: AnyUnit) -> Done[AnyUnit]:
    done = find_done(unit) or build(unit)
    progress.advance(unit.size_bytes if done.reused or not unit.reports_progress else 0)
    return done


def explain(units: Iterable[Unit]) -> Iterator[Explained]:
    """For a dry run. This writes nothing."""
    for unit in units:
        why = "it has no result for these files and settings" if unit.stage.may_reuse else "no earlier work is used"
        yield unit.name, unit.size_bytes, None if find_done(unit) else why


def count_reuse(done: Iterable[Done[AnyUnit]]) -> SubsetCounts:
    reused = [item.reused for item in done]
    return SubsetCounts(total=len(reused), reused=sum(reused))
