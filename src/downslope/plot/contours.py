"""The picture of the loss surface, as contours and as a bowl."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import Axes3D

from downslope.plot import canvas
from downslope.plot.landscape import Landscape, landscape_of
from downslope.plot.sample import Pick
from downslope.plot.tracks import draw_tracks


def surface(
    model: Any,
    *data: Any,
    x: str | None = None,
    y: str | None = None,
    target: Pick = None,
    aspect: str = "auto",
    ax: Axes | None = None,
) -> Figure:
    """The loss over two parameters, as contours and as a bowl, with the descent's path and the minimum.

    `model` is a Model, a Fit, a linear module or its History; or several by name: `{"plain": a, "Adam": b}`.
    `x` and `y` name the parameters; by default the first slope and "Intercept". With `aspect="equal"` both have
    one scale, so that plain steps cross the contours at right angles. With `ax`, only the contours are drawn, or
    the bowl if it is a 3-D one.
    """
    runs = {str(name): run for name, run in model.items()} if isinstance(model, Mapping) else {"": model}
    land = landscape_of(runs, data, x, y, target, aspect)
    if ax is not None:
        (draw_bowl if ax.name == "3d" else draw_contours)(ax, land)
        return canvas.figure_of(ax)
    figure = canvas.new_figure(11.5, 5.0)
    draw_contours(canvas.styled(figure.add_subplot(1, 2, 1)), land)
    draw_bowl(figure.add_subplot(1, 2, 2, projection="3d", computed_zorder=False), land)
    return figure


def draw_contours(ax: Axes, land: Landscape, *, with_path: bool = True) -> None:
    a, b, heights = land.grid(160)
    levels = np.unique(land.least + (heights.max() - land.least) * np.linspace(0, 1, 12) ** 2.5)
    ax.grid(False)
    if land.aspect == "equal":
        ax.set_aspect("equal")
    if len(levels) > 1:
        ax.contourf(
            a,
            b,
            heights,
            levels,
            colors=[(canvas.BLUE, alpha) for alpha in np.linspace(0.03, 0.5, len(levels) - 1)],
        )
        rings = ax.contour(a, b, heights, levels[1:], colors=canvas.BLUE, linewidths=0.6)
        ax.clabel(
            rings,
            levels[3:-3:2],
            fmt=lambda value: f"{float(f'{value:.3g}'):,g}",
            fontsize=8,
            colors="#111111",
        )
    entries = draw_tracks(ax, land) if with_path else []
    entries.append((ax.plot(*land.best[:, None], "*", color="black", markersize=13, zorder=6)[0], "minimum"))
    ax.locator_params(nbins=6)
    canvas.label(ax, land.labels[0], land.labels[1], f"Loss: {land.loss_label}")
    by_step = with_path and any(track.steps_an_epoch > 1 for track in land.tracks)
    canvas.caption(ax, *land.remarks, "Dots are steps, and each ring ends an epoch." if by_step else "")
    canvas.legend(ax, entries)


def draw_bowl(ax: Axes3D, land: Landscape) -> None:
    ax.plot_surface(
        *land.grid(33),
        color=canvas.SKY,
        alpha=0.35,
        edgecolor=(canvas.BLUE, 0.35),
        linewidth=0.3,
        shade=False,
    )
    draw_tracks(ax, land)
    ax.plot(*land.best[:, None], [land.least], "*", color="black", markersize=13, zorder=6)
    ax.set_box_aspect(None, zoom=0.9)
    ax.view_init(28, -62)
    ax.locator_params(nbins=4)
    ax.tick_params(labelsize=8.5)
    canvas.label(ax, land.labels[0], land.labels[1], "The same, as a bowl")
    ax.set_zlabel("loss")
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.labelpad = 14
