"""The flow `words`."""

from feedmill.core.work.workers import Workload, choose_execution
from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_units
from feedmill.flows.showing import present
from feedmill.tasks.common import claim_output
from feedmill.tasks.words import count_words
from feedmill.words.job import WordsConfig, WordsReport, plan_files, publish_lists


@job_flow
def words(config: WordsConfig) -> WordsReport:
    """Count the words of text files, reusing every file that is unchanged."""
    with claim_output(config.target, "words") as publisher:
        units = plan_files(config)
        execution = choose_execution(config, Workload(subsets=len(units), python_seconds=0, native_seconds=0))
        return present(
            publish_lists(config, map_units(count_words, "Counting", units, execution), publisher), publisher
        )
