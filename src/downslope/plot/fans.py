"""The picture of several quantiles' lines."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downslope.errors import DataError
from downslope.linalg.losses import Quantile
from downslope.plot import canvas, lines
from downslope.plot.sample import Pick, sample_of
from downslope.plot.view import position_of, view_along
from downslope.results.fit import Fit, fitted_of


def fan(fits: Any, *data: Any, x: Pick = None, target: Pick = None, ax: Axes | None = None) -> Figure:
    """The points, and the line of each of several quantile fits of one model: `fan([low, median, high], X, y)`.

    `x` is by default the first predictor. The others are held at typical values.
    """
    by_share = _by_share(list(fits.values()) if isinstance(fits, Mapping) else fits)
    middle = by_share[min(by_share, key=lambda q: abs(q - 0.5))]
    predictor, index = fitted_of(middle, "fan").predictor, lines.target_of(middle, target)
    position = position_of(x, predictor.encoding.predictors())
    sample = sample_of(predictor, lines.rows_of(middle, data), index)
    views = {q: view_along(fit, sample, position, index, None) for q, fit in by_share.items()}
    ax, view = canvas.axes_for(ax), view_along(middle, sample, position, index, None)
    canvas.dots(ax, lines.point_positions(view), view.y, view.sample.even, colour=canvas.GREY)
    curves = [lines.along_grid(view, own.curve) for own in views.values()]
    for (along, low), (_, high) in pairwise(curves):
        ax.fill_between(along, low, high, color=(canvas.BLUE, 0.08), linewidth=0)
    entries = [
        (ax.plot(*curve, color=colormaps["viridis"](0.85 * q), linewidth=2, zorder=4)[0], f"{100 * q:g}%")
        for q, curve in zip(views, curves)
    ]
    lines.finish(ax, view, f"Quantiles of {predictor.encoding.targets[index]} against {view.x_label}", view.y_label)
    canvas.legend(ax, entries)
    return canvas.figure_of(ax)


def _by_share(fits: Any) -> dict[float, Fit]:
    are_fits = isinstance(fits, list | tuple) and fits and all(isinstance(fit, Fit) for fit in fits)
    if not (are_fits and all(isinstance(fit.loss, Quantile) for fit in fits)):
        raise DataError(
            "fan needs a list of quantile fits, as [ds.fit(X, y, loss=ds.Quantile(q)) for q in (0.1, 0.9)]."
        )
    encodings = [fitted_of(fit, "fan").encoding for fit in fits]
    if any((own.names, own.targets) != (encodings[0].names, encodings[0].targets) for own in encodings):
        raise DataError("fan needs fits of one model, which differ only in their quantile.")
    return {fit.loss.q: fit for fit in sorted(fits, key=lambda fit: fit.loss.q)}
