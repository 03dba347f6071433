"""The Reader gives clean batches of the columns in use.

It guesses each column's type from the first rows and checks the guess on every batch as it goes by. Only a
column whose guess is unsure, or proves wrong, costs a pass of its own.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar, cast

import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.parts import Parts, Watched
from downslope.linalg.rows import NoRowsError
from downslope.tables import detection
from downslope.tables.cleaning import QUICK_LABELS, Misfit, Reading, count_present, is_text, kind_of, tidy
from downslope.tables.columns import as_float64
from downslope.tables.detection import CellError, Context, Tally, Want
from downslope.tables.dialect import Dialect
from downslope.tables.files.temporal_formats import PeriodKind
from downslope.tables.lags import add_lags, collect_columns, origin_of, own_wants, steps_to
from downslope.tables.plain_numbers import beside_plain_numbers, has_plain_commas
from downslope.tables.source import Source
from downslope.tables.spellings import MISSING_AMONG_NUMBERS, Dates, Kind, Numbers, Spelling
from downslope.tables.table import Batch, Request, Table, key
from downslope.tables.totals import COLUMNS, Ledger
from downslope.text import counted, quoted

Result = TypeVar("Result")

KEPT_BYTES = 128 << 20  # clean batches are kept for later passes if they all fit in this
ROUGH_CELL_BYTES = 5.3  # two thirds of a float: low, so that only a file that is sure not to fit is given up on
_FITS: dict[Want, tuple[Kind, ...]] = {
    "quantity": ("number", "date"),
    "number": ("number",),
    "date": ("date",),
    "calendar": ("date",),
}
_EMPTY_AS: dict[Want, Kind] = {"text": "text", "date": "date", "calendar": "date"}


class Reader:
    def __init__(
        self,
        source: Source,
        table: Table,
        wants: dict[str, Want],
        *,
        for_fitting: bool,
        levels: Mapping[str, tuple[str, ...]] | None = None,
        problems: dict[str, str] | None = None,
    ) -> None:
        """`levels` are, by column, the labels that a model knows. A wanted column may be a lagged one.

        With `problems`, a column that would be refused is noted there, and read as text.
        """
        self._lags = list(dict.fromkeys(step for name in wants for step in steps_to(name)))
        wants = own_wants(wants) if self._lags else wants
        self.table, self._source, self._wants, self._levels = table, source, wants, levels or {}
        self._seeks_totals, self._problems = for_fitting, problems
        self.readings: dict[str, Reading] = {}
        self._plain: dict[str, str] = {}  # as Request.floats
        self._settled: set[str] = set()
        self._kept: list[Batch] | None = None
        self._lagged_parts: tuple[dict[str, Reading], Parts[Batch]] | None = None  # with the readings that they use
        self._samples: dict[str, pl.Series] = {}  # in place of the first rows
        self._na_labels: set[str] = set()  # the columns in which a fit has seen the label NA
        table.positions(list(wants))
        self._head, self._head_is_all = table.head(self.request())
        if self._head is None and for_fitting:
            raise NoRowsError(f"{table.name or 'The table'} has no rows{'' if table.typed else ' below its header'}.")
        self._look_closely([name for name in wants if not self._guess(name)])
        for name, reading in self.readings.items():
            if reading.kind == "text" and self._head is not None and not self._head_is_all:
                labels = replace(reading, doubtful=False).clean(self._head.frame[key(name)]).drop_nulls()
                self.readings[name] = replace(reading, usual_labels=tuple(labels.unique()))

    @property
    def has_lags(self) -> bool:
        return bool(self._lags)

    @property
    def kinds(self) -> dict[str, Kind]:
        own = {name: reading.kind for name, reading in self.readings.items()}
        for name, kind in own.items() if self.table.paths else ():
            if kind == "number" and (unit := self.table.get_period_unit(name)):
                own[name] = cast(Kind, PeriodKind.from_unit(unit))
        return own | {str(lag): own[origin_of(lag)] for lag in self._lags}

    def request(self) -> Request:
        local = frozenset(name for name, want in self._wants.items() if want == "calendar")
        numbers = frozenset(name for name, want in self._wants.items() if want in ("quantity", "number"))
        return Request(list(self._wants), local=local, numbers=numbers)

    def parts(self, *, keep: bool = True) -> Parts[Batch]:
        """With `keep`, later passes may find them in memory."""
        readings = dict(self.readings)
        decimal = "," if any(readings[name].spelling == Numbers(",") for name in self._plain.keys() & readings) else "."
        raw = self.table.parts(replace(self.request(), floats=dict(self._plain), decimal=decimal))
        if self._seeks_totals:
            summed = [name for name in readings if readings[name].kind == "number" and self._wants[name] != "label"]
            pairs = raw.map(partial(_clean_with_ledger, readings=readings, summed=summed, na_labels=self._na_labels))
            parts: Parts[Batch] = Watched(pairs, Ledger.merge, self._refuse_totals)
        else:
            parts = raw.map(partial(clean_batch, readings=readings))
        if self._lags:  # one object for all passes, since it may hold the lagged columns
            if self._lagged_parts is None or self._lagged_parts[0] != readings:
                self._lagged_parts = readings, self.lagged(parts)
            parts = self._lagged_parts[1]
        return parts if self.table.remote or not keep else Parts(partial(self._replay, parts), parts.passes)

    def lagged(self, clean: Parts[Batch]) -> Parts[Batch]:
        """With the lagged columns too. The batches then come one after another, on this machine."""
        return add_lags(clean, self._lags, self._read_instants) if self._lags else clean

    def _read_instants(self, name: str) -> pl.Series | None:
        """Read a column of wall-clock times again in UTC: they repeat an hour when daylight saving time ends."""
        if self._wants[name] != "calendar" or not (self.table.passes is None or self.table.passes.has_fixed_order()):
            return None
        reader = Reader(self._source, self.table, {name: "date"}, for_fitting=False)
        return reader.settle(lambda: collect_columns(reader.parts(keep=False), [name]))[name]

    def _refuse_totals(self, ledger: Ledger) -> None:
        ledger.refuse_totals(self.table.describe)
        self._seeks_totals = False

    def dialect(self) -> Dialect:
        """How the table was read, for a model to remember."""
        given, spellings = self._source.given, [reading.spelling for reading in self.readings.values()]
        has_commas = any(isinstance(spelling, Numbers) and spelling.decimal == "," for spelling in spellings)
        orders = {spelling.order for spelling in spellings if isinstance(spelling, Dates) and spelling.order}
        decimal, order = given.decimal or ("," if has_commas else None), orders.pop() if len(orders) == 1 else None
        found = self.table.separator, decimal, given.date_format, order, given.encoding, tuple(self._units().items())
        na_labels, na_missing = self.find_na_columns()
        return Dialect(given.missing, given.sheet, *found, na_labels, na_missing)

    def find_na_columns(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the text columns in which NA is a label, and those in which it is missing, as far as is known."""
        given, remembered = self._source.given, self._source.remembered
        names = [name for name, reading in self.readings.items() if reading.kind == "text"]
        labels = dict.fromkeys([*remembered.na_labels, *given.na_labels, *filter(self._na_labels.__contains__, names)])
        missing = dict.fromkeys([*remembered.na_missing, *filter(self.table.has_missing_na, names)])
        return tuple(labels), tuple(name for name in missing if name not in labels)

    def _units(self) -> dict[str, str]:
        spellings = {name: reading.spelling for name, reading in self.readings.items()}
        return {name: own.unit for name, own in spellings.items() if isinstance(own, Numbers) and own.unit}

    def forget(self, names: list[str]) -> None:
        self._wants = {name: want for name, want in self._wants.items() if name not in names}
        self.readings = {name: self.readings[name] for name in self._wants}

    def streams(self) -> bool:
        """Whether each pass reads a long file, or runs a lazy query, on this machine."""
        return not (self.table.in_memory or self.table.remote or self._head_is_all)

    def is_kept(self) -> bool:
        return self._kept is not None

    def _replay(self, parts: Parts[Batch]) -> Iterator[Batch]:
        if self._kept is not None:
            yield from self._kept
            return
        hopeless = ROUGH_CELL_BYTES * len(self.readings) * self.table.rough_rows > KEPT_BYTES
        kept, size = [], math.inf if hopeless else 0.0
        for batch in parts:
            size += 0 if self.table.in_memory else batch.frame.estimated_size()
            kept.append(batch)
            if size > KEPT_BYTES:
                kept.clear()
            yield batch
        self._kept = kept if size <= KEPT_BYTES else None

    def settle(self, first_pass: Callable[[], Result]) -> Result:
        """Run a pass over all the rows, and again if it shows that a column was misjudged."""
        while True:
            try:
                return first_pass()
            except Misfit as misfit:
                name, file = misfit.args
                if name in self._settled:
                    kind = self.readings[name].kind
                    raise DataError(f"Column {quoted(name)} is not of one type ({kind}) throughout {file}.") from None
                self._look_closely([name])

    def quirks(self) -> list[str]:
        spellings = [reading.spelling for reading in self.readings.values() if reading.spelling]
        blanks = [f"{counted(self.table.blank_rows, 'blank row')} skipped"] if self.table.blank_rows else []
        units = [f"{name} in {'% as hundredths' if unit == '%' else unit}" for name, unit in self._units().items()]
        return list(dict.fromkeys(filter(None, [*self.table.quirks, *(s.quirk() for s in spellings), *units, *blanks])))

    def _guess(self, name: str) -> bool:
        """Decide from the first rows, if they allow it."""
        want = self._wants[name]
        if self._head is None:
            return self._decide(name, "empty")
        column = self._head.frame[key(name)]
        if not is_text(column.dtype):
            return self._by_type(name, column)
        if want == "text" or (want in ("any", "label") and self.table.declared_levels(name) is not None):
            return self._decide(name, "text")
        if want in ("any", "label") and isinstance(column.dtype, pl.Enum) and not self.table.typed:  # NA is a label
            return self._decide(name, "text")
        origin, may_be_numbers = (self._source, self.table), want in ("any", "quantity", "number")
        others = beside_plain_numbers(column, *origin) if may_be_numbers else None
        if others is not None and others <= set(MISSING_AMONG_NUMBERS):
            if not others or (len(others) == 1 and min(others) in column):  # as it stands, without padding
                self._plain[name] = min(others, default="")
            return self._decide(name, "number", Numbers())
        if may_be_numbers and has_plain_commas(column, *origin):
            self._plain[name] = ""
            return self._decide(name, "number", Numbers(","))
        may_be_labels = want in ("any", "label") and not self._source.given.date_format
        if may_be_labels and detection.plainly_labels(column, self._marks()):
            return self._decide(name, "text", doubtful=want == "any" and not self._head_is_all)
        found = _tally(self._head, name, self._spellings(name), self._marks())
        return self._by_cells(name, found, final=self._head_is_all)

    def _by_type(self, name: str, column: pl.Series) -> bool:
        kind, want = kind_of(column.dtype), self._wants[name]
        if kind is not None and not count_present(column):
            return self._head_is_all and self._decide(name, "empty")
        if kind is None or kind not in _FITS.get(want, (kind,)):
            needed = " or ".join(f"{kind}s" for kind in _FITS.get(want, ("number", "date", "label")))
            return self._refuse(
                name, f"Column {quoted(name)} must hold {needed}, but its type is {column.dtype}.", "empty"
            )
        return self._decide(name, "text" if want == "text" else kind)

    def _by_cells(self, name: str, found: Tally, *, final: bool) -> bool:
        want, table = self._wants[name], self.table
        if not found["all"].cells:  # in a frame, NA can be a label
            are_labels = table.typed and want == "label" and found["marks"].cells
            return final and self._decide(name, "text" if are_labels else "empty")
        remembered = self._source.remembered
        alike = table.separator == remembered.separator
        context = Context(
            name,
            want,
            table.typed,
            table.decimal,
            table.separator == ";",
            remembered,
            alike,
            self._source.given.missing,
        )
        try:
            spelling = detection.choose(found, self._spellings(name), context)
        except CellError as error:
            return final and self._refuse(name, self._explained(error))
        if not final and spelling == Dates("day first") and found[Dates("month first")].cells == found["all"].cells:
            return False  # day and month have been equal so far
        doubtful = not final and want == "any" and spelling is None
        return self._decide(name, spelling.kind if spelling else "text", spelling, doubtful=doubtful)

    def _explained(self, error: CellError) -> str:
        if advice := self.table.advice(error.place):
            return f"{error.place}: {advice}"
        option = self.table.leaving_out(error.place) if error.is_total else ""
        return f"{str(error)[:-1]}, or give {option}." if option else str(error)

    def _refuse(self, name: str, problem: str, instead: Kind = "text") -> bool:
        if self._problems is None:
            raise DataError(problem) from None
        self._problems[name] = problem
        return self._decide(name, instead)

    def _decide(self, name: str, kind: Kind, spelling: Spelling | None = None, *, doubtful: bool = False) -> bool:
        if kind == "empty":
            kind = _EMPTY_AS.get(self._wants[name], kind)
        self.readings[name] = Reading(
            name,
            kind,
            spelling,
            () if self._source.missing and self.table.applies_missing(name) else self._source.missing,
            usual_marks=not self.table.typed,
            doubtful=doubtful,
            local=self._wants[name] == "calendar",
            levels=self._levels.get(name, ()),
        )
        return True

    def _look_closely(self, names: list[str]) -> None:
        if not names:
            return
        assert self._head is not None
        spellings = {name: self._spellings(name) for name in names}
        task = partial(_tallies, spellings=spellings, marks=self._marks())
        tallies = self.table.parts(replace(self.request(), names=names)).reduce(
            task, lambda a, b: {n: a[n].merge(b[n]) for n in a}
        )
        for name in names:  # the first rows may have had none of its cells
            is_blank = (
                name not in self._samples
                and not tidy(self._head.frame[key(name)].cast(pl.String), self._marks()).count()
            )
            if is_blank and (cell := tallies[name]["all"].first):
                self._samples[name] = pl.Series([cell.text])
                if self._spellings(name) != spellings[name]:
                    return self._look_closely(names)
        self._plain = {name: mark for name, mark in self._plain.items() if name not in names}
        self._settled |= set(names)
        self._kept = self._lagged_parts = None
        for name in names:
            kind = kind_of(self._head.frame[key(name)].dtype)
            if self._wants[name] == "text":
                self._decide(name, "text")
            elif kind in ("number", "date") and name not in self.readings and tallies[name]["all"].cells:
                self._decide(name, kind)
            else:
                self._by_cells(name, tallies[name], final=True)

    def _spellings(self, name: str) -> list[Spelling]:
        assert self._head is not None
        sample, source = self._samples.get(name, self._head.frame[key(name)]).cast(pl.String), self._source
        return detection.candidates(sample, self._wants[name], source.given, source.remembered, typed=self.table.typed)

    def _marks(self) -> tuple[str, ...]:
        return (*MISSING_AMONG_NUMBERS, *map(str, self._source.missing))


def whole_column(source: Source, name: str) -> pl.Series:
    """Of numbers or dates."""
    reader = Reader(source, source.open([name]), {name: "quantity"}, for_fitting=False)
    batches = reader.settle(lambda: list(reader.parts()))
    values = pl.concat(
        [batch.frame for batch in batches] or [pl.DataFrame({key(name): []})], how="vertical_relaxed"
    ).to_series()
    if values.dtype == pl.Datetime and (values.dt.truncate("1d") == values).all():
        return values.cast(pl.Date).alias(name)
    is_whole = values.dtype.is_float() and (values.cast(pl.Int64, strict=False).eq_missing(values)).all()
    return (values.cast(pl.Int64) if is_whole else values).alias(name)


def clean_batch(batch: Batch, readings: dict[str, Reading]) -> Batch:
    raw = dict(zip(batch.frame.columns, batch.frame.get_columns()))
    columns = {name: reading.clean(raw[key(name)], batch.file) for name, reading in readings.items()}
    sums = {
        name: float(column.sum())
        for name, column in columns.items()
        if type(column.dtype) is pl.Float64 and not column.null_count()
    }
    is_unchanged = len(columns) == len(raw) and all(column is raw[key(name)] for name, column in columns.items())
    frame = batch.frame if is_unchanged else pl.DataFrame(list(columns.values()))
    frame = frame.rechunk() if max(frame.n_chunks("all"), default=1) > 1 else frame
    return replace(batch, frame=frame, sums={name: total for name, total in sums.items() if math.isfinite(total)})


def _has_na_label(column: pl.Series) -> bool:
    labels = column.dtype.categories if isinstance(column.dtype, pl.Enum) else column
    return "NA" in (labels.to_list() if len(labels) <= QUICK_LABELS else labels)


def _clean_with_ledger(
    batch: Batch, readings: dict[str, Reading], summed: list[str], na_labels: set[str]
) -> tuple[Batch, Ledger | None]:
    """Adds to `na_labels` each column that has the label NA."""
    clean = clean_batch(batch, readings)
    texts = (name for name, reading in readings.items() if reading.kind == "text")
    na_labels.update([name for name in texts if _has_na_label(clean.frame.get_column(key(name)))])
    columns = [as_float64(clean.frame.get_column(key(name))) for name in summed[:COLUMNS]]
    return clean, Ledger.of(columns, batch.start, batch.file_start, list(map(clean.sums.get, summed)))


def _tally(batch: Batch, name: str, spellings: list[Spelling], marks: tuple[str, ...]) -> Tally:
    raw = batch.frame[key(name)].cast(pl.String)
    text = tidy(raw, marks)
    return detection.tally(text, raw.count() - text.count(), spellings, batch.place)


def _tallies(batch: Batch, spellings: dict[str, list[Spelling]], marks: tuple[str, ...]) -> dict[str, Tally]:
    return {name: _tally(batch, name, spellings[name], marks) for name in spellings}
