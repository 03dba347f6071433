"""What dependences among the columns leave undecided: some rows' predictions, and which line is meant."""

import math

import numpy as np

from downslope.linalg.effects import by_level
from downslope.linalg.matrices import EPS, Array, as_ndarray, column_norms, times
from downslope.linalg.rows import Block
from downslope.linalg.system import ALIAS_TOLERANCE, System
from downslope.structs import Frozen

NEGLIGIBLE = 1e-8  # a share of a column's spread that changes no prediction, and can be the solver's own error
MIXTURES = 4  # a row that breaks any of many dependences all but surely breaks a random mixture of them


class Dependences(Frozen, eq=False):
    """In every fitted row, (x - centre) @ directions was within 1 of zero. Where it is not, the data cannot tell."""

    centre: Array
    directions: Array  # (columns, a few)
    by_level: Array | None = None  # what each absorbed level takes from that; NaN where it had no fitted row

    @np.errstate(invalid="ignore", over="ignore")
    def hold(self, block: Block) -> Array:
        """For each row. They do in one with a missing input, which is some other step's to report."""
        expected = self.centre @ self.directions
        if self.by_level is not None and block.levels is not None:
            expected = expected + np.nan_to_num(by_level(self.by_level, block.levels), nan=np.inf)
        elif self.by_level is not None:  # along a plotted line, which is in no level
            expected = expected + np.where(self.directions.any(axis=0), np.inf, 0.0)
        gaps = np.abs(times(block.x, self.directions) - expected)
        holds = ~(gaps > 1).any(axis=1)
        if not holds.all():  # a row far out, or in float32, has more rounding of its own
            doubtful = block.take(np.flatnonzero(~holds))
            rounding = own_precision(block) * times(_sizes(doubtful), np.abs(self.directions))
            holds[~holds] = (gaps[~holds] <= 1 + rounding).all(axis=1)
        return holds


def own_precision(block: Block) -> float:
    arrays = getattr(block.x, "columns", [block.x])
    single = any(str(array.dtype).endswith("float32") for array in arrays)
    return 2 * float(np.finfo(np.float32).eps) if single else 4096 * EPS


def _sizes(block: Block) -> Array:
    return abs(block.x if hasattr(block.x, "__abs__") else as_ndarray(block.x))


def dependences_of(system: System, slack: Array | float = 0.0, pinned: Array | None = None) -> Dependences | None:
    """`slack` is any error in each column beyond its own rounding. `pinned` columns are zero by definition."""
    if np.count_nonzero(system.kept if pinned is None else system.kept | pinned) == len(system.kept):
        return None
    kept, centre = system.kept, system.factor.centre[: len(system.kept)]
    # The alias rule bounds the mean square of what is left, of which one row could hold all.
    rounding = ALIAS_TOLERANCE * math.sqrt(system.factor.mass.n) * np.hypot(system.scale, centre) + slack
    tolerances = NEGLIGIBLE * system.scale[~kept] + rounding[~kept] + rounding[kept] @ np.abs(system.combinations)
    count = len(tolerances)
    mixtures = np.eye(count) if count <= MIXTURES else np.random.default_rng(0).normal(size=(count, MIXTURES))
    # A column that was all zeros leaves no room at all.
    mixtures = mixtures / column_norms(mixtures) / np.where(tolerances > 0, tolerances, 1e-100)[:, None]
    if pinned is not None:
        mixtures[pinned[~kept]] = 0.0
    directions = np.empty((len(kept), mixtures.shape[1]))
    directions[~kept], directions[kept] = mixtures, -system.combinations @ mixtures
    return Dependences(centre, directions)


def clear_combinations(system: System) -> Array:
    """`system.combinations`, with zeros for the multiples that are only rounding."""
    kept, sizes = system.kept, np.hypot(system.scale, system.factor.centre[: len(system.kept)])
    shares = np.abs(system.combinations) * system.scale[kept, None]
    rounding = ALIAS_TOLERANCE * (sizes[~kept] + sizes[kept] @ np.abs(system.combinations))
    return np.where(shares > NEGLIGIBLE * system.scale[~kept] + rounding, system.combinations, 0.0)


def entangled(system: System) -> Array:
    """For each column, whether it has a part in some dependence."""
    found = ~system.kept
    found[system.kept] = clear_combinations(system).any(axis=1)
    return found


def shortest_coef(system: System, coef: Array) -> Array:
    """Of all the coefficients that fit as well as these, those of least length."""
    combinations = clear_combinations(system)
    involved = combinations.any(axis=1)
    columns = np.append(np.flatnonzero(system.kept)[involved], np.flatnonzero(~system.kept))
    basis = np.linalg.qr(np.vstack([np.eye(involved.sum()), combinations[involved].T]))[0]  # of the rows' span
    shortest = coef.copy()
    shortest[columns] = basis @ (basis.T @ coef[columns])
    return shortest
