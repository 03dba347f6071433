"""One file or several as a Table, whatever their format."""

import os
from collections.abc import Iterator, Mapping
from functools import partial

import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.passes import Mark, Passes
from downslope.tables.dialect import Dialect
from downslope.tables.files.formats import File, open_table
from downslope.tables.files.hive import folder_columns
from downslope.tables.files.na_labels import NaLabels
from downslope.tables.files.temporal_formats import Unit
from downslope.tables.names import folded
from downslope.tables.table import Advice, Batch, Place, Request, Table, key
from downslope.text import counted, listed, quoted


class FileTable(Table):
    """The files must have the same columns, and stay unchanged while they are in use."""

    passes: Passes

    def __init__(
        self,
        files: tuple[File, ...],
        wanted: frozenset[str],
        given: Dialect,
        remembered: Dialect,
        levels: Mapping[str, tuple[str, ...]],
    ) -> None:
        self.paths = tuple(file.path for file in files)
        self._stamps = list(map(_stamp, self.paths))
        self._tables = [open_table(file, wanted, given, remembered, len(files)) for file in files]
        first, more = self._tables[0], len(self._tables) - 1
        self.name = f"{first.name} and {more} more" if more else first.name
        self._own_columns, self.typed, self.separator = first.columns, first.typed, first.separator
        self._folders = folder_columns(self.paths, wanted, first.columns, typed=self.typed)
        self.columns = first.columns + [column.name for column in self._folders]
        self.decimal = next(filter(None, (table.decimal for table in self._tables)), None)
        self.rough_rows = sum(table.rough_rows for table in self._tables)
        self.header_line, self.no_header, self._most = first.header_line, first.no_header, given.rows
        self._may_keep_na = not self.typed and "NA" not in given.missing + remembered.missing
        self.positions(given.na_labels)  # rejects an unknown column
        self._na_labels = NaLabels(self._read_column, self.add_quirk, given, remembered, levels)
        self._take_notes()
        if self._most is not None:
            self.add_quirk(f"at most {counted(self._most, 'row')}")
        self.passes = Passes(self.name)
        self._require_alike()

    def _take_notes(self) -> None:
        file_quirks = (quirk for table in self._tables for quirk in table.quirks)
        self.quirks = tuple(dict.fromkeys([*file_quirks, *self.quirks]))
        self.blank_rows = sum(table.blank_rows for table in self._tables)

    def _require_alike(self) -> None:
        first = self._tables[0]
        for table in self._tables[1:]:
            if table.no_header and not first.no_header:
                raise DataError(
                    f"{table.name} has no header, but {first.name} has. Name the columns of both, with names=[...]."
                )
            if differ := sorted(({*map(folded, first.columns)} ^ {*map(folded, table.columns)}) - {""}):
                raise DataError(
                    f"{table.name} has other columns than {first.name}: only one of them has {listed(differ)}. "
                    "Leave the file out, or give it the same columns."
                )
        styles = {(table.separator, table.decimal or self.decimal): table.name for table in self._tables}
        if len(styles) > 1:  # a column's numbers and dates are read by one rule throughout
            raise DataError(
                f"{listed(list(styles.values())[:2])}: these files differ in format, separator or decimal mark. "
                "Save them alike, or fit one and add the other with with_rows."
            )

    def batches(self, request: Request) -> Iterator[Batch]:
        batches = self._read_batches(request)
        return map(partial(self._preserve_na_labels, request), batches) if self._may_keep_na else batches

    def _preserve_na_labels(self, request: Request, batch: Batch) -> Batch:
        for name in request.names:
            if name not in request.floats and name not in request.numbers:
                cells = batch.frame.get_column(key(name))
                if (labels := self._na_labels.preserve(name, cells)) is not cells:
                    batch = replace(batch, frame=batch.frame.with_columns(labels))
        return batch

    def has_missing_na(self, name: str) -> bool:
        return name in self._na_labels.missing_columns

    def _read_column(self, name: str) -> Iterator[pl.Series]:
        return (batch.frame.to_series() for batch in self._read_batches(Request([name])))

    def _read_batches(self, request: Request) -> Iterator[Batch]:
        positions = dict(zip(request.names, self.positions(request.names)))
        own = replace(request, names=[name for name, k in positions.items() if k < len(self._own_columns)])
        start = 0
        for number, table in enumerate(self._tables):
            self._require_unchanged(number)
            if (file_start := start) == self._most:
                break
            for batch in table.batches(own):
                self._require_unchanged(number)
                if start == self._most:
                    break
                if self._most is not None and start + batch.length > self._most:
                    batch = batch.head(self._most - start)
                if request.everything and table.columns != self._own_columns:
                    batch.cells = self._in_order(table, batch)
                if self._folders:
                    batch = self._with_folders(batch, number, positions)
                yield replace(batch, start=start, file_start=file_start)
                start += batch.length
        self._take_notes()
        self.passes.record(Mark(start))

    def _in_order(self, table: Table, batch: Batch) -> pl.DataFrame:
        """Its cells under the first file's columns. An unnamed one that this file lacks is empty."""
        assert batch.cells is not None
        own = [name in table.columns or bool(name) for name in self._own_columns]
        empty = pl.Series([None] * batch.length, dtype=pl.String)
        found = iter(table.positions([name for name, has in zip(self._own_columns, own) if has]))
        columns = [batch.cells.to_series(next(found)) if has else empty for has in own]
        return pl.DataFrame([column.alias(str(k)) for k, column in enumerate(columns)])

    def _with_folders(self, batch: Batch, number: int, positions: dict[str, int]) -> Batch:
        count = len(self._own_columns)
        values = [column.new_from_index(number, batch.length) for column in self._folders]
        used = [values[k - count].alias(key(name)) for name, k in positions.items() if k >= count]
        cells = None if batch.cells is None else [*batch.cells, *values]
        return replace(
            batch,
            frame=pl.DataFrame([*batch.frame, *used]),
            cells=None if cells is None else pl.DataFrame([column.alias(str(k)) for k, column in enumerate(cells)]),
        )

    def _is_partition_column(self, name: str) -> bool:
        return bool(self._folders) and self.positions([name])[0] >= len(self._own_columns)

    def declared_levels(self, name: str) -> list[str] | None:
        return None if self._is_partition_column(name) else self._tables[0].declared_levels(name)

    def get_period_unit(self, name: str) -> Unit | None:
        if self._is_partition_column(name):
            return None
        if len(units := {table.get_period_unit(name): table.name for table in self._tables}) > 1 and all(units):
            raise DataError(
                f"Column {quoted(name)} counts different periods in {listed(list(units.values()))}. Convert it to one."
            )
        return next(filter(None, units), None)

    def applies_missing(self, name: str) -> bool:
        return not self._is_partition_column(name) and all(table.applies_missing(name) for table in self._tables)

    def advice(self, place: Place) -> Advice | None:
        own = next((table for table in self._tables if table.name == place.file), None)
        if (advice := own and own.advice(place)) and len(self._tables) > 1:
            others = (table.advice(place) for table in self._tables)
            if advice.option.startswith("rows") or any(
                other is None or other.option != advice.option for other in others
            ):
                return Advice(advice.found, "An option would hold for the other files too, so correct this one", "")
        return advice or None

    def leaving_out(self, place: Place) -> str:
        return self._tables[0].leaving_out(place) if len(self._tables) == 1 else ""

    def _require_unchanged(self, number: int) -> None:
        if _stamp(self.paths[number]) != self._stamps[number]:
            name = self._tables[number].name
            raise DataError(f"{name} changed while it was being read. Run again once it is complete.")


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino
