"""Plain text, in Megatron-LM's dialect and in that of MindSpeed-LLM's GeneralPretrainHandler."""

from abc import abstractmethod
from typing import Any

import numpy as np

from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import Reject, RejectError, malformed
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import EMPTY_ROWS, Encoded, Handler, too_long
from feedmill.corpus.handlers.sentences import SentenceSplitter
from feedmill.corpus.ragged import Documents
from feedmill.corpus.readers.json_rows import describe_type
from feedmill.corpus.readers.rows import Fields, Record
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

UINT16_BELOW_VOCAB_SIZE = 65_500

Sample = list[list[str]]
"""For each of `json_keys`, the texts that become sequences."""


class PlainText(Handler):
    dtype = "int32"

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        self._config = config
        self._splitter = SentenceSplitter(config.lang, config.keep_newlines) if config.split_sentences else None
        self._eod_id = tokenizer.eod_id if config.append_eod else None
        if config.append_eod and self._eod_id is None:
            raise ConfigError(
                f"append_eod needs an EOS token, and {tokenizer.name} has none. "
                "Set eos_token in its tokenizer_config.json."
            )
        self.fields = Fields(dict.fromkeys(config.json_keys, "json_keys"))
        self.datasets = [f"{key}_{'sentence' if self._splitter else 'document'}" for key in config.json_keys]
        self.python_seconds_per_mb = 0.2 if self._splitter else 0.004

    def recipe(self) -> dict[str, Any]:
        return {"sentence model": self._splitter.fingerprint()} if self._splitter else {}

    @abstractmethod
    def _texts(self, key: str, value: object) -> list[str]: ...

    def prepare(self, record: Record) -> Sample:
        sample = [self._texts(key, record[key]) for key in self._config.json_keys]
        if splitter := self._splitter:
            return [[sentence for text in texts for sentence in splitter.split(text)] for texts in sample]
        return sample

    def _encode_key(self, samples: list[Sample], column: int, encoder: Encoder) -> Documents:
        texts = [text for sample in samples for text in sample[column]]
        sequences = encoder.encode(texts, with_special=not self._config.tokenizer_hf_no_include_special_tokens)
        return Documents(sequences, np.array([len(sample[column]) for sample in samples], np.int64))

    def _end_documents(self, documents: Documents) -> Documents:
        if self._eod_id is None:
            return documents
        last_sequences = (np.cumsum(documents.sizes) - 1)[documents.sizes > 0]
        return Documents(documents.sequences.append_to(last_sequences, self._eod_id), documents.sizes)


class MegatronText(PlainText):
    """Every record is a document, even an empty one. A list of texts is a document of several sequences."""

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        super().__init__(config, tokenizer)
        if tokenizer.vocab_size < UINT16_BELOW_VOCAB_SIZE and tokenizer.max_id <= np.iinfo(np.uint16).max:
            self.dtype = "uint16"

    def _texts(self, key: str, value: object) -> list[str]:
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list):
            raise malformed(f'field "{key}" is {describe_type(value)}, not text')
        if others := [item for item in value if not isinstance(item, str)]:
            raise malformed(f'field "{key}" is a list that holds {describe_type(others[0])}, not text')
        return value

    def encode(self, samples: list[Sample], encoder: Encoder) -> Encoded:
        encoded = Encoded({})
        encoded.counts[EMPTY_ROWS] = sum(not any(map(any, sample)) for sample in samples)
        for column, name in enumerate(self.datasets):
            documents = self._encode_key(samples, column, encoder)
            documents = documents.keep_sequences(documents.sequences.lengths > 0)
            encoded.datasets[name] = self._end_documents(documents)
            encoded.counts["empty_documents"] += int((documents.sizes == 0).sum())
        return encoded


class GeneralPretrainText(PlainText):
    """An empty text gives no document. A sequence that is too long is left out of its document."""

    def _texts(self, key: str, value: object) -> list[str]:
        if not isinstance(value, str):
            raise malformed(f'field "{key}" is {describe_type(value)}, not text')
        return [value] if value else []

    def prepare(self, record: Record) -> Sample:
        if not any(sample := super().prepare(record)):
            raise RejectError("empty_text")
        return sample

    def encode(self, samples: list[Sample], encoder: Encoder) -> Encoded:
        encoded, is_written = Encoded({}), np.zeros(len(samples), bool)
        limit, long_samples = self._config.seq_length, dict[int, Reject]()
        for column, name in enumerate(self.datasets):
            documents = self._end_documents(self._encode_key(samples, column, encoder))
            has_text, lengths = documents.sizes > 0, documents.sequences.lengths
            if limit and (is_long := lengths >= limit).any():
                owners = np.repeat(np.arange(len(samples)), documents.sizes)[is_long].tolist()
                long_samples |= {at: too_long(limit, n) for at, n in zip(owners, lengths[is_long], strict=True)}
                if self._config.on_too_long == "truncate":
                    documents = Documents(documents.sequences.head(np.minimum(lengths, limit - 1)), documents.sizes)
                    encoded.counts["truncated"] += len(owners)
                else:
                    documents = documents.keep_sequences(~is_long)
                    encoded.counts["sequences_too_long"] += len(owners)
            is_written |= documents.sizes > 0
            encoded.datasets[name] = Documents(documents.sequences, documents.sizes[has_text])
            encoded.counts["empty_fields"] += int((~has_text).sum())
        is_fatal = self._config.on_too_long == "fail"
        encoded.rejects = {at: why for at, why in long_samples.items() if is_fatal or not is_written[at]}
        return encoded
