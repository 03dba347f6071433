"""What happens to a factor between one fit and the next: it fades, gains columns, and sheds its rounding."""

import math

import numpy as np
from msgspec.structs import replace

from downslope.linalg.dependence import NEGLIGIBLE
from downslope.linalg.factor import Factor, triangulate
from downslope.linalg.matrices import Array, column_norms
from downslope.linalg.system import ALIAS_TOLERANCE, system_of
from downslope.structs import Frozen

MIN_WEIGHT_SUM = 1e-290  # weights decay no further
MIN_COLUMN_SIZE = 1e-280  # under the squared decay factors; a smaller column is about to underflow
DECAYED_TOLERANCE = 1e-4  # relative to a column's size: the most that rows with negligible decay factors can add to it
MIN_DECAY = 1e-60  # between consecutive batches of rows, so that its cube does not underflow
RECODED_ROUNDING = 1e3  # times its own: a former baseline's column is what the others leave, with all their rounding


class DecayMoments(Frozen, eq=False):
    """What inference needs after decay, beside the model's own factor.

    Each row has a precision w and a decay factor d, which is measured relative to the latest rows' own.
    """

    latest: float  # the latest rows' absolute decay factor: 1, unless updates without rows followed them
    sums: tuple[float, float]  # of d and of d**2
    factors: tuple[Factor, ...]  # of the rows with the weights d**2 * w, and with d**3 * w

    @classmethod
    def from_factor(cls, factor: Factor) -> DecayMoments:
        """For rows that have not decayed."""
        return cls(1.0, (float(factor.mass.n), float(factor.mass.n)), (factor, factor))

    def add_rows(self, added: Factor, recoding: Array | None) -> DecayMoments:
        """`added` is the factor of the new rows, and `recoding` is as in `merge_factors`."""
        factors = tuple(
            merge_factors(faded(factor, limit_decay(factor, self.latest**power)), added, recoding)
            for power, factor in enumerate(self.factors, 2)
        )
        row_count = added.mass.n
        return DecayMoments(
            1.0, (self.sums[0] * self.latest + row_count, self.sums[1] * self.latest**2 + row_count), factors
        )


def limit_decay(factor: Factor, decay: float) -> float:
    """`decay`, raised if necessary to keep the sum of `factor`'s weights above MIN_WEIGHT_SUM."""
    return min(1.0, max(decay, MIN_WEIGHT_SUM / factor.mass.weight))


def merge_factors(old: Factor, added: Factor, recoding: Array | None) -> Factor:
    """The factor of both sets of rows. With a `recoding`, the old rows' columns become [1, x] @ recoding."""
    merged = (old if recoding is None else recoded(old, recoding)).merge(added)
    # As a level's weight decays, its mean would otherwise become the rounding error of origin + offset.
    return replace(merged, mass=merged.mass.recentre())


def faded(factor: Factor, decay: float) -> Factor:
    """With every weight times `decay`. The factor itself is of means, and stays."""
    mass = factor.mass
    log_weight = mass.log_weight + mass.n * math.log(decay)
    return replace(factor, mass=replace(mass, weight=mass.weight * decay, log_weight=log_weight))


def recoded(factor: Factor, recoding: Array) -> Factor:
    """Of the columns [1, x] @ recoding."""
    level, mix, mass = recoding[0], recoding[1:], factor.mass
    width = len(mix)
    root, origin, offset = factor.root @ mix, level + mass.origin[:width] @ mix, mass.offset[:width] @ mix
    # A difference that should be a column of zeros must not pass for one of tiny values.
    sizes = _compute_column_sizes(factor) @ np.abs(mix)
    is_empty = np.hypot(column_norms(root), origin + offset) <= ALIAS_TOLERANCE * sizes
    root[:, is_empty] = origin[is_empty] = offset[is_empty] = 0.0
    mass = replace(mass, origin=np.append(origin, mass.origin[width:]), offset=np.append(offset, mass.offset[width:]))
    found = triangulate(np.hstack([root, factor.projection]), len(level), mass, intercept=factor.intercept)
    return replace(found, residual=np.hypot(found.residual, factor.residual))


def tidied(factor: Factor, may_be_recoded: Array, decay: DecayMoments | None = None) -> Factor:
    """With its aliased columns exact again. Over many merges, their rounding would add up and pass for data.

    A coefficient that only rows of decay factor d identify has a rounding error of about EPS / d. So a column that is
    aliased under the squared decay factors becomes aliased here too, before that error is visible.
    """
    factor, tolerances = factor.triangular(), np.full(len(may_be_recoded), NEGLIGIBLE)
    if decay is not None:
        factor = _clear_columns(factor, _compute_column_sizes(decay.factors[0]) < MIN_COLUMN_SIZE)
    kept = _find_kept_columns(factor, may_be_recoded)
    if decay is not None:
        is_decayed = kept & ~_find_kept_columns(decay.factors[0], may_be_recoded)
        kept, tolerances[is_decayed] = kept & ~is_decayed, DECAYED_TOLERANCE
    if kept.all():
        return factor
    root, aside = factor.root.copy(), np.flatnonzero(~kept)
    earlier = np.flatnonzero(kept)[:, None] < aside
    basis = np.linalg.qr(root[:, kept])[0]
    exact = basis @ np.where(earlier, basis.T @ root[:, aside], 0.0)
    is_rounding = column_norms(exact - root[:, aside]) <= (tolerances * _compute_column_sizes(factor))[aside]
    root[:, aside[is_rounding]] = exact[:, is_rounding]
    return replace(factor, root=np.triu(root))


def _compute_column_sizes(factor: Factor) -> Array:
    """Each column's root mean square about zero."""
    return np.hypot(column_norms(factor.root), factor.centre[: factor.root.shape[1]])


def _find_kept_columns(factor: Factor, may_be_recoded: Array) -> Array:
    sizes = np.maximum(_compute_column_sizes(factor), MIN_COLUMN_SIZE)
    return system_of(factor, sizes=np.where(may_be_recoded, RECODED_ROUNDING * sizes, sizes)).kept


def _clear_columns(factor: Factor, is_cleared: Array) -> Factor:
    """The factor with the flagged columns zero in every row."""
    origin, offset, columns = factor.mass.origin.copy(), factor.mass.offset.copy(), np.flatnonzero(is_cleared)
    origin[columns] = offset[columns] = 0.0
    return replace(factor, root=factor.root * ~is_cleared, mass=replace(factor.mass, origin=origin, offset=offset))
