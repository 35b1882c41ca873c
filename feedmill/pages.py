"""A summary as a self-contained page, and as Markdown for Prefect's UI. Users' text stays text in both."""

import re
from collections.abc import Iterator
from importlib.resources import files
from textwrap import TextWrapper

from feedmill.manifest import Report
from feedmill.summaries import Chart, Summary, shorten

MOST_MARKDOWN_LINES, MARKDOWN_WIDTH = 200, 72


def render_page(report: Report, summary: Summary) -> str:
    import jinja2

    template = jinja2.Template(files("feedmill").joinpath("page.html").read_text("utf-8"), autoescape=True)
    rows = {"written": report.rows.written, **report.rows.dropped}
    charts = [*summary.charts, *([Chart.of_counts("Rows written and dropped", rows)] if report.rows.dropped else [])]
    scaled = [(chart, max(sum(bar.parts) for bar in chart.bars) or 1) for chart in charts if chart.bars]
    return str(template.render(report=report, summary=summary, charts=scaled, shorten=shorten))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(lines: list[str]) -> str:
    more = [f"and {len(lines) - MOST_MARKDOWN_LINES:,} more"] if len(lines) > MOST_MARKDOWN_LINES else []
    wrapper = TextWrapper(MARKDOWN_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    text = "\n".join(wrapper.fill(part) for line in lines[:MOST_MARKDOWN_LINES] + more for part in line.splitlines())
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _cell(text: str) -> str:
    """Only code is safe from becoming a link, and only a look-alike from ending the cell."""
    text = " ".join(shorten(text).split()).replace("|", "¦")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if text else ""


def _markdown_parts(summary: Summary, warnings: list[str]) -> Iterator[str]:
    yield _block(summary.lines)
    if warnings:
        yield from ("### Warnings", _block(warnings))
    for table in (table for table in summary.tables if table.rows):
        aligns = [":--"] * table.text_columns + ["--:"] * (len(table.header) - table.text_columns)
        rows = [[*map(_cell, row[: table.text_columns]), *row[table.text_columns :]] for row in table.rows]
        yield f"### {table.title}"
        yield "\n".join(f"| {' | '.join(row)} |" for row in (table.header, aligns, *rows))


def render_markdown(summary: Summary, warnings: list[str]) -> str:
    # A database takes neither a NUL nor half a character.
    return "\n\n".join(_markdown_parts(summary, warnings)).replace("\0", "\\0").encode(errors="replace").decode()
