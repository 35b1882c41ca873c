"""Planning a tokenize run: its tokenizer, files, subsets and workers. Nothing here writes to the output."""

from dataclasses import dataclass

from feedmill import storage
from feedmill.corpus.build import SubsetTokenizer
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers import make_handler
from feedmill.corpus.readers import FORMATS, cut_file
from feedmill.corpus.sources import find_corpus
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.resolve import ResolvedTokenizer, resolve
from feedmill.inputs import Inputs, compression_of
from feedmill.manifest import library_versions
from feedmill.planning import Plan, make_plan
from feedmill.receipts import Stage
from feedmill.workers import Execution, Workload, choose_execution

STAGE_VERSION = 1
"""Raise it with any change that makes the same input and settings give other bytes."""

SECONDS_PER_MB = {"fastokens": 0.02, "tokenizers": 1.0, "transformers": 1.2}
# Below this, loading the fast engine in a process costs more than it saves.
FAST_ENGINE_FROM_MB = 4
USUAL_COMPRESSION_RATIO = 3


@dataclass(frozen=True)
class TokenizePlan:
    config: TokenizeConfig
    tokenizer: TokenizerSpec
    work: Plan
    execution: Execution
    build: SubsetTokenizer
    warnings: list[str]


def find_inputs(config: TokenizeConfig) -> Inputs:
    extensions = FORMATS if config.input_format == "auto" else None
    return find_corpus(config.input, extensions, config.output.is_ours, config.dataset_split, config.dataset_config)


def find_tokenizer(config: TokenizeConfig, contents: dict[str, bytes] | None = None) -> ResolvedTokenizer:
    options = (config.tokenizer_source, config.engine, config.trust_remote_code)
    return resolve(config.tokenizer, config.output.work_folder, *options, contents)


def plan_tokenizing(config: TokenizeConfig, inputs: Inputs, tokenizer: TokenizerSpec) -> TokenizePlan:
    handler = make_handler(config, tokenizer)
    versions = library_versions("tokenizers", tokenizer.engine)
    recipe = {
        "stage": f"tokenize {STAGE_VERSION}",
        "tokenizer": tokenizer.model_dump(include={"fingerprint", "special_ids", "prefix_ids", "suffix_ids"}),
        "engine": [tokenizer.engine, versions[tokenizer.engine], versions["tokenizers"]],
        **config.settings_in_key(),
        **handler.recipe(),
    }
    stage = Stage(folder=storage.join(config.output.work_folder, "subsets"), recipe=recipe)
    # Megatron reads a file of any name as JSON Lines.
    cutting = (config.subset_bytes, config.input_format, not config.handler_name)
    work = make_plan(
        stage,
        inputs.files,
        lambda file: cut_file(file, handler.fields, *cutting),
        [handler.fields.names, cutting],
        config.force,
    )

    pending = work.pending()
    pending_mb = sum(
        subset.size_bytes * (USUAL_COMPRESSION_RATIO if compression_of(subset.file.uri) else 1) / 10**6
        for subset in pending
    )
    encoding_seconds = pending_mb * SECONDS_PER_MB[tokenizer.engine]
    workload = Workload(
        subsets=len(pending),
        python_seconds=pending_mb * handler.python_seconds_per_mb + encoding_seconds * tokenizer.needs_transformers,
        native_seconds=encoding_seconds * (not tokenizer.needs_transformers),
    )
    execution = choose_execution(config, workload)
    wants_fast = pending_mb >= FAST_ENGINE_FROM_MB * execution.processes
    build = SubsetTokenizer(config, tokenizer, wants_fast, execution.threads)
    return TokenizePlan(config, tokenizer, work, execution, build, inputs.warnings + _tokenizer_warnings(tokenizer))


def _tokenizer_warnings(tokenizer: TokenizerSpec) -> list[str]:
    warnings = []
    if tokenizer.differs_on is not None:
        warnings.append(
            f"For some texts, such as {tokenizer.differs_on!r}, the installed transformers gives other ids than the "
            f"files of {tokenizer.name}. The files' ids are used. If the model will be served through this "
            "transformers, set tokenizer_source=transformers."
        )
    if tokenizer.mismatch:
        warnings.append(f"All subsets were encoded with the reference, because {tokenizer.mismatch}.")
    return warnings
