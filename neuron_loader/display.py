"""How results show themselves in a notebook."""

from collections.abc import Iterable
from html import escape


def html_table(title: str, rows: Iterable[Iterable[object]]) -> str:
    """A table whose first column is a heading."""
    lines = []
    for heading, *cells in rows:
        data = "".join(f'<td style="text-align:left">{escape(str(cell))}</td>' for cell in cells)
        lines.append(f'<tr><th style="text-align:left">{escape(str(heading))}</th>{data}</tr>')
    return f"<table><caption>{escape(title)}</caption>{''.join(lines)}</table>"
