"""A sheet's cells, with every digit, and with its numbers told from text that looks like them.

The library reads a whole sheet as one type at a time, and as text it rounds. So this takes several readings.
"""

import logging
from functools import cached_property
from typing import Any

import fastexcel
import polars as pl

from downslope.linalg.threads import thread_map
from downslope.tables.files.cell_formats import has_date_format
from downslope.tables.spellings import as_unmistakable_text

# A workbook keeps a duration or a time of day as a date counted from 1900, or in some from 1904.
_MAY_BE_DURATION = r"^(18|19[0-4])\d\d?-\d\d-\d\d "
FIRST_YEAR_DAYS = 367

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # or it prints a warning for each empty column


class Sheet:
    def __init__(self, content: bytes, title: str, likely_start: int) -> None:
        """The rows from `likely_start` are read by their own types meanwhile, which mostly settles their numbers."""
        self._content, self.title, self._likely_start = content, title, likely_start
        self.is_visible = True
        self.text, self._by_types = thread_map(lambda read: read(), [self._read_text, self._read_by_types])

    def _load(self, **options: Any) -> fastexcel.ExcelSheet:
        book = fastexcel.read_excel(self._content)  # threads cannot share one
        return book.load_sheet(self.title, header_row=None, **options)

    def _read_as(self, dtype: fastexcel.DType) -> pl.DataFrame:
        return self._load(skip_rows=0, dtypes=dtype).to_polars()

    def _read_text(self) -> pl.DataFrame:
        sheet = self._load(skip_rows=0, dtypes="string")
        self.is_visible = sheet.visible == "visible"
        return sheet.to_polars()

    def _read_by_types(self) -> pl.DataFrame:
        try:
            return self._load(skip_rows=self._likely_start, schema_sample_rows=None).to_polars()
        except fastexcel.InvalidParametersError, fastexcel.UnsupportedColumnTypeCombinationError:
            return pl.DataFrame()  # it has too few rows, or too mixed a column

    @cached_property
    def _numbers_and_flags(self) -> list[pl.DataFrame]:
        dtypes: list[fastexcel.DType] = ["float", "boolean"]
        return list(thread_map(self._read_as, dtypes))

    def exact_cells(self, start: int, decimal: str | None) -> pl.DataFrame:
        """From that row, counted from 0. A column is Float64 if it has only numbers, and otherwise text."""
        columns = []
        for position, cells in enumerate(self.text[start:]):
            numbers = self._numbers(position, cells, start)
            if numbers.null_count() > cells.null_count() or not cells.count():
                numbers = as_unmistakable_text(numbers, decimal).zip_with(numbers.is_not_null(), cells)
            columns.append(numbers.alias(str(position)))
        for position, days in self._durations(columns, start).items():
            text = as_unmistakable_text(days, decimal).zip_with(days.is_not_null(), columns[position])
            columns[position] = text.alias(str(position))
        return pl.DataFrame(columns)

    def _numbers(self, position: int, cells: pl.Series, start: int) -> pl.Series:
        """Null where the cell is none."""
        is_covered = start >= self._likely_start and position < self._by_types.width
        is_numeric = is_covered and self._by_types.to_series(position).dtype == pl.Float64
        if is_numeric and not cells.is_in(["true", "false"]).any():  # which pass for 1 and 0
            return self._by_types.to_series(position)[start - self._likely_start :]
        if not (rounded := cells.cast(pl.Float64, strict=False)).count():
            return rounded
        numbers, flags = (own.to_series(position)[start:] for own in self._numbers_and_flags)
        return numbers.set(flags.is_null() | rounded.is_null(), None)  # text cannot be read as a flag

    def _durations(self, columns: list[pl.Series], start: int) -> dict[int, pl.Series]:
        """By position, the columns of durations and of times of day, in days."""
        texts = {position: cells for position, cells in enumerate(columns) if cells.dtype == pl.String}
        early = {position: cells.str.contains(_MAY_BE_DURATION) for position, cells in texts.items()}
        early = {position: flags for position, flags in early.items() if flags.any()}
        spans, found = self._read_as("duration")[start:] if early else pl.DataFrame(), {}
        for position, is_early in early.items():
            days = spans.to_series(position).dt.total_milliseconds() / 86_400e3
            try:
                if self._has_time_format(days, start) or self._type_of(position, start) == pl.Duration:
                    found[position] = days
            except fastexcel.UnsupportedColumnTypeCombinationError:  # durations beside other cells, such as a date
                found[position] = days.set(~is_early.fill_null(False), None)
        return found

    def _has_time_format(self, days: pl.Series, start: int) -> bool:
        """Whether these serial numbers are times such as h:mm, not dates in the workbook's first year."""
        if not (days < FIRST_YEAR_DAYS).all():
            return False
        if (days < 1).all():
            return True
        row = days.arg_max() or 0
        is_date = has_date_format(self._content, self.title, start + row + 1, days[row])
        return bool((days % 1).sum()) if is_date is None else not is_date

    def _type_of(self, position: int, start: int) -> pl.DataType:
        if start == self._likely_start and self._by_types.width:
            return self._by_types.to_series(position).dtype
        column = self._load(skip_rows=start, schema_sample_rows=None, use_columns=[self.text.columns[position]])
        return column.to_polars().dtypes[0]
