import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from feedmill.core.errors import ConfigError, InputError
from feedmill.corpus.handlers import sentences
from support.corpus import BERT, EOS, T5, ids_of, read_documents, read_rejects, read_texts, save_tokenizer, tokenize
from support.files import put

GENERAL = "GeneralPretrainHandler"


def test_megatron_makes_a_list_of_texts_one_document_and_skips_those_without_ids():
    put("in.jsonl", [{"text": ["One.", "", "Two."]}, {"text": []}, ""])
    report = tokenize(append_eod=True)
    assert read_documents() == [[ids_of("One."), [*ids_of("Two."), EOS]], [], []]
    assert (report.rows.written, report.counts) == (3, {"empty_documents": 2})


def test_special_tokens_can_be_left_out_and_eod_falls_back_on_sep():
    put("in.jsonl", ["hello"])
    tokenize(tokenizer=BERT, append_eod=True)
    assert read_documents() == [[[101, 7592, 102, 102]]]
    tokenize(tokenizer=BERT, append_eod=True, tokenizer_hf_no_include_special_tokens=True)
    assert read_documents() == [[[7592, 102]]]


def test_general_handler_drops_empty_text_and_leaves_an_empty_document_for_a_long_one():
    put("in.jsonl", ["a", "", "a b", "b"])
    report = tokenize(handler_name=GENERAL, append_eod=True, seq_length=3)
    assert read_documents() == [[[64, EOS]], [], [[65, EOS]]]
    assert report.rows.model_dump() == {"read": 4, "written": 2, "dropped": {"empty_text": 1, "too_long": 1}}
    assert [(entry["line"], entry["reason"]) for entry in read_rejects()] == [(2, "empty_text"), (3, "too_long")]


def test_general_handler_ends_a_text_without_ids_and_appends_eod_after_eos():
    put("in.jsonl", [" "])
    tokenize(tokenizer=T5, handler_name=GENERAL, append_eod=True)
    assert read_documents() == [[[1, 1]]]


def test_general_handler_skips_an_empty_field_only_in_its_own_dataset():
    put("in.jsonl", [{"text": "a", "title": ""}, {"text": "b", "title": "c"}])
    report = tokenize(handler_name=GENERAL, json_keys=["text", "title"])
    assert (read_texts(), read_texts("out/c_title_document")) == (["a", "b"], ["c"])
    assert report.counts == {"empty_fields": 1}


def test_partitions_keep_the_order_and_write_nothing_beside_the_input():
    put("data/in.jsonl", list("abcde"))
    tokenize(input="data/in.jsonl", partitions=2)
    assert read_texts() == list("abcde")
    assert os.listdir("data") == ["in.jsonl"]


def test_an_id_past_uint16_gives_int32_however_small_the_vocabulary():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 70000, "?": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = save_tokenizer("sparse", tokenizer)
    put("in.jsonl", ["a b"])
    assert tokenize(tokenizer_model=folder).datasets[0].dtype == "int32"
    assert read_documents() == [[[0, 70000]]]
    with pytest.raises(ConfigError, match="append_eod needs an EOS token"):
        tokenize(tokenizer_model=folder, append_eod=True)


def test_a_dataset_without_any_token_is_refused():
    put("in.jsonl", ["", ""])
    with pytest.raises(InputError, match="would hold no token"):
        tokenize()
    assert not list(Path("out").glob("c*"))


@pytest.fixture
def punkt(tmp_path, monkeypatch):
    """A Punkt model that knows one abbreviation."""
    folder = tmp_path / "nltk_data/tokenizers/punkt_tab/english"
    folder.mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "ortho_context.tab"):
        (folder / name).touch()
    (folder / "abbrev_types.txt").write_text("approx")
    monkeypatch.setattr("nltk.data.path", [str(tmp_path / "nltk_data")])
    sentences._load_model.cache_clear()
    return folder


@pytest.mark.parametrize("handler", ["", GENERAL])
def test_sentences_are_split_in_one_run(punkt, handler):
    put("in.jsonl", ["It is approx. ten.\n\nGood."])
    tokenize(split_sentences=True, append_eod=True, handler_name=handler)
    assert read_documents("out/c_text_sentence") == [[ids_of("It is approx. ten."), [*ids_of("Good."), EOS]]]
    tokenize(split_sentences=True, keep_newlines=True, handler_name=handler)
    assert read_documents("out/c_text_sentence") == [[ids_of("It is approx. ten.\n\n"), ids_of("Good.")]]


def test_only_another_sentence_model_rebuilds(punkt):
    put("in.jsonl", ["It is approx. Ten."])
    tokenize(split_sentences=True)
    assert tokenize(split_sentences=True).subsets.reused == 1
    (punkt / "abbrev_types.txt").write_text("")
    sentences._load_model.cache_clear()
    assert tokenize(split_sentences=True).datasets[0].sequences == 2


def test_a_missing_sentence_model_names_the_download(punkt):
    put("in.jsonl", ["a"])
    with pytest.raises(ConfigError, match=r"Punkt model for german.*nltk.downloader punkt_tab"):
        tokenize(split_sentences=True, lang="german")
