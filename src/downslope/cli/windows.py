"""`downslope rolling`."""

from pathlib import Path
from typing import Any

import click
from click import option

import downslope
from downslope.cli.flags import FIT_FLAGS, READ_FLAGS, given_flags, with_flags
from downslope.cli.shared import PATH, TABLE_HELP, guard, source_of
from downslope.errors import DataError
from downslope.options import WINDOW

_OPTIONS = {name: FIT_FLAGS[name] for name in ("intercept", "weights")}


@click.command()
@click.argument("file")
@click.argument("formula")
@option("--window", type=int, help=f"The rows in each window; by default {WINDOW}.")
@option("--expanding", is_flag=True, help="Each window has all the rows so far.")
@option("--min-rows", type=int, help="The fewest usable rows to fit; by default a window must be full.")
@option("--by", multiple=True, help="Keep the windows within each group of this column. Repeat for more keys.")
@option("--x", help="A column of dates or numbers to put first in the table, and to draw along.")
@option("--output", "-o", type=PATH, help=TABLE_HELP)
@option("--plot", type=PATH, help="Draw the coefficients into a .png, .svg or .pdf file.")
@option("--terms", multiple=True, help="For --plot: a coefficient to draw. Repeat for more.")
@with_flags(_OPTIONS)
@with_flags(READ_FLAGS)
def rolling(file: str, formula: str, window: int | None, output: Path | None, plot: Path | None, **values: Any) -> None:
    """Fit a formula to the window that ends at each row, and write a row for each."""
    import polars as pl

    from downslope.results.groups.members import beside
    from downslope.results.table_files import separator_of, write_table
    from downslope.tables.reader import whole_column

    if values["expanding"] and window is not None:
        raise DataError("--window and --expanding are two kinds of window. Give only one.")
    if values["terms"] and plot is None:
        raise DataError("--terms says what to draw, so it needs --plot.")
    source, length = source_of(file, values), None if values["expanding"] else WINDOW if window is None else window
    guard([output, plot], source.paths)
    separator_of(output)
    if plot is not None:
        from downslope.plot.files import require_still, write_figure

        require_still("--plot", plot)
    x = None if values["x"] is None else whole_column(source, values["x"])
    windows = downslope.rolling(formula, source, length, **given_flags(values, [*_OPTIONS, "min_rows", "by"]))
    if plot is not None:
        write_figure(downslope.plot.rolling(windows, x, values["terms"] or None), plot)
    if output is not None or plot is None:
        write_table(windows if x is None else beside([pl.concat([x] * (len(windows) // len(x)))], windows), output)
