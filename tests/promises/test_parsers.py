"""Seeded mutations of files. Each is read, or refused in our own words: never a crash or a NumPy warning."""

import random
import shutil
import struct
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from feedmill.core.errors import FeedmillError
from feedmill.core.wire import mask_crc
from feedmill.corpus.megatron.inspection import dataset_problem, inspect_dataset
from feedmill.records.reading import inspect_records, records_problem
from feedmill.records.wire import encode_records
from support import CASES, PROJECT, TALLY
from support.checkpoints import diff, write_table
from support.corpus import read_documents, write_dataset
from support.serving import call, event, profile, serving
from support.tasklogs import tables, tasklogs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EDGES = [0, 1, -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
TOKENS = [
    b"null",
    b"[]",
    b"{}",
    b"[[{}]]",
    b'""',
    b"-1",
    b"1e999",
    b"true",
    b'"\\ud800"',
    b"9" * 30,
    b"0.5",
    b'{"rid":{}}',
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8, 64])
        match rng.randrange(5):
            case 0:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case 1:
                at -= at % rng.choice([1, 8])
                data[at : at + 8] = struct.pack("<q", rng.choice(EDGES))[: len(data) - at]
            case 2:
                data[at : at + size] = rng.randbytes(size)[: len(data) - at]
            case 3:
                del data[at : rng.choice([at + size, len(data)])]
            case 4:
                data[at:at] = data[rng.randrange(at + 1) :][:size]
    return bytes(data)


@pytest.fixture
def rounds(soak):
    def count(quick, long):
        for seed in range(long if soak else quick):
            yield random.Random(seed)
            TALLY["mutated files"] += 1

    return count


def mutated(folder, rounds):
    """Spoils one file of the folder in each round."""
    files = {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}
    for rng in rounds:
        path = rng.choice(list(files))
        path.write_bytes(mutate(files[path], rng))
        yield
        path.write_bytes(files[path])


def outcome(call, **settings):
    try:
        return call(**settings)
    except FeedmillError:
        return None


def test_an_index_that_passes_is_read_as_a_plain_reader_reads_it(rounds, tmp_path):
    write_dataset("in/c", [[[1, 2], [3]], [], [[4, 5, 6]]])
    passed = 0
    for _ in mutated("in", rounds(300, 10_000)):
        if not dataset_problem(prefix := f"{tmp_path}/in/c"):
            passed += 1
            if (found := inspect_dataset(prefix, 3, None, None)).dtype == "int32" and Path(
                "in/c.idx"
            ).stat().st_size == 102:
                assert found.tokens == sum(len(each) for document in read_documents(prefix) for each in document)
    assert passed


def test_a_changed_tfrecord_is_noticed_and_any_payload_can_be_shown(rounds, tmp_path):
    data = encode_records({"a": np.array([[1, -5, 300]]), "b": np.array([[0.5]], "<f4")}).tobytes()
    for rng in rounds(300, 10_000):
        (path := tmp_path / "a.tfrecord").write_bytes(spoiled := mutate(data, rng))
        assert bool(records_problem(str(path))) == (spoiled != data * (len(spoiled) // len(data)))
        length = struct.pack("<Q", len(payload := mutate(data[12:-4], rng)))
        path.write_bytes(
            b"".join(part + struct.pack("<I", mask_crc(google_crc32c.value(part))) for part in (length, payload))
        )
        assert inspect_records(str(path), 1).records == 1


def test_a_changed_slice_never_matches(rounds):
    write_table("golden/sparse-model-1/users", [5, 9, 7]), shutil.copytree("golden", "test")
    for _ in mutated("test", rounds(150, 4000)):
        report = diff(rtol=0, atol=0)
        files = [[path.read_bytes() for path in sorted(Path(side).rglob("slice.*"))] for side in ("test", "golden")]
        assert (report["verdict"] == "match") == (files[0] == files[1])


@pytest.mark.parametrize(
    "source",
    [PROJECT / "examples/tasklogs", CASES / "tasklogs/v6_fusion", CASES / "tasklogs/subtasks"],
    ids=lambda path: path.name,
)
def test_task_logs_account_for_every_record(rounds, source):
    shutil.copytree(source, "in", ignore=shutil.ignore_patterns("expected.json", "device_1"))
    reports = []
    for _ in mutated("in", rounds(15, 400)):
        reports.append(report := outcome(tasklogs))
        for device in report.devices if report else ():
            if device.counts.records:
                stored = {name: len(table["rows"]) for name, table in tables(device.name).items()}
                in_database = 2 * sum(stored.values()) - stored["Unmatched"]
                assert in_database + device.counts.other_records + device.counts.bad_magic == device.counts.records
    assert sum(map(bool, reports)) > len(reports) / 3


@pytest.mark.parametrize("table", ["slice", "Mstx"])
def test_profile_messages_never_cost_an_event(rounds, table):
    items = b'[{"rid": "a-0123abcd", "iter": 0, "type": 0, "num_scheduled_tokens": 7}, {"rid": "b", "iter": 1}]'
    message = (
        b'{"rid": %b, "QueueSize=": 2, "replyTokenSize=": 3, "FreeBlocks=": 1, "TotalBlocks=": 4, "name": "NAME"}'
        % items
    )
    names = [
        "batchFrameworkProcessing",
        "modelExec",
        "forward",
        "httpReq",
        "httpRes",
        "Enqueue",
        "Allocate",
        "detokenize",
    ]
    for rng in rounds(8, 250):
        events = call("a")
        for at, name in enumerate(names * 3):
            old = rng.choice([items, b'"a-0123abcd"', b'"b"', b"0", b"1", b"2", b"3", b"4", b"7"])
            text = (
                mutate(message, rng) if rng.random() < 0.3 else message.replace(b": " + old, b": " + rng.choice(TOKENS))
            )
            domain = rng.choice(["Engine", "KVCache", "Schedule"])
            events.append(event(name, at, for_ms=1, domain=domain, payload=text.replace(b"NAME", name.encode())))
        shutil.rmtree("in", ignore_errors=True), profile(events, table=table)
        assert serving().rows.written == len(events)
