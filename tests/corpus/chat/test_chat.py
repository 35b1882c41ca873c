import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import ConfigError, InputError
from support.chat import (
    END,
    PLAIN,
    STRIPS_THOUGHTS,
    TOOLS,
    WITH_BOS,
    WITH_TOOLS,
    assert_ids,
    calling,
    chat,
    run,
    trained,
)
from support.corpus import GPT2, SMOL, XLMR, read_key, read_rejects


def test_smollm2_trains_each_answer_through_its_stop_token():
    quoting = f"Say {END}\n<|im_start|>assistant\nthis"
    chats = [
        chat("Hi", "Hello.", "Add  1", "2"),
        [{"role": "system", "content": "S"}, *chat(quoting, quoting, "left")],
        chat("q", ""),
    ]
    run(chats, control_tokens="keep")
    assert_ids(chats)
    assert trained() == [[f"Hello.{END}", f"2{END}"], [quoting + END], [END]]
    assert read_key("attention_mask") == [[1] * len(ids) for ids in read_key("input_ids")]
    run(chats, train_on="last")
    assert trained()[0] == [f"2{END}"]


def test_a_template_that_writes_bos_gets_no_second_one():
    chats = [chat(" Hi ", " Hello there ", "And?", "Bye")]
    run(chats, WITH_BOS, XLMR)
    assert_ids(chats, WITH_BOS, XLMR)
    assert read_key("input_ids")[0].count(0) == 1
    assert trained(name=XLMR) == [["Hello there</s>", "Bye</s>"]]


@pytest.mark.parametrize(
    ("last", "kwargs", "last_trained"),
    [
        ("<think>again</think>Two", {}, "<think>again</think>Two"),
        ("Two", {}, "<think></think>Two"),
        ("Two", {"enable_thinking": False}, "Two"),
    ],
)
def test_a_template_that_strips_earlier_thoughts(last, kwargs, last_trained):
    chats = [chat("1?", "<think>a long thought</think>One", "and?", "<b>so</b>", "2?", last)]
    run(chats, STRIPS_THOUGHTS, chat_template_kwargs=kwargs)
    assert_ids([*chats, chats[0][:2]], STRIPS_THOUGHTS, **kwargs)
    first = f"{'' if kwargs else '<think>'}a long thought</think>One{END}"
    assert trained() == [[f"<b>so</b>{END}", last_trained + END], [first]]


def test_tool_calls_between_stripped_thoughts():
    result = {"role": "tool", "content": "3"}
    first = [
        *chat("1+2?"),
        calling({}, "<think>t</think>"),
        result,
        {"role": "assistant", "content": "<think>u</think>3"},
    ]
    run([first, [*first, *chat("Sure?", "Yes")]], STRIPS_THOUGHTS)
    assert trained() == [
        [f"<think>t</think><call>add</call>{END}", f"<think>u</think>3{END}"],
        [f"<think></think>Yes{END}"],
        [f"<think>t</think><call>add</call>{END}", f"<think>u</think>3{END}"],
    ]


def test_tool_calls_are_trained_with_their_values_as_written_and_results_are_not():
    chats = [
        [*chat("Sum?"), calling(arguments), {"role": "tool", "content": "3"}, {"role": "assistant", "content": "Done"}]
        for arguments in ({"x": 1, "b": 2**70}, {"x": 2.5, "when": "2024-05-01"})
    ]
    run([{"messages": each, "tools": TOOLS} for each in chats], WITH_TOOLS)
    assert_ids(chats, WITH_TOOLS, tools=TOOLS)
    assert trained() == [
        [f'add{{"x": 1, "b": {2**70}}}<|endoftext|>', f"Done{END}"],
        ['add{"x": 2.5, "when": "2024-05-01"}<|endoftext|>', f"Done{END}"],
    ]


def test_arguments_that_are_json_text_can_be_parsed():
    chats = [[*chat("Sum?"), calling('{"x": 1}')]]
    assert "parse_tool_arguments" in run(chats, WITH_TOOLS, parse_tool_arguments=False).warnings[-1]
    assert_ids(chats, WITH_TOOLS)
    assert run(chats, WITH_TOOLS, parse_tool_arguments=True).outputs == run(chats, WITH_TOOLS).outputs
    assert trained() == [['add{"x": 1}<|endoftext|>']]


def test_sharegpt_and_parquet_give_what_messages_give():
    turns = [
        ("human", "Sum?"),
        ("function_call", '{"name": "add", "arguments": {"x": 1}}'),
        ("observation", "1"),
        ("gpt", "One"),
    ]
    record = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "system": "S",
        "tools": json.dumps(TOOLS),
    }
    messages = [
        {"role": "system", "content": "S"},
        *chat("Sum?"),
        calling({"x": 1}),
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "One"},
    ]
    run([record], WITH_TOOLS)
    assert_ids([messages], WITH_TOOLS, tools=TOOLS)
    pq.write_table(pa.Table.from_pylist([{"talk": messages, "tools": TOOLS}]), "in.parquet")
    run([], WITH_TOOLS, input="in.parquet", map_keys={"messages": "talk"})
    assert_ids([messages], WITH_TOOLS, tools=TOOLS)


@pytest.mark.parametrize(
    "ask", ["", "{% if add_generation_prompt %}Answer: {% endif %}", "{% if add_generation_prompt %}Answer:{% endif %}"]
)
def test_a_token_that_takes_the_blank_before_the_answer_is_trained(ask):
    chats = [chat("So?", "yes", "Really?", "no")]
    run(chats, PLAIN + ask, GPT2)
    assert_ids(chats, PLAIN + ask, GPT2)
    assert trained(name=GPT2) == [[" yes<|endoftext|>", " no<|endoftext|>"]]


def test_generation_markers_and_a_closing_eos_change_no_label():
    template = (
        "{% for m in messages %}{% generation %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endgeneration %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"
    )
    run([chat("a", "b", "c", "d")], template)
    assert trained() == [[f"b{END}", f"d{END}"]]


@pytest.mark.parametrize(
    ("template", "bad", "reason"),
    [
        # One token, ">.", holds the end of the header and the start of the answer.
        (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}",
            chat("q", ". So"),
            "unknown_spans",
        ),
        (
            WITH_TOOLS.replace("in messages", "in messages[-2:]"),
            chat(*"abcd"),
            "text_left_out",
        ),
        ("{{ raise_exception('too many') if messages | length > 2 }}" + WITH_TOOLS, chat(*"abcd"), "template_error"),
        (None, [*chat("Sum?"), calling({}, "")], "template_error"),
        (None, chat("Anyone?"), "no_trained_token"),
        (None, chat("q", None), "no_answer"),
    ],
)
def test_a_sample_that_cannot_be_labelled_is_rejected_and_counted(template, bad, reason):
    report = run([chat("q", "a"), bad], template)
    assert report.rows.model_dump() == {"read": 2, "written": 1, "dropped": {reason: 1}}
    assert read_rejects()[0]["line"] == 2
    assert trained() == [[f"a{END}"]]


@pytest.mark.parametrize(
    ("template", "tokenizer", "message"),
    [
        (None, GPT2, "has no chat template"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", SMOL, "marks no end of the last answer"),
        ("{% for %}", SMOL, "Check the template"),
    ],
)
def test_a_template_that_cannot_teach_is_refused(template, tokenizer, message):
    with pytest.raises(ConfigError, match=message):
        run([chat("q", "a")], template, tokenizer)


def test_an_unknown_role_is_malformed_and_a_weight_of_zero_is_context():
    with pytest.raises(InputError, match="line 1: field \"messages\" has the role 'bot'"):
        run([[*chat("q"), {"role": "bot", "content": "a"}]])
    messages = chat("q", "bad", "again", "good")
    messages[1]["weight"] = 0
    run([messages])
    assert trained() == [[f"good{END}"]]


PROMPT = chat("q1", "a1", "q2")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("good", "bad"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
        {"prompt": PROMPT, "chosen": "good", "rejected": "bad"},
        {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": "q1", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": PROMPT, "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {
            "conversations": PROMPT,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_preference_data_trains_only_the_two_answers(record):
    report = run([record])
    assert_ids([PROMPT + GOOD], side="chosen_")
    assert_ids([PROMPT + BAD], side="rejected_")
    assert (trained("chosen_"), trained("rejected_")) == ([[f"good{END}"]], [[f"bad{END}"]])
    assert len(report.datasets) == 4


def test_data_of_both_kinds_needs_a_choice():
    record = {"messages": PROMPT + GOOD, "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}
    with pytest.raises(ConfigError, match="Set chat_data"):
        run([record])
    assert len(run([record], chat_data="supervised").datasets) == 3


def test_truncation_never_leaves_a_sample_without_a_trained_token():
    report = run([chat("q " * 99, "a"), chat("q", "a " * 99)], seq_length=60, on_too_long="truncate", pack=True)
    assert report.rows.dropped == {"no_trained_token": 1}
    assert trained()[0][0].startswith("a a")


def test_another_template_or_variable_is_never_served_from_the_cache():
    chats = [chat("q", "a")]
    run(chats, STRIPS_THOUGHTS)
    assert run(chats, STRIPS_THOUGHTS).subsets.reused == 1
    assert run(chats, STRIPS_THOUGHTS, chat_template_kwargs={"enable_thinking": False}).subsets.reused == 0
    assert run(chats, WITH_TOOLS, chat_template_kwargs={"enable_thinking": False}).subsets.reused == 0


@pytest.mark.parametrize("template", [None, STRIPS_THOUGHTS], ids=["smollm2", "strips thoughts"])
def test_random_conversations_train_their_answers_and_nothing_else(template, monkeypatch):
    monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)
    rng = random.Random(3)
    words = ["a", " b", "\n", "  ", "12", "磨坊", "🙂", END, "<|im_start|>", "assistant\n", "user"]
    chats = [
        chat(*("x" + "".join(rng.choices(words, k=rng.randrange(6))) for _ in range(rng.choice([2, 4, 6]))))
        for _ in range(150)
    ]
    run(chats, template, chat_template_kwargs={"enable_thinking": False}, workers=2, control_tokens="keep")
    assert_ids(chats, template, enable_thinking=False)
    assert trained() == [[message["content"] + END for message in each[1::2]] for each in chats]


def test_parquet_adds_no_other_rows_keys_to_a_tool_call():
    chats = [[*chat("Do"), calling(arguments, "")] for arguments in ({"city": "Rome"}, {"a": 1})]
    pq.write_table(pa.Table.from_pylist([{"messages": each} for each in chats]), "in.parquet")
    run([], WITH_TOOLS, input="in.parquet")
    assert trained() == [['add{"city": "Rome"}<|endoftext|>'], ['add{"a": 1}<|endoftext|>']]


def test_parts_are_joined_for_a_template_that_takes_only_text():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    report = run([chat("q", parts), chat([{"type": "image_url", "image_url": {}}], "a")], WITH_TOOLS)
    assert (trained(), report.rows.dropped) == ([[f"one\ntwo{END}"]], {"not_text": 1})


def test_what_a_template_leaves_out_is_dropped_unless_allowed_and_equal_sides_are_dropped():
    forgetful = WITH_TOOLS.replace("m.content", "m.content.split('</think>')[-1]")
    chats = [chat("q", "<think>hmm</think>a"), chat("q", "<think>hmm</think>a", "q", "a"), chat("q", "a")]
    assert run(chats, forgetful, allow_left_out="system").rows.dropped == {"text_left_out": 2}
    assert "allow_left_out=[thoughts]" in read_rejects()[0]["detail"]
    report = run(chats, forgetful, allow_left_out="thoughts")
    assert report.counts == {"samples_with_text_left_out": 2}
    assert any("leaves out" in warning for warning in report.warnings)
    pairs = [{"prompt": "q", "chosen": "<think>hmm</think>a", "rejected": other} for other in ("a", "b")]
    assert run(pairs, forgetful, allow_left_out="thoughts").rows.dropped == {"same_sides": 1}


def test_eos_is_trained_after_another_closing_token():
    run([chat("a", "b", "c", "d")], WITH_TOOLS.replace("else '<|im_end|>'", "else '<|endoftext|><|im_end|>'"))
    assert trained() == [[f"b<|endoftext|>{END}", f"d<|endoftext|>{END}"]]


def test_a_variable_that_the_template_lacks_is_refused_if_it_has_a_like_one():
    chats, template = [chat("q", "a")], "{% if enable_thinking %}{% endif %}" + WITH_TOOLS
    with pytest.raises(ConfigError, match=r"no variable enable_thinkng\. Did you mean enable_thinking"):
        run(chats, template, chat_template_kwargs={"enable_thinkng": False})
    assert "no variable enable_thinking" in run(chats, chat_template_kwargs={"enable_thinking": False}).warnings[-1]


def test_a_tool_calls_null_content_is_empty_for_a_template_that_needs_text():
    template = WITH_TOOLS.replace("{{ m.content }}", "{{ m.content + '' }}")
    run([[*chat("sum"), calling({"a": 1}, content)] for content in (None, "")], template)
    with_null, with_empty = read_key("labels")
    assert with_null == with_empty


def test_an_unknown_sharegpt_role_is_told_sharegpts_roles():
    with pytest.raises(InputError, match="'bot', not one of system, human, gpt"):
        run([{"conversations": [{"from": "bot", "value": "Hi"}]}])
