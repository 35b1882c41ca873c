"""Reading many texts at once gives what reading them one by one does."""

import io
import random

import pytest

from feedmill.corpus.readers import json_rows, rows, table_rows
from feedmill.corpus.readers.rows import Fields, Texts
from support.corpus import dataset_files, read_rejects, some_texts, tokenize
from support.files import put

GOOD = [b'{"text": "a"}\n', b'{"id":[1,{"text":2}],"text":"\\u00e9\xc3\xa9\\n"}\r\n', b'{"te\\u0078t":""}\n']
GOOD += [b'{"text":"a","text":"b"}\n', b'{"text":"a","n":1e999}\n', b'{"text":"a","x":"\xff"}\n']
PIECES = [
    b"\n",
    b"\r",
    b" ",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b'"',
    b"\\",
    b"\\ud800",
    b"\xff",
    b"\0",
    b"\t",
    b"NaN",
    b"01",
]
PIECES += [b"\xef\xbb\xbf", b'{"text":"b"}', b'"x":', b"}\n{", b"\\x", b"\xed\xa0\x80", b"\x0c", b"-", b"1."]


def flat(reader):
    found = []
    for line, record, _ in reader:
        records = [{"text": text} for text in record] if isinstance(record, Texts) else [record]
        found += [(at, each["text"] if isinstance(each, dict) else each) for at, each in enumerate(records, line)]
    return found


@pytest.mark.parametrize("kind", ["jsonl", "text"])
def test_a_block_gives_what_its_lines_give(kind):
    rng, fields, quick_blocks = random.Random(5), Fields({"text": ""}), 0

    def quickly(block):
        return json_rows.json_texts(fields, block) if kind == "jsonl" else table_rows.plain_texts(block)

    def exactly(*arguments):
        return (
            json_rows.read_json_lines(fields, *arguments) if kind == "jsonl" else table_rows.read_text(True, *arguments)
        )

    for _ in range(20_000):
        data = b"".join(rng.choices(GOOD, k=rng.randint(1, 3)))
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(data))
            data = data[:at] + rng.choice([*PIECES, b""]) + data[at + rng.randint(0, 1) :]
        quick_blocks += bool(quickly(data))
        assert flat(rows.in_blocks(io.BytesIO(data), quickly, exactly)) == flat(exactly(io.BytesIO(data))), data
    assert 3000 < quick_blocks < 19_000


@pytest.mark.parametrize("settings", [{}, {"handler_name": "GeneralPretrainHandler", "seq_length": 40}], ids=str)
@pytest.mark.parametrize("valid_fraction", [0, 0.3])
def test_the_size_of_blocks_changes_neither_files_nor_line_numbers(monkeypatch, settings, valid_fraction):
    lines = [b'{"text": "%b"}\n' % text.encode().replace(b"\n", b" ").replace(b"\t", b" ") for text in some_texts(300)]
    lines[7], lines[100], lines[101], lines[250] = b'{"text": ""}\n', b"\n", b"{\n", b'{"text": ""}\n'
    put("in.jsonl", b"".join(lines))
    results = []
    for name, size_bytes in (("whole", 10**6), ("blocks", 500)):
        monkeypatch.setattr(rows, "BLOCK_BYTES", size_bytes)
        limits = {"max_malformed": 1, "max_dropped": 1, "valid_fraction": valid_fraction}
        report = tokenize(output_prefix=f"{name}/c", append_eod=True, **limits, **settings)
        results.append((dataset_files(name), read_rejects(f"{name}/c"), report.rows, report.counts))
    assert results[0] == results[1]
    assert [each["line"] for each in results[1][1] if each["reason"] == "malformed"] == [102]


def test_a_blank_first_line_does_not_make_up_for_two_objects_on_one_line():
    assert json_rows.json_texts(Fields({"text": ""}), b'\n{"text":"a"}{"text":"b"}') is None
