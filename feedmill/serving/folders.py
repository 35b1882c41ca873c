"""Finding the profiles under a folder."""

import re
from collections import defaultdict

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.listing import walk
from feedmill.core.storage import FileInfo
from feedmill.core.work.bundles import Bundle

DATABASE, MSPROF_DATABASE, WAL_SUFFIX = "profile.db", "msproftx.db", "-wal"

_DATABASE = re.compile(r"ms_service_.+\.db")
_MSPROF_FOLDER = re.compile(r"((?:.*/)?PROF_[^/]*)/(.+)")
_MSPROF_FILES = (MSPROF_DATABASE, "host_start.log", "start_info", "info.json")
_TRACE = re.compile(r"(.*/)?msprof_[^/]*\.json")


def is_msprof(bundle: Bundle) -> bool:
    return storage.name(bundle.folder).startswith("PROF_")


def is_exported(bundle: Bundle) -> bool:
    return not is_msprof(bundle) or MSPROF_DATABASE in bundle.files or bool(trace_names(bundle))


def prof_id(bundle: Bundle) -> str:
    return storage.name(bundle.folder).removesuffix(".db")


def trace_names(bundle: Bundle) -> list[str]:
    return sorted(filter(_TRACE.fullmatch, bundle.files))


def _with_wal(name: str, uri: str, files: dict[str, FileInfo]) -> dict[str, FileInfo]:
    return {name + suffix: files[uri + suffix] for suffix in ("", WAL_SUFFIX) if uri + suffix in files}


def _msprof_files(paths: dict[str, str], files: dict[str, FileInfo]) -> dict[str, FileInfo]:
    chosen = {path: files[uri] for path, uri in paths.items() if _TRACE.fullmatch(path) and "ascend_pt" not in path}
    for name in _MSPROF_FILES:
        # A device's folder may have files of the same names.
        if found := [path for path in paths if storage.name(path) == name]:
            chosen |= _with_wal(name, paths[min(found, key=lambda path: (not path.startswith("host/"), path))], files)
    return chosen


def find_profiles(location: str) -> list[Bundle]:
    """In order of their paths. A database's `folder` is its own path."""
    files, root = {file.uri: file for file in walk(location)}, storage.join(storage.parent(location), "")
    profiles: dict[str, dict[str, FileInfo]] = {}
    in_msprof_folders: dict[str, dict[str, str]] = defaultdict(dict)
    for uri in files:
        if _DATABASE.fullmatch(storage.name(database := uri.removesuffix(WAL_SUFFIX))):
            profiles[database] = _with_wal(DATABASE, database, files)
        elif "_ascend_pt/" not in uri[len(location) :] and (inside := _MSPROF_FOLDER.fullmatch(uri[len(root) :])):
            in_msprof_folders[root + inside[1]][inside[2]] = uri
    profiles |= {folder: _msprof_files(paths, files) for folder, paths in in_msprof_folders.items()}
    if not profiles:
        raise InputError(
            f"{location} holds no ms_service_*.db file and no PROF_* folder. Ascend's msserviceprofiler writes them, "
            "by default to ~/.ms_server_profiler. Name that folder, and unpack any archive first."
        )
    return [Bundle(uri[len(location) + 1 :] or storage.name(uri), uri, profiles[uri]) for uri in sorted(profiles)]
