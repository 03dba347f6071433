"""A sheet of a workbook as a Table of text, read by the same rules as a CSV file."""

import io
import re
import zipfile
from collections.abc import Container, Iterator

import fastexcel
import numpy as np
import polars as pl

from downslope.errors import DataError
from downslope.tables.dialect import Dialect
from downslope.tables.files.by_hand import TypedByHand
from downslope.tables.files.chunks import without_blanks
from downslope.tables.files.layout import Layout, Line, decimal_mark, find_layout
from downslope.tables.files.sheets import Sheet
from downslope.tables.frames import polars_table
from downslope.tables.spellings import NEWER_ERRORS, as_unmistakable_text
from downslope.tables.table import Batch, Request, Table, key
from downslope.text import listed

HEADER_SEARCH_ROWS = 200


def excel_table(path: str, name: str, wanted: frozenset[str], given: Dialect, remembered: Dialect) -> Table:
    try:
        with open(path, "rb") as file:
            content = file.read()
        try:
            return _best_sheet(content, name, wanted, given, remembered.sheet)
        except fastexcel.CalamineError as error:
            if "Unsupported cell error" not in str(error):
                raise
        return _best_sheet(_with_older_errors(content), name, wanted, given, remembered.sheet)
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        reason = str(error).splitlines()[0]
        raise DataError(f"Cannot read {name} as a workbook or zip archive ({reason}). Is it complete?") from error


def _with_older_errors(content: bytes) -> bytes:
    """The reader gives up at an error cell that it does not know, so those become #N/A."""
    newer, copy = re.compile(f"(?<=v>)({'|'.join(map(re.escape, NEWER_ERRORS))})(?=</)".encode()), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as book, zipfile.ZipFile(copy, "w") as target:
        for part in book.namelist():
            target.writestr(part, newer.sub(b"#N/A", book.read(part)) if "worksheets/" in part else book.read(part))
    return copy.getvalue()


class SheetTable(TypedByHand):
    in_memory = True

    def __init__(
        self, name: str, layout: Layout, wanted: frozenset[str], given: Dialect, text: pl.DataFrame, body: pl.DataFrame
    ) -> None:
        """`text` is the whole sheet, and `body` its rows below the header, as `exact_cells` gives them."""
        super().__init__(name, layout, wanted, given)
        numbers = np.arange(len(body)) + layout.start + 1
        wanted_rows = ~np.isin(numbers, list(given.skip))
        chunk = without_blanks(body.filter(wanted_rows), numbers[wanted_rows], len(body))
        cells, lines = chunk.cells[: given.rows], np.asarray(chunk.lines)[: given.rows]
        self._text, self._rows = text, polars_table(cells)
        self._rows.columns, self._rows.name, self._rows.lines = self.columns, name, lines
        self.blank_rows = int(np.sum(chunk.skipped < (lines.max(initial=0) if given.rows else np.inf)))
        self.decimal = decimal_mark(self._as_text(cells.head(HEADER_SEARCH_ROWS)).fill_null("").rows())

    def _lines(self, first: int, last: int) -> list[Line]:
        return _lines_of(self._text, first, last, self._given)

    def _lines_with(self, word: str) -> Iterator[Line]:
        return iter(self._lines(self._layout.start + 1, len(self._text)))

    def _batches(self, request: Request) -> Iterator[Batch]:
        for batch in self._rows.batches(request):
            batch.frame = self._as_text(batch.frame, but=set(map(key, request.floats)))
            batch.cells = None if batch.cells is None else self._as_text(batch.cells)
            yield batch

    def _as_text(self, cells: pl.DataFrame, but: Container[str] = ()) -> pl.DataFrame:
        numeric = [column.name for column in cells if column.dtype == pl.Float64 and column.name not in but]
        return cells.with_columns(as_unmistakable_text(pl.col(numeric), self._given.decimal)) if numeric else cells


def _lines_of(text: pl.DataFrame, first: int, last: int, given: Dialect) -> list[Line]:
    rows = enumerate(text[first - 1 : last].fill_null("").rows(), first)
    return [Line(k, k, list(cells)) for k, cells in rows if k not in given.skip and any(map(str.strip, cells))]


def _best_sheet(content: bytes, name: str, wanted: frozenset[str], given: Dialect, likely: str | int | None) -> Table:
    """The first that has the most of the wanted columns."""
    titles, best, first = fastexcel.read_excel(content).sheet_names, None, int(given.header or 1)
    chosen = _title_of(likely if given.sheet is None else given.sheet, titles)
    if given.sheet is not None and chosen is None:
        raise DataError(f"{name} has no sheet {given.sheet!r}. Its sheets, counted from 0, are {listed(titles)}.")
    for title in dict.fromkeys(filter(None, [chosen, *(titles if given.sheet is None else [])])):
        sheet = Sheet(content, title, first)
        if title != chosen and not sheet.is_visible:
            continue
        if layout := find_layout(_lines_of(sheet.text, first, first + HEADER_SEARCH_ROWS - 1, given), wanted, given):
            if best is None or layout.matches > best[0].matches:
                best = layout, sheet
            if layout.matches == len(wanted) or given.names:
                break
    if best is None:
        lack = f"has no header on line {first}" if given.header else "is empty: it has no header and no rows"
        raise DataError(f"{name} {lack}. A hidden sheet is read only with sheet=.")
    layout, sheet = best
    table = SheetTable(name, layout, wanted, given, sheet.text, sheet.exact_cells(layout.start, given.decimal))
    if len(titles) > 1:
        table.quirks = (f"sheet {sheet.title!r} of {len(titles)}", *table.quirks)
    return table


def _title_of(sheet: str | int | None, titles: list[str]) -> str | None:
    for title in titles:
        if isinstance(sheet, str) and title.strip().casefold() == sheet.strip().casefold():
            return title
    return titles[int(str(sheet))] if str(sheet).isdecimal() and int(str(sheet)) < len(titles) else None
