"""Pictures of the line itself: points, bands, residuals and their squares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from msgspec.structs import replace

from downslope.choosing import choose
from downslope.design.dataset import Dataset, Encoding
from downslope.digits import significant
from downslope.errors import DataError, require_choice
from downslope.fitting import dataset_for, fit_dataset
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Rows
from downslope.plot import canvas
from downslope.plot.runs import as_model
from downslope.plot.sample import MOST_POINTS, Pick, sample_of, target_index
from downslope.plot.view import View, points_of, position_of, view_of, views_by
from downslope.results.fit import fitted_of
from downslope.results.model import Model, predictor_of
from downslope.results.predictor import Predictor
from downslope.spec import Spec

MOST_MARKS = 400  # more bars or squares than this would hide each other


def scatter(X: Any, y: Any, *, x: Pick = None, target: Pick = None, ax: Axes | None = None) -> Figure:
    """The data alone: `scatter(X, y)` or `scatter(formula, table)`. `x` is by default the first predictor."""
    spec = Spec()
    rough, rows = fit_dataset(spec, choose(spec, X), dataset_for(spec, X, y))  # its residuals show the outliers
    return draw_scatter(rough, rows, x, target_of(rough, target), ax)


def draw_scatter(model: Model, rows: Rows, x: Pick, target: int, ax: Axes | None) -> Figure:
    view = points_of(model, rows, 0 if x is None else x, target)
    ax, response = canvas.axes_for(ax), predictor_of(model, "A plot").encoding.targets[target]
    canvas.dots(ax, point_positions(view), view.sample.values["actual"], view.sample.even)
    finish(ax, replace(view, held=""), f"{response} against {view.x_label}", response)
    return canvas.figure_of(ax)


def target_of(model: Model, target: Pick) -> int:
    return target_index(predictor_of(model, "A plot").encoding, target)


def line(
    model: Any,
    *data: Any,
    x: Pick = None,
    by: Pick = None,
    target: Pick = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """The points and the line, with confidence and prediction bands where the fit has them.

    `model` is a Model, a Fit or a linear module.
    With several predictors, `x` picks one and the rest are held at typical values; without it, the plot is
    of actual against predicted. `by` names another, to draw a line for each of its levels.
    `target` picks one of several targets.
    """
    if by is None:
        return _single("line", model, data, x, target, ax, level)
    predictor = predictor_of(model := as_model(model), "A plot")
    names, index = predictor.encoding.predictors(), target_of(model, target)
    split = position_of(by, names)
    position = position_of(int(split == 0 and len(names) > 1) if x is None else x, names)
    views = views_by(model, sample_of(predictor, rows_of(model, data), index), position, split, index, level)
    draw_lines(
        ax := canvas.axes_for(ax), views, f"{predictor.encoding.targets[index]} against {names[position]}", level
    )
    return canvas.figure_of(ax)


def draw_lines(ax: Axes, views: Mapping[str, View], title: str, level: float) -> None:
    entries: list[tuple[Artist, str]] = []
    for number, (name, view) in enumerate(views.items()):
        colour, place = canvas.level_colour(number), (number, len(views))
        canvas.dots(ax, point_positions(view, place), view.y, colour=colour, count=len(view.y) * len(views))
        entries.append((ax.plot(*along_grid(view, view.curve, place), color=colour, linewidth=2, zorder=4)[0], name))
        if band := view.bands.get("confidence"):
            (at, low), (_, high) = (along_grid(view, edge, place) for edge in band)
            ax.fill_between(at, low, high, color=(colour, 0.18), linewidth=0)
    shown = sum(len(view.y) for view in views.values())
    notes = [view.held, f"Bands are {100 * level:g}% confidence intervals." if view.bands else ""]
    notes += [f"Showing {shown:,} of {view.sample.n:,} rows."] if shown < view.sample.n else []
    label_axes(ax, view, title, view.y_label)
    canvas.caption(ax, *notes)
    canvas.legend(ax, entries)


def bars(model: Any, data: tuple[Any, ...], x: Pick, target: Pick, ax: Axes | None) -> Figure:
    """A vertical bar from each point to the line."""
    return _single("residuals", model, data, x, target, ax)


def squares(model: Any, *data: Any, x: Pick = None, target: Pick = None, ax: Axes | None = None) -> Figure:
    """A square on each residual. Least squares makes their total area as small as it can be."""
    return _single("squares", model, data, x, target, ax)


def compare(models: Mapping[str, Any], *data: Any, kind: str = "line", x: Pick = None, target: Pick = None) -> Figure:
    """A titled panel for each model, on shared axes. `kind` is "line", "residuals" or "squares"."""
    require_choice("kind", kind, ("line", "residuals", "squares"))
    if not (isinstance(models, Mapping) and models):
        raise DataError('compare needs titles and models, as in {"Guess": model, "Fit": fit}.')
    across = len(models) if len(models) <= 4 else 3
    down = -(-len(models) // across)
    figure, first = canvas.new_figure(max(6.0, 4.2 * across), 4.4 * down), None
    for number, (title, subject) in enumerate(models.items()):
        model = as_model(subject)
        ax = canvas.styled(figure.add_subplot(down, across, number + 1, sharex=first, sharey=first))
        index = target_of(model, target)
        draw(ax, kind, model, rows_of(model, data), x, index, None, str(title))
        first = first or ax
    return figure


def rows_of(model: Model, data: tuple[Any, ...]) -> Rows:
    return dataset_of(model, data, predictor_of(model, "A plot").encoding).rows


def dataset_of(model: Model, data: tuple[Any, ...], encoding: Encoding) -> Dataset:
    has_holdout = getattr(model, "holdout", None) is not None  # then some levels may have been held out
    return encoding.labelled(data, skip_unseen=has_holdout)


def _single(
    kind: str, model: Model, data: tuple[Any, ...], x: Pick, target: Pick, ax: Axes | None, level: float = 0.95
) -> Figure:
    model = as_model(model)
    index = target_of(model, target)
    rows, ax = rows_of(model, data), canvas.axes_for(ax)
    draw(ax, kind, model, rows, x, index, level)
    return canvas.figure_of(ax)


def draw(
    ax: Axes, kind: str, model: Model, rows: Rows, x: Pick, target: int, level: float | None = 0.95, title: str = ""
) -> None:
    view = view_of(model, rows, x, target, *((level, MOST_POINTS) if kind == "line" else (None, MOST_MARKS)))
    draw_view(ax, kind, model, view, target, level, title)


def draw_view(ax: Axes, kind: str, model: Model, view: View, target: int, level: float | None, title: str = "") -> None:
    at = point_positions(view)
    canvas.dots(ax, at, view.y, view.sample.even)
    (curve,) = ax.plot(*along_grid(view, view.curve), color=canvas.VERMILION, linewidth=2, zorder=4)
    if kind != "line":
        ax.vlines(
            at, view.on_line, view.y, color=canvas.GREY, linewidth=1 if len(at) <= canvas.UNCROWDED else 0.5, zorder=2
        )
    if kind == "squares":
        ax.add_collection(_Squares(at, view), autolim=False)
    entries: list[tuple[Artist, str]] = [(curve, _legend_of(model, view, kind) if title else "fit")]
    for name, (low, high) in view.bands.items():
        colour = (canvas.ORANGE, 0.45 if name == "confidence" else 0.15)
        band = ax.fill_between(*along_grid(view, low), along_grid(view, high)[1], color=colour, linewidth=0)
        entries.append((band, f"{100 * (level or 0):g}% {name}"))
    titles = {
        "line": _equation(predictor_of(model, "A plot"), view, target),
        "residuals": "Residuals: actual minus predicted",
    }
    finish(ax, view, title or titles.get(kind) or _sum_of_squares(view), view.y_label)
    if title or view.bands:
        canvas.legend(ax, entries)


def _legend_of(model: Model, view: View, kind: str) -> str:
    """A line that another loss chose is not to be judged by its squares."""
    is_squared = kind == "squares" or predictor_of(model, "A plot").line.loss is None
    return _sum_of_squares(view) if is_squared else fitted_of(model, "A plot").method


def _sum_of_squares(view: View) -> str:
    sse = view.sample.sse
    pattern = ",.2f" if 1 <= sse < 1e5 else ",.0f" if 1e5 <= sse < 1e15 else ".4g"
    return f"Sum of squares: {sse:{pattern}}"


def _equation(model: Predictor, view: View, target: int) -> str:
    response = model.encoding.targets[target]
    if view.kind == "predicted":
        return "Actual against predicted"
    if view.kind != "number" or model.encoding.names != model.encoding.predictors() or len(model.line.coef) > 1:
        return f"{response} against {view.x_label}"
    line = model.line
    slope, intercept = line.coef[0, target], (line.effects.average if line.effects else line.intercept)[target]
    sign = "-" if slope < 0 else "+"
    return f"{response} = {significant(intercept)} {sign} {significant(abs(slope))} \u00d7 {view.x_label}"


def _on_axis(view: View, values: Array) -> Array:
    return values + dates.date2num(np.datetime64("1970-01-01")) if view.kind == "date" else values


def _lane(place: tuple[int, int]) -> tuple[float, float]:
    """The middle and half-width of one of several views, which stand side by side at each level of a category."""
    number, count = place
    return 0.8 * ((number + 0.5) / count - 0.5), 0.35 / count


def point_positions(view: View, place: tuple[int, int] = (0, 1)) -> Array:
    """A category's points are spread sideways, so as not to hide each other."""
    if view.kind == "category":
        middle, half = _lane(place)
        return view.x + middle + half * np.random.default_rng(0).uniform(-0.8, 0.8, len(view.x))
    return _on_axis(view, view.x)


def along_grid(view: View, heights: Array, place: tuple[int, int] = (0, 1)) -> tuple[Array, Array]:
    """For a category, a level stretch across each level's points."""
    if view.kind == "category":
        middle, half = _lane(place)
        return (view.grid[:, None] + middle + [-half, half, np.nan]).ravel(), np.repeat(heights, 3)
    return _on_axis(view, view.grid), heights


def finish(ax: Axes, view: View, title: str, y_label: str) -> None:
    label_axes(ax, view, title, y_label)
    canvas.caption(ax, view.held, view.sample.note())


def label_axes(ax: Axes, view: View, title: str, y_label: str) -> None:
    canvas.x_ticks(ax, view.kind, view.levels)
    canvas.label(ax, view.x_label, y_label, title)


class _Squares(PolyCollection):
    """Widths are worked out at each drawing, so the squares stay square whatever the size or zoom."""

    def __init__(self, at: Array, view: View) -> None:
        alpha = 0.22 if len(at) <= 30 else 0.1 if len(at) <= canvas.UNCROWDED else 0.04
        super().__init__(
            [],
            facecolors=[(canvas.ORANGE, alpha)],
            edgecolors=[(canvas.ORANGE, 3 * alpha)],
            linewidths=0.8,
            zorder=1.5,
        )
        self._ends = np.column_stack([at, view.y]), np.column_stack([at, view.on_line])
        self._away = np.where((view.y > view.on_line) == (view.curve[-1] >= view.curve[0]), -1.0, 1.0)

    def draw(self, renderer: RendererBase) -> None:
        ax: Any = self.axes
        point, foot = (ax.transData.transform(end) for end in self._ends)
        reach = np.abs(point[:, 1] - foot[:, 1]) * self._away  # away from the line, unless that leaves the axes
        outside = (point[:, 0] + reach < ax.bbox.x0) | (point[:, 0] + reach > ax.bbox.x1)
        inward = np.abs(reach) * np.sign((ax.bbox.x0 + ax.bbox.x1) / 2 - point[:, 0] + 0.01)
        side = np.column_stack([np.where(outside, inward, reach), np.zeros(len(reach))])
        corners = np.stack([point, foot, foot + side, point + side], axis=1)
        self.set_verts(ax.transData.inverted().transform(corners.reshape(-1, 2)).reshape(corners.shape))
        super().draw(renderer)
