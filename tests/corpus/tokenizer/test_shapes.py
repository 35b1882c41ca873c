"""Every shape that a fast engine takes gives the reference's ids. `--soak` sweeps all of Unicode, and not a sample."""

import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from feedmill.corpus.tokenizer import engines
from feedmill.corpus.tokenizer.shapes import PATTERNS, SENTENCEPIECE_STEPS, probe_texts
from support.corpus import folder_of, save_tokenizer, some_texts
from support.tokenizers import SHORT_HARD, code_points, encode, random_unicode, real_tokenizer, train

ALL_OF_UNICODE = [range(0x110000)]
SAMPLE_OF_UNICODE = [range(0x3400), range(0xA000, 0xAC00), range(0xF900, 0x12000), range(0, 0x110000, 257)]


@pytest.fixture
def check(monkeypatch, soak):
    monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)

    def same_ids(folder, engine, most_routed=0):
        right = Tokenizer.from_file(f"{folder}/tokenizer.json")
        texts = probe_texts([token.content for token in right.get_added_tokens_decoder().values()]) + SHORT_HARD
        texts += random_unicode(2000) + code_points(ALL_OF_UNICODE if soak else SAMPLE_OF_UNICODE)
        ids, report = encode(texts, tokenizer_model=folder, tokenizer_hf_no_include_special_tokens=True)
        assert (report.tokenizer.engine, report.tokenizer.why_not_fast) == (engine, None)
        assert report.tokenizer.routed_texts <= most_routed
        for text, own, encoding in zip(
            texts, ids, right.encode_batch_fast(texts, add_special_tokens=False), strict=True
        ):
            assert own == encoding.ids, text

    yield same_ids
    engines._loaded.clear()


@pytest.mark.parametrize("name", [*PATTERNS, "OLMo"])
def test_a_byte_level_shape(check, name):
    if name == "OLMo":
        tokenizer = train(PATTERNS["Llama 3"], behavior="removed")
    else:
        tokenizer = train(
            PATTERNS[name], normalizers.NFC() if "Qwen" in name else None, ignore_merges="Qwen" not in name
        )
    tokenizer.add_tokens([AddedToken("|||PHONE|||", normalized=True)])
    check(save_tokenizer("t", tokenizer), "fastokens")


@pytest.mark.parametrize("name", SENTENCEPIECE_STEPS)
def test_a_sentencepiece_shape(check, name):
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    first = ["<unk>", "<s>", "<|endoftext|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1200, special_tokens=first, limit_alphabet=200, show_progress=False)
    tokenizer.train_from_iterator([text[:300] for text in SHORT_HARD] + some_texts(200), trainer)
    pipeline = json.loads(tokenizer.to_str()) | SENTENCEPIECE_STEPS[name]
    check(save_tokenizer("t", pipeline | {"added_tokens": pipeline["added_tokens"][:3]}), "gigatoken")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "deepseek_v3", "gptoss", "llama2", "gemma3"])
@pytest.mark.slow
def test_a_real_tokenizer(check, name):
    check(real_tokenizer(name), "gigatoken" if name in ("llama2", "gemma3") else "fastokens")


def test_gpt_neox_whose_runs_of_blanks_are_added_tokens(check):
    folder = folder_of("EleutherAI/pythia-70m")
    assert json.loads(Path(folder, "tokenizer.json").read_bytes())["added_tokens"][-1]["content"].isspace()
    check(folder, "fastokens", most_routed=10)  # it lacks tokens for the first bytes of unassigned planes
