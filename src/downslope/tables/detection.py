"""What a column of text holds: tally how each spelling fits its cells, then choose one or say why not."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import combinations
from typing import Any, Literal, NamedTuple

import polars as pl
from msgspec import field
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen, Mutable
from downslope.tables.dialect import Dialect
from downslope.tables.spellings import CURRENCIES, DATE_LIKE, MONTH, Codes, Dates, Flags, Numbers, Spelling, units_of
from downslope.tables.table import Place
from downslope.tables.totals import TOTAL_WORD
from downslope.text import quoted

# "any" is a bare term, "label" is inside C() or a cluster, and "quantity" is a number or a date.
# "calendar" is a date whose year, month or weekday is taken, so that its local time counts.
Want = Literal["label", "any", "text", "quantity", "number", "date", "calendar"]

FEW_LEVELS = 20  # up to so many whole numbers stored as text are labels, such as grades
SEVERAL = 5  # different cells that fit a spelling, for that to be no accident
LONGEST_VALUE = 100  # characters; a longer cell is no number or date
_MAY_BE_DATE = rf"(?i)\d[-/., ].+[-/., ].*\d|\d{{4}}-\d\d|\d[/.]\d{{4}}|(\b|\d){MONTH}\.?[- ]?\d"
_MAY_BE_VALUE = re.compile(rf"{_MAY_BE_DATE}|^\W*(\d|inf|true|false)|^[A-Z]{{3}} [-+]?\d")
_MAY_LACK_CENTURY = r"(^|[^\d:])[3-6]\d($|[^\d:])|\d{6}"
_WITH_UNIT = r"^([A-Z]{3} [-+]?\d[\d.,]*|[-+]?\d[\d.,]*\s?[^\d\s.,:/+-][^\d\s]{0,7}|[\d.,]+\s?[ck]?m[23])$"
# Numbers of which these are the units, or which stand apart from them, are measures. Others, such as 1A, may be labels.
_MEASURE = (
    r"(?i)^[-+]?[\d.,]+(\s\S+|%|[kmcµ]?[gmlsw]|lbs?|oz|mi|ft|in|cc|min|hr?|°[cf]|[kmgt]b|k|bn|hp|[kmg]?hz|[kmg]wh)?$"
)
COMPACT_DATE = r"^(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])?$"  # 20240131 or 202401
LEAST_COMPACT_DATES = 4  # distinct ones; fewer numbers can have that form by chance
MOST_UNITS = 3  # that are tallied


class Cell(NamedTuple):
    place: Place
    text: str


class CellError(DataError):
    """The table may know better what is wrong, if that line is no row."""

    place: Place
    is_total: bool


class Unit(NamedTuple):
    """The test for cells with this one."""

    name: str


class Share(Mutable):
    """The cells that pass some test."""

    cells: int = 0
    distinct: int = 0  # in the batch that had the most
    first: Cell | None = None
    first_other: Cell | None = None
    low: float = float("inf")
    high: float = -float("inf")

    def merge(self, other: Share) -> Share:
        counts = self.cells + other.cells, max(self.distinct, other.distinct)
        firsts = self.first or other.first, self.first_other or other.first_other
        return Share(*counts, *firsts, min(self.low, other.low), max(self.high, other.high))


class Tally(Mutable):
    """A Share for each spelling, for each pair of spellings that disagree, and for a few named tests."""

    shares: dict[Hashable, Share] = field(default_factory=dict)

    def __getitem__(self, test: Hashable) -> Share:
        return self.shares.get(test) or Share(first_other=self.shares["all"].first)

    def units(self) -> list[Unit]:
        """The most common first."""
        return sorted((test for test in self.shares if isinstance(test, Unit)), key=lambda unit: -self[unit].cells)

    def merge(self, other: Tally) -> Tally:
        return Tally({test: self[test].merge(other[test]) for test in self.shares | other.shares})


def plainly_labels(sample: pl.Series, marks: tuple[str, ...]) -> bool:
    """Whether there are cells, and none could be anything but a label. This spares them a tally."""
    cells = {cell.strip() for cell in sample.to_list() if cell is not None}.difference(marks)
    return bool(cells) and not any(len(cell) < LONGEST_VALUE and _MAY_BE_VALUE.search(cell) for cell in cells)


def candidates(sample: pl.Series, want: Want, given: Dialect, remembered: Dialect, *, typed: bool) -> list[Spelling]:
    """In order of preference. In a source with types, text that is not asked to be a number stays labels."""
    currency = str(sample.str.extract(CURRENCIES, 0).drop_nulls().first() or "")
    units = ["", *_usual_units(sample.str.strip_chars())[:1]] if want != "label" else []
    numbers: list[Spelling] = [Numbers(mark, currency, unit) for unit in units for mark in given.decimal or ".,"]
    if want == "label":
        numbers = [] if typed else [Codes()]
    flags: list[Spelling] = [] if typed and want in ("any", "label") else [Flags()]
    if given.date_format:  # first, for a pattern such as %Y%m%d
        return [Dates("", given.date_format), *numbers, *flags]
    if remembered.date_format:  # which also reads any date that cannot be mistaken
        return [*numbers, Dates("", remembered.date_format), *flags]
    return [*numbers, *map(Dates, ("", "day first", "month first", "year first")), *flags]


def _usual_units(cells: pl.Series) -> list[str]:
    """The most common first."""
    if not cells.str.contains(r"^\W?\d.*[^\d]\d?$").any():
        return []
    return [unit for unit, _ in Counter(units_of(cells).drop_nulls()).most_common(MOST_UNITS)]


def tally(text: pl.Series, marks: int, spellings: list[Spelling], place: Callable[[int], Place]) -> Tally:
    """`text` is tidied, with null for missing; `marks` counts the cells that were marks for missing."""
    frame = text.alias("text").to_frame().with_row_index("at").drop_nulls()
    frame = frame.group_by("text").agg(pl.col("at").min(), pl.len()).sort("at")
    cells, counts, positions = frame["text"], frame["len"].to_numpy(), frame["at"].to_numpy()

    def first(mask: Array) -> Cell | None:
        return Cell(place(int(positions[mask.argmax()])), cells[int(mask.argmax())]) if mask.any() else None

    def share(passes: pl.Series, values: pl.Series | None = None) -> Share:
        mask = passes.fill_null(False).to_numpy()
        span: Any = (values.min(), values.max()) if values is not None and mask.any() else ()
        return Share(int(counts[mask].sum()), int(mask.sum()), first(mask), first(~mask), *span)

    shares: dict[Hashable, Share] = {"all": share(cells.is_not_null()), "marks": Share(marks)}
    parsed = {spelling: spelling.parse(cells).to_physical() for spelling in spellings if _may_fit(spelling, cells)}
    for dates in [own for own in parsed if isinstance(own, Dates) and parsed[own].has_nulls()]:
        # A year of unknown century must not count against the order of day, month and year that reads it.
        if cells.filter(is_unread := parsed[dates].is_null()).str.contains(_MAY_LACK_CENTURY).any():
            parsed[dates] = replace(dates, guesses_century=True).parse(cells).to_physical()
            shares["no century", dates] = share(is_unread & parsed[dates].is_not_null())
    shares |= {spelling: share(values.is_not_null(), values) for spelling, values in parsed.items()}
    shares |= {(a, b): share(parsed[a] != parsed[b]) for a, b in combinations(parsed, 2) if _are_rivals(a, b)}
    if cells.str.contains(r"\d").any():
        tests = {"whole": r"^-?\d+$", "padded": r"^0\d", "comma": ",", "unit": _WITH_UNIT, "dated": DATE_LIKE}
        tests["compact date"] = COMPACT_DATE
        shares["season"] = share(_is_season(cells))
        shares |= {name: share(cells.str.contains(pattern)) for name, pattern in tests.items()}
        if usual := _usual_units(cells):
            units = units_of(cells)
            shares |= {Unit(unit): share(units == unit) for unit in usual}
            is_number = units.is_not_null() | cells.str.contains(r"^[-+]?[\d.,]+$")
            shares["measure"] = share(is_number & cells.str.contains(_MEASURE))
    return Tally(shares)


def _are_rivals(a: Spelling, b: Spelling) -> bool:
    return type(a) is type(b) and getattr(a, "unit", "") == getattr(b, "unit", "")


def _is_season(cells: pl.Series) -> pl.Series:
    """As in 2005-06, where the second year follows the first."""
    first, second = (cells.str.extract(r"^(\d{4})-(\d\d)$", k).cast(pl.Int32, strict=False) for k in (1, 2))
    return (first + 1) % 100 == second


def _may_fit(spelling: Spelling, cells: pl.Series) -> bool:
    """A quick way past spellings that no cell can have."""
    if isinstance(spelling, Dates):
        return bool(spelling.pattern or cells.str.contains(_MAY_BE_DATE).any())
    pattern = "(?i)^(true|false)$" if isinstance(spelling, Flags) else r"^[^\p{L}]*\d|(?i)^[-+]?inf"
    return cells.str.contains(pattern).any()


class Context(Frozen):
    """What is known about a column beyond its cells."""

    name: str
    want: Want
    typed: bool  # the source has types, so text there was meant as text unless it shows otherwise
    decimal: str | None  # as the table's other cells suggest
    semicolons: bool
    remembered: Dialect  # of the model's own file
    like_remembered: bool  # whether this table is laid out as that file was
    missing: tuple[str | float, ...] = ()  # the marks that the user gave


def choose(found: Tally, spellings: list[Spelling], context: Context) -> Spelling | None:
    """None for text. Raises DataError where the cells are ambiguous, or fit a spelling only in part."""
    kinds = {"number": ["number"], "date": ["date"], "calendar": ["date"]}.get(context.want, ["number", "date"])
    spellings = [spelling for spelling in spellings if spelling.kind in kinds]
    total = found["all"]
    if fitting := [spelling for spelling in spellings if found[spelling].cells == total.cells]:
        if isinstance(fitting[0], Dates):
            dates = _choose_dates(found, [spelling for spelling in fitting if isinstance(spelling, Dates)], context)
            if (cell := found["no century", dates].first) and context.want != "label":
                raise _refusal(cell, context, f"could be in either century. {_suggest_centuries(cell, dates)}")
            return None if cell else dates
        if isinstance(fitting[0], Flags | Codes):
            return fitting[0]
        if _meant_as_labels(found, context):
            return None
        if len({own.decimal for own in spellings if isinstance(own, Numbers)}) > 1:  # no decimal was given
            _refuse_compact_dates(found, context)
        unit = fitting[0].unit
        if unit and (habit := dict(context.remembered.units).get(context.name, unit)) != unit:
            raise _refusal(
                total.first, context, f"is in {unit}, but the model was fitted in {habit}. Convert the column."
            )
        return _choose_numbers(
            found, [own for own in spellings if isinstance(own, Numbers) and own.unit == unit], context
        )
    if context.want == "label":
        return None
    if "number" in kinds:
        _refuse_odd_units(found, context)
    plain = [own for own in spellings if not (isinstance(own, Flags) or (isinstance(own, Numbers) and own.unit))]
    best = max(plain, key=lambda spelling: found[spelling].cells)
    fits = found[best]
    mostly = 2 * fits.cells >= total.cells or (fits.distinct >= SEVERAL and 2 * fits.distinct >= total.distinct)
    if not mostly and 2 * found["dated"].cells > total.cells and "date" in kinds and found["dated"].distinct >= SEVERAL:
        raise _stray(found[best].first_other, "date", context, may_be_labels=True)
    if not mostly and 2 * found["unit"].cells > total.cells and found["unit"].distinct > FEW_LEVELS // 2:
        remedy = f"Remove the unit from the cells, or write C({spelt(context.name)}) if they are labels."
        raise _refusal(found["unit"].first, context, f"is a number with a unit. {remedy}")
    if mostly or context.want != "any":
        raise _stray(
            fits.first_other,
            best.kind,
            context,
            may_be_labels=found["whole"].cells >= fits.cells or fits.distinct <= FEW_LEVELS // 2,
        )
    return None


def _refuse_compact_dates(found: Tally, context: Context) -> None:
    """As numbers, 20240131 and 20240201 would be 70 apart."""
    dates = found["compact date"]
    is_ambiguous = context.want in ("any", "quantity") and not (context.typed or context.remembered.decimal)
    if is_ambiguous and dates.first and dates.cells == found["all"].cells and dates.distinct >= LEAST_COMPACT_DATES:
        pattern = "%Y%m%d" if len(dates.first.text) == len("YYYYMMDD") else "%Y%m"
        remedy = f'Give date_format="{pattern}" for dates, or decimal="." for numbers.'
        raise _refusal(dates.first, context, f"could be a date or a number, like the rest of the column. {remedy}")


def _refuse_odd_units(found: Tally, context: Context) -> None:
    """Where most cells have a unit, and yet no spelling fits them all."""
    if not (units := found.units()) or 2 * sum(found[unit].cells for unit in units) <= found["all"].cells:
        return
    usual, total = found[units[0]], found["all"]
    are_many = usual.distinct > FEW_LEVELS // 2 or (usual.distinct >= SEVERAL - 1 and 2 * total.distinct > total.cells)
    if usual.first_other is None or not (are_many or found["measure"].cells == total.cells or context.want != "any"):
        return
    if not re.match(r"\W{0,2}\d", usual.first_other.text):
        raise _stray(usual.first_other, "number", context, may_be_labels=not are_many)
    labels = (
        f"; or if they are labels, write C({spelt(context.name)})" if context.want == "any" and not are_many else ""
    )
    assert usual.first is not None
    problem = f"is not in the unit of {quoted(usual.first.text)}. Mixed units are refused: convert them to one{labels}."
    raise _refusal(usual.first_other, context, problem)


def _meant_as_labels(found: Tally, context: Context) -> bool:
    if not (context.typed and context.want == "any") or found["marks"].cells:
        return False
    if found["whole"].cells < found["all"].cells:
        return False
    if found["all"].distinct <= FEW_LEVELS or found["padded"].cells:
        return True
    name = spelt(context.name)
    remedy = f"Write I({name}) to use them as numbers, or C({name}) as labels."
    raise _refusal(found["all"].first, context, f"is one of many whole numbers stored as text. {remedy}")


def _choose_numbers(found: Tally, spellings: list[Numbers], context: Context) -> Numbers:
    """At least one fits. A point is taken for a thousands mark only on good evidence: the cost is a factor of 1,000."""
    if len(spellings) == 1:
        return spellings[0]
    (point, comma), total, habit = spellings, found["all"].cells, context.remembered.decimal
    if found[comma].cells < total:
        return point
    if not found[point, comma].cells:  # no cell that both can read differs
        if found[point].cells < total:
            return comma
        unsettled = "," in (context.decimal, habit) or (context.semicolons and not context.decimal)
        return Numbers("") if unsettled and found["whole"].cells == total else point
    if found[point].cells < total:
        if context.semicolons or 2 * found[point].cells < total:
            return comma
    elif habit and (context.like_remembered or not context.decimal):
        if context.like_remembered and context.decimal in (None, habit):
            return point if habit == "." else comma
    elif context.decimal == "." or not (context.decimal or context.semicolons or found["comma"].cells):
        return point
    elif context.decimal == "," and context.semicolons:
        return comma
    remedy = 'Give decimal="." or decimal=",".'
    raise _refusal(found[point, comma].first, context, f"could have a decimal or a thousands mark. {remedy}")


def _choose_dates(found: Tally, fitting: list[Dates], context: Context) -> Dates:
    first = fitting[0]
    if first.order and context.like_remembered and (habit := Dates(context.remembered.date_order or "")) in fitting:
        return habit
    if first == Dates("") and found["season"].cells == found["all"].cells:
        remedy = f'Write C({spelt(context.name)}) for seasons, or give date_format="%Y-%m" for months.'
        if context.want == "any" and found["all"].distinct > 1:
            raise _refusal(found["all"].first, context, f"could be a month or a season. {remedy}")
    for other in fitting[1:] if first.order else []:
        span, other_span = (found[spelling].high - found[spelling].low for spelling in (first, other))
        # Read with the year first, 31/01/24 and its neighbours would be scattered over decades.
        if found[first, other].cells and not (other.order == "year first" and other_span > span):
            a, b = ("day", "month") if other.order == "month first" else (first.order.split()[0], "year")
            cell = found[first, other].first
            remedy = f'Give date_format="{_pattern(cell, first.order)}" or "{_pattern(cell, other.order)}".'
            raise _refusal(cell, context, f"is ambiguous: {a} and {b} could be either way round. {remedy}")
    return first


def _pattern(cell: Cell | None, order: str) -> str:
    match = re.match(r"\d+(\D)\d+\D(\d+)", cell.text if cell else "")
    mark, year = (match[1], "%Y" if len(match[2]) == 4 else "%y") if match else ("/", "%Y")
    return mark.join(
        {"day first": ["%d", "%m", year], "month first": ["%m", "%d", year]}.get(order, ["%y", "%m", "%d"])
    )


def _suggest_centuries(cell: Cell, dates: Dates) -> str:
    pattern = (dates.pattern or "").replace("%D", "%m/%d/%y")
    if "%y" not in pattern:
        orders = {"day first": "dmy", "month first": "mdy", "year first": "ymd"}
        fields = iter("dy" if re.search(f"(?i){MONTH}", cell.text) else orders.get(dates.order, ""))
        pattern = re.sub(r"\d+(:\d+(:\d+)?)?", lambda match: _get_directive(match[0], fields), cell.text)
        pattern = re.sub(f"(?i){MONTH}", lambda match: "%b" if len(match[0]) == 3 else "%B", pattern)
        pattern = re.sub(r"(?i)%H(\S+ ?)[ap]m", r"%I\1%p", pattern)
    past, future = (pattern.replace("%y", f"%y{{{year}}}") for year in (1930, 1969))
    return (
        f'Give date_format="{past}" for the years 1930 to 2029, or "{future}" for 1969 to 2068; or write the years in '
        "full."
    )


def _get_directive(digits: str, fields: Iterator[str]) -> str:
    """Return the strftime directives for a time of day, or for the date's next field."""
    return ":".join(["%H", "%M", "%S"][: digits.count(":") + 1]) if ":" in digits else f"%{next(fields, 'f')}"


def _stray(cell: Cell | None, kind: str, context: Context, *, may_be_labels: bool) -> DataError:
    assert cell is not None
    if re.search(TOTAL_WORD, cell.text):
        return _refusal(cell, context, f"is not a {kind}. If this is a totals row, delete it.")
    remedies = ["Correct the cell"]
    if not re.search(r"[^\D0]", cell.text):  # as 7.1* or <0.5, it has a value, which would be lost
        remedies.append(f"give missing={[*map(str, context.missing), cell.text[:LONGEST_VALUE]]} if it means missing")
    if kind == "date":
        remedies.append('give date_format, such as "%d/%m/%Y"')
    if context.want == "any" and may_be_labels:
        remedies.append(f"write C({spelt(context.name)}) if the column holds labels")
    return _refusal(cell, context, f"is not a {kind}. {', or '.join(remedies)}.")


def _refusal(cell: Cell | None, context: Context, problem: str) -> DataError:
    assert cell is not None
    error = CellError(f"{cell.place}, column {quoted(context.name)}: {quoted(cell.text)} {problem}")
    error.place, error.is_total = cell.place, bool(re.search(TOTAL_WORD, cell.text))
    return error


def spelt(name: str) -> str:
    """As it is written in a formula."""
    return name if name.isidentifier() else f"`{name}`"
