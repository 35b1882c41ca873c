"""From the results of the work to a verdict and a report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedmill.checkpoints.config import DiffConfig, Part
from feedmill.checkpoints.differences import round_up
from feedmill.checkpoints.dumps import Step
from feedmill.checkpoints.findings import EXIT_STATUSES, Findings
from feedmill.checkpoints.survey import Side, Survey
from feedmill.core.errors import ConfigError

Facts = dict[str, Any]
ARRAYS_AS: dict[Part, str] = {"dense": "variables", "batch": "features", "loss": "losses"}
NO_FACTS: Facts = {"tables": {}, "tables_only_in_test": [], "tables_only_in_golden": []}


def _is_unhealthy(facts: Facts, config: DiffConfig) -> bool:
    return bool(facts["nan"] or facts["inf"] or facts["max_magnitude"] > config.max_magnitude)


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

    def sparse(self, tables: Facts) -> tuple[Facts, bool]:
        """The facts, and whether they fail."""
        test, golden = self.sides["test"], self.sides.get("golden")
        empty = [
            name
            for name, table in tables.items()
            if not (table.get("keys") or table.get("keys_test") or table.get("keys_golden"))
        ]
        for name in empty:
            self.found.at(table=name).warn("empty_table", f"Table {name} has no key.")
        slots = {f"{name}/{slot}": each for name, table in tables.items() for slot, each in table["slots"].items()}
        facts = NO_FACTS | {"tables": tables}
        if golden is None:
            fails = any(_is_unhealthy(figures, self.config) for figures in slots.values())
        else:
            facts["tables_only_in_test"] = sorted(test.tables.keys() - golden.tables)
            facts["tables_only_in_golden"] = sorted(golden.tables.keys() - test.tables)
            for name, figures in slots.items():
                self._warn_of_values(name, figures)
            fails = test.tables.keys() != golden.tables.keys() or any(map(_differs, slots.values()))
            for table in tables.values():
                has_lone_slots = bool(table["slots_only_in_test"] or table["slots_only_in_golden"])
                fails |= _shares_too_few_keys(table, self.config) or has_lone_slots
        if not fails and len(empty) == len(tables):
            self.found.problem("nothing_compared", f"Every table of {test.dump.path} is empty, so nothing was checked.")
        return facts, fails

    def arrays(self, part: Part, result: Facts) -> tuple[Facts, bool]:
        if problem := result.get("problem"):
            self.found.at(part=part, side=problem["side"]).problem(problem["code"], problem["message"])
            return {}, False
        name, arrays = ARRAYS_AS[part], result["arrays"]
        if "golden" not in self.sides:
            return {name: arrays}, any(_is_unhealthy(figures, self.config) for figures in arrays.values())
        for array, figures in arrays.items():
            self._warn_of_values(array, figures)
        only = {f"{name}_{side}": result[side] for side in ("only_in_test", "only_in_golden")}
        return {name: arrays} | only, any(only.values()) or any(map(_differs, arrays.values()))


def _tolerated(facts: Facts) -> Iterator[tuple[str, Facts]]:
    """Each slot and array of a step, under the name that `tolerances` knows it by."""
    for name, table in facts["tables"].items():
        yield from ((f"{name}/{slot}", figures) for slot, figures in table["slots"].items())
    for kind in ARRAYS_AS.values():
        yield from ((name.partition("@rank")[0], figures) for name, figures in facts.get(kind, {}).items())


def _passing_config(config: DiffConfig, steps: list[Facts]) -> Facts | None:
    """The settings under which all steps would match, if there are any."""
    tables = [table for facts in steps for table in facts["tables"].values()]
    one_sided = [
        value for facts in [*steps, *tables] for key, value in facts.items() if "_only_in_" in key and "keys" not in key
    ]
    differing = [(name, own.get("least_atol")) for facts in steps for name, own in _tolerated(facts) if _differs(own)]
    overlap = min((table["key_overlap"] for table in tables), default=1)
    if any(one_sided) or not overlap or not all(isinstance(atol, float) for _, atol in differing):
        return None
    tolerances = {name: each.model_dump(exclude_none=True) for name, each in (config.tolerances or {}).items()}
    for name, atol in sorted(differing):
        tolerances[name] = tolerances.get(name, {}) | {"atol": round_up(atol or 0)}
    least_overlap = min(int(overlap * 10**4) / 10**4, config.min_key_overlap)
    settings = config.model_copy(update={"min_key_overlap": least_overlap})
    in_force = settings.model_dump(include={"rtol", "atol", "equal_nan", "min_key_overlap"}, exclude_defaults=True)
    return in_force | ({"tolerances": tolerances} if tolerances else {})


def conclude(config: DiffConfig, survey: Survey, steps: dict[Step, tuple[Facts, dict[Part, bool]]]) -> Facts:
    """`steps` has each step's facts, and for each part whether it fails."""
    found, good, bad = survey.found, *(("match", "mismatch") if config.golden else ("healthy", "unhealthy"))
    steps = {} if found.problems else steps
    failures = [(step, part) for step, (_, parts) in steps.items() for part, fails in parts.items() if fails]
    unusable = "incomplete" if found.may_pass_with_time else "invalid"
    verdict: Any = unusable if found.problems else bad if failures else good
    with_tables = [step for step, sides in survey.steps.items() if sides["test"].has_sparse_part]
    shown = failures[0][0] if failures else (with_tables or list(survey.steps))[-1]
    all_facts = [facts for facts, _ in steps.values()]
    used = (
        {key for facts in all_facts for name, _ in _tolerated(facts) for key in config.tolerance_keys(name)}
        if config.golden
        else set()
    )
    for key in (config.tolerances or {}).keys() - used if steps else ():
        message = f"No table, slot or array is called {key}, as a key of tolerances is."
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
        "steps": [
            {"step": step, "parts": {part: bad if fails else good for part, fails in parts.items()}}
            for step, (_, parts) in steps.items()
        ],
        "first_divergence": {"step": failures[0][0], "part": failures[0][1]} if failures else None,
        "passing_config": _passing_config(config, all_facts) if verdict == "mismatch" else None,
        "task_config_differences": {
            key: {"test": repr(test.get(key)), "golden": repr(golden.get(key))}
            for key in (test | golden if test and golden else ())
            if test.get(key) != golden.get(key)
        },
        "step": shown,
        **(steps[shown][0] if steps else NO_FACTS),
    }
