"""The mixes of levels that a panel's rows have: all that its effects need to know of how the factors cross."""

from copy import copy
from itertools import combinations
from typing import NamedTuple

import numpy as np

from downslope.linalg.kernels import cells as kernels
from downslope.linalg.kernels.tiles import NO_WEIGHTS
from downslope.linalg.matrices import Array

WAITING_ROWS = 1 << 22  # are sorted in at once, or a third as many as there are cells, so that the work stays linear


class Components(NamedTuple):
    """Of the two factors that have the most: the sets of their levels that never meet."""

    number: int
    factors: tuple[int, int]
    of_level: Array  # a number for each level's set, which means nothing in other factors


class Cells:
    """As `kernels.cells` has them. The owner is the factor with the most levels."""

    def __init__(self, edges: Array) -> None:
        """`edges` are where each factor's levels begin, and the last one's end."""
        self._edges, self._owner = edges, int(np.diff(edges).argmax())
        self.owned = slice(int(edges[self._owner]), int(edges[self._owner + 1]))
        self.rest = np.r_[: self.owned.start, self.owned.stop : edges[-1]]  # the levels, as `others` numbers them
        self.starts = np.zeros(self.owned.stop - self.owned.start + 1, np.intp)
        self.others, self.weights = np.empty((0, len(edges) - 2), np.uint32), np.empty(0, np.uint32)
        self._waiting: list[tuple[Array, Array]] = []
        self._placed = np.zeros(len(self.starts) - 1, np.intp)

    def add(self, levels: Array, w: Array | None, counts: Array) -> None:
        """`counts` are every level's rows so far."""
        if len(self.rest):
            self._waiting.append((levels, NO_WEIGHTS if w is None else w.copy()))
            if sum(len(levels) for levels, _ in self._waiting) > max(WAITING_ROWS, len(self.weights) // 3):
                self.sort(counts)

    def sort(self, counts: Array) -> None:
        if not self._waiting:
            return
        so_far = counts[self.owned].astype(np.intp)
        starts = np.append(0, np.cumsum(np.diff(self.starts) + so_far - self._placed))
        dtype = np.float64 if len(self._waiting[0][1]) or so_far.max() >= 2**32 else np.uint32  # counts take less room
        others, weights = np.empty((starts[-1], self.others.shape[1]), np.uint32), np.empty(starts[-1], dtype)
        cursors = starts[:-1].copy()
        if len(self.weights):
            kernels.place_cells(self.starts, self.others, self.weights, cursors, others, weights)
        self.starts, self.others, self.weights, self._placed = starts, others, weights, so_far
        while self._waiting:
            kernels.place_rows(
                *self._waiting.pop(), self._owner, self.owned.start, self.owned.stop, cursors, others, weights
            )
        kernels.join_alike(starts, others, weights)
        self.others, self.weights = (a[: starts[-1]] for a in (others, weights))
        if 2 * starts[-1] < len(weights):
            self.others, self.weights = self.others.copy(), self.weights.copy()

    def chunk(self, first: int, last: int) -> kernels.Chunk:
        """Those of some owners."""
        return self.starts[first : last + 1], self.others, self.weights, (0,) * self.others.shape[1]

    def without_singles(self, counts: Array) -> tuple[Array, Array]:
        """Each level's rows once no row is alone in a level, and flags for the cells that are left."""
        left, kept = counts.astype(np.intp), np.ones(len(self.weights), dtype=bool)
        if not len(self.rest):
            left[left == 1] = 0
        elif (left == 1).any():
            moved = np.append(left[self.rest], left[self.owned])
            kernels.peel(self.starts, self.others, moved, kept)
            left[self.rest], left[self.owned] = np.split(moved, [len(self.rest)])
        return left, kept

    def copy_with_unit_weights(self) -> Cells:
        unweighted = copy(self)
        unweighted.weights = np.ones(len(self.weights), np.uint32)
        return unweighted

    def get_rest_factors(self) -> Array:
        """The factor of each level in `rest`."""
        return np.repeat(np.arange(len(self._edges) - 1), np.diff(self._edges))[self.rest]

    def count_by_level(self) -> Array:
        """The number of cells of each level."""
        counts = np.empty(self._edges[-1])
        counts[self.owned] = np.diff(self.starts)
        counts[self.rest] = np.bincount(self.others.ravel(), minlength=len(self.rest))
        return counts

    def compute_max_fitted(self, effects: Array) -> float:
        """The largest absolute sum of a cell's `effects`, which are by level."""
        chunk = self.chunk(0, len(self.starts) - 1)
        return kernels.compute_max_fitted(chunk, effects[self.owned].copy(), effects[self.rest])

    def components(self, counts: Array, kept: Array, *, with_owner: bool = False) -> Components | None:
        """From the results of `without_singles`. None for a single factor. `with_owner` restricts the pair."""
        pairs = [pair for pair in combinations(range(len(self._edges) - 1), 2) if self._owner in pair or not with_owner]
        return max((self._of_pair(pair, counts, kept) for pair in pairs), key=lambda own: own.number, default=None)

    def _of_pair(self, pair: tuple[int, int], counts: Array, kept: Array) -> Components:
        factors = [factor for factor in pair if factor != self._owner]
        first, second = [-1, *(factor - (factor > self._owner) for factor in factors)][-2:]
        levels = sum(int(np.count_nonzero(counts[self._edges[k] : self._edges[k + 1]])) for k in factors)
        parents, of_level = np.arange(len(self.rest)), np.zeros(len(counts), np.intp)
        count = kernels.connect(self.starts, self.others, kept, first, second, parents, levels)
        if count > 1:
            for _ in range(len(parents).bit_length()):  # each step halves the depth of the trees
                parents = parents[parents]
            of_level[self.rest] = parents
            of_cell = np.append(np.where(kept, parents.astype(np.int32)[self.others[:, second]], 0), 0)
            of_level[self.owned] = np.maximum.reduceat(of_cell, self.starts[:-1])
        return Components(count, pair, of_level)
