"""S3 as other stores serve it, and as users set it up."""

import itertools
import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import pytest
from cryptography.hazmat.primitives import serialization
from werkzeug.serving import generate_adhoc_ssl_pair

from feedmill.core import storage
from feedmill.core.errors import BusyError, ConfigError, FeedmillError, StorageError, TransientStorageError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.storage import FileInfo, joining, locks
from feedmill.core.storage import s3 as client
from support import cli, free_port, stores
from support.corpus import dataset_files, merge, some_texts, tokenize, write_dataset
from support.files import put
from support.killing import Killed
from support.plans import RECIPE, write_day
from support.records import records
from support.s3_server import S3Server, refusal

MIB = 2**20


@pytest.fixture(autouse=True)
def _new_client(s3):
    client._filesystem.cache_clear()
    yield
    client._filesystem.cache_clear()


@pytest.fixture
def mock(s3):
    """A habit that changes a request would break its signature on a real store."""
    s3.needs_moto()
    return s3


@pytest.fixture
def obs(mock, monkeypatch):
    """Over https, where botocore sends its checksums in another way."""
    certificate, key = generate_adhoc_ssl_pair(stores.HOST)
    pem, plain = serialization.Encoding.PEM, (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files = put("store.crt", certificate.public_bytes(pem)), put("store.key", key.private_bytes(pem, *plain))
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options))
    with S3Server(port := free_port(), mock.store, files) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{stores.HOST}:{port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", files[0])
        server.habits += [stores.buckets_in_the_host_name, stores.no_trailing_checksums]
        yield server


def test_a_mistyped_bucket_is_refused_at_once(s3):
    put("in.jsonl", ["a"])
    with pytest.raises(StorageError, match="no such bucket"):
        tokenize(output_prefix="s3://typo/c")
    assert len(s3.requests) < 10


def test_a_lock_that_can_never_be_taken_is_not_tried_for_ever(s3, bucket, monkeypatch):
    monkeypatch.setattr(locks, "WAITING_POLL_SECONDS", 0.001)
    s3.habits.append(lambda environ: environ["REQUEST_METHOD"] == "PUT" and refusal(409, "ConditionalRequestConflict"))
    with pytest.raises(BusyError):
        locks.acquire(f"{bucket}/lock", bucket)


def test_a_store_like_obs_works_with_the_setting_that_its_refusal_names(bucket, obs, monkeypatch):
    put("in.jsonl", some_texts(50))
    with pytest.raises(StorageError, match="addressing_style to virtual"):
        tokenize(output_prefix=f"{bucket}/c")
    monkeypatch.setenv("AWS_CONFIG_FILE", put("config", b"[default]\ns3 =\n  addressing_style = virtual\n"))
    client._filesystem.cache_clear()
    tokenize(output_prefix=f"{bucket}/c"), tokenize()
    assert dataset_files(bucket) == dataset_files()
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    client._filesystem.cache_clear()
    with pytest.raises(StorageError, match="InvalidArgument"):
        storage.write_bytes(f"{bucket}/file", b"the user's setting wins")


@pytest.mark.parametrize("is_like_r2", [False, True])
def test_streams_and_joins_have_parts_that_the_store_takes(s3, bucket, monkeypatch, is_like_r2):
    monkeypatch.setattr(client, "FIRST_PART_BYTES", 5 * MIB)
    s3.habits += [stores.equal_parts()] * is_like_r2
    rng = random.Random(0)
    contents = [rng.randbytes(size) for size in (6 * MIB, 17 * MIB + 1, 9, 8 * MIB)]
    for number, data in enumerate(contents):
        with storage.create(f"{bucket}/in/{number}") as writer:
            writer.write(data[: 7 * MIB]), writer.write(data[7 * MIB :])
    s3.requests.clear()
    ticket = storage.join_on_server(f"{bucket}/all", storage.list_folder(f"{bucket}/in").files, f"{bucket}/scratch")
    storage.commit(f"{bucket}/all", "", ticket)
    assert s3.fetched_bytes() <= (12 if is_like_r2 else 9) * MIB
    assert storage.read_bytes(f"{bucket}/all") == b"".join(contents)
    assert ([file.uri for file in storage.list_folder(bucket).files], s3.open_uploads(bucket)) == (
        [f"{bucket}/all"],
        [],
    )


def test_equal_parts_cover_every_byte_and_a_stream_can_be_five_terabytes():
    rng = random.Random(0)
    for _ in range(30):
        sizes = rng.choices([0, 1, 5 * MIB, 7 * MIB + 3, 6 * 2**30, 2**40], k=rng.randint(1, 5))
        parts = list(joining.plan_equal_parts([FileInfo(str(number), size, "") for number, size in enumerate(sizes)]))
        lengths, covered = [sum(end - start for _, start, end in part) for part in parts], [0] * len(sizes)
        for source, start, end in (each for part in parts for each in part):
            assert covered[int(source.uri)] == start
            covered[int(source.uri)] = end
        assert (covered, len(parts) <= 10_000, len(set(lengths[:-1])) <= 1) == (sizes, True, True)
    assert sum(map(client.part_bytes, range(10_000))) > 5 * 10**12


def refusing(method, name, times=10**6):
    """Of the requests that would bring this file into sight."""
    left = iter(range(times))

    def habit(environ):
        is_hit = environ["REQUEST_METHOD"] == method and environ["PATH_INFO"].endswith(name)
        is_last_step = (method == "POST") == ("uploadId" in environ["QUERY_STRING"])
        if is_hit and is_last_step and ".feedmill" not in environ["PATH_INFO"] and next(left, None) is not None:
            return refusal(400, "InvalidPart")
        return None

    return habit


@pytest.mark.parametrize(
    ("method", "name", "times"),
    [("POST", ".bin", 9), ("POST", ".idx", 9), ("DELETE", ".bin", 9), ("PUT", "manifest.json", 1)],
)
def test_after_a_refused_publication_the_old_dataset_is_whole_and_a_later_run_goes_on(s3, bucket, method, name, times):
    put("in.jsonl", ["old"])
    tokenize(output_prefix=f"{bucket}/c")
    old = dataset_files(bucket)
    put("in.jsonl", ["new", "texts"])
    s3.habits.append(refusing(method, name, times))
    with pytest.raises(StorageError, match="InvalidPart"):
        tokenize(output_prefix=f"{bucket}/c")
    assert (dataset_files(bucket), cli("verify", f"{bucket}/c").status, s3.open_uploads(bucket)) == (old, 0, [])
    s3.reset()
    tokenize(output_prefix=f"{bucket}/c"), tokenize()
    assert dataset_files(bucket) == dataset_files() != old
    assert not list(storage.every_file_below(f"{bucket}/.feedmill/c/staging"))


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_refused_publication_leaves_one_whole_dataset(s3, bucket):
    def killing_at(step, call=client.call):
        steps = itertools.count()

        def mortal(method, uri, **arguments):
            if not (method in ("head_object", "list_parts") or uri.endswith("lock")) and next(steps) >= step:
                raise Killed
            return call(method, uri, **arguments)

        return mortal

    write_dataset("old/a", [[[1, 2]]]), write_dataset("new/a", [[[3], [4, 5]]])
    for name in ("old", "new"):
        merge(input=name, output_prefix=f"{name}-out/c")
    for step in itertools.count():
        merge(input="old", output_prefix=(prefix := f"{bucket}/{step}/c"))
        s3.habits.append(refusing("POST", ".idx"))
        with patch.object(client, "call", killing_at(step)), pytest.raises((Killed, StorageError)) as ended:
            merge(input="new", output_prefix=prefix)
        s3.reset()
        Publisher(Output.at_prefix(prefix), "merge").release()
        assert dataset_files(f"{bucket}/{step}") in (dataset_files("old-out"), dataset_files("new-out"))
        assert cli("verify", prefix).status == 0
        if ended.type is not Killed:
            break
    assert step > 15


def test_refused_records_leave_the_old_files_with_their_feature_map(s3, bucket):
    put("recipe.yaml", RECIPE), write_day("a", "x")
    old = records(recipe="recipe.yaml", train="logs", output=f"{bucket}/r")
    write_day("a", "y", "z")
    s3.habits.append(refusing("POST", next(file.path for file in old.outputs if file.path.startswith("train/"))))
    with pytest.raises(StorageError):
        records(recipe="recipe.yaml", train="logs", output=f"{bucket}/r")
    assert [file.problem(old.folder) for file in old.outputs] == [None] * len(old.outputs)
    assert cli("verify", f"{bucket}/r").status == 0
    s3.reset()
    assert records(recipe="recipe.yaml", train="logs", output=f"{bucket}/r").feature_map.new_ids == 2


def test_a_map_that_may_yet_be_taken_back_is_lent_to_no_other_output(s3, bucket):
    put("recipe.yaml", RECIPE), write_day("a", "x")
    records(recipe="recipe.yaml", train="logs", output=f"{bucket}/r")
    write_day("a", "y")
    s3.fail("PUT", "r/records.manifest.json", 503)
    with pytest.raises(TransientStorageError):
        records(recipe="recipe.yaml", train="logs", output=f"{bucket}/r")
    with pytest.raises(FeedmillError, match="may yet be taken back"):
        records(recipe="recipe.yaml", train="logs", output="other", feature_map=f"{bucket}/r", map_mode="frozen")


@pytest.mark.parametrize("what", ["the manifest is lost", "no copy is made"])
def test_the_old_files_also_survive_when(s3, bucket, what):
    put("in.jsonl", ["old"])
    tokenize(output_prefix=f"{bucket}/c")
    old = dataset_files(bucket)
    put("in.jsonl", ["new", "texts"])
    if what == "no copy is made":
        s3.fail("PUT", "staging/old", 403)
    else:
        storage.remove(f"{bucket}/c.manifest.json"), s3.habits.append(refusing("POST", ".idx"))
    with pytest.raises(StorageError, match=r"InvalidPart|would not copy"):
        tokenize(output_prefix=f"{bucket}/c")
    assert (dataset_files(bucket), s3.open_uploads(bucket)) == (old, [])
    s3.reset()
    assert tokenize(output_prefix=f"{bucket}/c").rows.written == 2


def test_a_conflict_on_a_renewal_passes(s3, bucket):
    lock = locks.acquire(f"{bucket}/lock", bucket)
    s3.habits.append(lambda _: refusal(409, "ConditionalRequestConflict"))
    with pytest.raises(TransientStorageError):
        lock.check()
    s3.reset(), lock.check(), lock.release()


def test_a_store_like_ceph_renews_a_lease_and_gives_up_an_expired_one(mock, bucket):
    mock.habits.append(stores.unquoted_if_match)
    first = locks.acquire(uri := f"{bucket}/lock", bucket)
    before = storage.stat(uri).version
    first.check()
    assert storage.stat(uri).version != before
    mock.let_leases_expire(bucket)
    second = locks.acquire(uri, bucket)
    with pytest.raises(FeedmillError, match="lost its lock"):
        first.check()
    first.release(), second.release()
    assert storage.stat(uri) is None


@pytest.mark.parametrize(
    "habit",
    [
        stores.conditions_refused,
        stores.if_match_never_holds,
        stores.ignoring("HTTP_IF_MATCH"),
        stores.ignoring("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"),
    ],
)
def test_without_conditional_writes_a_run_needs_the_promise_of_one_writer(mock, bucket, monkeypatch, habit):
    mock.habits.append(habit)
    put("in.jsonl", ["a"])
    with pytest.raises(ConfigError, match="FEEDMILL_ONE_WRITER=1"):
        tokenize(output_prefix=f"{bucket}/c")
    assert not list(storage.every_file_below(bucket))
    monkeypatch.setenv("FEEDMILL_ONE_WRITER", "1")
    tokenize(output_prefix=f"{bucket}/c")
    assert cli("verify", f"{bucket}/c").status == 0


@pytest.mark.parametrize("read", [storage.stat, storage.read_bytes, storage.list_folder])
def test_an_expired_token_is_named(s3, bucket, read):
    s3.habits.append(lambda _: refusal(400, "ExpiredToken"))
    with pytest.raises(StorageError, match="token has expired"):
        read(f"{bucket}/file")


def test_the_users_number_of_attempts_counts(s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3.requests.clear(), s3.fail("HEAD", "/file", 503)
    with pytest.raises(TransientStorageError):
        storage.stat(f"{bucket}/file")
    assert len(s3.requests) == 1


def test_without_credentials_a_public_file_is_read_and_a_private_one_says_so(mock, bucket, monkeypatch):
    for name in ("public", "private"):
        acl = "public-read" if name == "public" else name
        mock.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=name, Body=b"text", ACL=acl)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "none"), monkeypatch.setenv("AWS_CONFIG_FILE", "none")
    assert b"".join(storage.read_blocks(f"{bucket}/public")) == b"text"
    with pytest.raises(StorageError, match="no credentials were found"):
        storage.read_bytes(f"{bucket}/private")


@pytest.mark.parametrize(("status", "exit_status"), [(403, 2), (503, 3), (None, 3)])
def test_an_http_error_is_no_fault_of_ours(status, exit_status):
    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status) if status else self.connection.close()

        def do_HEAD(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = cli("diff", f"http://127.0.0.1:{server.server_port}/dump")
        server.shutdown()
    assert (outcome.status, str(status or "unreachable") in outcome.err.splitlines()[-1]) == (exit_status, True)
