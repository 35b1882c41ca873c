"""Telling the files that feedmill writes from input, whichever output they belong to and wherever that has gone.

A name makes a file a candidate, and its first bytes decide, since users' data may be called `train.manifest.json` too.
"""

import re
from contextlib import suppress

from feedmill.core import storage
from feedmill.core.report.manifest import MANIFEST_SUFFIX, DamagedRecordError, Report, read_stored
from feedmill.core.report.pages import job_of_page
from feedmill.core.storage import FileInfo

START_BYTES = 4096
_BY_PATH = r"/([0-9a-f]{32}\.(work|part)|work-lock|PINNED)$"
_CANDIDATE = (
    r"\.(manifest|journal|rejects)\b[^/]*$|[./]report\b[^/]*\.html$|/(latest|nights\.json[^/]*)$"
    r"|/(subsets/[^/]+|[0-9a-f]{64})\.json$|/rejects-of-failed-run\.jsonl$"
)
_START = (
    rb'\{\s*("job": "\w+",\s*)?"format_version": \d+,\s*"(status|old|runs|date)": '
    rb'|\{"checksum":"[0-9a-f]{32}",'
    rb'|\{"source": ".*", "line": \d+, "reason": "'
)


class OwnFiles:
    """The files that every job writes, and those of one job, which gives patterns for their paths and first bytes."""

    def __init__(self, by_path: str = "(?!)", candidate: str = "(?!)", start: bytes = b"(?!)") -> None:
        self._by_path, self._candidate = re.compile(f"{_BY_PATH}|{by_path}"), re.compile(f"{_CANDIDATE}|{candidate}")
        self._start = re.compile(_START + b"|" + start)

    def __contains__(self, file: FileInfo) -> bool:
        if self._by_path.search(file.uri):
            return True
        is_candidate = self._candidate.search(file.uri) and storage.stat(file.uri)
        start = storage.read_start(file.uri, START_BYTES) if is_candidate else b""
        return bool(start and (self._start.match(start) or job_of_page(start)))

    def without(self, files: list[FileInfo]) -> list[FileInfo]:
        """Other jobs' files are known by the manifests among these."""
        own, listed = set(filter(self.__contains__, files)), set[tuple[str, int]]()
        for uri in (file.uri for file in own if file.uri.endswith(MANIFEST_SUFFIX)):
            with suppress(DamagedRecordError):
                outputs = manifest.outputs if (manifest := read_stored(uri, Report)) else []
                listed |= {(storage.join(storage.parent(uri), file.path), file.size_bytes) for file in outputs}
        return [file for file in files if file not in own and (file.uri, file.size_bytes) not in listed]
