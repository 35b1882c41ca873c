"""Hashes: XXH3 for content that only feedmill checks, SHA-256 for keys and published files."""

import hashlib
import json
from collections.abc import Iterable
from typing import Protocol

import xxhash


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


def content_hasher() -> Hasher:
    return xxhash.xxh3_128()


def hash_blocks(blocks: Iterable[bytes | memoryview], hasher: Hasher) -> str:
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def key_of(*parts: object) -> str:
    """A key for plain JSON values. The order of a mapping counts, since it can change an output."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
