"""JSON Lines and JSON arrays. Each record is what its own parse gives, whatever its neighbours hold."""

import functools
import io
import json
import re
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np

from feedmill.core import limits
from feedmill.core.errors import InputError
from feedmill.core.reading.reasons import MALFORMED, NOT_UTF8, Reject
from feedmill.corpus.readers.rows import Fields, Record, RowReader, Texts

ARRAY_CHUNK_CHARACTERS = 2**20
# A cut inside a literal, number or escape makes the parser fail no further than this from the end.
LONGEST_TOKEN_CHARACTERS = 32
_BLANKS = re.compile(r"[ \t\r\n]*")


class WrittenFloat(float):
    """A number that remembers its text, such as `1.50`."""

    def __init__(self, text: str) -> None:
        self.text = text


_PLAIN, _FOR_STEPS = json.JSONDecoder(), json.JSONDecoder(parse_float=WrittenFloat)
_AS_WRITTEN = json.JSONDecoder(parse_int=str, parse_float=str)


def _decoder_for(fields: Fields) -> json.JSONDecoder:
    return _PLAIN if not fields.as_written else _FOR_STEPS if fields.is_for_steps else _AS_WRITTEN


def describe_type(value: object) -> str:
    names = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def _as_record(value: object, fields: Fields) -> Record | Reject:
    if not isinstance(value, dict):
        return Reject(MALFORMED, f"the record is {describe_type(value)}, not an object")
    return fields.check(value)


def _parse_exactly(line: bytes, fields: Fields) -> Record | Reject | None:
    """What msgspec refuses or changes: blank lines, a BOM, NaN, a number's text, bad bytes in an unused field."""
    text = line.decode("utf-8-sig", "surrogateescape")
    if not text.strip():
        return None
    try:
        return _as_record(_decoder_for(fields).decode(text), fields)
    except json.JSONDecodeError as error:
        if b"\0" in line:
            return NOT_UTF8
        detail = f"broken JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
        return Reject(MALFORMED, detail, "Make each line one whole JSON object")
    except (ValueError, RecursionError):
        return Reject(MALFORMED, "the JSON is nested too deeply, or holds a number with thousands of digits")


def _has_only_whole_objects(block: bytes, objects: int) -> bool:
    """Whether each line is one of them. msgspec would also take blank lines, and objects that share or span lines."""
    data = np.frombuffer(block, np.uint8)
    breaks = np.flatnonzero(data[:-1] == ord("\n"))
    lasts = data[breaks - 1 - (data[breaks - 1] == ord("\r"))]
    is_counted = block.startswith(b"{") and len(breaks) + 1 == objects
    return is_counted and bool((lasts == ord("}")).all() and (data[breaks + 1] == ord("{")).all())


@functools.cache
def _text_decoder(field: str) -> Any:
    import msgspec

    return msgspec.json.Decoder(msgspec.defstruct("Line", [("text", str)], rename={"text": field}, gc=False))


def json_texts(fields: Fields, block: bytes) -> Texts | None:
    """Other fields are skipped without being built."""
    try:
        texts = Texts(map(attrgetter("text"), _text_decoder(*fields.names).decode_lines(block)))
    except (ValueError, RecursionError):
        return None
    return texts if _has_only_whole_objects(block, len(texts)) else None


def read_json_lines(fields: Fields, stream: BinaryIO, lines_before: int = 0) -> RowReader:
    from msgspec.json import decode

    number, required, optional = lines_before, list(fields.required), fields.optional
    for number, line in enumerate(stream, lines_before + 1):
        try:
            record = decode(line)
            is_plain = type(record) is dict
            for name in required:
                is_plain = is_plain and type(record.get(name)) is str
            is_plain = is_plain and not (fields.as_written and fields.reads_all)
            if fields.as_written or line.count(b"[") + line.count(b"{") > limits.MOST_NESTING:
                for name in optional:
                    is_plain = is_plain and type(record.get(name, "")) is str
        except (ValueError, RecursionError):
            is_plain = False
        if is_plain or (record := _parse_exactly(line, fields)) is not None:
            yield number, record, len(line)
    return number


class _ArrayScanner:
    """Walks a JSON text through a window that holds little more than one element."""

    def __init__(self, stream: BinaryIO, uri: str) -> None:
        self._source = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
        self._uri, self._text, self._position, self._lines_before = uri, "", 0, 0

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._position) > limits.MOST_RECORD_BYTES:
            raise limits.record_too_long(self._uri, "Check its quotes and brackets, or split that record")
        more = self._source.read(max(ARRAY_CHUNK_CHARACTERS, held))
        if more:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def broken(self, what: str, position: int | None = None) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, position or self._position) + 1
        return InputError(
            f"{self._uri}, line {line}: broken JSON ({what}). Correct it: an array cannot be read past a fault."
        )

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            blanks = _BLANKS.match(self._text, self._position)
            self._position = blanks.end() if blanks else self._position
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def element(self, decoder: json.JSONDecoder) -> tuple[object, int]:
        self.peek()
        while True:
            near_end = len(self._text) - LONGEST_TOKEN_CHARACTERS
            try:
                value, end = decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos >= near_end or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    raise self.broken(error.msg.removesuffix(" at"), error.pos) from None
            except (ValueError, RecursionError):
                raise self.broken("nested too deeply, or a number with thousands of digits") from None
            else:
                if end < near_end or not self._read_more():
                    size, self._position = end - self._position, end
                    return value, size


def read_json_array(stream: BinaryIO, uri: str, fields: Fields) -> RowReader:
    scanner, number = _ArrayScanner(stream, uri), 0
    scanner.skip("[")
    while not scanner.skip("]"):
        if number and not scanner.skip(","):
            raise scanner.broken("a comma or the closing bracket is missing")
        value, size = scanner.element(_decoder_for(fields))
        number += 1
        yield number, _as_record(value, fields), size
    if scanner.peek():
        raise scanner.broken("more follows the array; in JSON Lines each line must be an object")
    return number
