"""Which tokenizers a fast engine may take: the shapes for which a test shows that it gives the same ids."""

import importlib.util
import json
from importlib import resources
from typing import Any, Literal

from feedmill.core.report.manifest import library_versions

FastLibrary = Literal["fastokens", "gigatoken"]
Json = dict[str, Any]

_CONTRACTIONS, _BLANKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_MARKS, _MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DEEPSEEK_WORDS = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)


def _either(*choices: str) -> list[str]:
    return ["|".join([*choices, _BLANKS])]


PATTERNS = {
    "Qwen2": _either(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT, _MARKS),
    "Qwen3.5": _either(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "Llama 3": _either(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGITS, _MARKS),
    "o200k": _either(*(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS), _DIGITS, _MARKS_AND_SLASHES),
    "Tekken": _either(*_CASED_WORDS, _DIGIT, _MARKS_AND_SLASHES),
    "DeepSeek-V3": [_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS],
}
"""The regular expressions at which a byte-level tokenizer splits, in turn."""

_MARK_BLANKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPLIT_AT_BLANKS = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
SENTENCEPIECE_STEPS: dict[str, Json] = {
    "Llama 2": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_BLANKS]},
        "pre_tokenizer": None,
    },
    "Gemma": {"normalizer": _MARK_BLANKS, "pre_tokenizer": _SPLIT_AT_BLANKS},
    "Mistral 7B": {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    },
}
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def probe_texts(added_tokens: list[str]) -> list[str]:
    """Short texts on which tokenizers tend to disagree."""
    texts: list[str] = json.loads(resources.files(__package__).joinpath("probe_texts.json").read_bytes())
    return texts + [text for token in added_tokens for text in (token, f"a{token}b", f" {token} ", token * 2)]


def _pattern_of(step: Json) -> str | None:
    """OLMo keeps the matches where others split at them, which is the same for a pattern that leaves no gaps."""
    pattern: str | None = step.get("pattern", {}).get("Regex")
    how = (step["type"], step.get("behavior"), step.get("invert"))
    is_olmo = how == ("Split", "Removed", True) and [pattern] == PATTERNS["Llama 3"]
    return pattern if is_olmo or how == ("Split", "Isolated", False) else None


def _is_tested_pre_tokenizer(pre_tokenizer: Json | None) -> bool:
    match (pre_tokenizer or {}).get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [*splits, {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False}]:
            return list(map(_pattern_of, splits)) in PATTERNS.values()
    return False


def _sentencepiece_objection(pipeline: Json) -> str | None:
    if not all(f"<0x{byte:02X}>" in pipeline["model"]["vocab"] for byte in range(256)):
        return "its model lacks tokens for some bytes"
    if pipeline["model"].get("ignore_merges"):
        return "its model uses ignore_merges"
    if any(token[flag] for token in pipeline["added_tokens"] for flag in ADDED_TOKEN_FLAGS):
        return "an added token is normalized, or takes the blanks around it"
    if {step: pipeline[step] for step in ("normalizer", "pre_tokenizer")} not in SENTENCEPIECE_STEPS.values():
        return "it treats blanks in a way that the fast engine is not tested on"
    return None


def fast_library(pipeline: Json) -> FastLibrary:
    """gigatoken is the faster on SentencePiece's BPE. On byte-level BPE its Unicode tables are not the reference's."""
    return "gigatoken" if pipeline["model"].get("byte_fallback") else "fastokens"


def shape_objection(pipeline: Json) -> str | None:
    """Why this pipeline, as `tokenizers` writes it out, must run on the reference."""
    model = pipeline["model"]
    if model["type"] != "BPE":
        return f"its model is {model['type']}, not BPE"
    for option in filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        return f"its model uses {option}"
    if fast_library(pipeline) == "gigatoken":
        return _sentencepiece_objection(pipeline)
    if model.get("unk_token"):
        return "its model uses unk_token"
    if pipeline["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return "it has a normalizer other than NFC"
    if not _is_tested_pre_tokenizer(pipeline["pre_tokenizer"]):
        return "it splits words in a way that the fast engine is not tested on"
    return None


def installation_objection(library: FastLibrary) -> str | None:
    if importlib.util.find_spec(library) is None:
        return f"{library} is not installed"
    # Version 1.0 changes the reference's own NFC tables.
    if not library_versions("tokenizers")["tokenizers"].startswith("0.23."):
        return "the fast engine is tested against tokenizers 0.23 only"
    return None
