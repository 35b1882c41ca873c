"""The merge for people who already hold each process's events as pandas DataFrames."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feedmill.core.errors import InputError
from feedmill.core.report.summaries import name_some
from feedmill.serving.ids import split_at_commas, unify_ids
from feedmill.serving.vocabulary import NAMING_A_REQUEST

EVENTS_KEY = "tx_data_df"
ID_COLUMNS = ("rid", "rid_list", "res_list")
NO_IDS = {"nan", "None", "<NA>"}
"""What pandas makes of a missing value when it turns a column into text."""


def _visit(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same shape, with `change` applied to each scalar that holds ids."""
    if isinstance(value, dict):
        return value | {"rid": _visit(value["rid"], change)} if "rid" in value else value
    if isinstance(value, list | tuple):
        return type(value)(_visit(each, change) for each in value)
    # Parquet gives lists back as arrays.
    return _visit(value.tolist(), change) if getattr(value, "ndim", 0) else change(value)


def _ids_of(values: Iterable[Any]) -> set[str]:
    scalars: set[Any] = set()
    _visit(list(values), scalars.add)
    return {part for scalar in scalars for part in split_at_commas(str(scalar))} - NO_IDS


def _unify(events: Any) -> None:
    columns = [column for column in ID_COLUMNS if column in events]
    raw_ids = set().union(*(_ids_of(events[column]) for column in columns))
    can_tell = "name" in events and "rid" in events
    originals = _ids_of(events["rid"][events["name"].isin(NAMING_A_REQUEST)]) if can_tell else set()
    matches = unify_ids(raw_ids, originals)
    if unjoined := sorted(raw_ids - originals - matches.keys()):
        warnings.warn(f"No httpReq or tokenize event names these ids: {name_some(unjoined)}.", stacklevel=3)
    unified: dict[str, str] = {}

    def rewrite(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in unified:
            parts = [matches[part].rid if part in matches else part for part in split_at_commas(value)]
            unified[value] = ",".join(parts) or value
        return unified[value]

    for column in columns if matches else []:
        if events[column].dtype.kind == "O":
            cells = [_visit(cell, rewrite) for cell in events[column]]
            events[column] = type(events[column])(cells, events.index, object)


def _concatenate(frames: list[Any]) -> Any:
    import pandas as pd

    frames = [frame for frame in frames if len(frame)] or frames
    everywhere = set.intersection(*(set(frame.columns) for frame in frames))
    # Gaps would turn integers into floats, which cannot hold nanoseconds since 1970.
    frames = [
        frame.astype(
            {key: "Int64" for key, dtype in frame.dtypes.items() if dtype.kind == "i" and key not in everywhere}
        )
        for frame in frames
    ]
    merged = pd.concat(frames, ignore_index=True)
    return merged.sort_values("start_time", kind="stable", ignore_index=True) if "start_time" in merged else merged


def merge_frames(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the dictionaries that msserviceprofiler's loader gives, one for each process. They are not changed.

    DataFrames are concatenated by key and sorted by `start_time`, and in `tx_data_df` each request gets one id.
    `msprof_data` and `pid_label_map` are joined. Other values are dropped.
    """
    import pandas as pd

    frames, traces, labels = defaultdict(list), [], dict[Any, Any]()
    for key, value in (item for part in parts for item in part.items() if item[1] is not None):
        if isinstance(value, pd.DataFrame):
            frames[key].append(value)
        elif key == "msprof_data":
            traces += value if isinstance(value, list) else [value]
        elif key == "pid_label_map":
            labels |= value
    merged = {key: _concatenate(each) for key, each in frames.items()}
    if merged and not traces and not any(map(len, merged.values())):
        raise InputError("There is no event to merge: every DataFrame is empty.")
    if EVENTS_KEY in merged:
        _unify(merged[EVENTS_KEY])
    return merged | {key: value for key, value in (("msprof_data", traces), ("pid_label_map", labels)) if value}
