"""A table of results as plain text or HTML, with every row and whole names."""

import html
import math
from typing import TYPE_CHECKING, Any

from downslope.digits import decimals_for, fixed, p_value, significant
from downslope.text import as_label, printable

if TYPE_CHECKING:
    import polars as pl

# They keep a notebook from reading dollar signs in names as mathematics.
HTML_CLASSES = "downslope tex2jax_ignore mathjax_ignore"
_HEADINGS = {"std_error": "std err", "p_value": "p", "f_statistic": "F", "sum_sq": "sum of squares"}
_HEADINGS |= {"conf_low": "low", "conf_high": "high", "df_resid": "df left"}
_ESTIMATES = ("estimate", "std_error", "conf_low", "conf_high")


def cell_length(text: str) -> int:
    """On a terminal, where some characters are two cells wide."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def padded(text: str, width: int, *, right: bool) -> str:
    gap = " " * (width - cell_length(text))
    return gap + text if right else text + gap


def _cells(frame: pl.DataFrame) -> list[list[str]]:
    """The headings first."""
    rows = [[_cell(name, value, row) for name, value in row.items()] for row in frame.iter_rows(named=True)]
    return [[printable(_HEADINGS.get(name, name)) for name in frame.columns], *rows]


def _cell(name: str, value: Any, row: dict[str, Any]) -> str:
    """Digits follow the standard error."""
    if not isinstance(value, float):
        return "" if value is None else printable(as_label(value))
    if name in _ESTIMATES and 0 < (error := row.get("std_error") or 0) < math.inf:
        return fixed(value, decimals_for(error, 4))
    if name in ("t", "f_statistic"):
        return fixed(value, 2)
    return (
        p_value(value)
        if name == "p_value"
        else significant(value, 6)
        if name in (*_ESTIMATES, "sum_sq", "sse")
        else f"{value:.6g}"
    )


def as_text(frame: pl.DataFrame) -> str:
    rows, right = _cells(frame), [dtype.is_numeric() for dtype in frame.dtypes]
    widths = [max(map(cell_length, column)) for column in zip(*rows)]
    lines = ["  ".join(padded(cell, width, right=own) for cell, width, own in zip(row, widths, right)) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def as_html(frame: pl.DataFrame) -> str:
    def row_of(tag: str, cells: list[str]) -> str:
        sides = ["right" if dtype.is_numeric() else "left" for dtype in frame.dtypes]
        return "".join(
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in zip(cells, sides)
        )

    headings, *rows = _cells(frame)
    body = "".join(f"<tr>{row_of('td', cells)}</tr>" for cells in rows)
    return f"<table><thead><tr>{row_of('th', headings)}</tr></thead><tbody>{body}</tbody></table>"
