"""The reference grid: a design's columns at chosen values of some factors, averaged over the others' levels."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.averages import summed
from downslope.design.factors import MOST_VALUES, Factor, Profile, factors_of, profiles
from downslope.design.formula import Term
from downslope.design.matrix import Design
from downslope.design.nested_factors import Nest, find_nests, may_be_nested
from downslope.design.usable import UsableRows
from downslope.design.variables import Variable
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Rows
from downslope.tables.table import key
from downslope.text import listed

MOST_CELLS = 50_000_000  # of the combinations that one question makes: 400 MB
MOST_GRID_ROWS = 5_000_000


class Grid(NamedTuple):
    keys: list[Factor]  # the first varies slowest
    columns: Array  # a row for each mix of their values


def reference_grid(
    design: Design,
    rows: Callable[[], Rows],
    keys: Sequence[Factor],
    held: Sequence[Factor],
    wanted: Sequence[Term],
    load_fitted_rows: Callable[[], Rows | None],
) -> Grid:
    """Other categories weigh equally, and other numbers stand at their means. `held` have values from the user.

    Only the `wanted` terms' columns are filled in, and the rows are read only if those need a mean. Nested factors are
    looked for if `load_fitted_rows` returns rows; a combination of keys that does not exist in them is NaN.
    """
    factors = _with_values(design, rows, keys, held, wanted)
    chosen, count = factors[: len(keys)], math.prod(len(factor.values) for factor in factors[: len(keys)])
    require_room(count, len(design.names))
    candidates = list(filter(may_be_nested, factors))
    fitted_rows = load_fitted_rows() if len(candidates) > 1 else None
    nests = [] if fitted_rows is None else find_nests(design, candidates, fitted_rows)
    nested = {member for nest in nests for member in nest.members}
    # Terms are averaged apart, each over its own factors, since all the mixes of all of them can be very many.
    terms_over = defaultdict(list)
    for term in wanted:
        entering = [factor for factor in factors if factor.enters(term)]
        crossed = [factor for factor in entering if len(factor.values) > 1 and factor not in {*chosen, *nested}]
        terms_over[tuple(crossed), not nested.isdisjoint(entering)].append(term)
    columns = np.zeros((count, len(design.names)))
    for (averaged, has_nested), terms in terms_over.items():
        varying = [*chosen, *averaged]
        indices = dict(zip(varying, places_on_grid(varying)))
        length = len(indices[chosen[0]])
        groups, weights = np.arange(length) // (length // count), None
        if has_nested:
            indices, groups, weights = _join_nests(indices, groups, nests, chosen)
        indices |= {factor: np.zeros(len(groups), np.intp) for factor in factors if factor not in indices}
        values = values_with(design, UsableRows.of(pl.DataFrame(), len(groups)), indices, terms) if len(groups) else {}
        sums = summed(design.entries(values, terms if values else []), groups, count, columns.shape[1], weights)
        with np.errstate(invalid="ignore"):
            columns += sums / np.bincount(groups, weights, count)[:, None]
    return Grid(chosen, columns)


def _join_nests(
    indices: Mapping[Factor, Array], groups: Array, nests: Sequence[Nest], keys: Sequence[Factor]
) -> tuple[dict[Factor, Array], Array, Array]:
    """Extend a grid by the combinations that exist. Return its indices, its groups and each row's weight.

    A nested factor's levels weigh equally within each combination of its parents, which weigh equally themselves.
    """
    factors = list(dict.fromkeys([*indices, *(member for nest in nests for member in nest.members)]))
    names = {factor: str(position) for position, factor in enumerate(factors)}
    frame = pl.DataFrame({names[factor]: index for factor, index in indices.items()} | {"group": groups})
    frame = frame.with_columns(weight=1.0)
    for nest in sorted(nests, key=lambda nest: -len(nest.parents)):
        table = nest.combinations.rename({member.name: names[member] for member in nest.members})
        shared = [name for name in table.columns if name in frame.columns]
        _validate_grid_size(len(frame) * len(table) // max(1, table.n_unique(shared) if shared else 1), factors)
        table = table.with_columns(siblings=1 if nest.factor in keys else pl.len().over(table.columns[1:]))
        frame = frame.join(table, shared or None, "inner" if shared else "cross", maintain_order="left_right")
        frame = frame.with_columns(pl.col("weight") / pl.col("siblings")).drop("siblings")
    joined = {factor: frame[name].to_numpy() for factor, name in names.items()}
    return joined, frame["group"].to_numpy(), frame["weight"].to_numpy()


def require_room(combinations: int, width: int) -> None:
    if combinations * (width + 1) > MOST_CELLS:
        raise DataError(
            f"That is {combinations:,} estimates from {width:,} columns; the limit is {MOST_CELLS:,} for the product. "
            "Pick some levels with at=."
        )


def _with_values(
    design: Design, rows: Callable[[], Rows], keys: Sequence[Factor], held: Sequence[Factor], wanted: Sequence[Term]
) -> list[Factor]:
    """Every factor that has a say, the keys first."""
    by_name = {factor.name: factor for factor in held}
    named = [by_name.pop(factor.name, factor) for factor in keys] + list(by_name.values())
    set_columns, set_variables = {factor.column for factor in named}, {factor.variable for factor in named}
    factors = named + [
        factor
        for factor in factors_of(design)
        if any(map(factor.enters, wanted))
        # A computed category follows its inputs, if those are named.
        if (factor.column not in set_columns if factor.column else _is_free(factor, set_columns, set_variables))
    ]
    unknown = [factor.name for factor in factors if not factor.values]
    found = profiles(rows(), unknown) if unknown else {}
    return [
        factor
        if factor.values
        else replace(factor, values=_usual(factor, design, found[factor.name], is_key=k < len(keys)))
        for k, factor in enumerate(factors)
    ]


def _is_free(factor: Factor, set_columns: set[str | None], set_variables: set[Variable | None]) -> bool:
    assert factor.variable is not None
    return factor.variable not in set_variables and set_columns.isdisjoint(factor.variable.inputs)


def _usual(factor: Factor, design: Design, profile: Profile, *, is_key: bool) -> tuple[Any, ...]:
    """Text takes every label, and so does a number that is asked about and has only two values.

    A boolean is a category with two levels.
    """
    if profile.is_boolean:
        return 0.0, 1.0
    if design.kinds[factor.name] != "text":
        has_two = is_key and profile.distinct is not None and len(profile.distinct) == 2
        return tuple(sorted(profile.distinct or ())) if has_two else (profile.total / profile.count,)
    if profile.distinct is None:
        raise DataError(f"{factor.name} has over {MOST_VALUES:,} labels. Pick some with at=.")
    return tuple(sorted(profile.distinct))


def places_on_grid(factors: Sequence[Factor]) -> list[Array]:
    """For each factor, the position of its value in every mix."""
    sizes = [len(factor.values) for factor in factors]
    _validate_grid_size(length := math.prod(sizes), factors)
    strides = np.cumprod([1, *sizes[:0:-1]])[::-1]
    return [np.arange(length) // stride % size for size, stride in zip(sizes, strides)]


def _validate_grid_size(length: int, factors: Sequence[Factor]) -> None:
    if length > MOST_GRID_ROWS:
        names = listed([factor.name for factor in factors if len(factor.values) > 1])
        raise DataError(
            f"{names} have {length:,} mixes of values; the limit is {MOST_GRID_ROWS:,}. Pick some with at=."
        )


def values_with(
    design: Design, rows: UsableRows, places: Mapping[Factor, Array], terms: Sequence[Term]
) -> dict[Variable, Any]:
    """The values of these terms' variables, with each factor set, row by row, to its value at that place."""
    columns, values = [], {}
    for factor, place in places.items():
        if factor.column:
            column = factor.as_column(design)
            column = column.cast(pl.Enum(column)) if column.dtype == pl.String else column  # as a clean table's is
            columns.append(column[place].alias(key(factor.column)))
        elif factor.variable:
            levels = design.levels[factor.variable.source].values
            values[factor.variable] = np.array([levels.index(value) for value in factor.values], np.int32)[place]
    frame = rows.frame.with_columns(columns) if rows.frame.width else pl.DataFrame(columns)
    variables = {variable for term in terms for variable in term}.difference(values)
    design.warn_if_extrapolating(rows := replace(rows, frame=frame), variables)
    return values | {variable: design.values(variable, rows) for variable in variables}
