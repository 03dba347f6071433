"""Whether a column of years or quarters contradicts the row order, in a table without dates or fixed effects.

Such a column need not be the time, as a car's model year is not. So only a regular pattern counts as evidence.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from downslope.design.panel_order import EncodedColumn, is_time_name
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.tables.detection import spelt
from downslope.tables.lags import Lagged, format_cell, parse_periods
from downslope.tables.panel_index import PanelIndex, number_within_units

MIN_STEPS = 4  # from one period to the next, in one direction
MIN_REGULAR_SHARE = 0.8  # of the steps in that direction, which must have the same size
_YEAR_NAME = re.compile(r"(?i)\W*(fiscal|calendar|survey|f)?[\W_]*(year|yr)\W*")
_WITHIN_YEAR_NAME = re.compile(r"(?i)quarter|qtr|month|week|day")


def choose_year_column(names: Sequence[str], periods: list[str]) -> str | None:
    """Return the table's only time column, if it holds years or `periods`. Months and the like may stand beside it."""
    times = [name for name in names if name in periods or (is_time_name(name) and not _WITHIN_YEAR_NAME.search(name))]
    return times[0] if len(times) == 1 and (periods or _YEAR_NAME.fullmatch(times[0])) else None


def find_year_conflict(
    lag: Lagged, units: Array, years: EncodedColumn, is_any_fitted: Callable[[Array], bool] | None
) -> str | None:
    """Return the error message, if any. `is_any_fitted` takes row indices, and is None in a prediction."""
    try:
        periods = parse_periods(years.name, map(str, years.values), years.codes)
    except DataError:
        return None
    previous_rows = PanelIndex(units, number_within_units(units)).find_source_rows(1)
    steps = np.where(previous_rows >= 0, periods - periods[previous_rows], np.nan)
    forward, backward = steps[steps > 0], -steps[steps < 0]
    # Two years in random order change direction at every step too, but they also repeat.
    run_length = 1 if len(forward) >= 3 * MIN_STEPS and not (steps == 0).any() else 2
    is_descending = _is_regular(backward) and len(backward) >= run_length * len(forward)
    is_stacked = _is_regular(forward) and len(forward) >= run_length * len(backward) > 0
    if not (is_descending or is_stacked):
        return None
    rows = np.flatnonzero(steps < 0)
    # A lag across a restart does no harm in a row that is dropped, as where each unit's first response is missing.
    affected = rows if lag.offset > 0 else previous_rows[rows]
    if not is_descending and not (is_any_fitted and is_any_fitted(affected)):
        return None
    cells: list[Any] = [years.values[int(years.codes[row])] for row in (previous_rows[rows[0]], rows[0])]
    name, (before, after) = spelt(years.name), map(format_cell, cells)
    return (
        f"{lag} follows the row order, but {name} {'runs backwards' if is_descending else 'restarts'}, from {before} "
        f"to {after}. Name the time column, as in time={name}, and for a panel, the unit with by=."
    )


def _is_regular(steps: Array) -> bool:
    return len(steps) >= MIN_STEPS and bool(np.mean(steps == steps.min()) >= MIN_REGULAR_SHARE)
