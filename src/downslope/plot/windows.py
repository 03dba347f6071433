"""The picture of coefficients over time."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downslope.errors import DataError, require_number
from downslope.inference.covariance import t_quantile
from downslope.linalg.matrices import Array
from downslope.plot import canvas
from downslope.tables.cleaning import kind_of
from downslope.tables.columns import as_float64, as_times, column_of
from downslope.tables.names import find_columns
from downslope.text import as_label, listed

MOST_TERMS = 8
STRIPS = 1000  # across a panel; of more rows, each strip shows its least and its greatest value


def rolling(
    windows: pl.DataFrame, x: Any = None, terms: Any = None, level: float = 0.95, *, ax: Axes | None = None
) -> Figure:
    """A panel for each coefficient of what `ds.rolling` gave, with its interval, and a colour for each group.

    `x` has a number or a date for each row, such as `table["day"]`; by default the rows are counted.
    With `ax`, one term is drawn.
    """
    require_number("level", level, below=1)
    if not (isinstance(windows, pl.DataFrame) and {"n", "r2"} <= set(windows.columns)):
        raise DataError(f"plot.rolling needs the table that ds.rolling gives; got {type(windows).__name__}.")
    known = [name for name in windows.columns if f"se_{name}" in windows.columns]
    wanted = known[:MOST_TERMS] if terms is None else [terms] if isinstance(terms, str) else list(terms)
    names = [known[place] for place in find_columns(wanted, known, "the windows' terms")]
    if not 0 < len(names) <= (MOST_TERMS if ax is None else 1):
        raise DataError(f"terms must name from 1 to {MOST_TERMS} of {listed(known)}; with ax, just one.")
    keys = windows.columns[: windows.columns.index("n")]
    (along, kind, x_label), (series, count) = _positions(x, len(windows)), _series(windows, keys)
    df = windows["n"].to_numpy() - sum(windows[name].is_not_null().to_numpy().astype(int) for name in known)
    multiple = t_quantile(level, np.maximum(np.nan_to_num(df), 1))
    figure = None if ax else canvas.new_figure(8.5, 1.5 + 1.7 * len(names))
    panels = (
        [ax] if figure is None else [*map(canvas.styled, figure.subplots(len(names), sharex=True, squeeze=False)[:, 0])]
    )
    for panel, name in zip(panels, names):
        assert panel is not None
        estimate, reach = windows[name].to_numpy(), windows[f"se_{name}"].to_numpy() * multiple
        lines = [
            _draw(panel, along[rows] if x is not None else np.arange(len(rows)), estimate[rows], reach[rows], number)
            for number, rows in enumerate(series.values())
        ]
        is_first, is_last = name == names[0], name == names[-1]
        canvas.label(
            panel, x_label * is_last, name, f"Coefficients by window, with {level * 100:g}% intervals" * is_first
        )
        canvas.x_ticks(panel, kind, ())
        if is_first and keys:
            canvas.legend(panel, list(zip(lines, series)))
        if is_last:
            canvas.caption(
                panel,
                f"The first {len(series)} of {count:,} groups." if count > len(series) else "",
                f"The first {len(names)} of {len(known)} terms." if terms is None and len(known) > len(names) else "",
            )
    return canvas.figure_of(panel)  # type: ignore[arg-type]


def _positions(x: Any, count: int) -> tuple[Array, str, str]:
    """With their kind, and the axis's label."""
    if x is None:
        return np.empty(0), "number", "row at the window's end"
    values = None if isinstance(x, str) else column_of(x, "x", local=True).values
    if (
        values is None
        or (kind := kind_of(values.dtype)) not in ("number", "date")
        or not len(values)
        or count % len(values)
    ):
        raise DataError(f'x must have a number or a date for each of the {count:,} rows, as table["day"] has.')
    along = dates.date2num(as_times(values)) if kind == "date" else as_float64(values)
    return np.tile(along, count // len(values)), str(kind), str(getattr(x, "name", None) or "the window's end")


def _series(windows: pl.DataFrame, keys: list[str]) -> tuple[dict[str, Array], int]:
    """The rows of the first few groups by their names, and how many groups there are."""
    if not keys:
        return {"": np.arange(len(windows))}, 1
    numbered = windows.select(pl.nth(k).alias(str(k)) for k in range(len(keys))).with_row_index("row").drop_nulls()
    groups = numbered.group_by(numbered.columns[1:]).agg("row").sort(numbered.columns[1:])
    shown = groups.head(len(canvas.SERIES)).rows()
    return {", ".join(map(as_label, labels)): np.array(rows) for *labels, rows in shown}, len(groups)


def _draw(ax: Axes, x: Array, estimate: Array, reach: Array, number: int) -> Any:
    low, high, at, colour = estimate - reach, estimate + reach, x, canvas.level_colour(number)
    if len(x) > 2 * STRIPS:
        starts = np.linspace(0, len(x), STRIPS, endpoint=False).astype(int)
        low, high, at = np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts), x[starts]
        x, estimate = (
            at.repeat(2),
            np.column_stack([own.reduceat(estimate, starts) for own in (np.fmin, np.fmax)]).ravel(),
        )
    ax.fill_between(at, low, high, color=(colour, 0.18), linewidth=0)
    return ax.plot(x, estimate, color=colour, linewidth=1.2)[0]
