"""Pictures of how far to trust a fit: diagnostics, and coefficients with their intervals."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downslope.digits import significant
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.plot import canvas
from downslope.plot.events import draw_event, event_of
from downslope.plot.health import Health, health_of, local_means
from downslope.plot.sample import Pick, target_index
from downslope.results.fit import Fit, fitted_of
from downslope.results.selection import selected
from downslope.results.tables import coefficient_columns

MOST_TERMS, MOST_NAMED_TERMS = 40, 200


def diagnostics(fit: Fit, *data: Any, target: Pick = None, weights: Any = None, cluster: Any = None) -> Figure:
    """Residuals against fitted values, Q-Q, scale-location and leverage, for the rows that were fitted.

    Each panel names its three worst rows, by their number from 0 or their pandas label.
    """
    fitted, figure = fitted_of(fit, "diagnostics"), canvas.new_figure(10.5, 8.2)
    health = health_of(fitted, fitted.rows_again(data, weights, cluster), target_index(fitted.encoding, target))
    for ax, panel in zip(figure.subplots(2, 2).ravel(), PANELS):
        panel(canvas.styled(ax), health)
    return figure


def _against_fitted(ax: Axes, health: Health, y: Array, y_label: str, title: str, healthy: str) -> None:
    x, even = health.sample.values["predicted"], health.sample.even
    canvas.dots(ax, x, y, even)
    _name_outliers(ax, health, x, y)
    if len((trend := local_means(x[even], y[even]))[0]):
        ax.plot(*trend, color=canvas.VERMILION, zorder=4)
        healthy += "; the line, a local mean, stays level"
    _finish(ax, health, f"fitted {health.response}", y_label, title, healthy)


def _name_outliers(ax: Axes, health: Health, x: Array, y: Array, badness: Array | None = None) -> None:
    badness = np.abs(health.sample.values["standardised"]) if badness is None else badness
    canvas.name_the_worst(ax, x, y, badness, partial(health.sample.name_of, health.labels))


def _finish(ax: Axes, health: Health, x_label: str, y_label: str, title: str, healthy: str) -> None:
    ax.locator_params(axis="x", nbins=5)
    canvas.label(ax, x_label, y_label, title)
    note = health.sample.note()
    canvas.caption(ax, f"What to hope for: {healthy}.", note.replace(", in grey,", "") if "Q-Q" in title else note)


def _residuals(ax: Axes, health: Health) -> None:
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    _against_fitted(
        ax,
        health,
        health.sample.values["residual"],
        "residual",
        "Residuals against fitted",
        "an even cloud around zero, with no curve",
    )


def _normality(ax: Axes, health: Health) -> None:
    normal, ordered = health.quantiles()
    canvas.dots(ax, normal, ordered)
    own = health.sample.values["standardised"]
    _name_outliers(ax, health, np.interp(own, ordered, normal), own)
    ax.axline((0, 0), slope=1, color=canvas.GREY, linewidth=1)
    _finish(
        ax,
        health,
        "normal quantile",
        "standardised residual",
        "Normal Q-Q",
        "the points follow the straight line",
    )


def _spread(ax: Axes, health: Health) -> None:
    sizes = np.sqrt(np.abs(health.sample.values["standardised"]))
    _against_fitted(ax, health, sizes, "\u221a|standardised residual|", "Scale-location", "a level band, not a wedge")


def _leverage(ax: Axes, health: Health) -> None:
    leverage, standardised = health.sample.values["leverage"], health.sample.values["standardised"]
    canvas.dots(ax, leverage, standardised, health.sample.even)
    _name_outliers(ax, health, leverage, standardised, standardised**2 * leverage / np.maximum(1 - leverage, 1e-8))
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    right, top = min(1.0, leverage.max()) * 1.08 + 1e-12, max(3.0, np.abs(standardised).max() * 1.15)
    along = np.linspace(right / 200, min(right, 1.0), 200)
    limit = np.sqrt(0.5 * health.rank * (1 - along) / along)
    ax.set(xlim=(0, right), ylim=(-top, top))
    healthy = "no point has both high leverage and a large residual"
    if limit.min() < top:
        ax.plot(along, limit, along, -limit, color=canvas.VERMILION, linestyle="--", linewidth=1.2)
        healthy = "no point beyond the dashed lines, where Cook's distance is 0.5"
    _finish(ax, health, "leverage", "standardised residual", "Residuals against leverage", healthy)


PANELS = (_residuals, _normality, _spread, _leverage)


def coefficients(
    fit: Fit, *, terms: Any = None, level: float = 0.95, target: Pick = None, ax: Axes | None = None
) -> Figure:
    """Each coefficient with its interval.

    `terms` names the coefficients or terms to draw; by default all but the intercept. An event study, such as
    `y ~ treated:C(period, ref=-1) | unit + period`, is drawn along time.
    """
    fitted = fitted_of(fit, "coefficients")
    index = target_index(fitted.encoding, target)
    table, names = {name: column[:, index] for name, column in coefficient_columns(fitted, level).items()}, fitted.terms
    wanted = np.arange(1 if fitted.estimate.intercept and len(names) > 1 else 0, len(names))
    if terms is not None and not len(wanted := np.array(list(map(names.index, selected([fitted], terms, "terms"))))):
        raise DataError("terms must name at least one coefficient or term.")
    if not len(wanted):
        raise DataError("This fit has only absorbed effects, and no coefficients to draw.")
    title = f"Coefficients, with {100 * level:g}% intervals" if fitted.covariance else "Coefficients"
    if event := event_of(fitted, None if terms is None else wanted):
        draw_event(ax := canvas.axes_for(ax), event, table, fitted.encoding.targets[index], title)
        return canvas.figure_of(ax)
    strength = np.nan_to_num(np.abs(table["t" if fitted.covariance else "estimate"][wanted]))
    shown = wanted[np.sort(np.argsort(-strength, kind="stable")[: MOST_TERMS if terms is None else MOST_NAMED_TERMS])]
    estimate, low, high = (table[name][shown] for name in ("estimate", "conf_low", "conf_high"))
    labels = [canvas.wrapped(names[k], 24) for k in shown]
    row_height = 0.16 + 0.15 * max(label.count("\n") + 1 for label in labels)
    ax, places = canvas.axes_for(ax, 6.6, 1.8 + row_height * len(shown)), np.arange(len(shown))
    ax.axvline(0, color=canvas.GREY, linewidth=1)
    ax.hlines(places, low, high, color=canvas.BLUE, linewidth=2)
    ax.plot(estimate, places, "o", color=canvas.BLUE)
    ax.set_yticks(places, labels, **canvas.AS_TYPED)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    # Columns in different units can differ a thousandfold, so the numbers stand beside the marks.
    beside = ax.secondary_yaxis("right")
    beside.set_yticks(places, list(map(_in_words, estimate, high)), fontsize=9, color=canvas.GREY)
    beside.tick_params(length=0)
    beside.spines["right"].set_visible(False)
    ax.locator_params(axis="x", nbins=5)
    canvas.label(ax, f"effect on {fitted.encoding.targets[index]} of one unit", "term", title)
    if len(shown) < len(wanted):
        canvas.caption(ax, f"The {len(shown)} strongest of {len(wanted):,} terms.")
    return canvas.figure_of(ax)


def _in_words(estimate: float, high: float) -> str:
    if np.isnan(estimate):
        return "aliased"
    return significant(estimate) + ("" if np.isnan(high) else f" \u00b1 {significant(high - estimate, 3)}")
