"""Drawing the paths of runs on a loss surface, so that they stay readable however long they are."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from downslope.linalg.matrices import Array
from downslope.plot import canvas
from downslope.plot.landscape import Landscape, Track

INK_CELLS = 100  # across the picture, for measuring how much a path covers itself
CLEAR = 1.25  # times over; from there it is drawn finer
INK_SAMPLES = 20_000
MARKS_ACROSS = 70  # a point is marked only if it is the first in its cell of such a grid
MOST_POINTS = 20_000  # of a path; later ones are thinned


def draw_tracks(ax: Axes, land: Landscape) -> list[tuple[Artist, str]]:
    """Returns the legend's entries."""
    entries, starts = [], []
    for number, track in enumerate(land.tracks):
        style: canvas.Style = {"color": canvas.run_colour(number), "zorder": 5}
        if len(track.points) > 1:
            entries.append((_draw_path(ax, land, track, style), track.label("descent")))
            starts.append(track.points[0])
        elif track.name or not np.allclose(track.points, land.best, rtol=1e-6, atol=0):
            entries.append((_plot(ax, land, track.points, marker="o", linestyle="", **style), track.label("this line")))
    if starts:
        look: canvas.Style = {"marker": "s", "linestyle": "", "markerfacecolor": "white", "markersize": 7}
        entries.append((_plot(ax, land, np.array(starts), color="black", zorder=6, **look), "start"))
    return entries


def line_style(land: Landscape, points: Array, colour: str) -> canvas.Style:
    is_clear = _clear_steps(land, points) == len(points) - 1
    return {"color": (colour, 1.0 if is_clear else 0.5), "linewidth": 1.4 if is_clear else 0.5}


def _clear_steps(land: Landscape, points: Array) -> int:
    """How many steps a path takes before it starts to cover itself."""
    in_cells = (points - land.best) / land.reach * (INK_CELLS / 2)
    lengths = np.append(0.0, np.hypot(*np.diff(in_cells, axis=0).T).cumsum())
    along = np.arange(min(lengths[-1], INK_SAMPLES))
    cells = np.round(np.column_stack([np.interp(along, lengths, axis) for axis in in_cells.T])) @ [1, 2 * INK_CELLS]
    fresh = np.isin(np.arange(len(along)), np.unique(cells, return_index=True)[1]).cumsum()
    crowded = np.append(along[along > CLEAR * fresh + 2], len(along) + 1)[0]
    return max(1, int(np.searchsorted(lengths, crowded)) - 1)


def _draw_path(ax: Axes, land: Landscape, track: Track, style: canvas.Style) -> Artist:
    """Returns its first steps, drawn in full however crowded the rest, which stand for it in the legend."""
    points, colour = _thinned(track.points), style["color"]
    by_step = track.steps_an_epoch > 1
    marks: canvas.Style = {"marker": "o", "markerfacecolor": colour, "markeredgewidth": 0}
    marks["markersize"] = 2.5 if by_step else 3.5
    _plot(ax, land, points, markevery=_spaced(land, points), **marks, **style | line_style(land, points, colour))
    first = _plot(ax, land, points[: _clear_steps(land, points) + 1], linewidth=1.4, **style)
    if by_step:
        ends = track.points[track.steps_an_epoch :: track.steps_an_epoch]
        ring: canvas.Style = {"marker": "o", "linestyle": "", "markersize": 6, "markerfacecolor": "white"}
        _plot(ax, land, ends[_spaced(land, ends)], **ring, **style)
    if track.ending:
        _plot(ax, land, points[-1:], marker="X", markersize=9, markeredgecolor="white", **style | {"zorder": 5.5})
    return first


def _thinned(points: Array) -> Array:
    if len(points) <= MOST_POINTS:
        return points
    later = np.linspace(MOST_POINTS // 2, len(points) - 1, MOST_POINTS // 2).astype(int)
    return np.vstack([points[: MOST_POINTS // 2], points[later]])


def _spaced(land: Landscape, points: Array) -> list[int]:
    cells = np.round((points - land.best) / land.reach * (MARKS_ACROSS / 2)) @ [1, 2 * MARKS_ACROSS]
    return sorted(np.unique(cells, return_index=True)[1].tolist())


def _plot(ax: Axes, land: Landscape, points: Array, **style: object) -> Artist:
    heights = [land.loss(points)] if ax.name == "3d" else []
    return ax.plot(*points.T, *heights, **style)[0]  # type: ignore[arg-type]
