"""Which tokenizers the fast engine may take: the shapes for which a test shows that it gives the same ids."""

import importlib.util
import json
from importlib import resources
from typing import Any

from feedmill.core.report.manifest import library_versions

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
BPE_OPTIONS_OFF = ("dropout", "unk_token", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")

Json = dict[str, Any]


def probe_texts(added_tokens: list[str]) -> list[str]:
    """Short texts on which tokenizers tend to disagree."""
    texts: list[str] = json.loads(resources.files(__package__).joinpath("probe_texts.json").read_bytes())
    return texts + [text for token in added_tokens for text in (token, f"a{token}b", f" {token} ", token * 2)]


def _is_tested_pre_tokenizer(pre_tokenizer: Json | None) -> bool:
    match (pre_tokenizer or {}).get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in (QWEN_PATTERN, LLAMA3_PATTERN)
    return False


def shape_objection(pipeline: Json) -> str | None:
    """Why this pipeline, as `tokenizers` writes it out, must run on the reference."""
    model = pipeline["model"]
    if model["type"] != "BPE":
        return f"its model is {model['type']}, not byte-level BPE"
    if options := [option for option in BPE_OPTIONS_OFF if model.get(option)]:
        return f"its model uses {options[0]}"
    if pipeline["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return "it has a normalizer other than NFC"
    if not _is_tested_pre_tokenizer(pipeline["pre_tokenizer"]):
        return "it splits words in a way that the fast engine is not tested on"
    return None


def installation_objection() -> str | None:
    if importlib.util.find_spec("fastokens") is None:
        return "fastokens is not installed"
    # Version 1.0 changes the reference's own NFC tables.
    if not library_versions("tokenizers")["tokenizers"].startswith("0.23."):
        return "the fast engine is tested against tokenizers 0.23 only"
    return None
