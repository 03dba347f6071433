"""Moments: the weighted means and covariances of [x, y], gathered in one pass and mergeable."""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.linalg.extended import two_sum
from downslope.linalg.kernels.products import cross_products, prepare
from downslope.linalg.kernels.tiles import kernels_can_read
from downslope.linalg.matrices import Array, as_ndarray, is_sparse, take_rows
from downslope.linalg.rows import Block, Rows
from downslope.structs import Mutable

SAMPLE_ROWS = 64
NARROW, BRIEF_CELLS = 32, 3 << 19  # within both, the kernel is done before a second thread would wake
FAR_ORIGIN = 0.94  # of a mean square: an origin four standard deviations from the mean, which costs a digit


class Mass(Mutable):
    """How many rows, how heavy, and where.

    The mean is an exact origin plus a small offset: rounded to one float, the means of nanosecond stamps
    would be too coarse to merge.
    """

    n: int
    weight: float
    log_weight: float  # the sum of the weights' logarithms, for the likelihood
    origin: Array
    offset: Array

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    def shift(self, *, intercept: bool) -> tuple[Array, Array]:
        """The centre, unrounded: subtract the first from the rows, then the second."""
        return (self.origin, self.offset) if intercept else (np.zeros(len(self.origin)),) * 2

    def recentre(self) -> Mass:
        """The same mean, with `origin` rounded from it. A first `origin` is often an input row."""
        origin, offset = two_sum(self.origin, self.offset)
        return replace(self, origin=origin, offset=offset)

    def merge(self, other: Mass) -> tuple[Mass, float, float, Array]:
        """The whole, each side's share of it, and the row g in cov = a * cov_a + b * cov_b + g'g."""
        weight = self.weight + other.weight
        mine, theirs = self.weight / weight, other.weight / weight
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        # The heavier side's origin is the nearer to the new mean.
        base, move = (self, theirs) if mine >= theirs else (other, -mine)
        logs = self.log_weight + other.log_weight
        whole = Mass(self.n + other.n, weight, logs, base.origin, base.offset + move * gap)
        return whole, mine, theirs, math.sqrt(mine * theirs) * gap


class Moments(Mutable):
    mass: Mass
    cov: Array

    def merge(self, other: Moments) -> Moments:
        with np.errstate(all="ignore"):
            mass, mine, theirs, gap = self.mass.merge(other.mass)
            cov = gap[:, None] * gap
            for start in range(0, len(cov), 64):  # in strips, so that a wide merge needs no more memory
                strip = slice(start, start + 64)
                cov[strip] += mine * self.cov[strip] + theirs * other.cov[strip]
        return Moments(mass, cov)

    def products(self, *, intercept: bool) -> Array:
        """Mean cross products: about the mean with an intercept, about zero without."""
        if intercept:
            return self.cov
        mean = self.mass.mean
        with np.errstate(all="ignore"):
            return self.cov + mean[:, None] * mean


def gather(rows: Rows, *, single: bool = False) -> Moments:
    """NaN and infinity in the rows, and overflow, show in the result as non-finite covariances."""
    if rows.known.moments is not None:
        return rows.known.moments
    whole, size = rows.known.whole, rows.width + rows.targets
    if whole is not None and rows.quick_to_read and not rows.compiled:
        return moments_of(whole, single=single)
    if rows.compiled:
        prepare(size)
        if whole is not None and size <= NARROW and rows.count * size < BRIEF_CELLS and kernels_can_read(whole):
            return moments_of(replace(whole, compiled=True), single=single)
    return rows.reduce(partial(moments_of, single=single), Moments.merge)


@np.errstate(all="ignore")
def moments_of(block: Block, *, single: bool = False) -> Moments:
    block, unit, log_weight = with_unit_weights(block)
    origin = _near_the_mean(block)
    if single and getattr(block.x, "dtype", None) == np.float32:  # so that they can be shifted as they are
        origin = origin.astype(np.float32).astype(np.float64)
    for last_try in (False, False, True):
        products = cross_products(block, origin, single=single)
        weight = float(products[-1, -1])
        products /= weight
        offset, cov = products[-1, :-1].copy(), products[:-1, :-1]
        # Subtracting a large offset would cancel digits: go again from nearer, which is rarely needed.
        far = offset * offset > FAR_ORIGIN * cov.diagonal()
        if last_try or not np.count_nonzero(far):
            break
        origin = np.where(far, origin + offset, origin)
    cov -= offset[:, None] * offset
    return Moments(Mass(len(block), weight * unit, log_weight, origin, offset), cov)


def with_unit_weights(block: Block) -> tuple[Block, float, float]:
    """The block with its largest weight made 1, that weight, and the sum of the weights' logarithms."""
    if block.w is None:
        return block, 1.0, 0.0
    unit = float(block.w.max())
    return replace(block, w=block.w / unit), unit, float(np.log(block.w).sum())


def _near_the_mean(block: Block) -> Array:
    rows = slice(None, None, 1 + len(block) // SAMPLE_ROWS)
    sample = np.concatenate([as_ndarray(take_rows(block.x, rows)), block.y[rows]], axis=1, dtype=np.float64)
    shares = np.full(len(sample), 1 / len(sample)) if block.w is None else block.w[rows] / block.w[rows].sum()
    origin = sample[0] + shares.dot(sample - sample[0])  # exact for a constant column
    if is_sparse(block.x):
        origin[2 * np.count_nonzero(sample, axis=0) <= len(sample)] = 0.0  # these stay sparse
    return origin
