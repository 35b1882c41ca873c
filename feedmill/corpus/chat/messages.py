"""The one form of a conversation, and how each way of writing a message comes to it.

A message has a `role` and a `content`, which is a text or a list of texts. An assistant's may also have a thought in
`reasoning_content` and `tool_calls` in OpenAI's form. Other keys stay as they are, and absent values are left out.
"""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from feedmill.core.reading.reasons import RejectError, malformed
from feedmill.corpus.readers.json_rows import describe_type

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
OTHER_NAMES = SHAREGPT_ROLES | {"function": "tool", "ipython": "tool"}
PLAIN_ROLES = frozenset(("system", "user", "assistant"))
THOUGHT = "reasoning_content"
THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TEXT_PARTS = ("text", "input_text", "output_text")
LOSS_MARKS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train")
Message = dict[str, Any]


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    first_answer: int = 0
    """Assistant messages before this one are only context."""


def is_absent(value: object) -> bool:
    """NaN is how pandas writes null."""
    return value is None or value != value or value in ("", [], {})


def says_no(mark: object) -> bool:
    if isinstance(mark, list):
        return any(map(says_no, mark))
    return mark == 0 or (isinstance(mark, str) and mark.strip().lower() in ("false", "0", "0.0"))


def parse_json(text: str, what: str) -> Any:
    """pandas writes a list into a CSV cell as Python does."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            json.dumps(value := parse(text), ensure_ascii=False).encode()
            return value
    raise malformed(f"{what} is text that is not JSON")


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Exporters make text of a list or of its items, and `datasets` makes an object of lists of it."""
    value = parse_json(value, what) if isinstance(value, str) and value.strip() not in ("", "nan") else value
    if is_absent(value) or (isinstance(value, str) and value.strip() in ("", "nan")):
        return []
    if isinstance(value, dict):
        lengths = {len(column) if isinstance(column, list) else None for column in value.values()}
        is_columnar = len(lengths) == 1 and None not in lengths
        rows = zip(*value.values(), strict=True) if is_columnar else [value.values()]
        value = [dict(zip(value, row, strict=True)) for row in rows]
    if not isinstance(value, list):
        raise malformed(f"{what} is {describe_type(value)}, not a list")
    items = [parse_json(item, what) if isinstance(item, str) and item.startswith("{") else item for item in value]
    for item in (item for item in items if not isinstance(item, dict)):
        raise malformed(f"{what} holds {describe_type(item)}, not an object")
    return items


def _with_function(item: dict[str, Any], what: str, beside: tuple[str, ...] = ()) -> dict[str, Any]:
    """A tool or a call in OpenAI's wrapper, which a server puts around every function. The keys `beside` stay out."""
    if is_absent(item.get("function")):
        bare = {key: value for key, value in item.items() if key not in ("type", "function", *beside)}
        item = {key: item[key] for key in beside if key in item} | {"type": "function", "function": bare}
    function = parse_json(item["function"], what) if isinstance(item["function"], str) else item["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise malformed(f"{what} names no function")
    return item | {"type": item.get("type", "function"), "function": function}


def _without_nulls(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in item.items() if value is not None} for item in items]


def read_tools(value: Any, field: str) -> list[dict[str, Any]]:
    """A built-in tool, such as a search, has a type of its own and no function."""
    tools = [
        _with_function(tool, "a tool") if "function" in tool or tool.get("type", "function") == "function" else tool
        for tool in _without_nulls(as_objects(value, f'field "{field}"'))
    ]
    for function in (tool["function"] for tool in tools if "input_schema" in tool.get("function", ())):
        function.setdefault("parameters", function.pop("input_schema"))
    return tools


def _read_calls(value: Any) -> list[dict[str, Any]]:
    calls = [_with_function(call, "a tool call", ("id",)) for call in _without_nulls(as_objects(value, "a tool call"))]
    for call in calls:
        function = call["function"]
        given = [place.pop(key) for place in (function, call) for key in ARGUMENT_KEYS if key in place]
        others = [key for key, each in function.items() if key not in ("name", "index") and not is_absent(each)]
        if others and not given:
            raise malformed(f'a tool call has "{others[0]}" and no "arguments"')
        function["arguments"] = next(filter(None, given), {})
    return calls


def _read_parts(parts: list[Any]) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """Their texts, thoughts and tool calls."""
    texts, thoughts, calls = [], [], []
    for part in ({"text": each} if isinstance(each, str) else each for each in parts):
        kind = str(part.get("type") or "text") if isinstance(part, dict) else ""
        text = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None) if kind else None
        if kind == "tool_call" and text:
            calls += _read_calls(text)
        elif isinstance(text, str) and kind in THOUGHT_KEYS:
            thoughts.append(text)
        elif isinstance(text, str) and kind in TEXT_PARTS:
            texts.append(text)
        else:
            raise RejectError("not_text", "a message holds something other than text, such as an image")
    return texts, thoughts, calls


def _read_thoughts(turn: Message) -> list[str]:
    thoughts = []
    for value in (turn[key] for key in THOUGHT_KEYS if not is_absent(turn.get(key))):
        texts, more, _ = _read_parts(value if isinstance(value, list) else [value])
        thoughts += texts + more
    return list(dict.fromkeys(filter(str.strip, thoughts)))


def _is_list_of_parts(content: Any) -> bool:
    """A tool's result may be any JSON."""
    typed = (isinstance(part, dict) and part.get("type") in (*TEXT_PARTS, "image", "image_url") for part in content)
    return bool(content) and all(typed)


def _read_content(content: Any, speaker: str) -> tuple[Any, list[str], list[dict[str, Any]]]:
    """With the thoughts and the tool calls in it."""
    if speaker == "function_call":
        said, tag, called = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        is_thought = said.lstrip().startswith("<think>")
        return (said + tag, [], _read_calls(called)) if is_thought else (None, [], _read_calls(content))
    is_result = (
        OTHER_NAMES.get(speaker, speaker) == "tool" and not isinstance(content, str | None) and content == content
    )
    if is_result and not (isinstance(content, list) and _is_list_of_parts(content)):
        return json.dumps(content, ensure_ascii=False, default=str), [], []
    if isinstance(content, list) and content:
        texts, thoughts, calls = _read_parts(content)
        return texts if len(texts) > 1 else "".join(texts), thoughts, calls
    return content if content == "" or not is_absent(content) else None, [], []


def read_message(turn: Message, field: str) -> Message:
    if len(turn) == 2 and type(turn.get("content")) is str and str(turn.get("role")) in PLAIN_ROLES:
        return turn
    is_sharegpt = not is_absent(turn.get("from")) and is_absent(turn.get("role"))
    speaker, given = (turn.get(key) for key in (("from", "value") if is_sharegpt else ("role", "content")))
    if speaker not in (*ROLES, *SHAREGPT_ROLES):
        known = ", ".join(["system", *SHAREGPT_ROLES] if is_sharegpt else ROLES)
        raise malformed(f'field "{field}" has the role {speaker!r:.40}, not one of {known}')
    role, given = OTHER_NAMES.get(str(speaker), speaker), given or turn.get("refusal") or given
    content, thoughts, calls = _read_content(given, str(speaker))
    thoughts, calls = _read_thoughts(turn) + thoughts, calls + _read_calls(turn.get("tool_calls"))
    functions = [call["function"] for call in calls]
    calls += [call for call in _read_calls(turn.get("function_call")) if call["function"] not in functions]
    if content is None and not calls:
        reason = "no_answer" if role == "assistant" else "empty_text"
        raise RejectError(reason, f'a message in field "{field}" has no content')
    if not isinstance(content, str | list | None):
        raise malformed(f'a message in field "{field}" has {describe_type(content)} as its content, not text')
    if role != "assistant" and (calls or thoughts):
        raise malformed(f'in field "{field}", a message of the role {role} has a thought or a tool call')
    read = ("role", "content", "from", "value", "tool_calls", "function_call", "refusal", *THOUGHT_KEYS)
    own = {THOUGHT: "\n".join(thoughts), "tool_calls": calls} | {key: turn[key] for key in turn if key not in read}
    if isinstance(given, list) and not all(is_wanted(part) for part in given if isinstance(part, dict)):
        own["loss"] = False
    return {"role": role, "content": content or ""} | {key: each for key, each in own.items() if not is_absent(each)}


def is_wanted(message: Message) -> bool:
    return not any(says_no(message[mark]) for mark in message.keys() & LOSS_MARKS)


def called_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]
