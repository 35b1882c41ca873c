"""The end of a run on a mix: its datasets or parts, and their blend."""

from collections.abc import Iterable, Iterator

from feedmill import progress, storage
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.blend import Blend, Member, source_warnings
from feedmill.corpus.handlers.splitting import SPLITS
from feedmill.corpus.parts import DonePart, remember_packing, remove_other_parts
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.publish import Written, collect_subsets, draft_report, publish_with
from feedmill.corpus.report import TokenizeReport
from feedmill.hashing import key_of
from feedmill.planning import Done
from feedmill.publishing import Publisher
from feedmill.swapping import Staging


def _draft(plan: TokenizePlan, done: list[Done], *more_in_key: object) -> TokenizeReport:
    config, sizes = plan.config, [own.stop for own in plan.places.values()]
    weights = [(source.name, source.weight) for source in config.mix]
    return draft_report(plan, done, weights, sizes, config.token_budget, config.output_prefix, *more_in_key)


def _write_blend(plan: TokenizePlan, members: list[Member], staging: Staging) -> Written:
    blend = Blend(plan.config, members)
    for path, data in blend.files().items():
        with staging.create(path) as writer:
            writer.write(data)
    return {"sources": blend.sources()}


def _with_warnings(plan: TokenizePlan, report: TokenizeReport, is_unchanged: bool) -> tuple[TokenizeReport, bool]:
    warnings = [*report.warnings, *source_warnings(plan.config, report.sources)]
    return report.model_copy(update={"warnings": warnings}), is_unchanged


def publish_mix(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> tuple[TokenizeReport, bool]:
    """A source whose subsets are unchanged is not written again."""
    output = publisher.output

    def write(staging: Staging) -> Written:
        manifest = None if plan.config.force else output.read_manifest()
        earlier = TokenizeReport.model_validate(manifest.model_dump()) if manifest else None
        intact, members, keys = publisher.intact_files() if earlier else {}, [], dict[str, str]()
        for source, own in plan.places.items():
            stem = "_".join(filter(None, [output.name, source]))
            for split, dataset in zip(SPLITS, plan.build.handler.datasets, strict=True):
                if not (size_bytes := sum(item.receipt.files[f"{dataset}.bin"].size_bytes for item in done[own])):
                    continue
                name = f"{stem}_{dataset}"
                paths = [f"{name}.bin", f"{name}.idx"]
                keys |= dict.fromkeys(paths, key := key_of([item.receipt.key for item in done[own]]))
                is_same = earlier and all(earlier.file_keys.get(path) == key and path in intact for path in paths)
                if earlier and is_same and all(staging.keep(intact[path]) for path in paths):
                    summary = next(each for each in earlier.datasets if each.name == name)
                else:
                    progress.begin(f"Merging {name}", size_bytes)
                    summary = Assembly(plan, done[own], staging, stem).write_dataset(dataset)
                members.append(Member(source, split, output.folder, summary))
        return _write_blend(plan, members, staging) | {
            "datasets": [each.dataset for each in members],
            "file_keys": keys,
        }

    result = publish_with(write, _draft(plan, done), plan, done, publisher)
    plan.work.finish(done, plan.config.keep_subsets)
    return _with_warnings(plan, *result)


def collect_parts(plan: TokenizePlan, results: Iterable[DonePart]) -> tuple[list[DonePart], list[Done]]:
    """The parts, and their subsets in the input's order. It fails if the input is not fit to be published."""
    parts: list[DonePart] = []

    def in_order() -> Iterator[Done]:
        ready, unread = dict[int, Done](), zip(plan.parts, results, strict=True)
        for subset in plan.work.subsets:
            while id(subset) not in ready:
                planned, part = next(unread)
                parts.append(part)
                ready |= zip(map(id, planned.subsets), part.subsets, strict=True)
            yield ready[id(subset)]

    return parts, collect_subsets(plan, in_order())


def publish_parts(
    plan: TokenizePlan, parts: list[DonePart], done: list[Done], publisher: Publisher
) -> tuple[TokenizeReport, bool]:
    config, folder = plan.config, plan.config.parts_folder
    files = {file.path: file for part in parts for file in part.facts.files}
    split_of = dict(zip(plan.build.handler.datasets, SPLITS, strict=True))
    members = [
        Member(part.source, split_of[name], folder, dataset)
        for part in parts
        for name, dataset in part.facts.datasets.items()
    ]

    def write(staging: Staging) -> Written:
        for path, file in () if config.parts_dir else files.items():
            staging.adopt(file.model_copy(update={"path": f"{storage.name(folder)}/{path}"}))
        borrowed = {folder: list(files.values())} if config.parts_dir else {}
        return _write_blend(plan, members, staging) | {
            "borrowed": borrowed,
            "datasets": Blend(config, members).totals(),
        }

    result = publish_with(write, _draft(plan, done, folder, list(files)), plan, done, publisher)
    remember_packing(plan.work.stage, plan.parts, config.part_bytes)
    plan.work.finish(done, keep_subsets=True, also=[part.receipt for part in parts])
    if not config.parts_dir:
        publisher.check_locks()
        remove_other_parts(folder, files)
    return _with_warnings(plan, *result)
