"""The settings of `tokenize` and `merge`. Key names are those of the tools that they replace."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from feedmill import storage
from feedmill.config import NO_EFFECT, NOT_IN_KEY, JobConfig, Share, Text, Texts
from feedmill.corpus.sources import HUB_SCHEME
from feedmill.corpus.tokenizer.files import absolute_if_path
from feedmill.publishing import Output
from feedmill.rejects import RowJobConfig

HandlerName = Literal["", "GeneralPretrainHandler"]
InputFormat = Literal["auto", "jsonl", "parquet", "arrow", "csv", "text"]
HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "PretrainedFromHF")


def _name_a_file(prefix: str) -> str:
    is_bucket = storage.is_s3(prefix) and prefix.count("/") == 2
    if storage.name(prefix) in ("", ".", "..") or is_bucket:
        raise ValueError(f"it must end in the start of a file name, such as {storage.join(prefix, 'corpus')}")
    return prefix


def _fit_in_file_names(keys: list[str]) -> list[str]:
    if len(set(keys)) < len(keys) or any("/" in key for key in keys):
        raise ValueError("each entry becomes part of a file name, so none may repeat or hold a slash")
    return keys


Prefix = Annotated[Text, AfterValidator(_name_a_file)]
Keys = Annotated[Texts, AfterValidator(_fit_in_file_names)]


class MergeConfig(JobConfig):
    """Join existing Megatron datasets."""

    input: Texts = Field(min_length=1)
    """The datasets to join, in order: folders, patterns or prefixes. A folder's or pattern's are sorted by name."""
    output_prefix: Prefix
    """The output is `PREFIX.bin` and `PREFIX.idx`, or `PREFIX_KEY.bin` and so on for each group key."""
    merge_group_keys: Keys | None = None
    """Make one dataset for each key, from the inputs whose name contains it."""
    multimodal: Annotated[bool, NO_EFFECT] = False
    """Megatron's flag. A multimodal index is recognised by its size."""

    @property
    def output(self) -> Output:
        return Output.at_prefix(self.output_prefix)

    def resolved(self) -> Self:
        paths = {
            "input": [storage.absolute(path) for path in self.input],
            "output_prefix": storage.absolute(self.output_prefix),
        }
        return super().resolved().model_copy(update=paths)


class TokenizeConfig(RowJobConfig):
    """Turn a corpus into Megatron .bin/.idx datasets."""

    input: Annotated[Texts, NOT_IN_KEY] = Field(min_length=1)
    """Files, folders or patterns, local or `s3://`, read in order; or a hub dataset as `hf://owner/name`."""
    output_prefix: Annotated[Prefix, NOT_IN_KEY]
    """The start of the outputs' paths: `out/c` gives `out/c_text_document.bin` and so on."""
    tokenizer_name_or_path: Annotated[Text | None, NOT_IN_KEY] = None
    """A Hugging Face tokenizer: its hub name, or its folder, local or `s3://`."""
    tokenizer_model: Annotated[Text | None, NOT_IN_KEY] = None
    """Megatron's name for `tokenizer_name_or_path`."""
    handler_name: HandlerName = ""
    """How a record becomes tokens. Leave it empty for plain text as Megatron-LM writes it."""
    json_keys: Keys = Field(["text"], min_length=1)
    """The fields that hold plain text. Each gives a dataset."""
    append_eod: bool = False
    """End each document with the tokenizer's EOS token."""
    seq_length: int | None = Field(None, ge=1)
    """Drop sequences of this many tokens or more. It needs a `handler_name`."""
    split_sentences: bool = False
    """Write a sequence for each sentence, and name the files `_sentence`. It needs the `sentences` extra."""
    keep_newlines: bool = False
    """With `split_sentences`, keep the whitespace after a sentence with that sentence."""
    lang: Text = "english"
    """The language of the sentence splitter."""
    tokenizer_hf_no_include_special_tokens: bool = False
    """Leave out the tokens that the tokenizer puts around plain text, such as BOS."""
    tokenizer_source: Annotated[Literal["file", "transformers"], NOT_IN_KEY] = "file"
    """Whose ids count where they differ: the model's `tokenizer.json`, or those of the installed transformers."""
    trust_remote_code: Annotated[bool, NOT_IN_KEY] = False
    """Let the tokenizer run Python code that comes with it."""
    engine: Annotated[Literal["auto", "reference"], NOT_IN_KEY] = "auto"
    """`auto` encodes with fastokens where it is known to give the same ids; `reference` never does."""
    check_share: Share = 0.005
    """The share of documents from the fast engine that are encoded again with the reference and compared."""
    input_format: Annotated[InputFormat, NOT_IN_KEY] = "auto"
    """How to read the files. `auto` goes by their extension."""
    dataset_split: Annotated[Text, NOT_IN_KEY] = "train"
    """The split to read from a hub dataset or a `save_to_disk` folder."""
    dataset_config: Annotated[Text | None, NOT_IN_KEY] = None
    """The configuration to read from a hub dataset that has several."""
    merge_group_keys: Annotated[Keys | None, NOT_IN_KEY] = None
    """Do not tokenize: run `feedmill merge` on `input` with these keys."""
    tokenizer_type: Annotated[str | None, NO_EFFECT] = None
    """For plain text it must be `HuggingFaceTokenizer` or `PretrainedFromHF`, if given."""
    partitions: Annotated[int, NO_EFFECT] = Field(1, ge=1)
    """Files are cut into subsets anyway, and documents always keep the input's order."""
    keep_sequential_samples: Annotated[bool, NO_EFFECT] = False
    log_interval: Annotated[int | None, NO_EFFECT] = None
    tokenizer_hf_no_use_fast: Annotated[bool, NO_EFFECT] = False
    tokenizer_not_use_fast: Annotated[bool, NO_EFFECT] = True
    vocab_file: Annotated[str | None, NO_EFFECT] = None
    merge_file: Annotated[str | None, NO_EFFECT] = None
    vocab_size: Annotated[int | None, NO_EFFECT] = None
    pad_vocab_size_to: Annotated[int | None, NO_EFFECT] = None
    make_vocab_size_divisible_by: Annotated[int | None, NO_EFFECT] = 128
    dataset_impl: Annotated[str | None, NO_EFFECT] = "mmap"

    @model_validator(mode="before")
    @classmethod
    def _ignore_handler_when_merging(cls, values: Any) -> Any:
        return values | {"handler_name": ""} if isinstance(values, dict) and values.get("merge_group_keys") else values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.merge_group_keys:
            return self
        if self.tokenizer_type not in (None, *HUGGING_FACE_TYPES):
            raise ValueError(
                f"tokenizer_type {self.tokenizer_type} is not supported. Use HuggingFaceTokenizer, with the "
                "tokenizer's hub name or folder in tokenizer_model (for GPT-2: openai-community/gpt2)."
            )
        if not self.tokenizer:
            raise ValueError("Name a tokenizer in tokenizer_name_or_path or tokenizer_model.")
        if self.tokenizer_model not in (None, self.tokenizer):
            raise ValueError("tokenizer_model and tokenizer_name_or_path name two tokenizers. Keep one.")
        if self.seq_length and not self.handler_name:
            raise ValueError("seq_length needs a handler_name. For plain text, that is GeneralPretrainHandler.")
        return self

    @property
    def tokenizer(self) -> str:
        return self.tokenizer_name_or_path or self.tokenizer_model or ""

    @property
    def output(self) -> Output:
        return Output.at_prefix(self.output_prefix, self.work_dir)

    def resolved(self) -> Self:
        paths = {
            "input": [path if path.startswith(HUB_SCHEME) else storage.absolute(path) for path in self.input],
            "output_prefix": storage.absolute(self.output_prefix),
            "tokenizer_name_or_path": self.tokenizer_name_or_path and absolute_if_path(self.tokenizer_name_or_path),
            "tokenizer_model": self.tokenizer_model and absolute_if_path(self.tokenizer_model),
        }
        return super().resolved().model_copy(update=paths)

    def keys_without_effect(self) -> list[str]:
        unused = [] if self.split_sentences else ["keep_newlines", "lang"]
        return super().keys_without_effect() + [key for key in unused if key in self.model_fields_set]

    def as_merge(self) -> MergeConfig:
        return MergeConfig.parse(self.model_dump(include=set(MergeConfig.model_fields)))
