"""The token that ends documents, and special tokens in a document's own text."""

import pytest
from tokenizers import processors

from feedmill.core.errors import ConfigError
from feedmill.corpus.tokenizer.shapes import PATTERNS
from support.corpus import EOS, SMOL, T5, folder_of, reference, save_tokenizer
from support.tokenizers import encode, real_tokenizer, train


@pytest.fixture(params=["auto", "reference"])
def engine(request, monkeypatch):
    monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)
    return request.param


def test_an_instruct_models_eos_is_questioned_until_eod_token_chooses():
    settings = {"tokenizer_model": folder_of(SMOL), "append_eod": True, "tokenizer_source": "file"}
    ids, report = encode(["a"], **settings)
    assert (ids[0][-1], "usually ends with <|endoftext|>" in report.warnings[0]) == (2, True)
    assert "Documents end with <|im_end|> (2)." in report.summarize().lines[1]
    ids, report = encode(["a"], eod_token="<|endoftext|>", **settings)
    assert (ids[0][-1], report.warnings, report.tokenizer.eod) == (0, [], ("<|endoftext|>", 0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eod_token": "<endoftext>", "append_eod": True}, r"no special token of .* Did you mean <\|endoftext"),
        ({"eod_token": "<|endoftext|>"}, "append_eod=true"),
        ({"control_tokens": "text", "handler_name": "ChatHandler"}, "is for plain text"),
        ({"control_tokens": "text", "tokenizer": T5}, "no way to write </s> as plain text"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        encode(["a"], **settings)


def test_a_special_tokens_text_is_counted_or_spelled_out(engine):
    texts = ["plain", "one <|endoftext|> and <|endoftext|>", "<|endoftext|>"]
    ids, report = encode(texts, engine=engine, append_eod=True)
    assert ([each.count(EOS) for each in ids], report.counts) == ([1, 3, 2], {"documents_with_control_token": 2})
    ids, report = encode(texts, engine=engine, append_eod=True, control_tokens="text", check_share=1)
    assert ([each.count(EOS) for each in ids], report.counts, report.warnings) == ([1, 1, 1], {}, [])
    assert [reference().decode(each[:-1]) for each in ids] == texts


def test_bos_twice_is_a_warning(engine):
    tokenizer = train(PATTERNS["Llama 3"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", tokenizer.token_to_id("<s>"))])
    settings = {"tokenizer_model": save_tokenizer("t", tokenizer), "engine": engine}
    report = encode(texts := ["a", "<s>b", "c<s>", ""], **settings)[1]
    assert report.counts == {"documents_with_bos_twice": 1, "documents_with_control_token": 2}
    assert "1 document got BOS twice" in report.warnings[0]
    assert encode(texts, tokenizer_hf_no_include_special_tokens=True, **settings)[1].warnings == []


def test_sentencepiece_spells_out_special_tokens_too(engine):
    settings = {"tokenizer_model": real_tokenizer("llama2"), "tokenizer_source": "file", "engine": engine}
    ids, report = encode(["a <s>b</s>"], control_tokens="text", **settings)
    assert (ids[0][0], {1, 2} & set(ids[0][1:]), report.warnings) == (1, set(), [])


def test_the_warning_says_that_transformers_would_leave_out_bos():
    warning = encode(["a"], tokenizer_model=real_tokenizer("deepseek_v3"))[1].warnings[0]
    assert "before each text it puts nothing, where the files put <｜begin▁of▁sentence｜>" in warning


def test_further_special_tokens_get_new_ids_only_if_allowed(engine):
    with pytest.raises(ConfigError, match="allow_new_tokens"):
        encode(["a<sep>"], tokenizer_special_tokens="<sep>")
    ids, _ = encode(["a<sep>"], tokenizer_special_tokens="<sep>", allow_new_tokens=True, engine=engine)
    assert ids == [[64, EOS + 1]]
