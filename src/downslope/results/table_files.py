"""A table of results into a CSV or Parquet file, or onto standard output, a frame at a time."""

import gzip
import io
import math
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec
import polars as pl

from downslope.errors import DataError
from downslope.linalg.threads import thread_map
from downslope.output import atomic
from downslope.tables.cleaning import all_start_from
from downslope.text import printable

FRAME_ROWS = 1 << 16
GZIP_LEVEL = 1  # a tenth larger than by the usual 6, and several times as quick
_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
_FORMULA_START = r"^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r]"
_NUMBER = r"^\s*[-+]([0-9.,' ]*[0-9]([eE][-+]?[0-9]+)?)?\s*$"


def separator_of(output: Path | None) -> str | None:
    """None for Parquet."""
    name = "" if output is None else output.name.lower()
    if name.endswith(".parquet"):
        return None
    if (suffix := Path(name.removesuffix(".gz")).suffix) not in _SEPARATORS:
        raise DataError(f"Cannot write {output}: the output must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    return _SEPARATORS[suffix]


def write_table(table: pl.DataFrame, output: Path | None) -> None:
    write_frames(table.columns, table.iter_slices(FRAME_ROWS), output)


def write_frames(
    names: list[str], frames: Iterable[pl.DataFrame], output: Path | None, harmless: Collection[int] = ()
) -> None:
    """`harmless` are the positions of columns of text whose every cell is known to be a number."""
    separator = separator_of(output)
    if output is None:
        _write_text(names, frames, sys.stdout.buffer, ",", harmless, zipped=False)
        return
    with atomic(output) as draft:
        if separator is None:
            _write_parquet(names, frames, draft)
            return
        with draft.open("wb") as file:
            _write_text(names, frames, file, separator, harmless, zipped=output.suffix.lower() == ".gz")


def _write_text(
    names: list[str],
    frames: Iterable[pl.DataFrame],
    file: IO[bytes],
    separator: str,
    harmless: Collection[int],
    *,
    zipped: bool,
) -> None:
    terminal = file.isatty()

    def as_csv(frame: pl.DataFrame, harmless: Collection[int] = () if terminal else harmless) -> bytes:
        safe = [column if k in harmless else _as_safe_text(column, terminal=terminal) for k, column in enumerate(frame)]
        text = io.BytesIO()
        try:
            pl.DataFrame(safe).write_csv(text, separator=separator, include_header=False)
        except pl.exceptions.PolarsError as error:
            raise DataError(f"A column cannot be written as text ({error}). Write to a .parquet file.") from None
        return (
            gzip.compress(text.getbuffer(), GZIP_LEVEL, mtime=0) if zipped else text.getvalue()
        )  # members may be joined

    file.write(as_csv(pl.DataFrame({str(k): [name or None] for k, name in enumerate(names)}).cast(pl.String), ()))
    file.writelines(thread_map(as_csv, frames))


def _convert_for_text(column: pl.Series) -> pl.Series:
    """Convert the types that CSV lacks: a duration to days, bytes to hexadecimal, and nested values to JSON."""
    if column.dtype == pl.Duration:
        return column.dt.total_days(fractional=True)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if isinstance(column.dtype, pl.BaseExtension):
        return _convert_for_text(column.ext.storage())
    if column.dtype.is_nested():
        cells = [None if cell is None else _encode_json(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    return column


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def _as_safe_text(column: pl.Series, *, terminal: bool) -> pl.Series:
    """An apostrophe stops a spreadsheet from running a cell as a formula."""
    column = _convert_for_text(column)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    column = column.cast(pl.String)
    if terminal:
        column = pl.Series(column.name, [cell and printable(cell) for cell in column], pl.String)
    if all_start_from(column, "A"):
        return column
    numbers = column.cast(pl.Float64, strict=False)  # far quicker than a pattern; -inf is a formula, though
    if numbers.null_count() == column.null_count() and math.isfinite(numbers.sum()):
        return column
    risky = (column.str.contains(_FORMULA_START) & ~column.str.contains(_NUMBER)).fill_null(False)
    return ("'" + column).zip_with(risky, column).alias(column.name) if risky.any() else column


def _write_parquet(names: list[str], frames: Iterable[pl.DataFrame], path: Path) -> None:
    names = [name if names.count(name) == 1 else f"{name}_{k}" for k, name in enumerate(names)]
    remaining = iter(frames)
    first = next(remaining, pl.DataFrame(schema=dict.fromkeys(names, pl.String)))
    schema = pl.Schema(zip(names, first.dtypes))

    def alike(*_: object) -> Iterator[pl.DataFrame]:
        for frame in chain([first], remaining):
            yield pl.DataFrame([column.cast(dtype).alias(name) for column, (name, dtype) in zip(frame, schema.items())])

    try:
        pl.io.plugins.register_io_source(alike, schema=schema).sink_parquet(path)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Cannot write Parquet: {str(error).splitlines()[0]}") from error
