"""Telling Prefect's automations of a new output."""

from contextlib import suppress

from prefect.events import emit_event

from feedmill.core import storage
from feedmill.core.errors import FeedmillError
from feedmill.core.hashing import key_of
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report, add_counts
from feedmill.core.report.pages import storable
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.tasks.common import job_task

PUBLISHED_EVENT = "prefect.asset.materialization.succeeded"


class _Announced(Model):
    files_key: str


@job_task
def announce_output(report: Report, output: Output) -> None:
    """Once for these files, also if the run that published them was killed before it could."""
    uri = storage.join(output.control_folder, "announced.json")
    announced = _Announced(files_key=key_of(report.key, [file.model_dump() for file in report.outputs]))
    if read_checked(uri, _Announced) == announced:
        return
    path = storable(output.place)
    resource = {
        "prefect.resource.id": f"file://{path}" if storage.is_local(path) else path,
        "prefect.resource.name": storage.name(path),
        "feedmill.job": report.job,
    }
    payload = report.model_dump(mode="json", include={"rows", "subsets", "key"}) | {
        "path": path,
        "manifest": storable(output.manifest_uri),
        "holds": add_counts(report.file_counts.values()),
        "warnings": len(report.warnings),
    }
    emit_event(PUBLISHED_EVENT, resource, payload=payload)
    with suppress(FeedmillError):  # a retry would emit it again
        write_checked(uri, announced)
