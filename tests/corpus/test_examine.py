import os
from pathlib import Path

import pytest

from support import cli
from support.corpus import GPT2, folder_of, index_bytes, put, tokenize, write_dataset


@pytest.mark.parametrize(
    "path", ["out", "out/c", "out/c.manifest.json", "out/c_text_document", "out/c_text_document.bin"]
)
def test_verify_names_a_truncated_bin_however_it_is_addressed(path):
    put("in.jsonl", ["one two", "three"])
    tokenize()
    assert cli("verify", path).out == "OK: 1 dataset whole, 2 files as the manifest says.\n"
    os.truncate("out/c_text_document.bin", 4)
    outcome = cli("verify", path)
    assert outcome.status == 1
    assert "c_text_document.bin has 4 bytes" in outcome.out


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: put("out/c_text_document.bin", bytes(2)), "SHA-256 differs"),
        (lambda: os.remove("out/c_text_document.idx"), "c_text_document.idx is missing"),
        (lambda: put("out/c.manifest.json", b"{"), "c.manifest.json is damaged"),
        (lambda: put("out/c.journal.json", b"{}"), "half published"),
    ],
)
def test_verify_checks_the_manifest_against_the_files(harm, message):
    put("in.jsonl", ["a"])
    tokenize()
    harm()
    for path in ("out", "out/c"):
        outcome = cli("verify", path, "--json")
        assert outcome.status == 1
        assert message in " ".join(outcome.json["problems"])


@pytest.mark.parametrize("offset", [0, 9, 17, 25, 33, 37, 42, 50, 58, 74])
def test_verify_finds_damage_in_every_part_of_a_foreign_index(offset):
    write_dataset("theirs", [[[1, 2]], [[3]]])
    assert cli("verify", "theirs").status == 0
    index = bytearray(index_bytes([2, 1], [1, 1]))
    index[offset] ^= 0xF0
    put("theirs.idx", bytes(index))
    assert cli("verify", "theirs").status == 1


def test_a_path_with_nothing_at_it_is_never_called_whole():
    Path("empty").mkdir()
    assert [cli("verify", path).status for path in ("empty", "absent")] == [2, 2]


def test_a_manifest_of_a_later_release_is_refused_by_name():
    put("out/c.manifest.json", b'{"format_version": 99}')
    assert "format version 99" in cli("verify", "out/c").err


def test_inspect_counts_and_decodes_with_the_manifests_tokenizer(root):
    put("in.jsonl", ["one two three", "", "\x1b[31m", "four"])
    tokenize(output_prefix=f"{root}/c")
    (dataset,) = cli("inspect", f"{root}/c", "--json").json["datasets"]
    assert [dataset[key] for key in ("documents", "empty_documents", "sequences", "tokens")] == [4, 1, 3, 8]
    assert dataset["lengths"] == {"min": 1, "p50": 3, "p90": 4, "p99": 4, "max": 4, "mean": 2.7}
    assert dataset["histogram"] == {"1": 1, "2-3": 1, "4-7": 1}
    assert [sample["text"] for sample in dataset["samples"]] == ["one two three", "\x1b[31m", "four"]
    assert "\x1b" not in cli("inspect", f"{root}/c").out


def test_inspect_shows_ids_until_it_is_given_a_tokenizer():
    write_dataset("theirs", [[[15496, 995]]], code=8)
    assert "15496 995" in cli("inspect", "theirs").out
    assert "| Hello world" in cli("inspect", "theirs", "--tokenizer", folder_of(GPT2)).out
