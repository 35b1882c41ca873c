"""An event's attributes, from the text that a writer stored to columns."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

Attributes = dict[str, Any]
Parse = Callable[[bytes], Attributes | None]

LOGICAL_TIMES, LOGICAL_PID = ("logical_start_time=", "logical_end_time="), "logical_pid="
NUMBERS = (
    *(
        "recvTokenSize=",
        "replyTokenSize=",
        "endFlag",
        "stream",
        "hitCache",
        "batchType",
        "QueueSize=",
        "scope#dp",
        "deviceBlock=",
    ),
    *("TotalBlocks=", "FreeBlocks=", "FreeBlocksBefore=", "FreeBlocksAfter=", "AllocatedBlocks=", "UsagePercent="),
    *(*LOGICAL_TIMES, LOGICAL_PID),
)
TEXTS = ("name", "domain", "status", "scope#QueueName", "batch_type", "from", "to")
BATCH_FIGURES = ("prefill_size", "decode_size", "prefill_tokens", "decode_tokens", "tokens", "first_step_share")
PREFILL, DECODE = 0, 1

_WANTED = frozenset(NUMBERS + TEXTS)
_rid_of = itemgetter("rid")


def parse_json(text: bytes) -> Attributes | None:
    """None if the text is no JSON object."""
    try:
        value = orjson.loads(text or b"{}")
    except ValueError:
        try:  # Python's clients write NaN, and the C++ one raw tabs
            value = orjson.loads(orjson.dumps(json.loads(text, strict=False)))
        except (ValueError, TypeError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def parse_message(text: bytes) -> Attributes | None:
    """Of the Mstx and msprof layouts, where `^` stands for a quote and braces are optional."""
    if text.startswith(b'{"'):
        outer = parse_json(text)
        inner = outer and isinstance(outer.get("msg"), str) and parse_json(outer["msg"].encode())
        if outer and isinstance(inner, dict):
            del outer["msg"]
            return inner | outer
        return outer
    text = text.replace(b"^", b'"')
    return parse_json(text if text.startswith(b"{") and text.endswith(b"}") else b"{%b}" % text.removesuffix(b","))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else str(value)


def _as_number(value: Any) -> float:
    """NaN for what is no number, or one that no server means."""
    try:
        return number if abs(number := float(value)) < 2**63 else math.nan
    except (TypeError, ValueError):
        return math.nan


class Codes(dict[Any, int]):
    """Numbers distinct values as they come."""

    def __missing__(self, value: Any) -> int:
        code = self[value] = len(self)
        return code


def _flatten(value: Any, rest: Attributes) -> Iterator[Attributes]:
    """Any shape of `rid` as a flat list of items."""
    if isinstance(value, dict):
        yield from _flatten(value.get("rid"), rest | value)
    elif isinstance(value, list):
        for each in value:
            yield from _flatten(each, rest)
    else:
        yield rest | {"rid": value}


def _read_ids(value: Any, codes: Codes) -> tuple[list[int], list[Attributes] | None]:
    """The ids' codes and, if they say more than an id, the items."""
    try:
        if not isinstance(value, list):
            return [codes[value]], None
        if not (value and isinstance(value[0], dict)):
            return list(map(codes.__getitem__, value)), None
        return list(map(codes.__getitem__, map(_rid_of, value))), value if max(map(len, value)) > 1 else None
    except (TypeError, KeyError):
        return _read_ids(list(_flatten(value, {})), codes)


def _batch_figures(items: list[Attributes]) -> tuple[float, ...]:
    """In the order of `BATCH_FIGURES`. NaN, for what an item does not say, spreads to the sums."""
    steps, kinds = [item.get("iter") for item in items], [item.get("type") for item in items]
    if None in kinds:
        kinds = [
            int(step != 0) if kind is None and step is not None else kind
            for kind, step in zip(kinds, steps, strict=True)
        ]
    key = "num_scheduled_tokens" if "num_scheduled_tokens" in items[0] else "num_scheduled_tokens="
    tokens: list[Any] = [item.get(key) for item in items]
    try:
        total = float(sum(tokens))
    except TypeError:
        total = sum(tokens := list(map(_as_number, tokens)))
    sizes, known_steps = [kinds.count(PREFILL), kinds.count(DECODE)], len(steps) - steps.count(None)
    first_step_share = steps.count(0) / known_steps if known_steps else math.nan
    if not any(sizes) or math.isnan(total):
        return *(sizes if any(sizes) else [math.nan] * 2), math.nan, math.nan, total, first_step_share
    if sizes[DECODE] == len(items):
        return *sizes, 0, total, total, first_step_share
    by_phase = (sum(n for n, kind in zip(tokens, kinds, strict=True) if kind == phase) for phase in (PREFILL, DECODE))
    return *sizes, *by_phase, total, first_step_share


def _as_lines(items: list[Attributes]) -> bytes:
    """A line of JSON for each, without its id. One call for all is several times faster, where no brace can mislead."""
    for item in items:
        del item["rid"]
    text = orjson.dumps(items)
    is_flat = text.count(b"{") == len(items)
    return text[1:-1].replace(b"},{", b"}\n{") if is_flat else b"\n".join(map(orjson.dumps, items))


def _sparse(values: dict[int, Any], rows: int, kind: Any) -> Any:
    places = np.full(rows, len(values))
    places[list(values)] = np.arange(len(values))
    return pa.array([*values.values(), None], kind).take(places)


def to_columns(texts: Sequence[bytes], parse: Parse, codes: Codes) -> dict[str, Any]:
    """`attributes` is null where a text cannot be parsed, and `ids` where it has no `rid`."""
    rendered: list[bytes | None] = [None] * len(texts)
    ids, ends, lacks_ids = array("i"), [0], [True] * len(texts)
    wanted: dict[str, dict[int, Any]] = defaultdict(dict)
    items_by_row, figures = {}, np.full((len(texts), len(BATCH_FIGURES)), np.nan)
    for row, attributes in enumerate(map(parse, texts)):
        if attributes is not None:
            try:
                value = attributes.pop("rid", None)
                rendered[row] = orjson.dumps(attributes)
                own, items = ([], None) if value is None else _read_ids(value, codes)
                if items:
                    figures[row] = _batch_figures(items)
                    items_by_row[row] = _as_lines(items)
            except (RecursionError, orjson.JSONEncodeError):  # nested hundreds deep
                rendered[row] = None
            else:
                ids.fromlist(own)
                lacks_ids[row] = value is None
                for key in _WANTED.intersection(attributes):
                    wanted[key][row] = attributes[key]
        ends.append(len(ids))
    columns = {
        "attributes": pa.array(rendered, pa.large_binary()),
        "ids": pa.LargeListArray.from_arrays(ends, np.asarray(ids), mask=pa.array(lacks_ids, pa.bool_())),
        "items": pc.split_pattern(_sparse(items_by_row, len(texts), pa.large_binary()), "\n").cast(
            pa.large_list(pa.large_binary())
        ),
        **dict(zip(BATCH_FIGURES, figures.T, strict=True)),
    }
    for key in NUMBERS:
        columns[key] = np.full(len(texts), np.nan)
        columns[key][list(wanted[key])] = list(map(_as_number, wanted[key].values()))
    for key in TEXTS:
        found = {row: as_text(value) or None for row, value in wanted[key].items()}
        columns[key] = _sparse(found, len(texts), pa.large_string())
    return columns
