"""A run's report, which is stored beside its output as the manifest."""

import functools
import hashlib
import json
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from feedmill.core import storage
from feedmill.core.errors import ExitStatus, FeedmillError, InputError
from feedmill.core.hashing import content_hasher, hash_blocks
from feedmill.core.report.summaries import Summary, count
from feedmill.core.settings import Model
from feedmill.core.version import VERSION

FORMAT_VERSION = 1
"""Of everything that feedmill stores as JSON: manifests, journals, receipts and feature maps."""

MANIFEST_SUFFIX, REJECTS_SUFFIX = ".manifest.json", ".rejects.jsonl"

Counts = dict[str, int]

Stored = TypeVar("Stored", bound=BaseModel)


class DamagedRecordError(InputError):
    """A manifest or journal cannot be read, so nobody knows which files are ours."""


def _stay_inside(path: str) -> str:
    if any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError("a listed file must lie in the output's folder")
    return path


RelativePath = Annotated[str, AfterValidator(_stay_inside)]


class OutputFile(Model):
    path: RelativePath
    size_bytes: int
    sha256: str | None
    """None for a large file that was joined on the server, and so never read whole."""
    pieces: list[tuple[int, str]] = Field([], exclude_if=lambda pieces: not pieces)
    """For that file, the size and XXH3-128 of each stretch."""

    def has_its_hash(self, uri: str) -> bool:
        if self.sha256:
            return hash_blocks(storage.read_blocks(uri), hashlib.sha256()) == self.sha256
        spans = pairwise(accumulate((size_bytes for size_bytes, _ in self.pieces), initial=0))
        found = (hash_blocks(storage.read_blocks(uri, *span), content_hasher()) for span in spans)
        return bool(self.pieces) and all(each == piece[1] for each, piece in zip(found, self.pieces, strict=True))

    def problem(self, folder: str) -> str | None:
        """How the stored file differs from this entry, if it does."""
        uri = storage.join(folder, self.path)
        info = storage.stat(uri)
        if info is None:
            return f"{uri} is missing."
        if info.size_bytes != self.size_bytes:
            return f"{uri} has {info.size_bytes:,} bytes, but the manifest says {self.size_bytes:,}."
        if not self.has_its_hash(uri):
            kind = "SHA-256" if self.sha256 else "hash"
            return f"{uri} has changed since it was written: its {kind} differs from the manifest's."
        return None


class InputFile(Model):
    path: str
    size_bytes: int
    fingerprint: str


class SubsetCounts(Model):
    total: int
    reused: int


class Rows(Model):
    """read = written + dropped."""

    read: int = 0
    written: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)

    def __add__(self, other: "Rows") -> "Rows":
        dropped = add_counts([self.dropped, other.dropped])
        return Rows(read=self.read + other.read, written=self.written + other.written, dropped=dropped)


def add_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for one in counts:
        for name, number in one.items():
            total[name] = total.get(name, 0) + number
    return {name: total[name] for name in sorted(total) if total[name] > 0}


class Result(Model):
    """What a command returns, and prints as JSON or as its summary."""

    def summarize(self) -> Summary:
        return Summary([])

    def warning_texts(self) -> list[str]:
        return list(getattr(self, "warnings", ()))

    def exit_status(self) -> ExitStatus:
        return ExitStatus.DONE


class Report(Result):
    """The fields that every job reports. Read as this class, a job's own fields are kept as extras."""

    model_config = ConfigDict(extra="allow")
    row_word: ClassVar[str] = "row"
    subset_word: ClassVar[str] = "subset"
    libraries: ClassVar[tuple[str, ...]] = ("pyarrow",)
    """Those whose versions it records, beside NumPy and Prefect."""

    job: str
    format_version: int = FORMAT_VERSION
    status: Literal["ok", "failed"] = "ok"
    folder: str
    """Where the outputs were written. Their paths start from the manifest's own folder."""
    name: str
    outputs: list[OutputFile]
    borrowed: dict[str, list[OutputFile]] = {}
    """By their folder, files that the outputs name and that other outputs share."""
    subsets: SubsetCounts
    rows: Rows
    warnings: list[str]
    key: str
    """The hash of all that made the outputs."""
    file_keys: dict[str, str] = {}
    """For each output that can be kept when others change, the hash of what made it."""
    file_counts: dict[str, Counts] = {}
    """What each output holds, such as documents or rows. Their sums were checked against the receipts."""
    config: dict[str, Any]
    inputs: list[InputFile]
    versions: dict[str, str]

    def describe_use(self) -> str:
        return f", wrote {self.rows.written:,}"

    def describe_counts(self) -> str:
        rows, subsets = self.rows, self.subsets
        dropped = "".join(f", dropped {number:,} {reason}" for reason, number in rows.dropped.items())
        rejects = "".join(f" (see {file.path})" for file in self.outputs if file.path.endswith(REJECTS_SUFFIX))
        return (
            f"Read {count(rows.read, self.row_word)}{self.describe_use()}{dropped}{rejects}. "
            f"Reused {subsets.reused:,} of {count(subsets.total, self.subset_word)}."
        )

    def summarize(self) -> Summary:
        return Summary([storage.join(self.folder, file.path) for file in self.outputs])


@functools.cache
def library_versions(*names: str) -> dict[str, str]:
    import importlib.metadata

    versions = {"feedmill": VERSION}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def read_stored(uri: str, model: type[Stored]) -> Stored | None:
    """A manifest or journal, or None if there is none."""
    data = storage.read_if_present(uri)
    return None if data is None else parse_stored(data, uri, model)


def parse_stored(data: bytes, uri: str, model: type[Stored]) -> Stored:
    try:
        values = json.loads(data)
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{uri} has format version {version}, and this feedmill reads up to {FORMAT_VERSION}. Upgrade feedmill."
            )
        return model.model_validate(values)
    except (ValueError, LookupError, TypeError, RecursionError, ValidationError) as error:
        raise DamagedRecordError(f"{uri} is damaged, or is not feedmill's. Move it away.") from error


class FailedRunError(FeedmillError):
    """Fails a flow run that has a report all the same, which says why."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message, report)
        self.report, self.exit_status = report, report.exit_status()

    def __str__(self) -> str:
        return str(self.args[0])
