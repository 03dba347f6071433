"""How a design's columns change with one factor, summed over rows: what average slopes are made from."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from downslope.design.arithmetic import Expression
from downslope.design.averages import summed, times
from downslope.design.factors import MOST_VALUES, Factor
from downslope.design.formula import Term
from downslope.design.grid import require_room, values_with
from downslope.design.inverses import Inverse
from downslope.design.matrix import Design, Entry, computed
from downslope.design.usable import UsableRows
from downslope.design.variables import Variable
from downslope.errors import DataError
from downslope.linalg.matrices import Array, renumbered
from downslope.linalg.rows import Block
from downslope.structs import Frozen
from downslope.tables.table import key

# By a group's labels, a row for each change: sums of its gradient in coefficients and intercept, of itself, and of 1.
Sums = dict[tuple[Any, ...], Array]


class Response(NamedTuple):
    """One target's line, for changes on the data's own scale."""

    inverse: Inverse
    coef: Array
    intercept: float


class Changes(Frozen):
    """A factor without values has a derivative. One with values changes from the first of them to each other one."""

    design: Design
    factor: Factor
    by: Sequence[Factor]
    response: Response | None = None  # on the model's scale a change is its own gradient, for every target

    def __call__(self, block: Block) -> Sums:
        assert block.inputs is not None
        rows, counts = self._condensed(block.inputs)
        labels, groups = self._groups(rows)
        require_room(len(labels) * max(1, len(self.factor.values)), len(self.design.names))
        if self.factor.values:
            first, *others = (
                self._at(place, rows, groups, len(labels), counts) for place in range(len(self.factor.values))
            )
            sums = np.stack(others, axis=1) - first[:, None]
        else:
            sums = self._derivative(rows, groups, len(labels))[:, None]
        sums[..., -1] = np.bincount(groups, counts)[:, None]
        return dict(zip(labels, sums))

    @property
    def _terms(self) -> list[Term]:
        """Those that matter."""
        return [term for term in self.design.terms if self.response or self.factor.enters(term)]

    def _condensed(self, frame: pl.DataFrame) -> tuple[UsableRows, Array | None]:
        """Among categories alone, each mix is worked out once and counted, not once a row for every level."""
        variables = {variable for term in self._terms for variable in term}
        if not self.factor.values or not all(
            variable.column and self.design.is_category(variable) for variable in variables
        ):
            return UsableRows.of(frame), None
        names = {name for variable in variables for name in variable.inputs}
        names.update(
            name for factor in self.by for name in (factor.variable.inputs if factor.variable else [factor.name])
        )
        mixes = frame.group_by(list(map(key, names))).len("count")
        return UsableRows.of(mixes), mixes["count"].to_numpy().astype(np.float64)

    def _groups(self, rows: UsableRows) -> tuple[list[tuple[Any, ...]], Array]:
        labels: list[tuple[Any, ...]] = [()]
        groups = np.zeros(len(rows), np.intp)
        for factor in self.by:
            own, codes = factor.labels(self.design, rows)
            present, groups = renumbered(groups * len(own) + codes)
            if len(present) > MOST_VALUES:
                raise DataError(f"by={factor.name!r} makes over {MOST_VALUES:,} groups. Group by a category.")
            labels = [(*labels[mix // len(own)], own[mix % len(own)]) for mix in present.tolist()]
        return labels, groups

    def _at(self, place: int, rows: UsableRows, groups: Array, count: int, counts: Array | None) -> Array:
        """The sums for predictions with every row set to one of the factor's values."""
        values = values_with(self.design, rows, {self.factor: np.full(len(rows), place)}, self._terms)
        entries = self.design.entries(values, self._terms)
        if self.response is None:
            return self._sums(entries, groups, count, counts)
        inverse, coef, intercept = self.response
        predicted, repeats = times(entries, coef, len(rows)) + intercept, 1.0 if counts is None else counts
        slopes = inverse.slope(predicted) * repeats
        return self._sums(entries, groups, count, slopes, level=slopes, own=inverse.value(predicted) * repeats)

    def _derivative(self, rows: UsableRows, groups: Array, count: int) -> Array:
        values = values_with(self.design, rows, {}, self._terms)
        rates = [entry for entries in self._product_rule(values, rows) for entry in entries]
        if self.response is None:
            return self._sums(rates, groups, count)
        (inverse, coef, intercept), entries = self.response, self.design.entries(values)
        predicted, rate = times(entries, coef, len(rows)) + intercept, times(rates, coef, len(rows))
        slopes, bends = inverse.slope(predicted), inverse.bend(predicted) * rate
        return self._sums(rates, groups, count, slopes, own=slopes * rate) + self._sums(
            entries, groups, count, bends, level=bends
        )

    def _product_rule(self, values: dict[Variable, Any], rows: UsableRows) -> Iterator[list[Entry]]:
        for variable, inner in inner_slopes(self.design, self.factor.name).items():
            slope = computed(inner, variable.inputs, f"the slope of {variable.label}", rows)
            outer = self._outer_slopes(variable, rows)
            terms = [term for term in self.design.terms if variable in term]
            yield self.design.entries(values | {variable: [slope * column for column in outer]}, terms)

    def _outer_slopes(self, variable: Variable, rows: UsableRows) -> Sequence[Array | float]:
        """Of its columns, by what is computed within its poly or spline."""
        if not variable.size:
            return [1.0]
        x = self.design.numbers(variable.tree, variable.label, rows).astype(np.float64, copy=False)
        return (
            [(k + 1) * x**k for k in range(variable.size)]
            if variable.raw
            else self.design.learnt[variable.source].slopes(x)
        )

    def _sums(
        self,
        entries: list[Entry],
        groups: Array,
        count: int,
        weights: Array | None = None,
        *,
        level: Array | None = None,
        own: Array | None = None,
    ) -> Array:
        more = [np.zeros(count) if each is None else np.bincount(groups, each, count) for each in (level, own, None)]
        return np.column_stack([summed(entries, groups, count, len(self.design.names), weights), *more])


def inner_slopes(design: Design, column: str) -> dict[Variable, Expression]:
    """For each number that moves smoothly with the column, the derivative of what is computed in it."""
    numbers = [variable for variable in design.variables if not design.is_category(variable)]
    slopes = {
        variable: design.compiler().slope(variable.tree, column) for variable in numbers if column in variable.inputs
    }
    return {variable: slope for variable, slope in slopes.items() if slope is not None}


def merge_sums(first: Sums, second: Sums) -> Sums:
    return first | {labels: first[labels] + sums if labels in first else sums for labels, sums in second.items()}
