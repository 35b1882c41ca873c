"""The `merge` job: joining datasets that already exist."""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from feedmill.core import progress, storage
from feedmill.core.errors import InputError, NotReadyError
from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Fields, Publisher
from feedmill.core.publish.staging import Staging
from feedmill.core.reading.listing import left_unchanged
from feedmill.core.report.manifest import Counts, InputFile, OutputFile, Rows, SubsetCounts, add_counts
from feedmill.core.storage import FileInfo
from feedmill.core.work.units import Explained
from feedmill.corpus.config import MergeConfig
from feedmill.corpus.megatron.index_caches import check_replacing
from feedmill.corpus.megatron.indexed import DatasetSummary, IndexBuilder, counts_in_files, counts_of, open_index
from feedmill.corpus.megatron.names import SUFFIXES, DatasetsOutput
from feedmill.corpus.merging.inputs import group_inputs
from feedmill.corpus.report import Ingredient, MergeReport

TOKENIZER_KEYS = ("name", "fingerprint", "file_fingerprint")


@dataclass(frozen=True)
class MergePlan:
    config: MergeConfig
    groups: dict[str, list[str]]
    inherited: dict[str, list[Ingredient]]
    owed: Counts
    """What the inputs' indexes say."""
    files: list[FileInfo]
    tokenizer: dict[str, str] | None
    listed: dict[str, OutputFile]
    """What manifests say of the inputs, by their paths without links."""
    key: str
    warnings: list[str]

    def explain(self) -> Iterator[Explained]:
        output = self.config.target
        manifest = None if self.config.force else output.read_manifest()
        if manifest is None or manifest.key != self.key:
            why: str | None = "the inputs changed" if manifest else "no earlier work is used"
        else:
            why = next(filter(None, (file.problem(output.folder) for file in manifest.outputs)), None)
        return ((file.uri, file.size_bytes, why) for file in self.files if file.uri.endswith(".bin"))


def _check_groups(groups: dict[str, list[str]]) -> Counts:
    counts = []
    for name, members in groups.items():
        dtypes: dict[str, str] = {}
        modes: dict[str, str] = {}
        for prefix in members:
            with open_index(prefix) as index:
                sizes = {"documents": index.document_count, "sequences": index.sequence_count}
                counts.append(counts_of(name, sizes | {"tokens": index.check(f"{prefix}.bin")}))
                dtypes.setdefault(index.dtype.name, prefix)
                if index.sequence_count:
                    modes.setdefault("multimodal" if index.is_multimodal else "not", prefix)
        if kinds := next((kinds for kinds in (dtypes, modes) if len(kinds) > 1), None):
            described = ", but ".join(f"{prefix} is {kind}" for kind, prefix in kinds.items())
            raise InputError(f"{described}. Merge only datasets of one kind.")
    return add_counts(counts)


def _one_tokenizer(by_output: dict[str, dict[str, str]]) -> dict[str, str] | None:
    """A tokenizer's fingerprint changes when a release first gives it a fast engine. Its report then has both."""
    newer = {each.get("file_fingerprint"): each["fingerprint"] for each in by_output.values()}
    distinct = {newer.get(each["fingerprint"], each["fingerprint"]): prefix for prefix, each in by_output.items()}
    if len(distinct) > 1:
        described = ", but ".join(f"{prefix} with {by_output[prefix]['name']}" for prefix in distinct.values())
        raise InputError(f"The inputs were made with different tokenizers: {described}. Tokenize them alike.")
    return max(by_output.values(), key=len, default=None)


def _read_manifests(files: list[FileInfo]) -> tuple[dict[str, str] | None, dict[str, OutputFile]]:
    """What manifests beside the inputs know: their one tokenizer, and each file's hashes."""
    sizes = {storage.real(file.uri): file.size_bytes for file in files}
    tokenizers: dict[str, dict[str, str]] = {}
    known: dict[str, OutputFile] = {}
    for output in DatasetsOutput.near(sizes):
        if storage.stat(output.journal_uri):
            raise NotReadyError(f"{output.prefix} is only half published. Run its job again, then merge.")
        outputs = manifest.outputs if (manifest := output.read_manifest()) else []
        listed = {output.uri(f.path): f for f in outputs if sizes.get(output.uri(f.path)) == f.size_bytes}
        known |= listed
        if listed and (tokenizer := getattr(manifest, "tokenizer", None)):
            tokenizers[output.prefix] = {key: tokenizer[key] for key in TOKENIZER_KEYS if tokenizer.get(key)}
    return _one_tokenizer(tokenizers), known


def plan_merge(config: MergeConfig) -> MergePlan:
    warnings: list[str] = []
    groups, inherited = group_inputs(config, warnings)
    uris = [prefix + suffix for members in groups.values() for prefix in members for suffix in SUFFIXES]
    files = sorted(storage.stat_many(uris).values(), key=lambda file: file.uri)
    tokenizer, listed = _read_manifests(files)
    owed = _check_groups(groups)
    # Hashing the inputs would cost as much as copying them, so their versions stand in for their content.
    key = key_of(groups, [file.version if file.settled else uuid.uuid4().hex for file in files])
    return MergePlan(config, groups, inherited, owed, files, tokenizer, listed, key, warnings)


def _checked_data(members: list[str], listed: dict[str, OutputFile], digests: dict[str, str]) -> Iterator[bytes]:
    """Checks each input against its manifest, and adds its SHA-256 to `digests`."""
    for uri in (prefix + suffix for prefix in members for suffix in SUFFIXES):
        hasher = hashlib.sha256()
        for block in storage.read_blocks(uri):
            hasher.update(block)
            progress.advance(len(block))
            if uri.endswith(".bin"):
                yield block
        digests[uri] = hasher.hexdigest()
        if (file := listed.get(storage.real(uri))) and not (file.sha256 == digests[uri] or file.has_its_hash(uri)):
            raise InputError(f"{uri} no longer has the hash in its manifest. Build it again.")


def _join(plan: MergePlan, name: str, staging: Staging, digests: dict[str, str]) -> DatasetSummary:
    members, files, path = plan.groups[name], {file.uri: file for file in plan.files}, f"{name}.bin"
    sources, blocks = [files[f"{prefix}.bin"] for prefix in members], _checked_data(members, plan.listed, digests)
    staging.join(path, sources, blocks)
    with open_index(members[0]) as first, IndexBuilder(first.dtype) as builder:
        for prefix in members:
            with open_index(prefix) as index:
                builder.add_index(index)
        with staging.create(f"{name}.idx") as writer:
            builder.write_to(writer)
        return builder.summary(name)


def publish_merge(plan: MergePlan, publisher: Publisher) -> MergeReport:
    total = sum(map(len, plan.groups.values()))

    def write(staging: Staging) -> Fields:
        progress.begin("Merging", sum(file.size_bytes for file in plan.files))
        digests: dict[str, str] = {}
        with left_unchanged(plan.files):
            datasets = [_join(plan, name, staging, digests) for name in plan.groups]
        staging.owed = plan.owed
        for each in datasets:
            staging.counts[f"{each.name}.idx"] = counts_of(each.name, counts_in_files(each, staging.files))
        if not (documents := sum(dataset.documents for dataset in datasets)):
            raise InputError(f"{plan.config.input[0]}: the datasets hold no document. Check input.")
        return {
            "subsets": SubsetCounts(total=total, reused=0),
            "rows": Rows(read=documents, written=documents),
            "warnings": plan.warnings + check_replacing(publisher.output, staging.files.values()),
            "inputs": [InputFile(path=f.uri, size_bytes=f.size_bytes, fingerprint=digests[f.uri]) for f in plan.files],
            "datasets": datasets,
            "groups": plan.groups,
            "inherited": plan.inherited,
            "tokenizer": plan.tokenizer,
        }

    known = {"key": plan.key, "subsets": SubsetCounts(total=total, reused=total), "warnings": plan.warnings}
    return publisher.publish(MergeReport, plan.config, known, write)
