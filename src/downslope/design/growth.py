"""A design that takes new levels, and what its columns then are on the rows from before."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Level
from downslope.design.matrix import Design
from downslope.design.plan import Levels
from downslope.design.survey import Survey, few_enough, levels_of, refuse_near_twins
from downslope.design.usable import UsableRows
from downslope.design.variables import Variable
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.tables.lags import origin_of
from downslope.tables.table import Table

# A product of numbers' columns and of indicators, none of them a baseline's. A design's columns are sums of these.
Monomial = frozenset[tuple[Variable, Level]]


def grown(design: Design, survey: Survey, table: Table, parts: Parts[UsableRows]) -> Design:
    """With the levels that a fit to the old rows and these would have."""
    levels = dict(design.levels)
    for variable, counts in survey.labels.items():
        old = levels[variable.source]
        if any(label not in old.places for label in counts):
            is_declared = variable.category or table.declared_levels(origin_of(variable.column or "")) is not None
            if not is_declared:  # the old labels are taken as right
                refuse_near_twins(variable, Counter(dict.fromkeys(old.values, survey.rows + 1)) + counts, design, parts)
            levels[variable.source] = _with_new(variable, old, counts, table)
        before, values = dict(zip(old.values, old.rows)), levels[variable.source].values
        rows = tuple(before.get(value, 0) + counts[value] for value in values) if old.rows else ()
        absent = {old.values[index] for index in old.unfitted}.difference(counts)
        unfitted = tuple(index for index, value in enumerate(values) if value in absent)
        levels[variable.source] = replace(levels[variable.source], rows=rows, unfitted=unfitted, unlisted=())
    return replace(design, levels=levels)


def _with_new(variable: Variable, old: Levels, counts: Counter[Level], table: Table) -> Levels:
    is_whole = type(old.values[0]) is int
    labels = [int(label) if is_whole and isinstance(label, float) and label.is_integer() else label for label in counts]
    found = levels_of(variable, few_enough(variable, Counter([*old.values, *labels])), table)
    if tuple(value for value in found.values if value in old.places) == old.values:
        return found
    # The old levels had an order of their own, which this table does not state.
    return replace(old, values=(*old.values, *(value for value in found.values if value not in old.places)))


def recoding(old: Design, new: Design) -> Array:
    """On rows of the old levels, the new columns are [1, the old columns] @ this."""
    places: dict[Monomial, int] = {frozenset(): 0}
    before = [list(_expanded(column, old)) for column in [*([{}] if old.intercept else []), *old.members()]]
    after = [list(_expanded(column, old)) for column in new.members()]
    for monomial, _ in (pair for column in before for pair in column):
        places.setdefault(monomial, len(places))
    sums = np.zeros((len(places), len(before) + len(after)))
    for k, column in enumerate(before + after):
        for monomial, sign in column:
            sums[places[monomial], k] += sign
    sums = sums[len(places) - len(before) :]  # without an intercept, a constant may be in no column
    found = np.rint(np.linalg.solve(sums[:, : len(before)], sums[:, len(before) :]))
    return found if old.intercept else np.vstack([np.zeros(len(after)), found])


def _expanded(column: Mapping[Variable, Level], old: Design) -> Iterator[tuple[Monomial, float]]:
    choices: list[list[tuple[tuple[Variable, Level] | None, float]]] = []
    for variable, member in column.items():
        levels = old.levels.get(variable.source) if old.is_category(variable) else None
        if levels is not None and member == levels.values[levels.baseline]:
            choices.append([(None, 1.0), *(((variable, other), -1.0) for other in levels.values if other != member)])
        else:
            choices.append([((variable, member), 1.0)] if levels is None or member in levels.places else [])
    for chosen in product(*choices):
        yield frozenset(part for part, _ in chosen if part), math.prod(sign for _, sign in chosen)
