"""The flows `tokenize` and `merge`."""

from feedmill.core.publish.publisher import Publisher
from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.corpus.plan import Corpus, TokenizePlan
from feedmill.corpus.publish import collect_subsets
from feedmill.corpus.publish_mix import collect_parts
from feedmill.corpus.report import MergeReport, TokenizeReport
from feedmill.corpus.tokenizer.encoder import EngineMismatchError
from feedmill.corpus.tokenizer.resolve import distrust_fast_engine
from feedmill.flows.defining import job_flow
from feedmill.flows.running import mapped, run
from feedmill.flows.showing import present
from feedmill.tasks import corpus as tasks
from feedmill.tasks.common import claim_output


@job_flow
def tokenize(config: TokenizeConfig) -> TokenizeReport | MergeReport:
    """Turn text, instructions or chats into datasets, reusing every subset that is unchanged."""
    if config.merge_group_keys:
        return _merge(config.as_merge())
    inputs = tasks.list_inputs(config)
    with claim_output(config.target, "tokenize") as publisher:
        return _tokenize(config, inputs, publisher)


def _tokenize(config: TokenizeConfig, inputs: Corpus, publisher: Publisher) -> TokenizeReport:
    tokenizer = tasks.resolve_tokenizer(config)
    plan = run(tasks.plan_subsets, config, inputs, tokenizer)
    try:
        return present((_merged if config.merge else _in_parts)(plan, publisher), publisher)
    except EngineMismatchError as error:
        distrust_fast_engine(tokenizer, str(error))
        return _tokenize(config, inputs, publisher)


def _merged(plan: TokenizePlan, publisher: Publisher) -> TokenizeReport:
    with mapped(tasks.tokenize_subset, "Tokenizing", plan.work.units(plan.build), plan.execution) as results:
        joined = publisher.early_join.following(results, plan.joined_sizes, plan.work.stage, plan.data_roles)
        done = collect_subsets(plan, joined)
    return run(tasks.merge_indexed, plan, done, publisher)


def _in_parts(plan: TokenizePlan, publisher: Publisher) -> TokenizeReport:
    with mapped(tasks.tokenize_subset, "Tokenizing", plan.part_units(), plan.execution) as results:
        parts, done = collect_parts(plan, results)
    return run(tasks.publish_parts, plan, parts, done, publisher)


@job_flow
def merge(config: MergeConfig) -> MergeReport:
    """Join existing Megatron datasets."""
    return _merge(config)


def _merge(config: MergeConfig) -> MergeReport:
    with claim_output(config.target, "merge") as publisher:
        plan = run(tasks.check_datasets, config)
        return present(run(tasks.merge_datasets, plan, publisher), publisher)
