import io
import os
import shutil

import numpy as np
import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.corpus.megatron.indexed import Index, IndexBuilder
from support import settle
from support.corpus import SMOL, dataset_files, index_bytes, merge, read_documents, read_texts, tokenize, write_dataset
from support.files import put

A, B = [[[1, 2, 3]], [], [[4], []]], [[], [[5, 6]]]


def test_a_folder_pattern_or_list_is_joined_in_order(root, monkeypatch):
    monkeypatch.setattr("feedmill.corpus.megatron.indexed.BLOCK_ITEMS", 2)
    write_dataset(f"{root}/in/a9", A), write_dataset(f"{root}/in/a10", B), write_dataset(f"{root}/in/none", [])
    for where, documents in {
        ("in",): B + A,
        ("in/a*",): B + A,
        ("in/a*.bin",): B + A,
        ("in/a9", "in/a10.idx", "in/a9"): A + B + A,
    }.items():
        report = merge(input=[f"{root}/{each}" for each in where], output_prefix=f"{root}/out/all")
        assert read_documents(f"{root}/out/all") == documents
        assert report.rows.written == len(documents)


def test_offsets_pass_two_gigabytes():
    with IndexBuilder("<u2") as builder, storage.create(os.path.abspath("big.idx")) as writer:
        for _ in range(3):
            builder.add_index(Index(io.BytesIO(index_bytes([2**29], [1], code=8)), "part"))
        builder.write_to(writer)
    assert np.fromfile("big.idx", "<i8", 3, offset=34 + 12).tolist() == [0, 2**30, 2**31]


def test_multimodal_modes_are_carried_over():
    write_dataset("in/a", A, modes=b"\0\1\0"), write_dataset("in/b", B, modes=b"\1")
    merge(input="in")
    assert dataset_files()["all.idx"] == index_bytes([3, 1, 0, 2], [1, 0, 2, 0, 1], modes=b"\0\1\0\1")


def test_merging_twice_into_the_input_folder_leaves_its_own_output_out():
    write_dataset("in/a_key", A), write_dataset("in/b_key", B)
    settle()
    merge(input="in", output_prefix="in/all", merge_group_keys=["key"])
    report = merge(input="in", output_prefix="in/all", merge_group_keys=["key"])
    assert read_documents("in/all_key") == A + B
    assert report.subsets.reused == 2
    assert report.groups == {"all_key": [os.path.abspath("in/a_key"), os.path.abspath("in/b_key")]}
    write_dataset("in/b_key", [[[7, 7]], []])
    merge(input="in", output_prefix="in/all", merge_group_keys=["key"])
    assert read_documents("in/all_key") == [*A, [[7, 7]], []]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.truncate("in/b.bin", 4), r"b\.bin has 4 bytes, but its index calls for 8"),
        (lambda: os.truncate("in/b.idx", 40), r"b\.idx is damaged"),
        (lambda: os.remove("in/b.idx"), r"b\.idx is missing"),
        (lambda: os.remove("in/b.bin"), r"b\.bin is missing"),
        (lambda: write_dataset("in/b", B, code=8), "a is int32, but .*b is uint16"),
        (lambda: write_dataset("in/b", B, modes=b"\1"), "b is multimodal"),
    ],
)
def test_a_damaged_or_different_input_is_refused_by_name(harm, message):
    write_dataset("in/a", A), write_dataset("in/b", B)
    harm()
    with pytest.raises(InputError, match=message):
        merge(input="in")
    assert dataset_files() == {}


def test_a_key_that_matches_nothing_is_refused():
    write_dataset("in/a_labels", A)
    with pytest.raises(ConfigError, match='No dataset has "ids"'):
        merge(input="in", merge_group_keys=["labels", "ids"])


def test_an_input_is_never_replaced():
    write_dataset("in/a", A), write_dataset("in/b", B)
    with pytest.raises(ConfigError, match="is an input"):
        merge(input="in", output_prefix="in/a")
    merge(input="in")
    with pytest.raises(ConfigError, match="is an input"):
        merge(input=["out/all", "in/b"])
    assert (read_documents("in/a"), read_documents("out/all")) == (A, A + B)


def test_datasets_of_different_tokenizers_are_not_merged():
    put("in.jsonl", ["a"])
    tokenize(output_prefix="in/a"), tokenize(output_prefix="in/b")
    merge(input="in")
    assert read_texts("out/all") == ["a", "a"]
    tokenize(output_prefix="in/b", tokenizer=SMOL)
    with pytest.raises(InputError, match="different tokenizers"):
        merge(input="in")
    with pytest.raises(ConfigError, match="holds the output of feedmill tokenize"):
        merge(input="in/b_text_document", output_prefix="in/a")


def test_keys_from_different_parts_are_not_merged():
    for name in ("a_packed_input_ids", "b_packed_input_ids", "b_packed_labels"):
        write_dataset(f"in/{name}_document", A)
    with pytest.raises(InputError, match='in/a has no dataset for "labels"'):
        merge(input="in", merge_group_keys=["input_ids", "labels"])
    assert "b_packed_labels_document" in merge(input="in", merge_group_keys=["input_ids"]).warnings[0]


def test_an_input_that_differs_from_its_manifest_is_refused():
    put("in.jsonl", ["a"])
    tokenize(output_prefix="in/a")
    put("in/a_text_document.bin", bytes(2))
    with pytest.raises(InputError, match="no longer has the hash in its manifest"):
        merge(input="in")


def test_an_earlier_merge_among_the_parts_is_neither_doubled_nor_lost():
    write_dataset("in/a", A)
    merge(input="in", output_prefix="in/all")
    with pytest.raises(ConfigError, match="would count twice"):
        merge(input="in", output_prefix="in/again")
    os.remove("in/a.bin"), os.remove("in/a.idx"), write_dataset("in/b", B)
    with pytest.raises(ConfigError, match="holds the only copy"):
        merge(input="in", output_prefix="in/all")
    merge(input="in")
    assert read_documents("out/all") == A + B


def rename_dataset(old, new, how=os.rename):
    for suffix in (".bin", ".idx"):
        how(os.path.abspath(old + suffix), new + suffix)


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.rename("in", "new"),
        lambda: shutil.copytree("in", "new"),
        lambda: os.symlink("in", "new"),
        lambda: (os.rename("in", "new"), write_dataset("new/a", A + A), write_dataset("new/b", B + B)),
        lambda: (os.rename("in", "new"), rename_dataset("new/a", "new/x"), rename_dataset("new/b", "new/y")),
        lambda: (os.rename("in", "new"), rename_dataset("new/all", "new/z")),
        lambda: (os.mkdir("new"), [rename_dataset(f"in/{name}", f"new/{name}2", os.symlink) for name in ("a", "all")]),
    ],
    ids=["moved", "copied", "linked", "moved and rebuilt", "parts renamed", "merge renamed", "files linked"],
)
def test_a_merge_beside_its_parts_is_refused_wherever_they_have_gone(change):
    write_dataset("in/a", A), write_dataset("in/b", B), merge(input="in", output_prefix="in/all")
    change()
    with pytest.raises(ConfigError, match="would count twice"):
        merge(input="new")


def test_a_merge_of_merges_knows_their_parts():
    write_dataset("in/a", A), write_dataset("more/b", B), merge(input=["in/a", "more/b"], output_prefix="gone/ab")
    merge(input=["gone/ab", "more/b"], output_prefix="in/all"), shutil.rmtree("gone")
    with pytest.raises(ConfigError, match="would count twice"):
        merge(input="in")


def test_daily_merges_of_one_path_can_be_merged():
    for day, documents in enumerate([A, B]):
        write_dataset("today/a", documents), merge(input="today", output_prefix=f"days/{day}")
    merge(input="days")
    assert read_documents("out/all") == A + B


def test_a_link_does_not_let_a_merge_replace_its_input():
    write_dataset("out/new", A), merge(input="out/new"), os.symlink("out", "current")
    with pytest.raises(ConfigError, match="is an input"):
        merge(input=["current/all", "current/new"])
    merge(input="current")
    assert read_documents("out/all") == A


def test_a_moved_folder_is_merged_again_without_its_own_output():
    write_dataset("in/a", A), merge(input="in", output_prefix="in/merged/all"), os.rename("in", "new")
    write_dataset("new/b", B), merge(input="new", output_prefix="new/merged/all")
    assert read_documents("new/merged/all") == A + B


def test_datasets_in_subfolders_are_not_left_out():
    write_dataset("in/1/a", A), write_dataset("in/2/b", B), write_dataset("in/_temporary/b", B)
    put("in/model/training_args.bin", b""), merge(input="in")
    assert read_documents("out/all") == A + B
    write_dataset("in/c", A)
    with pytest.raises(InputError, match=r"in/\*\*"):
        merge(input="in")
    with pytest.raises(ConfigError, match="would count twice"):
        merge(input=["in/**", "in/1"])
    with pytest.raises(ConfigError, match="No key of merge_group_keys matches c"):
        merge(input=["in/1/a", "in/c"], merge_group_keys="a")


def test_the_parts_of_a_previous_blend_are_not_merged():
    for text in "ab":
        put("in.jsonl", [text]), tokenize(output_prefix="in/c", merge=False)
    merge(input="in/c_parts")
    assert read_texts("out/all") == ["b"]
    tokenize(input=["in.jsonl"] * 2, output_prefix="in/c", merge=False, part_mb=0.00001)
    with pytest.raises(ConfigError, match="more than once in its blend"):
        merge(input="in/c_parts")
