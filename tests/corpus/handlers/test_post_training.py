"""MindSpeed-RL's handlers, beyond the conformance cases. Most tests pin the right answer to a fault of the original."""

import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import ConfigError, InputError
from support.corpus import (
    BERT,
    EOS,
    SMOL,
    XLMR,
    config_of,
    dataset_files,
    ids_of,
    read_documents,
    read_key,
    read_rejects,
    read_texts,
    some_texts,
    tokenize,
    write_dataset,
)
from support.files import put

SFT, PAIRS = "AlpacaStyleInstructionHandler", "AlpacaStylePairwiseHandler"
R1, MATH = "R1AlpacaStyleInstructionHandler", "Math17kAlpacaStyleInstructionHandler"
PRM = "AlpacaStyleProcessRewardHandler"
BUILT_IN = """default empty trl qwen qwen_retool qwen_search_tool qwen_r1 qwen_math_r1 qwen3 llama3 mistral mixtral
gemma llama2 alpaca deepseek2 deepseek2-lite minicpm3 baichuan2 deepseek3 deepseek3_r1 chatml chatml_de cpm qwen_lf
glm4 glm4_moe intern2 hunyuan bailing_mini plm gpt_oss"""


def run(rows, handler=SFT, **settings):
    put("in.jsonl", rows)
    return tokenize(handler_name=handler, **settings)


def texts(key="input_ids", **options):
    return read_texts(f"out/c_packed_{key}_document", **options)


def row(question="q", answer="a", **more):
    return {"instruction": question, "output": answer, **more}


@pytest.mark.parametrize("name", BUILT_IN.split())
def test_every_built_in_template_trains_the_answer_and_not_the_question(name):
    run([row("Ping", "Pong")], prompt_type=f" {name} ", tokenizer=SMOL, allow_new_tokens=True)
    ((ids,), (labels,)) = read_key("input_ids"), read_key("labels")
    answer = ids_of("\nPong" if name.startswith("glm4") else "Pong", SMOL)  # GLM's answers start on a new line
    assert [label for label in labels if label != -100][: len(answer)] == answer
    assert "Ping" in texts(name=SMOL)[0]
    assert len(ids) == len(labels)


def test_chatml_has_no_default_system():
    run([row()], prompt_type="chatml", tokenizer=SMOL)
    assert texts(name=SMOL) == ["<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>"]


def test_values_stay_as_written_and_a_null_answer_is_counted():
    lines = ["1.50", "12345678901234567890123", '"2024-01-02"', "null", '""', '["only"]', "NaN"]
    report = run("".join(f'{{"instruction": "q", "output": {value}}}\n' for value in lines).encode())
    assert texts() == ["q1.50", "q12345678901234567890123", "q2024-01-02", "q", "qonly"]
    assert (report.rows.dropped, report.counts) == ({"no_answer": 2}, {"samples_without_trained_token": 1})
    tokenize(input=put("in.csv", b"instruction,output\nnull,None\nq,007\nq,N/A\nq,\n"), handler_name=SFT)
    assert texts() == ["nullNone", "q007", "qN/A"]
    pq.write_table(pa.table({"instruction": ["q"], "output": [7]}), "in.parquet")
    tokenize(input="in.parquet", handler_name=SFT)
    assert texts() == ["q7"]


def test_no_row_left_is_refused_with_the_fields_that_there_are():
    with pytest.raises(InputError, match=r'line 1: no field "output" \(it has "instruction", "answer"\)'):
        run([{"instruction": "q", "answer": "a"}])


def test_several_answers_or_no_tokens_drop_the_row():
    report = run([row(answer=["x", "y"]), row("", ""), row()], append_eod=True)
    assert read_documents("out/c_packed_input_ids_document") == [[[80, 64, EOS]]]
    assert report.rows.dropped == {"several_answers": 1, "empty_text": 1}


def test_a_mapped_field_must_be_in_some_record():
    rows = [row(), row(system="S")]
    run(rows, map_keys={"system": "system"}, subset_mb=0.00001)
    assert texts() == ["qa", "Sqa"]
    with pytest.raises(InputError, match=r'no record has the field "sytem"\. Correct map_keys\.system'):
        run(rows, map_keys={"system": "sytem"})
    with pytest.raises(InputError, match='line 2: no field "instruction"'):
        run([row(), {"question": "q", "output": "a"}])


def test_placeholders_in_the_data_stay_text():
    put("t.json", json.dumps([{"name": "t", "format_user": {"slots": ["{{content}} {{idx}}:"]}}]).encode())
    run([row("print {{idx}} {{content}}")], prompt_type="t", prompt_type_path="t.json")
    assert texts() == ["print {{idx}} {{content}} 0:a<|endoftext|>"]


def test_an_edited_template_file_is_never_served_from_the_cache():
    for slot in ("A{{content}}", "B{{content}}"):
        put("t.json", json.dumps([{"name": "t", "format_user": {"slots": [slot]}}]).encode())
        run([row()], prompt_type="t", prompt_type_path="t.json")
        assert texts()[0][0] == slot[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"format_user": {"slots": ["no placeholder"]}}, "format_user must hold"),
        ({"format_prefix": {"slots": ["{{content}}"]}}, "format_prefix must not hold"),
        ({"replace_eos": True}, "needs a stop word"),
        ({"format_prefix": {"slots": [{"token": "<nowhere>"}]}}, "names the token <nowhere>"),
        ({"name": "other"}, "prompt_type t is not in"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    put("t.json", json.dumps([{"name": "t"} | template]).encode())
    with pytest.raises(ConfigError, match=message):
        run([row()], prompt_type="t", prompt_type_path="t.json")


def test_a_new_stop_word_is_announced_and_padding_is_the_eos_as_loaded():
    report = run([row()], prompt_type="qwen", pack=True, seq_length=80, allow_new_tokens=True)
    (ids,) = read_key("input_ids")
    assert report.tokenizer.added_tokens == {"<|im_end|>": 50257}
    assert "gets the new id 50257" in report.warnings[0]
    assert ids[-1] == EOS
    assert [label for label in read_key("labels")[0] if label != -100] == [64, 50257]


def test_a_tokenizer_without_eos_is_refused():
    with pytest.raises(ConfigError, match="has no EOS token"):
        run([row()], tokenizer=BERT)


@pytest.mark.parametrize(
    ("thinking", "first", "second"),
    [
        (False, "<think>\n\n</think>\n\na1", "<think>\n\n</think>\n\na2"),
        (True, "<think>\n\n</think>\n\na1", "<think>t</think>\na2"),
    ],
)
def test_qwen3_writes_every_turn(thinking, first, second):
    rows = [row("q2", "<think>t</think>\na2", history=[["q1", "a1"]])]
    run(rows, prompt_type="qwen3", enable_thinking=thinking, map_keys={"history": "history"}, tokenizer=SMOL)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    assert texts(name=SMOL) == [turn.format("q1", first) + turn.format("q2", second)]
    trained = [label for label in read_key("labels")[0] if label != -100]
    assert (trained[:2] == ids_of("a1", SMOL)) != thinking


def test_an_rl_prompt_holds_the_earlier_answers():
    run([row("q2", history=[["q1", "a1"]])], R1, prompt_type="default", map_keys={"history": "history"})
    assert texts() == ["Human: q1\nAssistant:a1<|endoftext|>\nHuman: q2\nAssistant:"]


def test_a_math_prompt_keeps_its_system_message_and_turns():
    def messages(*roles):
        return [{"role": role, "content": role[0].upper()} for role in roles]

    settings = {"prompt_type": "default", "dataset_additional_keys": ["labels"]}
    run([row(messages("system", "user", "assistant", "user"), {"ground_truth": 42})], MATH, **settings)
    assert (texts(), texts("labels")) == (["S\nHuman: U\nAssistant:A<|endoftext|>\nHuman: U\nAssistant:"], ["42"])
    with pytest.raises(InputError, match="must take turns"):
        run([row(messages("user", "user"))], MATH, **settings)


def test_lists_are_paired_only_within_one_column_and_a_null_side_is_dropped():
    with pytest.raises(InputError, match='line 1: field "chosen" is a list'):
        run([row(chosen=["c0", "c1"], rejected=["r0", "r1"])], PAIRS)
    run([row(answer=["good", "bad"])], PAIRS, map_keys={"chosen": "output", "rejected": "output"})
    assert (texts("chosen_input_ids"), texts("rejected_input_ids")) == (["qgood"], ["qbad"])
    assert run([row(chosen="c", rejected=None), row(chosen="c", rejected="r")], PAIRS).rows.dropped == {"no_answer": 1}


@pytest.mark.parametrize(
    ("values", "allowed", "message"),
    [
        (["+", "+"], ["+"], "line 2: 2 step labels, but 1 placeholder"),
        ([], ["+"], "line 2: 0 step labels, but 1 placeholder"),
        (["-"], ["+"], "line 2: the step label '-' is not allowed"),
        (["very wrong"], None, "line 2: the step label 'very wrong' is not one token"),
    ],
)
def test_step_labels_must_fit_their_placeholders(values, allowed, message):
    with pytest.raises(InputError, match=message):
        run(
            [{"input": "a ки", "value": ["+"]}, {"input": "b ки", "value": values}],
            PRM,
            tokenizer=XLMR,
            reward_tokens=allowed,
        )


def test_a_conversation_shares_its_budget_between_source_and_target(monkeypatch):
    monkeypatch.setattr("feedmill.corpus.handlers.templated.BUDGET_TOKENS", 6)
    report = run([row(" a" * 8, " b" * 4), row()])
    assert texts() == [" a a a a b b", "qa"]
    assert report.counts == {"cut_to_a_million_tokens": 1}


def test_too_long_rows_are_dropped_truncated_or_fatal():
    rows = [row(" a", " b"), row(" a", " b" * 5), row(" a" * 5, " b")]
    assert run(rows, seq_length=4).rows.dropped == {"too_long": 2}
    report = run(rows, seq_length=4, on_too_long="truncate")
    assert read_key("labels") == [[-100, 275], [-100, 275, 275]]
    assert (report.rows.dropped, report.counts) == ({"no_trained_token": 1}, {"truncated": 1})
    before = dataset_files()
    with pytest.raises(InputError, match="line 2: 6 tokens, and seq_length allows up to 3"):
        run(rows, seq_length=4, on_too_long="fail", max_malformed=9)
    assert dataset_files() == before


def test_truncation_drops_a_pair_that_no_longer_differs():
    rows = [row(" a", chosen=" b b b c", rejected=" b b b d"), row(" a", chosen=" c c c", rejected=" d")]
    assert run(rows, PAIRS, seq_length=4, on_too_long="truncate").rows.dropped == {"same_when_truncated": 1}
    assert (texts("chosen_input_ids"), texts("rejected_input_ids")) == (["", " a c c"], ["", " a d"])


def test_plain_text_is_truncated_too():
    run([" a" * 9], "GeneralPretrainHandler", seq_length=3, on_too_long="truncate")
    assert read_texts() == [" a a"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pack": True}, "pack needs seq_length"),
        ({"neat_pack": True}, "neat_pack needs pack"),
        *(({"handler_name": name, "pack": True, "seq_length": 9}, "only for supervised") for name in (PAIRS, R1, PRM)),
        ({"pad_to_multiple_of": 8}, "pad_to_multiple_of is not supported"),
        ({"tokenizer_type": "MagistralTokenizer"}, "MagistralTokenizer is not supported"),
        ({"map_keys": {"answer": "a"}}, "has no role answer"),
        ({"map_keys": {"response": ""}}, "cannot be switched off"),
        ({"handler_name": R1, "seq_length": 9, "on_too_long": "truncate"}, "cut off the end of a prompt"),
        ({"handler_name": "", "prompt_type": "qwen"}, "prompt_type needs a handler_name"),
        ({"train_on": "last"}, "needs handler_name=ChatHandler"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_touched(settings, message):
    with pytest.raises(ConfigError, match=message):
        config_of(**{"handler_name": SFT} | settings)


def test_what_the_original_accepts_is_accepted():
    ignored = {
        "tokenizer_type": "Anything",
        "tokenizer_not_use_fast": True,
        "vocab_file": None,
        "merge_file": None,
        "pad_vocab_size_to": None,
        "interleave_probs": None,
        "make_vocab_size_divisible_by": 128,
        "seed": 1,
        "dataset_impl": "mmap",
        "streaming": True,
        "cache_dir": "~/cache",
        "overwrite_cache": True,
        "script_data_dir": None,
        "log_interval": 1000,
        "json_keys": ["x"],
        "keep_newlines": True,
        "n_subs": 6,
    }
    run([row()] * 5, prompt_type=None, split_sentences=True, output_prefix="v.idx/v", **ignored)
    assert read_texts("v.idx/v_packed_input_ids_sentence") == ["qa"] * 5
    assert set(config_of(handler_name=SFT, **ignored).keys_without_effect()) == set(ignored)


def test_no_other_file_matches_the_trainers_pattern():
    run([row(), row(answer=None)], pack=True, seq_length=9)
    assert len(list(Path("out").glob("c_packed_*_document*"))) == 6
    run([row(chosen="c", rejected="r")], PAIRS)
    assert len(list(Path("out").glob("c_packed_*_document*"))) == 8
    write_dataset("out/c_packed_topic_document", [[[1]]])
    with pytest.raises(ConfigError, match=r"c_packed_topic_document\.idx, which feedmill did not write"):
        run([row()])
    assert os.path.exists("out/c_packed_topic_document.idx")


@pytest.mark.parametrize("seed", range(10))
def test_keys_line_up_and_every_row_is_accounted_for_at_any_subset_size(seed, monkeypatch):
    rng, pool = random.Random(seed), [*some_texts(30, seed), "", "<think>x</think>\ny", "<|im_end|>", "<|endoftext|>"]

    def text():
        return rng.choice(pool)

    rows = [
        row(text(), rng.choice([text(), text(), None]), chosen=text(), rejected=text(), system=text())
        | {"history": [[text(), text()] for _ in range(rng.randrange(3))]}
        for _ in range(80)
    ]
    handler = [SFT, PAIRS, R1][seed % 3]
    settings = {
        "prompt_type": rng.choice(["qwen", "qwen3", "gemma", "llama2", "empty"]),
        "enable_thinking": False,
        "map_keys": {"history": "history", "system": "system"},
        "seq_length": 200,
        "max_dropped": 1,
        "allow_new_tokens": True,
        "on_too_long": "truncate" if seed % 2 and handler != R1 else "drop",
    }
    report, files = run(rows, handler, **settings), dataset_files()
    sides = ["chosen_", "rejected_"] if handler == PAIRS else [""]
    for side in sides:
        lengths = list(map(len, read_key(f"{side}input_ids")))
        for key in {SFT: ["labels", "attention_mask"], PAIRS: [f"{side}labels"], R1: ["attention_mask"]}[handler]:
            assert list(map(len, read_key(key))) == lengths
        assert len(lengths) == report.rows.written == 80 - len(read_rejects())
        assert max(lengths) < 200
    assert report.rows.read == report.rows.written + sum(report.rows.dropped.values()) == 80
    monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)
    assert run(rows, handler, subset_mb=0.003, workers=2, **settings).tokenizer.engine == "fastokens"
    assert dataset_files() == files


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_an_unmapped_system_field_is_counted_in_all_rows_and_refused(name):
    rows = [row() | {"system": "Be brief." * (number >= 150)} for number in range(650)]
    writers = {"in.parquet": pyarrow.parquet.write_table, "in.csv": pyarrow.csv.write_csv}
    writers[name](pyarrow.Table.from_pylist(rows), name) if name in writers else put(name, rows)
    with pytest.raises(InputError, match=r"15[12]: the field .system. is not used: set map_keys\.system.*500 of 650"):
        tokenize(handler_name=SFT, input=name)
    for field in ("system", ""):
        assert tokenize(handler_name=SFT, input=name, map_keys={"system": field}).rows.written == 650


def test_an_unmapped_history_is_refused_unless_it_is_empty():
    assert run([row() | {"history": [], "system": None}]).rows.written == 1
    with pytest.raises(InputError, match=r"map_keys\.history"):
        run([row(), row() | {"history": [["q", "a"]]}], map_keys={"system": ""})


def test_a_stop_word_beyond_the_vocabulary_is_refused():
    with pytest.raises(ConfigError, match=r"<\|im_end\|> is not in the vocabulary.*allow_new_tokens"):
        run([row()], prompt_type="qwen")


def test_a_thought_needs_a_choice_and_none_keeps_it():
    rows, settings = [row("q1", "a1"), row("q2", "<think>t</think>a2")], {"prompt_type": "qwen3", "tokenizer": SMOL}
    with pytest.raises(InputError, match=r"line 2: it has a thought.*Set enable_thinking"):
        run(rows, **settings)
    run(rows, enable_thinking="none", **settings)
    learned = [[label for label in labels if label != -100] for labels in read_key("labels")]
    assert learned == [ids_of(f"{answer}<|im_end|>\n", SMOL) for answer in ("a1", "<think>t</think>a2")]
    assert "<think>\n\n</think>\n\na1" in texts(name=SMOL)[0]


def test_a_run_without_prompt_type_says_that_it_has_no_template():
    assert "no template and no stop token" in run([row("q", "a")]).warnings[0]
    assert run([row("q", "a")], prompt_type="empty").warnings == []


def test_the_ppo_handler_writes_prompts():
    run([row("q", "a")], "PPOAlpacaStyleInstructionHandler", prompt_type="cpm", enable_thinking=True)
    assert texts() == ["<|endoftext|><用户>q<AI>"]
