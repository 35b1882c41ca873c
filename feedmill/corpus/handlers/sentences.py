"""Sentence splitting with NLTK's Punkt models."""

import functools
from itertools import pairwise
from typing import Any

from feedmill.core.errors import ConfigError, import_extra
from feedmill.core.hashing import key_of
from feedmill.core.report.manifest import library_versions

# Megatron splits this much at a time, which ends a sentence there.
CHUNK_CHARACTERS = 1_000_000


@functools.cache
def _load_model(language: str) -> Any:
    import_extra("nltk", "sentences", "split_sentences")
    from nltk.tokenize.punkt import PunktTokenizer

    try:
        return PunktTokenizer(language)
    except (LookupError, OSError, ValueError) as error:
        raise ConfigError(
            f"split_sentences needs NLTK's Punkt model for {language}, which is not installed. "
            "Check lang, then run: python -m nltk.downloader punkt_tab (or set NLTK_DATA to a folder that has it)."
        ) from error


class SentenceSplitter:
    def __init__(self, language: str, keep_newlines: bool) -> None:
        self._language, self._keep_newlines = language, keep_newlines

    def fingerprint(self) -> str:
        learned = _load_model(self._language)._params
        # Looking a word up adds it to the contexts, with the value 0.
        contexts = [item for item in learned.ortho_context.items() if item[1]]
        tables = (learned.abbrev_types, learned.collocations, learned.sent_starters, contexts)
        return key_of(library_versions("nltk")["nltk"], [sorted(table) for table in tables])

    def split(self, text: str) -> list[str]:
        sentences: list[str] = []
        for offset in range(0, len(text), CHUNK_CHARACTERS):
            chunk = text[offset : offset + CHUNK_CHARACTERS]
            spans = list(_load_model(self._language).span_tokenize(chunk))
            if self._keep_newlines:
                spans = list(pairwise([*(start for start, _ in spans), len(chunk)]))
            sentences += (chunk[start:end] for start, end in spans)
        return sentences
