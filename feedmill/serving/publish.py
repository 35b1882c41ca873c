"""The end of a serving run: merging the loaded profiles, and publishing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from feedmill.core import progress
from feedmill.core.errors import InputError
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Fields, Publisher
from feedmill.core.publish.staging import NewFile, Staging
from feedmill.core.report.manifest import Counts, Rows
from feedmill.core.report.summaries import count, name_some
from feedmill.core.storage import Write
from feedmill.core.work.bundles import DoneBundle
from feedmill.core.work.receipts import Receipt
from feedmill.core.work.workers import threads_for
from feedmill.profiling.baseline import compare
from feedmill.serving.databases import DAMAGED_WAL
from feedmill.serving.event_table import write_events
from feedmill.serving.events import Events, Profile
from feedmill.serving.figures import Capture, gather_figures, timings
from feedmill.serving.folders import is_exported, prof_id
from feedmill.serving.kvcache import write_cache
from feedmill.serving.load import EVENTS_ROLE, FACTS_ROLE, TRACES_ROLE, ProfileFacts
from feedmill.serving.phases import write_phases
from feedmill.serving.plan import ServingPlan
from feedmill.serving.report import ServingReport
from feedmill.serving.requests import Requests, write_id_map, write_requests
from feedmill.serving.steps import write_batches, write_forwards
from feedmill.serving.timeline import chosen_requests, write_timeline

TRACE = "chrome_tracing.json"


@dataclass
class _Loaded:
    profiles: list[Profile] = field(default_factory=list)
    with_traces: list[Receipt] = field(default_factory=list)
    rows: Rows = field(default_factory=Rows)
    warnings: list[str] = field(default_factory=list)


def _gather(plan: ServingPlan, done: list[DoneBundle]) -> _Loaded:
    stage, loaded, problems, longest_copies = plan.profiles.stage, _Loaded(), [], dict[object, str]()
    all_facts = {
        item.unit.bundle.name: ProfileFacts.model_validate_json(stage.read_bytes(item.receipt, FACTS_ROLE))
        for item in done
    }
    for item in sorted(done, key=lambda item: -item.receipt.tally.rows.read):
        facts = all_facts[item.unit.bundle.name]
        longest_copies.setdefault((facts.host, *facts.first_row), item.unit.bundle.name)
    for bundle, receipt in ((item.unit.bundle, item.receipt) for item in done):
        facts, rows = all_facts[bundle.name], receipt.tally.rows
        if facts.problem:
            problems.append(bundle.folder + facts.problem)
        elif not is_exported(bundle):
            problems.append(f"{bundle.name} is not exported. Run `msprof --export=on --output={bundle.folder}`.")
        elif rows.read and (twin := longest_copies[facts.host, *facts.first_row]) != bundle.name:
            loaded.warnings.append(f"{bundle.name} is a copy of {twin}, and so is left out.")
            loaded.rows += Rows(read=rows.read, dropped={"copied_profile": rows.read})
        else:
            loaded.profiles.append(Profile(bundle.name, prof_id(bundle), facts, stage.read_bytes(receipt, EVENTS_ROLE)))
            loaded.with_traces += [receipt] if TRACES_ROLE in receipt.files else []
            loaded.warnings += [f"{bundle.name} has {note}." for note in receipt.tally.notes]
            loaded.rows += rows
            if DAMAGED_WAL in receipt.tally.notes and not plan.config.skip_unreadable:
                problems.append(f"{bundle.folder} has {DAMAGED_WAL}. Copy it again.")
    if problems and not plan.config.skip_unreadable:
        raise InputError(f"{name_some(problems, 5, ' ')} To go on without, set skip_unreadable=true.")
    loaded.warnings += [f"Skipped: {problem}" for problem in problems]
    if not loaded.rows.written:
        raise InputError(
            f"{plan.config.input}: no event in {count(len(done), 'profile')}. Send requests while msserviceprofiler "
            f"is on, and copy any -wal files too. {name_some(loaded.warnings, 3, ' ')}".strip()
        )
    return loaded


def _warnings(events: Events, requests: Requests, unjoined: list[str]) -> Iterator[str]:
    if len(events.hosts) > 1:
        yield (
            f"The clocks of {name_some(events.hosts)} are compared uncorrected. A time that spans two hosts is off by "
            "the difference between their clocks."
        )
    if unjoined:
        yield (
            f"{count(len(unjoined), 'id')} left unjoined, with no arrival time: {name_some(unjoined)}. Such a request "
            "came before the capture began, or its API server's profile is missing."
        )
    if repeated := [events.ids.rids[code] for code in requests.is_repeated.nonzero()[0]]:
        yield (
            f"Several httpReq events in one process have the same id: {name_some(repeated)}. Each such row of "
            "request.csv mixes its calls, and is left out of the summary."
        )
    if handed_on := [events.ids.rids[code] for code in requests.is_handed_on.nonzero()[0]]:
        yield (
            f"{count(len(handed_on), 'id')} arrived at several processes, and each counts as one request: "
            f"{name_some(handed_on)}. That is right for split prefill and decode. Run independent servers one by one."
        )
    if events.ambiguous_links:
        numbers = name_some(sorted(events.ambiguous_links))
        yield f"These engine numbers are each linked to several requests, and so are joined to none: {numbers}."


def _files(plan: ServingPlan, key: str, loaded: _Loaded, capture: Capture) -> dict[str, NewFile]:
    config, events, requests, samples, files = plan.config, capture.events, capture.requests, capture.samples, {}
    if config.trace:
        chosen_requests(events, config)  # refuses an unknown one before anything is written
        ready = (plan.profiles.stage.read_bytes(receipt, TRACES_ROLE) for receipt in loaded.with_traces)
        trace_key = key_of(key, config.request, config.from_ms, config.to_ms)
        files[TRACE] = NewFile(trace_key, partial(write_timeline, events, samples, ready, config))
    writers: dict[str, Callable[[Write], Counts | None]] = {
        "events.parquet": partial(write_events, events),
        "batch.csv": partial(write_batches, events, samples),
        "forward.csv": partial(write_forwards, events),
        "kvcache.csv": partial(write_cache, events, samples),
        "request.csv": partial(write_requests, events, requests),
        "request_phases.csv": partial(write_phases, events, requests, capture.phases_ns),
        "id_map.csv": partial(write_id_map, events),
    }
    return files | {path: NewFile(key, write) for path, write in writers.items()}


def merge_profiles(plan: ServingPlan, done: list[DoneBundle], publisher: Publisher) -> ServingReport:
    config, baseline, files_key = plan.config, plan.baseline, plan.profiles.key(done)

    def write(staging: Staging) -> Fields:
        progress.begin("Merging", 0)
        loaded = _gather(plan, done)
        capture = Capture(events := Events(loaded.profiles))
        figures = gather_figures(capture)
        del capture.spans
        compared, notes = compare(list(timings(capture)), baseline, config.max_slowdown, lambda each: each.share)
        unjoined = [rid for rid in events.ids.rids if rid not in events.ids.originals]
        staging.owed = {"events": loaded.rows.written}
        staging.add_files(_files(plan, files_key, loaded, capture), threads_for(config))
        return compared | {
            "rows": loaded.rows,
            "warnings": [*loaded.warnings, *_warnings(events, capture.requests, unjoined), *notes],
            "hosts": events.hosts,
            "figures": figures,
            "unjoined_ids": len(unjoined),
            "baseline": baseline and baseline.figures,
        }

    key = key_of(files_key, config.settings_in_key(), config.max_slowdown, baseline and baseline.key)
    report = publisher.publish(ServingReport, config, plan.profiles.report_fields(done) | {"key": key}, write)
    plan.profiles.finish(done, config.keep_subsets)
    return report
