"""Checking datasets against each other: the keys of one output, and a new output against an old one."""

import re
from collections.abc import Iterator

import numpy as np

from feedmill.core import storage
from feedmill.core.arrays import Array
from feedmill.corpus.megatron.display import Decode
from feedmill.corpus.megatron.indexed import Index, open_index
from feedmill.corpus.megatron.names import IGNORED, LABELS_OF, MASK, group_by_output

CONTEXT_TOKENS = 20
_KEY_IN_NAME = re.compile(r"packed_.+|[^_]+_(document|sentence)$")


def _first_difference(one: Iterator[Array], other: Iterator[Array]) -> int | None:
    """Within the length that both have. Their blocks must be equally long, but for the last."""
    done = 0
    for left, right in zip(one, other, strict=False):
        shared = min(len(left), len(right))
        if len(unequal := np.flatnonzero(left[:shared] != right[:shared])):
            return done + int(unequal[0])
        done += shared
    return None


def _have_other_documents(one: Index, two: Index) -> bool:
    return one.document_count != two.document_count or _first_difference(one.boundaries(), two.boundaries()) is not None


def labels_line_up(prefix: str, stated: bool | None) -> bool:
    """Whether labels go with ids token by token, and are no bare answers. Without a manifest, masking tells."""
    if stated is not None:
        return stated
    with open_index(prefix) as index, storage.open_file(f"{prefix}.bin") as data:
        return IGNORED in next(index.tokens(data), np.empty(0))


def _misalignment(first: Index, other: Index, needs_equal_lengths: bool) -> str | None:
    if first.sequence_count != other.sequence_count:
        return f"{other.uri} has {other.sequence_count:,} sequences, but {first.uri} has {first.sequence_count:,}."
    if _have_other_documents(first, other):
        return f"{other.uri} and {first.uri} do not have the same documents."
    if needs_equal_lengths and (at := _first_difference(first.lengths(), other.lengths())) is not None:
        return f"Sequence {at:,} has another length in {other.uri} than in {first.uri}."
    return None


def alignment_problems(datasets: list[str], has_token_labels: dict[str, bool]) -> Iterator[str]:
    """A trainer pairs the keys of an output by position. `has_token_labels` says what manifests know, by dataset."""
    partners = {labels: ids for ids, labels in LABELS_OF.items()} | {MASK: "input_ids"}
    for keys in group_by_output(datasets):
        for key, prefix in keys.items():
            partner = keys.get(partners.get(key, ""))
            is_paired = bool(partner) and (key != "labels" or labels_line_up(prefix, has_token_labels.get(prefix)))
            model = partner or keys.get("input_ids") or min(keys.values())
            with open_index(model) as first, open_index(prefix) as other:
                if problem := _misalignment(first, other, is_paired):
                    yield problem


def _by_key(datasets: list[str]) -> dict[str, str]:
    """Without the output prefix, unless that is needed to tell them apart."""
    names = [storage.name(prefix) for prefix in datasets]
    keys = [found[0] if (found := _KEY_IN_NAME.search(name)) else name for name in names]
    return dict(zip(keys if len(set(keys)) == len(keys) else names, datasets, strict=True))


def _excerpt(ids: Array, at: int, decode: Decode | None) -> str:
    around = ids[max(0, at - CONTEXT_TOKENS) : at + CONTEXT_TOKENS].tolist()
    text = f" {decode([token for token in around if token >= 0])!r}" if decode else ""
    return f"{len(ids):,} tokens, from there {ids[at : at + 8].tolist()}{text}"


def _first_unequal_sequence(new: Index, old: Index, prefixes: tuple[str, str], decode: Decode | None) -> str | None:
    with storage.open_file(f"{prefixes[0]}.bin") as new_data, storage.open_file(f"{prefixes[1]}.bin") as old_data:
        token = _first_difference(new.tokens(new_data), old.tokens(old_data))
        found = [_first_difference(new.lengths(), old.lengths()), None if token is None else new.sequence_at(token)]
        if (position := min((each for each in found if each is not None), default=None)) is None:
            return None
        ids = new.read_sequence(new_data, position), old.read_sequence(old_data, position)
    at = _first_difference(iter(ids[:1]), iter(ids[1:]))
    at = min(map(len, ids)) if at is None else at
    return (
        f"sequence {position:,} is the first that differs, at token {at:,}.\n"
        f"  new: {_excerpt(ids[0], at, decode)}\n  old: {_excerpt(ids[1], at, decode)}"
    )


def _difference(prefixes: tuple[str, str], decode: Decode | None) -> str | None:
    with open_index(prefixes[0]) as new, open_index(prefixes[1]) as old:
        if difference := _first_unequal_sequence(new, old, prefixes, decode):
            return difference
        if new.sequence_count != old.sequence_count:
            return f"it has {new.sequence_count:,} sequences, not {old.sequence_count:,}; those in both are equal."
        if _have_other_documents(new, old):
            counts = f"{new.document_count:,}, and {old.document_count:,} before"
            return f"the same sequences make other documents ({counts})."
        if new.is_multimodal != old.is_multimodal or _first_difference(new.modes(), old.modes()) is not None:
            return "the same sequences have other modes."
        retyped = f"the same tokens are stored as {new.dtype}, and as {old.dtype} before."
        return retyped if new.dtype != old.dtype else None


def differences(new: list[str], old: list[str], decode: Decode | None) -> Iterator[str]:
    """Between two sets of whole datasets."""
    new_keys, old_keys = ({"": new[0]}, {"": old[0]}) if len(new) == len(old) == 1 else (_by_key(new), _by_key(old))
    for key in new_keys | old_keys:
        if key not in new_keys or key not in old_keys:
            yield f"{new_keys.get(key) or old_keys[key]} has no counterpart."
        elif difference := _difference((new_keys[key], old_keys[key]), None if MASK in key else decode):
            yield f"{new_keys[key]}: {difference}"
