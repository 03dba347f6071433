"""The ways that numbers and dates are spelled as text. Each gives null for a cell that does not fit."""

import re
from typing import ClassVar, Literal

import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.structs import Frozen

Kind = Literal["number", "date", "text", "empty"]

NEWER_ERRORS = (
    *("#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#EXTERNAL!", "#PYTHON!"),
    *("#TIMEOUT!", "#GETTING_DATA"),
)
# `None` is a real level, and `-` may mean zero, so neither is here.
MISSING_MARKS = (
    *("", "NA", "N/A", "n/a", "<NA>", "?", "NaN", "nan", "NULL", "null", "NaT"),
    *("#N/A", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", *NEWER_ERRORS),
)
MISSING_AMONG_NUMBERS = (*MISSING_MARKS, "na", "Na", "n.a.", "N.A.", "N/a", "NAN", "Nan", "Null", ".")
# Two-digit years that spreadsheets read as 19xx and POSIX as 20xx. They could be a birth's or a maturity's.
AMBIGUOUS_YEARS = (30, 68)
DEFAULT_FIRST_YEAR = 1969
_FIRST_YEAR = re.compile(r"(?<=%y)\{([12][0-9]{3})\}")  # in a pattern, %y{1930} is a year from 1930 to 2029
CURRENCIES = "[$€£¥₹]"
DATE_LIKE = r"^([0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}|[0-9]{1,2}[- ]\p{L}{3,9}\.?[- ][0-9]{2,4})"
DATE_LIKE += r"|^(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)-[0-9]{2}$"

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DATE = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<a>[0-9]{{1,4}}|{MONTH})(?:st|nd|rd|th)?(?<mark>[-/. ]) ?"
    rf"(?<b>[0-9]{{1,2}}|{MONTH})(?:st|nd|rd|th)?[-/., ] ?(?<c>[0-9]{{1,4}})"
    r"(?:,?[ T](?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-5][0-9](?:\.[0-9]+)?))? ?(?<half>[ap]m)?"
    r" ?(?:Z|UTC|GMT|(?<sign>[-+])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?)?$"
)
_WITH_UNIT = r"^[-+\u2212]?(0|0?[.,]\d+|[1-9][\d.,']*)\s?(%|[\p{L}°‰][\p{L}°/·.²³]{0,11}(?:\^?[23])?)$"
_NO_UNIT = rf"(?i)^(st|nd|rd|th|[ap]\.?m\.?|e\d|{MONTH})$"
_ISO_BY_LENGTH = {10: "%Y-%m-%d", 19: "%Y-%m-%d %H:%M:%S"}


class Numbers(Frozen):
    """With `decimal` "", only whole numbers without marks, which read the same either way."""

    kind: ClassVar[Kind] = "number"
    decimal: str = "."
    currency: str = ""
    unit: str = ""  # which then follows each number. A percentage is hundredths.

    def plain(self, text: pl.Series) -> pl.Series:
        """Quickly, and only the cells that are digits with a sign, a decimal mark or an exponent."""
        if self.unit or not self.decimal or (self.decimal == "," and text.str.contains(".", literal=True).any()):
            return pl.Series(text.name, dtype=pl.Float64).clear(len(text))
        pointed = text.str.replace(",", ".", literal=True) if self.decimal == "," else text
        return pointed.cast(pl.Float64, strict=False)

    def parse(self, text: pl.Series) -> pl.Series:
        if self.unit:
            ending = rf"\s*{pl.escape_regex(self.unit)}{'s?' if _has_plural(self.unit) else ''}$"
            bare = text.str.replace(ending, "").set(~text.str.contains(rf"[\d.]{ending}").fill_null(False), None)
            numbers = replace(self, unit="").parse(bare)
            return numbers / 100 if self.unit == "%" else numbers
        if not self.decimal:
            return text.cast(pl.Int64, strict=False).cast(pl.Float64)
        if (plain := self.plain(text)).null_count() == text.null_count():
            return plain
        other = "," if self.decimal == "." else r"\."
        between = rf"[{other} \u00a0\u202f\u2009'’]"  # noqa: RUF001
        groups = rf"[1-9]\d{{0,2}}({between}\d{{3}})+|[1-9]\d?({other}\d\d)+{other}\d{{3}}"
        cell = pl.first().str.replace("\u2212", "-", literal=True)
        if self.currency:
            cell = cell.str.replace(rf"^(-?)[{self.currency}]\s*|\s*[{self.currency}]$", "$1")
        grouped = cell.str.contains(rf"^[-+]?({groups})([{self.decimal}]\d*)?$")
        cell = pl.when(grouped).then(cell.str.replace_all(between, "")).when(~cell.str.contains(other)).then(cell)
        return text.to_frame().select(cell.str.replace(",", ".").cast(pl.Float64, strict=False)).to_series()

    def quirk(self) -> str:
        return "decimal commas" if self.decimal == "," else self.currency and f"amounts in {self.currency}"


def units_of(cells: pl.Series) -> pl.Series:
    """What follows each cell's number, in the singular; null for any other cell."""
    units = cells.str.extract(_WITH_UNIT, 2).str.replace(r"^(\p{L}{3,})s$", "$1")
    return units.set(units.str.contains(_NO_UNIT).fill_null(False), None)


def _has_plural(unit: str) -> bool:
    return len(unit) >= 3 and unit.isalpha()


class Codes(Frozen):
    """Numbers that serve as labels, where reading them so cannot merge two: not 01, 1.10 or very long ones."""

    kind: ClassVar[Kind] = "number"

    def parse(self, text: pl.Series) -> pl.Series:
        plain = pl.first().str.contains(r"^-?(0|[1-9][0-9]{0,14})(\.0+|\.[0-9]*[1-9])?$")
        return text.to_frame().select(pl.when(plain).then(pl.first().cast(pl.Float64, strict=False))).to_series()

    def quirk(self) -> str:
        return ""


class Flags(Frozen):
    kind: ClassVar[Kind] = "number"

    def parse(self, text: pl.Series) -> pl.Series:
        return text.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)

    def quirk(self) -> str:
        return ""


class Dates(Frozen):
    """`order` settles dates that are all digits and do not start with a full year; "" refuses those."""

    kind: ClassVar[Kind] = "date"
    order: str = ""  # "day first", "month first" or "year first"
    pattern: str | None = None  # the user's, tried before anything else
    local: bool = False  # keep the time as it is written, whatever its offset from UTC
    guesses_century: bool = False  # read AMBIGUOUS_YEARS as 20xx; otherwise they give null, unless the pattern has %y{}

    def parse(self, text: pl.Series) -> pl.Series:
        pattern = self.pattern or _ISO_BY_LENGTH.get(len(str(text.drop_nulls().first())))
        if pattern is None:
            return self._parse_any(text)
        pattern = split_first_year(pattern)[0]
        offset = re.search(r"%[:#]?z$", pattern) if self.local else None
        try:
            local = text.str.replace(r"(Z|[-+][0-9:]{2,5})$", "") if offset else text
            dates = local.str.to_datetime(pattern[: offset and offset.start()], time_unit="us", strict=False)
            dates = dates.dt.replace_time_zone(None)
        except pl.exceptions.PolarsError as error:
            raise DataError(f"date_format {pattern!r} cannot be used: {str(error).splitlines()[0]}") from None
        dates = dates.set((dates.dt.year() < 1000).fill_null(False), None)  # %Y also takes two digits
        if "%y" in pattern or "%D" in pattern:
            year = pl.first().dt.year()
            shift = pl.format("{}y", self._expand_year(year % 100) - year)
            dates = dates.to_frame().select(pl.first().dt.offset_by(shift)).to_series()
        if dates.null_count() == text.null_count():
            return dates
        return dates.zip_with(dates.is_not_null(), self._parse_any(text))

    def _parse_any(self, text: pl.Series) -> pl.Series:
        whole = text.str.replace(r"^([0-9]{4}-(0[1-9]|1[0-2]))$", "$1-01")  # a month stands for its first day
        whole = whole.str.replace(rf"(?i)^({MONTH})[- ]([0-9]{{4}})$", "1 $1 $2")
        whole = whole.str.replace(r"^(0?[1-9]|1[0-2])/([0-9]{4})$", "$2-$1-01")
        whole = whole.str.replace(rf"(?i)^([0-9]{{1,2}})({MONTH})([0-9]{{4}})$", "$1 $2 $3")
        parts = whole.str.extract_groups(_DATE).struct.unnest()
        return parts.select(self._day().cast(pl.Datetime("us")) + _time_of_day(local=self.local)).to_series()

    def _day(self) -> pl.Expr:
        a, b, c = (pl.col(name) for name in "abc")
        full_year, short_year = c.str.len_chars() == 4, c.str.len_chars() == 2
        named_a, named_b = a.str.contains("^[a-zA-Z]"), b.str.contains("^[a-zA-Z]")
        # 1.2.10 is a version, not a date.
        padded = (pl.col("mark") != ".") | (b.str.len_chars() == 2)
        digits = (full_year | (short_year & padded)) & (pl.col("mark") != " ")
        cases = [
            (a.str.contains("^[0-9]{4}$") & (named_b | (pl.col("mark") != " ")), self._build_date(a, b, c)),
            (named_b & ~named_a & (full_year | short_year), self._build_date(c, b, a)),
            (named_a & ~named_b & (full_year | short_year), self._build_date(c, a, b)),
        ]
        if self.order == "year first":
            cases.append((digits & short_year & (a.str.len_chars() == 2), self._build_date(a, b, c)))
        elif self.order:
            cases.append(
                (digits, self._build_date(c, b, a) if self.order == "day first" else self._build_date(c, a, b))
            )
        return pl.coalesce(pl.when(applies).then(date) for applies, date in cases)

    def _build_date(self, year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
        number = year.cast(pl.Int32, strict=False)
        number = pl.when(number >= 100).then(number).otherwise(self._expand_year(number))
        month = month.str.head(3).str.to_lowercase().replace(_MONTHS, [str(k + 1) for k in range(12)])
        return pl.format("{}-{}-{}", number, month, day).str.to_date("%Y-%m-%d", strict=False)

    def _expand_year(self, two_digits: pl.Expr) -> pl.Expr:
        given = split_first_year(self.pattern or "")[1]
        first_year = given or DEFAULT_FIRST_YEAR
        year = first_year + (two_digits + 100 - first_year % 100) % 100
        return year if given or self.guesses_century else pl.when(~two_digits.is_between(*AMBIGUOUS_YEARS)).then(year)

    def quirk(self) -> str:
        return self.order and f"dates {self.order}"


def split_first_year(pattern: str) -> tuple[str, int | None]:
    """Return the pattern as strptime takes it, and the first year of its `%y{1930}`."""
    given = _FIRST_YEAR.search(pattern)
    return _FIRST_YEAR.sub("", pattern), int(given[1]) if given else None


def _time_of_day(*, local: bool) -> pl.Expr:
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(name).cast(pl.Float64).fill_null(0) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + pl.when(half == "pm").then(12).otherwise(0))
    offset = 0 if local else (zone_hour * 60 + zone_minute) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    return (((hour * 60 + minute - offset) * 60 + second) * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))


def as_unmistakable_text[Cells: (pl.Series, pl.Expr)](numbers: Cells, decimal: str | None = None) -> Cells:
    """For real numbers that share a column with text: 1.125 becomes 1.1250, which has no thousands mark."""
    text = numbers.cast(pl.String).str.replace(r"^(-?[1-9][0-9]{0,2}\.[0-9]{3})$", "${1}0").str.strip_suffix(".0")
    return text.str.replace(".", ",", literal=True) if decimal == "," else text


Spelling = Numbers | Codes | Flags | Dates
