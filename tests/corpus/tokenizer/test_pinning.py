"""A hub name must not come to mean other ids in silence."""

import shutil
from pathlib import Path

import pytest

from feedmill.core.errors import ConfigError
from support.corpus import GPT2, folder_of, read_documents, small_tokenizer, tokenize
from support.files import put

FIRST, SECOND, THIRD = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def hub(monkeypatch):
    """Its second commit changes no file of the tokenizer, and its third does."""
    branches = {None: FIRST}
    for commit, folder in ((FIRST, small_tokenizer()), (SECOND, small_tokenizer()), (THIRD, folder_of(GPT2))):
        shutil.copytree(folder, f"hub/{commit}")
    put(f"hub/{SECOND}/generation_config.json", b"{}"), put("in.jsonl", ["Hello"])

    def download(name, revision, **_):
        return str(Path("hub", branches.get(revision, revision)).absolute())

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return branches


@pytest.mark.parametrize("remembered_by", ["manifest", "work folder"])
def test_a_changed_tokenizer_is_refused_until_a_commit_is_named(hub, remembered_by):
    def run(name, night):
        if remembered_by == "manifest":
            shutil.rmtree("work", ignore_errors=True)
        folder = night if remembered_by == "work folder" else "out"
        return tokenize(tokenizer_model=name, output_prefix=f"{folder}/c", work_dir="work").tokenizer.commit

    assert run("team/model", 1) == FIRST
    hub[None] = SECOND
    assert run("team/model", 2) == SECOND
    hub[None] = THIRD
    last = FIRST if remembered_by == "manifest" else SECOND  # an unchanged output keeps its manifest
    with pytest.raises(ConfigError, match=f"same ids, name it team/model@{last}.*team/model@{THIRD}"):
        run("team/model", 3)
    assert run(f"team/model@{SECOND}", 4) == SECOND
    assert (run(f"team/model@{THIRD}", 5), run("team/model", 6)) == (THIRD, THIRD)
    assert read_documents(f"{'out' if remembered_by == 'manifest' else 6}/c_text_document") == [[[15496]]]


def test_a_real_hub_gives_the_commit_and_takes_it():
    put("in.jsonl", ["Hello"])
    commit = tokenize(tokenizer_model=GPT2).tokenizer.commit
    assert commit == Path(folder_of(GPT2)).name
    assert tokenize(tokenizer_model=f"{GPT2}@{commit}").subsets.reused == 1
