"""A first draft of a recipe, guessed from a table's first rows. Only here is anything guessed."""

import io
import json
import re
from itertools import islice
from typing import Any

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.reading.cutting import decompressed, is_parquet, open_parquet
from feedmill.core.report.manifest import Result
from feedmill.core.report.summaries import Summary
from feedmill.records.csv_tables import first_rows
from feedmill.records.numbers import FLOAT32_IS_EXACT_TO, NUMBER
from feedmill.records.parquet_tables import as_text
from feedmill.records.tables import folder_values

SAMPLE_ROWS = 10_000
USUAL_MARKERS = {"NA", "N/A", "NaN", "nan", "NULL", "null", "None", "?", "\\N"}
LABEL_NAME = re.compile(r"(is_)?(label|target|y|class|click(ed)?|clk|converted|purchased)\d*", re.IGNORECASE)
THINGS = "user|item|ad|product|movie|shop|brand|session|device|campaign|customer|cat|cate|category|categorical|type"
ID_NAME = re.compile(rf"(?i:(.*[_ ])?(id|uid|code|zip|({THINGS})(id)?)(_?\d+)?)|.*[a-z](Id|ID)|C\d+")
TIME_NAME = re.compile(r"(.*[_ ])?(time_?stamp|ts|time|date|at)", re.IGNORECASE)
MOMENT = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d")
MOSTLY = 0.9
BINARY = [{"0", "1"}, {"-1", "1"}, {"0.0", "1.0"}, {"no", "yes"}, {"n", "y"}, {"false", "true"}, {"f", "t"}]
YES = {"1", "true", "yes", "y", "t"}

Cells = list[Any]


class Draft(Result):
    status: str = "ok"
    recipe: str

    def summarize(self) -> Summary:
        return Summary([self.recipe])


def _is_number(cell: object) -> bool:
    return isinstance(cell, str) and re.fullmatch(NUMBER, cell, re.ASCII) is not None


def _sample_csv(uri: str) -> tuple[dict[str, Cells], bool]:
    dialect, firsts = first_rows(uri)
    with storage.open_file(uri) as file, decompressed(uri, file) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="")
        lines = islice(text, dialect.has_delimiter_line, SAMPLE_ROWS)
        sample = list(filter(None, dialect.reader(lines)))
    rows = [[cell.strip() for cell in row] for row in sample if len(row) == len(firsts[0])]
    is_title = len(rows) > 1 and len(rows[0]) > 2 and not any(rows[0][1:])
    if is_title or 2 * len(rows) < len(sample) or (sample[:1] and sample[0][0].startswith("```")):
        raise InputError(f"{uri}: its first line is unlike the rest. Remove any lines above the header.")
    if not any(rows):
        raise InputError(f"{uri} has no row to draft a recipe from.")
    columns = list(zip(*rows, strict=True))
    named = [(first, rest) for first, *rest in columns if first]
    unlike_the_rest = sum(first not in rest for first, rest in named)
    has_header = not any(_is_number(first) for first, _ in named) and 3 * unlike_the_rest > 2 * len(named)
    if has_header:
        return dict(named), True
    return {f"column_{number}": list(cells) for number, cells in enumerate(columns, 1)}, False


def _sample_parquet(uri: str) -> dict[str, Cells]:
    import pyarrow as pa

    def cells(array: Any) -> Cells:
        try:
            return [cell or "" for cell in as_text(array).to_pylist()]
        except pa.ArrowException:  # nothing that a recipe could use
            return []

    with open_parquet(uri) as parquet:
        batch = next(parquet.iter_batches(SAMPLE_ROWS), None)
        return {name: cells(batch[name]) if batch else [] for name in parquet.schema_arrow.names}


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_label(distinct: set[str]) -> str:
    if all(re.fullmatch(r"-?\d+", cell) for cell in distinct):
        return "label"
    if all(map(_is_number, distinct)):
        return "{role: label, type: float32}"
    ordered = sorted(distinct, key=lambda cell: (cell.lower() in YES, cell))
    return f"{{role: label, values: {_quote({cell: number for number, cell in enumerate(ordered)})}}}"


def _only_counts_rows(cells: list[str]) -> bool:
    if len(cells) < 100 or not re.fullmatch(r"[0-9]{1,18}", cells[0]):
        return False
    return cells == [str(int(cells[0]) + number) for number in range(len(cells))]


def _are_unix_times(numbers: set[str]) -> bool:
    """In seconds or milliseconds, from 2015 to 2035, and within a year of each other."""
    least, most = min(map(float, numbers)), max(map(float, numbers))
    return any(1.42e9 < least / unit < 2.05e9 and (most - least) / unit < 3.2e7 for unit in (1, 1000))


def _guess_numbers(name: str, numbers: set[str], markers: list[str]) -> tuple[str, str]:
    dense = f"{{role: dense, missing: {_quote(markers)}}}" if markers else "dense"
    if not all(re.fullmatch(r"-?\d+(\.0)?", cell) for cell in numbers):
        return dense, ""
    if max(abs(float(cell)) for cell in numbers) <= FLOAT32_IS_EXACT_TO:
        return dense, "categorical, if these are ids or codes"
    if TIME_NAME.fullmatch(name) or _are_unix_times(numbers):
        return "ignored", "times are too large for float32, unless you shift them"
    return "{role: categorical, key: integer}", "dense with log, if these are amounts"


def _guess(name: str, cells: Cells, is_label: bool) -> tuple[str, str]:
    """The role, and what is doubtful about it."""
    present = [cell for cell in cells if cell]
    if not present:
        return "ignored", "it is empty"
    if any(isinstance(cell, list) or "|" in cell for cell in present):
        lists = [cell if isinstance(cell, list) else cell.split("|") for cell in present]
        values = {value for each in lists for value in each if value}
        if all(map(_is_number, values)) and not all(float(value).is_integer() for value in values):
            return f"{{role: dense, length: {max(map(len, lists))}}}", "it seems to be a vector of numbers"
        return f"{{role: multi, length: {max(map(len, lists))}}}", "later rows may have more values"
    distinct = set(present)
    if is_label:
        return _as_label(distinct - USUAL_MARKERS), ""
    if all(map(MOMENT.match, distinct)):
        return "ignored", "each time would get an id of its own; write its hour or weekday as a column"
    if len(present) >= 100 and not any(map(_is_number, distinct)):
        if len(distinct) == len(present):
            return "ignored", "no value repeats"
        if len(distinct) > MOSTLY * len(present) and not ID_NAME.fullmatch(name):
            return ("ignored" if any(" " in cell for cell in distinct) else "categorical"), "few values repeat"
    if _only_counts_rows(present):
        return "ignored", "it seems to count the rows"
    numbers, markers = distinct - USUAL_MARKERS, sorted(distinct & USUAL_MARKERS)
    is_named_as_id = ID_NAME.fullmatch(name) and not any(re.search(r"\.\d*[1-9]", cell) for cell in numbers)
    is_code = is_named_as_id or any(re.match(r"0\d", cell) for cell in numbers)
    if numbers and all(map(_is_number, numbers)) and not is_code:
        return _guess_numbers(name, numbers, markers)
    is_integer = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", cell) for cell in distinct)
    return "{role: categorical, key: integer}" if is_integer else "categorical", ""


def draft_recipe(uri: str) -> str:
    columns, has_header = (_sample_parquet(uri), True) if is_parquet(uri) else _sample_csv(uri)
    texts = (cell for cells in columns.values() for cell in cells if isinstance(cell, str))
    marks = {mark for cell in texts for mark in ".," if mark in cell and _is_number(cell.replace(mark, "."))}
    if has_commas := marks == {","} and not is_parquet(uri):
        columns = {name: [re.sub(r"^([+-]?\d*),(\d+)$", r"\1.\2", cell) for cell in columns[name]] for name in columns}
    columns |= {name: [value] for name, value in folder_values(uri).items() if name not in columns}
    counts = {name: len({str(cell) for cell in cells if cell}) for name, cells in columns.items()}
    names = list(columns)
    labels = [name for name in names if LABEL_NAME.fullmatch(name)]
    two_valued = [] if labels else [name for name in names if counts[name] == 2]
    binary = [name for name in two_valued if {str(cell).lower() for cell in columns[name] if cell} in BINARY]
    at_ends = [name for name in (names[-1], names[0]) if name in binary]
    labels = labels or at_ends[:1] or binary * (len(binary) == 1)
    lines = [
        "# A draft from the table's first rows. Check every role, and above all the label and its values.",
        "# Roles: categorical, multi, dense, label, passthrough, ignored.",
        *([] if labels and not two_valued else ["# No column has a label's name. Choose the label yourself."]),
        *([f"# It could be any of these, with two values: {json.dumps(two_valued)}"] if two_valued else []),
        f"header: {_quote(has_header)}  # check this: a first line that is a header is no row",
        *(['decimal: ","  # check this: a comma may also set off thousands, or part several values'] * has_commas),
        "columns:",
    ]
    for name, cells in columns.items():
        key = name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name.lower() != "null" else _quote(name)
        example = next((f", such as {json.dumps(cell):.40}" for cell in cells if cell), "")
        role, doubt = _guess(name, cells, name in labels)
        doubt = "only its two values suggest it" if name in labels and two_valued else doubt
        lines.append(f"  {key}: {role}  # {counts[name]:,} distinct{example}{doubt and f'; check this: {doubt}'}")
    return "\n".join(lines)
