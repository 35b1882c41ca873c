"""Which of `tokenize`'s settings go with which handler."""

from collections.abc import Iterator

from feedmill.core import storage
from feedmill.corpus.keys import (
    CHAT,
    INSTRUCTION,
    MEGATRON,
    PAIRWISE,
    PLAIN_TEXT,
    PROCESS_REWARD,
    TEMPLATED,
    TokenizeKeys,
)
from feedmill.corpus.megatron.names import MASK, RL_PROMPTS

MOST_REPEATS = 1000
TEMPLATE_ROLES = ("prompt", "query", "response", "history", "system", "chosen", "rejected")
CHAT_FIELDS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system",),
    "prompt": ("prompt", "instruction"),
    "query": ("input", "context"),
    "history": ("history",),
    "response": ("completion", "output", "response"),
    "chosen": ("chosen", "chosen_messages"),
    "rejected": ("rejected", "rejected_messages"),
    "thought": ("reasoning_content", "thinking", "reasoning"),
    "label": ("label", "kto_tag", "weight"),
    "loss_mask": ("loss_mask",),
}
"""For each of ChatHandler's roles, the fields that it is looked for in."""
CHAT_TEMPLATE_KEYS = ("chat_template_kwargs", "chat_template_path", "chat_date", "parse_tool_arguments")
CHAT_KEYS = ("chat_data", "train_on", *CHAT_TEMPLATE_KEYS, "allow_left_out", "rewritten_turns")
TEMPLATE_KEYS = ("prompt_type", "prompt_type_path", "enable_thinking")
RENDERING_ARGUMENTS = ("messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message")

USED_BY = {
    **dict.fromkeys(["json_keys", "tokenizer_hf_no_include_special_tokens", "keep_newlines", "lang"], PLAIN_TEXT),
    **dict.fromkeys(TEMPLATE_KEYS, (*TEMPLATED, PROCESS_REWARD)),
    **dict.fromkeys(["placeholder_token", "reward_tokens"], (PROCESS_REWARD,)),
    "append_eod": (*PLAIN_TEXT, INSTRUCTION),
    "allow_new_tokens": (*TEMPLATED, PROCESS_REWARD, *PLAIN_TEXT),
    "map_keys": (*TEMPLATED, CHAT),
    "dataset_additional_keys": RL_PROMPTS,
}


def unused(config: TokenizeKeys) -> list[str]:
    """The keys that this config's other settings leave without effect."""
    keys = [key for key, handlers in USED_BY.items() if config.handler_name not in handlers]
    keys += [] if config.split_sentences else ["keep_newlines", "lang"]
    keys += ["part_mb", "parts_dir"] if config.merge else ["subset_mb", "keep_subsets"]
    keys += [] if config.is_mix else ["token_budget"] if config.valid_fraction else ["valid_seed", "token_budget"]
    keys += [] if config.is_arranged else ["seed"]
    keys += [] if config.exclude else ["exclude_tokens"]
    keys += [] if config.pack else ["n_subs"]
    return list(dict.fromkeys(keys))


def _changed(config: TokenizeKeys, *keys: str) -> list[str]:
    """The originals' own configs state `enable_thinking` at their defaults, whatever the handler."""
    changed = [key for key in keys if getattr(config, key) != type(config).model_fields[key].default]
    return [key for key in changed if key != "enable_thinking" or config.enable_thinking is True]


def _length_problems(config: TokenizeKeys) -> Iterator[str]:
    if not config.seq_length:
        yield from (f"{key} needs seq_length." for key in _changed(config, "pack", "on_too_long"))
    if config.neat_pack and not config.pack:
        yield "neat_pack needs pack."
    if config.pack and (config.handler_name not in (INSTRUCTION, CHAT) or config.chat_data == "preference"):
        yield f"pack is only for supervised samples, from {INSTRUCTION} or {CHAT}."
    if config.on_too_long == "truncate" and config.handler_name in RL_PROMPTS:
        yield "on_too_long=truncate would cut off the end of a prompt, which asks for the answer. Use drop or fail."


def _role_problems(config: TokenizeKeys) -> Iterator[str]:
    roles = tuple(CHAT_FIELDS) if config.handler_name == CHAT else TEMPLATE_ROLES
    answers = ("chosen", "rejected") if config.handler_name == PAIRWISE else ("response",)
    mappings = [config.map_keys, *(source.map_keys for source in config.sources)]
    for role, field in (pair for each in mappings for pair in (each or {}).items()):
        if role not in roles:
            yield f"map_keys has no role {role}. The roles are {', '.join(roles)}."
        if role in answers and not field and config.handler_name in TEMPLATED:
            yield f"map_keys.{role} cannot be switched off: a row without an answer is dropped."
    for key in {"input_ids", MASK}.intersection(config.dataset_additional_keys):
        yield f"dataset_additional_keys cannot hold {key}, which is always written."


def _mix_problems(config: TokenizeKeys) -> Iterator[str]:
    if config.is_mix and len(config.json_keys) > 1:
        yield f"{_changed(config, 'sources', 'valid_fraction', 'merge')[0]} is for plain text with one of json_keys."
    if not (config.merge or config.is_plain_text):
        yield "merge is for plain text with one of json_keys."
    wrong_key = "map_keys" if config.is_plain_text else "json_keys"
    for source in config.sources:
        if wrong_key in source.own_keys:
            yield f"The source {source.name} has {wrong_key}, which this handler_name does not use."
        if source.valid_only and source.weight:
            yield f"The source {source.name} is valid_only, so it takes no weight."
        if not config.is_plain_text and (source.weight or 0) > MOST_REPEATS:
            yield f"The weight of {source.name} would repeat each row more than {MOST_REPEATS:,} times. Lower it."
    if all(source.valid_only for source in config.mix):
        yield "Every source is valid_only, which leaves nothing to train on."
    if len({source.name.lower() for source in config.sources}) < len(config.sources):
        yield "Two sources have the same name. Rename one."
    if config.is_mix and len({source.weight is None for source in config.sources if not source.valid_only}) > 1:
        yield "Give every source a weight, or none."
    if config.valid_fraction and config.handler_name == PROCESS_REWARD:
        yield "valid_fraction cannot tell which process rewards share a question. Use a source with valid_only."
    if config.valid_fraction == 1:
        yield "valid_fraction leaves nothing to train on. It is a share, such as 0.001."


def _output_problems(config: TokenizeKeys) -> Iterator[str]:
    if config.output_format != "megatron" and config.handler_name not in (INSTRUCTION, PAIRWISE, CHAT):
        yield f"output_format is for supervised and preference data, from {INSTRUCTION}, {PAIRWISE} or {CHAT}."
    if config.output_format == "bridge" and (config.handler_name == PAIRWISE or config.chat_data == "preference"):
        yield "output_format=bridge is for supervised data."
    inputs = (storage.real(each) for source in config.mix for each in source.input)
    if config.output_format == "datasets" and storage.real(config.output_prefix) in inputs:
        yield "output_format=datasets would turn the input folder into the output. Choose another output_prefix."
    if config.shuffle and config.is_plain_text:
        yield "shuffle is for post-training data. Megatron shuffles plain documents itself."
    if config.tokenizer_special_tokens and not config.is_plain_text:
        yield "tokenizer_special_tokens is for plain text."


def problems(config: TokenizeKeys) -> Iterator[str]:
    """A key that a replaced tool ignores is accepted. One whose being ignored would surprise is not."""
    if not config.tokenizer:
        yield "Name a tokenizer in tokenizer_name_or_path or tokenizer_model."
    if config.handler_name == MEGATRON:
        for key in _changed(config, "seq_length", "map_keys", *TEMPLATE_KEYS):
            yield f"{key} needs a handler_name. For plain text, that is GeneralPretrainHandler."
    if config.handler_name == CHAT:
        for key in _changed(config, *TEMPLATE_KEYS, "append_eod"):
            yield f"{key} is not for {CHAT}, which follows the chat template. See chat_template_kwargs."
        for key in set(RENDERING_ARGUMENTS).intersection(config.chat_template_kwargs or {}):
            yield f"chat_template_kwargs cannot set {key}."
    else:
        yield from (f"{key} needs handler_name={CHAT}." for key in _changed(config, *CHAT_KEYS))
    if config.eod_token and not (config.append_eod and config.is_plain_text):
        yield "eod_token is for plain text with append_eod=true."
    if config.control_tokens == "text" and not config.is_plain_text:
        yield "control_tokens=text is for plain text. A template's own special tokens must stay special."
    yield from _mix_problems(config)
    yield from _output_problems(config)
    yield from _length_problems(config)
    yield from _role_problems(config)
