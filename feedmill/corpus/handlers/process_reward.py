"""Process reward data: a text with a placeholder after each step, and a label for each step."""

import numpy as np

from feedmill.core.errors import ConfigError
from feedmill.core.reading.reasons import MALFORMED, Reject, malformed
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.columns import require_text
from feedmill.corpus.handlers.samples import NO_TOKENS, SampleHandler, Samples
from feedmill.corpus.megatron.names import IGNORED, SUPERVISED_KEYS
from feedmill.corpus.ragged import Ragged, sum_groups
from feedmill.corpus.readers.rows import Fields, Record
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder

Sample = tuple[str, list[str]]


class ProcessRewards(SampleHandler):
    fields = Fields(dict.fromkeys(["input", "value"], ""), as_written=True)

    def __init__(self, config: TokenizeConfig, tokenizer: TokenizerSpec) -> None:
        super().__init__(config, SUPERVISED_KEYS)
        tokenizer.require_eos()

    def _prepare(self, record: Record) -> tuple[str, Sample]:
        if not isinstance(record["value"], list):
            raise malformed('field "value" is not a list of step labels')
        values, allowed = [require_text(value, "value") for value in record["value"]], self._config.reward_tokens
        if allowed is not None and (others := [value for value in values if value not in allowed]):
            raise malformed(f"the step label {others[0]!r} is not allowed", "List it in reward_tokens")
        return str(record["input"]), (require_text(record["input"], "input"), values)

    def _encode_samples(self, samples: list[Sample], encoder: Encoder) -> Samples:
        placeholder = self._config.placeholder_token
        words = list({placeholder: None} | {value: None for _, values in samples for value in values})
        word_ids = dict(zip(words, encoder.encode(words).to_lists(), strict=True))
        if len(word_ids[placeholder]) != 1:
            raise ConfigError(
                f"placeholder_token {placeholder!r} is {len(word_ids[placeholder])} tokens. Choose one token."
            )
        ids = encoder.encode([text for text, _ in samples])
        is_step = ids.ids == word_ids[placeholder][0]
        labels = Ragged(np.full_like(ids.ids, IGNORED), ids.lengths)
        batch, step_labels = Samples({"input_ids": ids, "labels": labels}), []
        for at, ((_, values), steps) in enumerate(zip(samples, sum_groups(is_step, ids.lengths).tolist(), strict=True)):
            if long := [value for value in values if len(word_ids[value]) != 1]:
                batch.rejects[at] = Reject(MALFORMED, f"the step label {long[0]!r} is not one token")
            elif steps != len(values):
                detail = f"{len(values)} step labels, but {steps} placeholder tokens ({placeholder!r})"
                batch.rejects[at] = Reject(MALFORMED, detail)
            step_labels += [IGNORED] * steps if at in batch.rejects else [word_ids[value][0] for value in values]
        labels.ids[is_step] = step_labels
        batch.reject(ids.lengths == 0, NO_TOKENS)
        return batch
