"""The effects of all factors, from their sums: the largest is eliminated exactly, and the rest are a sparse system."""

import operator
from collections.abc import Callable
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from downslope.errors import ConvergenceError
from downslope.linalg.kernels.cells import eliminate, reduced_diagonal
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.laplacian import factorize_laplacian, solve_laplacian
from downslope.linalg.matrices import EPS, Array, aligned_zeros, column_norms, or_one
from downslope.linalg.panels.cells import Cells
from downslope.linalg.threads import thread_map

TOLERANCE = 1e-12  # of a column's size: the root mean square of its residuals' means by level
FLOOR = 1e-9  # up to here, rounding in the sums of millions of rows can stop that from falling further
QUICK_PACE, PATIENCE = 0.4, 4  # after so many steps, each must shrink it to this share, or the system is formed
MOST_STEPS = 100_000
MAX_DIRECT_STEPS = 200  # of iterative refinement or conjugate gradients, with the exact factorization
MAX_PRECONDITIONED_STEPS = 3000  # of conjugate gradients with the approximate factorization
ISOLATED = 1e-11  # of a level's weight: with less than this left by the owners, it has no effect of its own
BLOCK_DAMPING = 1e-15  # of a level's weight; it keeps the approximate factor nonsingular
CHUNK_CELLS, FORMED_CELLS, SPLIT_FROM_CELLS = 1 << 21, 1 << 18, 1 << 16
MOST_PAIRS = 100  # times the cells: multiplications that forming the system may take
MOST_FILL, MOST_WORK = 4e7, 2e10  # cells and multiplications, of a band that holds the system's factor
_NO_SUMS = np.empty((0, LANES))

Operator = Callable[[Array], Array]


class ReducedSystem:
    """The Schur complement of the owner in the normal equations of the effects. Its results are not certified."""

    def __init__(self, cells: Cells, weights: Array, *, is_stiff: bool = False) -> None:
        """`weights` are those of every level. `is_stiff` says that the rows' weights differ by orders of magnitude."""
        self._cells, self._owned_weights, self._weights = cells, weights[cells.owned], weights[cells.rest]
        self._chunks = _chunks(cells, max(CHUNK_CELLS, 20 * len(cells.rest)))
        self._is_slow, self._is_stiff = False, is_stiff

    def solve(self, table: Array, sizes: Array, probe: int | None) -> Array:
        """Turn sums by level, (levels, LANES), into effects. Return the residuals of the other factors' equations.

        `sizes` are the columns' weighted norms. The column `probe` starts from random effects, and not from zeros.
        """
        cells = self._cells
        effects, sizes = np.zeros((len(cells.rest), LANES)), sizes.copy()
        if probe is not None:
            effects[:, probe] = np.random.default_rng(0).normal(size=len(effects))
            sizes[probe] = self._weights.sum() ** 0.5
        if len(cells.rest):
            residual = (table[cells.rest] - self._fitted_sums(effects, table[cells.owned])) / or_one(sizes)
            effects += self._solve_in_float64(residual) * sizes
        return self.back_substitute(table, effects)

    def solve_correction(self, sums: Array, targets: Array) -> tuple[Array, Array]:
        """Return the effects for double-double `sums`, (levels, 2, LANES), and the residuals as `solve` does.

        The residuals' norms fall by TOLERANCE, or to `targets` where those are larger.
        """
        cells, table = self._cells, aligned_zeros((len(sums), LANES))
        table[:], effects = sums[:, 0], np.zeros((len(cells.rest), LANES))
        if len(cells.rest):
            # The owners' sums can cancel nearly all of a level's sum.
            difference = sums[cells.rest] - self._sum_in_double_double(effects, sums[cells.owned])
            residual = difference[:, 0] + difference[:, 1]
            sizes = np.maximum(column_norms(residual / np.sqrt(or_one(self._weights))[:, None]), targets / TOLERANCE)
            solve = self._solve_stiff if self._is_stiff else self._solve_in_float64
            effects = solve(residual / or_one(sizes)) * sizes
        return table, self.back_substitute(table, effects)

    def project_on_null_space(self, effects: Array) -> Array:
        """From `effects` of the other factors, those that the owners' effects can cancel in every cell."""
        size = self._weights.sum() ** 0.5
        effects = effects - self._solve_in_float64(self._fitted_sums(effects) / size) * size
        return self.remove_range_component(effects) if self._is_slow else effects  # which amplifies the tolerance

    def remove_range_component(self, effects: Array) -> Array:
        """As `project_on_null_space` to float64's precision, for `effects` that are already near the null space."""
        residual = self._multiply_exactly(effects)
        sizes = or_one(np.maximum(self._errors(residual), EPS * self._weights.sum() ** 0.5 * np.abs(effects).max(0)))
        return effects - self._solve_in_float64(residual / sizes) * sizes

    def back_substitute(self, table: Array, effects: Array) -> Array:
        """Turn the sums in `table` into effects, given the other factors' `effects`. Return residuals as `solve`."""
        cells = self._cells
        if not len(cells.rest):
            table /= or_one(self._owned_weights)[:, None]
            return effects
        residual = table[cells.rest] - self._fitted_sums(effects, table[cells.owned], keep=True)
        table[cells.rest] = effects
        return residual

    def _fitted_sums(self, effects: Array, sums: Array = _NO_SUMS, *, keep: bool = False) -> Array:
        def of_chunk(first: int, last: int) -> Array:
            eliminate(
                self._cells.chunk(first, last), effects, sums[first:last], out := aligned_zeros(effects.shape), keep
            )
            return out

        return _sum_of(of_chunk, self._chunks)

    def _sum_in_double_double(self, effects: Array, sums: Array) -> Array:
        """As `_fitted_sums`. In one chunk, since adding the chunks' results would round them."""
        out = aligned_zeros((len(effects), 2, LANES))
        eliminate(self._cells.chunk(0, len(self._owned_weights)), effects, sums, out, False)
        return out

    def _multiply_exactly(self, effects: Array) -> Array:
        return self._sum_in_double_double(effects, np.empty((0, 2, LANES)))[:, 0]

    def _solve_in_float64(self, residual: Array) -> Array:
        step, jacobi = np.zeros(residual.shape), partial(np.multiply, self._inverse_diagonal[:, None])
        residual = residual * (is_free := self._inverse_diagonal[:, None] > 0)
        norm = partial(self._errors, inverse_weights=self._inverse_weights * is_free[:, 0])
        if not self._is_slow and _run_conjugate_gradient(self._fitted_sums, jacobi, norm, step, residual, None):
            return step
        self._is_slow = True
        if self._solver is not None:
            previous_error = np.inf
            for _ in range(MAX_DIRECT_STEPS):
                if not TOLERANCE < (error := norm(residual).max()) < 0.9 * previous_error:
                    break
                step += (change := np.ascontiguousarray(self._solver(residual * is_free) * is_free))
                previous_error, residual = error, residual - self._fitted_sums(change)
            if error <= TOLERANCE:
                return step
        if not self._is_stiff:  # or else corrections follow, whose products do not cancel
            multiply = self._fitted_sums if self._matrix is None else self._matrix.dot
            self._converge(multiply, jacobi, norm, step, residual, MOST_STEPS)
        return step

    def _solve_stiff(self, residual: Array) -> Array:
        """A level may be connected only by rows whose weights are below the rounding error of its own."""
        step, inverse_diagonal = np.zeros(residual.shape), 1 / or_one(self._diagonal + ISOLATED * self._weights)
        jacobi, multiply = partial(np.multiply, inverse_diagonal[:, None]), self._multiply_exactly
        if not self._is_slow and _run_conjugate_gradient(multiply, jacobi, self._errors, step, residual, None):
            return step
        self._is_slow = True
        if self._solver is not None:
            for _ in range(2):  # these steps also reach levels that are too light to count in the norm
                step += (change := np.ascontiguousarray(self._solver(residual)))
                residual -= multiply(change)
            if _run_conjugate_gradient(multiply, self._solver, self._errors, step, residual, MAX_DIRECT_STEPS):
                return step
        precondition = jacobi if self._matrix is None else self._block_preconditioner
        max_steps = MOST_STEPS if precondition is jacobi else MAX_PRECONDITIONED_STEPS
        self._converge(multiply, precondition, self._errors, step, residual, max_steps)
        return step

    def _converge(
        self, multiply: Operator, precondition: Operator, norm: Operator, step: Array, residual: Array, max_steps: int
    ) -> None:
        if not _run_conjugate_gradient(multiply, precondition, norm, step, residual, max_steps):
            raise ConvergenceError(
                f"The fixed effects did not converge in {max_steps:,} conjugate gradient iterations on "
                f"{len(self._weights):,} levels: the levels are poorly connected, or the weights very uneven. Absorb "
                "fewer or coarser factors, or drop the rows whose weight is below 1e-12 of the largest."
            )

    def _errors(self, residual: Array, inverse_weights: Array | None = None) -> Array:
        inverse_weights = self._inverse_weights if inverse_weights is None else inverse_weights
        return np.sqrt(np.einsum("i,ij,ij->j", inverse_weights, residual, residual))

    @cached_property
    def _inverse_weights(self) -> Array:
        return 1 / or_one(self._weights)

    @cached_property
    def _diagonal(self) -> Array:
        def of_chunk(first: int, last: int) -> Array:
            reduced_diagonal(self._cells.chunk(first, last), out := np.zeros(len(self._weights)))
            return out

        return _sum_of(of_chunk, self._chunks)

    @cached_property
    def _inverse_diagonal(self) -> Array:
        """Zero for the levels that float64 cannot separate from the owners."""
        return (self._diagonal > ISOLATED * self._weights) / or_one(self._diagonal)

    @cached_property
    def _matrix(self) -> Any:
        """The system itself. It is small where the levels are poorly connected, and None where it would be dear."""
        cells = self._cells
        if np.square(np.diff(cells.starts), dtype=np.float64).sum() > MOST_PAIRS * len(cells.weights) + MOST_FILL:
            return None
        return _sum_of(partial(_formed, cells), _chunks(cells, FORMED_CELLS))

    @cached_property
    def _solver(self) -> Callable[[Array], Array] | None:
        """For the system with its singular directions damped, if its factor is sure to be small."""
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import splu

        if self._matrix is None or not _has_small_factor(self._matrix):
            return None
        damped = (self._matrix + diags_array(ISOLATED * or_one(self._weights))).tocsc()
        return splu(damped, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve

    @cached_property
    def _block_preconditioner(self) -> Operator:
        """Each factor's own block of the system is a graph Laplacian, of which this has an approximate factor."""
        matrix, factors = self._matrix.tocoo(), self._cells.get_rest_factors()
        order = np.argsort(np.diff(self._matrix.indptr), kind="stable")  # the lowest degrees first
        positions = np.argsort(order)
        sources, targets = positions[matrix.row], positions[matrix.col]
        is_edge = (sources < targets) & (factors[matrix.row] == factors[matrix.col])
        damping = BLOCK_DAMPING * or_one(self._weights)[order]
        factor = factorize_laplacian(sources[is_edge], targets[is_edge], -matrix.data[is_edge], damping)

        def precondition(residual: Array) -> Array:
            solve_laplacian(factor, values := residual[order])
            return values[positions]

        return precondition


def _run_conjugate_gradient(
    multiply: Operator, precondition: Operator, norm: Operator, step: Array, residual: Array, max_steps: int | None
) -> bool:
    """Improve `step` and `residual` in place, and return whether every column reached TOLERANCE or its rounding error.

    Without `max_steps`, it stops as soon as convergence is slower than QUICK_PACE.
    """
    direction, square, initial = aligned_zeros(step.shape), np.ones(LANES), norm(residual)
    best, min_error, is_done = step.copy(), initial.copy(), initial <= TOLERANCE
    max_error = np.ones(LANES)  # the rounding error of the updated residual is relative to this
    for count in range(max_steps or MOST_STEPS):
        if is_done.all():
            step[:] = best
            return True
        if max_steps is None and count >= PATIENCE and (min_error > initial * QUICK_PACE**count)[~is_done].any():
            break
        scaled = precondition(residual)
        square, previous_square = np.einsum("ij,ij->j", residual, scaled) * ~is_done, square
        direction *= square / or_one(previous_square)
        direction += scaled
        product = multiply(direction)
        curvature = np.einsum("ij,ij->j", direction, product)
        length = np.where(curvature > 0, square, 0.0) / or_one(curvature)
        step += length * direction
        residual -= length * product
        errors = norm(residual)
        max_error = np.maximum(max_error, errors)
        np.copyto(best, step, where=(errors < min_error) & ~is_done)
        min_error = np.minimum(errors, min_error)
        has_stalled = (min_error <= FLOOR * max_error) & ((errors > 100 * min_error) | (curvature <= 0))
        is_done |= (min_error <= TOLERANCE) | has_stalled
    return False


def _chunks(cells: Cells, most: int) -> list[tuple[int, int]]:
    """Runs of owners, with about so many cells at most. There is one, or an even number."""
    total = len(cells.weights)
    count = 1 if total < SPLIT_FROM_CELLS else 2 * -(-total // (2 * most))
    edges = np.searchsorted(cells.starts, np.arange(count) * total // count).tolist()
    return list(pairwise([*edges, len(cells.starts) - 1]))


def _sum_of(of_chunk: Callable[[int, int], Any], chunks: list[tuple[int, int]]) -> Any:
    return reduce(operator.add, thread_map(lambda chunk: of_chunk(*chunk), chunks))


def _formed(cells: Cells, first: int, last: int) -> Any:
    """What some owners add to the system."""
    from scipy.sparse import csr_array

    counts = np.diff(cells.starts[first : last + 1])
    others, weights = (a[cells.starts[first] : cells.starts[last]] for a in (cells.others, cells.weights))
    if (counts == 1).any():  # they add nothing
        others, weights = (a[np.repeat(counts > 1, counts)] for a in (others, weights))
    counts, factors, size = counts[counts > 1], others.shape[1], len(cells.rest)
    starts, weights = np.append(0, np.cumsum(counts)).astype(np.int32), weights.astype(np.float64)
    ends = np.arange(len(weights) + 1, dtype=np.int32)
    by_cell = csr_array(
        (np.ones(others.size), others.ravel().view(np.int32), ends * factors), shape=(len(weights), size)
    )
    by_owner = csr_array((weights, ends[:-1], starts), shape=(len(counts), len(weights))) @ by_cell
    by_owner.data /= np.repeat(np.sqrt(np.add.reduceat(weights, starts[:-1])), np.diff(by_owner.indptr))
    weighted = by_cell.T.tocsr()
    weighted.data = weights[weighted.indices]
    return weighted @ by_cell - by_owner.T.tocsr() @ by_owner


def _has_small_factor(matrix: Any) -> bool:
    """Judged by a band that holds it, with the few levels that meet nearly all others last, as years do."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size = matrix.shape[0]
    usual = np.flatnonzero(np.diff(matrix.indptr) <= max(10 * size**0.5, 100))
    inner = matrix[usual][:, usual].tocsr()
    widths = np.zeros(len(usual))
    if inner.nnz:
        places, filled = np.argsort(reverse_cuthill_mckee(inner, symmetric_mode=True)), np.diff(inner.indptr) > 0
        widths[filled] = places[filled] - np.minimum.reduceat(places[inner.indices], inner.indptr[:-1][filled])
    widths = np.append(widths, np.zeros(size - len(usual))) + (size - len(usual))
    return bool(widths.sum() <= MOST_FILL and widths @ widths <= MOST_WORK)
