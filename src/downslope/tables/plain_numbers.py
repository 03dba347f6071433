"""Whether a text file's column is plainly numbers, which spares it a tally and lets Polars parse it."""

import re

import polars as pl

from downslope.tables.cleaning import count_present
from downslope.tables.detection import COMPACT_DATE
from downslope.tables.source import Source
from downslope.tables.spellings import Numbers
from downslope.tables.table import Table


def beside_plain_numbers(column: pl.Series, source: Source, table: Table) -> set[str] | None:
    """The other cells, if it has numbers as programs write them, in a file that leaves no doubt about the point."""
    given, seen = source.given, "," if source.remembered.decimal == "," else table.decimal
    mark = given.decimal or seen or ("" if table.separator == ";" else ".")
    if table.typed or column.dtype == pl.Enum or mark != "." or given.date_format:
        return None
    if str(column.first()).startswith(" "):  # as after each comma; Polars passes over that too
        column = column.str.strip_chars_start(" ")
    if not (count := count_present(numbers := column.cast(pl.Float64, strict=False))):
        return None
    if not given.decimal and all(
        re.match(COMPACT_DATE, str(end()).removesuffix(".0")) for end in (numbers.max, numbers.min)
    ):
        return None  # a tally tells whether these are dates
    if count == column.count():
        return set()
    return set(column.filter(numbers.fill_nan(None).is_null()).to_list()) - {None}


def has_plain_commas(column: pl.Series, source: Source, table: Table) -> bool:
    """Whether all its cells are such as 1,5 or 2, in a file that leaves no doubt about the comma."""
    given = source.given
    marks = {given.decimal or table.decimal, source.remembered.decimal or ","}
    if column.dtype == pl.Enum or table.separator != ";" or marks != {","} or given.date_format or source.missing:
        return False
    return Numbers(",").plain(column).count() == column.count() and column.str.contains(",", literal=True).any()
