"""Nested factors, as stores are within regions: means average over the combinations of levels that exist."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from downslope.design.factors import Factor
from downslope.design.matrix import Design
from downslope.design.usable import UsableRows
from downslope.linalg.rows import Block, Rows


class Nest(NamedTuple):
    factor: Factor
    parents: list[Factor]
    combinations: pl.DataFrame  # those that exist: by each factor's name, the index among its values

    @property
    def members(self) -> list[Factor]:
        return [self.factor, *self.parents]


def find_nests(design: Design, factors: Sequence[Factor], rows: Rows) -> list[Nest]:
    """As in emmeans, a factor is nested in another that all its terms contain, or that its own level determines."""
    observed = rows.reduce(partial(_find_combinations, design, factors), lambda a, b: pl.concat([a, b]).unique())
    factors = [factor for factor in factors if not observed[factor.name].has_nulls()]
    nests = []
    for factor in factors:
        parents = [other for other in factors if _is_nested(design, observed, factor, other)]
        if parents:
            indices = [_select_value_index(design, member) for member in (factor, *parents)]
            nests.append(Nest(factor, parents, observed.select(indices).drop_nulls().unique().sort(pl.all())))
    return nests


def may_be_nested(factor: Factor) -> bool:
    return factor.variable is not None or factor.values == (0.0, 1.0)


def _get_levels(design: Design, factor: Factor) -> tuple[Any, ...]:
    return factor.values if factor.variable is None else design.levels[factor.variable.source].values


def _find_combinations(design: Design, factors: Sequence[Factor], block: Block) -> pl.DataFrame:
    """The distinct rows of indices among the factors' levels; null for a value that is no level."""
    assert block.inputs is not None
    rows, columns = UsableRows.of(block.inputs), []
    for factor in factors:
        indices = {level: index for index, level in enumerate(_get_levels(design, factor))}
        labels, codes = factor.labels(design, rows)
        lookup = pl.Series(factor.name, [*map(indices.get, labels), None], pl.Int32)
        columns.append(lookup.gather(np.where(codes < 0, len(labels), codes)))
    return pl.DataFrame(columns).unique()


def _is_nested(design: Design, observed: pl.DataFrame, inner: Factor, outer: Factor) -> bool:
    inner_count, outer_count = observed[inner.name].n_unique(), observed[outer.name].n_unique()
    if inner == outer or min(inner_count, outer_count) == 1:
        return False
    if (pair_count := observed.select(inner.name, outer.name).n_unique()) in (inner_count, outer_count):
        return pair_count > outer_count
    inner_terms, outer_terms = (set(filter(factor.enters, design.terms)) for factor in (inner, outer))
    return set() < inner_terms < outer_terms


def _select_value_index(design: Design, factor: Factor) -> pl.Expr:
    """From the index among all its levels; null for a level that `at` leaves out."""
    indices = {value: index for index, value in enumerate(factor.values)}
    lookup = pl.Series([indices.get(level) for level in _get_levels(design, factor)], dtype=pl.Int64)
    return pl.lit(lookup).gather(pl.col(factor.name)).alias(factor.name)
