"""The end of a tokenize run: its checks, its report, and publishing."""

from collections.abc import Callable, Iterable
from typing import Any

from feedmill.core.errors import InputError
from feedmill.core.hashing import key_of
from feedmill.core.publish.outputs import report_basics
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.swapping import Staging
from feedmill.core.report.manifest import Counts, add_counts
from feedmill.core.work.drop_limits import collect_within_limits
from feedmill.core.work.rejects import REJECTS_ROLE, total_rows, write_rejects
from feedmill.core.work.subsets import Done
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.handlers.base import TOO_LONG, UNMAPPED
from feedmill.corpus.megatron.index_caches import check_replacing
from feedmill.corpus.megatron.indexed import counts_of
from feedmill.corpus.mixes.pruning import part_hashes, prune_own_parts, published_parts
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.report import TokenizeReport, TokenizerReport
from feedmill.corpus.tokenizer.description import with_new_tokens
from feedmill.corpus.tokenizer.resolve import remove_other_tokenizers

ENGINE_COUNTS = ("fast_texts", "routed_texts", "sampled_texts")

Written = dict[str, Any]
"""The fields of the report that are known only once the files are written."""
_OF_THE_FILES = ("outputs", "borrowed", "file_keys", "file_counts", "datasets", "packing", "sources", "retired_parts")


def collect_subsets(plan: TokenizePlan, results: Iterable[Done]) -> list[Done]:
    """Gather the finished subsets, and fail if the input is not fit to be published."""
    config = plan.config
    fatal = {UNMAPPED: 'To leave it out, set that key to ""'}
    if config.on_too_long == "fail":
        fatal[TOO_LONG] = "Raise seq_length, or set on_too_long to drop or truncate"
    done = collect_within_limits(plan.work, results, config, plan.file_counts, fatal)
    seen = {name for item in done for name in item.receipt.tally.fields_seen}
    for name, setting in plan.build.handler.fields.expected.items():
        if name not in seen:
            raise InputError(
                f'{plan.work.files[0].uri}: no record has the field "{name}". Correct {setting}, or set it to "".'
            )
    return done


def receipts_count(done: list[Done], dataset: str) -> Counts:
    return add_counts(item.receipt.tally.holds[dataset] for item in done)


def _describe_tokenizer(plan: TokenizePlan, counts: dict[str, int]) -> TokenizerReport:
    spec, was_fast = plan.tokenizer, bool(counts.get("fast_texts"))
    unused_because = "it failed its probe" if plan.build.wants_fast else "the input is too small to repay loading it"
    return TokenizerReport(
        name=spec.name,
        fingerprint=with_new_tokens(spec.fingerprint, spec.new_tokens),
        vocab_size=spec.vocab_size + len(spec.new_tokens),
        added_tokens=spec.new_tokens,
        engine=spec.engine if was_fast or spec.objection else "tokenizers",
        why_not_fast=None if was_fast else spec.objection or unused_because,
        **{name: counts.get(name, 0) for name in ENGINE_COUNTS},
    )


def draft_report(plan: TokenizePlan, done: list[Done], *more_in_key: object) -> TokenizeReport:
    """Without the outputs."""
    config, counts = plan.config, add_counts(item.receipt.tally.counts for item in done)
    notes = sorted({note for item in done for note in item.receipt.tally.notes})
    return TokenizeReport(
        **report_basics("tokenize", config, "tokenizers", "fastokens", "transformers", "pyarrow"),
        outputs=[],
        rows=total_rows(done),
        warnings=plan.warnings + notes + plan.build.handler.warnings(counts),
        key=key_of(
            [item.receipt.key for item in done],
            [config.neat_pack, config.n_subs] if config.pack else None,
            # The rejects file names its sources, so renaming one of them changes the output.
            [(item.subset.file.uri, item.subset.start) for item in done if REJECTS_ROLE in item.receipt.files],
            *more_in_key,
        ),
        datasets=[],
        tokenizer=_describe_tokenizer(plan, counts),
        counts={name: count for name, count in counts.items() if name not in ENGINE_COUNTS},
        **plan.work.report_fields(done),
    )


def publish_with(
    write: Callable[[Staging], Written],
    draft: TokenizeReport,
    plan: TokenizePlan,
    done: list[Done],
    publisher: Publisher,
    owed: Counts,
) -> tuple[TokenizeReport, bool]:
    """The report, and whether the published files were already the right ones."""

    def stage(staging: Staging) -> TokenizeReport:
        fields = write(staging)
        if any(REJECTS_ROLE in item.receipt.files for item in done):
            with staging.create(publisher.output.rejects_path) as writer:
                write_rejects(plan.work.stage, done, writer.write)
        fields["warnings"] = draft.warnings + check_replacing(publisher.output, staging.outputs)
        retired = published_parts(publisher.output) - part_hashes(file.path for file in staging.outputs)
        fields |= {"outputs": staging.outputs, "retired_parts": sorted(retired)}
        return draft.model_copy(update=fields)

    kept = None if plan.config.force else publisher.unchanged(draft.key, TokenizeReport)
    report = (
        draft.model_copy(update={key: getattr(kept, key) for key in _OF_THE_FILES})
        if kept
        else publisher.publish(stage, owed)
    )
    remove_other_tokenizers(plan.tokenizer)
    publisher.check_locks()
    prune_own_parts(publisher.output, {*report.retired_parts, *part_hashes(file.path for file in report.outputs)})
    return report, kept is not None


def publish_datasets(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> tuple[TokenizeReport, bool]:
    def write(staging: Staging) -> Written:
        assembly = Assembly(plan, done, staging, publisher.output.name)
        datasets = assembly.write_datasets()
        if plan.config.is_plain_text and (empty := [dataset.name for dataset in datasets if not dataset.tokens]):
            raise InputError(f"{empty[0]} would hold no token: that field is empty in every record. Check json_keys.")
        return {"datasets": datasets, "packing": assembly.packing}

    handler, owed = plan.build.handler, Counts()
    for name in [*handler.datasets, *handler.masks]:
        counts = receipts_count(done, handler.masks.get(name, name))
        owed |= counts_of(name, counts | {"documents": 0} if plan.config.pack else counts)
    result = publish_with(write, draft_report(plan, done), plan, done, publisher, owed)
    plan.work.finish(done, plan.config.keep_subsets)
    return result
