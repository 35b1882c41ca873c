"""`latest`: a small file that names a planned job's newest good night. Readers resolve it once."""

import datetime

from feedmill import storage
from feedmill.config import Model
from feedmill.manifest import FORMAT_VERSION, RelativePath, read_stored

LATEST = "latest"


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
