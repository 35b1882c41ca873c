"""`latest`: a small file that names a planned job's newest good night. Readers resolve it once."""

import datetime

from feedmill.core import storage
from feedmill.core.report.manifest import FORMAT_VERSION, RelativePath, read_stored
from feedmill.core.settings import Model

LATEST, LEDGER = "latest", "nights.json"


class Latest(Model):
    format_version: int = FORMAT_VERSION
    date: datetime.date
    folder: RelativePath
    """From this file's own folder."""
    path: str
    """The same folder's whole path when it was written."""


def follow_latest(uri: str) -> str:
    """The folder that a `latest` file names. Any other path stays as it is."""
    latest = read_stored(uri, Latest) if storage.name(uri) == LATEST and storage.stat(uri) else None
    return storage.join(storage.parent(uri), latest.folder) if latest else uri


def awaits_first_night(uri: str) -> bool:
    """Whether this is the `latest` of a planned job that has begun, but has not yet succeeded."""
    is_absent = storage.name(uri) == LATEST and not storage.stat(uri)
    return is_absent and bool(storage.stat(storage.join(storage.parent(uri), LEDGER)))
