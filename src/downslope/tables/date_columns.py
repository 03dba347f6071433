"""Find a table's date columns from a sample of rows, including those that no formula names."""

import datetime
import re
from collections import Counter
from collections.abc import Iterable

import polars as pl

from downslope.tables.columns import plain_cell
from downslope.tables.frames import MemoryTable
from downslope.tables.lags import QUARTER
from downslope.tables.spellings import MISSING_AMONG_NUMBERS, Dates
from downslope.tables.table import Request, Table

SAMPLED_CELLS = 8  # for each column
DAY_MONTH_ORDERS = ("day first", "month first")
_MAY_BE_DATE = re.compile(r"\d[-/. ]\w+[-/. ,]+\d|^\d{4}-\d\d|^\d\d?/\d{4}$|[A-Za-z]{3}\.?[- ]?\d+(,|$)")


def find_time_columns(table: Table, date_format: str | None) -> tuple[list[str], list[str]]:
    """Return the columns of dates, and those of other periods: Stata's, pandas Periods, or quarters such as 2024Q1."""
    counts = Counter(table.columns)
    samples = _sample_cells(table, [name for name in table.columns if counts[name] == 1 and name.strip()])
    dates = [name for name, cells in samples.items() if _are_dates(cells, date_format)]
    periods = [name for name, cells in samples.items() if table.get_period_unit(name) or any(map(_is_period, cells))]
    return dates, [name for name in periods if name not in dates]


def _is_period(cell: object) -> bool:
    return type(cell).__name__ == "Period" or bool(QUARTER.fullmatch(str(cell)))


def _sample_cells(table: Table, names: list[str]) -> dict[str, Iterable[object]]:
    if isinstance(table, MemoryTable):  # `head` would convert every column in full
        rows = table.describe(range(0, table.length, max(1, table.length // SAMPLED_CELLS)))
        columns = dict(zip(table.columns, zip(*(row.cells for row in rows))))
        return {name: columns.get(name, ()) for name in names}
    head = table.head(Request(names))[0]
    return {name: column.drop_nulls().head(SAMPLED_CELLS) for name, column in zip(names, head.frame if head else ())}


def _are_dates(sample: Iterable[object], date_format: str | None) -> bool:
    cells = [plain_cell(cell.as_py() if hasattr(cell, "as_py") else cell) for cell in sample]
    cells = [cell for cell in cells if cell is not None and str(cell).strip() not in MISSING_AMONG_NUMBERS]
    if not cells or all(isinstance(cell, datetime.date) for cell in cells):
        return bool(cells)
    texts = [str(cell).strip() for cell in cells]
    if not (date_format or all(map(_MAY_BE_DATE.search, texts))):  # parsing takes milliseconds a column
        return False
    spellings = (Dates(order, date_format, guesses_century=True) for order in DAY_MONTH_ORDERS)
    return any(not spelling.parse(pl.Series(texts)).has_nulls() for spelling in spellings)
