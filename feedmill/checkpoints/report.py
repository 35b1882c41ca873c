"""The report of `checkpoint`, and its summary: where it first goes wrong, how badly, and whether by rounding."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from feedmill.checkpoints.config import Part
from feedmill.checkpoints.figures import SlotFigures, TableFigures
from feedmill.checkpoints.findings import EXIT_STATUSES, Finding, Verdict
from feedmill.checkpoints.judging import Facts
from feedmill.core.errors import ExitStatus
from feedmill.core.publish.outputs import PAGE
from feedmill.core.report.manifest import FORMAT_VERSION, FailedRunError, Report, Result
from feedmill.core.report.summaries import Bar, Chart, Summary, count, name_some

SHOWN_FINDINGS = 20


Absent = Field(None, exclude_if=lambda value: value is None)


class Divergence(TypedDict):
    step: int | None
    part: Part


class StepVerdicts(TypedDict):
    step: int | None
    parts: dict[Part, Verdict]


class DiffReport(Result):
    """`tables` and the arrays are those of `step`: the first that diverges, or else the last."""

    model_config = ConfigDict(extra="allow")

    job: str = "diff"
    format_version: int = FORMAT_VERSION
    status: Literal["ok", "failed"] = "ok"
    verdict: Verdict
    problems: list[Finding]
    warnings: list[str]
    """The codes of `notes`."""
    notes: list[Finding]
    steps: list[StepVerdicts]
    first_divergence: Divergence | None
    passing_config: Facts | None
    task_config_differences: dict[str, dict[str, str]]
    step: int | None
    tables: dict[str, TableFigures]
    tables_only_in_test: list[str]
    tables_only_in_golden: list[str]
    variables: dict[str, SlotFigures] | None = Absent
    features: dict[str, SlotFigures] | None = Absent
    losses: dict[str, SlotFigures] | None = Absent
    drift: Facts | None = Absent

    def summarize(self) -> Summary:
        facts = self.model_dump(mode="json")
        return Summary(list(describe(facts)), charts=_charts(facts["tables"]))

    def warning_texts(self) -> list[str]:
        return [note["message"] for note in self.notes]

    def exit_status(self) -> ExitStatus:
        return EXIT_STATUSES[self.verdict]


class CheckpointReport(DiffReport, Report):
    """Its rows are the dump's stored rows, and its subsets checks."""

    row_word, subset_word, libraries = "stored row", "check", ()

    def describe_use(self) -> str:
        return ""


class VerdictError(FailedRunError):
    report: CheckpointReport

    @classmethod
    def of(cls, report: CheckpointReport) -> "VerdictError":
        return cls(f"The verdict is {report.verdict}. See {report.folder}/{PAGE}.", report)


def _some(names: list[str], total: int) -> str:
    return f"({total:,}): {', '.join(names[:5])}{', ...' * (total > len(names[:5]))}"


def _one_sided(facts: Facts, what: str, indent: str = "") -> Iterator[str]:
    for side in ("test", "golden"):
        if names := facts.get(f"{what}_only_in_{side}"):
            total = facts.get(f"{what}_only_in_{side}_count", len(names))
            yield f"{indent}{what} only in {side} {_some(names, total)}"


def _health(name: str, figures: Facts) -> str:
    norm = f", L2 norm {figures['l2_norm']:.4g}" if "l2_norm" in figures else ""
    largest = figures["max_magnitude"]
    return f"  {name}: {figures['nan']:,} NaN, {figures['inf']:,} infinite, largest {largest:.4g}{norm}"


def _slot(name: str, slot: Facts, shared: int) -> Iterator[str]:
    if "elements_compared" not in slot:
        yield f"  {name}: dim {slot['dim_test']} against {slot['dim_golden']}"
        return
    if not slot["elements_mismatched"]:
        yield f"  {name}: " + (f"close, at most {slot['max_abs_diff']:.3g} apart" if slot["max_abs_diff"] else "equal")
        return
    beyond = slot["keys_beyond_rounding"]
    cause = "no more than rounding" if not beyond else f"beyond rounding in {beyond:,} of {count(shared, 'row')}"
    yield f"  {name}: {slot['elements_mismatched']:,} of {slot['elements_compared']:,} elements differ, {cause}"
    yield f"    keys {_some(slot['keys_mismatched'], slot['keys_mismatched_count'])}"
    if at := slot["max_abs_at"]:
        yield f"    worst: key {at['key']}, column {at['column']}, {at['test']:.9g} against {at['golden']:.9g}"
    if odd := [
        f"{slot[each]:,} {each.replace('_', ' in ')}"
        for each in ("nan_test", "nan_golden", "inf_test", "inf_golden")
        if slot[each]
    ]:
        yield f"    {', '.join(odd)}"
    if by_rank := slot["keys_mismatched_by_rank"]:
        yield f"    by rank: {name_some([f'{number:,} on {rank}' for rank, number in enumerate(by_rank) if number], 8)}"


def _tables(report: Facts) -> Iterator[str]:
    yield from _one_sided(report, "tables")
    for name, table in report["tables"].items():
        if "keys" in table:
            yield f"{name}: {count(table['keys'], 'key')}"
            for slot, figures in table["slots"].items():
                yield _health(slot, figures)
                if keys := figures.get("keys_not_finite"):
                    yield f"    keys {_some(keys, figures['keys_not_finite_count'])}"
            continue
        yield f"{name}: {count(table['keys_shared'], 'shared key')}, overlap {table['key_overlap']:.6g}"
        yield from (*_one_sided(table, "keys", "  "), *_one_sided(table, "slots", "  "))
        for slot, figures in table["slots"].items():
            yield from _slot(slot, figures, table["keys_shared"])


def _arrays(report: Facts, kind: str) -> Iterator[str]:
    yield f"{kind}: {len(report[kind]):,} checked"
    yield from _one_sided(report, kind, "  ")
    for name, array in report[kind].items():
        if "nan" in array:
            yield _health(name, array)
        elif "index" not in array:
            yield f"  {name}: {array['form_test']} against {array['form_golden']}"
        elif array["elements_mismatched"]:
            differing = f"{array['elements_mismatched']:,} of {count(array['elements_compared'], 'element')} differ"
            yield f"  {name}: {differing}; at {array['index']}, {array['test']} against {array['golden']}"


def describe(report: Facts) -> Iterator[str]:
    first, steps = report["first_divergence"], [each["step"] for each in report["steps"] if each["step"] is not None]
    at_step = f" at step {first['step']}" if first and first["step"] is not None else ""
    where = f", first in {first['part']}{at_step}" if first else ""
    yield f"{report['verdict'].upper()}{where}" + (f" (steps checked: {', '.join(map(str, steps))})" if steps else "")
    yield from (f"{problem['code']}: {problem['message']}" for problem in report["problems"][:SHOWN_FINDINGS])
    if len(report["problems"]) > SHOWN_FINDINGS:
        yield f"and {len(report['problems']) - SHOWN_FINDINGS:,} more; --json lists all"
    yield from _tables(report)
    for kind in filter(report.__contains__, ("features", "variables", "losses")):
        yield from _arrays(report, kind)
    if drift := report.get("drift"):
        yield f"Since {drift['since']}:"
        yield from (f"  {kind} table {name}" for kind in ("new", "gone") for name in drift[f"tables_{kind}"])
        for name, table in drift["tables"].items():
            changed = "another dim" if table["keys_changed"] is None else f"{table['keys_changed']:,} changed"
            yield f"  {name}: {count(table['keys_new'], 'new key')}, {table['keys_gone']:,} gone, {changed}"
    for key, values in report["task_config_differences"].items():
        yield f"task_config {key}: {values['test']} against {values['golden']}"
    if passing := report["passing_config"]:
        import yaml

        yield "If both runs are good, this config would pass them:"
        text = yaml.safe_dump(passing, default_flow_style=None, allow_unicode=True)
        yield from (f"  {line}" for line in text.splitlines())


def _charts(tables: Facts) -> list[Chart]:
    slots = {f"{name}/{slot}": figures for name, table in tables.items() for slot, figures in table["slots"].items()}
    sizes: Counter[str] = Counter()
    for figures in slots.values():
        sizes.update(figures.get("histogram", {}))
    shares = [
        Bar(name, [wrong / total, 1 - wrong / total], f"{wrong:,} of {total:,}")
        for name, figures in slots.items()
        if (total := figures.get("elements_compared"))
        for wrong in [figures["elements_mismatched"]]
    ]
    largest = [Bar(name, [top], f"{top:.4g}") for name, each in slots.items() if (top := each.get("max_magnitude"))]
    return [
        Chart("Elements that differ, by table", shares, ["Differ", "Close"]),
        Chart.of_counts("Differences by size", {f"from {size}": sizes[size] for size in sorted(sizes, key=float)}),
        Chart.of_counts("Keys", {name: table["keys"] for name, table in tables.items() if "keys" in table}),
        Chart("Largest magnitude", largest),
    ]
