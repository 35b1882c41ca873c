import csv
import gzip
import io
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import InputError
from support.corpus import read_rejects, read_texts, some_texts, tokenize
from support.files import jsonl, put

TEXTS = [*some_texts(20), 'say "hi", twice\r\nthen\u2028stop\x85', "007", "None", "2024-01-02"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
TINY = 0.0002


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue().encode()


def as_table(write):
    out = io.BytesIO()
    write(out, pa.Table.from_pylist(RECORDS))
    return out.getvalue()


def write_arrow(new):
    def write(out, table):
        with new(out, table.schema) as writer:
            writer.write_table(table, 7)

    return write


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


LINES = jsonl(RECORDS)
CSV_ROWS = [["id", "text"], *enumerate(TEXTS)]
BOM = b"\xef\xbb\xbf"
FORMS = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "UPPER.JSONL": LINES,
    "windows.jsonl": BOM + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
    "joined.jsonl": BOM + jsonl(RECORDS[:5]) + BOM + jsonl(RECORDS[5:]),
    "odd_unused_fields.jsonl": LINES.replace(b'"id"', b'"x": [NaN, "\\ud800", "\xff", 1e999], "id"'),
    "two_members.jsonl.gz": gzip.compress(LINES[:100]) + gzip.compress(LINES[100:]),
    "two_frames.jsonl.zst": zstd(LINES[:100]) + zstd(LINES[100:]),
    "array.json": BOM + b"\n " + json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "table.csv": as_csv(CSV_ROWS),
    "excel.csv": BOM + as_csv(CSV_ROWS, delimiter=";", quoting=csv.QUOTE_ALL) + b" \r\n\r\n",
    "tabs.tsv.gz": gzip.compress(as_csv([[*row, "x"] for row in CSV_ROWS], delimiter="\t")),
    "groups.parquet": as_table(lambda out, table: pq.write_table(table, out, 3)),
    "stream.arrow": as_table(write_arrow(pa.ipc.new_stream)),
    "file.arrow": as_table(write_arrow(pa.ipc.new_file)),
    "file.arrow.gz": gzip.compress(as_table(write_arrow(pa.ipc.new_file))),
    "megatron_reads_any_name": LINES,
}


@pytest.mark.parametrize("subset_mb", [64, TINY])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name, subset_mb):
    report = tokenize(input=put(name, FORMS[name]), subset_mb=subset_mb)
    assert read_texts() == TEXTS
    assert report.rows.read == len(TEXTS)


@pytest.mark.parametrize("name", ["plain.jsonl", "two_frames.jsonl.zst", "table.csv", "groups.parquet", "file.arrow"])
def test_forms_are_read_from_s3(name, bucket):
    tokenize(input=put(f"{bucket}/a [1]*é/{name}", FORMS[name]), subset_mb=0.001)
    assert read_texts() == TEXTS


@pytest.mark.parametrize("name", ["plain.jsonl", "table.csv", "groups.parquet"])
def test_large_files_are_cut_inside(name):
    assert tokenize(input=put(name, FORMS[name]), subset_mb=TINY).subsets.total > 5


def test_a_text_file_gives_a_document_for_each_line():
    tokenize(input=put("a.txt", BOM + "one\r\n\ntwo \u2028é".encode()), subset_mb=0.000004)
    assert read_texts() == ["one", "", "two \u2028é"]


def test_json_lines_named_as_text_are_not_guessed_at():
    put("a.txt", ["one"])
    with pytest.raises(InputError, match="Set input_format"):
        tokenize(input="a.txt")
    tokenize(input="a.txt", input_format="jsonl")
    assert read_texts() == ["one"]


@pytest.mark.parametrize("seed", range(8))
def test_csv_cuts_never_change_the_rows(seed):
    rng = random.Random(seed)
    cells = ['5" disk', '"a,\n""b"""', '"\n\n"', "plain", '""', '"x\r\n,y"', 'a""b']
    data = "\n\nid,text\n" + "".join(f"{rng.choice(cells)},{rng.choice(cells)}\n" for _ in range(60))
    tokenize(input=put("a.csv", data.encode()), subset_mb=rng.randint(1, 90) / 10**6)
    rows = csv.DictReader(io.StringIO(data.lstrip(), newline=""))
    assert read_texts() == [row["text"] for row in rows if any(row.values())]


@pytest.mark.parametrize("window", [1, 7, 50])
def test_an_array_is_read_through_any_window(window, monkeypatch):
    monkeypatch.setattr("feedmill.corpus.readers.json_rows.ARRAY_CHUNK_CHARACTERS", window)
    tokenize(input=put("a.json", json.dumps([each | {"n": [1.25e-7, True, None]} for each in RECORDS]).encode()))
    assert read_texts() == TEXTS


def test_a_line_of_twelve_megabytes_is_read():
    put("in.jsonl", ["first", {"text": "second", "blob": "x" * 12_000_000}, "third"])
    tokenize(subset_mb=1)
    assert read_texts() == ["first", "second", "third"]


GOOD = jsonl(some_texts(9))
BAD = {
    "broken.jsonl": (GOOD + b'\n{"text": "cut\n', "line 11: broken JSON"),
    "field.jsonl": (GOOD + b'{"content": "a", "url": 1}', r'line 10: no field "text" \(it has "content", "url"\)'),
    "number.jsonl": (GOOD + b'{"text": 5}', 'line 10: field "text" is a number'),
    "null.jsonl": (GOOD + b'{"text": null}', 'line 10: field "text" is null'),
    "scalar.jsonl": (GOOD + b'"text"', "line 10: the record is text, not an object"),
    "surrogate.jsonl": (GOOD + b'{"text": "\\ud800"}', "line 10: the text is not valid UTF-8"),
    "latin1.jsonl": (GOOD + b'{"text": "caf\xe9"}', "line 10: the text is not valid UTF-8"),
    "utf16.jsonl": (GOOD.decode().encode("utf-16"), "line 1: the text is not valid UTF-8"),
    "deep.jsonl": (GOOD + b'{"text": ' + b"[" * 10**5, "line 10: the JSON is nested too deeply"),
    "cut.jsonl.gz": (gzip.compress(GOOD)[:-12], "cannot be read as gzip"),
    "cut.jsonl.zst": (zstd(GOOD)[:-3], "cannot be read as zstd"),
    "cut.json": (b'[{"text": "a"},\n{"text": "b"}', "line 2: broken JSON"),
    "comma.json": (b'[{"text": "a"},\n]', "line 2: broken JSON"),
    "more.json": (b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: broken JSON"),
    "record.json": (b'[{"text": "a"}, {"txt": "b"}]', 'record 2: no field "text"'),
    "cells.csv": (b"id,text\n" + b'1,"a\nb"\n' * 40 + b"2,a,b\n", "line 82: 3 cells, but a row has 2"),
    "quote.csv": (b"id,text\n" + b"1,a\n" * 90 + b'2,"open\n3,b\n', "line 92: broken quoting"),
    "column.csv": (b"id,body\n1,a\n", r'no field "text" \(it has "id", "body"\)'),
    "twice.csv": (b"text,text\n1,a\n", 'two columns are called "text"'),
    "cut.parquet": (FORMS["groups.parquet"][:-9], "cannot be read as Parquet"),
    "cut.arrow": (FORMS["stream.arrow"][:-99], "cannot be read as Arrow"),
    "zero.jsonl.gz": (b"", "has 0 bytes"),
    "log.jsonl": (b"[INFO] start\n" + GOOD, "line 1: broken JSON.*max_malformed"),
    "utf16.txt": ("one\n".encode("utf-16-le"), "not valid UTF-8"),
    "other.jsonl.xz": (b"\xfd7zXZ", "cannot be read as xz"),
    "empty.jsonl": (b"\n", "holds no record"),
}


@pytest.mark.parametrize("subset_mb", [64, TINY])
@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_refused_with_its_file_and_place(name, subset_mb):
    with pytest.raises(InputError, match=f"{name}.*{BAD[name][1]}"):
        tokenize(input=put(name, BAD[name][0]), subset_mb=subset_mb)
    assert not list(Path("out").glob("c*"))


@pytest.mark.parametrize(("limit", "passes"), [(1, False), (2, True), ("10%", False), (0.2, True)])
def test_max_malformed_is_a_count_or_a_share(limit, passes):
    put("in.jsonl", b"oops\n" + GOOD + b"{}\n")
    if not passes:
        with pytest.raises(InputError, match=r"line 1: .* 2 of 11 records are malformed"):
            tokenize(max_malformed=limit, subset_mb=TINY)
        return
    report = tokenize(max_malformed=limit, subset_mb=TINY)
    assert report.rows.model_dump() == {"read": 11, "written": 9, "dropped": {"malformed": 2}}
    assert [(entry["source"], entry["line"]) for entry in read_rejects()] == [
        (os.path.abspath("in.jsonl"), n) for n in (1, 11)
    ]


def test_too_many_drops_fail_a_run():
    put("in.jsonl", ["a"] * 700 + [""] * 300)
    with pytest.raises(InputError, match=r"line 701.*300 empty_text.*max_dropped"):
        tokenize(handler_name="GeneralPretrainHandler")
    assert tokenize(handler_name="GeneralPretrainHandler", max_dropped="30%").subsets.reused == 1


def test_a_folder_is_read_by_code_point_and_says_what_it_leaves_out(root):
    for name in ("a9.jsonl", "B.jsonl", "config.json", ".hidden.jsonl", "below/README.md"):
        put(f"{root}/data/{name}", [name])
    put(f"{root}/data/a10.jsonl.gz", gzip.compress(jsonl(["a10"])))
    report = tokenize(input=f"{root}/data/")
    assert read_texts() == ["B.jsonl", "a10", "a9.jsonl"]
    assert "left out below/README.md, config.json" in report.warnings[0]


def test_patterns_and_lists_keep_their_order(root):
    for name in ("d [old]/1/b.jsonl", "d [old]/1/a.jsonl", "d [old]/2/x/c.jsonl", "d [old]/.git/e.jsonl", "f[1].jsonl"):
        put(f"{root}/{name}", [name[-7]])
    put(f"{root}/e/1/a.jsonl", ["a"])
    tokenize(input=[f"{root}/f[1].jsonl", f"{root}/d [old]/**/*.jsonl", f"{root}/e*/1/[a].jsonl"])
    assert read_texts() == ["]", "a", "b", "c", "a"]


def test_our_own_files_are_no_input_when_the_output_lies_among_it():
    put("data/a.jsonl", jsonl(["a"]) + b"oops\n")
    for location in ("data", "data", "data/*"):
        assert tokenize(input=location, output_prefix="data/c", max_malformed=1).rows.read == 2
    assert tokenize(input="data", output_prefix="data/neighbour", max_malformed=1).rows.read == 2


def test_a_work_folder_among_the_input_hides_none_of_it():
    put("data/wiki/a.jsonl", ["a"])
    for _ in range(2):
        assert tokenize(input="data/**", work_dir="data", output_prefix="out/wiki").rows.read == 1


def test_a_linked_folder_is_read_once_and_a_repeated_file_is_named():
    put("data/day1/a.jsonl", ["a"])
    os.symlink("day1", "data/latest")
    assert tokenize(input="data/**").rows.read == 1
    assert "more than once" in tokenize(input=["data/day1/a.jsonl", "data/latest/a.jsonl"]).warnings[0]


def test_a_stated_format_takes_every_file_of_a_folder():
    put("data/a.jsonl.000", ["a"]), put("data/a.jsonl.001", ["b"])
    assert tokenize(input="data", input_format="jsonl").rows.read == 2


def test_quotes_that_may_be_text_in_a_tab_separated_file_are_not_guessed_at():
    put("a.tsv", b'id\ttext\n1\t"Come\n2\there"\n')
    with pytest.raises(InputError, match=r"line 2: .* set input_format"):
        tokenize(input="a.tsv")
    tokenize(input="a.tsv", input_format="tsv")
    assert read_texts() == ['"Come', 'here"']
    tokenize(input="a.tsv", input_format="csv")
    assert read_texts() == ["Come\n2\there"]


def test_a_file_beside_its_compressed_copy_is_not_read_twice():
    put("data/a.jsonl", LINES), put("data/a.jsonl.gz", gzip.compress(LINES))
    with pytest.raises(InputError, match="two copies"):
        tokenize(input="data")


def test_a_broken_link_in_a_folder_is_not_passed_over():
    put("data/a.jsonl", LINES)
    os.symlink("gone", "data/b.jsonl")
    with pytest.raises(InputError, match=r"b\.jsonl: no such file"):
        tokenize(input="data")


@pytest.mark.parametrize("location", ["owner/dataset", "data/*.jsonl"])
def test_a_mistyped_path_is_an_error_and_no_download(location):
    with pytest.raises(InputError, match="Check the path"):
        tokenize(input=location)


def test_a_saved_dataset_is_read_in_order_without_its_cache_files():
    import datasets

    splits = {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list(RECORDS[:1])}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk("saved")["train"].map(lambda row: {"text": "cached"})
    for location in ("saved", "saved/train"):
        tokenize(input=location)
        assert read_texts() == TEXTS
    assert tokenize(input="saved", dataset_split="test").rows.read == 1
    with pytest.raises(InputError, match="one of: train, test"):
        tokenize(input="saved", dataset_split="valid")


def test_a_hub_dataset_is_read_with_its_values_unaltered():
    # `datasets` takes a local copy of a repository in place of the hub's.
    put("owner/corpus/data/train-0.jsonl", ["2024-05-01", "2024-05-02"])
    put("owner/corpus/data/test-0.jsonl", ["held out"])
    tokenize(input="hf://datasets/owner/corpus")
    assert read_texts() == ["2024-05-01", "2024-05-02"]
    tokenize(input="hf://owner/corpus", dataset_split="test")
    assert read_texts() == ["held out"]


@pytest.mark.parametrize("subset_mb", [64, 0.00001])
@pytest.mark.parametrize(
    "table",
    [b'id, "text"\n1, "a,\nb"\n2, c\n', b'ID,Text\n1,"a,\nb"\n2,c\n', b'id,text\n1,"a,\nb"\n2,c\n,\n,\n'],
    ids=["blanks", "capitals", "empty rows"],
)
def test_a_table_as_people_save_it_gives_the_same_texts(table, subset_mb):
    tokenize(input=put("in.csv", table), subset_mb=subset_mb)
    assert read_texts() == ["a,\nb", "c"]


def test_lines_above_the_header_are_named():
    with pytest.raises(InputError, match="its header is on line 3"):
        tokenize(input=put("in.csv", b"Report,\n\nid,text\n1,a\n"))
