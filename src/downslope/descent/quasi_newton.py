"""Descent on any function without a rate: BFGS, and the test of whether it has found a minimum."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from downslope.descent.bfgs import DENSE_LIMIT, Point, Search
from downslope.descent.loop import Observation
from downslope.descent.problem import BlackBox, Problem, flat
from downslope.descent.settings import DEFAULT_TOL, Descent
from downslope.descent.torch_engines import torch
from downslope.errors import DataError, DivergenceError
from downslope.linalg.matrices import EPS, Array, or_one

FLATTEST = 1e-15  # of the Hessian's diagonal: a smaller curvature is rounding
RANDOM_LOSS = 1e-5  # two evaluations that differ by this share differ by more than float32's rounding
NOISE = 16  # roundings, in a loss
IDLE_STEPS = 5  # in a row that gain nothing, after which a search has stalled
NEAR_ZERO = 1e-2  # of a parameter's largest size so far: changes to a smaller one are relative to this
FREE_STEPS = 20  # of a second search, which count as no epochs; a smooth function needs no more
MOST_SEARCHES, MOST_SETBACKS = 30, 4
PROBE, MOST_PROBED = 0.02, 20  # a share of each parameter's size, and for how many parameters it is tried


class QuasiNewton(BlackBox):
    """An iteration an epoch.

    A search can stall in a narrow valley or at a kink, so a stall proves nothing. Another search then starts from
    a point nearby. It has converged only if that one ends in the same place, or as low.
    """

    max_epochs = 30_000

    def __init__(self, problem: Problem, settings: Descent) -> None:
        super().__init__(problem, settings)
        self._precision = max(EPS, *(torch.finfo(parameter.dtype).eps for parameter in problem.parameters))
        self._largest, self._generator = np.abs(self.position), np.random.default_rng(0)
        self._at_rest: Literal["converged", "stuck"] | None = None
        self._points = self._descent()

    def step(self, epoch: int) -> None:
        self.position = next(self._points, self.position)
        self.problem.move_to(self.position)
        if self.settings.record == "step":
            self.record_step()

    def observe(self) -> Observation:
        return super().observe()._replace(at_rest=self._at_rest)

    def remedy(self, epochs: int) -> tuple[str, float | None]:
        return "The function may have no minimum.", None

    def _descent(self) -> Iterator[Array]:
        """The best position after each epoch."""
        best = start = self._first_point()
        for best in self._search(start, None, self.settings.tol or DEFAULT_TOL):
            yield best.position
        setbacks = 0
        for attempt in range(MOST_SEARCHES):
            end = start = self._nudged(best)
            # The Hessian opens up narrow valleys, but is blind to kinks and can mislead there.
            inverse = None if attempt % 2 else self._inverse_hessian(start)
            for count, end in enumerate(self._search(start, inverse, DEFAULT_TOL)):
                if count >= FREE_STEPS:
                    yield (end if end.loss < best.loss else best).position
            agreed = self._agree(best, end, start)
            if agreed and (lower := self._lower_neighbour(end, start)):
                end, agreed = lower, False
            if agreed:
                self.distance = min(self.distance, self._gap(best, end))
            is_lower = end.loss <= best.loss + NOISE * self._precision * abs(best.loss)
            best, setbacks = (end, 0) if is_lower else (best, setbacks + 1)
            if agreed or setbacks == MOST_SETBACKS:
                break
            yield best.position
        self._at_rest = "converged" if agreed else "stuck"
        yield best.position

    def _first_point(self) -> Point:
        point = self._evaluate(self.position)
        if abs(self._evaluate(self.position).loss - point.loss) > RANDOM_LOSS * abs(point.loss):
            raise DataError("BFGS cannot follow a random loss (dropout?). Give a learning_rate or an optimizer.")
        if not point.is_finite:
            raise DivergenceError("The gradient is not finite at the present values. Start from other values.")
        return point

    def _search(self, start: Point, inverse: Array | None, tol: float) -> Iterator[Point]:
        """Each point of a search, until it stalls."""
        noise = NOISE * self._precision
        search, lowest, idle = Search(self._evaluate, start, inverse, noise), start.loss, 0
        for _ in range((self.settings.epochs or self.max_epochs) + FREE_STEPS + 1):
            before = search.here
            if idle >= IDLE_STEPS or not search.step():
                return
            here, self._largest = search.here, np.maximum(self._largest, np.abs(search.here.position))
            moved = self._gap(before, here)
            if moved > (self.settings.tol or DEFAULT_TOL):  # only a second search can say that it is less
                self.distance = min(moved, 1.0)
            idle = 0 if moved > tol and here.loss < lowest - noise * abs(lowest) else idle + 1
            lowest = min(lowest, here.loss)
            yield here

    def _sizes(self, point: Point) -> Array:
        sizes = np.abs(point.position) + NEAR_ZERO * self._largest
        return np.where(sizes > 0, sizes, sizes.max() or 1.0)

    def _gap(self, first: Point, second: Point) -> float:
        return float(np.max(np.abs(second.position - first.position) / self._sizes(second)))

    def _nudged(self, point: Point) -> Point:
        """Where the function is not defined, less far; and in the end, not at all."""
        for reach in self._precision**0.2 * 0.5 ** np.arange(20):
            change = reach * self._sizes(point) * self._generator.normal(size=len(point.position))
            if (nudged := self._evaluate(point.position + change)).is_finite:
                return nudged
        return point

    def _lower_neighbour(self, point: Point, nudged: Point) -> Point | None:
        """Searches from one side agree on a shelf, such as that of x³ at 0, which falls away on the other.

        Of many parameters, those are probed whose gradient changed the least on the way from `nudged`.
        """
        sizes = self._sizes(point)
        curvatures = (
            np.abs(nudged.gradient - point.gradient) * sizes**2 / or_one(np.abs(nudged.position - point.position))
        )
        indices = np.sort(np.argsort(curvatures)[:MOST_PROBED])
        steps = np.zeros((len(indices), len(sizes)))
        steps[np.arange(len(indices)), indices] = PROBE * sizes[indices]
        neighbours = (self._evaluate(point.position + step) for step in [*steps, *-steps])
        level = point.loss - 4 * NOISE * self._precision * abs(point.loss)
        return next((neighbour for neighbour in neighbours if neighbour.is_finite and neighbour.loss < level), None)

    def _agree(self, best: Point, end: Point, nudged: Point) -> bool:
        """As low counts too, since a minimum need not be a single point."""
        rounding = self._precision * (4 * NOISE * abs(best.loss) + abs(nudged.loss - best.loss))
        return abs(end.loss - best.loss) <= rounding or self._gap(best, end) <= self._precision ** (1 / 3)

    def _evaluate(self, position: Array) -> Point:
        problem, loss, gradient = self.problem, 0.0, np.zeros(len(position))
        problem.move_to(position)
        for share in problem.shares():
            loss += share.item()
            gradient += flat(torch.autograd.grad(share, problem.parameters, materialize_grads=True))
            if share.is_floating_point():
                self._precision = max(self._precision, torch.finfo(share.dtype).eps)
        return Point(problem.position(), loss, gradient)  # as the parameters' own type has rounded it

    def _inverse_hessian(self, point: Point) -> Array | None:
        """With every curvature taken as positive."""
        if (size := len(point.position)) > DENSE_LIMIT:
            return None
        self.problem.move_to(point.position)
        hessian = np.zeros((size, size))
        try:
            for share in self.problem.bowl_shares():
                hessian += list(map(self.problem.curvature_times(share), np.eye(size)))
        except RuntimeError:  # not twice differentiable
            return None
        if not (hessian.any() and np.isfinite(hessian).all()):
            return None
        scale = or_one(np.sqrt(np.abs(hessian.diagonal())))
        values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
        axes = vectors / np.sqrt(np.maximum(np.abs(values), FLATTEST)) / scale[:, None]
        return axes @ axes.T
