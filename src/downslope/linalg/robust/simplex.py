"""The exact solver of quantile regression on rows in memory: Barrodale and Roberts's long-step simplex method.

A vertex is a fit through as many rows as it has parameters, its basis. Every other row has the dual value
`q * weight` above the fit and `(q - 1) * weight` below it. The vertex is optimal if dual values between those bounds
for the basis rows make `design @ duals` zero. That test uses only the residuals' signs, so no outlier can swamp it,
and double-double sums, so that rows of small weight count beside rows of large weight.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from downslope.linalg import extended
from downslope.linalg.kernels.simplex import combine_rows, multiply_extended, select_basis, solve_refined
from downslope.linalg.matrices import EPS, Array

MAX_PIVOTS_PER_PARAMETER = 500
REFACTORIZATION_INTERVAL = 20  # pivots
QUANTILE_SHIFT = 1e-14  # lowers q by this fraction, which selects the lowest of several optimal fits
TIE_BREAK = 1e-16  # times the least weight: a fixed gradient that selects among the optima that remain
INDEPENDENCE_TOLERANCES = (1e-7, 1e-13)  # the second for nearly collinear columns
CANCELLATION = 4 * EPS  # a sum within this fraction of its terms is zero
DUAL_TOLERANCE = 1e-10  # of a basis row's weight
# Residuals that nearly tie can make the method cycle. It then perturbs the response by these fractions of its terms.
RESPONSE_SHIFTS = (1e-12, 1e-10, 1e-9)


class QuantileProgram(NamedTuple):
    """Minimize `weights @ check_loss(response - coefficients @ design) - frozen_gradient @ coefficients`."""

    observations: Array  # the design's rows and then the response, with a column for each observation
    weights: Array
    q: float
    frozen_gradient: extended.Pair  # `design @ duals` of the rows that are not among the observations
    scales: Array  # the magnitude of each of the design's rows
    perturbation: Array  # an infinitesimal multiple of it is added to the response, so that no residuals tie
    response_scale: float  # a typical magnitude of the response, which no outlier can inflate


class Vertex(NamedTuple):
    coefficients: Array
    basis: Array
    is_unique: bool


def make_perturbation(count: int) -> Array:
    """Pseudorandom values in [0, 1)."""
    values = 1e4 * np.sqrt(np.arange(count) + np.pi)
    return values - np.floor(values)


def compute_dual_bounds(weights: Any, q: float) -> tuple[Any, Any]:
    shifted_q = q * (1 - QUANTILE_SHIFT)
    return (shifted_q - 1) * weights, shifted_q * weights


def solve_program(program: QuantileProgram, candidates: Array) -> Vertex | None:
    """Start from the first independent `candidates`. None if there is no minimum, or it is not reached."""
    design = program.observations[:-1]
    for tolerance in INDEPENDENCE_TOLERANCES:
        if len(basis := select_basis(design, candidates, program.scales, tolerance)) == len(design):
            with suppress(np.linalg.LinAlgError):
                return _Simplex(program, basis).solve()
    return None


class _Simplex:
    def __init__(self, program: QuantileProgram, basis: Array) -> None:
        self._program, self._basis, self._design = program, basis, program.observations[:-1]
        self._lower, self._upper = compute_dual_bounds(program.weights, program.q)
        self._zeros, self._duals = np.zeros(len(basis)), np.zeros(len(program.weights))
        tie_break = TIE_BREAK * program.weights.min() * program.scales * make_perturbation(len(basis))
        self._gradient = extended.add(program.frozen_gradient, (self._zeros, -tie_break))
        self._observations, self._dual_tolerance, self._residual_tolerance = program.observations, 0.0, CANCELLATION
        self._factorize()

    def solve(self) -> Vertex | None:
        basis, shifts = self._basis, iter(RESPONSE_SHIFTS)
        visited: set[int] = set()
        for pivot_count in range(1, MAX_PIVOTS_PER_PARAMETER * (len(basis) + 1)):
            if (key := hash(np.sort(basis).tobytes())) in visited:
                if (shift := next(shifts, None)) is None:
                    return None
                self._perturb_response(shift)
                visited.clear()
            visited.add(key)
            self._update_duals()
            weights = self._program.weights[basis]
            duals, duals_low, errors = solve_refined(self._matrix, self._inverse, *map(np.negative, self._gradient))
            above, below = (duals - self._upper[basis]) + duals_low, (self._lower[basis] - duals) - duals_low
            violations, signs = np.maximum(above, below), np.where(above > below, -1.0, 1.0)
            excess = violations - errors - self._dual_tolerance * weights
            if not (excess > 0).any():
                if not (errors <= DUAL_TOLERANCE * weights).all():
                    return None
                flat_edges = np.flatnonzero(violations >= -10 * DUAL_TOLERANCE * weights).tolist()
                coefficients = self._compute_coefficients()
                return Vertex(coefficients, basis, all(self._is_blocked(j, signs[j]) for j in flat_edges))
            leaving = int(excess.argmax())
            if (entering := self._find_entering_row(leaving, signs[leaving], violations[leaving])) is None:
                return None
            self._exchange_rows(leaving, entering, refactorize=pivot_count % REFACTORIZATION_INTERVAL == 0)
        return None

    def _perturb_response(self, shift: float) -> None:
        program = self._program
        magnitudes = np.abs(np.append(self._coefficients, 1.0)) @ np.abs(program.observations) + program.response_scale
        self._observations = np.vstack(
            [self._design, program.observations[-1] + shift * magnitudes * program.perturbation]
        )
        self._dual_tolerance, self._residual_tolerance = DUAL_TOLERANCE, 0.0

    def _compute_coefficients(self) -> Array:
        """Of the final basis, with zeros in place of remainders such as 0.1 + 0.2 - 0.3. Also flags its tied rows."""
        program, coefficients = self._program, self._coefficients
        if self._observations is not program.observations:
            coefficients = self._interpolate(program.observations[-1, self._basis])
            multipliers = np.append(-coefficients, 1.0)
            self._is_tied = combine_rows(program.observations, multipliers, RESPONSE_SHIFTS[0]) == 0
        negligible = 4 * CANCELLATION * program.response_scale
        for index in np.flatnonzero(np.abs(coefficients) * program.scales <= negligible):
            coefficients[index] *= abs(coefficients[index]) * np.abs(self._design[index]).max() > negligible
        return coefficients

    def _factorize(self) -> None:
        self._matrix = self._design.take(self._basis, axis=1)
        self._inverse = np.linalg.inv(self._matrix)

    def _exchange_rows(self, leaving: int, entering: int, *, refactorize: bool) -> None:
        """Update the inverse by Sherman and Morrison's formula, unless the pivot would cost it digits."""
        self._basis[leaving], self._matrix[:, leaving] = entering, self._design[:, entering]
        column = self._inverse @ self._design[:, entering]
        if refactorize or not 1e-2 * max(np.abs(column).max(), 1.0) < abs(column[leaving]) < 1e2:
            return self._factorize()
        pivot_row = self._inverse[leaving] / column[leaving]
        self._inverse -= column[:, None] * pivot_row
        self._inverse[leaving] = pivot_row

    def _interpolate(self, values: Array) -> Array:
        """The coefficients whose fitted values on the basis rows are `values`."""
        return solve_refined(self._matrix.T.copy(), self._inverse.T.copy(), values, self._zeros)[0]

    def _update_duals(self) -> None:
        """Set the coefficients, the residuals, and the duals of the rows outside the basis with their gradient."""
        observations, perturbation, basis = self._observations, self._program.perturbation, self._basis
        self._coefficients = self._interpolate(observations[-1, basis])
        self._residuals = combine_rows(observations, np.append(-self._coefficients, 1.0), self._residual_tolerance)
        self._residuals[basis] = 0.0
        self._is_tied = np.abs(self._residuals) <= self._residual_tolerance * self._program.response_scale
        if np.count_nonzero(self._is_tied) > len(basis):  # those rows take their residuals from the perturbation
            perturbed = perturbation - self._interpolate(perturbation[basis]) @ self._design
            np.copyto(self._residuals, perturbed, where=self._is_tied)
        duals = np.where(self._residuals < 0, self._lower, self._upper)
        duals[basis] = 0.0
        changed = np.flatnonzero(duals != self._duals)
        rows = self._design.take(changed, axis=1)
        self._gradient = extended.add(self._gradient, multiply_extended(rows, duals[changed]))
        if self._duals.any():
            self._gradient = extended.add(self._gradient, multiply_extended(rows, -self._duals[changed]))
        self._duals = duals

    def _find_crossing_rows(self, leaving: int, sign: float) -> tuple[Array, Array]:
        """Along the edge that frees one basis row: the rows that the fit approaches, and its rate at each."""
        edge = self._zeros.copy()
        edge[leaving] = sign
        rates = combine_rows(self._design, self._interpolate(edge), CANCELLATION)
        crossing = np.flatnonzero(np.sign(rates) * self._duals > 0)
        return crossing, rates[crossing]

    @np.errstate(over="ignore")
    def _find_entering_row(self, leaving: int, sign: float, descent_rate: float) -> int | None:
        """Exact line search: the row at which the loss stops falling. None if it never does."""
        crossing, rates = self._find_crossing_rows(leaving, sign)
        is_tied = self._is_tied[crossing]
        for subset in (is_tied, ~is_tied):
            rows, subset_rates = crossing[subset], rates[subset]
            order = np.argsort(self._residuals[rows] / subset_rates)
            slopes = np.cumsum((self._program.weights[rows] * np.abs(subset_rates))[order])
            if (index := np.searchsorted(slopes, descent_rate)) < len(rows):
                return int(rows[order[index]])
            descent_rate -= slopes[-1] if len(rows) else 0.0
        return None

    def _is_blocked(self, leaving: int, sign: float) -> bool:
        """Whether a row on the fit would change side at once along this edge."""
        return bool(self._is_tied[self._find_crossing_rows(leaving, sign)[0]].any())
