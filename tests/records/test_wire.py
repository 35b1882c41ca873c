import gzip
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from feedmill.records.reading import decode_example, read_payloads
from feedmill.records.wire import encode_records
from support import CASES, cli
from support.files import put

WIRE = CASES / "records/wire"
PLAIN = (WIRE / "examples.tfrecord").read_bytes()


def by_tensorflow(features):
    with tf.io.TFRecordWriter("theirs") as writer:
        for row in range(len(features["label"])):
            example = tf.train.Example()
            for name, values in features.items():
                feature = example.features.feature[name]
                lists = {"f": feature.float_list, "S": feature.bytes_list, "i": feature.int64_list}
                lists[values.dtype.kind].value.extend(values[row].tolist())
            writer.write(example.SerializeToString(deterministic=True))
    return Path("theirs").read_bytes()


@pytest.mark.parametrize("seed", range(24))
def test_our_bytes_are_those_of_tensorflows_serializer(seed):
    rng = np.random.default_rng(seed)
    # Around these widths, one nested length after another grows by a byte.
    rows, width = int(rng.integers(1, 40)), int(rng.integers(*[(1, 9), (20, 70), (3000, 4200)][seed % 3]))
    shifts = rng.integers(rng.choice([0, 40, 50, 57]), 64, (rows, width))
    features = {
        "dense_feature": rng.normal(size=(rows, width)).astype(np.float32),
        "label": rng.integers(-(seed % 2), 2, (rows, 2)),
        "sparse_feature": rng.integers(0, 2**63, (rows, width)) >> shifts,
        "text": np.array([[b"x" * size for size in row] for row in rng.choice([0, 1, 127, 128, 512], (rows, 2))]),
    }
    assert encode_records(features).tobytes() == by_tensorflow(features)


@pytest.mark.parametrize("name", ["examples.tfrecord", "examples.tfrecord.gz", "examples.tfrecord.zz"])
def test_tensorflows_files_are_read_whatever_their_compression(name):
    examples = json.loads((WIRE / "examples.json").read_text())
    assert [payload.hex() for payload in read_payloads(str(WIRE / name))] == [each["payload_hex"] for each in examples]
    assert cli("verify", WIRE / name).status == 0
    assert "sparse_feature: int64 x 2 [3, 300]" in cli("inspect", WIRE / name).out


def test_examples_are_decoded_with_negative_numbers_and_empty_lists():
    for example in json.loads((WIRE / "examples.json").read_text())[:3]:
        decoded = decode_example(bytes.fromhex(example["payload_hex"]))
        assert {name: values for name, (_, values) in decoded.items()} == {
            name: next(iter(feature.values())) for name, feature in example["features"].items()
        }
    assert decode_example(b"\xff\xff") is None


def flipped(at):
    return PLAIN[:at] + bytes([PLAIN[at] ^ 1]) + PLAIN[at + 1 :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (flipped(90), "at byte 88, in record 1: the length's CRC is wrong"),
        (flipped(110), "at byte 88, in record 1: the payload's CRC is wrong"),
        (flipped(2), "at byte 0, in record 0: the length's CRC is wrong"),
        (PLAIN[:95], "at byte 88, in record 1: it is cut short"),
        (PLAIN[:120], "at byte 88, in record 1: it is cut short"),
        (gzip.compress(flipped(110)), "at byte 88 of its uncompressed content"),
        (gzip.compress(PLAIN)[:-4], "Compressed file ended"),
        (zlib.compress(PLAIN)[:-4], "cut short"),
        (zlib.compress(PLAIN) * 2, "silently skip"),
    ],
    ids=range(9),
)
def test_damage_is_named_by_file_and_byte(data, message):
    outcome = cli("verify", put("theirs/a.tfrecord", data).rpartition("/")[0])
    assert outcome.status == 1
    assert "a.tfrecord is damaged" in outcome.out
    assert message in outcome.out
