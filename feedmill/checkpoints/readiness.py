"""Waiting until a dump is finished. Its writer leaves no success marker, and writes under the final names."""

import logging
import time

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.dumps import read_json
from feedmill.checkpoints.findings import WAITING_MAY_HELP
from feedmill.checkpoints.survey import Side, Survey, take_survey
from feedmill.core import progress, storage
from feedmill.core.errors import MissingFileError
from feedmill.core.storage import FileInfo

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 5.0
# S3 refuses a client whose clock is further off than this, so a file that seems older by this much is older.
CLOCK_SKEW_SECONDS = 15 * 60

log = logging.getLogger("feedmill")


def _markers(side: Side, marker: str) -> list[FileInfo]:
    folders = filter(None, {side.dump.checkpoint_folder(side.step), side.dump.path})
    files = (file for folder in folders for file in side.dump.list_folder(folder).files)
    return [file for file in files if storage.name(file.uri) == marker]


def _is_last(signal: FileInfo, files: list[FileInfo]) -> bool:
    """One that is older than the data is left from an earlier save, or was copied out of order."""
    return all(file.changed_ns <= signal.changed_ns for file in files)


def _has_trainers_signal(side: Side, is_whole_dump: bool) -> bool:
    dump = side.dump
    if not storage.is_local(dump.path):
        return False  # a copy, in which the order of writing is lost
    if is_whole_dump and dump.rank_count:
        losses = list(dump.losses().values())
        is_parsed = len(losses) >= dump.rank_count and all(isinstance(read_json(file.uri), dict) for file in losses)
        return is_parsed and _is_last(max(losses, key=lambda file: file.changed_ns), side.files)
    sparse = [file for table in side.whole_tables.values() for file in table.files]
    return bool((signal := dump.end_signal(side.step)) and _is_last(signal, sparse))


def _lacks_something(sides: dict[str, Side]) -> bool:
    """Whether the golden side has a table or slot that may yet come."""
    test, golden = sides["test"].whole_tables, sides["golden"].whole_tables if "golden" in sides else {}
    return any(name not in test or table.slots.keys() - test[name].slots for name, table in golden.items())


def _why_wait(config: CheckpointConfig, survey: Survey, quiet_seconds: float) -> str | None:
    for problem in survey.found.problems:
        if problem["side"] == "test" and problem["code"] in WAITING_MAY_HELP:
            return str(problem["message"])
    is_quiet = quiet_seconds >= config.quiet_seconds
    for sides in survey.steps.values():
        test, markers = sides["test"], _markers(sides["test"], config.marker)
        if config.ready == "marker":
            # One marker beside several steps must not release a step that came after it.
            is_own = any(storage.parent(each.uri) == test.dump.checkpoint_folder(test.step) for each in markers)
            if not markers or not (is_own or is_quiet or any(_is_last(each, test.files) for each in markers)):
                return f"{test.dump.path} has no {config.marker} for this dump yet."
        elif config.ready == "auto" and any(_is_last(marker, test.files) for marker in markers):
            continue
        elif not is_quiet:
            is_whole_dump = config.step is None and not test.dump.is_checkpoint_folder
            has_signal = config.ready == "auto" and _has_trainers_signal(test, is_whole_dump)
            if not has_signal or _lacks_something(sides):
                seconds = config.quiet_seconds
                return f"{test.dump.path} has no end signal, and has not been quiet for {seconds:g} seconds."
    return None


def _age_seconds(config: CheckpointConfig, files: list[FileInfo]) -> float:
    newest_ns = max((file.changed_ns or time.time_ns() for file in files), default=time.time_ns())
    return (time.time_ns() - newest_ns) / 1e9 - (0 if storage.is_local(config.test) else CLOCK_SKEW_SECONDS)


def _watched_files(survey: Survey) -> list[FileInfo]:
    return [file for sides in survey.steps.values() for file in sides["test"].watched_files]


def look_once(config: CheckpointConfig, survey: Survey) -> tuple[str | None, float]:
    """Why the dump is not known to be finished, if it is not, and for how many seconds it has not changed."""
    age_seconds = _age_seconds(config, _watched_files(survey))
    return None if config.ready == "now" else _why_wait(config, survey, age_seconds), age_seconds


def wait_until_ready(config: CheckpointConfig, deadline: float) -> Survey:
    """The survey of the finished dump or, at the deadline, one whose problems say why it is not."""
    seen, since, pause = None, time.monotonic(), FIRST_POLL_SECONDS
    while True:
        progress.check()
        try:
            survey = take_survey(config, config.marker)
        except MissingFileError:  # it went between the listing and the read
            if time.monotonic() > deadline + LONGEST_POLL_SECONDS:
                raise
            time.sleep(FIRST_POLL_SECONDS)
            continue
        if config.listing not in (None, survey.listing):
            survey.found.at(side="test").problem(
                "changed", "The files have changed since they were seen to be finished."
            )
        files = _watched_files(survey)
        if seen != (state := [[(file.uri, file.version) for file in files], survey.found.problems]):
            seen, since = state, time.monotonic()
        why = (
            None
            if config.ready == "now"
            else _why_wait(config, survey, max(time.monotonic() - since, _age_seconds(config, files)))
        )
        if why is None:
            return survey
        if time.monotonic() >= deadline:
            if not survey.found.may_pass_with_time:
                survey.found.at(side="test").problem("not_ready", f"{why} Raise timeout_seconds, or set ready=now.")
            return survey
        if pause == FIRST_POLL_SECONDS:
            log.info("Waiting up to %g seconds: %s", config.timeout_seconds, why)
        time.sleep(min(pause, max(0, deadline - time.monotonic())))
        pause = min(pause * 1.3, LONGEST_POLL_SECONDS)
