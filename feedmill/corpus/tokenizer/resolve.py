"""Resolving a tokenizer once a run, so that all workers use the same one and none needs the hub."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from feedmill.core import storage
from feedmill.core.errors import ConfigError, ExitStatus, FeedmillError
from feedmill.core.hashing import key_of
from feedmill.core.reading.listing import files_below
from feedmill.core.report.manifest import library_versions
from feedmill.core.storage.checked_json import read_checked, write_checked
from feedmill.corpus.tokenizer import files
from feedmill.corpus.tokenizer.description import Described, TokenizerSpec
from feedmill.corpus.tokenizer.files import PIPELINE_FILE, Fetched, hash_files
from feedmill.corpus.tokenizer.shapes import installation_objection

DESCRIPTION_VERSION = 6
MISMATCH_FILE = "fast-engine-mismatch"

_describing = threading.Lock()


@dataclass(frozen=True)
class ResolvedTokenizer:
    spec: TokenizerSpec
    files: dict[str, bytes]
    """What belongs in `spec.folder`."""

    def store(self) -> TokenizerSpec:
        storage.remove_unfinished(self.spec.folder)
        for path, data in self.files.items():
            if storage.read_if_present(uri := storage.join(self.spec.folder, path)) != data:
                storage.write_bytes(uri, data)
        return self.spec


def _run_describe(name: str, contents: dict[str, bytes], source: str, trust_remote_code: bool) -> bytes:
    trust = "trust" if trust_remote_code else "distrust"
    with files.as_folder(contents) as folder, NamedTemporaryFile() as result:
        # -P keeps the user's working directory off the import path.
        command = [sys.executable, "-P", "-m", "feedmill.corpus.tokenizer.describe", folder, source, trust, result.name]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        answer = Path(result.name).read_bytes()
    if process.returncode == ExitStatus.REFUSED:
        has_code = not trust_remote_code and b'"auto_map"' in contents.get("tokenizer_config.json", b"")
        fix = "If you trust its code, set trust_remote_code=true." if has_code else "Check its files."
        raise ConfigError(f"The tokenizer {name} cannot be loaded: {answer.decode()}. {fix}")
    if process.returncode:
        raise RuntimeError(f"Describing the tokenizer {name} ended with {process.returncode}: {process.stderr}")
    return answer


def _describe(name: str, contents: dict[str, bytes], source: str, trust_remote_code: bool) -> Described:
    """Kept in the user's cache, since every output that uses this tokenizer would ask the same."""
    versions = library_versions("tokenizers", "transformers")
    key = key_of(DESCRIPTION_VERSION, hash_files(contents), source, trust_remote_code, versions)
    cache = storage.absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    uri = storage.join(cache, "feedmill", "tokenizers", key)
    with _describing:
        with suppress(FeedmillError):
            if described := read_checked(uri, Described):
                return described
        described = Described.model_validate_json(_run_describe(name, contents, source, trust_remote_code))
        with suppress(FeedmillError):  # a read-only home costs time, no more
            write_checked(uri, described)
    return described


def resolve(
    name: str,
    work_folder: str | None,
    source: str | None = None,
    engine: str = "auto",
    trust_remote_code: bool = False,
    fetched: Fetched | None = None,
    spells_control_tokens: bool = False,
) -> ResolvedTokenizer:
    """Writes nothing to `work_folder`. A `source` that is given is meant, and gets no warning."""
    fetched = fetched or files.fetch(name)
    described = _describe(name, contents := fetched.contents, source or "file", trust_remote_code)
    description, pipeline = described.description, described.pipeline
    needed = {PIPELINE_FILE: pipeline} if pipeline else {path: contents[path] for path in description.own_files}
    fingerprint = hash_files(needed)
    folder = storage.join(work_folder, "tokenizer", fingerprint[:32]) if work_folder else ""
    mismatch = (storage.read_if_present(storage.join(folder, MISMATCH_FILE)) or b"").decode() if folder else ""
    objection = (
        ("engine is set to reference" if engine == "reference" else None)
        or description.objection
        or installation_objection(description.fast_library)
        or mismatch
    )
    spec = TokenizerSpec(
        **description.model_dump() | {"objection": objection or None} | ({"difference": None} if source else {}),
        name=name,
        commit=fetched.commit,
        spells_control_tokens=spells_control_tokens,
        mismatch=mismatch or None,
        fingerprint=fingerprint,
        folder=folder,
        needs_transformers=not pipeline,
        trust_remote_code=trust_remote_code,
    )
    return ResolvedTokenizer(spec, needed)


def distrust_fast_engine(spec: TokenizerSpec, why: str) -> None:
    """Remembered, because a later run's sample may miss the document that showed it."""
    storage.write_bytes(storage.join(spec.folder, MISMATCH_FILE), why.encode())


def stored_pipelines(work_folder: str) -> Iterator[tuple[str, bytes]]:
    """Each with its fingerprint."""
    for folder in storage.list_folder(storage.join(work_folder, "tokenizer")).folders:
        if pipeline := storage.read_if_present(storage.join(folder, PIPELINE_FILE)):
            yield hash_files({PIPELINE_FILE: pipeline}), pipeline


def remove_other_tokenizers(spec: TokenizerSpec) -> None:
    for folder in storage.list_folder(storage.parent(spec.folder)).folders:
        if folder != spec.folder and re.fullmatch("[0-9a-f]{32}", storage.name(folder)):
            for file in files_below(folder):
                if storage.name(file.uri) != MISMATCH_FILE:
                    storage.remove(file.uri)
            storage.remove_folder_if_empty(storage.join(folder, files.TEMPLATES_FOLDER))
            storage.remove_folder_if_empty(folder)
