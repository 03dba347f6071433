"""The rows of a clean batch that can be used: those with no missing value and a weight above zero."""

import ast
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from downslope.design.arithmetic import Expression
from downslope.design.clusters import get_way_columns
from downslope.design.dataset import Level
from downslope.design.expressions import Compiler
from downslope.design.inputs import Inputs
from downslope.design.labels import LabelIndex
from downslope.design.variables import Variable, column_variable
from downslope.errors import DataError
from downslope.linalg.matrices import Array, Labels
from downslope.structs import Frozen, Mutable
from downslope.tables.cleaning import distinct, first_true
from downslope.tables.columns import as_float64, as_times
from downslope.tables.libraries import require_same_labels
from downslope.tables.table import SAMPLE_ROWS, Batch, key

# Of some labels. A cluster and an absorbed factor of one column have the same, and share the work.
Key = tuple[str, ...]


class UsableRows(Mutable, Inputs):
    batch: Batch
    frame: pl.DataFrame
    row: range | Array  # numbers in the source
    w: Array | None
    clusters: dict[Key, list[pl.Series]]
    incomplete: int = 0
    missing: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, frame: pl.DataFrame, length: int | None = None) -> UsableRows:
        """Clean rows that are in no table."""
        length = len(frame) if length is None else length
        return cls.of_batch(Batch(frame, length))

    @classmethod
    def of_batch(cls, batch: Batch) -> UsableRows:
        """All of its rows, whatever they lack."""
        return cls(batch, batch.frame, range(batch.start, batch.start + batch.length), None, {})

    def absent(self, name: str) -> Array | None:
        if name in self.batch.sums:
            return None
        column = self.frame.get_column(key(name))
        if column.dtype.is_float() and not math.isfinite(column.sum()):
            if (infinite := np.isinf(column.to_numpy())).any():
                raise self.infinity_in(name, infinite)
            column = column.fill_nan(None)
        return column.is_null().to_numpy() if column.has_nulls() else None

    def numbers(self, name: str) -> Array:
        column = self.frame.get_column(key(name))
        return column.to_numpy() if column.dtype.is_float() else as_float64(column)

    def times(self, name: str) -> Array:
        return as_times(self.frame.get_column(key(name)))

    def labels(self, name: str) -> tuple[list[Level], Array]:
        if self.frame is not self.batch.frame or len(self) > SAMPLE_ROWS:
            return self._labels(name)
        if name not in self.batch.coded:
            self.batch.coded[name] = self._labels(name)
        return self.batch.coded[name]

    def _labels(self, name: str) -> tuple[list[Level], Array]:
        column = self.frame.get_column(key(name))
        labels, codes = distinct(column.drop_nulls() if column.has_nulls() else column)
        if column.has_nulls():
            present, codes = codes, np.full(len(column), -1)
            codes[column.is_not_null().to_numpy()] = present
        return labels.to_list(), codes

    def cell(self, name: str, position: int) -> object:
        return self.frame[key(name)][position]

    def place(self, position: int) -> str:
        return self.batch.place(int(self.row[position]) - self.batch.start)

    def take(self, positions: Array) -> UsableRows:
        w = None if self.w is None else self.w[positions]
        clusters = {name: [column.gather(positions) for column in columns] for name, columns in self.clusters.items()}
        frame = self.frame[positions] if self.frame.width else self.frame
        return UsableRows(self.batch, frame, self.row_numbers(positions), w, clusters, self.incomplete, self.missing)


class RowFilter(Frozen, eq=False):
    names: tuple[str, ...]  # the columns that a row must have
    weights: str | Array | None = None  # a column's name, or a value for each row of the source
    ways: tuple[str | pl.Series, ...] = ()  # of clustering, given likewise
    indexes: tuple[LabelIndex, ...] = ()  # theirs, once they are known
    labels: Labels | None = None  # the pandas index of weights or clusters that were given as series
    conditions: tuple[tuple[Expression, list[str]], ...] = ()  # with their columns; `False & missing` has a value

    @classmethod
    def for_variables(
        cls, variables: Iterable[Variable], kinds: Mapping[str, str], more: Iterable[str] = ()
    ) -> RowFilter:
        """`more` are other columns that a row must have."""
        parts = [(variable.inputs, *variable.conditions) for variable in variables]
        names = [name for inputs, _, needed in parts for name in inputs if name in needed]
        conditions = tuple(_compiled(condition, kinds) for _, own, _ in parts for condition in own)
        return cls(tuple(dict.fromkeys([*names, *more])), conditions=conditions)

    @cached_property
    def keys(self) -> list[Key]:
        """Those of the ways."""
        return [
            tuple(column_variable(name).source for name in get_way_columns(way)) if isinstance(way, str) else (str(k),)
            for k, way in enumerate(self.ways)
        ]

    def absent(self, rows: Inputs) -> dict[str, Array]:
        """By column, the rows that are of no use for the lack of it."""
        absent = {name: flags for name in self.names if (flags := rows.absent(name)) is not None}
        for condition, names in self.conditions:
            with np.errstate(all="ignore"):
                undecided = np.isnan(condition.of(rows))
            for name in names:
                if (flags := rows.absent(name)) is not None and (flags & undecided).any():
                    absent[name] = flags & undecided | absent.get(name, False)
        return absent

    def __call__(self, batch: Batch) -> UsableRows:
        usable = UsableRows.of_batch(batch)
        absent = self.absent(usable)
        keep = ~np.logical_or.reduce(list(absent.values())) if absent else None
        w = self._beside(batch, "weights", self.weights)
        if isinstance(w, pl.Series):
            w = w.cast(pl.Float64).to_numpy()
            if (position := first_true(pl.Series(w < 0))) is not None:
                raise DataError(f"{batch.place(position)}: the weight {self.weights} is negative ({w[position]:g}).")
        usable.w = w
        usable.clusters = {name: self._get_cluster_labels(batch, way) for name, way in zip(self.keys, self.ways)}
        if keep is not None:
            usable.incomplete = batch.length - int(keep.sum())
            usable.missing = tuple((name, int(mask.sum())) for name, mask in absent.items())
        if w is not None:
            keep = (w > 0) if keep is None else keep & (w > 0)
        return usable if keep is None else usable.where(keep)

    def _get_cluster_labels(self, batch: Batch, way: str | pl.Series) -> list[pl.Series]:
        if isinstance(way, str):
            return [batch.frame[key(name)] for name in get_way_columns(way)]
        return [self._beside(batch, "cluster", way)]

    def _beside(self, batch: Batch, label: str, given: Any) -> Any:
        if given is None or isinstance(given, str):
            return given and batch.frame[key(given)]
        if len(given) < batch.start + batch.length:
            raise DataError(f"{label} must have one value for each row of the table, but has only {len(given):,}.")
        rows = slice(batch.start, batch.start + batch.length)
        if self.labels is not None and batch.labels is not None:
            require_same_labels(batch.labels, "the table", self.labels[rows], label)
        return given[rows]

    def cluster_numbers(self, usable: UsableRows, known: Mapping[LabelIndex, Array]) -> list[Array]:
        """For each way. `known` are these rows' numbers in other indexes, of which a way's may be one."""
        pairs = zip(self.indexes, usable.clusters.values())
        return [known[index] if index in known else index.numbers_of(labels) for index, labels in pairs]


def _compiled(condition: ast.expr, kinds: Mapping[str, str]) -> tuple[Expression, list[str]]:
    compiler = Compiler(kinds)
    return compiler.value(condition), [name for name, _ in compiler.wants]
