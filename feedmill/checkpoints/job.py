"""The job `checkpoint`, and the command `diff`."""

from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.core.dry_run import DryRun
from feedmill.core.job import Job, Tool
from feedmill.core.report.manifest import Result


class Checkpoint(Job[CheckpointConfig]):
    config, flow_path = CheckpointConfig, "feedmill.flows.checkpoints.checkpoint"
    report_path, format_paths = (
        "feedmill.checkpoints.report:CheckpointReport",
        ("feedmill.checkpoints.inspection:Dumps",),
    )

    def dry_run(self, config: CheckpointConfig) -> DryRun:
        from feedmill.checkpoints.examination import all_work
        from feedmill.checkpoints.plan import CheckUnit, refuse_writing_into_inputs, stage_of
        from feedmill.checkpoints.survey import take_survey
        from feedmill.core.work.units import explain

        refuse_writing_into_inputs(config)
        survey = take_survey(config, config.marker)
        units = (CheckUnit(stage_of(config), work) for work in all_work(config, survey))
        findings = survey.found.problems + survey.found.warnings
        return DryRun.of(config, explain(units), (each["message"] for each in findings))


class Diff(Tool[DiffConfig]):
    config, positional_keys = DiffConfig, ("test", "golden")

    def run(self, config: DiffConfig) -> Result:
        from feedmill.checkpoints.examination import diff
        from feedmill.checkpoints.report import DiffReport

        return DiffReport(**diff(config))
