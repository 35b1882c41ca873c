"""Where a plot's lines and labels lie in its picture."""

import math
from dataclasses import dataclass

from feedmill.core.report.summaries import Plot

LEFT, RIGHT, TOP, BOTTOM = 62, 470, 10, 150
MOST_SERIES = 8


@dataclass(frozen=True)
class Drawing:
    plot: Plot
    lines: dict[str, list[tuple[float, float]]]
    x_labels: dict[float, str]
    y_labels: dict[float, str]
    """By their place."""


def _place(value: float, ends: tuple[float, float], start: int, end: int) -> float:
    return round(start + (end - start) * ((value - ends[0]) / (ends[1] - ends[0]) if ends[1] > ends[0] else 0.5), 1)


def draw(plot: Plot) -> Drawing | None:
    """None without two points in some series. On a logarithmic axis, 0 lies a little below all other values."""
    series = dict([(name, points) for name, points in plot.series.items() if points][:MOST_SERIES])
    if max(map(len, series.values()), default=0) < 2:
        return None
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    least, most = min((y for y in ys if y > 0), default=1), max(ys)

    def height(y: float) -> float:
        if not plot.is_logarithmic:
            return y
        return math.log10(y) if y > 0 else math.log10(least) - max(1, math.log10(max(most / least, 1)) / 5)

    marks = {min(ys), most, least if most else 0} if plot.is_logarithmic else {0, most / 2, most}
    x_ends, y_ends = (min(xs), max(xs)), (height(min(marks)), height(most))
    places = sorted(set(xs))
    x_marks = [*x_ends] if len(places) < 4 else [places[(len(places) - 1) * part // 3] for part in range(4)]
    return Drawing(
        plot,
        {
            name: [(_place(x, x_ends, LEFT, RIGHT), _place(height(y), y_ends, BOTTOM, TOP)) for x, y in points]
            for name, points in series.items()
        },
        {_place(x, x_ends, LEFT, RIGHT): f"{x:,}" if isinstance(x, int) else f"{x:.4g}" for x in x_marks},
        {_place(height(y), y_ends, BOTTOM, TOP): f"{y:.3g}" for y in marks},
    )
