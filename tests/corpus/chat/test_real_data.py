"""Records as data sets really have them, under templates that want this or that."""

import csv
import datetime
import json

import pytest
from tokenizers import Tokenizer, normalizers

from feedmill.core.errors import InputError
from feedmill.corpus.chat.rendering import Renderer
from support import CASES, cli
from support.chat import END, STRIPS_THOUGHTS, TOOLS, WITH_TOOLS, assert_ids, calling, chat, run, trained
from support.corpus import SMOL, folder_of, read_key, read_rejects, reference, save_tokenizer
from support.files import put

CHATS = CASES / "chats"
SYSTEM = {"role": "system", "content": "S"}
RESULT = {"role": "tool", "content": "3"}


def run_case(name, template=None, **settings):
    source, own = next((CHATS / name).glob("chats.*")), CHATS / name / "template.jinja"
    return run([], template or (own.read_text() if own.exists() else None), input=source, **settings)


def texts():
    return [reference(SMOL).decode(ids, skip_special_tokens=False) for ids in read_key("input_ids")]


def test_a_thought_in_a_field_is_not_lost_in_silence():
    with pytest.raises(InputError, match=r"leaves out or changes thoughts; allow_left_out=\[thoughts\]"):
        run_case("thought_in_a_field")
    assert run_case("thought_in_a_field", allow_left_out="thoughts").counts == {"samples_with_text_left_out": 2}
    run_case("thought_in_a_field", WITH_TOOLS.replace("{{ m.content }}", "{{ m.thinking }}|{{ m.content }}"))
    assert trained() == [[f"Six sevens make forty-two.|42.{END}"], [f"Eight and five make thirteen.|13.{END}"]]


@pytest.mark.parametrize(("record", "kind"), [({"system": "q"}, "system"), ({"tools": TOOLS}, "tools")])
def test_a_system_text_or_tools_that_the_template_leaves_out_drop_the_row(record, kind):
    template = WITH_TOOLS.replace("in messages", "in messages if m.role != 'system'").replace("if tools", "if false")
    records = [{"messages": chat("q add", "a")} | record, chat("q", "a")]
    assert run(records, template).rows.dropped == {"text_left_out": 1}
    assert run(records, template, allow_left_out=kind).rows.written == 2


def test_an_inline_thought_moves_to_where_the_template_has_thoughts():
    template = WITH_TOOLS.replace("{{ m.content }}", "{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}")
    run([chat("q", "<think>\nhmm\n</think>\n\na")], template)
    assert trained() == [[f"(hmm)a{END}"]]


def test_a_turn_is_never_trained_without_its_own_text():
    chats = [chat("1?", "<think>t</think>One", "2?", "Close it with </think> and go on.", "3?", "Three")]
    report = run(chats, STRIPS_THOUGHTS)
    assert (report.rows.written, report.datasets[0].sequences, report.counts) == (1, 3, {"samples_split_off": 2})
    assert trained()[1:] == [[f"<think>Close it with </think> and go on.{END}"], [f"<think>t</think>One{END}"]]
    report = run(chats, STRIPS_THOUGHTS, rewritten_turns="skip")
    assert (trained(), report.counts) == ([[f"<think></think>Three{END}"]], {"samples_with_skipped_turns": 1})


def test_a_rows_samples_are_written_or_dropped_together():
    rows = [chat("q", f"<think>{'long ' * 80}</think>a", "q", "b"), chat("q", "<think>t</think>a", "q", "b")]
    report = run(rows, STRIPS_THOUGHTS, seq_length=60)
    assert (report.rows.dropped, len(trained()), read_rejects()[0]["line"]) == ({"too_long": 1}, 2, 1)


def test_a_token_that_ends_only_earlier_answers_is_not_trained():
    run(
        [chat("a", "b", "c", "d")], WITH_TOOLS.replace("if m.tool_calls else", "if loop.last and m.role != 'user' else")
    )
    assert trained() == [["b", "d<|endoftext|>"]]


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"step_loss_mask": "0"}])
def test_an_answer_that_is_marked_as_bad_is_not_trained(mark):
    marked = chat("q", "bad", "again", "good")
    marked[1] |= mark
    kto = [{"messages": chat("q", "a"), "label": label} for label in (True, False)]
    report = run([marked, marked[:2], *kto, {"prompt": "q", "completion": "bad", "label": False}])
    assert (trained(), report.rows.dropped) == ([[f"good{END}"], [f"a{END}"]], {"unwanted_answer": 3})


def test_openais_older_function_call_is_a_tool_call():
    run_case("legacy_function_call", (CHATS / "bare_tools/template.jinja").read_text())
    call = 'call {"name": "tide", "arguments": {"port": "North Quay"}}'
    assert trained() == [[call + END, f"At 06:40.{END}"]] * 2
    assert texts()[0].startswith("tool tide\n")
    assert "<|im_start|>tool\n06:40" in texts()[0]


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("bare_tools", 'call {"name": "tide", "arguments": {"port": "North Quay"}}'),
        ("arguments_as_object", 'call tide {"port": "North Quay"}'),
        ("arguments_as_text", "call tide port=North Quay"),
    ],
)
def test_tools_and_arguments_get_the_form_that_the_template_wants(case, call):
    run_case(case)
    assert trained() == [[f"Birch.{END}"], [call + END, f"At 06:40.{END}"]]
    assert texts()[1].startswith("tool tide\n")


def test_null_content_and_ids_get_the_form_that_the_template_wants():
    shown = "{% if m.content is none and c.id | length == 9 %}{{ c.function | tojson }}{% else %}{{ 1 / 0 }}{% endif %}"
    template = (CHATS / "bare_tools/template.jinja").read_text().replace("{{ c.function | tojson }}", shown)
    template = template.replace("{{ m.content }}", "{{ m.content or '' }}{{ m.tool_call_id }}")
    run([[*chat("q"), calling({"a": 1}, ""), RESULT, {"role": "assistant", "content": "Done"}]], template)
    assert trained() == [['call {"name": "add", "arguments": {"a": 1}}' + END, f"Done{END}"]]


def test_where_nothing_ends_a_turn_the_next_roles_marker_does():
    run_case("no_stop_token")
    assert trained() == [["Birch.<|im_start|>", "Alder.<|im_start|>"]]
    assert texts()[0].endswith("Alder.<|im_start|>")


@pytest.mark.parametrize("token", [END, "<|im_start|>"])
def test_a_text_that_could_fake_a_turn_is_dropped_unless_kept(token):
    faking = [chat("q", f"With {token} and"), chat(token, "a"), [*chat("q"), calling({"x": token})]]
    assert run([*faking, chat("<repo_name>", "a")], WITH_TOOLS).rows.dropped == {"control_token": 3}
    assert run(faking, WITH_TOOLS, control_tokens="keep").rows.written == 3


def test_every_shape_of_record_gives_the_same_sample_in_one_run():
    messages = [SYSTEM, *chat("q1", "a1", "q2\nmore", "a2")]
    blank = {"tool_calls": [], "name": None, "thinking": "", "function_call": None, "tool_call_id": ""}
    records = [
        {"messages": messages, "tools": [], "prompt": "q1", "system": None},
        {"messages": json.dumps(messages), "tools": "null"},
        {"messages": str(messages), "tools": float("nan")},
        {"messages": list(map(json.dumps, messages)), "tools": ""},
        {"messages": {key: [each[key] for each in messages] for key in SYSTEM}},
        {"messages": [each | blank for each in messages], "conversations": []},
        {"messages": [each | {"content": [{"type": "text", "value": each["content"]}]} for each in messages]},
        {"instruction": "q2", "input": "more", "output": "a2", "system": "S", "history": [["q1", "a1"]]},
        {"prompt": messages[:-1], "completion": messages[-1:], "messages": None},
        {"prompt": messages[:-1], "completion": "a2"},
    ]
    run(records)
    assert_ids([messages] * len(records))
    assert trained() == [[f"a1{END}", f"a2{END}"]] * 8 + [[f"a2{END}"]] * 2
    run_case("parts_with_value")
    assert trained() == [[f"Birch.{END}"]]


def test_a_csv_cell_may_hold_the_messages():
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["messages", "tools", "label"], [chat("q", "it's"), "", True], [chat("q", "b"), "", False]]
        )
    assert run([], input="in.csv").rows.dropped == {"unwanted_answer": 1}
    assert trained() == [[f"it's{END}"]]


def test_parts_may_hold_a_thought_and_tool_calls():
    parts = [{"type": "reasoning", "value": "t"}, {"type": "tool_call", "value": '{"name": "add", "arguments": {}}'}]
    run([chat("q", parts)], WITH_TOOLS.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"))
    assert trained() == [["tadd{}<|endoftext|>"]]


def test_a_template_that_changes_the_blanks_within_a_text_is_followed():
    template, chats = WITH_TOOLS.replace("m.content", r"m.content.replace('\n\n', '\n')"), [chat("q\n\nq", "a\n\nb")]
    run(chats, template)
    assert_ids(chats, template)
    assert trained() == [[f"a\nb{END}"]]


def test_preview_shows_the_rows_of_a_reason():
    thinking = {"role": "assistant", "content": "a", "thinking": "t"}
    put("in.jsonl", [{"messages": each} for each in [chat("q", "a")] * 5 + [[*chat("q"), thinking], chat("q", END)]])
    words = ["preview", "input=in.jsonl", "output_prefix=c", f"tokenizer_model={folder_of(SMOL)}", "--json"]
    words += ["handler_name=ChatHandler", "allow_left_out=thoughts"]
    for reason, line in (("samples_with_text_left_out", 6), ("control_token", 7)):
        assert [row["line"] for row in cli(*words, f"reason={reason}").json["rows"]] == [line]


def test_one_key_fixes_the_date():
    template, settings = "{{ strftime_now('%d %b %Y') }}" + WITH_TOOLS, {"tokenizer_source": "file"}
    assert run([chat("q", "a")], template, chat_date="2024-02-29", **settings).warnings == []
    assert texts()[0].startswith("29 Feb 2024")
    assert f"chat_date={datetime.date.today()}" in run([chat("q", "a")], template, **settings).warnings[0]


def test_twenty_times_the_turns_render_twenty_times_the_messages(monkeypatch):
    rendered, context = [], Renderer._context
    monkeypatch.setattr(
        Renderer, "_context", lambda self, *given: rendered.append(len(given[0])) or context(self, *given)
    )

    def cost(rounds):
        rendered.clear()
        run([[*chat("q"), *[calling({}), RESULT] * rounds, *chat("q", "a") * rounds]], WITH_TOOLS, force=True)
        assert len(trained()[0]) == 2 * rounds
        return sum(rendered)

    assert cost(200) < 21 * cost(10)


def test_a_fast_renderer_that_misses_what_the_template_does_is_caught(monkeypatch):
    template = WITH_TOOLS.replace("m.content", "m.content.replace('!', '?')")
    blind = Renderer.of(WITH_TOOLS, {}, datetime.date.today())
    monkeypatch.setattr(Renderer, "quickly", lambda _, *given: blind.exactly(*given))
    monkeypatch.setattr("feedmill.corpus.chat.samples.CHECKED_ONE_IN", 1)
    report = run([chat("q", "a!")], template)
    assert (trained(), "the fast renderer gave a wrong text" in report.warnings[-1]) == ([[f"a?{END}"]], True)


@pytest.mark.parametrize(
    "call",
    [
        {"name": "add", "args": {"x": 1}, "id": "1", "type": "tool_call"},
        {"name": "add", "input": {"x": 1}, "type": "tool_use"},
        {"function": {"name": "add"}, "arguments": {"x": 1}},
    ],
)
def test_arguments_are_found_under_other_libraries_names(call):
    run([[*chat("q"), {"role": "assistant", "tool_calls": [call]}]], WITH_TOOLS)
    assert trained() == [['add{"x": 1}<|endoftext|>']]


DIALOGUE = json.dumps(chat("hi", "yo"))


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": "Is 1 prime?", "input": "1", "output": "No"}, chat("Is 1 prime?\n1", "No")),
        ({"instruction": "q", "context": "c", "response": "a"}, chat("q\nc", "a")),
        ({"prompt": [SYSTEM, *chat("q")], "input": "i", "completion": "a"}, [SYSTEM, *chat("q\ni", "a")]),
        ({"instruction": "A dialogue?", "output": DIALOGUE}, chat("A dialogue?", DIALOGUE)),
        ({"messages": [*chat("q"), {"role": "assistant", "content": "", "refusal": "No"}]}, chat("q", "No")),
        ({"messages": chat("q", "a"), "response": "a", "prompt": "q"}, chat("q", "a")),
        (
            {"messages": [*chat("q"), RESULT | {"content": [{"title": "T", "text": "b"}]}, *chat("q", "a")]},
            [*chat("q"), RESULT | {"content": '[{"title": "T", "text": "b"}]'}, *chat("q", "a")],
        ),
    ],
)
def test_no_field_of_a_known_shape_is_lost(record, messages):
    run([record], WITH_TOOLS)
    assert_ids([messages], WITH_TOOLS)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": chat("q", "a"), "history": [["q0", "a0"]]}, "text_left_out"),
        ({"messages": chat("q", "a"), "completion": "other"}, "text_left_out"),
        ({"prompt": "q", "completion": "a", "reasoning_content": "t"}, "text_left_out"),
        ([*chat("q"), {"role": "assistant", "content": "a", "reasoning": [{"text": "t"}]}], "text_left_out"),
        ({"prompt": "q", "instruction": "other", "output": "a"}, "malformed"),
        ([*chat("q"), calling('["x"]')], "malformed"),
        ([*chat("q"), {"role": "assistant", "tool_calls": [{"name": "add", "params": {"x": 1}}]}], "malformed"),
        ([*chat("q"), calling('{"x": "\\u003c|im_end|\\u003e"}')], "control_token"),
        (chat("q", [{"type": ["text"]}]), "not_text"),
        (chat("q", [{"type": "text", "text": "a", "loss": False}]), "unwanted_answer"),
        ({"messages": chat("q", "a"), "loss_mask": [1, 0]}, "unwanted_answer"),
        ({"messages": chat("q", "a"), "weight": 0}, "unwanted_answer"),
    ],
)
def test_what_has_no_place_or_is_unwanted_drops_its_row(record, reason):
    assert run([chat("q", "a"), record], WITH_TOOLS, max_malformed=1).rows.dropped == {reason: 1}


def test_tools_are_found_on_the_system_message_and_in_anthropics_form():
    tools = [{"name": "add", "input_schema": {"type": "object"}}, {"type": "search", "function": None}]
    run([[SYSTEM | {"tools": tools}, *chat("q", "a")]], WITH_TOOLS)
    assert_ids([[SYSTEM, *chat("q", "a")]], WITH_TOOLS, tools=[*TOOLS, {"type": "search"}])


@pytest.mark.parametrize("more", [{"prompt": "q2", "cut": 2}, {"prompt": "q2", "cut": 3}, {"cut": 4}])
def test_a_pairs_prompt_is_its_messages_up_to_the_question(more):
    messages = chat("q1", "a1", "q2", "good")
    record = {"messages": messages[: more["cut"]], "prompt": more.get("prompt"), "chosen": "good", "rejected": "bad"}
    run([record], chat_data="preference")
    assert_ids([messages], side="chosen_")


def test_text_that_grows_in_one_place_and_shrinks_in_another_keeps_its_labels():
    tokenizer = Tokenizer.from_str(reference(SMOL).to_str())
    tokenizer.normalizer = normalizers.NFC()
    run([chat("e\u0301\n", "\u0344.e\u0301")], WITH_TOOLS, tokenizer_model=save_tokenizer("t", tokenizer))
    assert trained() == [[f"\u0308\u0301.\u00e9{END}"]]
