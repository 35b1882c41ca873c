"""The flows `tokenize` and `merge`."""

from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.corpus.merge import MergeReport
from feedmill.corpus.publish import TokenizeReport, collect_subsets
from feedmill.corpus.tokenizer.encoder import EngineMismatchError
from feedmill.corpus.tokenizer.resolve import distrust_fast_engine
from feedmill.flows.running import mapped_subsets, run
from feedmill.flows.showing import job_flow, present
from feedmill.inputs import Inputs
from feedmill.publishing import Publisher
from feedmill.tasks import corpus as tasks
from feedmill.tasks.common import claim_output


@job_flow
def tokenize(config: TokenizeConfig) -> TokenizeReport | MergeReport:
    """Turn a corpus into Megatron datasets, reusing every subset that is unchanged."""
    config = config.resolved()
    if config.merge_group_keys:
        return merge(config.as_merge())
    inputs = run(tasks.list_inputs, config)
    with run(claim_output, config.target, "tokenize") as publisher:
        return _tokenize(config, inputs, publisher)


def _tokenize(config: TokenizeConfig, inputs: Inputs, publisher: Publisher) -> TokenizeReport:
    tokenizer = run(tasks.resolve_tokenizer, config)
    plan = run(tasks.plan_subsets, config, inputs, tokenizer)
    try:
        with mapped_subsets(tasks.tokenize_subset, "Tokenizing", plan.work, plan.build, plan.execution) as results:
            done = collect_subsets(plan, results)
    except EngineMismatchError as error:
        distrust_fast_engine(tokenizer, str(error))
        return _tokenize(config, inputs, publisher)
    return present(run(tasks.merge_indexed, plan, done, publisher), publisher)


@job_flow
def merge(config: MergeConfig) -> MergeReport:
    """Join existing Megatron datasets."""
    config = config.resolved()
    with run(claim_output, config.target, "merge") as publisher:
        plan = run(tasks.check_datasets, config)
        return present(run(tasks.merge_datasets, plan, publisher), publisher)
