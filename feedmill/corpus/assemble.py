"""Joining finished subsets into the published datasets."""

from feedmill import progress
from feedmill.config import Model
from feedmill.corpus.handlers import make_handler
from feedmill.corpus.indexed import DatasetSummary, Index, IndexBuilder, spool
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.tokenizer.resolve import remove_other_tokenizers
from feedmill.errors import InputError
from feedmill.hashing import key_of
from feedmill.inputs import check_unchanged
from feedmill.manifest import Report, SubsetCounts, add_counts, library_versions
from feedmill.planning import Done
from feedmill.publishing import Publisher, Staging
from feedmill.receipts import Stage
from feedmill.rejects import REJECTS_ROLE, total_rows, write_rejects

ENGINE_COUNTS = ("fast_texts", "routed_texts", "sampled_texts")


class TokenizerReport(Model):
    name: str
    fingerprint: str
    vocab_size: int
    engine: str
    why_not_fast: str | None
    fast_texts: int
    routed_texts: int
    """Texts that the fast engine passed on to the reference."""
    sampled_texts: int
    """Texts that both engines encoded, with the same result."""


class TokenizeReport(Report):
    datasets: list[DatasetSummary]
    tokenizer: TokenizerReport
    counts: dict[str, int]


def _join_subsets(
    stage: Stage, done: list[Done], dataset: str, dtype: str, name: str, staging: Staging
) -> DatasetSummary:
    with IndexBuilder(dtype) as index:
        with staging.create(f"{name}.bin") as data:
            for item in done:
                for block in stage.read(item.receipt, f"{dataset}.bin"):
                    data.write(block)
                    progress.advance(len(block))
                with spool() as copy:
                    for block in stage.read(item.receipt, f"{dataset}.idx"):
                        copy.write(block)
                    index.add_index(Index(copy, item.subset.name))
        with staging.create(f"{name}.idx") as writer:
            index.write_to(writer)
        return index.summary(name)


def _describe_tokenizer(plan: TokenizePlan, counts: dict[str, int]) -> TokenizerReport:
    spec, was_fast = plan.tokenizer, bool(counts.get("fast_texts"))
    unused_because = "it failed its probe" if plan.build.wants_fast else "the input is too small to repay loading it"
    return TokenizerReport(
        name=spec.name,
        fingerprint=spec.fingerprint,
        vocab_size=spec.vocab_size,
        engine=spec.engine if was_fast or spec.objection else "tokenizers",
        why_not_fast=None if was_fast else spec.objection or unused_because,
        **{name: counts.get(name, 0) for name in ENGINE_COUNTS},
    )


def publish_datasets(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> tuple[TokenizeReport, bool]:
    """The report, and whether the published files were already the right ones."""
    config, stage, output = plan.config, plan.work.stage, publisher.output
    handler = make_handler(config, plan.tokenizer)
    with_rejects = [item for item in done if REJECTS_ROLE in item.receipt.files]
    # The rejects file names its sources, so renaming one of them changes the output.
    key = key_of(
        [item.receipt.key for item in done], [(item.subset.file.uri, item.subset.start) for item in with_rejects]
    )
    counts = add_counts(item.receipt.tally.counts for item in done)

    def report(datasets: list[DatasetSummary], staged_or_kept: Staging | TokenizeReport) -> TokenizeReport:
        check_unchanged(plan.work.files)
        return TokenizeReport(
            job="tokenize",
            folder=output.folder,
            outputs=staged_or_kept.outputs,
            subsets=SubsetCounts(total=len(done), reused=sum(item.reused for item in done)),
            rows=total_rows(done),
            warnings=plan.warnings + sorted({note for item in done for note in item.receipt.tally.notes}),
            key=key,
            config=config.model_dump(mode="json"),
            inputs=plan.work.fingerprints(done),
            versions=library_versions("tokenizers", "fastokens", "transformers", "numpy", "pyarrow", "prefect"),
            datasets=datasets,
            tokenizer=_describe_tokenizer(plan, counts),
            counts={name: count for name, count in counts.items() if name not in ENGINE_COUNTS},
        )

    def write(staging: Staging) -> TokenizeReport:
        progress.begin("Merging", sum(file.size_bytes for item in done for file in item.receipt.files.values()))
        datasets = [
            _join_subsets(stage, done, dataset, handler.dtype, f"{output.name}_{dataset}", staging)
            for dataset in handler.datasets
        ]
        if empty := [dataset.name for dataset in datasets if not dataset.tokens]:
            raise InputError(f"{empty[0]} would hold no token: that field is empty in every record. Check json_keys.")
        if with_rejects:
            with staging.create(output.rejects_path) as writer:
                write_rejects(stage, done, writer)
        return report(datasets, staging)

    kept = None if config.force else publisher.unchanged(key, TokenizeReport)
    result = report(kept.datasets, kept) if kept else publisher.publish(write)
    plan.work.finish(done, config.keep_subsets)
    remove_other_tokenizers(plan.tokenizer)
    return result, kept is not None
