"""Pictures of patterns left in the residuals: along any column, and from one row to the next."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from msgspec.structs import replace

from downslope.errors import ColumnError, DataError, require_count
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block
from downslope.plot import canvas, lines
from downslope.plot.health import local_means
from downslope.plot.runs import as_model
from downslope.plot.sample import Pick, Sample, sample_of
from downslope.plot.view import View, position_of
from downslope.results.model import Model, predictor_of
from downslope.structs import Mutable

MOST_LAGS = 1000


def residuals(
    model: Any, *data: Any, x: Pick = None, against: str | None = None, target: Pick = None, ax: Axes | None = None
) -> Figure:
    """A vertical bar from each point to the line, along the predictor `x`.

    With `against`, the residuals alone, along any column of the table, such as a date; or along "row", their order.
    An `x` that is not in the model is taken so too.
    """
    model = as_model(model)
    encoding = predictor_of(model, "A plot").encoding
    if not (against is None or isinstance(against, str)):
        raise DataError(f"against must be the name of a column, or 'row'; got {type(against).__name__}.")
    if against is not None and x is not None:
        raise DataError("x draws the line along a predictor, and against draws the residuals alone. Give only one.")
    if isinstance(x, str) and not _is_predictor(x, encoding.predictors()) and (encoding.formula or x == "row"):
        against = x
    if against is None:
        return lines.bars(model, data, x, target, ax)
    index = lines.target_of(model, target)
    view, labels = _residuals_along(model, data, against, index)
    ax, at, even = canvas.axes_for(ax), lines.point_positions(view), view.sample.even
    canvas.dots(ax, at, view.y, even)
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    if view.kind != "category" and len((trend := local_means(at[even], view.y[even]))[0]):
        ax.plot(*trend, color=canvas.VERMILION, zorder=4)
        view = replace(view, held="The line is a local mean, which should stay level.")
    canvas.name_the_worst(ax, at, view.y, np.abs(view.y), partial(view.sample.name_of, labels))
    lines.finish(ax, view, f"Residuals against {against}", f"residual of {encoding.targets[index]}")
    return canvas.figure_of(ax)


def _is_predictor(name: str, predictors: list[str]) -> bool:
    try:
        return position_of(name, predictors) >= 0
    except ColumnError:
        return False


def _residuals_along(model: Model, data: tuple[Any, ...], name: str, target: int) -> tuple[View, Any]:
    """With the rows' pandas index."""
    predictor = predictor_of(model, "A plot")
    encoding, by_row = predictor.encoding, name == "row" and name not in predictor.encoding.predictors()
    rows = lines.dataset_of(model, data, encoding if by_row else encoding.with_column(name)).rows
    if by_row:
        rows.parts.require_fixed_order("drawing residuals by row")
    sample = sample_of(predictor, rows, target)
    along, kind, levels = (
        (sample.row.astype(float), "number", []) if by_row else _column_in(sample, name, encoding.predictors())
    )
    nothing, errors = np.empty(0), sample.values["residual"]
    return View(sample, along, errors, 0 * errors, nothing, nothing, name, "residual", kind, levels), rows.labels


def _column_in(sample: Sample, name: str, predictors: list[str]) -> tuple[Array, str, list[str]]:
    """Its positions on an axis, its kind, and its levels if it is text."""
    if isinstance(sample.inputs, np.ndarray):
        return sample.inputs[:, position_of(name, predictors)], "number", []
    from downslope.tables.cleaning import distinct, kind_of
    from downslope.tables.columns import as_float64
    from downslope.tables.table import key

    column = sample.inputs[key(name)]
    if (kind := kind_of(column.dtype)) != "text":
        return as_float64(column), kind or "number", []
    labels, codes = distinct(column)
    return codes.astype(float), "category", labels.to_list()


class _Stretch(Mutable):
    """Sums of products of consecutive rows' values at each lag, with the ends that can still find partners."""

    sums: Array
    head: Array
    tail: Array

    @classmethod
    def of(cls, values: Array, lags: int) -> _Stretch:
        return cls(_products(values, lags), values[:lags].copy(), values[-lags:].copy())

    def merge(self, later: _Stretch) -> _Stretch:
        lags = len(self.sums) - 1
        across = (
            _products(np.append(self.tail, later.head), lags) - _products(self.tail, lags) - _products(later.head, lags)
        )
        return _Stretch(
            self.sums + later.sums + across,
            np.append(self.head, later.head)[:lags],
            np.append(self.tail, later.tail)[-lags:],
        )


def _products(values: Array, lags: int) -> Array:
    return np.array([values[lag:] @ values[: max(len(values) - lag, 0)] for lag in range(lags + 1)])


def _errors(block: Block, line: Line) -> Array:
    return (block.y - line.predict(block))[:, 0]


def autocorrelation(
    model: Any, *data: Any, lags: int | None = None, target: Pick = None, ax: Axes | None = None
) -> Figure:
    """The correlation of each residual with the one so many rows before. Rows that are left out close up."""
    model = as_model(model)
    predictor, index = predictor_of(model, "A plot"), lines.target_of(model, target)
    rows, line = (
        lines.rows_of(model, data).of_targets(slice(index, index + 1)),
        predictor.line.of_targets(slice(index, index + 1)),
    )
    rows = rows if predictor.dependences is None else rows.where(predictor.dependences.hold)
    rows.parts.require_fixed_order("their autocorrelation")
    n, total = rows.reduce(lambda block: np.array([len(block), _errors(block, line).sum()]), operator.add)
    if not math.isfinite(total):
        rows.require_finite()
    require_count("lags", count := min(int(10 * math.log10(n)), int(n) - 1) if lags is None else lags, 1)
    if count > min(MOST_LAGS, n - 1):
        raise DataError(f"lags must be fewer than the {n:,.0f} rows, and at most {MOST_LAGS:,}; got {count:,}.")
    sums = rows.reduce(lambda block: _Stretch.of(_errors(block, line) - total / n, count), _Stretch.merge).sums
    ax, steps, correlations = canvas.axes_for(ax), np.arange(1, count + 1), sums[1:] / (sums[0] or 1.0)
    ax.axhspan(-1.96 / n**0.5, 1.96 / n**0.5, color=(canvas.ORANGE, 0.25), linewidth=0)
    ax.vlines(steps, 0, correlations, color=canvas.BLUE)
    ax.plot(steps, correlations, "o", color=canvas.BLUE, markersize=4)
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    canvas.label(
        ax, "rows apart", "correlation", f"Autocorrelation of the residuals of {predictor.encoding.targets[index]}"
    )
    canvas.caption(ax, "What to hope for: 19 in 20 within the band, and no run of one sign.")
    return canvas.figure_of(ax)
