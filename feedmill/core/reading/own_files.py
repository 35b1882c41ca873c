"""Telling the files that feedmill writes from input, whichever output they belong to and wherever that has gone.

A name makes a file a candidate, and its first bytes decide, since users' data may be called `train.manifest.json` too.
"""

import re

from feedmill.core import storage
from feedmill.core.publish.outputs import job_of_page
from feedmill.core.storage import FileInfo

START_BYTES = 4096
_BY_PATH = re.compile(
    r"/(tokenizer/[0-9a-f]{32}/.+|[0-9a-f]{32}\.(work|part)|work-lock|PINNED|feature_map\.parquet)$"
    r"|(\.tfrecord|_(document|sentence)(-[0-9a-f]{20})?\.(bin|idx))$"
)
_CANDIDATE = re.compile(
    r"\.(manifest|journal|rejects|packs|blend)\b[^/]*$|[./]report\b[^/]*\.html$|/(latest|nights\.json[^/]*)$"
    r"|/(subsets|encoded)/[^/]+\.json$|/rejects-of-failed-run\.jsonl$"
)
_STARTS = re.compile(
    rb'\{\s*("job": "\w+",\s*)?"format_version": \d+,\s*"(status|old|runs|date)": '
    rb'|\{"checksum":"[0-9a-f]{32}",'
    rb'|\{"source": ".*", "line": \d+, "reason": "'
    rb'|\{\s*"train": \[\s*"[-+.e\d]+",\s*"(/|s3://)'
    rb"|[-+.e\d]+ (/|s3://)\S+_(document|sentence)"
    rb"|\[\d+(, \d+)*(\]\n|,? ?\Z)"
)


def is_own_file(file: FileInfo) -> bool:
    if _BY_PATH.search(file.uri):
        return True
    if not _CANDIDATE.search(file.uri):
        return False
    start = storage.read_start(file.uri, START_BYTES) if storage.stat(file.uri) else b""
    return bool(_STARTS.match(start) or job_of_page(start))
