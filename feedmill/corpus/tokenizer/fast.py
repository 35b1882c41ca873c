"""The fast engines, and the texts that they must leave to the reference."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import orjson

from feedmill.corpus.ragged import Ragged
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.shapes import ADDED_TOKEN_FLAGS, Json

Encode = Callable[[list[str]], Ragged]
MODEL_START = b', "model": {"type": "BPE"'
"""`describe` writes the model last, so the rest can be changed without parsing megabytes of vocabulary."""


def _load_fastokens(pipeline: bytes) -> Encode:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(pipeline.decode())

    def encode(texts: list[str]) -> Ragged:
        ids, offsets = tokenizer.encode_batch_flat(texts)
        return Ragged(np.frombuffer(ids, "<i4"), np.diff(np.frombuffer(offsets, "<i8")))

    return encode


def _load_gigatoken(pipeline: bytes) -> Encode:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(pipeline)

    def encode(texts: list[str]) -> Ragged:
        lists = tokenizer.encode_batch(texts, parallel=False).layout
        return Ragged(lists.content.data.view("<i4"), np.diff(lists.offsets.data))

    return encode


def _overlapping(added_tokens: list[Json]) -> list[str]:
    """The normalized tokens that can share text with others. The reference finds those others first; fastokens not."""
    late, early = ([each["content"] for each in added_tokens if each["normalized"] == kind] for kind in (True, False))
    if early and any(token[flag] for token in added_tokens for flag in ("single_word", "lstrip", "rstrip")):
        return late
    starts = {token[:at] for token in early for at in range(1, len(token))} if late else set()
    ends = {token[at:] for token in early for at in range(1, len(token))} if late else set()
    return [
        token
        for token in late
        if any(token in other or other in token for other in early)
        or any(token[:at] in ends or token[at:] in starts for at in range(1, len(token)))
    ]


class FastEngine:
    def __init__(self, pipeline: bytes, spec: TokenizerSpec) -> None:
        head, model_start, model = pipeline.partition(MODEL_START)
        steps = orjson.loads(head + b"}") | dict.fromkeys(["post_processor", "decoder", "truncation", "padding"])
        flags = dict.fromkeys(ADDED_TOKEN_FLAGS, False) | {"special": True}
        added = [token for token in steps["added_tokens"] if token["content"] not in spec.stop_words]
        added += [{"id": spec.token_ids[word], "content": word, **flags} for word in dict.fromkeys(spec.stop_words)]
        self.added_tokens = [token["content"] for token in added]
        steps["added_tokens"] = [token for token in added if not (spec.spells_control_tokens and token["special"])]
        load = _load_fastokens if spec.fast_library == "fastokens" else _load_gigatoken
        self._encode = load(orjson.dumps(steps)[:-1] + model_start + model)
        self._has_nfc = steps["normalizer"] == {"type": "NFC"}
        forms = {form for token in _overlapping(added) for form in (token, self._normalize(token))}
        self._risky = re.compile("|".join(map(re.escape, forms))) if forms else None

    def _normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._has_nfc else text

    def _is_risky(self, text: str) -> bool:
        assert self._risky
        return bool(self._risky.search(text) or (self._has_nfc and self._risky.search(self._normalize(text))))

    def _encode_or_halve(self, texts: list[str], reference: Encode, routed: list[str]) -> list[Ragged]:
        try:
            return [self._encode(texts)] if texts else []
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException:  # a Rust panic is no Exception
            if len(texts) == 1:
                routed += texts
                return [reference(texts)]
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            return [part for half in halves for part in self._encode_or_halve(half, reference, routed)]

    def encode(self, texts: list[str], reference: Encode) -> tuple[Ragged, int]:
        """The ids, and how many texts went to the reference because this engine fails on them or may be wrong."""
        risky = [number for number, text in enumerate(texts) if self._is_risky(text)] if self._risky else []
        routed = [texts[number] for number in risky]
        parts, start = [], 0
        for number in [*risky, len(texts)]:
            parts += self._encode_or_halve(texts[start:number], reference, routed)
            if number < len(texts):
                parts.append(reference([texts[number]]))
            start = number + 1
        return parts[0] if len(parts) == 1 else Ragged.concatenate(parts), len(routed)
