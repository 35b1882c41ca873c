"""The end of a post-training run whose samples are split, weighted, shuffled or stored as tables."""

from itertools import product

import numpy as np

from feedmill.core import progress
from feedmill.core.arrays import Array
from feedmill.core.errors import AccountingError
from feedmill.core.publish.publisher import Fields, Publisher
from feedmill.core.publish.staging import Staging
from feedmill.core.work.subsets import DoneSubset
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.base import DROPPED_GROUPS_ROLE, GROUPS_ROLE
from feedmill.corpus.handlers.samples import SampleHandler
from feedmill.corpus.handlers.splitting import SPLITS, TRAIN
from feedmill.corpus.megatron.indexed import counts_of
from feedmill.corpus.megatron.names import MASK
from feedmill.corpus.mixes.blend import SourceReport
from feedmill.corpus.plan import TokenizePlan
from feedmill.corpus.publish import publish_with, receipts_count
from feedmill.corpus.ragged import Integers
from feedmill.corpus.report import TokenizeReport
from feedmill.corpus.sample_sets.arranging import Side, arrange
from feedmill.corpus.sample_sets.store import SampleStore
from feedmill.corpus.sample_sets.writers import WRITERS

ARRANGING_KEYS = {"output_format", "shuffle", "seed", "valid_fraction", "valid_seed"}


def _describe_sources(
    config: TokenizeConfig, sides: dict[str, Side], owners: Integers, lengths: Integers
) -> list[SourceReport]:
    samples = [sides[split].rows.ids if split in sides else np.empty(0, int) for split in SPLITS]
    train, valid = (np.bincount(owners[each], lengths[each], len(config.mix)).astype(int).tolist() for each in samples)
    return [
        SourceReport(
            name=source.name,
            share=train[at] / sum(train),
            train_tokens=train[at],
            valid_tokens=valid[at],
            epochs=0 if source.valid_only else source.weight or 1,
        )
        for at, source in enumerate(config.mix)
    ]


def publish_samples(plan: TokenizePlan, done: list[DoneSubset], publisher: Publisher) -> TokenizeReport:
    config, stage, handler = plan.config, plan.work.stage, plan.build.handler
    assert isinstance(handler, SampleHandler)
    receipts, stored = (
        [item.receipt for item in done],
        {key: name for key, name in handler.names.items() if key != MASK},
    )

    def read_groups(subsets: list[DoneSubset], role: str) -> Array:
        having = [item.receipt for item in subsets if role in item.receipt.files]
        return np.frombuffer(b"".join(stage.read_all(having, role)), "<u8")

    def write(staging: Staging) -> Fields:
        progress.begin("Arranging", sum(file.size_bytes for receipt in receipts for file in receipt.files.values()))
        held_out = [item for each in config.mix if each.valid_only for item in done[plan.places[each.name]]]
        groups, dropped = read_groups(done, GROUPS_ROLE), read_groups(held_out, DROPPED_GROUPS_ROLE)
        sizes = [receipts_count(done[own], handler.datasets[0]).get("sequences", 0) for own in plan.places.values()]
        owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        with SampleStore(stage, receipts, stored) as store:
            for key, lengths in store.lengths.items():
                tokens = receipts_count(done, stored[key]).get("tokens", 0)
                if not len(lengths) == len(groups) == len(owners) or lengths.sum() != tokens:
                    raise AccountingError(f"{config.output_prefix}: the work files' {key} differ from their receipts.")
            sides = arrange(config, groups, dropped, owners, lengths := next(iter(store.lengths.values())))
            for (split, side), (key, own) in product(sides.items(), store.lengths.items()):
                owed = {"rows": len(side.rows), "tokens": int(own[side.rows.ids].sum())}
                staging.owed |= counts_of(f"{split} {key}", owed)
            writer = WRITERS[config.output_format](config, store, staging, handler.names, lambda: plan.tokenizer.pad_id)
            writer.write(sides)
        return {
            "datasets": writer.datasets,
            "tables": writer.tables,
            "sources": _describe_sources(config, sides, owners, lengths),
            "packing": packs.report() if (packs := sides[TRAIN].packs) else None,
        }

    mix = [(source.name, source.weight, source.valid_only, plan.places[source.name].stop) for source in config.mix]
    in_key = config.model_dump(include=ARRANGING_KEYS), mix, config.pack
    report = publish_with(write, plan, done, publisher, *in_key)
    plan.work.finish(done, config.keep_subsets)
    has_valid = not config.valid_fraction or any(source.valid_tokens for source in report.sources)
    warnings = report.warnings + ["No sample fell to validation. Raise valid_fraction."] * (not has_valid)
    return report.model_copy(update={"warnings": warnings})
