"""The engines that turn text into ids. Each process builds its own, once, from the work folder's files."""

import os
import re
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import orjson

from feedmill.corpus.ragged import Ragged
from feedmill.corpus.tokenizer import files
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.resolve import PIPELINE_FILE, hash_files
from feedmill.corpus.tokenizer.shapes import probe_texts
from feedmill.errors import NotReadyError, first_line
from feedmill.hashing import key_of

MOST_LOADED = 2
# The reference holds about 100 bytes a token while it encodes, so it gets a batch in this many parts.
REFERENCE_PARTS = 4

# We bring our own threads. fastokens' own would split documents, which has given wrong ids before.
os.environ["FASTOKENS_BPE_THREADS"] = "1"
os.environ.setdefault("RAYON_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class Reference(Protocol):
    def encode(self, texts: list[str], with_special: bool = False) -> Ragged: ...
    def decode(self, ids: list[int]) -> str: ...


class PipelineReference:
    def __init__(self, pipeline: str, spec: TokenizerSpec) -> None:
        from tokenizers import Tokenizer

        self._tokenizer, self._spec = Tokenizer.from_str(pipeline), spec
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        step = len(texts) // REFERENCE_PARTS + 1
        bare = Ragged.concatenate([self._encode(texts[at : at + step]) for at in range(0, len(texts) + 1, step)])
        return bare.wrap(self._spec.prefix_ids, self._spec.suffix_ids) if with_special else bare

    def _encode(self, texts: list[str]) -> Ragged:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_lists([encoding.ids for encoding in encodings])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class TransformersReference:
    def __init__(self, contents: dict[str, bytes], spec: TokenizerSpec) -> None:
        from feedmill.corpus.tokenizer.describe import load_with_transformers

        with files.as_folder(contents) as folder:
            self._tokenizer = load_with_transformers(folder, spec.trust_remote_code)
        self._lock = threading.Lock()  # a class with code of its own may keep state between calls

    def encode(self, texts: list[str], with_special: bool = False) -> Ragged:
        with self._lock:
            return Ragged.from_lists(
                [self._tokenizer(text, add_special_tokens=with_special)["input_ids"] for text in texts]
            )

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


class FastEngine:
    def __init__(self, pipeline: str) -> None:
        import fastokens

        core = orjson.loads(pipeline) | dict.fromkeys(["post_processor", "decoder", "truncation", "padding"])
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
    if spec.needs_transformers:
        return Engines(TransformersReference(contents, spec))
    pipeline = contents[PIPELINE_FILE].decode()
    if spec.objection or not wants_fast:
        return Engines(PipelineReference(pipeline, spec))
    with ThreadPoolExecutor(1) as pool:  # fastokens loads without the GIL
        loading = pool.submit(FastEngine, pipeline)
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
    key = key_of(spec.model_dump(exclude={"name", "folder"}), wants_fast)
    with _loading:
        engines = _loaded.pop(key, None) or build_engines(spec, contents or _read_stored(spec), wants_fast)
        _loaded[key] = engines
        if len(_loaded) > MOST_LOADED:
            del _loaded[next(iter(_loaded))]
    return engines


def _read_stored(spec: TokenizerSpec) -> dict[str, bytes]:
    contents = files.read_files(spec.folder)
    if hash_files(contents) != spec.fingerprint:
        raise NotReadyError(
            f"{spec.folder}: the tokenizer's copy is missing or damaged. Run again. "
            "Workers on other machines need a work_dir that they can all reach."
        )
    return contents
