"""`inspect` and `verify`: plain calls that read an output and change nothing. Each job brings its files' formats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from feedmill.core import storage
from feedmill.core.errors import ConfigError, ExitStatus, InputError
from feedmill.core.publish.latest import follow_latest
from feedmill.core.publish.outputs import Output, outputs_in
from feedmill.core.report.manifest import MANIFEST_SUFFIX, DamagedRecordError, Report, Result
from feedmill.core.report.summaries import Summary, count
from feedmill.core.work.workers import map_in_order, usable_cores


class _Examination(Result):
    """Each format adds a field with its items, such as `datasets`."""

    model_config = ConfigDict(extra="allow")

    warnings: list[str] = []
    summary: Summary = Field(exclude=True)

    def summarize(self) -> Summary:
        return self.summary


class Inspection(_Examination):
    status: Literal["ok"] = "ok"


class Verification(_Examination):
    status: Literal["ok", "damaged", "different"]
    problems: list[str]
    manifests: list[str]

    def exit_status(self) -> ExitStatus:
        return ExitStatus.CHECK_FAILED if self.problems else ExitStatus.DONE


@dataclass
class Target:
    """What a path means."""

    items: dict["FileFormat", list[str]]
    tokenizer: str | None
    manifests: dict[Output, Report] = field(default_factory=dict)
    intact: set[str] = field(default_factory=set)
    """The files that `verify` has found to have their manifest's hash."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class FileFormat:
    """A kind of file that feedmill can look into, whoever wrote it. An item is one file, or a few with one prefix."""

    key: ClassVar[str] = ""
    """The field of a result that lists its items."""
    noun: ClassVar[str] = ""
    suffixes: ClassVar[tuple[str, ...]] = ("",)
    """Of an item's files."""
    only_job: ClassVar[str | None] = None
    """Where another job's files may have the same names."""

    def inspect_alone(self, path: str) -> Inspection | None:
        """For input that no manifest lists, if the path is such."""
        return None

    def find(self, location: str) -> list[str]:
        return []

    def among(self, listed: Iterable[str]) -> list[str]:
        """The items among a manifest's files."""
        return []

    def outputs_near(self, items: list[str]) -> list[Output]:
        """Those that may list them."""
        return []

    def problems(self, items: list[str], target: Target) -> Iterable[str]:
        return ()

    def differences(self, items: list[str], old_items: list[str], target: Target) -> Iterable[str]:
        raise ConfigError(f"--against cannot compare {self.noun}s. Compare the hashes in their manifests.")

    def inspect(self, items: list[str], target: Target, samples: int) -> tuple[Sequence[Any], list[str]]:
        """A model for each item, and the lines that show them."""
        return [], []


def _add_manifest(target: Target, output: Output, is_asked_for: bool) -> None:
    """Otherwise it counts only if it lists one of the target's files."""
    if storage.stat(output.journal_uri):
        target.problems.append(f"{output.prefix} is only half published. Run its job again to finish it.")
        return
    try:
        if not (manifest := output.read_manifest()):
            return
    except DamagedRecordError as error:
        target.problems.append(str(error))
        return
    listed = [output.uri(file.path) for file in manifest.outputs]
    listed += [storage.join(folder, file.path) for folder, files in manifest.borrowed.items() for file in files]
    files = {item + suffix for kind, items in target.items.items() for item in items for suffix in kind.suffixes}
    if is_asked_for or files.intersection(listed):
        target.manifests[output] = manifest
    for kind, items in target.items.items() if is_asked_for else ():
        if kind.only_job not in (None, manifest.job):
            continue
        items += kind.among(uri for uri in listed if uri not in files)


def find_target(path: str, formats: Sequence[FileFormat], tokenizer: str | None = None) -> Target:
    location, target = follow_latest(storage.absolute(path)), Target({kind: [] for kind in formats}, tokenizer)
    asked_for = [Output.at_prefix(location.removesuffix(MANIFEST_SUFFIX))]
    if not (storage.stat(asked_for[0].manifest_uri) or storage.stat(asked_for[0].journal_uri)):
        asked_for = outputs_in(location)
        for place in (location, f"{location}_*")[: 1 if asked_for else 2]:
            for kind in formats:
                if not (storage.stat(place) and any(target.items.values())):  # one file has one format
                    target.items[kind] = kind.find(place)
            if any(target.items.values()):
                break
    near = [output for kind, items in target.items.items() for output in kind.outputs_near(items)]
    for output in {each.manifest_uri: each for each in near + asked_for}.values():
        _add_manifest(target, output, output in asked_for)
    if not (any(target.items.values()) or target.manifests or target.problems):
        nouns = ", ".join(kind.noun for kind in formats if kind.noun and not kind.only_job)
        raise InputError(f"{location}: there is no {nouns} or manifest here. Check the path.")
    return target


def _damage_in_items(target: Target) -> list[str]:
    return [*target.problems, *(each for kind, items in target.items.items() for each in kind.problems(items, target))]


def _differences_from_manifests(target: Target) -> list[str]:
    listed = [
        (folder, file)
        for output, manifest in target.manifests.items()
        for folder, files in [(output.folder, manifest.outputs), *manifest.borrowed.items()]
        for file in files
    ]
    found = list(map_in_order(lambda each: each[1].problem(each[0]), listed, usable_cores()))
    target.intact = {
        storage.join(folder, file.path) for (folder, file), bad in zip(listed, found, strict=True) if not bad
    }
    return list(filter(None, found))


def verify(target: Target, against: str | None) -> Verification:
    differences, is_compared = _differences_from_manifests(target), False
    problems = _damage_in_items(target) + differences
    kinds = {kind: items for kind, items in target.items.items() if items}
    if against and not problems:
        if not kinds:
            raise ConfigError("--against cannot compare reports. Compare the hashes in their manifests.")
        old = find_target(against, list(kinds))
        if is_compared := not (problems := _damage_in_items(old)):
            problems = [each for kind in kinds for each in kind.differences(kinds[kind], old.items[kind], target)]
    listed = sum(len(manifest.outputs) for manifest in target.manifests.values())
    hashed = f"{count(listed, 'file')} as the manifest says" if listed else "no manifest to check against"
    whole = " and ".join(count(len(items), kind.noun) for kind, items in kinds.items()) or "the report is"
    return Verification(
        status="ok" if not problems else "different" if is_compared else "damaged",
        problems=problems,
        manifests=[output.manifest_uri for output in target.manifests],
        warnings=target.warnings,
        summary=Summary(problems or [f"OK: {whole} whole, {hashed}{f', the same as {against}' * bool(against)}."]),
        **{kind.key: items for kind, items in target.items.items() if kind.key},
    )


def inspect(target: Target, samples: int, typed: Callable[[Report], Report]) -> Inspection:
    for problem in target.problems:
        raise InputError(problem)
    found: dict[str, Any] = {}
    if any(target.items.values()):
        shown = {kind.key: kind.inspect(items, target, samples) for kind, items in target.items.items() if kind.key}
        found, summaries = {key: shown[key][0] for key in shown}, [Summary(lines) for _, lines in shown.values()]
    else:
        found["reports"] = list(map(typed, target.manifests.values()))
        summaries = [report.summarize() for report in found["reports"]]
    lines = [line for each in summaries for line in each.lines]
    tables = [table for each in summaries for table in each.tables]
    return Inspection(summary=Summary(lines, tables), warnings=target.warnings, **found)
