"""A lag without time= trusts the row order. Raise where the dates or the fixed effects show that order to be wrong."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from downslope.design.arithmetic import CALENDAR, date_part
from downslope.design.inputs import Inputs
from downslope.design.panel_order import EncodedColumn, find_panel_conflict, is_time_name
from downslope.design.plan import Plan
from downslope.design.records import RecordReader, Records
from downslope.design.usable import UsableRows
from downslope.design.year_order import choose_year_column, find_year_conflict
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.tables.date_columns import DAY_MONTH_ORDERS, find_time_columns
from downslope.tables.detection import Want, spelt
from downslope.tables.frames import frame_table
from downslope.tables.lags import Lagged, collect_columns, encode_column, format_cell, lagged, origin_of, steps_to
from downslope.tables.names import folded
from downslope.tables.panel_index import combine_codes
from downslope.tables.reader import Reader
from downslope.tables.records import Record
from downslope.tables.source import Source
from downslope.tables.table import Table, select


class LagOrderValidator:
    """For the tables and records that one design is applied to."""

    def __init__(self, design: Plan) -> None:
        inputs = dict.fromkeys(name for variable in (*design.learning, *design.needed) for name in variable.inputs)
        steps = [step for name in inputs for step in steps_to(name) if step.keys.time is None]
        self._lags = list({step.keys: step for step in reversed(steps)}.values())  # the first for each `by`
        self._dates = [name for name in dict.fromkeys(map(origin_of, inputs)) if design.kinds[name] == "date"]
        self._kinds = design.kinds
        absorbed = [variable for factor in design.absorbed for variable in factor]
        self._factors = [own.column for own in absorbed if own.column and not isinstance(own.column, Lagged)]
        self._date_parts = [own for own in absorbed if own.function in CALENDAR and not steps_to(own.inputs[0])]

    def validate_table(
        self, source: Source, table: Table, is_any_fitted: Callable[[Array], bool] | None = None
    ) -> None:
        """`is_any_fitted` takes row indices. It is given in fitting only."""
        if not self._lags:
            return
        if table.passes is not None:
            table.passes.require_fixed_order(self._lags[0])
        if isinstance(source.frame, Mapping) and hasattr(table.labels, "year"):  # series that share a date index
            table = frame_table({**source.frame, "their index": table.labels})
            table.index_columns = 1
        found, periods, is_fit = list[str](), list[str](), is_any_fitted is not None
        with suppress(DataError):  # a column outside the formula need not be readable
            found, periods = find_time_columns(table, source.given.date_format or source.remembered.date_format)
        dates = self._choose_dates(table, found)
        for lag in self._lags:
            for date in dates:
                if conflict := _find_table_reversal(source, table, date, lag):
                    raise DataError(conflict)
        if self._factors or self._date_parts:
            others = [*dates, *filter(is_time_name, table.columns)] if is_fit else []
            self._validate_panel(self._read_panel(source, table, others, dates), is_fit=is_fit)
        elif not (found or dates) and (name := choose_year_column(table.columns, periods)):
            self._validate_years(self._read_panel(source, table, [name], []), name, is_any_fitted)

    def _validate_years(
        self, columns: Mapping[str, EncodedColumn], name: str, is_any_fitted: Callable[[Array], bool] | None
    ) -> None:
        for lag in (lag for lag in self._lags if columns.keys() >= {name, *lag.keys.by}):
            units = combine_codes([columns[key].codes for key in lag.keys.by], len(columns[name].codes))
            if conflict := find_year_conflict(lag, units, columns[name], is_any_fitted):
                raise DataError(conflict)

    def validate_records(self, records: Sequence[Record], reader: RecordReader, rows: Records) -> None:
        """`rows` are the records as `reader` has cleaned them."""
        if not self._lags or len(records) < 2:
            return
        found = [str(name) for name, cell in records[0].items() if _is_date_cell(cell)]
        dates = [name for name in self._dates if name in reader.kinds] + found * (len(found) == 1)
        lags = [lag for lag in self._lags if reader.kinds.keys() >= set(lag.keys.by)]
        for lag, date in ((lag, date) for lag in lags for date in dict.fromkeys(dates)):
            previous, conflict = lagged(date, 1, lag.keys), None
            kinds = {**reader.kinds, date: "date", previous: "date"}
            with suppress(DataError):  # a value outside the formula need not be readable
                dated = RecordReader.of([(previous, "date")], kinds, reader.dialect)(records)
                conflict = _find_reversal(dated, previous, lag)
            if conflict:
                raise DataError(conflict)
        if self._factors or self._date_parts:
            names = [*self._factors, *(name for lag in lags for name in lag.keys.by)]
            columns = {name: EncodedColumn.from_cells(name, rows.columns[name]) for name in names}
            self._validate_panel(columns | self._encode_date_parts(rows), is_fit=False)
        elif not (found or dates) and (name := choose_year_column(list(map(str, records[0])), [])):
            keys = [key for lag in lags for key in lag.keys.by]
            columns = {key: EncodedColumn.from_cells(key, rows.columns[key]) for key in keys}
            columns.setdefault(name, EncodedColumn.from_cells(name, [str(record.get(name)) for record in records]))
            self._validate_years(columns, name, None)

    def _choose_dates(self, table: Table, found: list[str]) -> list[str]:
        """Return the date index, the formula's date columns, and the table's date column if it has only one."""
        index = table.columns[len(table.columns) - table.index_columns :]
        present = set(map(folded, table.columns))  # new rows lack the response
        own = {folded(name): name for name in self._dates if folded(name) in present}
        is_only_one = len({*map(folded, found), *own}) == 1
        return list(({folded(name): name for name in found if is_only_one or name in index} | own).values())

    def _read_panel(
        self, source: Source, table: Table, others: list[str], dates: list[str]
    ) -> dict[str, EncodedColumn]:
        """`others` are columns that may be periods. They are left out if they cannot be read."""
        present = set(map(folded, table.columns))
        names = [*self._factors, *(name for lag in self._lags for name in lag.keys.by if folded(name) in present)]
        wants: dict[str, Want] = {name: "date" if name in dates else "label" for name in names}
        for name in (variable.inputs[0] for variable in self._date_parts):
            wants[name] = "calendar" if self._kinds[name] == "date" else "number"
        known = set(map(folded, wants))
        extra: dict[str, Want] = {n: "date" if n in dates else "label" for n in others if folded(n) not in known}
        try:
            columns = _read_columns(source, table, wants | extra)
        except DataError:
            if not wants:
                return {}
            columns = _read_columns(source, table, wants)
        encoded = {name: EncodedColumn(name, *encode_column(column)) for name, column in columns.items()}
        return encoded | self._encode_date_parts(UsableRows.of(select(list(columns.values()), list(columns))))

    def _encode_date_parts(self, rows: Inputs) -> dict[str, EncodedColumn]:
        encoded = {}
        for variable in self._date_parts:
            values = date_part(rows, variable.inputs[0], variable.function or "", self._kinds[variable.inputs[0]])
            distinct, codes = np.unique(values, return_inverse=True)
            codes[np.isnan(values)] = -1
            encoded[variable.label] = EncodedColumn(variable.label, distinct[~np.isnan(distinct)].tolist(), codes)
        return encoded

    def _validate_panel(self, columns: Mapping[str, EncodedColumn], *, is_fit: bool) -> None:
        absorbed = {*self._factors, *(variable.label for variable in self._date_parts)}
        row_count = len(next(iter(columns.values())).codes)
        for lag in (lag for lag in self._lags if columns.keys() >= set(lag.keys.by)):
            units = combine_codes([columns[name].codes for name in lag.keys.by], row_count)
            factors = [column for name, column in columns.items() if name in absorbed]
            others = [column for name, column in columns.items() if name not in absorbed and is_fit]
            if conflict := find_panel_conflict(lag, units, factors, others, is_fit=is_fit):
                raise DataError(conflict)


def _is_date_cell(cell: object) -> bool:
    is_text_date = isinstance(cell, str) and re.match(r"\s*\d{4}-\d\d-\d\d", cell)
    return bool(is_text_date) or isinstance(cell, datetime.date | np.datetime64)


def _read_columns(source: Source, table: Table, wants: dict[str, Want]) -> dict[str, Any]:
    reader = Reader(source, table, wants, for_fitting=False)
    return reader.settle(lambda: collect_columns(reader.parts(keep=False), wants))


def _find_table_reversal(source: Source, table: Table, date: str, lag: Lagged) -> str | None:
    """Dates that could have the day or the month first must run backwards either way. Unreadable ones show nothing."""
    with suppress(DataError):
        return _scan_for_reversal(source, table, date, lag)
    conflicts = []
    for order in DAY_MONTH_ORDERS:
        dialect = replace(source.remembered, date_order=order, separator=table.separator)
        with suppress(DataError):
            conflicts.append(_scan_for_reversal(replace(source, remembered=dialect), table, date, lag))
    return conflicts[0] if conflicts and all(conflicts) else None


def _scan_for_reversal(source: Source, table: Table, date: str, lag: Lagged) -> str | None:
    previous = lagged(date, 1, lag.keys)
    reader = Reader(source, table, {previous: "date"}, for_fitting=False)

    def scan_batches() -> str | None:
        batches = map(UsableRows.of_batch, reader.parts(keep=False))
        return next(filter(None, (_find_reversal(rows, previous, lag) for rows in batches)), None)

    return reader.settle(scan_batches)


def _find_reversal(rows: Inputs, previous: Lagged, lag: Lagged) -> str | None:
    """`previous` is a date column's value in the unit's row before."""
    if not (is_reversed := rows.times(previous.of) < rows.times(previous)).any():
        return None
    row, date = int(is_reversed.argmax()), spelt(previous.of)
    before, after = (format_cell(rows.cell(name, row)) for name in (previous, previous.of))
    unit = "" if lag.keys.by else ", and for a panel, the unit with by="
    return (
        f"{rows.place(row)}: {date} runs backwards, from {before} to {after}, but {lag} follows the row order. Sort "
        f"the table by {date}, or name the time column, as in time={date}{unit}."
    )
