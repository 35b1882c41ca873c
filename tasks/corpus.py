"""The tasks of `tokenize` and `merge`."""

from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.corpus.merge import MergePlan, MergeReport, plan_merge, publish_merge
from feedmill.corpus.plan import TokenizePlan, find_inputs, find_tokenizer, plan_tokenizing
from feedmill.corpus.publish import TokenizeReport, publish_datasets
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.inputs import Inputs
from feedmill.planning import Done
from feedmill.publishing import Publisher
from feedmill.tasks.common import SubsetGroup, cached_if, job_task


@job_task()
def list_inputs(config: TokenizeConfig) -> Inputs:
    """Find the corpus's files."""
    return find_inputs(config)


@job_task()
def resolve_tokenizer(config: TokenizeConfig) -> TokenizerSpec:
    """Pin the tokenizer, and put it where every worker finds it."""
    return find_tokenizer(config).store()


@job_task()
def plan_subsets(config: TokenizeConfig, inputs: Inputs, tokenizer: TokenizerSpec) -> TokenizePlan:
    """Cut the files into subsets, and choose the workers."""
    return plan_tokenizing(config, inputs, tokenizer)


@job_task(run_name="tokenize {group.name}")
def tokenize_subset(group: SubsetGroup) -> list[Done]:
    """Tokenize the subsets that have no receipt yet."""
    return group.complete()


@job_task()
def check_datasets(config: MergeConfig) -> MergePlan:
    """Find the datasets to join, and check each index against its data."""
    return plan_merge(config)


@job_task()
def merge_indexed(plan: TokenizePlan, done: list[Done], publisher: Publisher) -> TokenizeReport:
    """Join the subsets and publish the result."""
    report, is_unchanged = publish_datasets(plan, done, publisher)
    return cached_if(is_unchanged, report)


@job_task("merge_indexed")
def merge_datasets(plan: MergePlan, publisher: Publisher) -> MergeReport:
    """Join the datasets and publish the result."""
    report, is_unchanged = publish_merge(plan, publisher)
    return cached_if(is_unchanged, report)
