"""An event's attributes, from the text that a writer stored to columns."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

Attributes = dict[str, Any]
Parse = Callable[[bytes], Attributes | None]

LOGICAL_TIMES, LOGICAL_PID = ("logical_start_time=", "logical_end_time="), "logical_pid="
NUMBERS = (
    *("recvTokenSize=", "replyTokenSize=", "hitCache", "batchType", "QueueSize=", "scope#dp", "deviceBlock="),
    *("TotalBlocks=", "FreeBlocks=", "FreeBlocksBefore=", "FreeBlocksAfter=", "AllocatedBlocks=", "UsagePercent="),
    *(*LOGICAL_TIMES, LOGICAL_PID),
)
TEXTS = ("name", "domain", "status", "scope#QueueName", "batch_type", "from", "to")
BATCH_FIGURES = ("prefill_size", "decode_size", "prefill_tokens", "decode_tokens", "tokens", "first_step_share")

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
    if type(value) is int or type(value) is float:
        return value
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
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
    sizes, tokens, steps, first_steps = [0, 0, 0], [0.0, 0.0, 0.0], 0, 0
    for item in items:
        step, kind = item.get("iter"), item.get("type")
        if step is not None:
            steps, first_steps = steps + 1, first_steps + (step == 0)
        phase = (0 if kind == 0 else 1 if kind == 1 else 2) if kind is not None or step is None else step != 0
        sizes[phase] += 1
        scheduled = item.get("num_scheduled_tokens", item.get("num_scheduled_tokens="))
        tokens[phase] += scheduled if type(scheduled) is int else _as_number(scheduled)
    if sizes[2] == len(items):
        return *[math.nan] * 4, tokens[2], first_steps / steps if steps else math.nan
    total = sum(tokens)
    by_phase = [math.nan] * 2 if math.isnan(total) else tokens[:2]
    return *sizes[:2], *by_phase, total, first_steps / steps if steps else math.nan


def _sparse(values: dict[int, Any], rows: int, kind: Any) -> Any:
    places = np.full(rows, len(values))
    places[list(values)] = np.arange(len(values))
    return pa.array([*values.values(), None], kind).take(places)


def to_columns(texts: Sequence[bytes], parse: Parse, codes: Codes) -> dict[str, Any]:
    """`attributes` is null where a text cannot be parsed, and `ids` where it has no `rid`."""
    rendered: list[bytes | None] = [None] * len(texts)
    ids, ends, lacks_ids = list[int](), [0], np.ones(len(texts), bool)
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
                    for item in items:
                        del item["rid"]
                    items_by_row[row] = list(map(orjson.dumps, items))
            except (RecursionError, orjson.JSONEncodeError):  # nested hundreds deep
                rendered[row] = None
            else:
                ids += own
                lacks_ids[row] = value is None
                for key in _WANTED.intersection(attributes):
                    wanted[key][row] = attributes[key]
        ends.append(len(ids))
    columns = {
        "attributes": pa.array(rendered, pa.large_binary()),
        "ids": pa.LargeListArray.from_arrays(ends, np.array(ids, np.int32), mask=pa.array(lacks_ids)),
        "items": _sparse(items_by_row, len(texts), pa.large_list(pa.large_binary())),
        **dict(zip(BATCH_FIGURES, figures.T, strict=True)),
    }
    for key in NUMBERS:
        columns[key] = np.full(len(texts), np.nan)
        columns[key][list(wanted[key])] = list(map(_as_number, wanted[key].values()))
    for key in TEXTS:
        found = {row: as_text(value) or None for row, value in wanted[key].items()}
        columns[key] = _sparse(found, len(texts), pa.large_string())
    return columns
