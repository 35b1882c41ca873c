import os
import random

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError, MissingFileError, TransientStorageError


@pytest.mark.parametrize("size_bytes", [0, 10, 11 * 2**20])
def test_a_file_appears_whole_or_not_at_all(root, size_bytes, monkeypatch):
    monkeypatch.setattr("feedmill.core.storage.s3.FIRST_PART_BYTES", 5 * 2**20)
    data, uri = random.Random(0).randbytes(size_bytes), f"{root}/g[1] é*.bin"

    def write(fails):
        with storage.create(uri) as writer:
            for start in range(0, size_bytes, 2**20):
                writer.write(data[start : start + 2**20])
            if fails:
                raise ZeroDivisionError

    storage.write_bytes(uri, b"good")
    with pytest.raises(ZeroDivisionError):
        write(fails=True)
    assert storage.read_bytes(uri) == b"good"
    write(fails=False)
    assert b"".join(storage.read_blocks(uri)) == data
    assert [file.uri for file in storage.list_folder(root).files] == [uri]


def test_a_missing_file_is_named(root):
    assert storage.stat(f"{root}/absent") is None
    with pytest.raises(MissingFileError, match="absent"):
        storage.open_file(f"{root}/absent").read()


@pytest.mark.parametrize("size_bytes", [0, 1, 2**16, 2**18 - 1, 2**18, 2**18 + 1, 3 * 2**18])
def test_an_object_reads_as_a_file_does_from_any_place(bucket, size_bytes):
    rng = random.Random(size_bytes)
    storage.write_bytes(uri := f"{bucket}/a", data := rng.randbytes(size_bytes))
    for first in (0, 1, size_bytes):
        with storage.open_file(uri) as file:
            for start in (first, *(rng.randint(0, size_bytes + 1) for _ in range(3))):
                file.seek(start)
                assert file.read(count := rng.choice([1, 70_000, 2**20])) == data[start : start + count]
            assert file.seek(0, os.SEEK_END) == size_bytes


def test_a_small_object_is_written_and_read_with_one_request_each(s3, bucket):
    s3.reset()
    with storage.create(uri := f"{bucket}/a") as writer:
        writer.write(data := bytes(100_000))
    version = writer.version()
    assert b"".join(storage.read_blocks(uri)) == data
    assert [request["REQUEST_METHOD"] for request in s3.requests] == ["PUT", "GET"]
    assert version == storage.stat(uri).version


def test_a_tree_lists_as_its_folders_do_one_by_one(s3, bucket):
    for key in ("r/a.x", "r/a/b", "r/a-b/c/d", "r/empty/", "r/", "r/z/", "r/z/é x", "rest/other"):
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=b"")
    folders = [f"{bucket}/{name}" for name in ("r", "r/a", "r/a-b", "r/a-b/c", "r/empty", "r/z")]
    assert storage.list_tree(f"{bucket}/r") == {folder: storage.list_folder(folder) for folder in folders}


def test_listings_see_other_clients_and_pass_a_thousand_keys(s3, bucket):
    assert storage.list_folder(bucket).files == []
    for number in range(1002):
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"{number:04}", Body=b"")
    assert len(storage.list_folder(bucket).files) == 1002


@pytest.mark.parametrize(("status", "kind"), [(500, TransientStorageError), (403, InputError)])
def test_only_passing_faults_count_as_transient(s3, bucket, status, kind):
    s3.fail("GET", "/file", status)
    with pytest.raises(kind):
        storage.read_bytes(f"{bucket}/file")


def test_paths_are_made_absolute_as_the_system_reads_them(tmp_path):
    os.makedirs("real/deep")
    os.symlink("real/deep", "link")
    assert storage.absolute("link/../x/") == os.path.realpath(tmp_path / "real/x")
    assert storage.absolute("s3://bucket/a/") == "s3://bucket/a"
    with pytest.raises(ConfigError, match="must not hold credentials") as refusal:
        storage.absolute("s3://key:secret@bucket/a")
    assert "key:" not in str(refusal.value)
