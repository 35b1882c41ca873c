"""From cells to the numbers of dense columns, labels and passthrough columns."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.report.summaries import name_some
from feedmill.records.columns import Column
from feedmill.records.texts import MISSING, Converted, Texts, find_problems, flags, parse_numbers, tidy_integers

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
LONG_INTEGER = r"^[+-]?\d{1,19}(\.0*)?$"
FLOAT32_IS_EXACT_TO = 2**24


def _as_int64(distinct: Any) -> tuple[Array, Array]:
    """All of its range. Keys stop at 18 digits, since longer ones have ids as text."""
    wide, matches = parse_numbers(distinct, LONG_INTEGER, pa.decimal128(19), r"^\+|\.0*$")
    least, most = (pa.scalar(end, wide.type) for end in (-(2**63), 2**63 - 1))
    fits = pc.and_(matches, pc.and_(pc.greater_equal(wide, least), pc.less_equal(wide, most)))
    return pc.if_else(fits, wide, least).cast(pa.int64()).to_numpy(), flags(fits)


def merged_by_float32(numbers: Array) -> list[float]:
    """The first two different numbers that it stores as one, if there are any."""
    with np.errstate(over="ignore"):
        rounded = (distinct := np.unique(numbers)).astype(np.float32)
    firsts = np.flatnonzero(rounded[1:] == rounded[:-1])
    return list(distinct[firsts[0] : firsts[0] + 2].tolist()) if len(firsts) else []


def _large_wholes(numbers: Array, column: Column) -> list[float]:
    if column.may_round or column.log or column.has_slot or column.standardize:
        return []
    large = numbers[np.abs(numbers) >= FLOAT32_IS_EXACT_TO]
    large = large[_fits_float32(large) & (large == np.floor(large))]
    return merged_by_float32(large) or large[:32].tolist()


def _as_floats(distinct: Any) -> tuple[Array, Array]:
    if pa.types.is_floating(distinct.type):
        numbers = distinct.to_numpy(zero_copy_only=False) + 0  # -0 is the whole number 0, as in other columns
        return np.where(is_number := np.isfinite(numbers), numbers, 0), is_number
    is_present = pc.not_equal(distinct, MISSING)
    try:
        numbers = pc.if_else(is_present, distinct, "0").cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:  # only now is it worth finding out which of them are numbers
        numbers, matches = parse_numbers(distinct, NUMBER, pa.float64(), r"^\+")
        return numbers.to_numpy(), flags(matches)
    return numbers, flags(is_present) & np.isfinite(numbers)


def _with_decimal_points(distinct: Any, decimal: str) -> Any:
    """Beside decimal commas, a point may set off thousands, so it makes a text no number."""
    return distinct if decimal == "." else pc.replace_substring(pc.replace_substring(distinct, ".", "_"), ",", ".")


def _not_a_number(texts: Texts, is_bad: Array, decimal: str, otherwise: str) -> dict[int, str]:
    if not is_bad.any():
        return {}
    other = "," if decimal == "." else "."
    has_other_mark = flags(
        pc.match_substring_regex(texts.distinct.cast(pa.string()), rf"^[+-]?\d*[{other}]\d+$").fill_null(False)
    )
    why = f'not a number (if "{other}" is its decimal mark, set decimal: "{other}" in the recipe)'
    return find_problems(texts, is_bad, otherwise) | find_problems(texts, is_bad & has_other_mark, why)


def _fits_float32(numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.isfinite(numbers.astype(np.float32)))


def _narrowest(numbers: Array) -> Array:
    """Counts and ages fit a byte or two, which makes the work files smaller."""
    narrower = (numbers.astype(dtype) for dtype in (np.uint8, np.uint16))
    return next((each for each in narrower if each.astype(numbers.dtype).tobytes() == numbers.tobytes()), numbers)


def shifted(numbers: Array, column: Column) -> Array:
    """After `shift` and `log`."""
    with np.errstate(all="ignore"):
        numbers = numbers + column.shift if column.shift else numbers  # adding 0 would turn -0 into 0
        return np.log(numbers) if column.log else numbers


def filled(numbers: Array, column: Column) -> Array:
    """Of a column with buckets: NaN becomes what its fill gives."""
    return np.where(np.isnan(numbers), shifted(np.array(column.fill or 0.0), column), numbers)


def _without_markers(texts: Texts, numbers: Array, is_number: Array, missing: list[str], decimal: str) -> Texts:
    """-999.0 is -999 too."""
    missing = [text.replace(decimal, ".") for text in missing]
    markers = [float(text) for text in missing if re.fullmatch(NUMBER, text, re.ASCII)]
    if texts.are_numbers:
        is_number, numbers = np.ones_like(is_number), texts.distinct.to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):  # they may have been float32
            markers += [
                *np.array(markers, np.float32).tolist(),
                *(float(text) for text in missing if text in ("inf", "-inf")),
            ]
    return texts.without(is_number & np.isin(numbers, markers)) if markers else texts


def convert_dense(texts: Texts, column: Column, missing: list[str], decimal: str) -> Converted:
    numbers, is_number = _as_floats(_with_decimal_points(texts.distinct, decimal))
    texts = _without_markers(texts, numbers, is_number, missing, decimal)
    is_missing = texts.is_missing
    given = np.where(is_missing, 0, numbers)
    numbers = shifted(np.where(is_missing, column.fill or 0, numbers), column)
    why = "which has no logarithm (set shift or fill)" if column.log else "too large for float32"
    is_bad = ~_fits_float32(numbers) & ~(is_missing & column.standardize)
    problems = find_problems(texts, is_bad, why, for_missing=f", and gets the fill, {why}")
    what = "not a number (if it means none, list it in missing)"
    problems |= _not_a_number(texts, ~is_number & ~is_missing, decimal, what)
    if column.is_fitted:
        stored = np.where(is_missing, np.nan, numbers)
    else:
        with np.errstate(all="ignore"):
            stored = numbers if column.has_slot else _narrowest(numbers.astype(np.float32))
    counted = {"missing_numbers_filled": texts.missing_cells()} if is_missing.any() else {}
    converted = Converted(stored.take(texts.codes), texts.missing_cells, problems=problems, counted=counted)
    return replace(converted, numbers_at=lambda rows: given[texts.codes[rows]], large=_large_wholes(numbers, column))


def _split_vectors(cells: Any, column: Column, missing: list[str]) -> Any:
    """Brackets around a cell do not count, since pandas writes lists and arrays so."""
    whole = Texts.of(cells, missing)
    inner = pc.utf8_trim_whitespace(pc.replace_substring_regex(whole.distinct, r"(?s)^\[(.*)\]$", r"\1"))
    inner = pc.if_else(pc.equal(inner, MISSING), None, inner)
    is_blank = column.separator == " "
    return (pc.ascii_split_whitespace(inner) if is_blank else pc.split_pattern(inner, column.separator)).take(
        whole.codes
    )


def convert_vector(cells: Any, column: Column, missing: list[str], decimal: str) -> Converted:
    assert column.length
    lists, length = cells if pa.types.is_list(cells.type) else _split_vectors(cells, column, missing), column.length
    counts = pc.list_value_length(lists).fill_null(0).to_numpy()
    texts, is_whole = Texts.of(pc.list_flatten(lists), missing), counts == length
    # The other rows point to one more text, which is missing.
    codes = np.full((len(lists), length), len(texts.distinct))
    codes[is_whole] = texts.codes[is_whole.repeat(counts)].reshape(-1, length)
    nothing = pa.array([None if texts.are_numbers else MISSING], texts.distinct.type)
    flat = convert_dense(Texts(pa.concat_arrays([texts.distinct, nothing]), codes.ravel()), column, missing, decimal)
    problems = {place // length: problem for place, problem in flat.problems.items()}
    why = f"values, but its length is {length} (check that, and its separator)"
    problems |= {row: f"has {counts[row]} {why}" for row in np.flatnonzero(~is_whole & (counts > 0)).tolist()}
    is_missing, numbers_at = flat.find_empty().reshape(-1, length), flat.numbers_at
    assert numbers_at
    return replace(
        flat,
        values=flat.values.reshape(-1, length),
        find_empty=lambda: np.asarray(is_missing.all(axis=1)),
        problems=problems,
        counted={what: np.asarray(is_missing.any(axis=1)) for what in flat.counted},
        numbers_at=lambda rows: numbers_at((rows[:, None] * length + np.arange(length)).ravel()),
    )


def convert_exact(texts: Texts, column: Column, decimal: str) -> Converted:
    """A label, or a number that is passed through."""
    pointed = _with_decimal_points(texts.distinct, decimal)
    if column.values is not None:
        allowed = pa.array([text.strip() for text in column.values], pa.string())
        as_number = pc.index_in(tidy_integers(pointed), tidy_integers(allowed))
        places = pc.coalesce(pc.index_in(texts.distinct, allowed), as_number).fill_null(-1).to_numpy()
        numbers, is_good = np.array([*column.values.values(), 0])[places], places >= 0
        why = f"not one of {name_some(list(map(repr, column.values)))}"
    elif column.type == "int64":
        (numbers, is_good), why = _as_int64(pointed), "not a whole number that fits int64 (see values and type)"
    else:
        numbers, is_number = _as_floats(pointed)
        is_good, why = is_number & _fits_float32(numbers), "not a number"
    if column.fill is not None:
        fill = np.array(column.fill).astype(numbers.dtype)
        numbers, is_good = np.where(texts.is_missing, fill, numbers), is_good | texts.is_missing
    values = np.where(is_good, numbers, 0).astype(column.type)[texts.codes]
    large = _large_wholes(numbers[is_good], column) if column.type == "float32" else []
    problems = _not_a_number(texts, ~is_good, decimal, why)
    if column.role == "passthrough":
        problems |= find_problems(texts, texts.is_missing & ~is_good, "", for_missing=" (set fill to allow that)")
    return Converted(values, texts.missing_cells, problems=problems, large=large)
