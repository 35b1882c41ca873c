import json
import os
import shutil
from pathlib import Path

import pytest

from support import cli
from support.corpus import GPT2, folder_of, index_bytes, tokenize, write_dataset
from support.files import put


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


def test_inspect_decodes_with_the_runs_own_copy_of_a_tokenizer_that_is_gone():
    put("in.jsonl", ["one two"])
    tokenize(tokenizer_model=shutil.copytree(folder_of(GPT2), "./model"), work_dir="work")
    shutil.rmtree("model")
    assert "  | one two" in cli("inspect", "out/c").out.splitlines()
    shutil.rmtree("work")
    assert "samples are shown as ids" in cli("inspect", "out/c").err


def test_verify_says_that_a_copied_blend_names_the_old_folder():
    put("in.jsonl", ["one two"])
    tokenize(sources=[{"name": "a", "input": "in.jsonl"}])
    shutil.copytree("out", "copy")
    assert cli("verify", "out/c").err == ""
    assert f"sends a trainer to {os.path.abspath('out')}" in cli("verify", "copy/c").err


def test_inspect_shows_ids_until_it_is_given_a_tokenizer():
    write_dataset("theirs", [[[15496, 995]]], code=8)
    assert "15496 995" in cli("inspect", "theirs").out
    assert "| Hello world" in cli("inspect", "theirs", "--tokenizer", folder_of(GPT2)).out


SFT = {"handler_name": "AlpacaStyleInstructionHandler", "prompt_type": "default"}
ROWS = [
    {"instruction": "Hi", "output": "Hello"},
    {"instruction": "Bye", "output": None},
    {"instruction": "A", "output": "B"},
]


def test_preview_marks_trained_tokens_names_drops_and_writes_nothing():
    put("in.jsonl", ROWS)
    settings = SFT | {"input": "in.jsonl", "output_prefix": "out/c", "tokenizer_model": folder_of(GPT2)}
    put("c.yaml", json.dumps(settings).encode())
    assert cli("preview", "c.yaml", "--rows", "2").out.splitlines() == [
        "--- in.jsonl, line 1",
        "  input_ids: 8 tokens, 2 ⟦trained⟧",
        "  | Human: Hi",
        "  | Assistant:⟦Hello<|endoftext|>⟧",
        '--- in.jsonl, line 2: dropped as no_answer (field "output" is null or empty)',
        "--- 2 rows: 1 kept, 1 dropped.",
    ]
    assert sorted(os.listdir()) == ["c.yaml", "in.jsonl"]


def test_inspect_marks_trained_tokens_with_the_templates_new_ids():
    put("in.jsonl", ROWS)
    tokenize(**SFT | {"prompt_type": "qwen", "allow_new_tokens": True})
    assert "  | ⟦Hello<|im_end|>⟧" in cli("inspect", "out/c").out.splitlines()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[[-100, 2]], [[-100]]], None),
        ([[[7, 7, 7]], [[7]]], None),  # bare answers, as beside RL prompts
        ([[[-100, 2]]], "has 1 sequences"),
        ([[[-100, 2]], [[-100, 3]]], "Sequence 1 has another length"),
        ([[[-100, 2]], [], [[-100]]], "do not have the same documents"),
    ],
)
def test_verify_checks_that_keys_line_up(labels, message):
    write_dataset("p_packed_input_ids_document", [[[1, 2]], [[3]]])
    write_dataset("p_packed_labels_document", labels)
    outcome = cli("verify", "p")
    assert outcome.status == bool(message)
    assert (message or "OK") in outcome.out


def test_verify_against_shows_the_first_sample_that_differs_decoded():
    put("in.jsonl", ROWS)
    tokenize(**SFT), tokenize(**SFT, output_prefix="old/other")
    os.remove("old/other.manifest.json")
    assert cli("verify", "out/c", "--against", "old/other").status == 0
    put("in.jsonl", [*ROWS[:2], {"instruction": "A", "output": "C"}])
    tokenize(**SFT)
    outcome = cli("verify", "out/c", "--against", "old/other")
    assert outcome.status == 1
    assert "input_ids_document: sequence 1 is the first that differs, at token 6." in outcome.out
    assert "Assistant:C<|endoftext|>" in outcome.out
    assert "Assistant:B<|endoftext|>" in outcome.out
    assert "attention_mask" not in outcome.out


@pytest.mark.parametrize(
    ("documents", "code", "message"),
    [
        ([[[1], [2, 3]]], 4, "sequence 0 is the first that differs, at token 1"),
        ([[[1, 2]]], 4, "it has 1 sequences, not 2"),
        ([[[1, 2]], [[3]]], 4, "other documents"),
        ([[[1, 2], [3]]], 8, "stored as uint16"),
    ],
)
def test_verify_against_finds_every_kind_of_difference(documents, code, message):
    write_dataset("old", [[[1, 2], [3]]]), write_dataset("new", documents, code)
    outcome = cli("verify", "new", "--against", "old")
    assert (outcome.status, message in outcome.out) == (1, True)


def test_preview_warns_of_what_would_fail_a_run():
    put("in.jsonl", [ROWS[0], {"instruction": "A", "output": {}}])
    keys = SFT | {
        "input": "in.jsonl",
        "output_prefix": "c",
        "tokenizer_model": folder_of(GPT2),
        "map_keys.query": "ctx",
    }
    warnings = cli("preview", *(f"{key}={value}" for key, value in keys.items())).err
    assert 'None of these rows has the field "ctx"' in warnings
    assert "A run fails on a malformed row" in warnings
