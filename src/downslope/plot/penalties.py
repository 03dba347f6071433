"""The picture of a path of penalties."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downslope.errors import DataError
from downslope.estimators.estimate import required
from downslope.linalg.matrices import Array
from downslope.linalg.path import Path, chosen_by
from downslope.linalg.penalty import in_short
from downslope.plot import canvas
from downslope.plot.sample import Pick, target_index
from downslope.results.fit import Fit, fitted_of
from downslope.results.paths import PenaltyPath, parts_of

MOST_LINES, FEW_PENALTIES = 200, 15
UNLIKE = 20  # times one of the first three coefficients to be kept, from which the scale is logarithmic


def path(fit_or_path: Any, *, target: Pick = None, ax: Axes | None = None) -> Figure:
    """The coefficients by penalty; after "auto" or "1se", the cross-validated error too, with the choice marked.

    With `ax`, only the coefficients are drawn.
    """
    if isinstance(fit_or_path, Fit):
        fitted = fitted_of(fit_or_path, "path")
        own, encoding = required(fitted.estimate.path, "path of penalties"), fitted.encoding
    elif isinstance(fit_or_path, PenaltyPath):
        own, encoding = parts_of(fit_or_path)
    else:
        raise DataError(
            f'plot.path needs a Fit with l1="auto", or what ds.path gives; got {type(fit_or_path).__name__}.'
        )
    index = target_index(encoding, target)
    if ax is not None or own.mse is None:
        draw_coefficients(ax := canvas.axes_for(ax, 7.0, 6.2), own, encoding.names, index)
        return canvas.figure_of(ax)
    left, right = map(canvas.styled, canvas.new_figure(11.5, 6.2).subplots(1, 2))
    draw_coefficients(left, own, encoding.names, index)
    draw_errors(right, own)
    return canvas.figure_of(left)


def draw_coefficients(ax: Axes, own: Path, names: list[str], target: int) -> None:
    order = np.argsort(-own.penalties, kind="stable")
    penalties, coef = own.penalties[order], own.coef[order, target]
    # The first to be kept are the ones to name; among those kept together, the larger.
    used = np.flatnonzero(coef.any(axis=0))
    first = (coef[:, used] != 0).argmax(axis=0)
    used = used[np.lexsort((-np.abs(coef[first, used]), first))]
    marker = "o" if len(penalties) < FEW_PENALTIES else ""
    named = used[: len(canvas.SERIES)]
    entries = [
        (ax.plot(penalties, coef[:, k], marker=marker, color=canvas.level_colour(number))[0], names[k])
        for number, k in enumerate(named)
    ]
    if len(others := used[len(named) : MOST_LINES]):
        entries.append(
            (ax.plot(penalties, coef[:, others], color="#b5b5b5", linewidth=0.7, zorder=1.5)[0], "later ones")
        )
    sizes = np.abs(coef[:, named]).max(axis=0, initial=0.0)
    if len(named) and np.abs(coef).max() > UNLIKE * sizes[:3].min():  # or columns in large units would lie flat
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(max(sizes.min(), 1e-6 * sizes.max()))), linscale=1.5)
    ax.axhline(0, color=canvas.GREY, linewidth=0.8, zorder=1.6)
    _finish(ax, own, penalties, "coefficient", "Coefficients by penalty", entries)
    canvas.caption(ax, f"The first {MOST_LINES} of {len(used):,} columns to be kept." if len(used) > MOST_LINES else "")


def draw_errors(ax: Axes, own: Path) -> None:
    assert own.mse is not None and own.mse_se is not None
    (line,) = ax.plot(own.penalties, own.mse, color=canvas.BLUE)
    band = ax.fill_between(
        own.penalties, own.mse - own.mse_se, own.mse + own.mse_se, color=(canvas.BLUE, 0.2), linewidth=0
    )
    entries: list[Any] = [(line, "mean of the folds"), (band, "one standard error")]
    for rule, marker in (("auto", "v"), ("1se", "s")):
        place = chosen_by(rule, own.mse, own.mse_se)
        entries.append((ax.plot(own.penalties[place], own.mse[place], marker, color=canvas.VERMILION)[0], rule))
    _finish(ax, own, own.penalties, "mean squared error", "Cross-validated error", entries)


def _finish(ax: Axes, own: Path, penalties: Array, y_label: str, title: str, entries: list[Any]) -> None:
    if own.chosen is not None:
        mark = ax.axvline(own.penalty(), color="black", linestyle="--", linewidth=1)
        entries.append((mark, f"chosen: {in_short(own.penalty())}"))
    if penalties.min() > 0:
        ax.set_xscale("log")
    elif penalties.max() > 0:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min())
    ax.xaxis.set_inverted(True)
    canvas.label(ax, f"{own.kind}{', scaled' if own.scaled else ''} (weaker to the right)", y_label, title)
    if entries:
        canvas.legend(ax, entries)
