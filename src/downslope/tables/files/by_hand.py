"""What text files and sheets share: a layout, and lines that may be no rows."""

from abc import abstractmethod
from collections.abc import Iterator

import polars as pl

from downslope.errors import DataError
from downslope.tables.dialect import Dialect
from downslope.tables.files.layout import VALUE, Layout, Line, decimal_mark, look_of
from downslope.tables.files.odd_rows import advice_on
from downslope.tables.files.summary_rows import without_summaries
from downslope.tables.table import Advice, Batch, Place, Request, Table
from downslope.text import counted

BEFORE, AFTER = 30, 60  # lines around an odd one that show what it is


class TypedByHand(Table):
    typed = False

    def __init__(self, name: str, layout: Layout, wanted: frozenset[str], given: Dialect) -> None:
        self.name, self.columns, self._layout, self._wanted, self._given = (
            name,
            layout.names(name),
            layout,
            wanted,
            given,
        )
        self.header_line = layout.header and layout.header.number
        self.decimal = decimal_mark([line.cells for line in layout.body[: given.rows]])
        if layout.above:
            count, what = (layout.start, "rows") if layout.header is None else (layout.header.number - 1, "header")
            self.quirks = (f"{counted(count, 'line')} above the {what} skipped",)
        if layout.header is None and given.names is None:
            comments = ", and any names in its comments do not match them one to one" * any(
                line.is_comment for line in layout.above
            )
            self.no_header = (
                f"{name} has no header: its rows begin on line {layout.start + 1}{comments}. Give header=False and "
                f"names=[...], with a name for each of its {layout.width} columns, in order."
            )

    @abstractmethod
    def _lines(self, first: int, last: int) -> list[Line]:
        """Those between these numbers, without the skipped ones."""

    @abstractmethod
    def _lines_with(self, word: str) -> Iterator[Line]:
        """At least those below the header that hold it, in any case. This takes a pass."""

    @abstractmethod
    def _batches(self, request: Request) -> Iterator[Batch]: ...

    def batches(self, request: Request) -> Iterator[Batch]:
        if len(request.names) < 2 or any(look_of(name) != VALUE for name in request.names):
            return self._batches(request)
        return map(self._without_header, self._batches(request))

    def _without_header(self, batch: Batch) -> Batch:
        """Where the names in use are numbers, such as years, a second header would pass for a row."""
        same = [
            pl.col(name).cast(pl.Float64, strict=False) == pl.lit(name[1:]).cast(pl.Float64, strict=False)
            for name in batch.frame.columns
        ]
        for position in batch.frame.select(pl.all_horizontal(same).arg_true()).to_series().head(3):
            if advice := self.advice(place := batch.place(position)):
                raise DataError(f"{place}: {advice}")
        return batch

    def advice(self, place: Place) -> Advice | None:
        return advice_on(place, self._around(place), self._layout, self._given, self._wanted, self._lines_with)

    def leaving_out(self, place: Place) -> str:
        return without_summaries(place, self._around(place), self._given, self._lines_with)

    def _around(self, place: Place) -> list[Line]:
        return self._lines(max(place.line - BEFORE, self._layout.start + 1), place.line + AFTER)
