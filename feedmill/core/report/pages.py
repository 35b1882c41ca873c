"""A summary as a self-contained page, and as Markdown for Prefect's UI. Users' text stays text in both."""

import re
from collections.abc import Iterator
from importlib.resources import files

from feedmill.core.report.drawing import draw
from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import Chart, Summary, Table, shorten

MOST_MARKDOWN_LINES, MOST_MARKDOWN_BARS = 200, 30
LONG_WORD = re.compile(r"(\S{33,})")


def render_page(report: Report, summary: Summary) -> str:
    import jinja2

    template = jinja2.Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    rows, title = (
        {"kept": report.rows.written, **report.rows.dropped},
        f"{report.row_word.capitalize()}s kept and dropped",
    )
    charts = [*summary.charts, *([Chart.of_counts(title, rows)] if report.rows.dropped else [])]
    scaled = [(chart, max(sum(bar.parts) for bar in chart.bars) or 1) for chart in charts if chart.bars]
    drawings = list(filter(None, map(draw, summary.plots)))
    return str(template.render(report=report, summary=summary, charts=scaled, drawings=drawings, shorten=shorten))


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    """Only code is safe from becoming a link. Unlike a block of it, a span wraps at the window's edge."""
    return f"{_fence(text)} {text} {_fence(text)}"


def _item(line: str) -> str:
    """A word that cannot wrap, such as a path, gets a box that scrolls. Breaks in it would be copied with it."""
    pieces, rows = map(str.strip, LONG_WORD.split(line)), list[str]()
    for piece in filter(None, pieces):
        fence = _fence(piece).ljust(3, "`")
        rows += [fence, piece, fence] if LONG_WORD.fullmatch(piece) else [_code(piece)]
    indent = "  " * line.startswith(" ")
    return f"{indent}- " + f"\n{indent}  ".join(rows)


def _block(lines: list[str], most: int = MOST_MARKDOWN_LINES) -> str:
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    parts = [part for line in lines[:most] + more for part in line.splitlines() if part.strip()]
    return "\n".join(map(_item, parts))


def _row(table: Table, row: list[str]) -> str:
    """Prefect's UI lets a wide table run over what stands beside it, so a row becomes a line."""
    names, figures = row[: table.text_columns], list(zip(table.header, row, strict=True))[table.text_columns :]
    label = " ".join(", ".join(shorten(name) for name in names if name).split())
    return f"{label}: {', '.join(f'{header} {figure}' for header, figure in figures if figure)}".removesuffix(": ")


def _markdown_parts(summary: Summary, warnings: list[str]) -> Iterator[str]:
    yield _block(summary.lines)
    if warnings:
        yield from ("### Warnings", _block(warnings))
    for table in (table for table in summary.tables if table.rows):
        yield from (f"### {table.title}", _block([_row(table, row) for row in table.rows]))
    for chart in (chart for chart in summary.charts if chart.bars and not summary.tables):
        bars = [f"{shorten(bar.label)}: {bar.text}" for bar in chart.bars]
        yield from (f"### {_code(' '.join(chart.title.split()))}", _block(bars, MOST_MARKDOWN_BARS))


def storable(text: str) -> str:
    """A database takes neither a NUL nor half a character."""
    return text.replace("\0", "\\0").encode(errors="replace").decode()


def render_markdown(summary: Summary, warnings: list[str]) -> str:
    return storable("\n\n".join(_markdown_parts(summary, warnings)))


_PAGE_START = re.compile(rb'<!doctype html>\n<html lang="en">\n(?:<meta .*\n)+<title>feedmill (\w+): ')


def job_of_page(start: bytes) -> str | None:
    """The job that wrote a page, if feedmill did."""
    return found[1].decode() if (found := _PAGE_START.match(start)) else None
