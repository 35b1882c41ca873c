"""The end of a tokenize run: its checks, its report, and publishing."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from feedmill.core.errors import InputError
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Fields, Publisher
from feedmill.core.publish.staging import Staging
from feedmill.core.report.manifest import Counts, add_counts
from feedmill.core.work.drop_limits import collect_within_limits
from feedmill.core.work.rejects import REJECTS_ROLE, total_rows, write_rejects
from feedmill.core.work.subsets import DoneSubset
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.handlers.base import TOO_LONG, UNDECIDED_THOUGHT, UNMAPPED
from feedmill.corpus.megatron.index_caches import check_replacing
from feedmill.corpus.megatron.indexed import counts_of
from feedmill.corpus.mixes.pruning import part_hashes, prune_own_parts, published_parts
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.report import TokenizeReport, TokenizerReport
from feedmill.corpus.tokenizer.description import with_new_tokens
from feedmill.corpus.tokenizer.pinning import remember_commit
from feedmill.corpus.tokenizer.resolve import remove_other_tokenizers

ENGINE_COUNTS = ("fast_texts", "routed_texts", "sampled_texts")
WriteDatasets = Callable[[Staging], Fields]
"""It stages the datasets, and returns the report's fields that describe them."""


def collect_subsets(plan: TokenizePlan, results: Iterable[DoneSubset]) -> list[DoneSubset]:
    """Gather the finished subsets, and fail if the input is not fit to be published."""
    config = plan.config
    fatal = {UNMAPPED: 'To leave it out, set that key to ""'}
    fatal[UNDECIDED_THOUGHT] = "Set enable_thinking to true or none to keep thoughts, or to false to remove them"
    if config.on_too_long == "fail":
        fatal[TOO_LONG] = "Raise seq_length, or set on_too_long to drop or truncate"
    done = collect_within_limits(plan.work, results, config, plan.file_counts, fatal)
    by_handler = defaultdict(list)
    for item in done:
        by_handler[plan.build.handlers.for_subset(item.unit.subset)].append(item)
    for handler, own in by_handler.items():
        seen, uri = {name for item in own for name in item.receipt.tally.fields_seen}, own[0].unit.subset.file.uri
        for name, setting in handler.fields.expected.items():
            if name not in seen:
                raise InputError(f'{uri}: no record has the field "{name}". Correct {setting}, or set it to "".')
    return done


def receipts_count(done: list[DoneSubset], dataset: str) -> Counts:
    return add_counts(item.receipt.tally.holds[dataset] for item in done)


def _describe_tokenizer(plan: TokenizePlan, counts: dict[str, int]) -> TokenizerReport:
    spec, was_fast = plan.tokenizer, bool(counts.get("fast_texts"))
    unused_because = "it failed its probe" if plan.build.wants_fast else "the input is too small to repay loading it"
    return TokenizerReport(
        name=spec.name,
        commit=spec.commit,
        files_key=spec.files_key,
        file_fingerprint=spec.file_fingerprint and with_new_tokens(spec.file_fingerprint, spec.new_tokens),
        eod=plan.build.handler.eod,
        fingerprint=with_new_tokens(spec.fingerprint, spec.new_tokens),
        vocab_size=spec.vocab_size + len(spec.new_tokens),
        added_tokens=spec.new_tokens,
        engine=spec.engine if was_fast or spec.objection else "tokenizers",
        why_not_fast=None if was_fast else spec.objection or unused_because,
        **{name: counts.get(name, 0) for name in ENGINE_COUNTS},
    )


def publish_with(
    write: WriteDatasets, plan: TokenizePlan, done: list[DoneSubset], publisher: Publisher, *more_in_key: object
) -> TokenizeReport:
    config, counts = plan.config, add_counts(item.receipt.tally.counts for item in done)
    notes = sorted({note for item in done for note in item.receipt.tally.notes})
    with_rejects = [item.unit.subset for item in done if REJECTS_ROLE in item.receipt.files]
    known = plan.work.report_fields(done) | {
        "rows": total_rows(done),
        "warnings": (warnings := plan.warnings + notes + plan.build.handler.warnings(counts)),
        "key": key_of(
            [item.receipt.key for item in done],
            [config.neat_pack, config.n_subs] if config.pack else None,
            # The rejects file names its sources, so renaming one of them changes the output.
            [(subset.file.uri, subset.start) for subset in with_rejects],
            *more_in_key,
        ),
        "tokenizer": _describe_tokenizer(plan, counts),
        "counts": {name: count for name, count in counts.items() if name not in ENGINE_COUNTS},
    }

    def stage(staging: Staging) -> Fields:
        fields = write(staging)
        if with_rejects:
            with staging.create(publisher.output.rejects_path) as writer:
                write_rejects(plan.work.stage, done, writer.write)
        return fields | {
            "warnings": warnings + check_replacing(publisher.output, staging.files.values()),
            "retired_parts": sorted(published_parts(publisher.output) - part_hashes(staging.files)),
        }

    report = publisher.publish(TokenizeReport, config, known, stage)
    remember_commit(publisher.output, plan.tokenizer)
    remove_other_tokenizers(plan.tokenizer)
    publisher.check_locks()
    prune_own_parts(publisher.output, {*report.retired_parts, *part_hashes(file.path for file in report.outputs)})
    return report


def publish_datasets(plan: TokenizePlan, done: list[DoneSubset], publisher: Publisher) -> TokenizeReport:
    def write(staging: Staging) -> Fields:
        handler, assembly = plan.build.handler, Assembly(plan, done, staging, publisher.output.name)
        for name in [*handler.datasets, *handler.masks]:
            counts = receipts_count(done, handler.masks.get(name, name))
            staging.owed |= counts_of(name, counts | {"documents": 0} if plan.config.pack else counts)
        datasets = assembly.write_datasets()
        if plan.config.is_plain_text and (empty := [dataset.name for dataset in datasets if not dataset.tokens]):
            raise InputError(f"{empty[0]} would hold no token: that field is empty in every record. Check json_keys.")
        return {"datasets": datasets, "packing": assembly.packing}

    report = publish_with(write, plan, done, publisher)
    plan.work.finish(done, plan.config.keep_subsets)
    return report
