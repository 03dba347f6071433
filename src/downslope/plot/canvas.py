"""Figures, colours and labels that all the pictures share."""

import io
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import dates
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from downslope.linalg.matrices import Array
from downslope.text import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
SERIES = (VERMILION, GREEN, PURPLE, "#000000", ORANGE, BLUE, SKY)  # blue is late, since the loss surface is blue
UNCROWDED, CROWDED = 150, 1000  # points; marks shrink and fade beyond each, so as not to hide one another
MOST_TICKS = 30
NAMED_OUTLIERS = 3
_JOINT = "\v"  # textwrap may break there, and no printable text has it
GREY = "#555555"
Style = dict[str, Any]  # Matplotlib's keywords
AS_TYPED: Style = {"parse_math": False, "usetex": False}  # so that $ and _ in a name stay as they are


class Picture(Figure):
    """A Figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return as_png(self, self.dpi)


def run_colour(number: int) -> str:
    return SERIES[number % len(SERIES)]


def level_colour(number: int) -> str:
    return (BLUE, *(colour for colour in SERIES if colour != BLUE))[number % len(SERIES)]


def as_png(figure: Figure, dpi: float) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def new_figure(width: float = 7.0, height: float = 4.8) -> Figure:
    figure = Picture(figsize=(width, height), dpi=110, layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08))
    FigureCanvasAgg(figure)
    return figure


def axes_for(ax: Axes | None, width: float = 7.0, height: float = 4.8) -> Axes:
    """The user's own, as they styled it, or a new one."""
    return ax if ax is not None else styled(new_figure(width, height).add_subplot())


def styled(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e8e8e8", linewidth=0.7)
    ax.set_axisbelow(True)
    return ax


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.get_figure(root=True))


def wrapped(text: str, width: int) -> str:
    """At spaces; a name that is too long for a line, between its parts."""
    words = [
        word if len(word) <= width else re.sub(r"(?<=[_:,])|(?=[(\[])", _JOINT, word)
        for word in printable(str(text)).split(" ")
    ]
    lines = textwrap.fill(
        " ".join(words),
        width,
        max_lines=3,
        placeholder=" ...",
        break_on_hyphens=False,
        replace_whitespace=False,
        expand_tabs=False,
    )
    return lines.replace(_JOINT, "")


def x_ticks(ax: Axes, kind: str, levels: Sequence[str]) -> None:
    """For a "date", a "category" whose levels stand at 0, 1, 2 and so on, or a number."""
    if kind == "date":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif kind == "category":
        step = -(-len(levels) // MOST_TICKS)
        names = [wrapped(level if len(level) <= 40 else f"{level[:37]}...", 22) for level in levels[::step]]
        crowded = (max(map(len, names)) + 2) * len(names) > characters_across(ax, 10)
        ax.set_xticks(range(0, len(levels), step), names, rotation=90 if crowded else 0, **AS_TYPED)
    else:
        ax.locator_params(axis="x", nbins=max(5, characters_across(ax, 10) // 10))


def characters_across(ax: Axes, points: float) -> int:
    """About how many characters of this size fit along the axes."""
    return max(16, int(ax.get_position().width * figure_of(ax).get_figwidth() * 72 / (0.53 * points)))


def label(ax: Axes, x: str, y: str, title: str = "") -> None:
    ax.set_xlabel(wrapped(x, characters_across(ax, 10)), **AS_TYPED)
    ax.set_ylabel(wrapped(y, 44), **AS_TYPED)
    if title:
        ax.set_title(wrapped(title, characters_across(ax, 12)), **AS_TYPED)


def caption(ax: Axes, *sentences: str) -> None:
    """Small print under the axis's label."""
    text = "\n".join(wrapped(sentence, characters_across(ax, 8.5)) for sentence in sentences if sentence)
    if text:
        place: Style = {
            "xycoords": ax.xaxis.label,
            "xytext": (0, -5),
            "textcoords": "offset points",
            "ha": "center",
            "va": "top",
        }
        ax.annotate(text, (0.5, 0), fontsize=8.5, color=GREY, annotation_clip=False, **place, **AS_TYPED)


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Between the title, which must be set already, and the axes, where it hides no data."""
    room = characters_across(ax, 9)
    names = [wrapped(name, room - 5) for _, name in entries]
    columns = next((count for count in range(len(names), 1, -1) if _legend_width(names, count) <= room), 1)
    layout: Style = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": columns, "borderaxespad": 0}
    style: Style = {"fontsize": 9, "frameon": False, "columnspacing": 1.2, "handlelength": 1.8, "handletextpad": 0.5}
    box = ax.legend([artist for artist, _ in entries], [""] * len(entries), **layout, **style)
    for text, name in zip(box.get_texts(), names):  # set afterwards: a leading _ would hide the entry
        text.set(text=name, **AS_TYPED)
    lines = -(-len(names) // columns) + sum(name.count("\n") for name in names)
    ax.set_title(ax.get_title(), pad=9 + 14 * lines, **AS_TYPED)


def _legend_width(names: list[str], columns: int) -> int:
    """In characters. Matplotlib fills one column after another."""
    return sum(int(lengths.max()) + 6 for lengths in np.array_split([len(name) for name in names], columns))


def dots(ax: Axes, x: Array, y: Array, even: Array | None = None, *, colour: str = BLUE, count: int = 0) -> Artist:
    """Rows that are shown only for being extreme are grey, lest they pass for a cluster.

    `count` is of all the dots on the axes, where these are only some.
    """
    count = count or len(x)
    size, alpha = (28, 0.9) if count <= UNCROWDED else (14, 0.6) if count <= CROWDED else (7, 0.45)
    colours = colour if even is None or even.all() else to_rgba_array([GREY, colour])[even.astype(int)]
    return ax.scatter(x, y, s=size, color=colours, alpha=alpha, linewidths=0, zorder=3)


def name_the_worst(ax: Axes, x: Array, y: Array, badness: Array, name_of: Callable[[int], str]) -> None:
    """`name_of` takes a position in these arrays."""
    worst = [k for k in np.argsort(-np.nan_to_num(badness), kind="stable")[:NAMED_OUTLIERS].tolist() if badness[k] > 0]
    x_range, y_range = np.ptp(x) or 1.0, np.ptp(y) or 1.0
    for rank, k in enumerate(worst):
        beside = sum(abs(x[k] - x[j]) < x_range / 6 and abs(y[k] - y[j]) < y_range / 20 for j in worst[:rank])
        leftwards = x[k] > x.min() + x_range / 2
        place: Style = {"xytext": (-6 if leftwards else 6, -10 * beside), "textcoords": "offset points", "va": "center"}
        text = wrapped(name_of(k), 24)
        ax.annotate(
            text, (x[k], y[k]), ha="right" if leftwards else "left", fontsize=8.5, zorder=6, **place, **AS_TYPED
        )
