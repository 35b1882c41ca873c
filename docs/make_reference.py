"""Prints reference.md from the config models."""

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.cli.options import describe_default, describe_key
from feedmill.core.forms import own_fields_first
from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.corpus.keys import Source
from feedmill.plans.config import Plan, PlannedJob, Watch
from feedmill.records.columns import Column
from feedmill.records.config import RecordsConfig
from feedmill.records.recipe import Recipe
from feedmill.serving.config import ServingConfig
from feedmill.tasklogs.config import TasklogsConfig

MODELS = {
    "tokenize": TokenizeConfig,
    "A source of a mix": Source,
    "merge": MergeConfig,
    "records": RecordsConfig,
    "A recipe": Recipe,
    "A recipe's column": Column,
    "checkpoint and diff": CheckpointConfig,
    "tasklogs": TasklogsConfig,
    "serving": ServingConfig,
    "A plan": Plan,
    "A plan's job": PlannedJob,
    "A plan's watch": Watch,
}

print("# Keys\n\n`make docs` writes this page from the config models.")
for command, model in MODELS.items():
    print(f"\n## {command}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, field in own_fields_first(model).items():
        default = describe_default(field).replace("|", "\\|")
        meaning = describe_key(field).replace("|", "\\|")
        shown = f"`{default}`" if default not in ("", "required") else default
        print(f"| `{key}` | {shown} | {meaning} |")
    if renamed := getattr(model, "renamed_keys", None):
        print(f"\nThe replaced scripts' names work too: {', '.join(f'`{a}` for `{b}`' for a, b in renamed.items())}.")
    if unused := getattr(model, "ignored_keys", None):
        print(f"\nThese keys of the replaced scripts are accepted and have no effect: `{'`, `'.join(unused)}`.")
