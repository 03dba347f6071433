"""Design: a Plan that computes its columns, for any rows."""

import ast
import math
from collections.abc import Container, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl

from downslope.design.arithmetic import Expression, read_times, undo_float32_rounding
from downslope.design.contrasts import Piece
from downslope.design.dataset import Level
from downslope.design.expressions import Compiler
from downslope.design.formula import Term
from downslope.design.inputs import UNSEEN_ADVICE, Inputs, RowError, UnseenLevelError
from downslope.design.plan import Plan
from downslope.design.splines import Spline
from downslope.design.variables import Variable
from downslope.errors import warn
from downslope.linalg.matrices import Array, Columns, Matrix
from downslope.tables.cleaning import require_exact
from downslope.tables.columns import DAY_MILLISECONDS, days_since_1970
from downslope.tables.spellings import Dates
from downslope.text import listed, quoted

SPARSE_FROM = 64  # columns of zeros in each row
BOUNDARY_TOLERANCE = 1e-6  # of a spline's range: a fitted value may come back rounded


class Entry(NamedTuple):
    """One value a row, which goes into one of the piece's `columns`, or none where `at` is -1."""

    columns: list[int]
    at: Array | None
    values: Array | None  # None for ones


class Design(Plan):
    @cached_property
    def _expressions(self) -> dict[ast.expr, tuple[Expression, list[str]]]:
        """Those compiled so far, each with its columns."""
        return {}

    def numbers(self, tree: ast.expr, label: str, rows: Inputs) -> Array:
        """A numeric variable's values. A float column's own are not copied."""
        if (name := getattr(tree, "id", "")).startswith("`"):
            return rows.numbers(name[1:-1])
        if tree not in self._expressions:
            compiler = self.compiler()
            self._expressions[tree] = compiler.value(tree), [name for name, _ in compiler.wants]
        return computed(*self._expressions[tree], label, rows)

    def compiler(self) -> Compiler:
        return Compiler(self.kinds, self.learnt)

    def labels(self, variable: Variable, rows: Inputs) -> tuple[list[Level], Array]:
        """A category's labels in these rows, some perhaps unused, and each row's position among them."""
        if variable.edges:
            return list(variable.bins), _bin_of(self._compute_cut_values(variable, rows), variable, rows)
        if variable.column is not None:
            return labels_in(rows, variable)
        values = self.numbers(variable.tree, variable.label, rows) + 0.0  # -0.0 is no other level
        labels = np.unique(values)
        require_exact(labels)
        return labels.tolist(), np.searchsorted(labels, values)

    def _compute_cut_values(self, variable: Variable, rows: Inputs) -> Array:
        """Between quoted dates, a numbered period is its first day."""
        name, want = variable.wants[0]
        if want == "calendar" and isinstance(variable.tree, ast.Name):
            return days_since_1970(read_times(rows, name, self.kinds[name]))
        return self.numbers(variable.tree, variable.label, rows)

    def codes(self, variable: Variable, rows: Inputs, *, refuse_unseen: bool = True) -> Array:
        """Each row's position among the levels; -1 for one that was never seen."""
        known, (labels, codes) = self.levels[variable.source], self.labels(variable, rows)
        default = known.unlisted[0] if known.unlisted else -1  # a new label cannot be told from one that was not saved
        lookup = [known.places.get(label, default) for label in labels]
        found = np.array(lookup, dtype=np.int32).take(codes)
        if refuse_unseen and -1 in lookup and found.min() < 0:
            row = int(found.argmin())
            raise UnseenLevelError.of(
                found < 0,
                f"{rows.place(row)}: {variable.label} has the level {quoted(labels[codes[row]])}, which the model "
                f"never saw (it knows {listed(known.values)}). {UNSEEN_ADVICE}",
            )
        return found

    def targets(self, rows: Inputs) -> Array:
        columns = [self.numbers(variable.tree, variable.label, rows) for variable in self.responses]
        if len(columns) == 1:
            return columns[0].astype(np.float64, copy=False)[:, None]
        return np.array(columns, np.float64).reshape(len(columns), len(rows)).T

    def column_of_levels(self, name: str, levels: Sequence[Level]) -> pl.Series:
        """A clean column whose labels are these."""
        column = pl.Series(levels, strict=False)
        return Dates().parse(column) if self.kinds[name] == "date" else column

    @cached_property
    def sparse(self) -> bool:
        stored = sum(math.prod(v.size or 1 for v, _ in piece) for pieces in self.pieces for piece in pieces)
        return len(self.names) - stored >= max(SPARSE_FROM, 2 * stored)

    @np.errstate(over="ignore", invalid="ignore")
    def matrix(self, rows: Inputs) -> Matrix:
        entries = self.entries({variable: self.values(variable, rows) for variable in self.variables})
        return (_sparse_matrix if self.sparse else _dense_matrix)(entries, len(rows), len(self.names))

    @cached_property
    def _b_splines(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.spline and not variable.spline.natural]

    def warn_if_extrapolating(self, rows: Inputs, among: Container[Variable] | None = None) -> None:
        """The text is the same for every batch, so that Python shows it once."""
        for variable in (own for own in self._b_splines if among is None or own in among):
            low, *_, high = cast(Spline, self.learnt[variable.source]).knots
            x, tolerance = self.numbers(variable.tree, variable.label, rows), BOUNDARY_TOLERANCE * (high - low)
            if x.min() < low - tolerance or x.max() > high + tolerance:
                warn(
                    f"Some values lie outside the boundary knots of {variable.label}, {low:.7g} and {high:.7g}, where "
                    "a B-spline extrapolates as a polynomial and is unreliable. Use ns(), which extrapolates linearly."
                )

    def entries(self, values: Mapping[Variable, Any], terms: Container[Term] | None = None) -> list[Entry]:
        """Of these terms, or of all, from their variables' `values`."""
        entries = []
        for term, piece, start in self._starts:
            entries += self._entries(piece, values, start) if terms is None or term in terms else []
        return entries

    def values(self, variable: Variable, rows: Inputs) -> Array | list[Array]:
        """A category's codes, or a number's columns."""
        if self.is_category(variable):
            return self.codes(variable, rows)
        x = self.numbers(variable.tree, variable.label, rows)
        if not variable.size:
            return [x]
        x = x.astype(np.float64, copy=False)
        return [x ** (k + 1) for k in range(variable.size)] if variable.raw else self.learnt[variable.source].columns(x)

    def _entries(self, piece: Piece, values: Mapping[Variable, Any], start: int) -> list[Entry]:
        if len(piece) == 1 and not self.is_category(piece[0][0]):
            return [Entry([place], None, column) for place, column in enumerate(values[piece[0][0]], start)]
        numeric: list[tuple[int, Array | None]] = [(start, None)]
        at: Array | None = None
        offsets, stride = [0], 1
        for variable, reduced in piece:
            size = self._size(variable, reduced)
            if self.is_category(variable):
                codes = values[variable]
                if reduced:
                    codes = self.levels[variable.source].without_baseline.take(codes)
                at = codes if at is None else np.where((at < 0) | (codes < 0), -1, at + len(offsets) * codes)
                offsets = [offset + k * stride for k in range(size) for offset in offsets]
            else:
                numeric = [
                    (
                        first + k * stride,
                        column if so_far is None else np.multiply(so_far, column, dtype=np.float64),
                    )
                    for k, column in enumerate(values[variable])
                    for first, so_far in numeric
                ]
            stride *= size
        return [Entry([first + offset for offset in offsets], at, column) for first, column in numeric if offsets]


@np.errstate(all="ignore")
def computed(expression: Expression, columns: list[str], label: str, rows: Inputs) -> Array:
    """`columns` are those that it reads."""
    values = expression.of(rows)
    if not values.ndim:
        values = np.full(len(rows), values)
    if not math.isfinite(values.sum()) and (flags := ~np.isfinite(values)).any():
        hint = " A logarithm needs values above 0; log1p allows 0." if "log" in label else ""
        place, cells = _first_of(flags, columns, rows)
        raise RowError.of(flags, f"{place}: {label} has no finite value where {cells}.{hint}")
    return values


def _first_of(flags: Array, columns: list[str], rows: Inputs) -> tuple[str, str]:
    """That row's place, and its cells."""
    row = int(flags.argmax())
    return rows.place(row), listed([f"{name} = {rows.cell(name, row)}" for name in dict.fromkeys(columns)])


def _bin_of(x: Array, variable: Variable, rows: Inputs) -> Array:
    x, edges = reduce(undo_float32_rounding, variable.edges, x.astype(np.float64, copy=False)), np.array(variable.edges)
    if any(want == "calendar" for _, want in variable.wants):  # as days, equal times could differ by rounding
        x, edges = np.round(x * DAY_MILLISECONDS), np.round(edges * DAY_MILLISECONDS)
    if (outside := (x < edges[0]) | (x > edges[-1])).any():
        place, cells = _first_of(outside, variable.inputs, rows)
        raise RowError.of(
            outside,
            f"{place}: {cells} is outside the edges of {variable.label}. Widen them; an edge may be inf or -inf.",
        )
    return np.searchsorted(edges[1:-1], x)


def labels_in(rows: Inputs, variable: Variable) -> tuple[list[Level], Array]:
    """Of a variable that is a column."""
    labels, codes = rows.labels(variable.wants[0][0])
    return [str(label).lower() for label in labels] if variable.lower else labels, codes


def _dense_matrix(entries: list[Entry], length: int, width: int) -> Matrix:
    columns: list[Any] = [None] * width
    for targets, at, values in entries:
        for k, target in enumerate(targets):
            columns[target] = values if at is None else at == k if values is None else values * (at == k)
    return Columns(columns, length)


def _sparse_matrix(entries: list[Entry], length: int, width: int) -> Matrix:
    from scipy.sparse import csr_array

    data, indices = np.empty((length, len(entries))), np.empty((length, len(entries)), dtype=np.int32)
    for k, (targets, at, values) in enumerate(entries):
        indices[:, k] = targets[0] if at is None else np.array(targets).take(at)
        data[:, k] = values if at is None else at >= 0 if values is None else values * (at >= 0)
    starts = np.arange(length + 1, dtype=np.int32) * len(entries)
    return csr_array((data.ravel(), indices.ravel(), starts), shape=(length, width))
