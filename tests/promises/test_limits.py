"""Past a limit, the real command refuses at once, within a cap on its memory and time."""

import gzip
import struct
import subprocess

import google_crc32c
import pytest

from feedmill.core import limits
from feedmill.core.errors import InputError
from feedmill.core.wire import mask_crc
from support import FEEDMILL
from support.checkpoints import int64, write_table
from support.corpus import read_texts, small_tokenizer, tokenize
from support.files import put
from support.records import records

CAPS = "ulimit -d 2500000; ulimit -t 30"  # kilobytes and seconds


def endless(start, middle):
    """4 GB once it is unpacked."""
    return gzip.compress(start) + gzip.compress(middle * (2**23 // len(middle))) * 500


def capped(*words):
    command = ["sh", "-c", f'{CAPS}; exec "$@"', "sh", *FEEDMILL, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "start", "middle", "message"),
    [
        ("in.jsonl.gz", b'{"text": "', b"a", "longer than the limit of 256 MB"),
        ("in.json.gz", b'[{"text": "', b"a", "longer than the limit of 256 MB"),
        ("in.csv.gz", b'text\n"', b"a" * 999 + b"\n", "field larger than field limit (256000000)"),
    ],
    ids=["line", "array", "quote"],
)
def test_a_record_without_an_end(name, start, middle, message):
    words = [f"input={put(name, endless(start, middle))}", "output_prefix=c", f"tokenizer_model={small_tokenizer()}"]
    status, said = capped("preview", *words)
    assert (status, name in said, message in said) == (2, True, True), said


@pytest.mark.parametrize("rest", [b"a" * 3000, b'"' + b"a\n" * 1500], ids=["line", "quote"])
@pytest.mark.parametrize("subset_mb", [64, 0.0001])
def test_a_row_of_a_table_without_an_end(rest, subset_mb, monkeypatch):
    monkeypatch.setattr(limits, "MOST_RECORD_BYTES", 1000)
    monkeypatch.setattr("feedmill.records.csv_tables.CHUNK_BYTES", 10)
    put("train.csv", b"x,y\na,1\n" + rest * 300)
    with pytest.raises(InputError, match=r"train\.csv: a record is longer than the limit"):
        records({"x": "categorical", "y": "label"}, subset_mb=subset_mb)


def test_many_short_records_and_an_array_on_one_line_pass_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_RECORD_BYTES", 10**5)
    texts = ["a" * 50_000] * 12
    put("in.jsonl", texts), put("in.json", str([{"text": text} for text in texts]).replace("'", '"').encode())
    tokenize(input=["in.jsonl", "in.json"], tokenizer_model=small_tokenizer())
    assert len(read_texts()) == 24


@pytest.mark.parametrize("depth", [101, 990, 10**6])
def test_nesting_in_a_field_that_is_used(depth):
    put("in.jsonl", b'{"text": %b}\n' % (b"[" * depth + b"]" * depth))
    with pytest.raises(InputError, match="line 1: the JSON is nested too deeply"):
        tokenize(tokenizer_model=small_tokenizer())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input: " + "[" * 10**5, "limit of 100 levels"),
        ("input: &a [*a]", "limit of 1,000,000 values"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "limit of 1,000,000",
        ),
    ],
    ids=["deep", "circular", "multiplied"],
)
def test_yaml(text, message):
    status, said = capped("merge", put("config.yaml", text.encode()))
    assert (status, "config.yaml, line" in said, message in said) == (2, True, True), said


def test_counts_that_headers_claim():
    put("a.idx", struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, 2**60, 2**60)), put("a.bin", b"")
    length = int64(2**40)
    put("b.tfrecord", endless(length + struct.pack("<I", mask_crc(google_crc32c.value(length))), b"\0"))
    write_table("dump/sparse-model-1/users", [1])
    put("dump/sparse-model-1/users/embedding/slice.attribute", int64(2**60, 2**60, 4))
    for words, message in [
        (["verify", "a"], "its header calls for"),
        (["verify", "b.tfrecord"], "past the limit of 2 GiB"),
        (["diff", "dump"], "its attribute calls for"),
    ]:
        status, said = capped(*words)
        assert (status in (1, 3), message in said) == (True, True), said
