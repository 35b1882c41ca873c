"""The tasks of `tokenize` and `merge`."""

from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.subsets import Done
from feedmill.corpus import publish_mix
from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.corpus.merging.publish import MergePlan, plan_merge, publish_merge
from feedmill.corpus.mixes.parts import DonePart, Part, PartMaker
from feedmill.corpus.plan import Corpus, TokenizePlan, find_inputs, find_tokenizer, plan_tokenizing
from feedmill.corpus.publish import publish_datasets
from feedmill.corpus.report import MergeReport, TokenizeReport
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.tasks.common import SubsetGroup, cached_if, job_task


class PartGroup:
    """The parts of one mapped task. Like `SubsetGroup`, it is no dataclass."""

    def __init__(self, maker: PartMaker, parts: list[Part]) -> None:
        self.maker, self.parts, self.name = maker, parts, parts[0].subsets[0].name


@job_task()
def list_inputs(config: TokenizeConfig) -> Corpus:
    """Find the corpus's files."""
    return find_inputs(config)


@job_task()
def resolve_tokenizer(config: TokenizeConfig) -> TokenizerSpec:
    """Pin the tokenizer, and put it where every worker finds it."""
    return find_tokenizer(config).store()


@job_task()
def plan_subsets(config: TokenizeConfig, inputs: Corpus, tokenizer: TokenizerSpec) -> TokenizePlan:
    """Cut the files into subsets, and choose the workers."""
    return plan_tokenizing(config, inputs, tokenizer)


@job_task(run_name="tokenize {group.name}")
def tokenize_subset(group: SubsetGroup) -> list[Done]:
    """Tokenize the subsets that have no receipt yet."""
    return group.complete()


@job_task("tokenize_subset", run_name="tokenize the part from {group.name}")
def tokenize_parts(group: PartGroup) -> list[DonePart]:
    """Write the parts that have no receipt yet."""
    done = list(map(group.maker.complete, group.parts))
    return cached_if(all(part.reused for part in done), done)


@job_task()
def publish_parts(plan: TokenizePlan, parts: list[DonePart], done: list[Done], publisher: Publisher) -> TokenizeReport:
    """Publish the blend that lists the parts."""
    report, is_unchanged = publish_mix.publish_parts(plan, parts, done, publisher)
    return cached_if(is_unchanged, report)


@job_task()
def check_datasets(config: MergeConfig) -> MergePlan:
    """Find the datasets to join, and check each index against its data."""
    return plan_merge(config)


@job_task()
def merge_indexed(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> TokenizeReport:
    """Join the subsets and publish the result."""
    report, is_unchanged = (publish_mix.publish_mix if plan.config.is_mix else publish_datasets)(plan, done, publisher)
    return cached_if(is_unchanged, report)


@job_task("merge_indexed")
def merge_datasets(plan: MergePlan, publisher: Publisher) -> MergeReport:
    """Join the datasets and publish the result."""
    report, is_unchanged = publish_merge(plan, publisher)
    return cached_if(is_unchanged, report)
