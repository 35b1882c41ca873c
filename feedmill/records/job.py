"""The job `records`, and the command `recipe`."""

from typing import Any

from feedmill.core.dry_run import DryRun
from feedmill.core.job import Job, Tool
from feedmill.core.report.manifest import Result
from feedmill.records.config import DraftConfig, RecordsConfig


class Records(Job[RecordsConfig]):
    config, flow_path = RecordsConfig, "feedmill.flows.records.records"
    report_path, format_paths = "feedmill.records.report:RecordsReport", ("feedmill.records.format:RecordFiles",)
    builds_arrow_arrays = True
    chosen_by_plans = ("output", "output_path", "map_history")

    def dry_run(self, config: RecordsConfig) -> DryRun:
        from feedmill.records.plan import plan_scan

        plan = plan_scan(config)
        return DryRun.of(config, plan.work.explain(plan.build), plan.warnings)

    def night_keys(self, values: dict[str, Any], name: str, folder: str, shared_folder: str) -> dict[str, str]:
        """A job that is frozen on another's map gives out no id, and so has no history."""
        is_frozen = values.get("map_mode") == "frozen" or not (values.get("train") or values.get("train_data_path"))
        is_borrowing = is_frozen and values.get("feature_map")
        return {"output": folder} | ({} if is_borrowing else {"map_history": shared_folder})

    def ids_given(self, config: RecordsConfig, report: Any) -> int:
        return sum(slot.values for slot in report.feature_map.slots) if config.map_history else 0

    def check_history(self, config: RecordsConfig, most_ids: int, fullest_night: str, latest_night: str) -> None:
        from feedmill.records.earlier_maps import check_history

        if config.map_history:
            check_history(config.map_history, most_ids, fullest_night, latest_night)


class DraftRecipe(Tool[DraftConfig]):
    config, positional_keys = DraftConfig, ("table",)

    def run(self, config: DraftConfig) -> Result:
        from feedmill.records.draft import Draft, draft_recipe
        from feedmill.records.tables import choose_tables

        return Draft(recipe=draft_recipe(choose_tables("table", [config.table]).files[0].uri))
