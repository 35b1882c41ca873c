"""What a run has to say, in a form that a terminal and a page can both show. All its text is plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """The columns after these hold numbers."""


@dataclass(frozen=True)
class Bar:
    label: str
    parts: list[float]
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    legend: list[str] = field(default_factory=list)
    """What the parts of a bar are, if it has several."""

    @classmethod
    def of_counts(cls, title: str, counts: Mapping[str, int]) -> "Chart":
        return cls(title, [Bar(label, [number], f"{number:,}") for label, number in counts.items()])


@dataclass(frozen=True)
class Plot:
    title: str
    x_name: str
    series: dict[str, list[tuple[float, float]]]
    """By name, points in the order of their x."""
    is_logarithmic: bool = False


@dataclass(frozen=True)
class Summary:
    lines: list[str]
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    """A page draws these. Prefect's UI lists their figures, unless there are tables to give them."""
    plots: list[Plot] = field(default_factory=list)
    """Only a page has these."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shorten(text: str, most: int = 60) -> str:
    """Long names often differ only in their ends."""
    return text if len(text) <= most else f"{text[: most - 17]}…{text[-16:]}"


def duration(time_ns: float | None) -> str:
    if time_ns is None:
        return ""
    unit_ns, unit = next((each for each in ((1e9, "s"), (1e6, "ms")) if abs(time_ns) >= each[0]), (1e3, "µs"))
    return f"{time_ns / unit_ns:,.2f} {unit}"


def name_some(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def size(size_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size_bytes < 1000:
            return f"{size_bytes:.0f} bytes" if unit == "bytes" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.1f} TB"
