"""Plain text, in Megatron-LM's dialect and in that of MindSpeed-LLM's GeneralPretrainHandler."""

from abc import abstractmethod
from itertools import compress
from operator import not_
from typing import Any

import numpy as np

from feedmill.core.reading.reasons import Reject, malformed
from feedmill.core.report.summaries import count
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import EMPTY_ROWS, Encoded, Handler, too_long
from feedmill.corpus.handlers.control_tokens import BOS_TWICE, ControlTokens
from feedmill.corpus.handlers.sentences import SentenceSplitter
from feedmill.corpus.ragged import Documents, Integers
from feedmill.corpus.readers.json_rows import describe_type
from feedmill.corpus.readers.rows import Fields, Record, Texts
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

UINT16_BELOW_VOCAB_SIZE = 65_500

Sample = list[list[str]]
"""For each of `json_keys`, the texts that become sequences."""
Samples = list[Sample] | Texts


class PlainText(Handler):
    dtype = "int32"

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._splitter = SentenceSplitter(config.lang, config.keep_newlines) if config.split_sentences else None
        self.eod = tokenizer.eod(config.eod_token) if config.append_eod else None
        self.takes_texts = len(config.json_keys) == 1 and not self._splitter
        self._with_special = not config.tokenizer_hf_no_include_special_tokens
        self._control_tokens = ControlTokens(tokenizer, self._with_special)
        self.fields = Fields(dict.fromkeys(config.json_keys, "json_keys"))
        self.datasets = [f"{key}_{'sentence' if self._splitter else 'document'}" for key in config.json_keys]
        self.python_seconds_per_mb = 0.2 if self._splitter else 0.004

    def recipe(self) -> dict[str, Any]:
        return {"sentence model": self._splitter.fingerprint()} if self._splitter else {}

    def warnings(self, counts: dict[str, int]) -> list[str]:
        warnings = []
        if self.eod and not self._config.eod_token and (plain := self._tokenizer.plain_end_of_text()):
            warnings.append(
                f"Documents end with {self.eod[0]}, which is this model's EOS because it ends a chat's turns. "
                f"Pretraining text usually ends with {plain}. Choose one in eod_token."
            )
        if twice := counts.get(BOS_TWICE):
            warnings.append(
                f"{count(twice, 'document')} got BOS twice, since the text starts with it too. "
                "Remove it from the text, or set tokenizer_hf_no_include_special_tokens=true."
            )
        return warnings

    @abstractmethod
    def _texts(self, key: str, value: object) -> list[str]: ...

    def prepare(self, record: Record) -> Sample:
        sample = [self._texts(key, record[key]) for key in self._config.json_keys]
        if splitter := self._splitter:
            return [[sentence for text in texts for sentence in splitter.split(text)] for texts in sample]
        return sample

    def _encode_key(self, samples: Samples, column: int, encoder: Encoder) -> Documents:
        if isinstance(samples, Texts):
            texts, sizes = self._sequences_of(samples)
        else:
            texts = [text for sample in samples for text in sample[column]]
            sizes = np.array([len(sample[column]) for sample in samples], np.int64)
        return Documents(encoder.encode(texts, self._with_special), sizes)

    def _screened(self, columns: list[Documents], encoder: Encoder) -> dict[int, Reject]:
        if not self.screen:
            return {}
        added = (len(self._tokenizer.prefix_ids) + len(self._tokenizer.suffix_ids)) * self._with_special
        texts = [each.sequences.joined(each.sizes) for each in columns]
        tokens = np.sum([text.lengths - added * each.sizes for text, each in zip(texts, columns, strict=True)], axis=0)
        return self.screen.rejects(texts, tokens, encoder)

    @abstractmethod
    def _finish(self, samples: Samples, columns: list[Documents]) -> Encoded: ...

    def encode(self, samples: Samples, encoder: Encoder) -> Encoded:
        columns = [self._encode_key(samples, column, encoder) for column in range(len(self.datasets))]
        is_kept = np.ones(len(samples), bool)
        if rejects := self._screened(columns, encoder):
            is_kept[list(rejects)] = False
            samples = type(samples)(compress(samples, is_kept.tolist()))  # type: ignore[arg-type]
            columns = [each.keep(is_kept) for each in columns]
        encoded, places = self._finish(samples, columns), np.flatnonzero(is_kept)
        encoded.rejects = {int(places[at]): why for at, why in encoded.rejects.items()} | rejects
        for documents in columns:
            encoded.counts.update(self._control_tokens.count_in(documents))
        return encoded

    def _sequences_of(self, texts: Texts) -> tuple[list[str], Integers]:
        """Those that become sequences, and how many each document gets."""
        return texts, np.ones(len(texts), np.int64)

    def _end_documents(self, documents: Documents) -> Documents:
        if not self.eod:
            return documents
        last_sequences = (np.cumsum(documents.sizes) - 1)[documents.sizes > 0]
        return Documents(documents.sequences.append_to(last_sequences, self.eod[1]), documents.sizes)


class MegatronText(PlainText):
    """Every record is a document, even an empty one. A list of texts is a document of several sequences."""

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        super().__init__(config, tokenizer)
        new = len(tokenizer.new_tokens)
        if tokenizer.vocab_size + new < UINT16_BELOW_VOCAB_SIZE and tokenizer.max_id + new <= np.iinfo(np.uint16).max:
            self.dtype = "uint16"

    def _texts(self, key: str, value: object) -> list[str]:
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list):
            raise malformed(f'field "{key}" is {describe_type(value)}, not text')
        if others := [item for item in value if not isinstance(item, str)]:
            raise malformed(f'field "{key}" is a list that holds {describe_type(others[0])}, not text')
        return value

    def _finish(self, samples: Samples, columns: list[Documents]) -> Encoded:
        encoded = Encoded({})
        filled = samples if isinstance(samples, Texts) else [any(map(any, sample)) for sample in samples]
        encoded.counts[EMPTY_ROWS] = 0 if all(filled) else sum(map(not_, filled))
        for column, name in enumerate(self.datasets):
            documents = columns[column]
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

    def _sequences_of(self, texts: Texts) -> tuple[list[str], Integers]:
        return list(filter(None, texts)), np.fromiter(map(bool, texts), np.int64, len(texts))

    def _finish(self, samples: Samples, columns: list[Documents]) -> Encoded:
        encoded, is_written, texts_in_row = Encoded({}), np.zeros(len(samples), bool), np.zeros(len(samples), int)
        limit, long_samples = self._config.seq_length, dict[int, Reject]()
        for column, name in enumerate(self.datasets):
            documents = self._end_documents(columns[column])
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
            texts_in_row += has_text
        encoded.counts["empty_fields"] = int((len(self.datasets) - texts_in_row)[texts_in_row > 0].sum())
        is_fatal = self._config.on_too_long == "fail"
        encoded.rejects = {at: why for at, why in long_samples.items() if is_fatal or not is_written[at]}
        encoded.rejects |= dict.fromkeys(np.flatnonzero(texts_in_row == 0).tolist(), Reject("empty_text"))
        return encoded
