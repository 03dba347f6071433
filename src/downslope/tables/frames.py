"""Tables from data frames: Polars (eager or lazy), pandas, Arrow and Dask; and from dicts of columns."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array, Labels
from downslope.linalg.parts import Parts
from downslope.linalg.passes import Mark, Passes, mark_of
from downslope.linalg.rows import NoRowsError
from downslope.progress import Progress
from downslope.tables.columns import Column, column_of, declared_levels
from downslope.tables.libraries import evaluated, library_of, row_labels
from downslope.tables.names import folded
from downslope.tables.query_order import find_order_hazard
from downslope.tables.records import names_in, records_of
from downslope.tables.table import Batch, Request, Table, batch_length, select
from downslope.tables.totals import RowText
from downslope.text import quoted

if TYPE_CHECKING:
    from downslope.tables.dask_parts import Partition

LONGER = 4  # times a file's batch, in a long frame: they are only views, and each takes a millisecond of Python
SHORTER = 3  # times a batch: the least group of a file's rows that is one by itself
_UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


def frame_table(frame: Any) -> Table:
    library = library_of(frame)
    if isinstance(frame, pl.LazyFrame):
        return QueryTable(frame)
    if library == "dask" and hasattr(frame, "columns"):
        return DaskTable(frame)
    if library == "pandas" and hasattr(frame, "columns"):
        return _pandas_table(frame)
    if type(frame) is list and not frame:
        raise NoRowsError("The list of records is empty.")
    if records := records_of(frame):
        return _dict_table({str(name): [record.get(name) for record in records] for name in names_in(records)})
    if isinstance(frame, Mapping):
        return _dict_table({str(name): evaluated(values) for name, values in frame.items()})
    if library == "pyarrow" and hasattr(frame, "column_names"):
        return MemoryTable(frame.column_names, len(frame), frame.column)
    if isinstance(frame, pl.DataFrame) or (hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "schema")):
        return polars_table(frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(frame))
    raise DataError(
        "A formula needs a table with named columns: a path, ds.read(...), a data frame, a dict of columns or records; "
        f"got {type(frame).__name__}."
    )


class MemoryTable(Table):
    """Only the columns that are asked for are converted."""

    in_memory = True
    lines: Array | None = None  # where the rows stand in a sheet

    def __init__(
        self, columns: list[str], length: int, values_at: Callable[[int], Any], labels: Labels | None = None
    ) -> None:
        self.columns, self.length, self._values_at, self.labels = columns, length, values_at, labels
        self._converted: dict[tuple[int, bool], Column] = {}
        self._frames: dict[tuple[object, ...], pl.DataFrame] = {}

    def _column(self, position: int, *, local: bool = False) -> Column:
        if (position, local) not in self._converted:
            name = f"Column {quoted(self.columns[position])}"
            self._converted[position, local] = column_of(self._values_at(position), name, local=local)
        return self._converted[position, local]

    def frame(self, request: Request) -> pl.DataFrame:
        if (wanted := (*request.names, request.local)) not in self._frames:
            places = zip(self.positions(request.names), request.names)
            columns = [self._column(k, local=name in request.local).values for k, name in places]
            self._frames[wanted] = select(columns, request.names)
        return self._frames[wanted]

    def batches(self, request: Request) -> Iterator[Batch]:
        frame, cells = self.frame(request), None
        if request.everything:
            cells = pl.DataFrame([self._column(k).values.alias(str(k)) for k in range(len(self.columns))])
        step = batch_length(request, len(request.names))
        step *= 1 if request.sample else min(LONGER, max(1, self.length // (2 * LONGER * step)))
        for start in range(0, self.length, step):
            rows = slice(start, start + step)
            batch = Batch(frame[rows], min(step, self.length - start), start, self.name)
            batch.lines = None if self.lines is None else self.lines[rows]
            batch.cells = None if cells is None else cells[rows]
            batch.labels = None if self.labels is None else self.labels[rows]
            yield batch

    def describe(self, numbers: Sequence[int]) -> Iterator[RowText]:
        whole = Batch(pl.DataFrame(), self.length, 0, self.name, self.lines, labels=self.labels)
        columns = [getattr(values, "iloc", values) for values in map(self._values_at, range(len(self.columns)))]
        columns += [] if self.labels is None else [self.labels]
        for number in numbers:
            yield RowText(number, whole.place(number), [column[number] for column in columns], add_quirk=self.add_quirk)

    def declared_levels(self, name: str) -> list[str] | None:
        return self._column(self.positions([name])[0]).levels


def polars_table(frame: pl.DataFrame) -> MemoryTable:
    return MemoryTable(frame.columns, frame.height, frame.to_series)


def _pandas_table(frame: Any) -> MemoryTable:
    names, is_unique = frame.columns.tolist(), frame.columns.is_unique
    width, levels = len(names), _index_levels(frame)

    def column(position: int) -> Any:
        if position >= width:
            values = frame.index.get_level_values(list(levels.values())[position - width])
            return values.to_timestamp() if hasattr(values, "to_timestamp") else values
        return frame[names[position]] if is_unique else frame.iloc[:, position]  # by name is twice as quick

    table = MemoryTable([*map(str, names), *levels], len(frame), column, frame.index)
    table.index_columns = len(levels)
    return table


def _index_levels(frame: Any) -> dict[str, int]:
    """Those with a name that no column has. Dates without a name go by "index"."""
    names = ["index"] if frame.index.names == [None] and hasattr(frame.index, "year") else frame.index.names
    named = {str(name): level for level, name in enumerate(names) if name is not None}
    taken = {folded(str(column)) for column in frame.columns} if named else set()
    return {name: level for name, level in named.items() if folded(name) not in taken}


def _dict_table(columns: dict[str, Any]) -> MemoryTable:
    labels = row_labels(columns)
    for name, values in columns.items():
        if (
            isinstance(values, str | bytes | set | Mapping)
            or not hasattr(values, "__len__")
            or not getattr(values, "ndim", 1)
        ):
            raise DataError(f"Column {quoted(name)} must be one column of real numbers, dates or text, such as a list.")
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise DataError("The table's columns differ in length.")
    return MemoryTable(list(columns), max(lengths, default=0), list(columns.values()).__getitem__, labels)


class LazyTable(Table):
    """A scan of a Parquet or Arrow file."""

    def __init__(self, frame: pl.LazyFrame, name: str = "") -> None:
        self._frame, self.name = frame, name
        try:
            self._schema = frame.collect_schema()
        except _UNREADABLE as error:
            raise self._unreadable(error) from error
        self.columns = self._schema.names()

    def batches(self, request: Request) -> Iterator[Batch]:
        positions = self.positions(request.names)
        wanted = list(range(len(self.columns))) if request.everything else sorted({*positions} or {0})
        query, step, start = self._frame.select(pl.nth(wanted)), batch_length(request, len(wanted)), 0
        try:
            if request.sample:
                frames: Iterator[pl.DataFrame] = query.head(step + 1).collect().iter_slices(step)
            else:
                frames = self._frames(query, step)
            with Progress(f"Reading {self.name}") as progress:
                for frame in frames:
                    used = select([frame.to_series(wanted.index(k)) for k in positions], request.names)
                    yield Batch(used, frame.height, start, self.name, None, frame if request.everything else None)
                    start += frame.height
                    if progress.due():
                        progress.show(None, f"{start:,} rows")
        except _UNREADABLE as error:
            raise self._unreadable(error) from error

    def _frames(self, query: pl.LazyFrame, most: int) -> Iterator[pl.DataFrame]:
        """They end where the file's own groups of rows do, if those are long, since joining two takes a copy."""
        waiting, count = [], 0
        for frame in query.collect_batches(lazy=True):
            waiting.append(frame)
            if (count := count + len(frame)) >= most // SHORTER:
                yield from pl.concat(waiting).iter_slices(math.ceil(count / math.ceil(count / most)))
                waiting, count = [], 0
        if count:
            yield pl.concat(waiting)

    def declared_levels(self, name: str) -> list[str] | None:
        return declared_levels(self._schema.dtypes()[self.positions([name])[0]])

    def _unreadable(self, error: BaseException) -> DataError:
        return DataError(f"Cannot read {self.name or 'the LazyFrame'}: {str(error).strip().splitlines()[0][:200]}")


class QueryTable(LazyTable):
    """Any LazyFrame. Each pass runs it again, and may get other rows or another order."""

    passes: Passes

    def __init__(self, frame: pl.LazyFrame) -> None:
        super().__init__(frame)
        self.passes = Passes("The LazyFrame", partial(find_order_hazard, frame))

    def _frames(self, query: pl.LazyFrame, most: int) -> Iterator[pl.DataFrame]:
        """Of one length, since a query's own pieces can depend on timing."""
        return query.collect_batches(chunk_size=most, lazy=True)

    def batches(self, request: Request) -> Iterator[Batch]:
        total = Mark()
        for batch in super().batches(request):
            total += _compute_mark(batch.frame, batch.start) if batch.frame.width else Mark(batch.length)
            yield batch
        if not request.sample:
            self.passes.record(total)


def _compute_mark(frame: pl.DataFrame, start: int) -> Mark:
    columns = {}
    for column in frame:
        if column.dtype.is_float():
            columns[column.name] = column.to_numpy()
        elif not (column.dtype.is_nested() or column.dtype in (pl.Object, pl.Null)):
            columns[column.name] = (
                (column.cast(pl.String) if column.dtype == pl.Categorical else column).hash().to_numpy()
            )
    return mark_of(columns, frame.height, start)


class DaskTable(Table):
    remote = True

    def __init__(self, frame: Any) -> None:
        levels = _index_levels(frame._meta)
        self.columns, self.index_columns, self._frame = [*map(str, frame.columns), *levels], len(levels), frame
        self._partitions: dict[tuple[str, ...], Parts[Partition]] = {}

    def parts(self, request: Request) -> Parts[Batch]:
        return self._cut(request).map(partial(_partition_batch, request=request))

    def batches(self, request: Request) -> Iterator[Batch]:
        return iter(self.parts(request))

    def head(self, request: Request) -> tuple[Batch | None, bool]:
        return next((batch for batch in self.batches(replace(request, sample=True)) if batch.length), None), False

    def describe(self, numbers: Sequence[int]) -> Iterator[RowText]:
        from downslope.tables.dask_parts import aligned_parts

        parts = aligned_parts({"table": self._frame})[0]
        rows = parts.reduce(partial(_describe_partition, numbers=numbers), operator.add)
        return (row._replace(add_quirk=self.add_quirk) for row in rows)

    def _cut(self, request: Request) -> Parts[Partition]:
        from downslope.tables.dask_parts import aligned_parts

        names = tuple(request.names)
        if names not in self._partitions:
            own = self._frame.columns  # the index comes with any of them
            labels = [own[position] for position in self.positions(names) if position < len(own)] or [own[0]]
            self._partitions[names] = aligned_parts({"table": self._frame[list(dict.fromkeys(labels))]})[0]
        return self._partitions[names]

    def declared_levels(self, name: str) -> list[str] | None:
        if (position := self.positions([name])[0]) >= len(self._frame.columns):
            return None
        column = self._frame[self._frame.columns[position]]
        levels = column_of(column._meta, name).levels
        return [] if column.dtype.name == "category" and not column.cat.known else levels


def _describe_partition(partition: Partition, numbers: Sequence[int]) -> list[RowText]:
    table, start = _pandas_table(partition.pieces[0]), partition.start
    own = [number - start for number in numbers if 0 <= number - start < table.length]
    return [RowText(start + row.number, f"Row {start + row.number}", row.cells) for row in table.describe(own)]


def _partition_batch(partition: Partition, request: Request) -> Batch:
    (frame,) = partition.pieces
    table = _pandas_table(frame.iloc[: batch_length(request, 0)] if request.sample else frame)
    return Batch(table.frame(request), table.length, partition.start, file_start=partition.start, labels=table.labels)
