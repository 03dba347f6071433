"""The coefficients that are kept beside an aliased column, but whose values the data does not identify.

Setting a column aside is harmless where it chooses a baseline, as in a dummy trap, or removes a redundant regressor.
It is not where the levels of a category enter the dependence with different multiples: holding one more level at zero
then tilts all the others by an arbitrary trend, as in an event study without never-treated units.
"""

import numpy as np

from downslope.design.dataset import Encoding
from downslope.estimators.estimate import Estimate, Unavailable
from downslope.linalg.dependence import clear_combinations
from downslope.linalg.matrices import Array

SAME_MULTIPLE = 1e-6  # relative
MIN_TREND_STEPS = 3  # distinct multiples, from which separate columns beside fixed effects are taken for leads and lags


def find_unidentified(estimate: Estimate, encoding: Encoding) -> Array:
    """A flag for each parameter, the intercept first; False for the aliased columns themselves."""
    flags, system = np.zeros(1 + len(estimate.aliased), dtype=bool), estimate.any_system
    if estimate.dependences is not None and not estimate.aliased.any() and estimate.selection is None:
        # The sparse solver sets no column aside. A coefficient is identified if a unit step in it is estimable.
        directions = estimate.dependences.directions
        flags[:] = (np.abs(np.vstack([estimate.dependences.centre @ directions, directions])) > 1).any(axis=1)
    if isinstance(system, Unavailable) or not estimate.aliased.any() or not estimate.df_resid:
        return flags[1 - estimate.intercept :]
    has_effects, term_of = estimate.line.effects is not None, np.full(len(system.kept), -1)
    for index, group in enumerate(encoding.groups()):
        term_of[group.columns] = index
    kept, centre = np.flatnonzero(system.kept), system.factor.centre
    for column, combination in zip(np.flatnonzero(~system.kept), clear_combinations(system).T):
        columns = np.append(kept[combination != 0], column)
        multiples = np.append(combination[combination != 0], -1.0)
        in_term = multiples[term_of[columns] == term_of[column]]
        if term_of[column] >= 0:
            is_arbitrary = _count_distinct(in_term if has_effects else np.abs(in_term)) > 1
        else:
            is_arbitrary = has_effects and _count_distinct(np.abs(in_term)) >= MIN_TREND_STEPS
        if is_arbitrary:
            flags[1 + columns[:-1]] = True
            flags[0] |= abs(centre[columns] @ multiples) > SAME_MULTIPLE * np.abs(centre[columns]) @ np.abs(multiples)
    return flags[1 - estimate.intercept :]


def _count_distinct(multiples: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(multiples)) > SAME_MULTIPLE * np.abs(multiples).max()))
