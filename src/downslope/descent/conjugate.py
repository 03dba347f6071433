"""Automatic full-batch descent: conjugate gradients on the factor."""

from collections.abc import Iterator

import numpy as np

from downslope.descent.automatic import MAX_NEWTON_STEPS, Automatic
from downslope.descent.objective import Objective
from downslope.descent.walk import Trail
from downslope.linalg.matrices import Array, or_one

MAX_CONJUGATE_STEPS = 300  # each keeps a gradient, so this bounds the memory
NO_GRADIENT = 1e-200  # a square; the step's length would underflow


class ConjugateGradients(Automatic):
    max_epochs = MAX_CONJUGATE_STEPS + MAX_NEWTON_STEPS + 1

    def own_steps(self, trail: Trail) -> Iterator[Array]:
        for columns in zip(*(_walk(self.objective, target, coef) for target, coef in enumerate(self.coef.T))):
            yield np.stack(columns, axis=1)


def _walk(objective: Objective, target: int, start: Array) -> Iterator[Array]:
    """One target's coefficients after each step. The walk itself is in units where every column has size 1."""
    system = objective.system
    # With more columns than rows, only the penalty's own scale keeps the walk within the span of the rows.
    in_row_span = system.penalty is not None and system.whitener.shape[1] < len(system.scale)
    size = np.sqrt(objective.penalty) if in_row_span else or_one(system.scale)
    root, damping = objective.factor.root / size * system.kept, objective.penalty / size / size
    projection, to_coef = objective.factor.projection[:, target] / objective.unit[target], objective.unit[target] / size
    position, rank = start / to_coef, max(1, system.whitener.shape[1])
    earlier = np.zeros((min(rank, MAX_CONJUGATE_STEPS), len(size)))
    direction, last_square = np.zeros(len(size)), 1.0
    for step in range(min(2 * rank, MAX_CONJUGATE_STEPS)):
        count = step % rank  # after `rank` steps only rounding error is left: start afresh
        misfit = root @ position - projection
        gradient = misfit @ root + damping * position
        for _ in range(2):  # rounding would otherwise bring finished directions back
            gradient -= (earlier[:count] @ gradient) @ earlier[:count]
        if (square := gradient @ gradient) > NO_GRADIENT:
            earlier[count] = gradient / np.sqrt(square)
            direction = gradient + (square / last_square * direction if count else 0.0)
            last_square = square
            moved, damped = root @ direction, damping * direction
            position = position - direction * (misfit @ moved + damped @ position) / (
                moved @ moved + damped @ direction
            )
        yield position * to_coef
