"""The jobs `tokenize` and `merge`, and the command `preview`."""

from typing import Any

from feedmill.core import storage
from feedmill.core.dry_run import DryRun
from feedmill.core.job import Config, Job, Tool
from feedmill.core.report.manifest import Result
from feedmill.corpus.config import MergeConfig, PreviewConfig, TokenizeConfig
from feedmill.corpus.megatron.names import DatasetsOutput

SHARED_PARTS = "parts"


class _DatasetsJob(Job[Config]):
    output_type, chosen_by_plans = DatasetsOutput, ("output_prefix", "parts_dir")

    def night_keys(self, values: dict[str, Any], name: str, folder: str, shared_folder: str) -> dict[str, str]:
        parts = {"parts_dir": storage.join(shared_folder, SHARED_PARTS)} if "merge" in values else {}
        return parts | {"output_prefix": storage.join(folder, name)}


class Merge(_DatasetsJob[MergeConfig]):
    config, flow_path, report_path = MergeConfig, "feedmill.flows.corpus.merge", "feedmill.corpus.report:MergeReport"

    def dry_run(self, config: MergeConfig) -> DryRun:
        from feedmill.corpus.merging.publish import plan_merge

        return DryRun.of(config, (plan := plan_merge(config)).explain(), plan.warnings)


class Tokenize(_DatasetsJob[TokenizeConfig]):
    config, flow_path = TokenizeConfig, "feedmill.flows.corpus.tokenize"
    report_path = "feedmill.corpus.report:TokenizeReport"
    format_paths = ("feedmill.corpus.megatron.format:Datasets", "feedmill.corpus.sample_sets.format:SampleTables")

    def dry_run(self, config: TokenizeConfig) -> DryRun:
        from feedmill.corpus.estimate import dry_run

        return Merge().dry_run(config.as_merge()) if config.merge_group_keys else dry_run(config)

    def prepare_process(self, config: TokenizeConfig) -> None:
        from feedmill.corpus.tokenizer_prefetch import start_on_tokenizer

        if not config.merge_group_keys:
            start_on_tokenizer(config)

    def prune_shared(self, shared_folder: str) -> None:
        from feedmill.corpus.mixes.pruning import prune_shared_parts

        prune_shared_parts(storage.join(shared_folder, SHARED_PARTS), shared_folder)


class Preview(Tool[PreviewConfig]):
    config = PreviewConfig

    def run(self, config: PreviewConfig) -> Result:
        from feedmill.corpus.preview import preview

        return preview(config)
