"""The columns that each kind of trainer reads, for a block of rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.megatron.names import IGNORED, MASK
from feedmill.corpus.ragged import Integers, Ragged, sum_groups
from feedmill.corpus.sample_sets.store import Block

Columns = dict[str, Any]
SIDES = ("chosen_", "rejected_")


def _lists(values: Array, lengths: Integers, dtype: str = "int32") -> Any:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values.astype(dtype, copy=False))


def _unpacked(block: Block, side: str = "") -> Columns:
    ids, labels = block.samples[f"{side}input_ids"], block.samples[f"{side}labels"]
    return {
        f"{side}input_ids": _lists(ids.ids, ids.lengths),
        f"{side}{MASK}": _lists(np.ones(len(ids.ids), np.int8), ids.lengths, "int8"),
        f"{side}labels": _lists(labels.ids, labels.lengths),
    }


def _packed(block: Block) -> tuple[Ragged, Array, Integers]:
    """Ids, labels and each row's length. No sample's first token is a label, or the one before would predict it."""
    ids, labels = block.samples["input_ids"], block.samples["labels"].ids
    labels[ids.starts] = IGNORED
    return ids, labels, sum_groups(ids.lengths, block.sizes)


def for_trl(block: Block, config: TokenizeConfig) -> Columns:
    if "input_ids" not in block.samples:
        names = {key: key.replace("_input_ids", "_ids") for key in block.samples}
        return {names[key]: _lists(each.ids, each.lengths) for key, each in block.samples.items()}
    if not config.pack:
        return _unpacked(block)
    ids, labels, lengths = _packed(block)
    columns = {"input_ids": _lists(ids.ids, lengths), "labels": _lists(labels, lengths)}
    return columns | {"seq_lengths": _lists(ids.lengths, block.sizes)}


def for_llama_factory(block: Block, config: TokenizeConfig) -> Columns:
    media = dict.fromkeys(("images", "videos", "audios"), pa.nulls(len(block.sizes)))
    if "input_ids" not in block.samples:
        return _unpacked(block, SIDES[0]) | _unpacked(block, SIDES[1]) | media
    if not config.pack:
        return _unpacked(block)
    ids, labels, lengths = _packed(block)
    numbers = np.arange(len(ids)) - np.repeat(np.cumsum(block.sizes) - block.sizes, block.sizes) + 1
    return {
        "input_ids": _lists(ids.ids, lengths),
        MASK: _lists(np.repeat(numbers if config.neat_pack else np.ones_like(numbers), ids.lengths), lengths),
        "labels": _lists(labels, lengths),
        "position_ids": _lists(np.arange(len(ids.ids)) - np.repeat(ids.starts, ids.lengths), lengths),
    }


def for_bridge(block: Block, config: TokenizeConfig) -> Columns:
    """Its mask is shifted: it marks the tokens whose successor is trained."""
    ids, labels, lengths = _packed(block)
    starts = ids.starts - np.repeat(np.cumsum(lengths) - lengths, block.sizes)
    return {
        "input_ids": _lists(ids.ids, lengths),
        "loss_mask": _lists(np.append(labels[1:] != IGNORED, False), lengths, "int8"),
        "seq_start_id": _lists(starts, block.sizes),
    }
