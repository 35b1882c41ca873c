import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, processors

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.reading.listing import glob
from feedmill.corpus.ragged import Ragged
from feedmill.corpus.tokenizer import engines
from feedmill.corpus.tokenizer.files import hash_files
from feedmill.corpus.tokenizer.resolve import resolve
from feedmill.corpus.tokenizer.shapes import PATTERNS, shape_objection
from support import cli
from support.corpus import (
    BERT,
    GPT2,
    SMOL,
    T5,
    XLMR,
    folder_of,
    ids_of,
    merge,
    read_documents,
    reference,
    save_tokenizer,
    some_texts,
    tokenize,
)
from support.files import put
from support.tokenizers import HARD, SHORT_HARD, encode, random_unicode, read_cases, train


@pytest.fixture(autouse=True)
def _fast_engine_at_any_size(monkeypatch):
    monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)
    engines._loaded.clear()


@pytest.mark.parametrize("name", [GPT2, SMOL, T5, BERT, XLMR])
def test_ids_equal_the_published_ones_and_the_reference(name):
    rows = [row for row in read_cases("expected_ids.jsonl") if row["tokenizer"] == name]
    noise = random_unicode(2000)
    ids, report = encode([HARD[row["id"]] for row in rows] + noise, tokenizer=name, workers=2)
    assert len(rows) > 100
    for row, got in zip(rows, ids, strict=False):
        digest = hashlib.sha256(np.array(got, "<u4").tobytes()).hexdigest()
        assert got == row["ids"] if "ids" in row else (len(got), digest) == (row["count"], row["sha256"]), row["id"]
    assert ids[len(rows) :] == [ids_of(text, name, special=True) for text in noise]
    assert report.tokenizer.engine == ("fastokens" if name in (GPT2, SMOL) else "tokenizers")


def test_a_text_on_which_the_fast_engine_panics_goes_to_the_reference():
    def panicky(texts):
        if "boom" in texts:
            raise BaseException("panic")
        return real(texts)

    resolved = resolve(folder_of(GPT2), work_folder=None)
    loaded = engines.build_engines(resolved.spec, resolved.files, wants_fast=True)
    real, loaded.fast._encode = loaded.fast._encode, panicky
    texts = ["a", "boom", "b", "c", "d", "boom"]
    ids, routed = loaded.fast.encode(texts, loaded.reference.encode)
    assert (ids.to_lists(), routed) == (list(map(ids_of, texts)), 2)


def test_a_stored_truncation_or_padding_is_not_applied():
    tokenizer = train(PATTERNS["Llama 3"], ignore_merges=True)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", tokenizer.token_to_id("<s>"))])
    right = [encoding.ids for encoding in tokenizer.encode_batch(SHORT_HARD)]
    tokenizer.enable_truncation(5), tokenizer.enable_padding(length=9)
    ids, report = encode(SHORT_HARD, tokenizer_model=save_tokenizer("t", tokenizer))
    assert (report.tokenizer.engine, report.tokenizer.fast_texts, ids) == ("fastokens", len(right), right)


def test_overlapping_added_tokens_go_to_the_reference():
    tokenizer = train(PATTERNS["Qwen2"])
    tokenizer.add_tokens([AddedToken("<x>y", normalized=True), AddedToken("<x>", normalized=False)])
    texts = ["plain", "<x><x>y", "plain again"]
    ids, report = encode(texts, tokenizer_model=save_tokenizer("overlap", tokenizer))
    assert ids == [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    assert report.tokenizer.routed_texts == 1


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("model", {"unk_token": "a"}),
        ("model", {"byte_fallback": True}),
        ("normalizer", {"type": "NFKC"}),
        ("pre_tokenizer", {"use_regex": False}),
    ],
)
def test_an_untested_shape_is_kept_from_the_fast_engine(part, change):
    pipeline = json.loads(reference().to_str())
    assert shape_objection(pipeline) is None
    assert shape_objection(pipeline | {part: (pipeline[part] or {}) | change})


def go_wrong_on(monkeypatch, marker):
    right = engines.FastEngine.encode

    def wrong(self, texts, reference):
        ids, routed = right(self, texts, reference)
        spoiled = [[1] if marker in text else each for text, each in zip(texts, ids.to_lists(), strict=True)]
        return Ragged.from_lists(spoiled), routed

    monkeypatch.setattr(engines.FastEngine, "encode", wrong)


def test_an_engine_that_fails_the_probe_is_not_used(monkeypatch):
    go_wrong_on(monkeypatch, "<|endoftext|>")
    ids, report = encode(["a", "b<|endoftext|>"])
    assert ids == [[64], [65, 50256]]
    assert report.tokenizer.engine == "tokenizers"
    assert "gives other ids" in report.warnings[0]


def test_a_mismatch_in_a_sample_redoes_every_subset_with_the_reference(monkeypatch, prefect):
    go_wrong_on(monkeypatch, "cursed")
    put("data/a.jsonl", ["fine", "cursed, and not sampled"]), put("data/b.jsonl", ["cursed and first"])
    words = ["input=data", "output_prefix=out/c", f"tokenizer_model={folder_of(GPT2)}", "check_share=0", "--json"]
    report = cli("tokenize", *words).json
    assert read_documents() == [[ids_of(text)] for text in ("fine", "cursed, and not sampled", "cursed and first")]
    assert "b.jsonl" in report["warnings"][0]
    assert "cursed and first" in report["warnings"][0]
    assert cli("tokenize", *words).json["subsets"] == {"total": 2, "reused": 2}


def test_the_check_share_decides_how_much_is_compared():
    assert encode(some_texts(400), check_share=1)[1].tokenizer.sampled_texts == 400
    assert 20 < encode(some_texts(400), check_share=0.1)[1].tokenizer.sampled_texts < 60
    assert encode(some_texts(400), engine="reference")[1].tokenizer.fast_texts == 0


def test_the_file_wins_over_transformers_with_a_notice():
    ids, report = encode(["  1"], tokenizer=SMOL)
    assert ids == [[256, 33]]
    assert re.search(r"it gives the ids \[.*where the files give.*tokenizer_source=transformers", report.warnings[0])
    assert encode(["  1"], tokenizer=SMOL, tokenizer_source="file")[1].warnings == []
    assert encode(["  1"], tokenizer=SMOL, tokenizer_source="transformers")[0] == [[216, 216, 33]]


def test_a_unigram_tokenizer_gives_each_sources_own_ids():
    assert encode(["-------"], tokenizer=T5)[0] == [[3, 14817, 14817, 18, 1]]
    assert encode(["-------"], tokenizer=T5, tokenizer_source="transformers")[0] == [[3, 18, 14817, 14817, 1]]


def test_what_only_the_configuration_holds_is_applied():
    added = {"50257": {"content": "<extra>", "special": True, "normalized": False}}
    folder = save_tokenizer("t", reference(), bos_token="<|endoftext|>", add_bos_token=True, added_tokens_decoder=added)
    assert encode(["a<extra>"], tokenizer_model=folder)[0] == [[50256, 64, 50257]]


def test_a_tokenizer_without_tokenizer_json_is_built_by_transformers(root):
    for name in ("vocab.json", "merges.txt", "config.json"):
        put(f"{root}/old/{name}", Path(folder_of(GPT2), name).read_bytes())
    assert encode(["Hello there"], tokenizer_model=f"{root}/old")[0] == [ids_of("Hello there")]


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path):
    shutil.copytree(folder_of(GPT2), "own", ignore=shutil.ignore_patterns("config.json"))
    Path("own/shout.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\n"
        "from transformers import GPT2Tokenizer\n"
        "class Shout(GPT2Tokenizer):\n"
        "    def __call__(self, text, **options):\n"
        "        return super().__call__(text.upper(), **options)\n"
    )
    config = {"tokenizer_class": "Shout", "auto_map": {"AutoTokenizer": [None, "shout.Shout"]}}
    Path("own/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="set trust_remote_code=true"):
        encode(["a"], tokenizer_model="own")
    assert not Path("ran").exists()
    assert encode(["a"], tokenizer_model="own", trust_remote_code=True)[0] == [ids_of("A")]


def test_a_folder_without_a_vocabulary_is_refused():
    put("half/config.json", Path(folder_of(GPT2), "config.json").read_bytes())
    with pytest.raises(ConfigError, match="cannot be loaded"):
        encode(["a"], tokenizer_model="half")


def test_only_the_tokenizers_own_files_reach_the_work_folder(root):
    shutil.copytree(folder_of(T5), "t5")
    strangers = {
        put(f"t5/{name}", b"{}").removeprefix("t5/") for name in ("service-account.json", "notes.txt", "train.py")
    }
    put(f"{root}/out/.feedmill/c/tokenizer/{'0' * 32}/service-account.json", b"{}")  # as an earlier release left it
    put("in.jsonl", ["Hello there"])
    report = tokenize(tokenizer_model="t5", tokenizer_source="transformers", output_prefix=f"{root}/out/c")
    copied = {storage.name(file.uri) for file in glob(f"{root}/out/.feedmill/c/tokenizer/**")}
    assert (report.tokenizer.engine, "tokenizer_config.json" in copied, copied & strangers) == (
        "transformers",
        True,
        set(),
    )
    assert read_documents(f"{root}/out/c_text_document") == [[ids_of("Hello there", T5, special=True)]]


def test_the_reference_checks_only_the_start_of_a_huge_first_text(monkeypatch):
    """It would need about 100 bytes for each token."""
    lengths, encode_parts = [], engines.PipelineReference._encode
    monkeypatch.setattr(
        engines.PipelineReference,
        "_encode",
        lambda self, texts: lengths.extend(map(len, texts)) or encode_parts(self, texts),
    )
    put("in.jsonl", ["word " * 10**6])
    report = tokenize()
    assert (report.tokenizer.sampled_texts, report.datasets[0].tokens) == (1, 10**6 + 1)
    assert 10**5 < max(lengths) < 2 * 10**6


def test_a_large_run_checks_a_smaller_share_and_still_every_file(monkeypatch):
    monkeypatch.setattr("feedmill.corpus.plan.CHECKED_MB", 1e-9)
    monkeypatch.setattr("feedmill.corpus.plan.MOST_FIRST_TEXTS_CHECKED", 2)
    for number in range(5):
        put(f"data/{number}.jsonl", ["long " * 500, *some_texts(1000, number)])
    assert tokenize(input="data").tokenizer.sampled_texts == 5


def sentencepiece_folder(**config):
    import sentencepiece

    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    Path("pieces").mkdir()
    with open("pieces/tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(some_texts(500) + ["a   b    c"] * 50),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            allow_whitespace_only_pieces=True,
            **options,
        )
    if config:
        put("pieces/tokenizer_config.json", json.dumps(config).encode())
    return sentencepiece.SentencePieceProcessor(model_file="pieces/tokenizer.model")


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}], ids=str)
def test_a_folder_with_only_tokenizer_model_gives_the_ids_of_sentencepiece(config):
    pieces, texts = sentencepiece_folder(**config), [" a  b", *some_texts(50, seed=3), *random_unicode(300)]
    ids, report = encode(texts, tokenizer_model="pieces", append_eod=True)
    assert (ids, report.tokenizer.engine) == (pieces.encode(texts, add_bos=bool(config), add_eos=True), "gigatoken")


def test_a_tokenizer_model_of_another_kind_is_named_as_such():
    put("ranks/tokenizer.model", b"IQ== 0\nIg== 1\n")
    with pytest.raises(ConfigError, match=r"tokenizer\.model is no SentencePiece model"):
        encode(["a"], tokenizer_model="ranks")


def test_outputs_from_before_and_after_a_tokenizer_got_a_fast_engine_merge():
    folder = save_tokenizer("t", train(PATTERNS["Tekken"]))
    reports = [tokenize(input=put(f"{n}.jsonl", [n]), tokenizer_model=folder, output_prefix=f"out/{n}") for n in "cd"]
    as_released = hash_files({"pipeline.json": Path(folder, "tokenizer.json").read_bytes()})
    manifest = json.loads(Path("out/c.manifest.json").read_text())
    manifest["tokenizer"] = {"name": folder, "fingerprint": as_released}
    Path("out/c.manifest.json").write_text(json.dumps(manifest))
    assert merge(input="out", output_prefix="all/c").tokenizer["fingerprint"] == reports[1].tokenizer.fingerprint
