"""The end of a run on a mix: its datasets or parts, and their blend."""

from collections.abc import Iterable, Iterator

from feedmill.core import progress, storage
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Fields, Publisher
from feedmill.core.publish.staging import Staging
from feedmill.core.report.manifest import Counts, OutputFile, add_counts
from feedmill.core.work.subsets import DoneSubset
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.handlers.splitting import SPLITS
from feedmill.corpus.megatron.indexed import DatasetSummary, counts_in_files, counts_of
from feedmill.corpus.megatron.names import PER_SPLIT_SUFFIX
from feedmill.corpus.mixes.blend import Blend, Member, datasets_in, source_warnings
from feedmill.corpus.mixes.parts import DonePart, remember_packing
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.publish import WriteDatasets, collect_subsets, publish_datasets, publish_with, receipts_count
from feedmill.corpus.publish_samples import publish_samples
from feedmill.corpus.report import TokenizeReport


def _publish(
    write: WriteDatasets, plan: TokenizePlan, done: list[DoneSubset], publisher: Publisher, *in_key: object
) -> TokenizeReport:
    config, sizes = plan.config, [own.stop for own in plan.places.values()]
    of_the_blend = [(each.name, each.weight) for each in config.mix], sizes, config.token_budget, config.output_prefix
    report = publish_with(write, plan, done, publisher, *of_the_blend, *in_key)
    return report.model_copy(update={"warnings": [*report.warnings, *source_warnings(config, report.sources)]})


def _owed(plan: TokenizePlan, done: list[DoneSubset]) -> Counts:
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


def publish_merged(plan: TokenizePlan, done: list[DoneSubset], publisher: Publisher) -> TokenizeReport:
    """Of a mix, a source whose subsets are unchanged is not written again."""
    if not plan.config.is_mix:
        return (publish_samples if plan.config.is_arranged else publish_datasets)(plan, done, publisher)
    output = publisher.output

    def write(staging: Staging) -> Fields:
        members, staging.owed = [], _owed(plan, done)
        for source, own in plan.places.items():
            stem = "_".join(filter(None, [output.name, source]))
            for split, dataset in zip(SPLITS, plan.build.handler.datasets, strict=True):
                name = f"{stem}_{dataset}"
                if not (size_bytes := sum(item.receipt.files[f"{dataset}.bin"].size_bytes for item in done[own])):
                    documents = receipts_count(done[own], dataset).get("documents", 0)
                    empty = DatasetSummary(name=name, dtype="", documents=documents, sequences=0, tokens=0)
                    members.append(Member(source, split, output.folder, empty))
                    continue
                if staging.keep(key_of([item.receipt.key for item in done[own]]), f"{name}.bin", f"{name}.idx"):
                    earlier = map(DatasetSummary.model_validate, getattr(staging.earlier, "datasets", ()))
                    summary = next(each for each in earlier if each.name == name)
                else:
                    progress.begin(f"Merging {name}", size_bytes)
                    summary = Assembly(plan, done[own], staging, stem).write_dataset(dataset)
                members.append(Member(source, split, output.folder, summary))
        blend = _write_blend(plan, members, staging.files.values(), staging)
        return {"sources": blend.sources(), "datasets": [each.dataset for each in blend.members]}

    report = _publish(write, plan, done, publisher)
    plan.work.finish(done, plan.config.keep_subsets)
    return report


def collect_parts(plan: TokenizePlan, results: Iterable[DonePart]) -> tuple[list[DonePart], list[DoneSubset]]:
    """The parts, and their subsets in the input's order. It fails if the input is not fit to be published."""
    parts: list[DonePart] = []

    def in_order() -> Iterator[DoneSubset]:
        ready, unread = dict[int, DoneSubset](), iter(results)
        for position in range(len(plan.work.subsets)):
            while position not in ready:
                parts.append(item := next(unread))
                ready |= zip(item.unit.part.positions, item.unit.subsets, strict=True)
            yield ready.pop(position)

    return parts, collect_subsets(plan, in_order())


def publish_parts(
    plan: TokenizePlan, parts: list[DonePart], done: list[DoneSubset], publisher: Publisher
) -> TokenizeReport:
    config, folder = plan.config, plan.config.parts_folder
    files = {file.path: file for part in parts for file in part.unit.facts.files}
    split_of = dict(zip(plan.build.handler.datasets, SPLITS, strict=True))
    members = [
        Member(part.unit.part.source, split_of[name], folder, dataset)
        for part in parts
        for name, dataset in part.unit.facts.datasets.items()
    ]

    def write(staging: Staging) -> Fields:
        for path, file in () if config.parts_dir else files.items():
            listed = file.model_copy(update={"path": f"{storage.name(folder)}/{path}"})
            staging.files[listed.path] = listed  # it is in its place already
        staging.owed = _owed(plan, done)
        borrowed = {folder: list(files.values())} if config.parts_dir else {}
        blend = _write_blend(plan, members, files.values(), staging)
        return {"sources": blend.sources(), "datasets": blend.totals(), "borrowed": borrowed}

    report = _publish(write, plan, done, publisher, folder, [member.dataset.name for member in members])
    remember_packing(plan.work.stage, plan.parts, config.part_bytes)
    plan.work.finish(done, keep_subsets=True, also=[part.receipt for part in parts])
    return report
