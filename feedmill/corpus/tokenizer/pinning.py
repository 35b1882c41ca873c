"""Refusing a hub name that has come to mean other files than in the job's last output."""

from contextlib import suppress

from pydantic import ConfigDict

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import DamagedRecordError
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.corpus.tokenizer.description import TokenizerSpec


class _Used(Model):
    model_config = ConfigDict(extra="ignore")

    name: str = ""
    commit: str | None = None
    files_key: str | None = None


def _memo_uri(output: Output) -> str:
    """Each night of a plan has a new output, but all share the work folder."""
    return storage.join(output.work_folder, "subsets", "last-tokenizer.json")


def remember_commit(output: Output, spec: TokenizerSpec) -> None:
    used = _Used(name=spec.name, commit=spec.commit, files_key=spec.files_key)
    if used != read_checked(_memo_uri(output), _Used):
        write_checked(_memo_uri(output), used)


def refuse_drift(output: Output, spec: TokenizerSpec) -> None:
    if not spec.commit or "@" in spec.name:
        return
    if not (last := read_checked(_memo_uri(output), _Used)):
        with suppress(DamagedRecordError):  # publishing refuses that
            last = _Used(**getattr(output.read_manifest(), "tokenizer", None) or {})
    is_same_name = last and last.name.partition("@")[0] == spec.name
    if last and is_same_name and last.commit not in (None, spec.commit) and last.files_key != spec.files_key:
        raise ConfigError(
            f"The tokenizer {spec.name} has changed on the hub since this job's last output. To keep the same ids, "
            f"name it {spec.name}@{last.commit}. To take the change, name it {spec.name}@{spec.commit}."
        )
