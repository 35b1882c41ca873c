"""Real models' templates, with transformers as the oracle."""

import json
import re
from itertools import product

import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from feedmill.core.reading.reasons import RejectError
from feedmill.corpus.chat.handler import Chats
from feedmill.corpus.plan import find_tokenizer
from feedmill.corpus.tokenizer.encoder import Encoder
from feedmill.corpus.tokenizer.engines import load_engines
from support import CASES
from support.corpus import SMOL, config_of, read_key, reference, save_tokenizer, tokenize
from support.files import put
from support.tokenizers import real_models, real_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "SECRET tool.", "parameters": CITY}}]
CURRENT = r"qwen(2_5|3)|llama3|deepseek|glm|mistral_(large|medium)|gemma[34]|phi|olmo3|gptoss"
# Those of the current families that have no place for a tool call, or for two in one message.
WITHOUT_CALLS = r"(qwen2_5_vl|llama3|llama3_1_v2|gemma3|phi.*|olmo3_think.*)"
WITH_ONE_CALL = r"(llama3_[12]|gptoss)"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number):
    function = {"name": "weather", "arguments": json.dumps({"city": f"Said{number}"})}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return says("tool", f'SECRET "rain" {number}', tool_call_id=f"call0000{number}")


ASK, ASK_AGAIN = says("user", "SECRET question"), says("user", " SECRET é\nagain\n")
ONE, TWO = says("assistant", "Said1 水"), says("assistant", "Said2\n\n- {x}")
CONVERSATIONS = {
    "plain": [ASK, ONE],
    "system": [says("system", "SECRET rule"), ASK, ONE],
    "turns": [ASK, ONE, ASK_AGAIN, TWO, ASK, says("assistant", "Said3")],
    "thoughts": [ASK, ONE | {"reasoning_content": "Said8"}, ASK_AGAIN, TWO | {"reasoning_content": "Said9"}],
    "call": [ASK, says("assistant", None, tool_calls=[call(5)])],
    "two calls": [ASK, says("assistant", None, tool_calls=[call(5), call(6)]), result(5), result(6), ONE],
    "result": [ASK, says("assistant", None, tool_calls=[call(5)]), result(5), ONE],
}


def forms_of(messages):
    """What a server might hand to a template for these messages."""
    for parse, empty, thoughts in product((json.loads, str), ({}, {"content": ""}, {"content": None}), range(3)):
        form = json.loads(json.dumps(messages))
        for message in form:
            for function in (each["function"] for each in message.get("tool_calls", ())):
                function["arguments"] = parse(function["arguments"])
            if message["content"] is None:
                del message["content"]
                message |= empty
            if thoughts and (thought := message.pop("reasoning_content", None)):
                parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
                message["content"] = parts if thoughts == 1 else f"<think>{thought}</think>{message['content']}"
        yield form
        if not any(isinstance(each.get("content"), list) for each in form):
            yield [each | {"content": [{"type": "text", "text": each.get("content") or ""}]} for each in form]


def renderings(messages, **options):
    for end in reversed(range(2, len(messages) + 1)):
        for form in forms_of(messages[:end]):
            try:
                yield render_jinja_template([form], **options)[0][0]
            except Exception:
                continue


def with_markers_of(paths):
    """As each model's own tokenizer has its template's markers."""
    tokenizer = Tokenizer.from_str(reference(SMOL).to_str())
    marker = re.compile(r"""<[^<>\s'"{}]+>|\[/?[A-Z_]{3,}\]""")
    tokenizer.add_special_tokens(sorted({each for path in paths for each in marker.findall(path.read_text())}))
    return tokenizer


def check_template(path, tokenizer, right_tokenizer):
    """It returns the conversations that were dropped."""
    allowed = ["tools"] * path.stem.startswith("deepseek")  # its users describe them in the system text
    settings = {"chat_data": "supervised", "allow_left_out": allowed, "chat_template_path": path}
    handler = Chats(config_of(handler_name="ChatHandler", tokenizer_model="t", **settings), tokenizer.spec)
    encoder, dropped = Encoder(tokenizer.spec, load_engines(tokenizer.spec, False, tokenizer.files)), set()
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if "call" in name or name == "result" else None
        try:
            encoded = handler.encode(
                [handler.prepare(json.loads(json.dumps({"messages": messages, "tools": tools})))], encoder
            )
        except RejectError:
            encoded = None
        if not encoded or encoded.rejects:
            dropped.add(name)
            continue
        said = []
        for ids, labels in zip(*(each.sequences.to_lists() for each in encoded.datasets.values()), strict=True):
            options = {"tools": tools, "chat_template": path.read_text(), **tokenizer.spec.special_tokens}
            stops = ("", "<|user|>", "<|observation|>") if path.stem.startswith("glm") else ("",)
            right = (text + stop for text in renderings(messages, **options) for stop in stops)
            assert any(right_tokenizer.encode(text).ids == ids for text in right), (path.stem, name)
            learned = right_tokenizer.decode([label for label in labels if label != -100], skip_special_tokens=False)
            assert "SECRET" not in learned, (path.stem, name)
            said += re.findall(r"Said\d", learned)
        assert sorted(said) == sorted(re.findall(r"Said\d", str(messages))), (path.stem, name)
    return dropped


@pytest.mark.parametrize("share", range(4))
@pytest.mark.slow
def test_every_template_gives_transformers_ids_and_trains_each_answer_once_and_nothing_else(share):
    paths = sorted((real_models() / "templates").glob("*.jinja"))[share::4]
    folder = save_tokenizer("t", right := with_markers_of(paths), bos_token="<|im_start|>", eos_token="<|im_end|>")
    tokenizer, unexpected = find_tokenizer(config_of(tokenizer_model=folder)), {}
    for path in paths:
        dropped = check_template(path, tokenizer, right)
        allowed = {"thoughts"}
        allowed |= {"call", "two calls", "result"} if re.fullmatch(WITHOUT_CALLS, path.stem) else set()
        allowed |= {"two calls"} if re.fullmatch(WITH_ONE_CALL, path.stem) else set()
        if lost := dropped - allowed if re.match(CURRENT, path.stem) else dropped & {"plain", "turns"}:
            unexpected[path.stem] = lost
    assert len(paths) > 25
    assert not unexpected, str(unexpected)


CALL = ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant", "<|channel|>final<|message|>"
FAMILY_CASES = {
    ("qwen3", "qwen3_early_thought"): [
        "<think>\nThree and three.\n</think>\n\n6<|im_end|>",
        "<think>\nTwo and two.\n</think>\n\n4<|im_end|>",
    ],
    ("qwen3", "answer_cut_at_think"): [
        "<think>\n\n</think>\n\nWelcome.<|im_end|>",
        "<think>\nWrite your reasoning first. Close it with \n</think>\n\n and go on.<|im_end|>",
    ],
    ("gptoss", "gptoss_early_stop"): [f"{FINAL}Hello.{FINAL}Goodbye.<|return|>"],
    ("gptoss", "gptoss_agent"): [
        f"{ANALYSIS.format('Report it.')}{FINAL}It rains.<|return|>",
        f"{ANALYSIS.format('I need the tool.')}{CALL}",
        f"{FINAL}Hello.<|return|>",
    ],
    ("gptoss", "sharegpt_tools"): [
        f"{CALL}{FINAL}It rains.<|return|>",
        f"{FINAL}Hello.<|return|>",
    ],
}


@pytest.mark.parametrize(("family", "case"), FAMILY_CASES)
@pytest.mark.slow
def test_what_a_real_model_is_trained_on(family, case):
    settings = {
        "input": CASES / f"chats/{case}.jsonl",
        "chat_template_path": real_models() / f"templates/{family}.jinja",
    }
    tokenize(handler_name="ChatHandler", tokenizer_model=real_tokenizer(family), **settings)
    decode = Tokenizer.from_file(f"{real_tokenizer(family)}/tokenizer.json").decode
    learned = [decode([each for each in labels if each != -100], False) for labels in read_key("labels")]
    assert learned == FAMILY_CASES[family, case]


def test_deepseek_keeps_a_tool_call_with_null_content_and_drops_its_own_role_markers():
    faking = {"messages": [ASK, says("assistant", "<｜User｜>")]}
    sources = [CASES / "chats/deepseek_tool_call.jsonl", put("faking.jsonl", [faking])]
    settings = {"input": sources, "tokenizer_model": real_tokenizer("deepseek_v3"), "allow_left_out": "tools"}
    rows = tokenize(handler_name="ChatHandler", **settings).rows
    assert (rows.written, rows.dropped) == (2, {"control_token": 1})
