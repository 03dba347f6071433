"""Dates and durations in Stata, SAS and SPSS files: plain numbers whose format family gives the unit and the epoch."""

import re
from datetime import date
from typing import Literal, Self

import numpy as np
import polars as pl

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.text import quoted

type Unit = Literal[
    "days", "seconds", "milliseconds", "leap_milliseconds", "weeks", "months", "quarters", "half_years", "years",
    "spss_seconds", "duration", "time_of_day",
]  # fmt: skip

_ISO_8601 = "(?:[BE]|IS|ND)8601"
_SAS_FAMILIES: dict[Unit, str] = {
    "seconds": "DATETIME|DATEAMPM|MDYAMPM|DT(?:DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
    f"|{_ISO_8601}(?:D[NTXZ]|LX)",
    "days": "DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON|YYQZ|WEEKDAY"
    "|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(?:WEEK|WORD)DAT[EX]|(?:YY)?WEEK[UVW]|NLDATE[A-Z]*"
    f"|[A-Z]{{3}}DF(?:D[DEN]|DWN|M[NY]|W[DK]X)|HDATE|HEBDATE|MINGUO|J?NENGO|{_ISO_8601}DA",
    "duration": f"TIME|HHMM|HOUR|MMSS|NLTIME|NLTIMAP|{_ISO_8601}(?:T[MXZ]|LZ)",
    "time_of_day": "TOD|TIMEAMPM",
}
_SPSS_FAMILIES: dict[Unit, str] = {  # WKDAY and MONTH hold ordinary numbers
    "spss_seconds": "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS",
    "duration": "[DM]?TIME",
}
_STATA_UNITS: dict[str, Unit] = {  # %tb and %tg have no fixed calendar
    "d": "days",
    "td": "days",
    "tc": "milliseconds",
    "tC": "leap_milliseconds",
    "tw": "weeks",
    "tm": "months",
    "tq": "quarters",
    "th": "half_years",
    "ty": "years",
}
PERIODS_PER_YEAR: dict[Unit, int] = {"weeks": 52, "months": 12, "quarters": 4, "half_years": 2, "years": 1}

_DAY_SECONDS = 86_400
_UNIT_SECONDS: dict[Unit, float] = {"days": _DAY_SECONDS, "milliseconds": 1e-3, "leap_milliseconds": 1e-3}
_EPOCH_1960, _SPSS_EPOCH = date(1960, 1, 1), date(1582, 10, 14)
# The first day after each leap second.
_LEAP_SECOND_DATES = sorted(
    [date(year, 1, 1) for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017)]
    + [date(year, 7, 1) for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015)]
)


class PeriodKind(str):
    """The kind "number", for a column that counts periods of `unit` and so also has calendar dates."""

    unit: Unit

    @classmethod
    def from_unit(cls, unit: Unit) -> Self:
        kind = cls("number")
        kind.unit = unit
        return kind


def find_unit(program: str, display_format: str | None) -> Unit | None:
    """Return the unit that `display_format` implies, or None for a format that is not temporal."""
    if program == "Stata":
        match = re.match(r"%-?(t.|d)", display_format or "")
        return _STATA_UNITS.get(match[1]) if match else None
    families = _SAS_FAMILIES if program == "SAS" else _SPSS_FAMILIES
    for unit, names in families.items():
        if re.fullmatch(rf"(?:{names})\d*\.?\d*", (display_format or "").strip(), re.IGNORECASE):
            return unit
    return None


def convert_temporal(values: pl.Series, unit: Unit, file_name: str) -> pl.Series:
    """Convert stored numbers to a Datetime or Duration column. A period becomes its first day."""
    numbers = values.cast(pl.Float64).to_numpy()
    if unit == "time_of_day":  # SAS also shows datetimes in these formats
        unit = "seconds" if (np.abs(numbers) > 366 * _DAY_SECONDS).any() else "duration"
    with np.errstate(over="ignore", invalid="ignore"):
        seconds = _convert_to_seconds(numbers, unit)
    epoch = _SPSS_EPOCH if unit == "spss_seconds" else _EPOCH_1960
    lowest, highest = ((limit - epoch).days * _DAY_SECONDS for limit in (date.min, date.max))
    if (is_invalid := ~np.isnan(numbers) & ~((seconds >= lowest) & (seconds < highest + _DAY_SECONDS))).any():
        row = int(is_invalid.argmax())
        raise DataError(
            f"{file_name}, row {row}, column {quoted(values.name)}: {numbers[row]:g} is out of range for the column's "
            f"date or time format. Correct the value or the format, or give missing=[{numbers[row]:.15g}]."
        )
    # The epoch is shifted in seconds, since float64 cannot hold every count of microseconds since 1582.
    offset = 0 if unit == "duration" else (epoch - date(1970, 1, 1)).days * _DAY_SECONDS
    microseconds = pl.Series(values.name, np.round((seconds + offset) * 1e6), nan_to_null=True).cast(pl.Int64)
    return microseconds.cast(pl.Duration("us") if unit == "duration" else pl.Datetime("us"))


def find_invalid_periods(periods: Array, unit: Unit) -> Array:
    """Flag those outside the years 1 to 9999."""
    years = periods if unit == "years" else 1960 + periods / PERIODS_PER_YEAR[unit]
    return (years < 1) | (years >= 10_000)


def convert_periods(periods: Array, unit: Unit) -> Array:
    """Return each period's first day, in microseconds; NaT for NaN. This does not run Polars."""
    return np.datetime64(_EPOCH_1960, "us") + _convert_to_seconds(periods, unit).astype("m8[s]")


def _convert_to_seconds(numbers: Array, unit: Unit) -> Array:
    """Return the seconds since the program's epoch."""
    if count := PERIODS_PER_YEAR.get(unit):
        # Clipping keeps the integer conversion defined; the caller rejects such values.
        periods = np.floor(np.nan_to_num(numbers).clip(-1e7, 1e7)).astype(np.int64)
        years, period = np.divmod(periods - 1960 * (unit == "years"), count)
        months, days = (0, 7 * period) if unit == "weeks" else (period * (12 // count), 0)
        first_days = (np.datetime64("1960-01") + (12 * years + months).astype("m8[M]")).astype("M8[D]")
        days += (first_days - np.datetime64(_EPOCH_1960)).astype(np.int64)
        return np.where(np.isnan(numbers), np.nan, days * float(_DAY_SECONDS))
    seconds = numbers * _UNIT_SECONDS.get(unit, 1)
    if unit == "leap_milliseconds":
        starts = [(day - _EPOCH_1960).days * _DAY_SECONDS + index for index, day in enumerate(_LEAP_SECOND_DATES)]
        seconds -= np.searchsorted(starts, seconds, side="right")
    return seconds
