"""A summary as a self-contained page, and as Markdown for Prefect's UI. Users' text stays text in both."""

import re
from collections.abc import Iterator
from importlib.resources import files

from feedmill.manifest import Report
from feedmill.summaries import Chart, Summary, shorten

MOST_MARKDOWN_LINES, MOST_MARKDOWN_BARS = 200, 30


def render_page(report: Report, summary: Summary) -> str:
    import jinja2

    template = jinja2.Template(files("feedmill").joinpath("page.html").read_text("utf-8"), autoescape=True)
    rows = {"written": report.rows.written, **report.rows.dropped}
    charts = [*summary.charts, *([Chart.of_counts("Rows written and dropped", rows)] if report.rows.dropped else [])]
    scaled = [(chart, max(sum(bar.parts) for bar in chart.bars) or 1) for chart in charts if chart.bars]
    return str(template.render(report=report, summary=summary, charts=scaled, shorten=shorten))


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    """Only code is safe from becoming a link. Unlike a block of it, a span wraps at the window's edge."""
    return f"{_fence(text)} {text} {_fence(text)}"


def _block(lines: list[str]) -> str:
    more = [f"and {len(lines) - MOST_MARKDOWN_LINES:,} more"] if len(lines) > MOST_MARKDOWN_LINES else []
    parts = [part for line in lines[:MOST_MARKDOWN_LINES] + more for part in line.splitlines() if part.strip()]
    return "\n".join(f"{'  ' * part.startswith(' ')}- {_code(part.strip())}" for part in parts)


def _cell(text: str) -> str:
    """Only a look-alike of the bar is safe from ending the cell."""
    text = " ".join(shorten(text).split()).replace("|", "¦")
    return _code(text) if text else ""


def _markdown_parts(summary: Summary, warnings: list[str]) -> Iterator[str]:
    yield _block(summary.lines)
    if warnings:
        yield from ("### Warnings", _block(warnings))
    for table in (table for table in summary.tables if table.rows):
        aligns = [":--"] * table.text_columns + ["--:"] * (len(table.header) - table.text_columns)
        rows = [[*map(_cell, row[: table.text_columns]), *row[table.text_columns :]] for row in table.rows]
        yield f"### {table.title}"
        yield "\n".join(f"| {' | '.join(row)} |" for row in (table.header, aligns, *rows))
    for chart in (chart for chart in summary.charts if chart.bars and not summary.tables):
        bars = [f"{shorten(bar.label)}: {bar.text}" for bar in chart.bars]
        more = [f"and {len(bars) - MOST_MARKDOWN_BARS:,} more"] if len(bars) > MOST_MARKDOWN_BARS else []
        yield from (f"### {_code(' '.join(chart.title.split()))}", _block(bars[:MOST_MARKDOWN_BARS] + more))


def storable(text: str) -> str:
    """A database takes neither a NUL nor half a character."""
    return text.replace("\0", "\\0").encode(errors="replace").decode()


def render_markdown(summary: Summary, warnings: list[str]) -> str:
    return storable("\n\n".join(_markdown_parts(summary, warnings)))
