"""Records as Inputs. Polars never runs here: it takes longer than a prediction, and hangs in a forked process."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from downslope.design.dataset import Level
from downslope.design.inputs import Inputs
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen, Mutable
from downslope.tables.cleaning import PADDING
from downslope.tables.columns import days_since_1970, plain_cell
from downslope.tables.dialect import Dialect
from downslope.tables.lags import Lagged, PanelKeys, build_panel_index, columns_read, parse_periods, steps_to
from downslope.tables.panel_index import PanelIndex, combine_codes
from downslope.tables.records import Record, cells_of, is_scalar
from downslope.tables.spellings import AMBIGUOUS_YEARS, DEFAULT_FIRST_YEAR, MISSING_AMONG_NUMBERS, split_first_year
from downslope.text import quoted

_DAY_AND_MONTH = {"day first": "%d/%m/%Y", "month first": "%m/%d/%Y"}


class Records(Mutable, Inputs):
    columns: dict[str, list[Any]]  # of numbers, labels or datetimes, with None for missing
    row: range | Array

    def absent(self, name: str) -> Array | None:
        cells = self.columns[name]
        if math.inf in cells or -math.inf in cells:
            raise self.infinity_in(name, np.isinf(self.numbers(name)))
        return np.array([cell is None for cell in cells]) if None in cells else None

    def numbers(self, name: str) -> Array:
        cells = self.columns[name]
        kind = type(cells[0] if cells[0] is not None else next(filter(None, cells), None))
        if kind is datetime.datetime:
            return days_since_1970(self.times(name))
        return np.array(cells, np.float64)

    def times(self, name: str) -> Array:
        return np.array(self.columns[name], "M8[us]")

    def labels(self, name: str) -> tuple[list[Level], Array]:
        places: dict[Any, int] = {}
        codes = [-1 if cell is None else places.setdefault(cell, len(places)) for cell in self.columns[name]]
        return [_date_label(cell) if type(cell) is datetime.datetime else cell for cell in places], np.array(codes, int)

    def cell(self, name: str, position: int) -> object:
        return self.columns[name][position]

    def place(self, position: int) -> str:
        return f"Row {self.row[position]}"

    def take(self, positions: Array) -> Records:
        columns = {name: [cells[k] for k in positions.tolist()] for name, cells in self.columns.items()}
        return Records(columns, self.row_numbers(positions))


def _date_label(time: datetime.datetime) -> str:
    """As a table's has it."""
    return time.isoformat(" ").removesuffix("000" if time.microsecond else " 00:00:00")


class RecordReader(Frozen):
    """It cleans each cell by the kind that its column had in the fit."""

    kinds: Mapping[str, str]  # by the records' own names
    local: frozenset[str]  # the dates whose time is wanted as on the wall
    lags: Sequence[Lagged]
    dialect: Dialect

    @classmethod
    def of(cls, uses: Iterable[tuple[str, str]], kinds: Mapping[str, str], dialect: Dialect) -> RecordReader:
        own, local, lags = dict[str, str](), set(), []
        for name, want in uses:
            origin, *groups = columns_read(name)
            own |= {origin: kinds[name]} | {group: kinds.get(group, "text") for group in groups}
            local |= {origin} if want == "calendar" else set()
            lags += steps_to(name)
        return cls(own, frozenset(local), list(dict.fromkeys(lags)), dialect)

    def __call__(self, records: Sequence[Record]) -> Records:
        columns = cells_of(records, self.kinds)
        for name, kind in self.kinds.items():
            plain = float if kind == "number" and not self.dialect.missing else None
            columns[name] = [
                cell if type(cell) is plain and cell == cell else self._clean(name, row, cell, local=name in self.local)
                for row, cell in enumerate(columns[name])
            ]
        rows, indexes = Records(columns, range(len(records))), dict[PanelKeys, PanelIndex]()
        for lag in self.lags:
            if lag.keys not in indexes:
                indexes[lag.keys] = self._build_index(lag.keys, rows, records)
            cells = [*columns[lag.of], None]
            columns[lag] = [cells[row] for row in indexes[lag.keys].find_source_rows(lag.offset).tolist()]
        return rows

    def _build_index(self, keys: PanelKeys, rows: Records, records: Sequence[Record]) -> PanelIndex:
        units, times = combine_codes([rows.labels(name)[1] for name in keys.by], len(rows)), None
        if keys.time and self.kinds[keys.time] == "date":  # in UTC, since wall-clock times can repeat
            given = enumerate(cells_of(records, [keys.time])[keys.time])
            times = np.array([self._clean(keys.time, row, cell, local=False) for row, cell in given], "M8[us]")
        elif keys.time and self.kinds[keys.time] == "text":
            times = parse_periods(keys.time, *rows.labels(keys.time))
        elif keys.time:
            times = np.array(cells := rows.columns[keys.time], np.float64)
            if all(cell is None or (type(cell) is int and cell.bit_length() < 64) for cell in cells):
                times = np.ma.array([cell or 0 for cell in cells], np.int64, mask=np.isnan(times))
        return build_panel_index(keys, units, times, rows.cell)

    def _clean(self, name: str, row: int, given: Any, *, local: bool) -> Any:
        kind, cell = self.kinds[name], given.strip(PADDING) if type(given) is str else plain_cell(given)
        if cell is None or cell == "" or (kind != "text" and cell in MISSING_AMONG_NUMBERS) or self._is_code(cell):
            return None
        try:
            if kind == "text":
                return _label(cell)
            if kind == "date":
                return self._time(cell, local=local)
            number = given if type(given) is np.float32 else self._number(cell, name)
            return None if number != number or self._is_code(number) else number
        except TypeError, ValueError, OverflowError:
            wanted = {"text": "one label", "date": "a date, or text such as '2024-01-31'"}.get(kind, "a plain number")
            raise DataError(f"Row {row}, column {quoted(name)}: give {wanted}; got {quoted(given)}.") from None

    def _is_code(self, cell: Any) -> bool:
        return any(_label(cell) == str(mark).strip().removesuffix(".0") for mark in self.dialect.missing)

    def _number(self, cell: Any, name: str) -> Any:
        if isinstance(cell, datetime.timedelta):
            return cell / datetime.timedelta(days=1)
        if not isinstance(cell, str):
            if not isinstance(cell, Real):
                raise TypeError
            return float(cell) if not isinstance(cell, int) else cell if cell.bit_length() < 1024 else math.inf
        unit = dict(self.dialect.units).get(name, "%")
        if measure := re.fullmatch(rf"(.*[\d.])\s*{re.escape(unit)}{'s?' * (len(unit) >= 3)}", cell):
            return self._number(measure[1], name) / (100 if unit == "%" else 1)
        if cell.lower() in ("true", "false"):
            return cell.lower() == "true"
        if "_" in cell or (self.dialect.decimal == "," and re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", cell)):
            raise ValueError  # the point could be a thousands mark
        text = cell.replace(",", ".") if self.dialect.decimal == "," else cell
        return self._number(int(text), name) if text.isdecimal() else float(text)

    def _time(self, cell: Any, *, local: bool) -> datetime.datetime:
        time = self._parsed_time(cell) if isinstance(cell, str) else getattr(cell, "start_time", cell)  # of a Period
        if not isinstance(time, datetime.datetime):
            return datetime.datetime.combine(time, datetime.time())
        time = time if local or time.tzinfo is None else time.astimezone(datetime.UTC)
        return datetime.datetime.combine(time.date(), time.time())

    def _parsed_time(self, text: str) -> datetime.datetime:
        if re.fullmatch(r"\d{4}[-/]\d\d?", text):
            return datetime.datetime.strptime(text.replace("/", "-"), "%Y-%m")
        if re.match(r"\d{4}-\d\d-\d\d", text) and not (self.dialect.date_format or "").startswith("%Y-%d"):
            return datetime.datetime.fromisoformat(text)
        if self.dialect.date_format:
            return _parse_with_format(text, self.dialect.date_format)
        return datetime.datetime.strptime(
            re.sub("[-.]", "/", text), _DAY_AND_MONTH.get(self.dialect.date_order or "", "")
        )


def _parse_with_format(text: str, date_format: str) -> datetime.datetime:
    pattern, given_year = split_first_year(date_format)
    time, first_year = datetime.datetime.strptime(text, pattern), given_year or DEFAULT_FIRST_YEAR
    if "%y" not in pattern:
        return time
    if given_year is None and AMBIGUOUS_YEARS[0] <= time.year % 100 <= AMBIGUOUS_YEARS[1]:
        raise ValueError  # it could be in either century
    return time.replace(year=first_year + (time.year - first_year) % 100)


def _label(cell: object) -> str:
    if type(cell) is not str and not is_scalar(cell):
        raise TypeError
    text = str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip(PADDING)
    return unicodedata.normalize("NFC", text)
