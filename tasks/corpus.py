"""The tasks of `tokenize` and `merge`."""

from feedmill.corpus import plan, publish_mix
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.merging.publish import plan_merge, publish_merge
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.tasks.common import job_task, publishing_task, unit_task


@job_task
def resolve_tokenizer(config: TokenizeConfig) -> TokenizerSpec:
    """Pin the tokenizer, and put it where every worker finds it."""
    return plan.find_tokenizer(config).store()


list_inputs = job_task(plan.find_inputs, "list_inputs", "Find the corpus's files.")
plan_subsets = job_task(plan.plan_tokenizing, "plan_subsets", "Cut the files into subsets, and choose the workers.")
tokenize_subset = unit_task("tokenize_subset", "tokenize", "Tokenize subsets, or write the parts of a mix.")
merge_indexed = publishing_task(publish_mix.publish_merged, "merge_indexed", "Join the subsets, and publish.")
publish_parts = publishing_task(publish_mix.publish_parts, "publish_parts", "Publish the blend that lists the parts.")
check_datasets = job_task(plan_merge, "check_datasets", "Find the datasets, and check each index against its data.")
merge_datasets = publishing_task(publish_merge, "merge_indexed", "Join the datasets, and publish.")
