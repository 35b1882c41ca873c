"""Planning a tokenize run: its tokenizer, handler, subsets and workers. Nothing here writes to the output."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.publish import ownership
from feedmill.core.reading.choosing import Chooser, Inputs, warn_of_repeats
from feedmill.core.reading.compressions import estimate_mb
from feedmill.core.reading.cutting import Subset, SubsetReader
from feedmill.core.report.manifest import library_versions
from feedmill.core.report.summaries import name_some
from feedmill.core.storage import FileInfo
from feedmill.core.work.subsets import SubsetPlan, make_plan
from feedmill.core.work.units import Explained, find_done
from feedmill.core.work.workers import Execution, Workload, choose_execution
from feedmill.corpus.build import SubsetTokenizer
from feedmill.corpus.chat.records import ChatReader
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import Handler
from feedmill.corpus.handlers.templates import load_template
from feedmill.corpus.megatron.names import OWN_FILES, SUFFIXES
from feedmill.corpus.mixes.parts import Part, PartUnit, pack_parts
from feedmill.corpus.readers import FORMATS, cut_file, read_rows
from feedmill.corpus.readers.rows import Fields, Row
from feedmill.corpus.source_handlers import Handlers
from feedmill.corpus.sources import find_corpus
from feedmill.corpus.steps import Step
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import MOST_CHECKED_CHARACTERS, Sampling
from feedmill.corpus.tokenizer.engines import refuse_unspellable_tokens, with_tokens
from feedmill.corpus.tokenizer.files import Fetched
from feedmill.corpus.tokenizer.pinning import refuse_drift
from feedmill.corpus.tokenizer.resolve import ResolvedTokenizer, resolve

STAGE_VERSION = 4

SECONDS_PER_MB = {"fastokens": 0.02, "gigatoken": 0.05, "tokenizers": 1.0, "transformers": 1.2}
STEP_SECONDS_PER_MB = 0.02
# Below this, loading the fast engine in a process costs more than it saves.
FAST_ENGINE_FROM_MB = 4
# With more, looking into each file would make planning take minutes on S3.
MOST_FILES_OPENED = 1000
MOST_ROWS_TO_TELL = 100
# What a sample can catch depends on its size and spread, so a large run takes a smaller share.
MOST_CHECKED_SHARE, CHECKED_MB = 0.005, 1
# With more subsets only the start of each one's first text is checked, or files of one text would all be encoded twice.
MOST_FIRST_TEXTS_CHECKED, CHECKED_START_CHARACTERS = 1000, 200


@dataclass
class Corpus(Inputs):
    file_counts: dict[str, int] = field(default_factory=dict)
    """By source."""

    def with_sources(self) -> list[tuple[FileInfo, str]]:
        names = (name for name, count in self.file_counts.items() for _ in range(count))
        return list(zip(self.files, names, strict=True))


@dataclass(frozen=True)
class TokenizePlan:
    config: TokenizeConfig
    tokenizer: TokenizerSpec
    work: SubsetPlan
    execution: Execution
    build: SubsetTokenizer
    warnings: list[str]
    file_counts: dict[str, int]
    """Of each source."""
    places: dict[str, slice]
    """Of each source's subsets."""
    parts: list[Part]
    """Without `merge`."""

    @property
    def data_roles(self) -> list[str]:
        return [f"{name}.bin" for name in self.build.handler.datasets]

    @property
    def joined_sizes(self) -> list[int]:
        """How many subsets each source has, if this process will join them as they are."""
        is_joined_here = not (self.config.pack or self.config.is_arranged or self.config.uses_dask)
        return [own.stop - own.start for own in self.places.values() if is_joined_here]

    def part_units(self) -> list[PartUnit]:
        return [PartUnit(self.work.stage, self.build, self.config.parts_folder, part) for part in self.parts]

    def explain(self) -> Iterator[Explained]:
        unfinished = {at for unit in self.part_units() if not find_done(unit) for at in unit.part.positions}
        for at, (name, size_bytes, why) in enumerate(self.work.explain(self.build)):
            yield name, size_bytes, why or ("its part is rebuilt" if at in unfinished else None)


def find_inputs(config: TokenizeConfig) -> Corpus:
    formats, corpus = FORMATS if config.input_format == "auto" else None, Corpus()
    chooser = Chooser("input", OWN_FILES, formats, config.is_no_input)
    for source in config.mix:
        found = find_corpus(source.input, chooser, config.dataset_split, config.dataset_config)
        corpus.files += found.files
        corpus.warnings += found.warnings
        corpus.file_counts[source.name] = len(found.files)
    corpus.warnings += warn_of_repeats(corpus.files, "input")
    return corpus


def find_tokenizer(config: TokenizeConfig, fetched: Fetched | None = None) -> ResolvedTokenizer:
    options = (config.tokenizer_source, config.engine, config.trust_remote_code)
    tokenizer = resolve(config.tokenizer, config.target.work_folder, *options, fetched, config.control_tokens == "text")
    refuse_drift(config.target, tokenizer.spec)
    if tokenizer.spec.spells_control_tokens:
        refuse_unspellable_tokens(tokenizer)
    if config.uses_prompt_template:
        template = load_template(config.prompt_type, config.prompt_type_path)
        tokenizer = with_tokens(tokenizer, template.stop_words, template.named_tokens)
    tokenizer = with_tokens(tokenizer, config.tokenizer_special_tokens, [])
    if not config.allow_new_tokens:
        tokenizer.spec.refuse_new_tokens()
    return tokenizer


def _cut(config: TokenizeConfig, fields: Fields, size_bytes: int, file: FileInfo, is_one_of_many: bool) -> list[Subset]:
    unknown_is_jsonl = not config.handler_name  # Megatron reads a file of any name so
    return cut_file(file, fields, size_bytes, config.input_format, unknown_is_jsonl, trusts_names=is_one_of_many)


def first_rows(config: TokenizeConfig, files: list[FileInfo], fields: Fields) -> Iterator[tuple[Subset, Row]]:
    """The files' rows from their start, for a caller that wants only a few. Line numbers are the file's own."""
    for file in files:
        for subset in _cut(config, fields, 2**62, file, is_one_of_many=False):
            yield from ((subset, row) for row in read_rows(SubsetReader(subset), fields))


def settle_chat_data(config: TokenizeConfig, inputs: Corpus) -> TokenizeConfig:
    """Tell supervised chats from preference data by the first record that is either."""
    if config.handler_name != "ChatHandler" or config.chat_data != "auto":
        return config
    reader = ChatReader(config.mix[0].own_keys.get("map_keys", config.map_keys))
    fields = replace(reader.fields, steps=tuple(map(Step.load, config.steps)))
    files = inputs.files[: inputs.file_counts[config.mix[0].name]]
    records = (record for _, (_, record, _) in islice(first_rows(config, files, fields), MOST_ROWS_TO_TELL))
    kinds = next(filter(None, (reader.kinds_in(each) for each in records if isinstance(each, dict))), {"supervised"})
    if len(kinds) > 1:
        raise ConfigError(
            f"{inputs.files[0].uri} holds both whole conversations and preference pairs. "
            "Set chat_data to supervised or preference."
        )
    return config.model_copy(update={"chat_data": kinds.pop()})


def _refuse_strangers(config: TokenizeConfig, handler: Handler) -> None:
    """MindSpeed's trainers take every file that matches their pattern as one more key of the same samples."""
    output = config.target
    ours = {f"{output.name}_{name}{suffix}" for name in [*handler.datasets, *handler.masks] for suffix in SUFFIXES}
    ours |= ownership.own_paths(output)
    names = [storage.name(file.uri) for file in storage.list_folder(output.folder).files]
    keyed = [name for name in names if name.startswith(f"{output.name}_packed_") and name.endswith("_document.idx")]
    if strangers := [name for name in keyed if name not in ours]:
        raise ConfigError(
            f"{output.folder} holds {name_some(strangers)}, which feedmill did not write and a trainer would read "
            "together with the new files. Move those datasets away, or choose another output_prefix."
        )


def plan_tokenizing(config: TokenizeConfig, inputs: Corpus, tokenizer: TokenizerSpec) -> TokenizePlan:
    config = settle_chat_data(config, inputs)
    handler = (handlers := Handlers.make(config, tokenizer)).usual
    if not config.is_plain_text and config.output_format == "megatron":
        _refuse_strangers(config, handler)
    if config.merge:  # publishing would refuse it too, but only after the work
        stems = ["_".join(filter(None, [config.target.name, source.name])) for source in config.mix]
        ownership.refuse_claimed_paths(config.target, [f"{stem}_{handler.datasets[0]}.idx" for stem in stems])
    versions, fields = library_versions("tokenizers", tokenizer.engine), handler.fields
    recipe = {
        "tokenizer": tokenizer.identity,
        "engine": [tokenizer.engine, versions[tokenizer.engine], versions["tokenizers"]],
        **config.settings_in_key(),
        **handlers.recipe(),
        **({} if config.merge else {"merge": False}),
    }
    cutting = [fields.names, fields.watched, config.subset_bytes, config.input_format, config.handler_name]
    cutting += [handlers.of_source, config.steps] if handlers.of_source or config.steps else []
    source_of = {file.uri: name for file, name in inputs.with_sources()} if handlers.variants else {}

    def cut(file: FileInfo) -> list[Subset]:
        own = handlers.for_source(source_of.get(file.uri, "")).fields
        return _cut(config, own, config.subset_bytes, file, is_one_of_many=len(inputs.files) > MOST_FILES_OPENED)

    work = make_plan(config.stage(f"tokenize {STAGE_VERSION}", recipe), inputs.files, cut, cutting)
    firsts = list(accumulate(work.subset_counts, initial=0))
    spans = pairwise(accumulate(inputs.file_counts.values(), initial=0))
    places = {
        name: slice(firsts[start], firsts[end]) for name, (start, end) in zip(inputs.file_counts, spans, strict=True)
    }
    for name, own in places.items():
        work.subsets[own] = [handlers.marked(subset, name) for subset in work.subsets[own]]
    parts = [] if config.merge else pack_parts(work, places, config.part_bytes, config.force)

    pending = work.pending()
    pending_mb = estimate_mb((subset.file.uri, subset.size_bytes) for subset in pending)
    encoding_seconds = pending_mb * SECONDS_PER_MB[tokenizer.engine]
    workload = Workload(
        subsets=len(pending) if config.merge else min(len(pending), len(parts)),
        python_seconds=pending_mb * (handler.python_seconds_per_mb + STEP_SECONDS_PER_MB * len(config.steps))
        + encoding_seconds * tokenizer.needs_transformers,
        native_seconds=encoding_seconds * (not tokenizer.needs_transformers),
    )
    execution = choose_execution(config, workload)
    exclusion = handler.screen and handler.screen.exclusion
    excluded_mb = sum(subset.size_bytes for subset in exclusion.subsets) / 10**6 if exclusion else 0
    wants_fast = pending_mb / execution.processes + excluded_mb >= FAST_ENGINE_FROM_MB
    usual_share = min(MOST_CHECKED_SHARE, CHECKED_MB / (pending_mb or 1))
    share = usual_share if config.check_share is None else config.check_share
    first = MOST_CHECKED_CHARACTERS if len(pending) <= MOST_FIRST_TEXTS_CHECKED else CHECKED_START_CHARACTERS
    build = SubsetTokenizer(handlers, tokenizer, wants_fast, Sampling(share, first), execution.threads)
    warnings = inputs.warnings + tokenizer.warnings()
    return TokenizePlan(config, tokenizer, work, execution, build, warnings, inputs.file_counts, places, parts)
