"""Made-up chat templates and conversations, and reading what a run trains."""

import functools
from itertools import groupby

from transformers import PreTrainedTokenizerFast

from support.corpus import SMOL, XLMR, folder_of, read_key, reference, tokenize
from support.files import put

END = "<|im_end|>"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
WITH_BOS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Thoughts are kept only after the last question, where a missing one is written as empty.
STRIPS_THOUGHTS = """\
{% set last = namespace(question=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}
{% set thought = m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '' %}
{% set said = m.content.split('</think>')[-1] if m.role == 'assistant' else m.content %}
{% set shows = m.role == 'assistant' and loop.index0 > last.question and (loop.last or thought) %}
<|im_start|>{{ m.role }}
{% if shows %}<think>{{ thought }}</think>{% endif %}{{ said }}\
{% for call in m.tool_calls %}<call>{{ call.function.name }}</call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}\n{% endfor %}" + ASK
)
PLAIN = (
    "{% for m in messages %}{{ 'Question' if m.role == 'user' else 'Answer' }}: "
    + "{{ m.content }}{{ eos_token }}\n{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(*contents):
    return [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(contents)]


def calling(arguments, content=None):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"function": {"name": "add", "arguments": arguments}}],
    }


def run(records, template=None, tokenizer=SMOL, **settings):
    put("in.jsonl", [{"messages": each} if isinstance(each, list) else each for each in records])
    path = template and put("template.jinja", template.encode())
    settings.setdefault("tokenizer_model", folder_of(tokenizer))
    return tokenize(handler_name="ChatHandler", chat_template_path=path, **settings)


@functools.cache
def oracle(name):
    """transformers' own `apply_chat_template`, on the ids of the tokenizer's file."""
    special = {"bos_token": "<s>", "eos_token": "</s>"} if name == XLMR else {"eos_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast.from_pretrained(folder_of(name), **{} if name == SMOL else special)


def trained(side="", name=SMOL):
    """For each sample, the text of each trained run."""
    samples = []
    for ids, labels in zip(read_key(f"{side}input_ids"), read_key(f"{side}labels"), strict=True):
        assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
        runs = [list(run) for is_trained, run in groupby(labels, lambda label: label != -100) if is_trained]
        samples.append([reference(name).decode(run, skip_special_tokens=False) for run in runs])
    return samples


def assert_ids(conversations, template=None, name=SMOL, side="", **options):
    right = oracle(name).apply_chat_template(conversations, chat_template=template, return_dict=False, **options)
    assert read_key(f"{side}input_ids") == right
