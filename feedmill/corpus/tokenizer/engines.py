"""The engines that turn text into ids. Each process builds its own, once, from the work folder's files."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import numpy as np
from tokenizers import AddedToken, Tokenizer

from feedmill.core.errors import ConfigError, NotReadyError, first_line
from feedmill.core.hashing import key_of
from feedmill.core.process import release_memory
from feedmill.corpus.ragged import Integers, Ragged
from feedmill.corpus.tokenizer import files
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.fast import FastEngine
from feedmill.corpus.tokenizer.files import PIPELINE_FILE, hash_files
from feedmill.corpus.tokenizer.resolve import ResolvedTokenizer
from feedmill.corpus.tokenizer.shapes import probe_texts

MOST_LOADED = 3
MOST_PROBED_TOKENS = 1000  # Gemma has thousands that are all alike
# The reference holds about 100 bytes a token while it encodes, so it gets a batch in this many parts.
REFERENCE_PARTS = 4


class Reference(Protocol):
    def encode(self, texts: list[str], with_special: bool = False) -> Ragged: ...
    def decode(self, ids: list[int]) -> str: ...
    def token_id(self, token: str) -> int | None: ...
    def offsets(self, text: str) -> list[tuple[int, int]] | None:
        """Each token's characters, if the tokenizer can tell."""

    @property
    def token_bytes(self) -> Integers | None:
        """By id, the length of a token's text in UTF-8."""


def _as_special(words: list[str]) -> list[AddedToken]:
    return [AddedToken(word, special=True, normalized=False) for word in words]


def _sentencepiece_bytes(token: str) -> int:
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", token) else len(token.replace("▁", " ").encode())


class PipelineReference:
    def __init__(self, pipeline: bytes, spec: TokenizerSpec) -> None:
        self._tokenizer, self._spec = Tokenizer.from_buffer(pipeline), spec
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.post_processor = None  # its ids are in the spec, and it would trim offsets
        self._tokenizer.add_special_tokens(_as_special(spec.stop_words))
        self._tokenizer.encode_special_tokens = spec.spells_control_tokens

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

    @cached_property
    def token_bytes(self) -> Integers | None:
        if not self._spec.file_fingerprint:  # only the fast engines' shapes are known to keep a text's bytes
            return None
        vocabulary = self._tokenizer.get_vocab()
        measure = len if self._spec.fast_library == "fastokens" else _sentencepiece_bytes
        table = np.zeros(max(vocabulary.values()) + 1, np.int32)
        table[list(vocabulary.values())] = list(map(measure, vocabulary))
        for number, token in self._tokenizer.get_added_tokens_decoder().items():
            table[number] = len(token.content.encode())
        return table


class TransformersReference:
    token_bytes = None

    def __init__(self, contents: dict[str, bytes], spec: TokenizerSpec) -> None:
        from feedmill.corpus.tokenizer.describe import load_with_transformers

        with files.as_folder(contents) as folder:
            self._tokenizer = load_with_transformers(folder, spec.trust_remote_code)
        self._tokenizer.add_tokens(_as_special(spec.stop_words), special_tokens=True)
        self._options = {"split_special_tokens": True} if spec.spells_control_tokens else {}
        self._lock = threading.Lock()  # a class with code of its own may keep state between calls

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        with self._lock:
            encodings = (self._tokenizer(text, add_special_tokens=with_special, **self._options) for text in texts)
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
    pipeline = contents[PIPELINE_FILE]
    if spec.objection or not wants_fast:
        return Engines(PipelineReference(pipeline, spec))
    with ThreadPoolExecutor(1) as pool:  # fastokens loads without the GIL
        loading = pool.submit(FastEngine, pipeline, spec)
        reference = PipelineReference(pipeline, spec)
        release_memory()  # parsing a large vocabulary takes several times what the engine keeps
    release_memory()
    if error := loading.exception():
        return Engines(reference, note=f"The fast engine was not used: it refuses the tokenizer ({first_line(error)}).")
    fast = loading.result()
    texts = probe_texts(fast.added_tokens[:: len(fast.added_tokens) // MOST_PROBED_TOKENS + 1])
    results = fast.encode(texts, reference.encode)[0].to_lists(), reference.encode(texts).to_lists()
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


def refuse_unspellable_tokens(tokenizer: ResolvedTokenizer) -> None:
    """A Unigram model finds a special token in its own vocabulary, even when it is told not to look for it."""
    spec = tokenizer.spec
    reference = load_engines(spec, wants_fast=False, contents=tokenizer.files).reference
    for token, ids in zip(spec.control_ids, reference.encode(list(spec.control_ids)).to_lists(), strict=True):
        if spec.control_ids[token] in ids:
            raise ConfigError(f"{spec.name} has no way to write {token} as plain text. Remove control_tokens=text.")


def _read_stored(spec: TokenizerSpec) -> dict[str, bytes]:
    contents = files.read_files(spec.folder)
    if hash_files(contents) != spec.fingerprint:
        raise NotReadyError(
            f"{spec.folder}: the tokenizer's copy is missing or damaged. Run again. "
            "Workers on other machines need a work_dir that they can all reach."
        )
    return contents
