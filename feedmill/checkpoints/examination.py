"""The work on a survey. `diff` and the flow share this, and differ only in how they run the pieces of work."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from feedmill.checkpoints.arrays import PartCheck
from feedmill.checkpoints.comparison import TableComparison
from feedmill.checkpoints.config import PARTS, Closeness, DiffConfig, Part
from feedmill.checkpoints.dumps import Step
from feedmill.checkpoints.findings import Verdict
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.history import StepPoint, check_course, point_of
from feedmill.checkpoints.judging import NO_FACTS, Facts, Judged, StepJudge, conclude, drift
from feedmill.checkpoints.survey import Survey, take_survey
from feedmill.core.errors import MissingFileError, NotReadyError
from feedmill.core.work.workers import mostly_waits, overlapping, threads_for

Work = TableCheck | TableComparison | PartCheck
RunAll = Callable[[Sequence[Work]], list[Facts]]

EXACTLY = Closeness(rtol=0, atol=0, equal_nan=True)


def bytes_read_by(work: Work) -> int:
    if isinstance(work, PartCheck):
        return sum(file.size_bytes for files in work.files.values() for file in files.values())
    return work.table.size_bytes if isinstance(work, TableCheck) else work.test.size_bytes + work.golden.size_bytes


def _run(work: dict[Any, Work], run_all: RunAll) -> dict[Any, Facts]:
    return dict(zip(work, run_all(list(work.values())), strict=True))


def _table_checks(config: DiffConfig, survey: Survey) -> dict[Any, Work]:
    reads_rows = not config.golden and not survey.found.problems
    return {
        (step, side, name): TableCheck(table, reads_rows and side == "test", config.max_keys, survey.feature_map)
        for step, sides in survey.steps.items()
        for side in sides
        for name, table in sides[side].whole_tables.items()
    }


def all_work(config: DiffConfig, survey: Survey) -> list[Work]:
    comparisons = (work for step in survey.steps for _, work in _comparisons(config, survey, step))
    return [*_table_checks(config, survey).values(), *comparisons]


def _check_tables(config: DiffConfig, survey: Survey, run_all: RunAll) -> dict[tuple[Step, str, str], Facts]:
    checked = _run(_table_checks(config, survey), run_all)
    for (step, side, name), facts in checked.items():
        if keys := facts["duplicate_keys"]:
            found = survey.found.at(step=step) if len(survey.steps) > 1 else survey.found
            count = facts["duplicate_keys_count"]
            message = f"Table {name} of the {side} side repeats {count:,} of its keys, such as {keys[0]}."
            if side == "previous":
                found.warn("no_drift", f"Drift is not reported: {message}")
                survey.steps[step].pop(side, None)
            else:
                found.at(side=side, table=name).problem("duplicate_keys", message, keys=keys)
    return checked


def _comparisons(config: DiffConfig, survey: Survey, step: Step) -> Iterator[tuple[Any, Work]]:
    sides = survey.steps[step]
    test, judged = sides["test"], {name: side for name, side in sides.items() if name != "previous"}
    for other in sorted(sides.keys() - {"test"}):
        for name, table in test.whole_tables.items():
            if theirs := sides[other].tables.get(name):
                closeness = {
                    slot: EXACTLY if other == "previous" else config.closeness(f"{name}/{slot}") for slot in table.slots
                }
                limits = (
                    config.max_magnitude,
                    config.max_keys,
                    config.ranks or test.dump.rank_count,
                    survey.feature_map,
                )
                yield (step, other, name), TableComparison(table, theirs, closeness, *limits)
    for part in test.parts:
        files, steps = {name: side.parts[part] for name, side in judged.items()}, {n: s.step for n, s in judged.items()}
        yield (step, "parts", part), PartCheck(part, files, steps, config)


def _judge(config: DiffConfig, survey: Survey, run_all: RunAll, history: list[StepPoint]) -> dict[Step, Judged]:
    """It adds each step to `history`."""
    checked = _check_tables(config, survey, run_all)
    if survey.found.problems:
        return {}
    work = dict(pair for step in survey.steps for pair in _comparisons(config, survey, step))
    compared, steps = _run(work, run_all), {}
    for step, sides in survey.steps.items():
        judge = StepJudge(config, sides, survey.found.at(step=step) if len(survey.steps) > 1 else survey.found)

        def tables(side: str, step: Step = step) -> Facts:
            results = checked if side == "test" else compared
            return {name: facts for (at, of, name), facts in results.items() if (at, of) == (step, side)}

        facts, parts = dict(NO_FACTS), dict[Part, Verdict]()
        for part in PARTS:
            if part == "sparse" and sides["test"].has_sparse_part:
                now = point_of(sides["test"].step, own := tables("golden" if config.golden else "test"))
                since = [point_of(sides["previous"].step, tables("previous"), "golden")] if "previous" in sides else []
                has_died = check_course(now, since + history, set(sides["test"].tables), judge.found)
                more, parts[part] = judge.sparse(own, has_died)
                history.append(now)
            elif part in sides["test"].parts:
                more, parts[part] = judge.arrays(part, compared[step, "parts", part])
            else:
                continue
            facts |= more
        if "previous" in sides:
            facts["drift"] = drift(tables("previous"), sides["test"], sides["previous"])
        steps[step] = Judged(facts, parts)
    return steps


def examine(
    config: DiffConfig,
    survey: Survey,
    run_all: RunAll,
    look_again: Callable[[], Survey],
    earlier: Sequence[StepPoint] = (),
) -> Facts:
    """The report. A result counts only if the files are the same after reading as before."""
    before, history = survey.fingerprint, list(earlier)
    try:
        steps, error = _judge(config, survey, run_all, history), None
    except (MissingFileError, NotReadyError) as raised:
        steps, error = {}, raised
    if look_again().fingerprint != before:
        survey.found.problem("changed", "The files changed while they were read.")
    elif error:
        raise error
    return conclude(config, survey, steps, history)


def diff(config: DiffConfig) -> Facts:
    """The check as a plain call: it waits for nothing and stores nothing."""
    threads, survey = threads_for(config), partial(take_survey, config)

    def run_all(work: Sequence[Work]) -> list[Facts]:
        if threads > 1 and mostly_waits(config.test, map(bytes_read_by, work)):
            return list(overlapping(lambda each: each.run(1), work, config.test))
        return [each.run(threads) for each in work]

    return examine(config, survey(), run_all, survey)
