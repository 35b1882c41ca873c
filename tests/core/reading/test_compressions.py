import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import InputError
from support.corpus import read_texts, some_texts, tokenize
from support.files import jsonl, put
from support.records import records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = some_texts(200)


def with_arrow(codec):
    def compress(data):
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
            stream.write(data)
        return sink.getvalue().to_pybytes()

    return compress


def with_long_window(data):
    """As `zstd --long=31` writes from a pipe, which is how Reddit's dumps were made."""
    options = {zstd.CompressionParameter.window_log: 31, zstd.CompressionParameter.compression_level: 1}
    compressor = zstd.ZstdCompressor(options=options)
    return compressor.compress(data) + compressor.flush()


def zipped(data, names=("data",)):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (*names, "__MACOSX/._data"):
            archive.writestr(name, data)
    return sink.getvalue()


JOINABLE = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data) + bytes(4),
    "zst": with_long_window,
    "lz4": with_arrow("lz4"),
}
WHOLE = {
    "zip": zipped,
    "br": with_arrow("brotli"),
    "deflate": zlib.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
}


@pytest.mark.parametrize("ending", JOINABLE | WHOLE)
def test_a_compressed_file_is_read_whole_or_refused_when_it_is_cut_short(root, ending):
    compress, parts = (JOINABLE | WHOLE)[ending], [TEXTS[:50], TEXTS[50:]] if ending in JOINABLE else [TEXTS]
    put(f"{root}/in/a.jsonl.{ending}", data := b"".join(compress(jsonl(part)) for part in parts))
    tokenize(input=f"{root}/in")
    assert read_texts() == TEXTS
    table = put(f"{root}/train.csv.{ending}", compress(b"city\nx\ny\n"))
    assert records({"city": "categorical"}, train=table, output="tables").rows.written == 2
    put(f"{root}/in/a.jsonl.{ending}", data[:-200])
    with pytest.raises(InputError, match="cannot be read as"):
        tokenize(input=f"{root}/in", max_malformed=9)


@pytest.mark.parametrize("ending", JOINABLE)
def test_damage_between_two_streams_does_not_end_the_file_in_silence(ending):
    first, second = (JOINABLE[ending](jsonl([text])) for text in "ab")
    with pytest.raises(InputError, match="cannot be read as"):
        tokenize(input=put(f"a.jsonl.{ending}", first + b"??" + second[2:]))


def tarred(data):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("a.jsonl")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("a.tar.gz", tarred(jsonl(["a"])), "tar xf"),
        ("a.7z", b"7z", "7z x"),
        ("a.json.snappy", b"\0\0", "hadoop fs -text"),
        ("a.jsonl.zip", zipped(jsonl(["a"]), ["a", "b"]), "holds 2 files, not one. Unpack it with unzip"),
        ("a.jsonl", gzip.compress(jsonl(["a"])), r"holds gz data.*Add \.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_why_and_how_to_convert_it(name, data, advice):
    put(f"in/{name}", data)
    for location in ("in", f"in/{name}"):
        with pytest.raises(InputError, match=advice):
            tokenize(input=location)
        with pytest.raises(InputError, match=advice):
            records({"text": "categorical"}, train=location, output="tables")


def test_parquet_that_is_named_after_its_inner_compression():
    pq.write_table(pa.table({"text": ["a"]}), "a.parquet.gzip", compression="gzip")
    assert tokenize(input="a.parquet.gzip").rows.written == 1
    assert records({"text": "categorical"}, train="a.parquet.gzip", output="tables").rows.written == 1
