"""`read`, and the way from a path, glob or frame to a Table."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal

from msgspec import field

from downslope.errors import DataError
from downslope.structs import Frozen
from downslope.tables.dialect import Dialect
from downslope.tables.files.formats import File, ScratchDirectory
from downslope.tables.files.several import FileTable
from downslope.tables.forking import require_polars_workers
from downslope.tables.frames import frame_table
from downslope.tables.names import folded
from downslope.tables.table import Table
from downslope.text import printable, quoted

MOST_SKIPPED = 1_000_000
# What Spark, Dask and Excel leave beside the tables that they write.
_NOT_A_TABLE = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|~\$.*")


class Source(Frozen):
    """Where a table is and how to read it. Made by `read`; pass it wherever a table is wanted."""

    files: tuple[File, ...] = ()
    frame: Any = None  # where there are no files
    given: Dialect = field(default_factory=Dialect)
    remembered: Dialect = field(default_factory=Dialect)  # of a model's own file, for what is not given here
    spool: object = None  # keeps a copy of standard input alive

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(file.path for file in self.files)

    @property
    def missing(self) -> tuple[str | float, ...]:
        return (*self.given.missing, *self.remembered.missing)

    def open(self, names: Iterable[str], levels: Mapping[str, tuple[str, ...]] | None = None) -> Table:
        """`names` are columns that the table should have, which shows where its header is. `levels` are a model's."""
        require_polars_workers("Reading a table")
        if not self.files:
            self.given.refuse_all_but((), "a data frame")
            return frame_table(self.frame)
        return FileTable(self.files, frozenset(map(folded, names)), self.given, self.remembered, levels or {})


def read(
    path: Any,
    *,
    missing: Iterable[str | float] | str | float = (),
    na_labels: Iterable[str] | str = (),
    sheet: str | int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    header: int | Literal[False] | None = None,
    names: Iterable[str] | None = None,
    skip: Iterable[int] = (),
    rows: int | None = None,
) -> Source:
    """Say how a file is to be read. Its rows are read later, in chunks, by whatever uses it.

    Args:
        path: A CSV, TSV, JSON Lines, gzip, Parquet, Arrow, Excel, Stata, SPSS or SAS file; a glob or list of
            them; "-" for standard input; or a data frame.
        missing: More marks for a missing value. Numbers are compared as numbers.
        na_labels: The columns in which NA is a label, such as North America, and not a missing value.
        sheet: A workbook's sheet, by name or by position from 0.
        separator: The character between cells, where it should not be detected.
        decimal: "." or ",", where the numbers could be read either way.
        date_format: A strftime pattern such as "%d/%m/%Y", where day and month could be either way round.
        encoding: The text's encoding; by default UTF-8, or for a model's new rows that of its own file.
        header: The header's line number, from 1; or False if there is none. By default it is found.
        names: A name for each column, in order, in place of any header's. One more takes remarks after the last.
        skip: The numbers of lines to leave out, such as [2] for a row of units.
        rows: The most rows to read.
    """
    marks = (missing,) if isinstance(missing, str) or not isinstance(missing, Iterable) else tuple(missing)
    if not all(isinstance(mark, str | Real) for mark in marks):
        raise DataError(f"missing must be a list of numbers and strings; got {missing!r}.")
    na_columns = (na_labels,) if isinstance(na_labels, str) or not isinstance(na_labels, Iterable) else tuple(na_labels)
    if not all(isinstance(name, str) for name in na_columns):
        raise DataError(f"na_labels must be a list of column names; got {na_labels!r}.")
    if na_columns and "NA" in marks:
        raise DataError('na_labels contradicts missing=["NA"], which applies to every column. Give only one.')
    separator = "\t" if separator in ("\\t", "tab") else separator
    lines: dict[str, Any] = {
        "header": header,
        "names": None if names is None else _names(names),
        "skip": _skip(skip),
        "rows": rows,
    }
    given = Dialect(marks, sheet, separator, decimal, date_format, encoding=encoding, na_labels=na_columns, **lines)
    if isinstance(path, list | tuple) and path and all(isinstance(each, str | os.PathLike) for each in path):
        return Source(_files(path), given=given)
    if not isinstance(path, str | os.PathLike):
        return Source(frame=path, given=given)
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
        return _spooled(os.fspath(path), given)
    return Source(_files([path]), given=given)


def _names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
    if not (names and all(isinstance(name, str) for name in names)):
        raise DataError(f"names must be a list of texts, one for each column; got {quoted(given)}.")
    return tuple(name.strip() for name in names)


def _skip(given: Any) -> frozenset[int]:
    numbers = list(islice(given, MOST_SKIPPED + 1)) if isinstance(given, Iterable) else [None] * (given is not None)
    if len(numbers) > MOST_SKIPPED:
        raise DataError(f"skip takes at most {MOST_SKIPPED:,} lines. To end early, use rows.")
    if not all(isinstance(number, Integral) and not isinstance(number, bool) and int(number) > 0 for number in numbers):
        raise DataError(
            f"skip must be a list of line numbers, counted from 1, such as [2] or range(1, 4); got {quoted(given)}."
        )
    return frozenset(map(int, numbers))  # type: ignore[arg-type]


def as_source(table: object) -> Source:
    return table if isinstance(table, Source) else read(table)


def _spooled(path: str, given: Dialect) -> Source:
    """A pipe can be read only once, and a fit reads its rows again."""
    spool = ScratchDirectory()
    copy = os.path.join(spool.name, "table")
    with (
        open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as stream,
        open(copy, "wb") as file,
    ):
        shutil.copyfileobj(stream, file)
    return Source((File(copy, "standard input" if path == "-" else path),), given=given, spool=spool)


def _files(patterns: Iterable[str | os.PathLike[str]]) -> tuple[File, ...]:
    """Each file once, however many patterns or links lead to it."""
    found: dict[str, str] = {}
    for pattern in patterns:
        for path in _matches(os.path.expanduser(pattern)):
            found.setdefault(os.path.realpath(path), path)
    shown = os.path.basename if len(found) == 1 else str
    return tuple(File(os.path.abspath(path), printable(shown(path))) for path in found.values())


def _matches(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        raise DataError(
            f"{pattern} is a folder. Name a file, or several with a glob: {os.path.join(pattern, '**', '*')}"
        )
    if os.path.exists(pattern):
        return [pattern]
    paths = glob.glob(pattern, recursive=True)
    paths = [path for path in paths if os.path.isfile(path) and not _NOT_A_TABLE.fullmatch(os.path.basename(path))]
    if not paths:
        raise DataError(f"There is no file {printable(pattern)}. Check the name and the working folder.")
    return sorted(
        paths, key=lambda path: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]
    )
