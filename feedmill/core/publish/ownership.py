"""Which files are provably an output's own. No other file is replaced or removed.

The proof is the manifest. `published.json` in the control folder is a second list of the last publication, with each
file's version, so that files stay ours when their manifest is lost or set back, and need no hashing while untouched.
"""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.hashing import hash_blocks, key_of
from feedmill.core.publish.outputs import Journal, Output
from feedmill.core.report.manifest import DamagedRecordError, OutputFile, Report, read_stored
from feedmill.core.settings import Model
from feedmill.core.storage.checked_json import read_checked, write_checked


class _Memo(Model):
    versions: list[str] = []
    """Each is a file's path, hash and version."""


def _memo_uri(output: Output) -> str:
    return storage.join(output.control_folder, "published.json")


def _remembered(output: Output) -> dict[str, tuple[str, str]]:
    entries = (entry.rsplit(" ", 2) for entry in (read_checked(_memo_uri(output), _Memo) or _Memo()).versions)
    return {path: (digest, version) for path, digest, version in entries}


def _as_they_are(output: Output, files: Collection[OutputFile]) -> dict[str, tuple[str, str]]:
    infos = storage.stat_many(output.uri(file.path) for file in files)
    found = ((file, infos.get(output.uri(file.path))) for file in files)
    return {file.path: (file.sha256 or key_of(file.pieces), info.version) for file, info in found if info}


def remember(output: Output, files: Collection[OutputFile], keeps_others: bool = False) -> None:
    """These files are known to be as they are listed."""
    entries = (_remembered(output) if keeps_others else {}) | _as_they_are(output, files)
    write_checked(_memo_uri(output), _Memo(versions=[" ".join([path, *entry]) for path, entry in entries.items()]))


def listed_files(output: Output) -> list[OutputFile]:
    return manifest.outputs if (manifest := output.read_manifest()) else []


def intact_files(output: Output) -> dict[str, OutputFile]:
    """The published files that are as the manifest says. Only the holder of the lock may ask."""
    files, known = listed_files(output), _remembered(output)
    now = _as_they_are(output, files)
    unknown = [file for file in files if file.path in now and now[file.path] != known.get(file.path)]
    changed = {file.path for file in unknown if file.problem(output.folder)}
    if proved := [file for file in unknown if file.path not in changed]:
        remember(output, proved, keeps_others=True)
    return {file.path: file for file in files if file.path in now and file.path not in changed}


def _still_as_remembered(output: Output, skipped: Collection[str]) -> set[str]:
    known = {path: entry for path, entry in _remembered(output).items() if path not in skipped}
    infos = storage.stat_many(map(output.uri, known))
    return {
        path
        for path, (digest, version) in known.items()
        if (info := infos.get(output.uri(path)))
        and (info.version == version or hash_blocks(storage.read_blocks(info.uri), hashlib.sha256()) == digest)
    }


def own_paths(output: Output) -> set[str]:
    listed = {file.path for file in listed_files(output)}
    return listed | _still_as_remembered(output, skipped=listed)


def _claims(neighbour: Output) -> list[OutputFile]:
    with suppress(DamagedRecordError):  # its files are then refused as those of nobody
        journal = read_stored(neighbour.journal_uri, Journal)
        return journal.manifest.outputs if journal else listed_files(neighbour)
    return []


def refuse_claimed_paths(output: Output, paths: Iterable[str]) -> None:
    """Two prefixes, such as `c` and `c_web`, can lead to one name."""
    uris = set(map(output.uri, paths))
    for neighbour in (each for each in output.near(uris) if each.prefix != output.prefix):
        for file in (file for file in _claims(neighbour) if neighbour.uri(file.path) in uris):
            if not file.problem(neighbour.folder) or file.path not in own_paths(output):
                raise ConfigError(
                    f"{neighbour.uri(file.path)} belongs to the output {neighbour.prefix}, and this run would replace "
                    "it. Choose another prefix for the output."
                )


def _refuse_inputs(output: Output, report: Report, paths: Iterable[str]) -> None:
    doomed = {storage.real(uri) for uri in storage.stat_many(map(output.uri, paths))}
    for file in report.inputs if doomed else ():
        if storage.real(file.path) in doomed:
            raise ConfigError(f"{file.path} is an input, and this run would replace it. Choose another output.")


def files_to_clear(output: Output, report: Report, incoming: Collection[str]) -> list[str]:
    """What must go before the `incoming` files of the report come. It refuses if any of that may be someone else's."""
    own, new = own_paths(output), {file.path: file for file in report.outputs}
    leaving = sorted(path for path in own - new.keys() if not output.is_lasting(path))
    _refuse_inputs(output, report, [*incoming, *leaving])
    refuse_claimed_paths(output, [*incoming, *leaving])
    for uri in sorted(storage.stat_many(output.uri(path) for path in incoming if path not in own)):
        if new[uri.removeprefix(output.uri(""))].problem(output.folder):  # the same bytes again lose nothing
            raise ConfigError(
                f"{uri}: feedmill did not write this, as far as its manifest says, and this run would replace it. "
                "Move it away, or choose another output."
            )
    present = storage.stat_many(map(output.uri, leaving))
    proved = {*intact_files(output), *_still_as_remembered(output, skipped=new)} if present else set()
    for uri in (uri for uri in map(output.uri, leaving) if uri in present):
        if uri.removeprefix(output.uri("")) not in proved:
            raise ConfigError(f"{uri} has changed since feedmill wrote it, and this run would remove it. Move it away.")
    return leaving
