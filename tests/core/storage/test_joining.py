"""Merging on the S3 server."""

import random

import pytest

from feedmill.core import storage
from feedmill.core.publish import staging
from feedmill.core.storage import FileInfo, joining, s3
from support import cli
from support.corpus import dataset_files, merge, some_texts, tokenize, write_dataset
from support.files import put

MIB = 2**20


@pytest.fixture
def small_parts(s3, monkeypatch):
    s3.needs_moto()
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)
    monkeypatch.setattr(joining, "LEAST_PART_BYTES", 1000)


def copies(server):
    return [each for each in server.requests if "HTTP_X_AMZ_COPY_SOURCE" in each]


def test_parts_cover_every_byte_in_order_within_amazons_limits():
    rng = random.Random(0)
    for _ in range(300):
        sizes = rng.choices(
            [0, 1, 3 * MIB, 5 * MIB - 1, 5 * MIB, 7 * MIB, 50 * MIB, 6 * 2**30, 2**40], k=rng.randint(1, 9)
        )
        sources = [FileInfo(str(number), size, "") for number, size in enumerate(sizes)]
        parts, covered = list(joining.plan_parts(sources)), [0] * len(sizes)
        for source, start, end in (each for part in parts for each in part):
            number = int(source.uri)
            assert (covered[:number], covered[number]) == (sizes[:number], start)
            covered[number] = end
        lengths = [sum(end - start for _, start, end in part) for part in parts]
        assert (covered, len(parts) <= 10_000, max(lengths, default=0) <= s3.MAX_PART_BYTES) == (sizes, True, True)
        assert min(lengths[:-1], default=5 * MIB) >= 5 * MIB
        assert all(length <= 5 * MIB for length, part in zip(lengths, parts, strict=True) if len(part) > 1)


def test_more_sources_than_an_upload_takes_are_joined_in_two_rounds(bucket, s3, small_parts, monkeypatch):
    monkeypatch.setattr(joining, "MOST_PARTS", 20)
    rng = random.Random(0)
    contents = [rng.randbytes(rng.choice([10, 999, 1000, 2500])) for _ in range(45)]
    sources = [storage.stat(put(f"{bucket}/in/{number} ü+.bin", data)) for number, data in enumerate(contents)]
    ticket = storage.join_on_server(f"{bucket}/all", sources, f"{bucket}/scratch/all")
    assert (len(ticket) <= 21, storage.stat(f"{bucket}/all")) == (True, None)
    storage.commit(f"{bucket}/all", "", ticket)
    assert storage.read_bytes(f"{bucket}/all") == b"".join(contents)
    assert (storage.list_folder(f"{bucket}/scratch").files, s3.open_uploads(bucket)) == ([], [])


@pytest.mark.parametrize("most_read", [10**9, 0])
def test_tokenize_joins_its_subsets_on_the_server(bucket, s3, small_parts, monkeypatch, most_read):
    monkeypatch.setattr(staging, "MOST_BYTES_READ_FOR_SHA256", most_read)
    put("in.jsonl", some_texts(400))
    local, remote = (tokenize(output_prefix=f"{root}/c", subset_mb=0.005).outputs[0] for root in ("out", bucket))
    work = [each for each in s3.requests if each["REQUEST_METHOD"] == "GET" and each["PATH_INFO"].endswith(".work")]
    assert len(copies(s3)) > 5
    assert (dataset_files(bucket), remote.sha256) == (dataset_files(), local.sha256 if most_read else None)
    assert most_read or len(work) <= len(remote.pieces) + 2  # the indexes, and a short last piece
    assert cli("verify", f"{bucket}/c").status == 0
    data = storage.read_bytes(uri := f"{bucket}/{remote.path}")
    put(uri, data[:-1] + b"\xff")
    assert "has changed since it was written" in cli("verify", f"{bucket}/c").out


def test_a_damaged_work_file_is_never_copied(bucket, small_parts, monkeypatch):
    monkeypatch.setattr(staging, "MOST_BYTES_READ_FOR_SHA256", 0)
    put("in.jsonl", some_texts(400))
    join = staging.Staging.join_work

    def damage_first(self, path, stage, receipts, role):
        file = receipts[0].files[role]
        put(f"{bucket}/.feedmill/c/subsets/{file.name}", b"x" * file.size_bytes)
        return join(self, path, stage, receipts, role)

    monkeypatch.setattr(staging.Staging, "join_work", damage_first)
    with pytest.raises(Exception, match="this work file is damaged"):
        tokenize(output_prefix=f"{bucket}/c")
    assert dataset_files(bucket) == {}


def test_merge_copies_on_the_server(bucket, s3, small_parts):
    for root in (".", bucket):
        for number in range(3):
            write_dataset(f"{root}/in/{number}", [[[number] * 300]])
    reports = [merge(input=f"{root}/in", output_prefix=f"{root}/out/all") for root in (".", bucket)]
    assert (reports[0].outputs, dataset_files(), len(copies(s3))) == (
        reports[1].outputs,
        dataset_files(f"{bucket}/out"),
        3,
    )
