"""Telling data from the other files that lie in a data folder."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from feedmill.core import storage
from feedmill.core.reading.compressions import SIGNATURES, UNPACKING, compression_of, extension_of
from feedmill.core.storage import FileInfo

STRUCTURED = ("jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv")
CONFIG_EXTENSIONS = ("yaml", "yml", "toml", "ini", "cfg", "crc", "md5", "sha1", "sha256")
LARGEST_NOTE_BYTES = 10**6
SNIFFED_BYTES = 2**16
_DOCUMENT = re.compile(
    r"((?i:readme|licen[cs]e|copying|notice)|(README|LICEN[CS]E|COPYING)[-_.][\w.-]{1,12}?)(?i:\.(txt|md|rst|html))?"
)
_CONFIG = re.compile(
    r"((.+[_.-])?config|dataset_infos?|dataset_dict|state|tokenizer|vocab|special_tokens_map|added_tokens)\.json"
)
_BOOKKEEPING = re.compile(r"merges\.txt|cache-[0-9a-f]{16}.*\.arrow|(MD5|SHA\d+)SUMS|Thumbs\.db")
_JSON_LINES = re.compile(rb"[^\n]*\}\s*\n\{")
_DATA_START = re.compile(b"|".join([rb'(\xef\xbb\xbf)?[\s[]*\{\s*"', b"PAR1", b"ARROW1", *map(re.escape, SIGNATURES)]))


def _start(file: FileInfo) -> bytes:
    return storage.read_start(file.uri, SNIFFED_BYTES)


def is_document_or_config(file: FileInfo, asked_extension: str) -> bool:
    name, extension = storage.name(file.uri), extension_of(file.uri)
    if _CONFIG.fullmatch(name):
        return not _JSON_LINES.match(_start(file))
    is_document = _DOCUMENT.fullmatch(name) and extension not in STRUCTURED
    return bool(is_document or _BOOKKEEPING.fullmatch(name) or asked_extension != extension in CONFIG_EXTENSIONS)


def notes_beside_data(files: list[FileInfo]) -> Iterator[FileInfo]:
    """The short `.txt` files that are smaller, each and together, than the structured files beside or below."""
    texts: dict[str, list[FileInfo]] = defaultdict(list)
    for file in files:
        if extension_of(file.uri) == "txt":
            texts[storage.parent(file.uri)].append(file)
    totals, largest = Counter[str](), Counter[str]()
    for file in (file for file in files if texts and extension_of(file.uri) in STRUCTURED):
        folder = file.uri
        while folder != (folder := storage.parent(folder)):
            totals[folder] += file.size_bytes
            largest[folder] = max(largest[folder], file.size_bytes)
    for folder, own in texts.items():
        sizes = [file.size_bytes for file in own]
        yield from own if sum(sizes) < totals[folder] and max(sizes) < min(largest[folder], LARGEST_NOTE_BYTES) else ()


def could_be_data(file: FileInfo) -> bool:
    """Of a file with an unknown extension. A link that leads nowhere may have led to anything."""
    if compression_of(file.uri) or extension_of(file.uri) in UNPACKING or not storage.stat(file.uri):
        return True
    if re.search(rf"\.({'|'.join(STRUCTURED)}|txt)\.\d+$", file.uri):
        return True
    start = _start(file)
    return bool(_DATA_START.match(start)) or (file.size_bytes >= LARGEST_NOTE_BYTES and b"\0" not in start)
