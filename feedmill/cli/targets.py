"""What a path means to `inspect` and `verify`."""

from dataclasses import dataclass, field

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.publish.latest import follow_latest
from feedmill.core.publish.outputs import MANIFEST_SUFFIX, Output, outputs_in, outputs_near
from feedmill.core.reading.listing import glob
from feedmill.core.report.manifest import DamagedRecordError, Report
from feedmill.corpus.megatron.keys import SUFFIXES
from feedmill.corpus.merging.inputs import find_datasets
from feedmill.records.config import SPLITS, SUFFIX, output_at


@dataclass
class Target:
    datasets: list[str] = field(default_factory=list)
    record_files: list[str] = field(default_factory=list)
    manifests: dict[Output, Report] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def _find_record_files(location: str) -> list[str]:
    """A file that is named alone may have any name."""
    if storage.stat(location):
        return [] if location.endswith(SUFFIXES) else [location]
    folders = [location, *(storage.join(location, split) for split in SPLITS)]
    files = [file for folder in folders for file in storage.list_folder(folder).files] or glob(location)
    return [
        file.uri for file in files if SUFFIX in storage.name(file.uri) and not storage.name(file.uri).startswith(".")
    ]


def _add_manifest(target: Target, output: Output, is_asked_for: bool) -> None:
    """Otherwise it counts only if it lists one of the target's files."""
    if storage.stat(output.journal_uri):
        target.problems.append(f"{output.prefix} is only half published. Run its job again to finish it.")
        return
    try:
        manifest = output.read_manifest()
    except DamagedRecordError as error:
        target.problems.append(str(error))
        return
    listed = [output.uri(file.path) for file in manifest.outputs] if manifest else []
    for folder, borrowed in manifest.borrowed.items() if manifest else ():
        listed += [storage.join(folder, file.path) for file in borrowed]
    files = {
        *target.record_files,
        *(f"{prefix}.idx" for prefix in target.datasets),
        *(f"{p}.bin" for p in target.datasets),
    }
    if manifest and (is_asked_for or files.intersection(listed)):
        target.manifests[output] = manifest
        folders = {storage.parent(uri) for uri in listed if uri.endswith(SUFFIX)}
        strangers = sorted(
            uri for uri in files.difference(listed) if uri.endswith(SUFFIX) and storage.parent(uri) in folders
        )
        target.problems += [f"{uri} is not in the manifest, yet a trainer would read it." for uri in strangers]
    if is_asked_for:
        target.datasets += [uri.removesuffix(".idx") for uri in listed if uri.endswith(".idx") and uri not in files]
        target.record_files += [uri for uri in listed if uri.endswith(SUFFIX) and uri not in files]


def find_target(path: str) -> Target:
    location = follow_latest(storage.absolute(path))
    named = Output.at_prefix(location.removesuffix(MANIFEST_SUFFIX))
    if storage.stat(named.manifest_uri) or storage.stat(named.journal_uri):
        target, asked_for = Target(), [named]
    else:
        target, asked_for = Target(find_datasets(location), _find_record_files(location)), outputs_in(location)
        if not (target.datasets or target.record_files or asked_for):
            target.datasets = find_datasets(f"{location}_*")
    near = outputs_near([f"{prefix}.idx" for prefix in target.datasets])
    in_splits = [uri for uri in target.record_files if storage.name(storage.parent(uri)) in SPLITS]
    near += [output_at(storage.parent(storage.parent(uri))) for uri in in_splits]
    for output in dict.fromkeys(asked_for + near):
        _add_manifest(target, output, output in asked_for)
    if not (target.datasets or target.record_files or target.manifests or target.problems):
        raise InputError(f"{location}: there is no dataset, TFRecord file or manifest here. Check the path.")
    return target
