"""A Bowl is the squared error in standardised units. This one is given by all the columns' cross products."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from downslope.linalg.factor import Factor
from downslope.linalg.lasso.active_set import ActiveSet
from downslope.linalg.lasso.costs import Costs, Units, Watch
from downslope.linalg.matrices import Array, column_norms
from downslope.linalg.moments import Moments
from downslope.linalg.threads import workers

CORRECTIONS = 2  # from the factor; each gains as many digits as cross products have


class Solutions(NamedTuple):
    values: Array  # a row of coefficients for each penalty
    violations: Array  # each one's largest violation of the optimality conditions, over all the columns


class Bowl(ABC):
    units: Units

    @abstractmethod
    def path(self, target: int, costs: Costs, penalties: Array, watch: Watch, *, rough: bool = False) -> Solutions:
        """The optimum at each of the falling penalties. With `rough`, three digits will do."""

    @abstractmethod
    def compute_gram(self, columns: Array) -> Array | None:
        """Of these columns; None where it would be singular or too large."""

    @abstractmethod
    def pulls(self, target: int, u: Array) -> Array:
        """Minus half the gradient, at each row of coefficients."""


class Products(Bowl):
    def __init__(self, products: Array, units: Units, factor: Factor | None = None) -> None:
        """`products` are those of [x, y]. A factor makes the solutions more accurate."""
        inverse, width = units.inverse, units.width
        self.units, self._factor = units, factor
        self._gram = products[:width, :width] * inverse[:width]
        self._gram *= inverse[:width, None]
        self._linear = products[width:, :width] * inverse[:width] * inverse[width:, None]

    @classmethod
    def of_moments(cls, moments: Moments, width: int, *, intercept: bool) -> Products:
        products = moments.products(intercept=intercept)
        return cls(products, Units(width, moments.mass.mean, np.sqrt(np.maximum(products.diagonal(), 0.0)), intercept))

    @classmethod
    def of_factor(cls, factor: Factor) -> Products:
        products = np.vstack([factor.root.T @ factor.root, factor.projection.T @ factor.root])
        return cls(products, units_of(factor), factor)

    def path(self, target: int, costs: Costs, penalties: Array, watch: Watch, *, rough: bool = False) -> Solutions:
        solver, found = ActiveSet(self._gram), np.empty((len(penalties), len(self._gram)))
        solver.fill(np.arange(len(self._gram)), self._linear[target], costs)
        for number, l1 in enumerate(penalties):
            found[number] = solver.solve(l1, watch)
            for _ in range(0 if self._factor is None else CORRECTIONS):
                solver.start_again_from(self.pulls(target, found[number]))
                found[number] = solver.solve(l1, watch)
            watch.tick(1)
        # BLAS's threads would spin after so small a product, and slow the next pass over the rows.
        with workers.hold() if len(penalties) > 1 else nullcontext():
            violations = costs.compute_violations(found, self.pulls(target, found), penalties[:, None])
        return Solutions(found, violations.max(axis=1, initial=0.0))

    def compute_gram(self, columns: Array) -> Array:
        return self._gram[np.ix_(columns, columns)]

    def pulls(self, target: int, u: Array) -> Array:
        if (factor := self._factor) is None:
            return self._linear[target] - u @ self._gram
        inverse, width = self.units.inverse, self.units.width
        misfit = factor.projection[:, target] * inverse[width + target] - (u * inverse[:width]) @ factor.root.T
        return misfit @ factor.root * inverse[:width]


def units_of(factor: Factor) -> Units:
    return Units(
        factor.root.shape[1], factor.mass.mean, np.append(column_norms(factor.root), factor.spread()), factor.intercept
    )
