"""Finding the devices of a profiling folder, and the files that each one needs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.listing import walk
from feedmill.core.storage import FileInfo
from feedmill.core.work.bundles import Bundle

SLICES = r"data/stars_soc\.data\.\d+"
HOST_FOLDER = "host/data"

_DEVICE = re.compile(r"(.*/device_\d+)/((?:data/)?[^/]+)")
_DEVICE_FILE = re.compile(
    rf"(info\.json|dev_start\.log|host_start\.log|start_info|end_info)(\.\d+)?|{SLICES}\.slice_\d+(\.done)?"
)
_HOST_FILE = re.compile(
    r"(un)?aging\.(api_event\.data|compact\.(expand_stream_spec|task_track(_v2)?|node_basic_info)"
    r"|additional\.(type_info_dic|hash_dic|tensor_info))\.slice_\d+"
)


def slices_of(bundle: Bundle, pattern: str) -> dict[int, str]:
    """The names of one log's slices by their numbers, in order."""
    found: dict[int, str] = {}
    for name in bundle.files:
        if (match := re.fullmatch(rf"{pattern}\.slice_(\d+)", name)) and found.setdefault(int(match[1]), name) != name:
            raise InputError(
                f"{bundle.files[name].uri} has the same slice number as {found[int(match[1])]}, so files of two "
                "captures or devices lie in one folder. Move one of them away."
            )
    return dict(sorted(found.items()))


def info_file(bundle: Bundle, stem: str) -> str | None:
    """The name of a file such as `info.json.0`, which may lack its number."""
    names = [name for name in bundle.files if re.fullmatch(rf"{re.escape(stem)}(\.\d+)?", name)]
    if len(names) > 1 and (own := f"{stem}.{bundle.folder.rpartition('_')[2]}") in names:
        return own
    if len(names) > 1:
        raise InputError(f"{bundle.folder} holds both {names[0]} and {names[1]}. Move the stranger away.")
    return next(iter(names), None)


def _files_under(location: str) -> Iterator[FileInfo]:
    yield from walk(location)
    if re.fullmatch(r"device_\d+", storage.name(location)):
        yield from storage.list_folder(storage.join(storage.parent(location), HOST_FOLDER)).files


def _names(folders: list[str], location: str) -> list[str]:
    """`PROF_*/device_N`, or the whole path from `location` where that is not enough to tell two apart."""
    short = [storage.join(storage.name(storage.parent(folder)), storage.name(folder)).lstrip("/") for folder in folders]
    uses = Counter(short)
    return [name if uses[name] == 1 else path[len(location) + 1 :] for name, path in zip(short, folders, strict=True)]


def find_devices(location: str) -> list[Bundle]:
    own: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    of_host: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for file in _files_under(location):
        folder, name = storage.parent(file.uri), storage.name(file.uri)
        if folder.endswith(f"/{HOST_FOLDER}") and _HOST_FILE.fullmatch(name):
            of_host[folder.removesuffix(f"/{HOST_FOLDER}")][f"{HOST_FOLDER}/{name}"] = file
        # A capture that was renamed counts too, so a device is known by its files and not by the folder above it.
        elif (match := _DEVICE.fullmatch(file.uri)) and _DEVICE_FILE.fullmatch(match[2]):
            own[match[1]][match[2]] = file
        elif match and match[2] == "sample.json":  # all that a device may have which was never started
            own.setdefault(match[1], {})
    if not own:
        raise InputError(
            f"{location} holds no PROF_*/device_N folder with a capture's files. "
            "Name the output folder of msprof or the Ascend PyTorch profiler, and unpack any archive first."
        )
    folders = sorted(own, key=lambda folder: (storage.parent(folder), int(folder.rpartition("_")[2])))
    return [
        Bundle(name, folder, own[folder] | of_host[storage.parent(folder)])
        for name, folder in zip(_names(folders, location), folders, strict=True)
    ]
