"""The `merge` job: joining datasets that already exist."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from feedmill import progress, storage
from feedmill.corpus.config import MergeConfig
from feedmill.corpus.indexed import DatasetSummary, IndexBuilder, open_index
from feedmill.errors import ConfigError, InputError, NotReadyError
from feedmill.hashing import content_hasher, key_of
from feedmill.inputs import check_unchanged, glob, name_some
from feedmill.manifest import InputFile, Report, Rows, SubsetCounts, library_versions
from feedmill.publishing import Publisher, Staging, outputs_near
from feedmill.storage import FileInfo

SUFFIXES = (".bin", ".idx")


class MergeReport(Report):
    """Its subsets are the input datasets, and its rows their documents."""

    datasets: list[DatasetSummary]
    groups: dict[str, list[str]]
    """The inputs of each dataset, in order."""
    tokenizer: dict[str, str] | None
    """The name and fingerprint of the tokenizer, if a manifest beside an input gives them."""


@dataclass(frozen=True)
class MergePlan:
    config: MergeConfig
    groups: dict[str, list[str]]
    files: list[FileInfo]
    tokenizer: dict[str, str] | None
    key: str

    def explain(self) -> Iterator[tuple[str, int, str | None]]:
        """Each input with its size, and the reason why a run would copy it, or None."""
        output = self.config.output
        manifest = None if self.config.force else output.read_manifest()
        if manifest is None or manifest.key != self.key:
            why: str | None = "the inputs changed" if manifest else "no earlier work is used"
        else:
            why = next(filter(None, (file.problem(output.folder) for file in manifest.outputs)), None)
        return ((file.uri, file.size_bytes, why) for file in self.files if file.uri.endswith(".bin"))


def find_datasets(location: str) -> list[str]:
    """The prefixes of the datasets that a prefix, file, folder or pattern means, sorted by code point."""
    files = storage.stat_many(location + suffix for suffix in ("", *SUFFIXES)).values()
    uris = [file.uri for file in files if file.uri.endswith(SUFFIXES)]
    if not uris:
        listed = storage.list_folder(location).files or [
            *glob(location),
            *glob(f"{location}.idx"),
            *glob(f"{location}.bin"),
        ]
        uris = [
            file.uri for file in listed if file.uri.endswith(SUFFIXES) and not storage.name(file.uri).startswith(".")
        ]
    return sorted({uri.rpartition(".")[0] for uri in uris})


def _group_inputs(config: MergeConfig) -> dict[str, list[str]]:
    output = config.output
    keys = {f"{output.name}_{key}": key for key in config.merge_group_keys or []} or {output.name: ""}
    manifest = output.read_manifest()
    own = {output.uri(file.path).rpartition(".")[0] for file in manifest.outputs} if manifest else set()
    prefixes = []
    for location in config.input:
        if not (found := find_datasets(location)):
            raise InputError(f"{location}: there is no .bin or .idx file here. Check input.")
        is_named = len(found) == 1 and location in (found[0], *(found[0] + suffix for suffix in SUFFIXES))
        prefixes += [prefix for prefix in found if is_named or prefix not in own]
    groups = {name: [prefix for prefix in prefixes if key in storage.name(prefix)] for name, key in keys.items()}
    for name, members in groups.items():
        if not members:
            names = name_some([storage.name(prefix) for prefix in prefixes]) or "none"
            raise ConfigError(
                f'No dataset has "{keys[name]}" in its name (there are: {names}). Check merge_group_keys.'
            )
        if replaced := {output.uri(name), *own} & set(prefixes):
            raise ConfigError(f"{min(replaced)} is an input, and would be replaced. Choose another output_prefix.")
    return groups


def _check_groups(groups: dict[str, list[str]]) -> None:
    for members in groups.values():
        dtypes: dict[str, str] = {}
        modes: dict[str, str] = {}
        for prefix in members:
            with open_index(prefix) as index:
                index.check(f"{prefix}.bin")
                dtypes.setdefault(index.dtype.name, prefix)
                if index.sequence_count:
                    modes.setdefault("multimodal" if index.is_multimodal else "not", prefix)
        if kinds := next((kinds for kinds in (dtypes, modes) if len(kinds) > 1), None):
            described = ", but ".join(f"{prefix} is {kind}" for kind, prefix in kinds.items())
            raise InputError(f"{described}. Merge only datasets of one kind.")


def _common_tokenizer(files: list[FileInfo]) -> dict[str, str] | None:
    """Check the inputs against their manifests, where they have one."""
    sizes = {file.uri: file.size_bytes for file in files}
    by_fingerprint: dict[str, tuple[str, str]] = {}
    for output in outputs_near(sizes):
        if storage.stat(output.journal_uri):
            raise NotReadyError(f"{output.prefix} is only half published. Run its job again, then merge.")
        manifest = output.read_manifest()
        is_listed = manifest and any(sizes.get(output.uri(f.path)) == f.size_bytes for f in manifest.outputs)
        if is_listed and (tokenizer := getattr(manifest, "tokenizer", None)):
            by_fingerprint.setdefault(tokenizer["fingerprint"], (output.prefix, tokenizer["name"]))
    if len(by_fingerprint) > 1:
        described = ", but ".join(f"{prefix} with {name}" for prefix, name in by_fingerprint.values())
        raise InputError(f"The inputs were made with different tokenizers: {described}. Tokenize them alike.")
    return next(({"name": name, "fingerprint": key} for key, (_, name) in by_fingerprint.items()), None)


def plan_merge(config: MergeConfig) -> MergePlan:
    groups = _group_inputs(config)
    uris = [prefix + suffix for members in groups.values() for prefix in members for suffix in SUFFIXES]
    files = sorted(storage.stat_many(uris).values(), key=lambda file: file.uri)
    tokenizer = _common_tokenizer(files)
    _check_groups(groups)
    # Hashing the inputs would cost as much as copying them, so their versions stand in for their content.
    key = key_of(groups, [file.version if file.settled else uuid.uuid4().hex for file in files])
    return MergePlan(config, groups, files, tokenizer, key)


def _join(name: str, members: list[str], staging: Staging, fingerprints: dict[str, str]) -> DatasetSummary:
    with open_index(members[0]) as first, IndexBuilder(first.dtype) as builder:
        with staging.create(f"{name}.bin") as data:
            for prefix in members:
                with open_index(prefix) as index:
                    builder.add_index(index)
                for suffix in SUFFIXES:
                    hasher = content_hasher()
                    for block in storage.read_blocks(prefix + suffix):
                        hasher.update(block)
                        progress.advance(len(block))
                        if suffix == ".bin":
                            data.write(block)
                    fingerprints[prefix + suffix] = hasher.hexdigest()
        with staging.create(f"{name}.idx") as writer:
            builder.write_to(writer)
        return builder.summary(name)


def publish_merge(plan: MergePlan, publisher: Publisher) -> tuple[MergeReport, bool]:
    """The report, and whether the published files were already the right ones."""
    total = sum(map(len, plan.groups.values()))

    def write(staging: Staging) -> MergeReport:
        progress.begin("Merging", sum(file.size_bytes for file in plan.files))
        fingerprints: dict[str, str] = {}
        datasets = [_join(name, members, staging, fingerprints) for name, members in plan.groups.items()]
        check_unchanged(plan.files)
        documents = sum(dataset.documents for dataset in datasets)
        return MergeReport(
            job="merge",
            folder=publisher.output.folder,
            outputs=staging.outputs,
            subsets=SubsetCounts(total=total, reused=0),
            rows=Rows(read=documents, written=documents),
            warnings=[],
            key=plan.key,
            config=plan.config.model_dump(mode="json"),
            inputs=[
                InputFile(path=file.uri, size_bytes=file.size_bytes, fingerprint=fingerprints[file.uri])
                for file in plan.files
            ],
            versions=library_versions("numpy", "prefect"),
            datasets=datasets,
            groups=plan.groups,
            tokenizer=plan.tokenizer,
        )

    if not plan.config.force and (kept := publisher.unchanged(plan.key, MergeReport)):
        changes = {"subsets": SubsetCounts(total=total, reused=total), "warnings": []}
        return kept.model_copy(update=changes), True
    return publisher.publish(write), False
