"""A dataset is not changed beside a trainer's cached sample indices."""

import json

import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from support.corpus import merge, read_documents, read_texts, tokenize, write_dataset
from support.files import put

DESCRIPTION = json.dumps({"class": "GPTDataset", "dataset_path": "/mnt/c_text_document"}).encode()
CACHES = {
    "c_text_document/cache/GPTDataset_indices/0a-GPTDataset-train-sample_index.npy": "c_text_document/cache/",
    "c_text_document_train_indexmap_100ns_8sl_1234s_doc_idx.npy": "1234s_doc_idx.npy",
    "c_train_indexmap_50ns_1234s_shuffle_decoder_packed_idx.npy": "decoder_packed_idx.npy",
    "cache/0a-GPTDataset-train-description.txt": r"cache/0a-GPTDataset-train-\*",
}


@pytest.mark.parametrize("path", CACHES)
def test_a_change_is_refused_on_every_run_until_the_cache_is_deleted(root, path):
    prefix = f"{root}/out/c"
    put("in.jsonl", ["a"]), tokenize(output_prefix=prefix), put(f"{root}/out/{path}", DESCRIPTION)
    assert tokenize(output_prefix=prefix, force=True).warnings == []
    put("in.jsonl", ["b"])
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"Delete .*{CACHES[path]}"):
            tokenize(output_prefix=prefix)
    assert read_texts(f"{prefix}_text_document") == ["a"]
    storage.remove(f"{root}/out/{path}")
    assert tokenize(output_prefix=prefix).subsets.reused == 1


def test_the_caches_of_other_datasets_do_not_matter():
    put("out/c_web_train_indexmap_50ns_1234s_idx.npy", b""), put("out/d_text_document/cache/a.npy", b"")
    put("out/cache/0a-description.txt", DESCRIPTION.replace(b"/c_", b"/abc_"))
    for text in "ab":
        put("in.jsonl", [text]), tokenize()
    assert read_texts() == ["b"]


def test_a_merge_is_refused_too():
    write_dataset("in/a", [[[1]]]), merge(input="in"), put("out/all/cache/GPTDataset_indices/a.npy", b"")
    write_dataset("in/b", [[[2]]])
    with pytest.raises(ConfigError, match=r"Delete .*out/all/cache/"):
        merge(input="in")
    assert read_documents("out/all") == [[[1]]]
