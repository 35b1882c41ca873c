"""From the results of the work to a verdict and a report."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from feedmill.checkpoints.config import DiffConfig, Part
from feedmill.checkpoints.differences import ROUNDING
from feedmill.checkpoints.dumps import Step
from feedmill.checkpoints.findings import EXIT_STATUSES, Findings, Verdict
from feedmill.checkpoints.history import StepPoint
from feedmill.checkpoints.survey import Side, Survey
from feedmill.core.errors import ConfigError
from feedmill.core.settings import nearest

Facts = dict[str, Any]
ARRAYS_AS: dict[Part, str] = {"dense": "variables", "batch": "features", "loss": "losses"}
NO_FACTS: Facts = {"tables": {}, "tables_only_in_test": [], "tables_only_in_golden": []}


@dataclass(frozen=True)
class Judged:
    """One step."""

    facts: Facts
    parts: dict[Part, Verdict]


def _is_unhealthy(facts: Facts, config: DiffConfig) -> bool:
    """Of an array or a slot. One that was compared has matched, so only its infinities are left to object to."""
    if "nan" not in facts:
        return bool(facts.get("inf_test")) and not config.allow_infinity
    return bool(
        facts["nan"] or (facts["inf"] and not config.allow_infinity) or facts["max_magnitude"] > config.max_magnitude
    )


def _differs(facts: Facts) -> bool:
    """A slot or array whose shapes disagree has no count."""
    return bool(facts.get("elements_mismatched", True))


def _shares_too_few_keys(table: Facts, config: DiffConfig) -> bool:
    return bool(table["key_overlap"] < config.min_key_overlap or table["key_overlap"] == 0)


def drift(tables: Facts, test: Side, previous: Side) -> Facts:
    def of_table(facts: Facts) -> Facts:
        shown = ("keys_mismatched_count", "max_abs_diff", "mean_abs_diff", "l2_distance", "cosine")
        slots = {
            slot: {name.replace("mismatched_count", "changed"): figures.get(name) for name in shown}
            for slot, figures in facts["slots"].items()
        }
        counts = {"keys_new": facts["keys_only_in_test_count"], "keys_gone": facts["keys_only_in_golden_count"]}
        return counts | {
            "keys_changed": slots["embedding"]["keys_changed"],
            "keys_shared": facts["keys_shared"],
            "slots": slots,
        }

    return {
        "since": previous.dump.checkpoint_folder(previous.step),
        "tables_new": sorted(test.tables.keys() - previous.tables),
        "tables_gone": sorted(previous.tables.keys() - test.tables),
        "tables": {name: of_table(facts) for name, facts in tables.items()},
    }


@dataclass
class StepJudge:
    config: DiffConfig
    sides: dict[str, Side]
    found: Findings

    def _warn_of_values(self, name: str, figures: Facts) -> None:
        if any(figures.get(count) for count in ("nan_test", "nan_golden", "inf_test", "inf_golden", "not_finite")):
            self.found.warn("non_finite", f"{name} holds NaN or infinity.")
        if figures.get("has_huge_value"):
            self.found.warn("huge_value", f"{name} holds a value beyond {self.config.max_magnitude:g}.")

    def _verdict(self, differs: bool, figures: Iterable[Facts], has_died: bool = False) -> Verdict:
        if differs:
            return "mismatch"
        is_unhealthy = has_died or any(_is_unhealthy(each, self.config) for each in figures)
        return "unhealthy" if is_unhealthy else "match" if "golden" in self.sides else "healthy"

    def sparse(self, tables: Facts, has_died: bool) -> tuple[Facts, Verdict]:
        test, golden = self.sides["test"], self.sides.get("golden")
        empty = [
            name
            for name, table in tables.items()
            if not (table.get("keys") or table.get("keys_test") or table.get("keys_golden"))
        ]
        for name in empty:
            self.found.at(table=name).warn("empty_table", f"Table {name} has no key.")
        slots = {f"{name}/{slot}": each for name, table in tables.items() for slot, each in table["slots"].items()}
        facts, fails = NO_FACTS | {"tables": tables}, False
        if golden:
            facts["tables_only_in_test"] = sorted(test.tables.keys() - golden.tables)
            facts["tables_only_in_golden"] = sorted(golden.tables.keys() - test.tables)
            for name, figures in slots.items():
                self._warn_of_values(name, figures)
            fails = test.tables.keys() != golden.tables.keys() or any(map(_differs, slots.values()))
            for table in tables.values():
                has_lone_slots = bool(table["slots_only_in_test"] or table["slots_only_in_golden"])
                fails |= _shares_too_few_keys(table, self.config) or has_lone_slots
        if not fails and len(empty) == len(tables):
            self.found.problem(
                "nothing_compared", f"Every table of {test.dump.path} is empty or left out, so nothing was checked."
            )
        return facts, self._verdict(fails, slots.values(), has_died)

    def arrays(self, part: Part, result: Facts) -> tuple[Facts, Verdict]:
        if problem := result.get("problem"):
            self.found.at(part=part, side=problem["side"]).problem(problem["code"], problem["message"])
            return {}, "invalid"
        name, arrays = ARRAYS_AS[part], result["arrays"]
        if "golden" not in self.sides:
            return {name: arrays}, self._verdict(False, arrays.values())
        for array, figures in arrays.items():
            self._warn_of_values(array, figures)
        only = {f"{name}_{side}": result[side] for side in ("only_in_test", "only_in_golden")}
        differs = any(only.values()) or any(map(_differs, arrays.values()))
        # A batch is input, in which infinity may be meant.
        return {name: arrays} | only, self._verdict(differs, () if part == "batch" else arrays.values())


def _tolerated(facts: Facts) -> Iterator[tuple[str, Facts]]:
    """Each slot and array of a step, under the name that `tolerances` knows it by."""
    for name, table in facts["tables"].items():
        yield from ((f"{name}/{slot}", figures) for slot, figures in table["slots"].items())
    for kind in ARRAYS_AS.values():
        yield from ((name.partition("@rank")[0], figures) for name, figures in facts.get(kind, {}).items())


def _is_only_rounding(facts: Facts, part: Part, config: DiffConfig) -> bool:
    """Of a part that is a mismatch."""
    kind = ARRAYS_AS.get(part, "tables")
    tables = facts["tables"].values() if part == "sparse" else ()
    figures = [each for table in tables for each in table["slots"].values()] if tables else facts[kind].values()
    sides = ("only_in_test", "only_in_golden")
    lone = [facts[f"{kind}_{side}"] for side in sides] + [table[f"slots_{side}"] for table in tables for side in sides]
    if part != "batch" and any(_is_unhealthy(each, config) for each in figures):
        return False
    if any(lone) or any(_shares_too_few_keys(table, config) for table in tables):
        return False
    beyond = (
        each.get("keys_beyond_rounding", each.get("elements_beyond_rounding", 1)) for each in filter(_differs, figures)
    )
    return not any(beyond)


def _passing_config(config: DiffConfig, steps: list[Facts]) -> Facts:
    """The settings in force, with room for rounding in each slot and array that differs by that alone."""
    tolerances = {name: each.model_dump(exclude_none=True) for name, each in (config.tolerances or {}).items()}
    for name, figures in (pair for facts in steps for pair in _tolerated(facts) if _differs(pair[1])):
        own, rounding = config.closeness(name), ROUNDING[figures["type"]]
        wider = {"rtol": max(own.rtol, rounding.rtol), "atol": max(own.atol, rounding.atol)}
        tolerances[name] = tolerances.get(name, {}) | wider
    kept = {"rtol", "atol", "equal_nan", "allow_infinity", "min_key_overlap", "tables"}
    return config.model_dump(include=kept, exclude_defaults=True) | {"tolerances": tolerances}


def conclude(config: DiffConfig, survey: Survey, steps: dict[Step, Judged], history: list[StepPoint]) -> Facts:
    found = survey.found
    steps = {} if found.problems else steps
    failures = [(step, part) for step in steps for part, verdict in steps[step].parts.items() if EXIT_STATUSES[verdict]]
    faults = [
        (step, part)
        for step, part in failures
        if steps[step].parts[part] == "unhealthy" or not _is_only_rounding(steps[step].facts, part, config)
    ]
    verdict: Verdict = "match" if config.golden else "healthy"
    shown = ([step for step, sides in survey.steps.items() if sides["test"].has_sparse_part] or list(survey.steps))[-1]
    if found.problems:
        verdict = "incomplete" if found.may_pass_with_time else "invalid"
    elif failures:
        shown, part = (faults or failures)[0]
        verdict = steps[shown].parts[part]
    all_facts = [each.facts for each in steps.values()]
    names = {name for facts in all_facts for name, _ in _tolerated(facts)} if config.golden else set()
    used = {key for name in names for key in config.tolerance_keys(name)}
    for key in (config.tolerances or {}).keys() - used if steps else ():
        near = nearest(key, sorted(names | {name.rpartition("/")[0] for name in names}))
        message = f"tolerances: no table, slot or array is called {key}.{near}"
        if verdict == "match" and config.is_stricter(key):
            raise ConfigError(f"{message} Its stricter bounds were applied to nothing. Correct or remove it.")
        found.warn("unused_tolerance", message)
    sides = survey.steps[shown]
    test, golden = (sides[name].dump.task_config if name in sides else {} for name in ("test", "golden"))
    return {
        "status": "failed" if EXIT_STATUSES[verdict] else "ok",
        "verdict": verdict,
        "problems": found.problems,
        "warnings": sorted({warning["code"] for warning in found.warnings}),
        "notes": found.warnings,
        "steps": [{"step": step, "parts": each.parts} for step, each in steps.items()],
        "history": history if steps else [],
        "first_divergence": {"step": failures[0][0], "part": failures[0][1]} if failures else None,
        "first_beyond_rounding": {"step": faults[0][0], "part": faults[0][1]} if faults else None,
        "passing_config": _passing_config(config, all_facts) if failures and not faults else None,
        "task_config_differences": {
            key: {"test": repr(test.get(key)), "golden": repr(golden.get(key))}
            for key in (test | golden if test and golden else ())
            if test.get(key) != golden.get(key)
        },
        "step": shown,
        **(steps[shown].facts if steps else NO_FACTS),
    }
