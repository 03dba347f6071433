"""The picture of the loss by epoch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from downslope.descent.history import History
from downslope.errors import DataError
from downslope.plot import canvas
from downslope.plot.runs import has_diverged, required_history

MARKED_EPOCHS = 30  # more markers would run together
LOG_FROM = 30  # a ratio of losses at which a linear axis would flatten the curve
MOST_STEPS = 20_000  # drawn; more could not be told apart


def loss(runs: Any, *, ax: Axes | None = None) -> Figure:
    """The loss by epoch, for a fit, a History, or several by name: `{"slow": a, "good": b}`.

    A diverged run is the `fit` of its DivergenceError.
    """
    named = runs if isinstance(runs, Mapping) else {"training": runs}
    histories = {str(name): required_history(run) for name, run in named.items()}
    if not histories:
        raise DataError("loss needs at least one run.")
    ax, entries = canvas.axes_for(ax), []
    for number, (name, history) in enumerate(histories.items()):
        style: canvas.Style = {
            "color": canvas.run_colour(number),
            "marker": "o" if history.epochs <= MARKED_EPOCHS else "",
            "markersize": 4,
        }
        diverged = has_diverged(history)
        entries.append((ax.plot(history.loss, **style)[0], f"{name} (diverged)" if diverged else name))
        if history.steps is not None and len(history.steps) > history.epochs:
            stride = -(-len(history.steps) // MOST_STEPS)
            epochs = np.linspace(0, history.epochs, len(history.steps) + 1)[::stride]
            losses = np.append(history.loss[0], history.steps.loss)[::stride]
            steps = ax.plot(epochs, losses, color=style["color"], linewidth=0.7, alpha=0.5, zorder=1.9)[0]
            entries.append((steps, f"{name}, each step" if isinstance(runs, Mapping) else "each step"))
        if history.holdout_loss is not None:
            held = ax.plot(history.holdout_loss, linestyle="--", color=style["color"])[0]
            entries.append((held, f"{name}, hold-out" if isinstance(runs, Mapping) else "hold-out"))
        if history.kept_epoch < history.epochs and not diverged:
            entries.append(
                (
                    ax.axvline(history.kept_epoch, color=style["color"], linewidth=0.8),
                    f"kept: epoch {history.kept_epoch}",
                )
            )
    optima = {f"{h.optimum:.6g}": h.optimum for h in histories.values() if h.optimum is not None}
    marks = [ax.axhline(optimum, color=canvas.GREY, linestyle=":", linewidth=1.5) for optimum in optima.values()]
    entries += [(mark, f"optimum: {next(iter(optima))}" if len(optima) == 1 else "optima") for mark in marks[:1]]
    _scale_losses(ax, list(histories.values()), list(optima.values()))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    canvas.label(ax, "epoch", "loss (log scale)" if ax.get_yscale() == "log" else "loss", "Loss by epoch")
    canvas.legend(ax, entries)
    return canvas.figure_of(ax)


def _scale_losses(ax: Axes, histories: list[History], optima: list[float]) -> None:
    """A diverged run leaves by the top, so as not to flatten the others; a loss of 1e-30 by the bottom."""
    values = np.concatenate(
        [
            optima,
            *(h.loss for h in histories),
            *(h.holdout_loss for h in histories if h.holdout_loss is not None),
            *(h.steps.loss for h in histories if h.steps is not None),
        ]
    )
    values, start = values[np.isfinite(values)], max(history.loss[0] for history in histories)
    if values.min() >= 0 and start > 0 and values.max() > LOG_FROM * values.min():
        ax.set_yscale("log")
        top = min(values.max(), start * (100 if len(histories) > 1 else 1e12))
        ax.set_ylim(max(values.min(), start * 1e-24) / 1.5, top * 1.5)
