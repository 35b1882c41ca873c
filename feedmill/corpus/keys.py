"""The keys of `tokenize`, and what follows from them. Their names are those of the tools that it replaces."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from feedmill.core import storage
from feedmill.core.job import JobConfig
from feedmill.core.publish.outputs import Output
from feedmill.core.settings import (
    AS_JSON,
    NEEDED,
    NOT_IN_KEY,
    JsonObject,
    Location,
    Settings,
    Share,
    Text,
    Texts,
    Verbatim,
    Verbatims,
    as_list,
)
from feedmill.core.work.rejects import RowSettings
from feedmill.core.wrong_values import matching
from feedmill.corpus.megatron.names import PARTS_SUFFIX, RL_PROMPTS, DatasetsOutput
from feedmill.corpus.sources import HUB_SCHEME
from feedmill.corpus.steps import locate_step
from feedmill.corpus.tokenizer.files import absolute_if_path

MEGATRON, CHAT = "", "ChatHandler"
INSTRUCTION, PAIRWISE = "AlpacaStyleInstructionHandler", "AlpacaStylePairwiseHandler"
PROCESS_REWARD = "AlpacaStyleProcessRewardHandler"
PLAIN_TEXT = (MEGATRON, "GeneralPretrainHandler")
TEMPLATED = (INSTRUCTION, PAIRWISE, *RL_PROMPTS)

HandlerName = Literal[
    "",
    "GeneralPretrainHandler",
    "AlpacaStyleInstructionHandler",
    "AlpacaStylePairwiseHandler",
    "R1AlpacaStyleInstructionHandler",
    "Math17kAlpacaStyleInstructionHandler",
    "AlpacaStyleProcessRewardHandler",
    "PPOAlpacaStyleInstructionHandler",
    "ChatHandler",
]
InputFormat = Literal["auto", "jsonl", "parquet", "arrow", "csv", "tsv", "text"]

SUBSET_OF_PART_BYTES = 64 * 10**6
SUBSET_OF_CHATS_BYTES = 16 * 10**6  # rendering holds the GIL, so one file must feed several processes


def _name_a_file(prefix: str) -> str:
    is_bucket = storage.is_s3(prefix) and prefix.count("/") == 2
    if storage.name(prefix) in ("", ".", "..") or is_bucket:
        raise ValueError(f"it must end in the start of a file name, such as {storage.join(prefix, 'corpus')}")
    return storage.absolute(prefix)


def _be_nobodys_own(folder: str) -> str:
    if storage.real(folder).endswith(PARTS_SUFFIX):
        raise ValueError(f"it ends in {PARTS_SUFFIX}, like a folder that one output owns and prunes. Rename it")
    return folder


def _locate_inputs(paths: list[str]) -> list[str]:
    return [path if path.startswith(HUB_SCHEME) else storage.absolute(path) for path in paths]


def _tidy_template_name(name: object) -> object:
    return "empty" if name is None else name.strip() if isinstance(name, str) else name


def _lower_none(value: object) -> object:
    return "none" if value == "None" else value


def _point_to_chat_handler(name: object) -> object:
    if isinstance(name, str) and name.lower().startswith("sharegpt"):
        raise ValueError("ShareGPT data goes through the tokenizer's own chat template. Use ChatHandler")
    return name


def _fit_in_file_names(keys: list[str]) -> list[str]:
    if len(set(keys)) < len(keys) or any("/" in key for key in keys):
        raise ValueError("each entry becomes part of a file name, so none may repeat or hold a slash")
    return keys


Prefix = Annotated[Text, AfterValidator(_name_a_file)]
Inputs = Annotated[Texts, AfterValidator(_locate_inputs)]
TokenizerName = Annotated[Text, AfterValidator(absolute_if_path)]
Keys = Annotated[Verbatims, AfterValidator(_fit_in_file_names)]


class Source(Settings):
    name: Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9-]*", "a name of ASCII letters, digits and hyphens")]
    """Letters, digits and dashes. It becomes part of its datasets' names."""
    input: Inputs = Field(min_length=1)
    """As the `input` of `tokenize`."""
    weight: float | None = Field(None, gt=0, lt=1e100)
    """For plain text its share of what is trained on, relative to the others. Else how often each row is written."""
    valid_only: bool = False
    """Send all of it to validation."""
    map_keys: Annotated[dict[str, str | None] | None, AS_JSON] = None
    """In place of the run's."""
    json_keys: Keys | None = Field(None, min_length=1, max_length=1)
    """In place of the run's."""

    @property
    def own_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"map_keys", "json_keys"}, exclude_none=True)


class TokenizeKeys(RowSettings, JobConfig):
    input: Annotated[Inputs, NEEDED, NOT_IN_KEY] = []
    """Required without `sources`: files, folders or patterns, local or `s3://`, in order; or `hf://owner/name`."""
    output_prefix: Annotated[Prefix, NOT_IN_KEY]
    """The start of the outputs' paths: `out/c` gives `out/c_text_document.bin` and so on."""
    tokenizer_name_or_path: Annotated[TokenizerName | None, NEEDED, NOT_IN_KEY] = None
    """Required: a Hugging Face tokenizer's hub name, which `name@revision` pins, or its folder, local or `s3://`."""
    handler_name: Annotated[HandlerName, BeforeValidator(_point_to_chat_handler)] = ""
    """How a record becomes tokens. Leave it empty for plain text as Megatron-LM writes it."""
    json_keys: Keys = Field(["text"], min_length=1)
    """The fields that hold plain text. Each gives a dataset."""
    append_eod: bool = False
    """End each document with `eod_token`."""
    eod_token: Verbatim | None = None
    """The special token that ends plain documents, such as `<|endoftext|>`. By default the tokenizer's EOS."""
    control_tokens: Literal["auto", "keep", "text"] = "auto"
    """Where a text spells a special token, `keep` gives that token and `text` ordinary ones. `auto` keeps it in plain
    text, as Megatron-LM does, and drops a chat in which it could fake a turn."""
    sources: Annotated[list[Source], NOT_IN_KEY] = []
    """For a mix, in place of `input`: each source's `name`, `input`, and perhaps `weight` and keys of its own."""
    valid_fraction: Annotated[Share, NOT_IN_KEY] = 0
    """The share of documents that go to validation, chosen by a hash of their text or their prompt."""
    valid_seed: Annotated[int, NOT_IN_KEY] = Field(0, ge=0, lt=2**63)
    """The seed of that hash. Another one moves documents between the sides."""
    output_format: Annotated[Literal["megatron", "parquet", "datasets", "bridge"], NOT_IN_KEY] = "megatron"
    """How supervised and preference samples are stored. Changing it tokenizes nothing again."""
    shuffle: Annotated[bool, NOT_IN_KEY] = False
    """Shuffle the samples of post-training data, and their packs."""
    seed: Annotated[int, BeforeValidator(lambda seed: seed or 0), NOT_IN_KEY] = Field(0, ge=0, lt=2**63)
    """The seed of `shuffle`, and of the rows that a fraction of a `weight` takes."""
    steps: Annotated[list[Annotated[Text, AfterValidator(locate_step)]], BeforeValidator(as_list), NOT_IN_KEY] = []
    """Your own functions, as `module:function`. Each takes a record, and returns one, or None to drop it."""
    min_tokens: int = Field(0, ge=0)
    """Drop a document or sample with fewer tokens."""
    exclude: Annotated[Inputs, NOT_IN_KEY] = []
    """Evaluation sets, as files, folders or patterns. A row that holds one of their texts is dropped."""
    exclude_tokens: int = Field(32, ge=8, le=512)
    """How many tokens in a row must be shared with such a text."""
    token_budget: Annotated[float | None, NOT_IN_KEY] = Field(None, ge=1, lt=1e100)
    """The tokens that you will train on, such as `2e12`, for each source's epochs. By default all training tokens."""
    merge: Annotated[bool, NOT_IN_KEY] = True
    """Without it, plain text is written once, in parts that stay when files are added, and a blend lists them."""
    part_mb: Annotated[float, NOT_IN_KEY] = Field(4000, gt=0, allow_inf_nan=False)
    """How much input goes into one part, in MB. One worker makes a part."""
    parts_dir: Annotated[Annotated[Location, AfterValidator(_be_nobodys_own)] | None, NOT_IN_KEY] = None
    """A folder whose parts several outputs share, and in which no run removes any. By default `PREFIX_parts`."""
    seq_length: int | None = Field(None, ge=2)
    """A sequence of this many tokens or more is too long. With `pack`, the length of every pack."""
    on_too_long: Literal["drop", "truncate", "fail"] = "drop"
    """What happens to a sequence that is too long. `truncate` keeps its first `seq_length` - 1 tokens."""
    map_keys: Annotated[dict[str, str | None] | None, AS_JSON] = None
    """The input field for each role, such as `{"prompt": "question"}`. An empty name switches a role off."""
    prompt_type: Annotated[str, BeforeValidator(_tidy_template_name)] = "empty"
    """The prompt template's name."""
    prompt_type_path: Annotated[Location | None, NOT_IN_KEY] = None
    """A JSON file of prompt templates that replaces the built-in ones."""
    allow_new_tokens: Annotated[bool, NOT_IN_KEY] = False
    """Give a template's stop word that the vocabulary lacks a new id. The model's embedding must have that row."""
    enable_thinking: Annotated[bool | Literal["none"] | None, BeforeValidator(_lower_none)] = None
    """Under a reasoning template, `true` and `none` keep thoughts, and `true` also trains a missing one as empty."""
    dataset_additional_keys: Annotated[Keys, BeforeValidator(lambda keys: keys or [])] = []
    """Further outputs of the R1 and Math17k handlers: `labels` for the answer, or a field's name."""
    placeholder_token: Verbatim = "ки"
    """What marks the end of a step in process reward data."""
    reward_tokens: Verbatims | None = []
    """The step labels that process reward data may have. Null allows any."""
    pack: Annotated[bool, NOT_IN_KEY] = False
    """Pack supervised samples into sequences of `seq_length` tokens."""
    neat_pack: Annotated[bool, NOT_IN_KEY] = False
    """With `pack`, number a pack's samples in its attention mask, and give padding 0."""
    n_subs: Annotated[int, NOT_IN_KEY] = Field(1, ge=1)
    """With `pack`, cut the rows into about this many groups and pack each alone, as MindSpeed-RL does."""
    chat_data: Literal["auto", "supervised", "preference"] = "auto"
    """What ChatHandler reads. `auto` goes by the first record's fields."""
    train_on: Literal["all", "last"] = "all"
    """Which of the assistant's messages ChatHandler trains."""
    chat_template_kwargs: JsonObject = None
    """Variables for the chat template, such as `{"enable_thinking": false}`."""
    chat_template_path: Annotated[Location | None, NOT_IN_KEY] = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    chat_date: datetime.date | None = None
    """The date that a chat template writes for today, such as `2026-01-31`. By default the run's own."""
    rewritten_turns: Literal["split", "skip"] = "split"
    """If the template removes an earlier turn's text, `split` adds a sample that ends there, and `skip` does not."""
    parse_tool_arguments: bool | None = None
    """Parse a tool call's arguments that are JSON text. By default, only if the template wants an object."""
    allow_left_out: Annotated[list[Literal["thoughts", "system", "tools"]], BeforeValidator(as_list)] = []
    """Keep a chat although its template leaves these out: any of `thoughts`, `system` and `tools`."""
    split_sentences: bool = False
    """Write a sequence for each sentence, and name the files `_sentence`. It needs the `sentences` extra."""
    keep_newlines: bool = False
    """With `split_sentences`, keep the whitespace after a sentence with that sentence."""
    lang: Text = "english"
    """The language of the sentence splitter."""
    tokenizer_hf_no_include_special_tokens: bool = False
    """Leave out the tokens that the tokenizer puts around plain text, such as BOS."""
    tokenizer_special_tokens: Annotated[Verbatims, BeforeValidator(lambda tokens: tokens or [])] = []
    """Further special tokens for plain text. One that the vocabulary lacks needs `allow_new_tokens`."""
    tokenizer_source: Annotated[Literal["file", "transformers"] | None, NOT_IN_KEY] = None
    """Whose ids count where they differ: `file` or `transformers`. By default the file's, with a warning."""
    trust_remote_code: Annotated[bool, NOT_IN_KEY] = False
    """Let the tokenizer run Python code that comes with it."""
    engine: Annotated[Literal["auto", "reference"], NOT_IN_KEY] = "auto"
    """`auto` takes a fast engine where one is known to give the same ids; `reference` never does."""
    check_share: Share | None = None
    """The share of the fast engine's documents that the reference encodes too. By default 0.5%, or 1 MB if less."""
    input_format: Annotated[InputFormat, NOT_IN_KEY] = "auto"
    """How to read the files. `auto` goes by their extension. `tsv` is tab-separated text in which quotes are text."""
    dataset_split: Annotated[Text, NOT_IN_KEY] = "train"
    """The split to read from a hub dataset or a `save_to_disk` folder."""
    dataset_config: Annotated[Text | None, NOT_IN_KEY] = None
    """The configuration to read from a hub dataset that has several."""
    merge_group_keys: Annotated[Keys | None, NOT_IN_KEY] = None
    """Do not tokenize: run `feedmill merge` on `input` with these keys."""

    @property
    def is_plain_text(self) -> bool:
        return self.handler_name in PLAIN_TEXT

    @property
    def is_mix(self) -> bool:
        """Of plain text, which a blend then lists."""
        return self.is_plain_text and bool(self.sources or self.valid_fraction or not self.merge)

    @property
    def is_arranged(self) -> bool:
        """Whether samples are split, weighted, shuffled or stored as tables, and not just joined."""
        is_asked = self.sources or self.valid_fraction or self.shuffle or self.output_format != "megatron"
        return bool(is_asked) and not self.is_plain_text

    @property
    def mix(self) -> list[Source]:
        """`input` is one source without a name."""
        return self.sources or [Source.model_construct(name="", input=self.input, weight=None)]

    @property
    def parts_folder(self) -> str:
        return self.parts_dir or self.output_prefix + PARTS_SUFFIX

    @property
    def part_bytes(self) -> int:
        return max(1, round(self.part_mb * 10**6))

    @property
    def subset_bytes(self) -> int:
        """Parts end where subsets do, and `subset_mb` must never change an output."""
        if self.handler_name == CHAT and "subset_mb" not in self.model_fields_set:
            return SUBSET_OF_CHATS_BYTES
        return super().subset_bytes if self.merge else min(self.part_bytes, SUBSET_OF_PART_BYTES)

    @property
    def uses_prompt_template(self) -> bool:
        return not self.is_plain_text and self.handler_name != CHAT

    def is_no_input(self, uri: str) -> bool:
        """Whether a file in an input folder belongs to this job, and is no part of the corpus."""
        name = storage.name(uri)
        if self.prompt_type_path and name == storage.name(self.prompt_type_path):
            return storage.real(uri) == storage.real(self.prompt_type_path)
        return name.endswith((".bin", ".idx")) and storage.real(uri).startswith(storage.real(self.output_prefix))

    @property
    def tokenizer(self) -> str:
        return self.tokenizer_name_or_path or ""

    @property
    def target(self) -> Output:
        return DatasetsOutput.at_prefix(self.output_prefix, self)
