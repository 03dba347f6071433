"""Lagged columns: another column's values from other rows of the same unit, whatever batches those rows came in."""

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.tables.cleaning import LAST_EXACT_INTEGER
from downslope.tables.detection import Want, spelt
from downslope.tables.panel_index import PanelIndex, combine_codes, encode_integers, number_within_units
from downslope.tables.table import Batch, key
from downslope.text import listed, quoted

MAX_KEPT_BYTES = 128 << 20

QUARTER = re.compile(r"(\d{4})[- ]?[Qq]([1-4])")


class PanelKeys(NamedTuple):
    by: tuple[str, ...]  # the columns that identify a unit
    time: str | None  # None to count rows

    @property
    def columns(self) -> list[str]:
        return [*self.by, *filter(None, [self.time])]


class Lagged(str):
    """The name of such a column, which also says how it is made."""

    of: str  # a column, perhaps lagged itself
    offset: int  # periods or rows back; negative for a lead
    keys: PanelKeys


def lagged(name: str, offset: int, keys: PanelKeys) -> Lagged:
    # With time=, two steps need the period between them, so they do not add up to one.
    if isinstance(name, Lagged) and name.keys == keys and keys.time is None and offset * name.offset > 0:
        return lagged(name.of, offset + name.offset, keys)
    arguments = [name if isinstance(name, Lagged) else spelt(name)]
    arguments += [str(abs(offset))] if abs(offset) > 1 else []
    arguments += [f"by={' ** '.join(map(spelt, keys.by))}"] if keys.by else []
    arguments += [f"time={spelt(keys.time)}"] if keys.time else []
    made = Lagged(f"{'lag' if offset > 0 else 'lead'}({', '.join(arguments)})")
    made.of, made.offset, made.keys = name, offset, keys
    return made


def steps_to(name: str) -> list[Lagged]:
    """The lagged columns that it takes to make this one, itself last."""
    return [*steps_to(name.of), name] if isinstance(name, Lagged) else []


def origin_of(name: str) -> str:
    """The table's own column that its values come from."""
    return origin_of(name.of) if isinstance(name, Lagged) else name


def columns_read(name: str) -> list[str]:
    return [origin_of(name), *(column for step in steps_to(name) for column in step.keys.columns)]


def own_wants(wants: Mapping[str, Want]) -> dict[str, Want]:
    """What the table's own columns must be, for these to be made."""
    strictness, found = ("empty", *get_args(Want)).index, dict[str, Want]()
    for name, own_want in wants.items():
        uses: list[tuple[str, Want]] = [(origin_of(name), own_want)]
        uses += [(column, "label") for column in columns_read(name)[1:]]
        for column, want in uses:
            found[column] = max(want, found.get(column, want), key=strictness)
    return found


def build_panel_index(
    keys: PanelKeys, units: Array, times: Array | None, get_cell: Callable[[str, int], Any]
) -> PanelIndex:
    """`times` are datetimes or numbers, with NaT, NaN or a mask for missing. `get_cell(column, row)` is for errors."""
    if times is None or keys.time is None:
        return PanelIndex(units, number_within_units(units))
    is_date, is_missing = times.dtype.kind == "M", np.ma.getmaskarray(times) | np.isnan(np.ma.getdata(times))
    present = np.ma.getdata(times)[~is_missing]
    if present.dtype.kind == "f" and len(
        invalid := present[(present != np.rint(present)) | (abs(present) > LAST_EXACT_INTEGER)]
    ):
        raise _build_time_error(keys.time, invalid[0])
    periods = np.zeros(len(units), np.int64)
    values, periods[~is_missing] = encode_integers(present.astype(np.int64, copy=False))
    index = PanelIndex(np.where(is_missing, -1, units), periods, None if is_date else values)
    if (row := index.find_duplicate_row()) is not None:
        cells = listed([f"{column} = {format_cell(get_cell(column, row))}" for column in keys.columns])
        remedy = "add the column that tells them apart to by=, as in by=a^b" if keys.by else "name the unit with by="
        raise DataError(
            f"Several rows have {cells}, so a lag with time={spelt(keys.time)} is ambiguous. Remove the duplicates, "
            f"or {remedy}."
        )
    return index


def parse_periods(name: str, labels: Iterable[Any], codes: Array) -> Array:
    """Convert a time column of text, such as a pandas Categorical of years or a Period of quarters, to numbers."""
    periods = []
    for label in labels:
        try:
            periods.append(_parse_period(label))
        except ValueError:
            raise _build_time_error(name, label) from None
    return np.array([*periods, np.nan])[codes]


def _parse_period(label: str) -> float:
    if quarter := QUARTER.fullmatch(label):
        return 4 * int(quarter[1]) + int(quarter[2])
    if week := re.fullmatch(r"(\d{4}-\d\d-\d\d)/(\d{4}-\d\d-\d\d)", label):  # as pandas writes a weekly Period
        first_day, last_day = (datetime.date.fromisoformat(day).toordinal() for day in week.groups())
        if last_day - first_day == 6:
            return first_day // 7
    return float(label)


def _build_time_error(name: str, cell: object) -> DataError:
    return DataError(
        f"time={spelt(name)} must hold integers or dates, but it has {format_cell(cell)}. Number the periods with "
        "consecutive integers, or convert them to dates."
    )


def format_cell(cell: object) -> str:
    return quoted(cell) if isinstance(cell, str) else str(cell).removesuffix(".0").removesuffix(" 00:00:00")


def encode_column(column: pl.Series) -> tuple[pl.Series, Array]:
    """Return a clean column's distinct values, sorted unless they are text, and each row's index; -1 for missing."""
    present = (column := _comparable(column)).drop_nulls()
    if present.dtype == pl.String:
        values = present.unique(maintain_order=True)
        found = present.cast(pl.Enum(values)).to_physical().to_numpy()
    elif present.dtype.is_integer() and present.dtype not in (pl.UInt64, pl.Int128, pl.UInt128):
        integers, found = encode_integers(present.cast(pl.Int64).to_numpy())
        values = pl.Series(integers)
    else:
        values, found = present.unique().sort(), present.rank("dense").to_numpy() - 1
    codes = np.full(len(column), -1)
    codes[column.is_not_null().to_numpy() if column.has_nulls() else slice(None)] = found
    return values, codes


def collect_columns(batches: Iterable[Batch], names: Iterable[str]) -> dict[str, pl.Series]:
    """Return the whole of these clean columns."""
    names = list(dict.fromkeys(names))
    frames = [pl.DataFrame([_comparable(batch.frame[key(name)]) for name in names]) for batch in batches]
    if not frames:
        return {name: pl.Series(dtype=pl.Int64) for name in names}
    return dict(zip(names, pl.concat(frames, how="vertical_relaxed", rechunk=True)))


def add_lags(
    clean: Parts[Batch], lags: Sequence[Lagged], read_times: Callable[[str], pl.Series | None]
) -> Parts[Batch]:
    """`read_times(column)` may give a time column to use in place of the batches' own."""
    if by_row_order := [lag for lag in lags if lag.keys.time is None]:
        clean.require_fixed_order(by_row_order[0])
    can_stream = all(lag.keys.time is None and lag.offset > 0 for lag in lags)
    if can_stream and (
        clean.passes is not None or not any(lag.keys.by for lag in lags)
    ):  # in memory, an index is faster
        return Parts(partial(_stream_lags, clean, lags), clean.passes)
    return Parts(_IndexedLags(clean, lags, read_times), clean.passes)


class _IndexedLags:
    """Leads and lags by time can come from any batch, so the first pass computes them for all rows and keeps them."""

    def __init__(
        self, clean: Parts[Batch], lags: Sequence[Lagged], read_times: Callable[[str], pl.Series | None]
    ) -> None:
        self._batches: Iterable[Batch] = clean
        self._passes, self._lags, self._read_times = clean.passes, lags, read_times
        self._columns: pl.DataFrame | None = None

    def __call__(self) -> Iterator[Batch]:
        if self._columns is None:
            names = [name for lag in self._lags for name in columns_read(lag)]
            self._columns = self._compute_columns(collect_columns(self._read_and_keep(), names))
        start = 0
        for batch in self._batches:
            yield replace(batch, frame=batch.frame.hstack(self._columns.slice(start, batch.length)))
            start += batch.length

    def _read_and_keep(self) -> Iterator[Batch]:
        """Keep the batches for later passes, unless they are large and the source repeats their order."""
        kept: list[Batch] | None = []
        size = 0.0
        for batch in self._batches:
            size += batch.frame.estimated_size() + (0 if batch.cells is None else batch.cells.estimated_size())
            if kept is not None and size > MAX_KEPT_BYTES and self._passes and self._passes.has_fixed_order():
                self._passes.require_fixed_order(self._lags[0])
                kept = None
            if kept is not None:
                kept.append(batch)
            yield batch
        self._batches = self._batches if kept is None else kept

    def _compute_columns(self, columns: dict[str, pl.Series]) -> pl.DataFrame:
        indexes = {keys: self._build_index(keys, columns) for keys in dict.fromkeys(lag.keys for lag in self._lags)}
        for lag in self._lags:
            sources = pl.Series(indexes[lag.keys].find_source_rows(lag.offset))
            columns[lag] = columns[lag.of].gather(sources.cast(pl.get_index_type(), strict=False))  # -1 becomes null
        return pl.DataFrame([columns[lag].alias(key(lag)) for lag in self._lags])

    def _build_index(self, keys: PanelKeys, columns: Mapping[str, pl.Series]) -> PanelIndex:
        row_count = len(next(iter(columns.values())))
        units, times = combine_codes([encode_column(columns[name])[1] for name in keys.by], row_count), None
        if keys.time:
            instants = self._read_times(keys.time)
            times = _convert_times(keys.time, columns[keys.time] if instants is None else instants)
        return build_panel_index(keys, units, times, lambda name, row: columns[name][row])


def _convert_times(name: str, column: pl.Series) -> Array:
    if column.dtype == pl.String:
        return parse_periods(name, *encode_column(column))
    if column.dtype.is_temporal() or column.dtype.is_float():
        return column.to_numpy()
    if (integers := column.cast(pl.Int64, strict=False)).null_count() > column.null_count():
        return column.cast(pl.Float64).to_numpy()  # too large, which is reported
    return np.ma.array(integers.fill_null(0).to_numpy(), mask=integers.is_null().to_numpy())


def _stream_lags(batches: Iterable[Batch], lags: Sequence[Lagged]) -> Iterator[Batch]:
    """Only the last few values of each unit are kept from one batch to the next."""
    earlier: dict[str, pl.DataFrame] = {}
    for batch in batches:
        frame = batch.frame
        for lag in lags:
            rows = pl.DataFrame({"value": _comparable(frame[key(lag.of)])})
            rows = rows.with_columns(_comparable(frame[key(name)]).alias(str(k)) for k, name in enumerate(lag.keys.by))
            values, earlier[lag] = _shift_rows(rows, earlier.get(lag, rows.clear()), lag.offset)
            frame = frame.with_columns(values.alias(key(lag)))
        yield replace(batch, frame=frame)


def _comparable(column: pl.Series) -> pl.Series:
    """With that of any other batch: each has an Enum of its own."""
    if isinstance(column.dtype, pl.Enum):
        return column.cast(pl.String)
    return column.fill_nan(None) if column.dtype.is_float() else column


def _shift_rows(rows: pl.DataFrame, earlier: pl.DataFrame, count: int) -> tuple[pl.Series, pl.DataFrame]:
    """Return the lagged values, and the rows that later ones will need. The columns after `value` are the unit."""
    both, unit = pl.concat([earlier, rows], how="vertical_relaxed"), rows.columns[1:]
    if not unit:
        return both["value"].shift(count)[len(earlier) :], both.tail(count)
    earlier, rows = both[: len(earlier)], both[len(earlier) :]
    # This may keep a unit that is not in `rows`, which costs time but changes no value.
    is_active = pl.all_horizontal(pl.col(name).is_in(rows[name].implode()).fill_null(False) for name in unit)
    both = pl.concat([earlier.filter(is_active), rows])
    before = pl.when(pl.all_horizontal(pl.col(unit).is_not_null())).then(pl.col("value").shift(count).over(unit))
    last = both.drop_nulls(unit).group_by(unit).tail(count).select(both.columns)
    return both.select(before).to_series()[len(both) - len(rows) :], pl.concat([earlier.filter(~is_active), last])
