"""The redundancies among three or more factors: the effects whose sum is zero in every row.

Connected components give those of one pair of factors. The others are the null space's projection on the remaining
factors, which random null vectors span. They depend on which levels occur together, and not on the weights.
"""

from itertools import pairwise

import numpy as np

from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.matrices import Array, aligned_zeros
from downslope.linalg.panels.cells import Cells, Components
from downslope.linalg.panels.reduced import ReducedSystem

NULL_TOLERANCE = 1e-5  # a singular value of null vectors that started with unit variance; below it, solver error
OVERSAMPLING = 4  # null vectors beyond the rank, which keep the last singular value away from zero
MAX_VECTORS, MAX_ELEMENTS = 2048, 50_000_000


def has_extra_redundancies(null_vector: Array, edges: Array, counts: Array, components: Components) -> bool:
    """Whether a random `null_vector` varies within a factor outside the pair, so that its constant is not all."""
    spans = [slice(*span) for factor, span in enumerate(pairwise(edges)) if factor not in components.factors]
    return any(np.ptp(null_vector[span][counts[span] > 0]) > NULL_TOLERANCE / 10 for span in spans)


class Redundancies:
    """Those outside the pair of `components`, which must include the owner.

    Attributes:
        count: Their number, which includes one constant for each factor outside the pair.
        is_complete: False if there are more than MAX_VECTORS and MAX_ELEMENTS allow, so that `count` is a lower bound.
    """

    def __init__(self, cells: Cells, counts: Array, components: Components) -> None:
        self._cells, self._level_count = cells, len(counts)
        self._system = ReducedSystem(cells.copy_with_unit_weights(), cells.count_by_level())
        is_outside = ~np.isin(cells.get_rest_factors(), components.factors) & (counts[cells.rest] > 0)
        self._levels, rng = cells.rest[is_outside], np.random.default_rng(0)
        max_batches = max(1, min(MAX_VECTORS, MAX_ELEMENTS // len(cells.rest)) // LANES)
        batches, next_check = [], 1
        for batch_count in range(1, max_batches + 1):
            batches.append(self._system.project_on_null_space(rng.normal(size=(len(cells.rest), LANES))))
            if batch_count < min(next_check, max_batches):
                continue
            vectors, next_check = np.hstack(batches), batch_count + 1 + batch_count // 2
            left, singular_values, right = np.linalg.svd(vectors[is_outside], full_matrices=False)
            self.count = count = int(np.count_nonzero(singular_values > NULL_TOLERANCE))
            self.is_complete = count + OVERSAMPLING <= vectors.shape[1] or count == len(self._levels)
            if self.is_complete:
                break
        # The null vectors, combined so as to be orthonormal on the levels outside the pair.
        self._basis, self._outside_basis = vectors @ (right[:count].T / singular_values[:count]), left[:, :count]

    def normalize(self, effects: Array) -> None:
        """In place, choose the equivalent `effects` with the least sum of squares outside the pair."""
        for start in range(0, effects.shape[1], LANES):
            columns = effects[:, start : start + LANES]
            shift, table = aligned_zeros((len(self._basis), LANES)), aligned_zeros((self._level_count, LANES))
            shift[:, : columns.shape[1]] = self._basis @ (self._outside_basis.T @ columns[self._levels])
            shift = self._system.remove_range_component(shift)
            self._system.back_substitute(table, shift)
            columns -= table[:, : columns.shape[1]]
