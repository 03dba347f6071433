"""What groups and windows share: many small problems, solved from their sums in float64, or where that would
lose digits, in twice the precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.matrices import Array, aligned_zeros, as_ndarray
from downslope.linalg.rows import Block

WIDEST_RANGE = 1e75  # of values and weights, either way: a weighted square then keeps every digit of a pair
SAMPLE_ROWS = 256


class Shape(NamedTuple):
    """Of the problems, and so of the kernels' tables."""

    width: int
    targets: int
    intercept: bool

    @property
    def size(self) -> int:
        return 1 + self.width + self.targets

    @property
    def products(self) -> int:
        return self.size * (self.size + 1) // 2

    @property
    def pairs(self) -> tuple[Array, Array]:
        """For each product, its later column and its earlier one."""
        return np.tri(self.size, dtype=bool).nonzero()

    @property
    def fields(self) -> int:
        """The results: n; for each target, estimates, errors and R2; and whether float64 left any in doubt."""
        return 2 + self.targets * (2 * self.width + 3)

    def split(self, results: Array) -> tuple[Array, Array, Array]:
        """The estimates, errors and R2, from results along the first axis. The targets then come first."""
        terms = self.width + 1
        by_target = results[1 : self.fields - 1].reshape(self.targets, 2 * terms + 1, -1)
        return by_target[:, :terms], by_target[:, terms:-1], by_target[:, -1]


def table_of(*rows: int, paired: bool) -> Array:
    return aligned_zeros((*rows, 2, LANES) if paired else (*rows, LANES))


def require_range(block: Block, name_of: Callable[[int], str]) -> None:
    """Some of its rows show whether a column is in a unit whose squares would underflow."""
    sample = replace(block, inputs=None).take(slice(None, None, 1 + len(block) // SAMPLE_ROWS))
    cells = np.hstack(
        [as_ndarray(sample.x), sample.y, np.ones((len(sample), 1)) if sample.w is None else sample.w[:, None]]
    )
    largest = np.abs(cells).max(axis=0)
    if len(odd := np.flatnonzero((largest > WIDEST_RANGE) | ((largest < 1 / WIDEST_RANGE) & (largest > 0)))):
        raise out_of_range(name_of(odd[0]) if odd[0] < len(largest) - 1 else "The column of weights")


def out_of_range(name: str = "A column") -> DataError:
    return DataError(
        f"{name} has values beyond {WIDEST_RANGE:g}, or all under {1 / WIDEST_RANGE:g}, which groups and windows "
        "cannot take. Change its unit."
    )
