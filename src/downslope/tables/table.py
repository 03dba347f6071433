"""A Table is any source of named columns, read in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl
from msgspec import field
from msgspec.structs import replace

from downslope.errors import ColumnError
from downslope.linalg.matrices import Array, Labels
from downslope.linalg.parts import Parts
from downslope.linalg.passes import Passes
from downslope.structs import Frozen, Mutable
from downslope.tables.names import find_columns
from downslope.tables.totals import RowText
from downslope.text import printable, row_name

if TYPE_CHECKING:
    from downslope.tables.files.temporal_formats import Unit

SAMPLE_ROWS = 1000  # that a column's type is first guessed from
BATCH_CELLS, BATCH_ROWS = 1 << 21, 1 << 18  # 16 MB, and enough batches for the threads


def key(name: str) -> str:
    """A column's name inside a batch. Polars would take `*` or `^a$` for a pattern."""
    return f":{name}"


class Place(str):
    """Where a row is, in words, and for asking its table about it."""

    file = ""
    line = 0  # in a text file or sheet
    row = 0  # its number within its file

    @classmethod
    def of_line(cls, file: str, line: int, row: int) -> Place:
        place = cls(f"{printable(file)}, line {line}")
        place.file, place.line, place.row = file, line, row
        return place


class Advice(NamedTuple):
    """On a line that is no row."""

    found: str
    purpose: str
    option: str  # as it is typed in Python

    def __str__(self) -> str:
        return f"{self.found} {self.purpose}, give {self.option}." if self.option else f"{self.found} {self.purpose}."


class Batch(Mutable):
    frame: pl.DataFrame  # the columns that were asked for, under their keys
    length: int
    start: int = 0  # the first row's number in the whole source
    file: str = ""
    lines: range | Array | None = None  # where the rows stand in a text file or sheet
    cells: pl.DataFrame | None = None  # every column, where those were read too
    file_start: int = 0  # the number of its file's first row
    labels: Labels | None = None  # these rows' pandas index
    sums: Mapping[str, float] = field(default_factory=dict)  # once it is clean, of each float column without a gap

    @cached_property
    def coded(self) -> dict[str, tuple[list[Any], Array]]:
        """Columns of labels, as `Inputs.labels` gives them. Each pass needs them."""
        return {}

    def head(self, count: int) -> Batch:
        lines, cells = (None if own is None else own[:count] for own in (self.lines, self.cells))
        return replace(self, frame=self.frame[:count], length=count, lines=lines, cells=cells)

    def place(self, position: int) -> Place:
        if self.lines is not None:
            return Place.of_line(self.file, int(self.lines[position]), self.start - self.file_start + position)
        label = self.start + position if self.labels is None else self.labels[position]
        return Place(
            f"Row {row_name(self.start + position, label)}" + f" (in {printable(self.file)})" * bool(self.file)
        )


class Request(Frozen):
    names: Sequence[str]
    # A text file may parse these as plain numbers. Each comes with its one mark for missing, or "" if it has none.
    floats: Mapping[str, str] = field(default_factory=dict)
    decimal: str = "."  # of those
    local: frozenset[str] = frozenset()  # their times are wanted as on the wall
    numbers: frozenset[str] = frozenset()  # their codes are wanted, where those have labels
    everything: bool = False  # fill in Batch.cells
    sample: bool = False  # small batches, of which only the first will be used


class Table(ABC):
    name = ""
    paths: tuple[str, ...] = ()
    columns: list[str]
    index_columns = 0  # how many of the last ones are a pandas index, and are used only where they are named
    typed = True  # False where everything is text as someone typed it
    in_memory = False
    remote = False  # its parts are reduced where they live
    quirks: tuple[str, ...] = ()  # what was unusual about the file
    decimal: str | None = None  # the mark that the table as a whole appears to use
    separator: str | None = None
    labels: Labels | None = None  # the rows' pandas index
    passes: Passes | None = None  # for a source that is read again at each pass
    header_line: int | None = None
    no_header = ""  # what to say of a file whose columns have no names
    blank_rows = 0
    temporary_directory: object = None  # keeps an extracted copy of the file alive
    rough_rows = 0  # about how many there are at the least, before they are read

    @abstractmethod
    def batches(self, request: Request) -> Iterator[Batch]: ...

    def parts(self, request: Request) -> Parts[Batch]:
        return Parts(lambda: self.batches(request), self.passes)

    def head(self, request: Request) -> tuple[Batch | None, bool]:
        """The first rows, and whether those are all."""
        first = list(islice((b for b in self.batches(replace(request, sample=True)) if b.length), 2))
        return first[0] if first else None, len(first) < 2

    def describe(self, numbers: Sequence[int]) -> Iterator[RowText]:
        """The rows with these numbers, which are in order. This may take a pass."""
        for batch in self.batches(Request([], everything=True)):
            assert batch.cells is not None
            for number in numbers:
                if 0 <= (position := number - batch.start) < batch.length:
                    place = batch.place(position)
                    cells = batch.cells.row(position)
                    yield RowText(number, place, cells, partial(self.leaving_out, place), self.add_quirk)
            if batch.start + batch.length > numbers[-1]:
                return

    def add_quirk(self, quirk: str) -> None:
        self.quirks = tuple(dict.fromkeys([*self.quirks, quirk]))

    def declared_levels(self, name: str) -> list[str] | None:
        """For a column whose type is categorical, its levels in their own order; [] if they have none."""
        return None

    def get_period_unit(self, name: str) -> Unit | None:
        """For a column of numbered periods, such as Stata's months since 1960."""
        return None

    def has_missing_na(self, name: str) -> bool:
        """Whether the rows read so far had NA among this column's labels, and it was read as missing."""
        return False

    def applies_missing(self, name: str) -> bool:
        """Whether the table has already compared `missing` with the column's stored values, before converting them."""
        return False

    def positions(self, names: Sequence[str]) -> list[int]:
        try:
            return find_columns(names, self.columns, printable(self.name) or "the table")
        except ColumnError:
            if self.no_header:
                raise ColumnError(self.no_header) from None
            raise

    def advice(self, place: Place) -> Advice | None:
        """If the line there is no row of the table."""
        return None

    def leaving_out(self, place: Place) -> str:
        """The option that leaves out the row there, if there is one."""
        return ""


def select(columns: Sequence[pl.Series], names: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame([column.alias(key(name)) for column, name in zip(columns, names)])


def batch_length(request: Request, width: int) -> int:
    return SAMPLE_ROWS if request.sample else max(SAMPLE_ROWS, min(BATCH_ROWS, BATCH_CELLS // (width + 1)))
