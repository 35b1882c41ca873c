"""The compressions that input files may have, known by their names' endings."""

import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from typing_extensions import Buffer

from feedmill.core import storage
from feedmill.core.errors import InputError, first_line

COMPRESSIONS = {
    **dict.fromkeys(["gz", "gzip", "bgz", "deflate"], "gzip"),
    **dict.fromkeys(["zst", "zstd"], "zstd"),
    **dict.fromkeys(["xz", "lzma"], "xz"),
    "bz2": "bz2",
    "lz4": "lz4",
    "br": "brotli",
    "zip": "zip",
}
UNPACKING = {
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz"], "it is an archive. Unpack it with tar xf"),
    **dict.fromkeys(["7z", "rar"], "it is an archive. Unpack it with 7z x"),
    **dict.fromkeys(["snappy", "lzo"], "it has Hadoop's own framing. Convert it with hadoop fs -text"),
    "lz": "feedmill has no reader for lzip. Decompress it with lzip -d",
    "z": "feedmill has no reader for compress. Decompress it with gzip -d",
}
SIGNATURES = {
    b"\x1f\x8b\x08": "gz",
    b"\x28\xb5\x2f\xfd": "zst",
    b"\xfd7zXZ\0": "xz",
    b"BZh91AY&SY": "bz2",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
}
USUAL_COMPRESSION_RATIO = 3
# Dumps that were made with `zstd --long=31` need a window of 2 GiB, where decoders allow 128 MiB by default.
ZSTD_WINDOW_BITS = 31


def compression_of(uri: str) -> str | None:
    _, dot, ending = storage.name(uri).rpartition(".")
    return COMPRESSIONS.get(ending.lower()) if dot else None


def without_compression(uri: str) -> str:
    return uri.rpartition(".")[0] if compression_of(uri) else uri


def extension_of(uri: str) -> str:
    """`jsonl` for `a.jsonl` and `a.JSONL.gz`."""
    _, dot, extension = storage.name(without_compression(uri)).rpartition(".")
    return extension.lower() if dot else ""


def estimate_mb(parts: Iterable[tuple[str, int]]) -> float:
    """The size of some files' parts once they are decompressed."""
    return sum(size_bytes * (USUAL_COMPRESSION_RATIO if compression_of(uri) else 1) for uri, size_bytes in parts) / 1e6


def refuse_archive(uri: str) -> None:
    if advice := UNPACKING.get(extension_of(uri)):
        raise InputError(f"{uri} cannot be read, since {advice}, and name the result.")


def refuse_misnamed(uri: str, start: bytes) -> None:
    """`start` has been decompressed as the name says."""
    for ending in (ending for signature, ending in SIGNATURES.items() if start.startswith(signature)):
        fix = "Decompress it once" if compression_of(uri) else f"Add .{ending} to its name, or convert it to text"
        raise InputError(f"{uri} holds {ending} data, which its name does not say. {fix}.")


class _XzStreams(io.RawIOBase):
    """`lzma.open` stops without a word at padding or damage between two streams, and so loses the rest."""

    def __init__(self, raw: Any) -> None:
        self._raw, self._stream = raw, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        target, data = memoryview(buffer).cast("B"), b""
        while not data:
            if self._stream.eof:
                source = self._stream.unused_data.lstrip(b"\0")
                while not source and (more := self._raw.read(io.DEFAULT_BUFFER_SIZE)):
                    source = more.lstrip(b"\0")
                if not source:
                    return 0
                self._stream = lzma.LZMADecompressor()
            elif (
                not (source := self._raw.read(2**16) if self._stream.needs_input else b"") and self._stream.needs_input
            ):
                raise EOFError("it ends too early")
            data = self._stream.decompress(source, len(target))
        target[: len(data)] = data
        return len(data)


@contextmanager
def _only_member(uri: str) -> Iterator[Any]:
    # A zip file's directory lies at its end, so it cannot be read from a stream.
    with storage.open_file(uri) as file, zipfile.ZipFile(io.BufferedReader(file, storage.BLOCK_BYTES)) as archive:  # type: ignore[type-var]
        members = [each for each in archive.infolist() if not (each.is_dir() or each.filename.startswith("__MACOSX/"))]
        if len(members) != 1 or members[0].flag_bits & 1:
            why = "is encrypted" if len(members) == 1 else f"holds {len(members):,} files, not one"
            raise InputError(f"{uri} cannot be read, since it {why}. Unpack it with unzip, and name the result.")
        with archive.open(members[0]) as member:
            yield member


@contextmanager
def open_compressed(uri: str, raw: Any) -> Iterator[Any]:
    """Every reader here goes through all frames of a file, and notices one that is cut short."""
    import pyarrow

    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    kind = compression_of(uri)
    openers: dict[str | None, Any] = {
        "zstd": lambda: zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_BITS}),
        "xz": lambda: _XzStreams(raw),
        "zip": lambda: _only_member(uri),
    }
    errors = (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
    try:
        with openers.get(kind, lambda: pyarrow.CompressedInputStream(raw, kind))() as stream:
            yield stream
    except MemoryError:
        raise
    except (*errors, OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{uri}: cannot be read as {kind} ({first_line(error)}). It may be cut short: copy it again. "
            "If it is not compressed, rename it."
        ) from error
