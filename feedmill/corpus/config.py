"""The settings of `tokenize` and `merge`."""

from typing import Any, Self

from pydantic import Field, model_validator

from feedmill.core.job import JobConfig
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import Locations
from feedmill.corpus import rules
from feedmill.corpus.keys import PLAIN_TEXT, Keys, Prefix, TokenizeKeys
from feedmill.corpus.megatron.names import DatasetsOutput

HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "PretrainedFromHF")
MAIN_TEXT_KEYS = ("json_keys", "append_eod", "seq_length")
IGNORED_SWITCHES = """tokenizer_hf_no_use_fast tokenizer_not_use_fast keep_sequential_samples streaming overwrite_cache
    use_gigatoken find_optimal_num_workers"""
IGNORED_VALUES = """tokenizer_type vocab_file merge_file vocab_size pad_vocab_size_to make_vocab_size_divisible_by
    partitions log_interval dataset_impl cache_dir script_data_dir padded_vocab_size drop_thinking"""
IGNORED_KEYS: dict[str, type] = dict.fromkeys(IGNORED_VALUES.split(), str)
IGNORED_KEYS |= dict.fromkeys(IGNORED_SWITCHES.split(), bool) | {"interleave_probs": list}
USUAL_VALUES = {"pad_to_multiple_of": ("1", "None"), "reasoning_effort": ("None",)}
"""MindSpeed-LLM's keys that feedmill accepts only where they change nothing."""
IGNORED_KEYS |= dict.fromkeys(USUAL_VALUES, str)


class MergeConfig(JobConfig):
    """Join existing Megatron datasets."""

    main_keys = ("input", "output_prefix")
    ignored_keys = {"multimodal": bool}  # a multimodal index is recognised by its size

    input: Locations = Field(min_length=1)
    """The datasets to join, in order: folders, patterns or prefixes. A folder's or pattern's are sorted by name."""
    output_prefix: Prefix
    """The output is `PREFIX.bin` and `PREFIX.idx`, or `PREFIX_KEY.bin` and so on for each group key."""
    merge_group_keys: Keys | None = None
    """Make one dataset for each key, from the inputs whose name contains it."""

    @property
    def target(self) -> Output:
        return DatasetsOutput.at_prefix(self.output_prefix)

    def keys_without_effect(self) -> list[str]:
        """A merge keeps no work."""
        return super().keys_without_effect() + sorted(self.model_fields_set & {"work_dir", "work_name", "keep_subsets"})


class TokenizeConfig(TokenizeKeys):
    """Turn text, instructions or chats into Megatron .bin/.idx datasets, or into samples for other trainers."""

    main_keys = ("input", "output_prefix", "tokenizer_name_or_path", "handler_name", *MAIN_TEXT_KEYS)
    renamed_keys = {"tokenizer_model": "tokenizer_name_or_path"}
    ignored_keys = IGNORED_KEYS

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in (key for key, usual in USUAL_VALUES.items() if str(values.get(key)) not in usual):
            raise ValueError(f"{key} is not supported. Remove it.")
        is_plain_text = values.get("handler_name", "") in PLAIN_TEXT and not values.get("merge_group_keys")
        kind = values.get("tokenizer_type")
        if kind == "MagistralTokenizer" or (is_plain_text and kind not in (None, *HUGGING_FACE_TYPES)):
            raise ValueError(
                f"tokenizer_type {kind} is not supported. Use HuggingFaceTokenizer, with the tokenizer's hub name or "
                "folder in tokenizer_model (for GPT-2: openai-community/gpt2)."
            )
        return super().translate(values)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if bool(self.input) == bool(self.sources):
            raise ValueError("Keep either input or sources." if self.input else "input is required.")
        if not self.merge_group_keys and (problem := next(rules.problems(self), None)):
            raise ValueError(problem)
        return self

    def keys_without_effect(self) -> list[str]:
        unused = [key for key in rules.unused(self) if getattr(self, key) is not None]
        return super().keys_without_effect() + [key for key in unused if key in self.model_fields_set]

    def as_merge(self) -> MergeConfig:
        return MergeConfig.parse(self.model_dump(include=set(MergeConfig.model_fields)))


class PreviewConfig(TokenizeConfig):
    """Show a config's first rows as the model will see them."""

    rows: int = Field(3, ge=0)
    """How many rows to show."""
    reason: str | None = None
    """Show only rows that are dropped for this reason, or that a report's `counts` has under this name."""
