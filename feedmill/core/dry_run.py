"""What a run would do."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, SerializeAsAny

from feedmill.core.report.manifest import Result, SubsetCounts
from feedmill.core.report.summaries import Summary, count, size
from feedmill.core.settings import Model, Settings

if TYPE_CHECKING:
    from feedmill.core.work.units import Explained

SHOWN_SUBSETS = 20


class PlannedUnit(Model):
    name: str
    size_bytes: int
    action: Literal["reuse", "rebuild"]
    why: str | None


class DryRun(Result):
    job: str = ""
    status: Literal["dry_run"] = "dry_run"
    config: dict[str, Any]
    keys_without_effect: list[str]
    subsets: SubsetCounts
    plan: list[PlannedUnit]
    warnings: list[str]
    estimate: SerializeAsAny[Result] | None = Field(None, exclude_if=lambda estimate: not estimate)

    @classmethod
    def of(
        cls,
        config: Settings,
        units: Iterable["Explained"],
        warnings: Iterable[str] = (),
        estimate: Result | None = None,
    ) -> Self:
        plan = [
            PlannedUnit(name=name, size_bytes=n, action="rebuild" if why else "reuse", why=why)
            for name, n, why in units
        ]
        return cls(
            config=config.model_dump(mode="json"),
            keys_without_effect=config.keys_without_effect(),
            subsets=SubsetCounts(total=len(plan), reused=sum(not unit.why for unit in plan)),
            plan=plan,
            warnings=list(warnings),
            estimate=estimate,
        )

    def summarize(self) -> Summary:
        import yaml

        subsets, to_build = self.subsets, [unit for unit in self.plan if unit.why]
        lines = [yaml.safe_dump(self.config, allow_unicode=True, sort_keys=False)]
        if self.keys_without_effect:
            lines.append(f"Keys without effect: {', '.join(self.keys_without_effect)}")
        reused = f"{subsets.reused:,} of {count(subsets.total, 'subset')}"
        lines.append(f"A run would reuse {reused}, and rebuild {len(to_build):,}.")
        lines += [f"  {unit.name} ({size(unit.size_bytes)}): {unit.why}" for unit in to_build[:SHOWN_SUBSETS]]
        if len(to_build) > SHOWN_SUBSETS:
            lines.append(f"  and {len(to_build) - SHOWN_SUBSETS:,} more; --json lists all")
        return Summary(lines + (self.estimate.summarize().lines if self.estimate else []))
