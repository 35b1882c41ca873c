"""What a run would write, from a sample of its input. This writes nothing."""

import random
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from feedmill.core.dry_run import DryRun
from feedmill.core.reading.compressions import estimate_mb
from feedmill.core.reading.cutting import Subset, SubsetReader
from feedmill.core.reading.reasons import Reject, RejectError
from feedmill.core.report.manifest import Result
from feedmill.core.report.summaries import Summary, size
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import Handler
from feedmill.corpus.megatron.indexed import BOUNDARY, LENGTH, START
from feedmill.corpus.plan import TokenizePlan, find_inputs, find_tokenizer, plan_tokenizing
from feedmill.corpus.readers import read_rows
from feedmill.corpus.tokenizer.encoder import Encoder
from feedmill.corpus.tokenizer.engines import load_engines

SAMPLED_SUBSETS = 4
"""Of each source."""
MOST_READ_BYTES, ENCODED_BYTES = 32 * 2**20, 100_000
"""Of each of those."""


class Estimate(Result):
    tokens: int
    tokens_by_source: dict[str, int]
    output_bytes: int
    work_bytes: int
    """What the work folder needs beside that."""

    def summarize(self) -> Summary:
        work = f", and {size(self.work_bytes)} more in the work folder" * bool(self.work_bytes)
        by_source = [f"  {name}: about {tokens:,} tokens" for name, tokens in self.tokens_by_source.items()]
        return Summary([f"From a sample: about {self.tokens:,} tokens in {size(self.output_bytes)}{work}.", *by_source])


def _written(samples: list[Any], handler: Handler, encoder: Encoder) -> Iterator[tuple[int, int]]:
    """The tokens and bytes of each dataset."""
    for name, documents in handler.encode(samples, encoder).datasets.items() if samples else ():
        tokens, copies = len(documents.sequences.ids), 1 + list(handler.masks.values()).count(name)
        index_bytes = len(documents.sequences) * (LENGTH.itemsize + START.itemsize)
        index_bytes += len(documents.sizes) * BOUNDARY.itemsize
        size_bytes = copies * (tokens * np.dtype(handler.dtype).itemsize + index_bytes)
        yield tokens * (name not in handler.labels_of.values()), size_bytes


def _yield_per_byte(subset: Subset, handler: Handler, encoder: Encoder) -> Any:
    reader, rng, samples, all_bytes, sampled_bytes = SubsetReader(subset), random.Random(0), [], 0, 0
    share = ENCODED_BYTES / max(estimate_mb([(subset.file.uri, min(subset.size_bytes, MOST_READ_BYTES))]) * 1e6, 1)
    read_bytes = subset.size_bytes
    with closing(read_rows(reader, handler.fields)) as rows:
        for _, record, row_bytes in rows:
            if reader.read_bytes > MOST_READ_BYTES:  # the block that was fetched last is still unparsed
                read_bytes = MOST_READ_BYTES
                break
            all_bytes += row_bytes
            if not isinstance(record, Reject) and (rng.random() < share or not sampled_bytes):
                sampled_bytes += row_bytes
                with suppress(RejectError):
                    samples.append(handler.prepare(record))
    totals = np.array([(0, 0), *_written(samples, handler, encoder)]).sum(axis=0)
    return totals * all_bytes / max(sampled_bytes, 1) / max(read_bytes, 1)


def estimate(plan: TokenizePlan, tokenizer_files: dict[str, bytes]) -> Estimate:
    engines = load_engines(plan.tokenizer, wants_fast=False, contents=tokenizer_files)
    encoder, totals = Encoder(plan.tokenizer, engines), {}
    for name, places in plan.places.items():
        subsets = plan.work.subsets[places]
        ends = np.cumsum([0, *(subset.size_bytes for subset in subsets)])[1:]
        # Evenly spread over the bytes, so that a large file counts for more.
        shares = (np.arange(SAMPLED_SUBSETS) + 0.5) / SAMPLED_SUBSETS
        chosen = np.searchsorted(ends, shares * ends[-1]).tolist() if subsets else []
        yields = {at: _yield_per_byte(subsets[at], plan.build.handlers.for_source(name), encoder) for at in set(chosen)}
        totals[name] = np.mean([yields[at] for at in chosen], axis=0) * ends[-1] if subsets else np.zeros(2)
    tokens, output_bytes = np.sum(list(totals.values()), axis=0).round().astype(int).tolist()
    return Estimate(
        tokens=tokens,
        tokens_by_source={name: round(total[0]) for name, total in totals.items() if name},
        output_bytes=output_bytes,
        work_bytes=output_bytes if plan.config.merge else 0,
    )


def dry_run(config: TokenizeConfig) -> DryRun:
    inputs, tokenizer = find_inputs(config), find_tokenizer(config)
    guess = estimate(plan := plan_tokenizing(config, inputs, tokenizer.spec), tokenizer.files)
    is_empty = not guess.tokens or 0 in guess.tokens_by_source.values()
    warnings = plan.warnings + ["A source's sample gives no token. See why with feedmill preview."] * is_empty
    return DryRun.of(config, plan.explain(), warnings, guess)
