"""The report of `checkpoint`, and its summary: where it first goes wrong, how badly, and whether by rounding."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from feedmill.checkpoints.config import Part
from feedmill.checkpoints.figures import SlotFigures, TableFigures
from feedmill.checkpoints.findings import EXIT_STATUSES, Finding, Verdict
from feedmill.checkpoints.history import StepPoint
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.plan import EXPORT_FOLDER
from feedmill.checkpoints.tables import EMBEDDING
from feedmill.core.errors import ExitStatus
from feedmill.core.publish.outputs import PAGE
from feedmill.core.report.manifest import FORMAT_VERSION, FailedRunError, Report, Result
from feedmill.core.report.summaries import Bar, Chart, Plot, Summary, count, name_some

SHOWN_FINDINGS = 20
PART_NAMES = {"sparse": "the tables", "dense": "the dense variables", "batch": "the batches", "loss": "the losses"}
OF_THE_COURSE = ("dead_table", "sudden_growth")
"""The warnings that the summary itself has."""


Absent = Field(None, exclude_if=lambda value: value is None)


class Divergence(TypedDict):
    step: int | None
    part: Part


class StepVerdicts(TypedDict):
    step: int | None
    parts: dict[Part, Verdict]


class DiffReport(Result):
    """`tables` and the arrays are of `step`: the first to fail beyond rounding, the first to fail, or the last."""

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
    history: list[StepPoint] = []
    first_divergence: Divergence | None
    first_beyond_rounding: Divergence | None = None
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
        return Summary(list(describe(facts)), charts=_charts(facts["tables"]), plots=_plots(self.history))

    def warning_texts(self) -> list[str]:
        return list(dict.fromkeys(note["message"] for note in self.notes))

    def exit_status(self) -> ExitStatus:
        return EXIT_STATUSES[self.verdict]


class CheckpointReport(DiffReport, Report):
    """Its rows are the dump's stored rows, and its subsets checks."""

    row_word, subset_word, libraries = "stored row", "check", ()

    def describe_use(self) -> str:
        return ""

    def summarize(self) -> Summary:
        summary = super().summarize()
        if exported := [file for file in self.outputs if file.path.startswith(f"{EXPORT_FOLDER}/")]:
            summary.lines.append(f"Exported {count(len(exported), 'table')} to {self.folder}/{EXPORT_FOLDER}.")
        return summary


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
            shown = [_named(name, facts) for name in names[:5]]
            yield f"{indent}{what} only in {side} {_some(shown, total)}"


def _health(name: str, figures: Facts) -> str:
    norm = f", L2 norm {figures['l2_norm']:.4g}" if "l2_norm" in figures else ""
    largest = figures["max_magnitude"]
    return f"  {name}: {figures['nan']:,} NaN, {figures['inf']:,} infinite, largest {largest:.4g}{norm}"


def _named(key: str, table: Facts) -> str:
    if not (names := table.get("key_names", {}).get(key)):
        return key
    value = (
        "a reserved id" if "value" not in names else "missing" if names["value"] is None else f"{names['value']!r:.60}"
    )
    return f"{key} ({names['column']}: {value})"


def _bad_keys(kind: str, slot: Facts, table: Facts) -> Iterator[str]:
    if not (keys := slot.get(kind)):
        return
    yield f"    keys {_some([_named(key, table) for key in keys[:5]], slot[f'{kind}_count'])}"
    columns = {column or "no column": number for column, number in slot.get("keys_by_column", {}).items()}
    if len(columns) > 1:
        yield f"    by column: {name_some([f'{number:,} in {column}' for column, number in columns.items()])}"
    elif columns and slot[f"{kind}_count"] > 1:
        yield f"    all of them belong to {next(iter(columns))}"


def _slot(name: str, slot: Facts, table: Facts) -> Iterator[str]:
    shared = table["keys_shared"]
    if "elements_compared" not in slot:
        yield f"  {name}: dim {slot['dim_test']} against {slot['dim_golden']}"
        return
    if not slot["elements_mismatched"]:
        how = f"close, at most {slot['max_abs_diff']:.3g} apart" if slot["max_abs_diff"] else "equal"
        yield f"  {name}: {how}" + (f", but {slot['inf_test']:,} infinite on both sides" if slot["inf_test"] else "")
        return
    beyond = slot["keys_beyond_rounding"]
    cause = "no more than rounding" if not beyond else f"beyond rounding in {beyond:,} of {count(shared, 'row')}"
    yield f"  {name}: {slot['elements_mismatched']:,} of {slot['elements_compared']:,} elements differ, {cause}"
    yield from _bad_keys("keys_mismatched", slot, table)
    if at := slot["max_abs_at"]:
        key = _named(at["key"], table)
        yield f"    worst: key {key}, column {at['column']}, {at['test']:.9g} against {at['golden']:.9g}"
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
    if report["tables_only_in_test"] and report["tables_only_in_golden"]:
        yield "If a table was renamed, pair its two names in the key tables."
    for name, table in report["tables"].items():
        if "keys" in table:
            yield f"{name}: {count(table['keys'], 'key')}"
            for slot, figures in table["slots"].items():
                yield _health(slot, figures)
                yield from _bad_keys("keys_not_finite", figures, table)
            continue
        yield f"{name}: {count(table['keys_shared'], 'shared key')}, overlap {table['key_overlap']:.6g}"
        yield from (*_one_sided(table, "keys", "  "), *_one_sided(table, "slots", "  "))
        for slot, figures in table["slots"].items():
            yield from _slot(slot, figures, table)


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


def _where(place: Facts) -> str:
    return PART_NAMES[place["part"]] + ("" if place["step"] is None else f" at step {place['step']}")


def describe(report: Facts) -> Iterator[str]:
    first, fault = report["first_divergence"], report["first_beyond_rounding"]
    steps = [str(each["step"]) for each in report["steps"] if each["step"] is not None]
    where = "" if not first else f", first in {_where(first)}"
    if fault and fault != first:
        where = f", first beyond rounding in {_where(fault)}"
    elif report["status"] == "ok" and "not_compared" in report["warnings"]:
        where = " in what was checked, which is not all of the dump"
    noun = "step" if len(steps) == 1 else "steps"
    yield f"{report['verdict'].upper()}{where}" + (f" (checked {noun} {', '.join(steps)})" if steps else "")
    if fault and fault != first:
        yield f"Differences that are no more than rounding start in {_where(first)}."
    yield from (note["message"] for note in report["notes"] if note["code"] in OF_THE_COURSE)
    yield from dict.fromkeys(f"{each['code']}: {each['message']}" for each in report["problems"][:SHOWN_FINDINGS])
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

        yield "All of that is no more than rounding. If both runs are good, this config would pass them:"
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


def _plots(history: list[StepPoint]) -> list[Plot]:
    """The tables whose figure has moved most come first, since not all may be drawn."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for step, tables in ((point["step"], point["tables"]) for point in history if point["step"] is not None):
        for name, table in tables.items():
            figures = {
                "Largest difference": table["max_abs_diff"],
                "L2 norm of the embeddings": table["l2_norms"].get(EMBEDDING),
                "Rows": table["rows"],
            }
            for title, figure in figures.items():
                series.setdefault(title, {}).setdefault(name, []).extend([] if figure is None else [(step, figure)])

    def movement(pair: tuple[str, list[tuple[float, float]]]) -> float:
        values = [value for _, value in pair[1]] or [0]
        return max(values) / max(min(values), 1e-45)

    ranked = {title: dict(sorted(lines.items(), key=movement, reverse=True)) for title, lines in series.items()}
    return [Plot(title, "step", lines, is_logarithmic=title != "Rows") for title, lines in ranked.items()]
