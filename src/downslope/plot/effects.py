"""The picture of a fit's means."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downslope.errors import DataError
from downslope.plot import canvas
from downslope.plot.sample import Pick, target_index
from downslope.results.fit import Fit, fitted_of
from downslope.text import as_label

MOST_SERIES = 21  # three marks in each of seven colours


def means(
    fit: Fit,
    name: str,
    data: Any,
    by: Any = None,
    *,
    at: Any = None,
    level: float = 0.95,
    scale: str = "model",
    target: Pick = None,
    ax: Axes | None = None,
) -> Figure:
    """What `fit.means` gives, with its intervals: along the levels of `name`, in a colour for each level of `by`."""
    encoding = fitted_of(fit, "means").encoding
    if not isinstance(name, str):
        raise DataError("The picture of means runs along one predictor. Name the others in by.")
    response, table = (
        encoding.targets[target_index(encoding, target)],
        fit.means(name, data, by, at, level, scale=scale),
    )
    table = table if encoding.flat else table.filter(target=response).drop("target")
    *keys, along = table.columns[:-4]
    series = table.partition_by(keys, maintain_order=True) if keys else [table]
    if len(series) > MOST_SERIES:
        raise DataError(f"by makes {len(series):,} groups, and {MOST_SERIES} can be told apart. Pick some with at=.")
    ax, entries = canvas.axes_for(ax), list[tuple[Artist, str]]()
    for number, own in enumerate(series):
        colour, places = canvas.level_colour(number), np.arange(len(own)) + 0.3 * ((number + 0.5) / len(series) - 0.5)
        ax.vlines(places, own["conf_low"].to_numpy(), own["conf_high"].to_numpy(), color=colour, linewidth=2)
        style: canvas.Style = {"marker": "os^"[number // len(canvas.SERIES)], "linewidth": 1 if keys else 0}
        label = ", ".join(f"{key} = {as_label(own[key][0])}" for key in keys)
        entries.append((ax.plot(places, own["estimate"].to_numpy(), color=colour, **style)[0], label))
    ax.set_xlim(-0.5, len(series[0]) - 0.5)
    canvas.x_ticks(ax, "category", list(map(as_label, series[0][along])))
    title = f"Means, with {100 * level:g}% intervals" if table["conf_low"].count() else "Means"
    canvas.label(ax, along, encoding.on_own_scale(response) if scale == "response" else response, title)
    if keys:
        canvas.legend(ax, entries)
    return canvas.figure_of(ax)
