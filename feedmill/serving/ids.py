"""One id for each request, from the several that vLLM gives it."""

import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

_HASHED = re.compile(r"(.*)-[0-9a-f]{8}", re.DOTALL)
_CHILD = re.compile(r"[0-9]+_(.*)", re.DOTALL)


class Match(NamedTuple):
    rid: str
    rule: Literal["hash", "child", "prefix"]


def _without_hash(raw_id: str, originals: Collection[str]) -> str | None:
    return found[1] if (found := _HASHED.fullmatch(raw_id)) and found[1] in originals else None


def certain_match(raw_id: str, originals: Collection[str]) -> Match | None:
    if rid := _without_hash(raw_id, originals):
        return Match(rid, "hash")
    if child := _CHILD.fullmatch(raw_id):
        rid = child[1] if child[1] in originals else _without_hash(child[1], originals)
    return Match(rid, "child") if rid else None


def unify_ids(raw_ids: Iterable[str], originals: Iterable[str]) -> dict[str, Match]:
    """For each raw id that stands for one of `originals`, the ids that clients see: which, and by what rule."""
    known = set(originals)
    matches = {raw_id: certain_match(raw_id, known) for raw_id in sorted(set(raw_ids) - known)}
    # A request whose engine id is known has no other, so an id that only starts like it is a stranger's.
    taken = {match.rid for match in matches.values() if match}
    for raw_id in [raw_id for raw_id, match in matches.items() if not match]:
        prefix = raw_id
        while prefix and prefix not in known:
            prefix = prefix.rpartition("-")[0]
        if prefix and prefix not in taken:
            matches[raw_id] = Match(prefix, "prefix")
    return {raw_id: match for raw_id, match in matches.items() if match}


def split_at_commas(text: str) -> list[str]:
    return [part for part in map(str.strip, text.split(",")) if part]


def ids_in(text: str, all_texts: Collection[str], originals: Collection[str]) -> list[str]:
    """A text is one id, whatever it holds, unless it is no request's and only lists ids that are known alone."""
    parts = split_at_commas(text)
    if parts == [text] or text in originals or certain_match(text, originals):
        return [text]
    return parts if all(part in all_texts or certain_match(part, originals) for part in parts) else [text]
