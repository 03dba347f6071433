"""The picture of an event study: one term's coefficients along time."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from downslope.design.formula import term_label
from downslope.design.formula_encoding import FormulaEncoding
from downslope.linalg.matrices import Array
from downslope.plot import canvas
from downslope.results.fitted import Fitted


class Event(NamedTuple):
    term: str
    time: str
    columns: range
    levels: tuple[object, ...]
    reference: int  # its position among the levels


def event_of(fitted: Fitted, wanted: Array | None) -> Event | None:
    """Beside absorbed effects, the one term with a category of numbers or dates that names its reference.

    `wanted` are the columns that the user asked for, which must be that term's.
    """
    encoding, found = fitted.encoding, []
    if not (fitted.estimate.line.effects and isinstance(encoding, FormulaEncoding)):
        return None
    for term, _, columns in (design := encoding.design).spans():
        if len(times := list(filter(design.is_category, term))) != 1 or (time := times[0]).ref is None:
            continue
        levels = design.levels[time.source]
        if fitted.estimate.aliased[columns].all():  # as C(period) is in treated * C(period)
            continue
        is_ordered = design.kinds[time.inputs[0]] != "text" and len(levels.values) - len(columns) in (0, 1)
        if is_ordered and (wanted is None or list(wanted) == list(columns)):
            found.append(Event(term_label(term), time.column or time.label, columns, levels.values, levels.baseline))
    return found[0] if len(found) == 1 else None


def draw_event(ax: Axes, event: Event, table: dict[str, Array], response: str, title: str) -> None:
    estimate, low, high = (table[name][event.columns] for name in ("estimate", "conf_low", "conf_high"))
    if len(estimate) < len(event.levels):
        estimate, low, high = (np.insert(values, event.reference, np.nan) for values in (estimate, low, high))
    are_numbers = all(isinstance(level, Real) for level in event.levels)
    places = np.array(event.levels, float) if are_numbers else np.arange(len(event.levels))
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    ax.vlines(places, low, high, color=canvas.BLUE, linewidth=2)
    said = []
    if np.isnan(estimate[event.reference]):
        estimate[event.reference] = 0.0
        ax.axvline(places[event.reference], color=canvas.GREY, linewidth=1, linestyle=":")
        said.append(f"The reference, {event.levels[event.reference]}, is at zero.")
    ax.plot(places, estimate, "o", color=canvas.BLUE)
    if are_numbers:
        ax.locator_params(axis="x", integer=True)
    else:
        canvas.x_ticks(ax, "category", list(map(str, event.levels)))
    canvas.label(ax, event.time, f"effect on {response}", title)
    if (aliased := np.isnan(estimate)).any():
        ax.plot(places[aliased], np.zeros(aliased.sum()), "x", color=canvas.VERMILION)
        said.append("Crosses mark coefficients that the data does not identify: see the summary's notes.")
    said += ["For the other coefficients, give terms."] if len(table["estimate"]) > len(event.columns) else []
    canvas.caption(ax, *said)
