"""The end of a run on a mix: its datasets or parts, and their blend."""

from collections.abc import Iterable, Iterator

from feedmill.core import progress, storage
from feedmill.core.hashing import key_of
from feedmill.core.publish.ownership import intact_files
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.swapping import Staging
from feedmill.core.report.manifest import Counts, OutputFile, add_counts
from feedmill.core.work.subsets import Done
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.handlers.splitting import SPLITS
from feedmill.corpus.megatron.indexed import DatasetSummary, counts_in_files, counts_of
from feedmill.corpus.mixes.blend import PER_SPLIT_SUFFIX, Blend, Member, datasets_in, source_warnings
from feedmill.corpus.mixes.parts import DonePart, remember_packing
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.publish import Written, collect_subsets, draft_report, publish_with, receipts_count
from feedmill.corpus.report import TokenizeReport


def _draft(plan: TokenizePlan, done: list[Done], *more_in_key: object) -> TokenizeReport:
    config, sizes = plan.config, [own.stop for own in plan.places.values()]
    weights = [(source.name, source.weight) for source in config.mix]
    return draft_report(plan, done, weights, sizes, config.token_budget, config.output_prefix, *more_in_key)


def _owed(plan: TokenizePlan, done: list[Done]) -> Counts:
    return add_counts(
        counts_of(f"{source} {split}".strip(), receipts_count(done[own], dataset))
        for source, own in plan.places.items()
        for split, dataset in zip(SPLITS, plan.build.handler.datasets, strict=True)
    )


def _write_blend(plan: TokenizePlan, members: list[Member], files: Iterable[OutputFile], staging: Staging) -> Blend:
    """The accounts follow the blend's own text to the files. Documents of a member without a token need no file."""
    blend = Blend(plan.config, [member for member in members if member.dataset.tokens])
    for path, data in (texts := blend.files()).items():
        with staging.create(path) as writer:
            writer.write(data)
    by_path, path = {file.path: file for file in files}, plan.config.target.name + PER_SPLIT_SUFFIX
    by_prefix = {storage.join(member.folder, member.dataset.name): member for member in blend.members}
    listed = [(split, by_prefix[each]) for split, prefixes in datasets_in(texts[path]).items() for each in prefixes]
    held = [(split, member, counts_in_files(member.dataset, by_path)) for split, member in listed]
    held += [(each.split, each, {"documents": each.dataset.documents}) for each in members if not each.dataset.tokens]
    staging.counts[path] = add_counts(
        counts_of(f"{each.source} {split}".strip(), counts) for split, each, counts in held
    )
    return blend


def _with_warnings(plan: TokenizePlan, report: TokenizeReport, is_unchanged: bool) -> tuple[TokenizeReport, bool]:
    warnings = [*report.warnings, *source_warnings(plan.config, report.sources)]
    return report.model_copy(update={"warnings": warnings}), is_unchanged


def publish_mix(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> tuple[TokenizeReport, bool]:
    """A source whose subsets are unchanged is not written again."""
    output = publisher.output

    def write(staging: Staging) -> Written:
        manifest = None if plan.config.force else output.read_manifest()
        earlier = TokenizeReport.model_validate(manifest.model_dump()) if manifest else None
        intact, members, keys = intact_files(output) if earlier else {}, [], dict[str, str]()
        for source, own in plan.places.items():
            stem = "_".join(filter(None, [output.name, source]))
            for split, dataset in zip(SPLITS, plan.build.handler.datasets, strict=True):
                name = f"{stem}_{dataset}"
                if not (size_bytes := sum(item.receipt.files[f"{dataset}.bin"].size_bytes for item in done[own])):
                    documents = receipts_count(done[own], dataset).get("documents", 0)
                    empty = DatasetSummary(name=name, dtype="", documents=documents, sequences=0, tokens=0)
                    members.append(Member(source, split, output.folder, empty))
                    continue
                paths = [f"{name}.bin", f"{name}.idx"]
                keys |= dict.fromkeys(paths, key := key_of([item.receipt.key for item in done[own]]))
                is_same = earlier and all(earlier.file_keys.get(path) == key and path in intact for path in paths)
                if earlier and is_same and all(staging.keep(intact[path]) for path in paths):
                    summary = next(each for each in earlier.datasets if each.name == name)
                else:
                    progress.begin(f"Merging {name}", size_bytes)
                    summary = Assembly(plan, done[own], staging, stem).write_dataset(dataset)
                members.append(Member(source, split, output.folder, summary))
        blend = _write_blend(plan, members, staging.outputs, staging)
        return {"sources": blend.sources(), "datasets": [each.dataset for each in blend.members], "file_keys": keys}

    result = publish_with(write, _draft(plan, done), plan, done, publisher, _owed(plan, done))
    plan.work.finish(done, plan.config.keep_subsets)
    return _with_warnings(plan, *result)


def collect_parts(plan: TokenizePlan, results: Iterable[DonePart]) -> tuple[list[DonePart], list[Done]]:
    """The parts, and their subsets in the input's order. It fails if the input is not fit to be published."""
    parts: list[DonePart] = []

    def in_order() -> Iterator[Done]:
        ready, unread = dict[int, Done](), zip(plan.parts, results, strict=True)
        for position in range(len(plan.work.subsets)):
            while position not in ready:
                planned, part = next(unread)
                parts.append(part)
                ready |= zip(planned.positions, part.subsets, strict=True)
            yield ready.pop(position)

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
        blend = _write_blend(plan, members, files.values(), staging)
        return {"sources": blend.sources(), "datasets": blend.totals(), "borrowed": borrowed}

    draft = _draft(plan, done, folder, [member.dataset.name for member in members])
    result = publish_with(write, draft, plan, done, publisher, _owed(plan, done))
    remember_packing(plan.work.stage, plan.parts, config.part_bytes)
    plan.work.finish(done, keep_subsets=True, also=[part.receipt for part in parts])
    return _with_warnings(plan, *result)
