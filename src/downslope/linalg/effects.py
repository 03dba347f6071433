"""Effects: what the levels of absorbed factors add to a line."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block
from downslope.structs import Frozen


class Effects(Frozen, eq=False):
    """The levels of all the factors are numbered together."""

    edges: Array  # where each factor's levels begin, and the last one's end
    values: Array  # (levels, targets); NaN where no row was fitted
    rows: Array  # those fitted, by level
    average: Array  # by target, of their sum over the fitted rows
    rank: int
    singles: int  # rows that were dropped as alone in a level

    def of_targets(self, which: slice) -> Effects:
        return replace(self, values=self.values[:, which], average=self.average[which])

    def of(self, block: Block) -> Array:
        """For each row; the average for rows that are in no level, as those along a plotted line."""
        return self.average if block.levels is None else by_level(self.values, block.levels)

    def were_fitted(self, block: Block) -> Array:
        return in_fitted_levels(self._unfitted, block)

    @cached_property
    def _unfitted(self) -> Array:
        return self.rows == 0

    def counts(self) -> list[int]:
        """Each factor's fitted levels."""
        return [int(np.count_nonzero(self.rows[low:high])) for low, high in pairwise(self.edges)]


def by_level(table: Array, levels: Array) -> Array:
    """For each row, the sum over its levels."""
    total = table.take(levels[:, 0], axis=0)
    for column in levels.T[1:]:
        total += table.take(column, axis=0)
    return total


def in_fitted_levels(unfitted: Array, block: Block) -> Array:
    """For each row, from a flag for each level."""
    assert block.levels is not None
    return ~by_level(unfitted, block.levels)
