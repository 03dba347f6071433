"""Fixed effects as dummy columns, so that a contrast of a variable that enters them includes the effects."""

import ast
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from downslope.design.absorbed import factor_name
from downslope.design.contrasts import Piece
from downslope.design.factors import find_factor, is_in_model
from downslope.design.formula import Term
from downslope.design.matrix import Design
from downslope.design.plan import Levels
from downslope.design.variables import Variable
from downslope.errors import DataError
from downslope.linalg.effects import Effects
from downslope.linalg.matrices import Array
from downslope.text import loosely

MAX_DUMMIES = 1_000_000


class EffectDesign(Design):
    """A design whose last terms are fixed-effect factors, with a dummy for every combination of their parts' levels."""

    # For each such term and each of its dummies, the index among all the effects; -1 if no such level was fitted.
    effect_indices: tuple[Array, ...] = ()

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        count = len(self.terms) - len(self.effect_indices)
        regressors = Design(self.responses, self.terms[:count], self.intercept, self.kinds, self.levels, self.learnt)
        return regressors.pieces + [[tuple((variable, False) for variable in term)] for term in self.terms[count:]]


def add_effect_terms(design: Design, effects: Effects | None, names: Sequence[object]) -> Design:
    """Return `design` with a term for each fixed-effect factor that one of the predictors `names` enters."""
    if effects is None:
        return design
    spellings = {loosely(name) for name in names if isinstance(name, str)}
    focal = [find_factor(design, name) for name in names if design.terms and is_in_model(design, name)]
    inputs = {name for factor in focal for name in (factor.variable.inputs if factor.variable else [factor.name])}
    terms: list[Term] = []
    levels, effect_indices = dict(design.levels), []
    for factor, index, start in zip(design.absorbed, design.indexes, effects.edges):
        labels = {loosely(label) for variable in factor for label in (variable.label, *variable.inputs)}
        if labels & spellings or any(inputs.intersection(variable.inputs) for variable in factor):
            term, sizes, codes = [], [], []
            fitted = np.flatnonzero(effects.rows[start : start + len(index)])
            for variable, column in zip(factor, index.labels[fitted]):
                values = column.unique().sort().to_list()
                values = sorted(values, key=variable.bins.index) if variable.bins else values
                variable = _convert_to_category(design, variable)
                part_levels = levels.setdefault(variable.source, Levels(tuple(values), 0, ()))
                term.append(variable)
                sizes.append(len(part_levels.values))
                codes.append([part_levels.places[label] for label in column])
            if math.prod(sizes) > MAX_DUMMIES:
                raise DataError(
                    f"The fixed effect {factor_name(factor)} has {math.prod(sizes):,} combinations of levels, and "
                    f"pairs and slopes compare at most {MAX_DUMMIES:,}. Use effects()."
                )
            indices = np.full(math.prod(sizes), -1)
            indices[np.ravel_multi_index(codes, sizes, order="F")] = start + fitted
            terms.append(tuple(term))
            effect_indices.append(indices)
    if not terms:
        return design
    fields: dict[str, Any] = asdict(design) | {"terms": (*design.terms, *terms), "levels": levels}
    return EffectDesign(**fields, effect_indices=tuple(effect_indices))


def _convert_to_category(design: Design, variable: Variable) -> Variable:
    """A regressor's computed category if it is the same, so that both change together; or else a new variable."""
    for category in design.categories:
        if not category.column and (ast.dump(category.tree), category.edges) == (
            ast.dump(variable.tree),
            variable.edges,
        ):
            return category
    return replace(variable, source=f"| {variable.source}", category=True)
