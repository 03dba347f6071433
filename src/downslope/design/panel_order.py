"""Whether row order within a lag's units agrees with the fixed effects: no unit is crossed, and no period skipped.

A formula does not say which factor is the unit and which the period. A period is recognized by its type (a date), by
its name (such as year), or by its structure: each unit has each value at most once, and the units share the values.
"""

import datetime
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, Self, cast

import numpy as np

from downslope.linalg.matrices import Array
from downslope.tables.detection import spelt
from downslope.tables.lags import Lagged, format_cell
from downslope.tables.panel_index import PanelIndex, combine_codes, number_within_units

MIN_COVERAGE = 0.5  # of the periods between a unit's first and last, for the units to share one calendar
MAX_COUNTER = 9999  # larger integers may be coded dates, such as 202412, whose steps are uneven
_YEAR_NAME = re.compile(r"(fiscal|calendar|survey|f)?(year|yr)")
_SUBPERIOD_NAME = re.compile(r"(fiscal|calendar)?(quarter|qtr|month)(ofyear)?")
_LINEAR_NAME = re.compile(rf"{_YEAR_NAME.pattern}|(year|yyyy)(month|quarter|week|mm|q)|date|time|(time)?period|t|wave")
_CYCLIC_NAME = re.compile(
    r"(fiscal|calendar)?(quarter|qtr|month|week|day|hour|minute)(of(year|month|week|day))?|weekday|dow|season|round"
)


def _normalize_name(name: str) -> str:
    """`Fiscal_Year` becomes fiscalyear, and `year(day)` becomes year."""
    return re.sub(r"[\W_]", "", name.partition("(")[0].casefold())


def is_time_name(name: str) -> bool:
    return any(pattern.fullmatch(_normalize_name(name)) for pattern in (_LINEAR_NAME, _CYCLIC_NAME))


class EncodedColumn:
    def __init__(self, name: str, values: Any, codes: Array) -> None:
        """`codes` index the distinct `values`, which are sorted unless they are text; -1 is missing."""
        self.name, self.values, self.codes = name, values, codes
        self.is_date = len(values) > 0 and isinstance(values[0], datetime.date)
        self.is_time = self.is_date or is_time_name(name)
        self.is_cyclic = not self.is_date and bool(_CYCLIC_NAME.fullmatch(_normalize_name(name)))

    @classmethod
    def from_cells(cls, name: str, cells: list[Any]) -> Self:
        values = sorted(set(cells) - {None})
        indexes = {value: index for index, value in enumerate(values)}
        return cls(name, values, np.array([indexes.get(cell, -1) for cell in cells]))

    @cached_property
    def ranks(self) -> Array | None:
        """Each value's rank. Text has an order only if it is numbered like w1, w2 or 2001Q1, 2001Q2."""
        if not isinstance(self.values[0], str):
            return np.arange(len(self.values))
        numbers = [re.findall(r"\d{1,18}", label) for label in self.values]
        is_numbered = all(len(own) == 1 or (own and len(own[0]) == 4) for own in numbers)
        if not is_numbered or len({re.sub(r"\d+", "0", label) for label in self.values}) > 1:
            return None
        return np.unique([list(map(int, own)) for own in numbers], axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def counters(self) -> Array | None:
        """The values as integers, if they count periods as years do."""
        if self.is_date or not all(
            re.fullmatch(r"-?\d+(\.0)?", str(value)) for value in self.values[: MAX_COUNTER + 1]
        ):
            return None
        counters = np.array([float(value) for value in self.values[: MAX_COUNTER + 1]])
        return counters if len(counters) == len(self.values) and abs(counters).max() <= MAX_COUNTER else None


class _Transitions:
    """One column's values in each pair of consecutive rows of a unit."""

    def __init__(self, column: EncodedColumn, units: Array, previous_rows: Array) -> None:
        is_paired = (previous_rows >= 0) & (column.codes >= 0) & (column.codes[previous_rows] >= 0)
        self.column, self._units = column, np.where(column.codes < 0, -1, units)
        self._before, self._after = column.codes[previous_rows[is_paired]], column.codes[is_paired]
        self.changes = self._before != self._after

    def describe_first(self, flags: Array) -> str:
        before, after = (self.column.values[int(codes[flags.argmax()])] for codes in (self._before, self._after))
        return f"{self.column.name} goes from {format_cell(before)} to {format_cell(after)}"

    @cached_property
    def is_unique(self) -> bool:
        """Whether no unit has a value twice."""
        return bool(self.changes.all()) and PanelIndex(self._units, self.column.codes).find_duplicate_row() is None

    @cached_property
    def is_nested(self) -> bool:
        """Whether each value belongs to one unit."""
        units, codes = self._units[self._units >= 0], self.column.codes[self._units >= 0]
        owners = np.empty(len(self.column.values), np.int64)
        owners[codes] = units
        return bool((owners[codes] == units).all())

    @cached_property
    def steps(self) -> Array:
        """In ranks. From December to January is one step."""
        ranks = cast(Array, self.column.ranks)
        steps, last = ranks[self._after] - ranks[self._before], ranks.max()
        return np.where(steps == -last, 1, steps) if self.column.is_cyclic and last > 1 else steps

    @cached_property
    def shares_calendar(self) -> bool:
        ranks = cast(Array, self.column.ranks)
        units, periods = self._units[self._units >= 0], ranks[self.column.codes[self._units >= 0]]
        first, last = np.full(units.max() + 1, len(ranks)), np.full(units.max() + 1, -1)
        np.minimum.at(first, units, periods)
        np.maximum.at(last, units, periods)
        return bool(len(self.changes) >= MIN_COVERAGE * np.maximum(last - first, 0).sum())

    @cached_property
    def skips(self) -> Array:
        """A period that no unit has counts too, where the values count periods."""
        if (counters := self.column.counters) is None or self.column.is_cyclic:
            return self.steps > 1
        differences = counters[self._after] - counters[self._before]
        if not self.column.is_time and not np.ptp(differences):  # as ages do in a biennial survey
            return np.zeros(len(differences), bool)
        return (self.steps > 1) | (differences > np.diff(np.sort(counters)).min())

    def find_conflict(self) -> str | None:
        if (self.steps < 0).any():
            return f"{self.describe_first(self.steps < 0)}, which is descending order"
        return f"{self.describe_first(self.skips)}, which is a gap" if self.skips.any() else None


def find_panel_conflict(
    lag: Lagged, units: Array, factors: Sequence[EncodedColumn], others: Sequence[EncodedColumn], *, is_fit: bool
) -> str | None:
    """Return the error message, if any. `factors` are the fixed effects' columns, and `others` may be periods too.

    Structure is evidence only with `is_fit`: a few rows to predict can have any structure by chance.
    """
    previous_rows = PanelIndex(units, number_within_units(units)).find_source_rows(1)
    absorbed, unabsorbed = (
        [own for column in columns if (own := _Transitions(column, units, previous_rows)).changes.any()]
        for columns in (factors, others)
    )
    entities = [own for own in absorbed if not own.column.is_time]
    has_unit = not all(_LINEAR_NAME.fullmatch(_normalize_name(name)) for name in lag.keys.by)
    times = [own for own in (*absorbed, *unabsorbed) if own.column.is_time and own.column.ranks is not None]
    increasing = [own for own in times if own.is_unique and (own.steps > 0).all()]
    if entities and not has_unit:
        return _describe_crossing(lag, entities[0], increasing)
    if is_fit and not increasing and (crossed := next((own for own in entities if own.is_nested), None)):
        return _describe_crossing(lag, crossed, increasing)
    calendar = _find_year_and_subperiod(units, [*absorbed, *unabsorbed])
    # From the strongest evidence to the weakest. One period that steps correctly outweighs all that follow it.
    for periods in (
        [own for own in times if own in absorbed and (own.is_unique or not own.column.is_cyclic)],
        [own for own in times if own not in absorbed and own.is_unique and own.shares_calendar],
        [own for own in calendar if own in times],
        [own for own in entities if is_fit and not increasing and _has_period_structure(own)],
    ):
        conflicts = [own.find_conflict() for own in periods]
        if any(own.is_unique and not conflict for own, conflict in zip(periods, conflicts)):
            return None
        for own, conflict in zip(periods, conflicts):
            if conflict:
                remedy = _suggest_time_column(lag, own, calendar)
                return f"{lag} follows the row order, but between consecutive rows {conflict}. {remedy}"
    return None


def _find_year_and_subperiod(units: Array, columns: list[_Transitions]) -> list[_Transitions]:
    """A year and a month or quarter that identify each unit's rows only together; or an empty list."""
    years = [own for own in columns if _YEAR_NAME.fullmatch(_normalize_name(own.column.name))]
    subperiods = [own for own in columns if _SUBPERIOD_NAME.fullmatch(_normalize_name(own.column.name))]
    for year, subperiod in product(years, subperiods):
        periods = combine_codes([year.column.codes, subperiod.column.codes], len(units))
        if not year.is_unique and PanelIndex(np.where(periods < 0, -1, units), periods).find_duplicate_row() is None:
            return [year, subperiod]
    return []


def _has_period_structure(transitions: _Transitions) -> bool:
    if not transitions.is_unique or transitions.column.ranks is None:
        return False
    return transitions.shares_calendar or len(np.unique(np.sign(transitions.steps))) == 1


def _suggest_time_column(lag: Lagged, period: _Transitions, calendar: list[_Transitions]) -> str:
    column = period.column
    if period in calendar:
        names = " and ".join(own.column.name for own in calendar)
        return f"Add a column of dates, or one that counts the periods of {names}, and name it in time=."
    name = spelt(column.name) if "(" not in column.name else "year"
    remedy = f"Name the time column, as in time={name}" + ("" if column.is_time else " if that is the period")
    if column.counters is not None and (spacing := np.diff(np.sort(column.counters)).min()) > 1:
        remedy += f" with k={spacing:g} for the previous period"
    return remedy + ("." if lag.keys.by and period.is_unique else ", and the unit with by=.")


def _describe_crossing(lag: Lagged, transitions: _Transitions, increasing: list[_Transitions]) -> str:
    name = spelt(transitions.column.name)
    time = next((spelt(own.column.name) for own in increasing if "(" not in own.column.name), "")
    return (
        f"{lag} follows the row order and would cross units: between consecutive rows "
        f"{transitions.describe_first(transitions.changes)}. Name the unit, as in by={name}; or if {name} is not the "
        f"unit, name the time column with time={time}."
    )
