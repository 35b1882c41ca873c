"""The engines that turn text into ids. Each process builds its own, once, from the work folder's files."""

import os
import re
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import orjson
from tokenizers import AddedToken, Tokenizer

from feedmill.core.errors import ConfigError, NotReadyError, first_line
from feedmill.core.hashing import key_of
from feedmill.corpus.ragged import Ragged
from feedmill.corpus.tokenizer import files
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.resolve import PIPELINE_FILE, ResolvedTokenizer, hash_files
from feedmill.corpus.tokenizer.shapes import probe_texts

MOST_LOADED = 3
# The reference holds about 100 bytes a token while it encodes, so it gets a batch in this many parts.
REFERENCE_PARTS = 4


class Reference(Protocol):
    def encode(self, texts: list[str], with_special: bool = False) -> Ragged: ...
    def decode(self, ids: list[int]) -> str: ...
    def token_id(self, token: str) -> int | None: ...
    def offsets(self, text: str) -> list[tuple[int, int]] | None:
        """Each token's characters, if the tokenizer can tell."""


def _as_special(words: list[str]) -> list[AddedToken]:
    return [AddedToken(word, special=True, normalized=False) for word in words]


class PipelineReference:
    def __init__(self, pipeline: str, spec: TokenizerSpec) -> None:
        self._tokenizer, self._spec = Tokenizer.from_str(pipeline), spec
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.post_processor = None  # its ids are in the spec, and it would trim offsets
        self._tokenizer.add_special_tokens(_as_special(spec.stop_words))

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        step = len(texts) // REFERENCE_PARTS + 1
        bare = Ragged.concatenate([self._encode(texts[at : at + step]) for at in range(0, len(texts) + 1, step)])
        return bare.wrap(self._spec.prefix_ids, self._spec.suffix_ids) if with_special else bare

    def _encode(self, texts: list[str]) -> Ragged:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_lists([encoding.ids for encoding in encodings])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).offsets)


class TransformersReference:
    def __init__(self, contents: dict[str, bytes], spec: TokenizerSpec) -> None:
        from feedmill.corpus.tokenizer.describe import load_with_transformers

        with files.as_folder(contents) as folder:
            self._tokenizer = load_with_transformers(folder, spec.trust_remote_code)
        self._tokenizer.add_tokens(_as_special(spec.stop_words), special_tokens=True)
        self._lock = threading.Lock()  # a class with code of its own may keep state between calls

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        with self._lock:
            encodings = (self._tokenizer(text, add_special_tokens=with_special) for text in texts)
            return Ragged.from_lists([each["input_ids"] for each in encodings])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def token_id(self, token: str) -> int | None:
        return cast(int | None, self._tokenizer.get_vocab().get(token))

    def offsets(self, text: str) -> list[tuple[int, int]] | None:
        if not self._tokenizer.is_fast:
            return None
        with self._lock:
            return list(self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"])


class FastEngine:
    def __init__(self, pipeline: str, spec: TokenizerSpec) -> None:
        import fastokens

        core = orjson.loads(pipeline) | dict.fromkeys(["post_processor", "decoder", "truncation", "padding"])
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        core["added_tokens"] = [token for token in core["added_tokens"] if token["content"] not in spec.stop_words] + [
            {"id": spec.token_ids[word], "content": word, **flags} for word in dict.fromkeys(spec.stop_words)
        ]
        self._tokenizer = fastokens.Tokenizer.from_json_str(orjson.dumps(core).decode())
        self.added_tokens = [token["content"] for token in core["added_tokens"]]
        # Where added tokens overlap, the reference matches those that are not normalized first; fastokens does not.
        normalized = [token["content"] for token in core["added_tokens"] if token["normalized"]]
        is_mixed = 0 < len(normalized) < len(self.added_tokens)
        self._has_nfc = core["normalizer"] == {"type": "NFC"}
        forms = {*normalized, *map(self._normalize, normalized)}
        self._risky = re.compile("|".join(map(re.escape, forms))) if is_mixed else None

    def _normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._has_nfc else text

    def _is_risky(self, text: str) -> bool:
        assert self._risky
        return bool(self._risky.search(text) or (self._has_nfc and self._risky.search(self._normalize(text))))

    def _encode_or_halve(self, texts: list[str], reference: Reference, routed: list[str]) -> list[Ragged]:
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException:  # a Rust panic is no Exception
            if len(texts) == 1:
                routed += texts
                return [reference.encode(texts)]
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            return [part for half in halves for part in self._encode_or_halve(half, reference, routed)]
        return [Ragged(np.frombuffer(ids, "<i4"), np.diff(np.frombuffer(offsets, "<i8")))]

    def encode(self, texts: list[str], reference: Reference) -> tuple[Ragged, int]:
        """The ids, and how many texts went to the reference because this engine fails on them or may be wrong."""
        risky = [number for number, text in enumerate(texts) if self._is_risky(text)] if self._risky else []
        routed = [texts[number] for number in risky]
        parts, start = [], 0
        for number in [*risky, len(texts)]:
            parts += self._encode_or_halve(texts[start:number], reference, routed)
            if number < len(texts):
                parts.append(reference.encode([texts[number]]))
            start = number + 1
        return parts[0] if len(parts) == 1 else Ragged.concatenate(parts), len(routed)


@dataclass(frozen=True)
class Engines:
    reference: Reference
    fast: FastEngine | None = None
    note: str | None = None
    """Why the fast engine was wanted and is not used."""


def build_engines(spec: TokenizerSpec, contents: dict[str, bytes], wants_fast: bool) -> Engines:
    # We bring our own threads. fastokens' own would split documents, which has given wrong ids before.
    os.environ["FASTOKENS_BPE_THREADS"] = "1"
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if spec.needs_transformers:
        return Engines(TransformersReference(contents, spec))
    pipeline = contents[PIPELINE_FILE].decode()
    if spec.objection or not wants_fast:
        return Engines(PipelineReference(pipeline, spec))
    with ThreadPoolExecutor(1) as pool:  # fastokens loads without the GIL
        loading = pool.submit(FastEngine, pipeline, spec)
        reference = PipelineReference(pipeline, spec)
    if error := loading.exception():
        return Engines(reference, note=f"The fast engine was not used: it refuses the tokenizer ({first_line(error)}).")
    fast = loading.result()
    texts = probe_texts(fast.added_tokens)
    results = fast.encode(texts, reference)[0].to_lists(), reference.encode(texts).to_lists()
    for text, ids, right_ids in zip(texts, *results, strict=True):
        if ids != right_ids:
            return Engines(reference, note=f"The fast engine was not used: it gives other ids for {text!r}.")
    return Engines(reference, fast)


_loading = threading.Lock()
_loaded: dict[str, Engines] = {}


def load_engines(spec: TokenizerSpec, wants_fast: bool, contents: dict[str, bytes] | None = None) -> Engines:
    """Built once in a process, from `contents` or else from the work folder."""
    key = key_of(spec.identity, spec.trust_remote_code, wants_fast and not spec.objection)
    with _loading:
        engines = _loaded.pop(key, None) or build_engines(spec, contents or _read_stored(spec), wants_fast)
        _loaded[key] = engines
        if len(_loaded) > MOST_LOADED:
            del _loaded[next(iter(_loaded))]
    return engines


def with_tokens(tokenizer: ResolvedTokenizer, stop_words: list[str], named_tokens: list[str]) -> ResolvedTokenizer:
    """The tokenizer with a prompt template's stop words as special tokens, and with the ids of the tokens it names."""
    if not stop_words and not named_tokens:
        return tokenizer
    spec = tokenizer.spec.model_copy(update={"stop_words": stop_words})
    reference = load_engines(spec, wants_fast=False, contents=tokenizer.files).reference
    token_ids = {token: reference.token_id(token) for token in [*stop_words, *named_tokens]}
    if missing := [token for token, number in token_ids.items() if number is None]:
        raise ConfigError(f"The template names the token {missing[0]}, which {spec.name} lacks. Check prompt_type.")
    return ResolvedTokenizer(spec.model_copy(update={"token_ids": token_ids}), tokenizer.files)


def _read_stored(spec: TokenizerSpec) -> dict[str, bytes]:
    contents = files.read_files(spec.folder)
    if hash_files(contents) != spec.fingerprint:
        raise NotReadyError(
            f"{spec.folder}: the tokenizer's copy is missing or damaged. Run again. "
            "Workers on other machines need a work_dir that they can all reach."
        )
    return contents
