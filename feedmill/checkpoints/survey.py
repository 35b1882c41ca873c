"""One look at both sides: which steps there are, and whether their structure is whole. No row is read."""

from dataclasses import dataclass, field

from feedmill.checkpoints.arrays import Files, find_files
from feedmill.checkpoints.config import PARTS, DiffConfig, Part
from feedmill.checkpoints.dumps import Dump, Step
from feedmill.checkpoints.findings import Findings
from feedmill.checkpoints.formats import check_tables
from feedmill.checkpoints.key_names import find_feature_map
from feedmill.checkpoints.pairing import leave_out, rename_golden
from feedmill.checkpoints.tables import Table, Tables
from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.hashing import key_of
from feedmill.core.settings import nearest
from feedmill.core.storage import FileInfo

STEP_PLACEHOLDER = "{step}"


@dataclass
class Side:
    dump: Dump
    step: Step
    has_sparse_part: bool = True
    tables: Tables = field(default_factory=dict)
    parts: dict[Part, Files] = field(default_factory=dict)

    @property
    def whole_tables(self) -> dict[str, Table]:
        return {name: table for name, table in self.tables.items() if table}

    @property
    def files(self) -> list[FileInfo]:
        of_tables = [file for table in self.whole_tables.values() for file in table.files]
        return of_tables + [file for files in self.parts.values() for file in files.values()]

    @property
    def watched_files(self) -> list[FileInfo]:
        """Also those that are not read: while any of them changes, the dump is not finished."""
        folder = self.dump.checkpoint_folder(self.step) if self.has_sparse_part else None
        return self.files + (self.dump.files_below(folder) if folder else [])


@dataclass
class Survey:
    steps: dict[Step, dict[str, Side]]
    """For each step: `test`, and perhaps `golden` and `previous`."""
    found: Findings
    feature_map: FileInfo | None

    def files(self, *sides: str) -> list[FileInfo]:
        of_sides = (side for step in self.steps.values() for name, side in step.items() if name in sides)
        return list({file.uri: file for side in of_sides for file in side.files}.values())

    @property
    def fingerprint(self) -> list[object]:
        """What must be the same after reading as before."""
        return [*((file.uri, file.version) for file in self.files("test", "golden")), *self.found.problems]

    @property
    def listing(self) -> str:
        return key_of(self.fingerprint)


def _choose_steps(config: DiffConfig, test: Dump, golden: Dump | None, found: Findings) -> dict[Step, list[Part]]:
    """Each with its parts. Losses are often kept for more steps than anything else is."""
    parts, dumps = list(filter(config.parts.__contains__, PARTS)), [test, golden] if golden else [test]
    if config.step is not None:
        return {config.step: parts}
    if golden and all(dump.is_checkpoint_folder for dump in dumps):
        return {test.own_step if test.own_step == golden.own_step else None: parts}
    if named := {dump.own_step for dump in dumps if dump.own_step is not None}:
        return {named.pop(): parts}
    steps = {step for dump in dumps for step in dump.steps(with_others=not {"sparse", "loss"}.issuperset(parts))}
    losses = {step for dump in dumps for step in dump.loss_steps()} if "loss" in parts else set()
    numbered = sorted(step for step in steps | losses if step is not None)
    for uri in (uri for dump in dumps for step, uri in dump.checkpoints() if step is None and numbered):
        found.warn("not_compared", f"{uri} has no step in its name, and is not checked. Name it itself to check it.")
    return {step: parts if step in steps or not steps - {None} else ["loss"] for step in numbered} or {None: parts}


def _golden_of(template: str, step: Step) -> Dump:
    """The trainer may pad a step to eight digits."""
    spellings = [""] if step is None else [str(step), f"{step:08}"]
    dumps = [Dump(template.replace(STEP_PLACEHOLDER, spelling)) for spelling in spellings]
    return next((dump for dump in dumps if dump.list_folder(dump.path).folders or dump.recognise(dump.path)), dumps[0])


def _ranks(config: DiffConfig, dumps: list[Dump]) -> list[int]:
    if config.rank is not None:
        return [config.rank]
    ranks = set(range(config.ranks or max(dump.rank_count or 1 for dump in dumps)))
    for dump in dumps:
        ranks |= {rank for rank, _ in dump.batches()} | set(dump.losses())
    return sorted(ranks)


def _previous(config: DiffConfig, step: Step, found: Findings) -> Side | None:
    assert config.previous
    if config.previous.isdecimal():
        test = Dump(config.test)
        side = Side(Dump(storage.parent(config.test)) if test.own_step is not None else test, int(config.previous))
    else:
        dump = Dump(config.previous)
        steps = sorted(each for each in dump.steps(with_others=False) if each is not None)
        earlier = [each for each in steps if step is None or each < step]
        if steps and not earlier and not dump.is_checkpoint_folder:
            found.warn("no_drift", f"Drift is not reported: {dump.path} has no step before {step}.")
            return None
        side = Side(dump, earlier[-1] if earlier else None)
    own = Findings()
    side.tables = check_tables(side.dump, side.step, own, config.read_rank_slices)
    if own.problems:
        found.warn("no_drift", f"Drift is not reported: {own.problems[0]['message']}")
    return None if own.problems else side


def _pair_tables(pairs: dict[str, str | None], survey: Survey) -> None:
    used, names = set[str](), set[str]()
    for name, side in (pair for sides in survey.steps.values() for pair in sides.items()):
        names |= side.tables.keys() if name == "golden" else set()
        side.tables = leave_out(
            rename_golden(side.tables, pairs, used) if name == "golden" else side.tables, pairs, used
        )
    for key in sorted(pairs.keys() - used) if not survey.found.problems else ():
        if theirs := pairs[key]:
            raise ConfigError(f"tables: the golden side has no table or slot {theirs}.{nearest(theirs, list(names))}")
        survey.found.warn("unused_entry", f"tables: no table or slot is called {key}.")


def take_survey(config: DiffConfig, marker: str = "_SUCCESS") -> Survey:
    test, survey = (
        Dump(config.test),
        Survey({}, Findings(), find_feature_map(config.feature_map) if config.feature_map else None),
    )
    is_by_step = STEP_PLACEHOLDER in (config.golden or "")
    golden = Dump(config.golden) if config.golden and not is_by_step else None
    for step, parts in (steps := _choose_steps(config, test, golden, survey.found)).items():
        golden = _golden_of(config.golden, step) if config.golden and is_by_step else golden
        dumps = {"test": test} | ({"golden": golden} if golden else {})
        at_step, sides = survey.found.at(step=step) if len(steps) > 1 else survey.found, dict[str, Side]()
        for name, dump in dumps.items():
            side = sides[name] = Side(dump, dump.own_step if step is None else step, "sparse" in parts)
            found = at_step.at(side=name)
            for part in parts:
                if part == "sparse":
                    side.tables = check_tables(dump, step, found, config.read_rank_slices, marker, config.ranks)
                else:
                    ranks = _ranks(config, list(dumps.values()))
                    side.parts[part] = find_files(dump, part, side.step, ranks, found.at(part=part))
        if config.previous and "sparse" in parts and (earlier := _previous(config, sides["test"].step, at_step)):
            sides["previous"] = earlier
        survey.steps[step] = sides
    if config.tables:
        _pair_tables(config.tables, survey)
    return survey
