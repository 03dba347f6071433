"""Turning a raw column into numbers, dates or labels, once it is decided which it holds."""

import math
from typing import cast

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen
from downslope.tables.spellings import MISSING_AMONG_NUMBERS, MISSING_MARKS, Dates, Kind, Numbers, Spelling

LAST_EXACT_INTEGER = 2.0**53  # of float64
PADDING = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
FEW_LABELS = 10  # so few may start with a digit and yet be labels, as 1st and 2nd do
QUICK_LABELS = 500  # up to so many, Python looks them over sooner than Polars starts a query
MANY_CELLS = 2000  # from here, it pays to look whether a column repeats its cells
MOST_CODED = 10_000  # labels; more can only be clusters, and an Enum of them costs more than it saves


class Misfit(Exception):
    """A column is not what its first rows suggested. The arguments are its name and the file's."""


class Reading(Frozen):
    name: str
    kind: Kind
    spelling: Spelling | None = None  # for numbers and dates that come as text
    missing: tuple[str | float, ...] = ()  # the user's marks
    usual_marks: bool = True  # whether NA and its like mean missing among labels
    doubtful: bool = False  # whether later rows could show that these labels are numbers
    local: bool = False  # for dates: whether the time is as on the wall, not in UTC
    usual_labels: tuple[str, ...] = ()  # known to be clean
    levels: tuple[str, ...] = ()  # those of a model, which stay labels even if they look like marks for missing

    def clean(self, column: pl.Series, file: str = "") -> pl.Series:
        """Numbers keep their type, with null or NaN for missing. Labels become an Enum, unless there are very many."""
        if self.kind == "number" and type(column.dtype) in (pl.Float64, pl.Int64):
            return self._without_codes(column)
        if self.kind == "empty" and kind_of(column.dtype) is None:
            return pl.Series(column.name, dtype=pl.Float64).clear(len(column))
        if self.kind == "text":
            if self.usual_marks and isinstance(column.dtype, pl.Enum):  # the table has found NA to be a label
                return replace(self, levels=(*self.levels, "NA"))._labels(column, file)
            return self._labels(column if is_text(column.dtype) else _as_text(column), file)
        if is_text(column.dtype):
            column = self._parsed(column.cast(pl.String), file)
        elif kind_of(column.dtype) not in (self.kind, "empty") and self.kind != "empty" and count_present(column):
            raise Misfit(self.name, file)
        if self.kind == "date":
            if self.local and getattr(column.dtype, "time_zone", None):
                return column.dt.replace_time_zone(None)
            return column if column.dtype.is_temporal() else column.clear(len(column)).cast(pl.Date)
        if column.dtype == pl.Duration:
            column = column.dt.total_days(fractional=True)
        elif isinstance(column.dtype, pl.Decimal) and column.dtype.scale == 0:  # as databases keep long identifiers
            column = column.cast(pl.Int128)
        elif not (column.dtype in (pl.Float32, pl.Float64, pl.Boolean) or column.dtype.is_integer()):
            column = column.cast(pl.Float64)
        return self._without_codes(column)

    def _parsed(self, text: pl.Series, file: str) -> pl.Series:
        """Only the cells that are not plain numbers are tidied and matched against patterns."""
        spelling = self.spelling or (Dates() if self.kind == "date" else Numbers())
        if not isinstance(spelling, Numbers) or (self.missing and spelling != Numbers()):
            return self._parsed_once_each(text, spelling, file)
        if (numbers := spelling.plain(text)).null_count() == text.null_count():
            return numbers
        others = np.flatnonzero(numbers.is_null().to_numpy())
        return numbers.scatter(others, self._parsed_once_each(text.gather(others), spelling, file))

    def _parsed_once_each(self, text: pl.Series, spelling: Spelling, file: str) -> pl.Series:
        if len(text) > MANY_CELLS and len(text) > 2 * cast(int, text.approx_n_unique()):
            cells = text.unique().drop_nulls()
            places = text.cast(pl.Enum(cells)).to_physical()
            return self._parsed_closely(cells, spelling, file).gather(places)
        return self._parsed_closely(text, spelling, file)

    def _parsed_closely(self, text: pl.Series, spelling: Spelling, file: str) -> pl.Series:
        text = tidy(text, (*MISSING_AMONG_NUMBERS, *map(str, self.missing)))
        values = (replace(spelling, local=True) if self.local and isinstance(spelling, Dates) else spelling).parse(text)
        if values.null_count() > text.null_count():
            raise Misfit(self.name, file)
        return values.alias(text.name)

    def _without_codes(self, column: pl.Series) -> pl.Series:
        if not self.missing or column.dtype == pl.Boolean:
            return column
        dtype = pl.Float32 if column.dtype == pl.Float32 else pl.Float64
        is_code = column.cast(dtype).is_in(_numbers(self.missing).cast(dtype).implode())
        return column.set(is_code.fill_null(False), None)

    def _labels(self, column: pl.Series, file: str) -> pl.Series:
        if not isinstance(column.dtype, pl.Enum):
            column = column.cast(pl.String)
            usual = column.cast(pl.Enum(self.usual_labels), strict=False) if self.usual_labels else None
            if usual is not None and usual.null_count() == column.null_count():
                return usual
            if len(column) > MOST_CODED and cast(int, column.approx_n_unique()) > MOST_CODED:
                return self._tidy_labels(column, file)
            column = column.cast(pl.Enum(_labels_in(column)))
        raw = cast(pl.Enum, column.dtype).categories
        if len(raw) <= max(len(self.usual_labels), QUICK_LABELS) and self._are_clean(raw.to_list()):
            return column
        labels = self._tidy_labels(raw, file)
        if labels.equals(raw):
            return column
        return labels.cast(pl.Enum(labels.unique().drop_nulls())).gather(column.to_physical()).alias(column.name)

    def _are_clean(self, labels: list[str]) -> bool:
        """Whether it is plain to see."""
        new = set(labels).difference(self.usual_labels)
        if self.missing or self.doubtful:
            return not new
        return new.isdisjoint(self._marks()) and all(own.isascii() and own == own.strip(PADDING) for own in new)

    def _marks(self) -> tuple[str, ...]:
        usual_marks = set(MISSING_MARKS).difference(self.levels) if self.usual_marks else {""}
        return (*usual_marks, *map(str, self.missing))

    def _tidy_labels(self, raw: pl.Series, file: str) -> pl.Series:
        labels = tidy(raw, self._marks())
        if labels.str.len_bytes().sum() > labels.str.len_chars().sum():  # ASCII has no accents
            labels = labels.str.normalize("NFC")
        if self.missing or self.doubtful:
            numbers = labels.cast(pl.Float64, strict=False)
            labels = labels.set(numbers.is_in(_numbers(self.missing).implode()).fill_null(False), None)
            like_numbers = labels.str.contains(r"^\W{0,2}\d").sum() if labels.count() > FEW_LABELS else numbers.count()
            if self.doubtful and 2 * like_numbers >= labels.count() > 0:
                raise Misfit(self.name, file)
        return labels


def _labels_in(text: pl.Series) -> pl.Series | list[str]:
    if len(text) > QUICK_LABELS:
        return text.unique().drop_nulls()
    return [label for label in dict.fromkeys(text.to_list()) if label is not None]


def tidy(text: pl.Series, marks: tuple[str, ...]) -> pl.Series:
    """Without padding, and with null for the marks."""
    text = text.str.strip_chars(PADDING)
    absent = text.is_in(marks).fill_null(False)
    return text.set(absent, None) if absent.any() else text


def all_start_from(text: pl.Series, first: str) -> bool:
    """Whether each cell starts with this character, or a later one of ASCII. It is far quicker than a pattern."""
    return first <= cast(str, text.min() or "")[:1] and cast(str, text.max())[:1] <= "~"


def count_present(column: pl.Series) -> int:
    return (column.fill_nan(None) if column.dtype.is_float() and math.isnan(column.sum()) else column).count()


def is_text(dtype: pl.DataType) -> bool:
    return dtype == pl.String or dtype == pl.Enum or dtype == pl.Categorical


def kind_of(dtype: pl.DataType) -> Kind | None:
    """None for a type that cannot be fitted."""
    if dtype.is_numeric() or dtype == pl.Boolean or dtype == pl.Duration:
        return "number"
    if dtype == pl.Date or dtype == pl.Datetime:
        return "date"
    return "empty" if dtype == pl.Null else "text" if is_text(dtype) or dtype == pl.Time else None


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Boolean:
        return column.replace_strict({True: "True", False: "False"}, default=None, return_dtype=pl.String)
    if column.dtype.is_float():  # whole numbers turn into floats beside a missing value
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.cast(pl.String)


def _numbers(marks: tuple[str | float, ...]) -> pl.Series:
    text = pl.Series([str(mark).strip() for mark in marks], dtype=pl.String)
    return text.cast(pl.Float64, strict=False).drop_nulls()


def distinct(column: pl.Series) -> tuple[pl.Series, Array]:
    """Labels, some perhaps unused, and each row's position among them. The column has no nulls."""
    if isinstance(dtype := column.dtype, pl.Enum):
        if max(len(column), len(dtype.categories)) > QUICK_LABELS:
            return dtype.categories, column.to_physical().to_numpy()
        places = {label: place for place, label in enumerate(dtype.categories.to_list())}
        return dtype.categories, np.fromiter(map(places.__getitem__, column.to_list()), np.uint32, len(column))
    labels = column.unique().sort()
    if labels.dtype == pl.Float64:
        require_exact(labels.to_numpy())
    codes = labels.search_sorted(column).to_numpy()
    if column.dtype.is_temporal():
        times = labels.cast(pl.Datetime(getattr(column.dtype, "time_unit", "us")))
        labels = times.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
    return labels, codes


def require_exact(labels: Array) -> None:
    if len(labels) and (longest := abs(labels).max()) >= LAST_EXACT_INTEGER:
        raise DataError(
            f"Labels as long as {longest:.0f} lose their last digits as floats, so different ones may have merged. "
            "Store the column as integers or as text."
        )


def first_true(flags: pl.Series) -> int | None:
    return next(iter(flags.arg_true()), None)
