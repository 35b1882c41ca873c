"""Which samples go to which side, how often, and in what order. Only their prompts and lengths decide that."""

from dataclasses import dataclass

import numpy as np

from feedmill.core.arrays import Array, permutation, scrambled
from feedmill.core.errors import InputError
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.splitting import TRAIN, VALID
from feedmill.corpus.megatron.packing import Packs
from feedmill.corpus.ragged import Flags, Integers, Ragged


@dataclass(frozen=True)
class Side:
    rows: Ragged
    """For each row of the output, the numbers of its samples: one, or those of a pack."""
    packs: Packs | None


def _is_valid(config: TokenizeConfig, groups: Array, dropped: Array, owners: Integers) -> Flags:
    """A prompt that a valid_only source has is never trained on, whichever source else has it."""
    prompts = groups >> np.uint64(1)
    is_drawn = scrambled(prompts, config.valid_seed) >> np.uint64(1) < np.uint64(round(config.valid_fraction * 2**63))
    is_held_out = np.array([source.valid_only for source in config.mix])[owners]
    is_valid: Flags = is_drawn | np.isin(prompts, np.append(prompts[is_held_out], dropped >> np.uint64(1)))
    return is_valid


def _weighted(samples: Integers, starts_row: Flags, weight: float, seed: int) -> Integers:
    """Whole passes, and then a share of the rows, each with all its samples."""
    rows, (passes, share) = np.cumsum(starts_row) - 1, divmod(weight, 1)
    is_taken = np.zeros(int(starts_row.sum()), bool)
    is_taken[permutation(len(is_taken), seed)[: round(share * len(is_taken))]] = True
    return np.concatenate([np.tile(samples, int(passes)), samples[is_taken[rows]]])


def _side(config: TokenizeConfig, samples: Integers, lengths: Integers, shuffles: bool) -> Side:
    samples = samples[permutation(len(samples), config.seed)] if shuffles else samples
    if not (config.pack and config.seq_length):
        return Side(Ragged(samples, np.ones(len(samples), np.int64)), None)
    planned = Packs.plan(lengths[samples], np.arange(1, len(samples) + 1), config.seq_length, config.n_subs)
    rows = Ragged(samples[planned.members], np.diff(planned.ends, prepend=0))
    rows = rows.take(permutation(len(rows), config.seed + 1)) if shuffles else rows  # they come longest first
    return Side(rows, Packs(lengths, rows.ids, rows.ends, config.seq_length))


def arrange(
    config: TokenizeConfig, groups: Array, dropped: Array, owners: Integers, lengths: Integers
) -> dict[str, Side]:
    """`owners` has each sample's source, and `dropped` the groups that valid_only sources have lost."""
    is_valid, starts_row, trained = _is_valid(config, groups, dropped, owners), groups & np.uint64(1) > 0, []
    for number, source in enumerate(config.mix):
        own = np.flatnonzero((owners == number) & ~is_valid)
        # With the seed of a shuffle, the repeated rows would all come first.
        trained.append(_weighted(own, starts_row[own], source.weight or 1, config.seed + 2))
        if source.valid_only and number not in owners:
            raise InputError(f"{source.input[0]} has no sample left to validate on. See why with feedmill preview.")
        if not (len(trained[-1]) or source.valid_only):
            raise InputError(f"{source.input[0]} has no sample left to train on. Check its weight and valid_fraction.")
    sides = {TRAIN: _side(config, np.concatenate(trained), lengths, config.shuffle)}
    return sides | ({VALID: _side(config, np.flatnonzero(is_valid), lengths, False)} if is_valid.any() else {})
