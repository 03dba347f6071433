"""Labels that may be millions, as clusters and absorbed levels are: gathered over a pass, and then numbered."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from downslope.errors import DataError
from downslope.linalg.matrices import SPARSE_NUMBERS, Array, long_stretches
from downslope.structs import Frozen
from downslope.tables.cleaning import distinct, require_exact

NEAR = 1 << 16  # whole numbers within such a range take a table however few they are
MOST_SEEDS = 8  # different labels all but never share a hash under even one
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _plain(column: pl.Series) -> pl.Series:
    """A clean column without gaps, in one type for each kind of label."""
    if column.dtype.is_float():
        require_exact(values := column.to_numpy())
        whole = values.astype(np.int64)
        return pl.Series(whole) if (whole == values).all() else column.cast(pl.Float64)
    if column.dtype.is_integer() and column.dtype != pl.Int64:
        narrow = column.cast(pl.Int64, strict=False)
        return column.cast(pl.Int128) if narrow.has_nulls() else narrow
    if column.dtype.is_temporal():
        labels, codes = distinct(column)
        return labels.gather(codes)
    return column.cast(pl.String) if column.dtype == pl.Enum else column


def _coded(columns: list[pl.Series]) -> tuple[pl.DataFrame, Array | None]:
    """Plain labels, and each row's position among them where that is known without a search."""
    if len(columns) == 1 and (columns[0].dtype == pl.Enum or columns[0].dtype.is_temporal()):
        labels, codes = distinct(columns[0])
        return labels.to_frame("0"), codes
    return pl.DataFrame([_plain(column).alias(str(k)) for k, column in enumerate(columns)]), None


def _stretches(columns: list[pl.Series]) -> tuple[list[pl.Series], Array | None]:
    """Where labels come in long stretches, one of each, and the stretches' lengths."""
    column = columns[0]
    if len(columns) > 1 or column.dtype in (pl.String, pl.Int128):
        return columns, None
    is_number = column.dtype.is_numeric()
    if (edges := long_stretches(values := (column if is_number else column.to_physical()).to_numpy())) is None:
        return columns, None
    firsts = pl.Series(values[edges[:-1]]) if is_number else column.gather(edges[:-1])
    return [firsts], np.diff(edges)


def _near_numbers(labels: pl.DataFrame) -> tuple[Array, int, int] | None:
    """The values, the least and their range, if they are whole numbers that a table can hold."""
    if labels.dtypes != [pl.Int64] or not len(labels):
        return None
    values = labels.to_series().to_numpy()
    low, high = int(values.min()), int(values.max())
    return (values, low, high - low + 1) if high - low < max(NEAR, SPARSE_NUMBERS * len(values)) else None


def _unique(labels: pl.DataFrame) -> pl.DataFrame:
    if (near := _near_numbers(labels)) is None:
        return labels.unique()
    values, low, size = near
    seen = np.zeros(size, dtype=bool)
    seen[values - low] = True
    return pl.Series("0", np.flatnonzero(seen) + low).to_frame()


class _Range:
    def __init__(self, values: Array, low: int, size: int) -> None:
        self._low, self._slots = low, np.full(size + 1, -1, np.int32)
        self._slots[values - low] = np.arange(len(values))

    def numbers_of(self, labels: pl.DataFrame) -> Array:
        places = (labels.to_series().to_numpy() - self._low).view(np.uint64)  # those below become vast
        return self._slots.take(np.minimum(places, len(self._slots) - 1, out=places).view(np.int64))


class _HashTable:
    """Polars would build its own anew for each batch."""

    def __init__(self, labels: pl.DataFrame) -> None:
        seed = next((seed for seed in range(MOST_SEEDS) if labels.hash_rows(seed).n_unique() == len(labels)), None)
        if seed is None:
            raise DataError("The levels of a factor must all differ, and here some are the same. Fit again.")
        self._seed = seed
        self._hashes = labels.hash_rows(self._seed).to_numpy()
        self._slots = np.full(4 << len(labels).bit_length(), -1, np.int32)
        waiting, places = np.arange(len(labels)), self._places(self._hashes)
        while len(waiting):
            free = self._slots[places] < 0
            self._slots[places[free]] = waiting[free]
            lost = self._slots[places] != waiting
            waiting, places = waiting[lost], (places[lost] + 1) % len(self._slots)

    def _places(self, hashes: Array) -> Array:
        return (hashes * _GOLDEN >> np.uint64(65 - len(self._slots).bit_length())).view(np.int64)

    def numbers_of(self, labels: pl.DataFrame) -> Array:
        hashes = labels.hash_rows(self._seed).to_numpy()
        numbers = self._slots.take(places := self._places(hashes))
        waiting = np.flatnonzero((self._hashes.take(numbers) != hashes) & (numbers >= 0))
        while len(waiting):
            places[waiting] = (places[waiting] + 1) % len(self._slots)
            numbers[waiting] = found = self._slots[places[waiting]]
            waiting = waiting[(self._hashes[found] != hashes[waiting]) & (found >= 0)]
        return numbers


class LabelIndex:
    """Numbers from 0, in the order of the labels. A label has a part in each of some columns."""

    def __init__(self, labels: pl.DataFrame) -> None:
        """`labels` are plain, distinct and in order.

        In a loaded model, null rows follow them for the levels whose labels were not saved. Every label that is not
        listed then gets the first of those levels, since it cannot be told from theirs.
        """
        self.labels = labels
        self.listed_count = len(labels) - labels.to_series().null_count()
        self.unlisted_number = self.listed_count if self.listed_count < len(labels) else -1

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def places(self) -> dict[tuple[Any, ...], int]:
        """For labels that are Python's own values."""
        return dict(zip(zip(*(column.to_list() for column in self.labels)), range(self.listed_count)))

    @cached_property
    def _table(self) -> _Range | _HashTable:
        near = _near_numbers(listed := self.labels[: self.listed_count])
        return _HashTable(listed) if near is None else _Range(*near)

    def prepared(self) -> LabelIndex:
        """With its table built, before it is sent to any threads or workers. A loaded one may never need that."""
        assert self._table
        return self

    def numbers_of(self, columns: list[pl.Series]) -> Array:
        """Each row's; `unlisted_number` for a label that is not among them."""
        columns, lengths = _stretches(columns)
        labels, codes = _coded(columns)
        is_other = None
        if labels.dtypes != self.labels.dtypes:
            converted = pl.DataFrame([c.cast(dtype, strict=False) for c, dtype in zip(labels, self.labels.dtypes)])
            changed = [c.cast(own.dtype, strict=False).ne_missing(own).to_numpy() for c, own in zip(converted, labels)]
            labels, is_other = converted.fill_null(strategy="zero"), np.logical_or.reduce(changed)
        numbers = self._table.numbers_of(labels)
        if is_other is not None:
            numbers[is_other] = -1
        if self.unlisted_number >= 0:
            numbers[numbers < 0] = self.unlisted_number
        numbers = numbers if codes is None else numbers.take(codes)
        return numbers if lengths is None else numbers.repeat(lengths)

    def select_levels(self, level_indices: Array, unlisted_count: int) -> LabelIndex:
        """An index of these levels, followed by `unlisted_count` levels without labels."""
        return LabelIndex(pl.concat([self.labels[level_indices], self.labels.clear(unlisted_count)], rechunk=True))

    def texts(self) -> pl.Series:
        return self.labels.select(pl.concat_str(pl.all().cast(pl.String), separator="^")).to_series()


class Seen(Frozen):
    """Runs of labels, which may repeat each other. They are joined only as they double, so the work stays linear."""

    runs: tuple[pl.DataFrame, ...]

    @classmethod
    def of(cls, columns: list[pl.Series]) -> Seen:
        labels, codes = _coded(_stretches(columns)[0])
        return cls((_unique(labels) if codes is None else labels[np.flatnonzero(np.bincount(codes))],))

    def merge(self, other: Seen) -> Seen:
        both = Seen(self.runs + other.runs)
        return Seen((both._joined(),)) if sum(map(len, both.runs)) > 2 * len(both.runs[0]) else both

    def index(self) -> LabelIndex:
        labels = self._joined()
        labels = labels.sort(labels.columns) if labels.width > 1 else labels.to_series().sort().to_frame()
        return LabelIndex(labels.rechunk()).prepared()

    def _joined(self) -> pl.DataFrame:
        return self.runs[0] if len(self.runs) == 1 else _unique(pl.concat(self.runs, how="vertical_relaxed"))
