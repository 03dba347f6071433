"""Expressions over Inputs, in NumPy. NaN stands for missing, and a condition is 1, 0 or NaN."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from downslope.design.inputs import Inputs, RowError
from downslope.linalg.matrices import Array
from downslope.tables.cleaning import LAST_EXACT_INTEGER
from downslope.tables.files.temporal_formats import PeriodKind, convert_periods, find_invalid_periods

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Expression:
    """A function of other expressions, of constants, and of the rows themselves where an operand is `Inputs`."""

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self._function, self._operands = function, operands

    def of(self, rows: Inputs) -> Any:
        """A value for each row, or one for all."""
        operands = [
            own.of(rows) if type(own) is Expression else rows if own is Inputs else own for own in self._operands
        ]
        return self._function(*operands)

    def __add__(self, other: Operand) -> Expression:
        return Expression(np.add, self, other)

    def __sub__(self, other: Operand) -> Expression:
        return Expression(np.subtract, self, other)

    def __mul__(self, other: Operand) -> Expression:
        return Expression(np.multiply, self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return Expression(np.divide, self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return Expression(np.divide, other, self)

    def __pow__(self, other: Operand) -> Expression:
        return Expression(_power, self, other)

    def __neg__(self) -> Expression:
        return Expression(np.negative, self)

    def __pos__(self) -> Expression:
        return self

    __radd__, __rmul__ = __add__, __mul__


Operand = Expression | float


def _power(base: Array, exponent: Array) -> Array:
    if np.ndim(exponent) == 0 and exponent != 0:
        return base * base * base if exponent == 3 else base ** float(exponent)  # pow() takes ten times as long
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, base**exponent)  # 1 ** NaN and NaN ** 0 are 1


def quantity(rows: Inputs, name: str) -> Array:
    return rows.numbers(name).astype(np.float64, copy=False)


def read_times(rows: Inputs, name: str, kind: str | None) -> Array:
    """Return a date column's times, or the first day of each numbered period."""
    if not isinstance(kind, PeriodKind):
        return rows.times(name)
    if (is_invalid := find_invalid_periods(periods := quantity(rows, name), kind.unit)).any():
        row = int(is_invalid.argmax())
        raise RowError.of(
            is_invalid,
            f"{rows.place(row)}, column {name!r}: the period {periods[row]:.15g} is outside the years 1 to 9999. "
            f"Correct it, or give missing=[{periods[row]:.15g}].",
        )
    return convert_periods(periods, kind.unit)


def milliseconds(rows: Inputs, name: str, kind: str | None) -> Array:
    times = read_times(rows, name, kind)
    return np.where(np.isnat(times), np.nan, times.view(np.int64) // 1000)


def label_numbers(rows: Inputs, name: str, known: list[str]) -> Array:
    """Each row's position among the known labels, or a number below 0 for another."""
    labels, codes = rows.labels(name)
    places = dict(zip(known, range(len(known))))
    return np.array([*(places.get(str(label), -1) for label in labels), np.nan])[codes]


def among_labels_of(rows: Inputs, name: str, other: str) -> Array:
    return label_numbers(rows, name, list(map(str, rows.labels(other)[0])))


def undo_float32_rounding(values: Array, constant: float) -> Array:
    """Replace the float32 that prints as `constant` by `constant`, so that a float32 0.1 equals 0.1.

    The rule reads values and not dtypes, because records and pandas rows widen float32 to float64. Whole numbers that
    float64 holds exactly are exempt: their float32 is another whole number, which a column may well contain.
    """
    rounded = _round_to_float32(constant)
    return values if rounded == constant else np.where(values == rounded, constant, values)


@lru_cache
def _round_to_float32(constant: float) -> float:
    """Return `constant` itself where `undo_float32_rounding` does not apply."""
    if not abs(constant) < LARGEST_FLOAT32 or (constant.is_integer() and abs(constant) <= LAST_EXACT_INTEGER):
        return constant
    return float(rounded) if float(str(rounded := np.float32(constant))) == constant else constant


def compared(comparison: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    if not np.ndim(right):
        left = undo_float32_rounding(left, float(right))
    elif not np.ndim(left):
        right = undo_float32_rounding(right, float(left))
    return np.where(np.isnan(left) | np.isnan(right), np.nan, comparison(left, right))


def both(left: Array, right: Array) -> Array:
    """As in R, one that is false decides it, whatever the other."""
    return np.where((left == 0) | (right == 0), 0.0, np.where(np.isnan(left) | np.isnan(right), np.nan, 1.0))


def negated(condition: Array) -> Array:
    return np.where(np.isnan(condition), np.nan, condition == 0)


def either(left: Array, right: Array) -> Array:
    return negated(both(negated(left), negated(right)))


def _whole(times: Array, unit: str) -> Array:
    """Since 1970."""
    return times.astype(f"M8[{unit}]").view(np.int64)


def _day_within(days: Array, unit: str) -> Array:
    return _whole(days, "D") - _whole(days.astype(f"M8[{unit}]"), "D") + 1


CALENDAR: dict[str, Callable[[Array], Array]] = {
    "year": lambda days: _whole(days, "Y") + 1970,
    "quarter": lambda days: _whole(days, "M") % 12 // 3 + 1,
    "month": lambda days: _whole(days, "M") % 12 + 1,
    "day": lambda days: _day_within(days, "M"),
    "weekday": lambda days: (_whole(days, "D") + 3) % 7 + 1,  # 1970 began on a Thursday
    "hour": lambda times: _whole(times, "h") % 24,
    "dayofyear": lambda days: _day_within(days, "Y"),
}


def date_part(rows: Inputs, name: str, part: str, kind: str | None) -> Array:
    times = read_times(rows, name, kind)
    if (absent := np.isnat(times)).any():
        return np.where(absent, np.nan, CALENDAR[part](times))
    if part != "hour" and len(days := _whole(times, "D")) > 1 and (span := np.ptp(days) + 1) < len(days):
        first = days.min()  # the calendar's arithmetic is slow, so each day has it once
        return CALENDAR[part]((first + np.arange(span)).view("M8[D]")).astype(np.float64)[days - first]
    return CALENDAR[part](times).astype(np.float64)
