"""Update rules: from a gradient to the direction of a step, and the rates at which each is stable.

The arithmetic is PyTorch's, with its defaults. It uses only operators, so the same lines serve NumPy's arrays,
PyTorch's tensors and, compiled, single numbers.
"""

import math
from typing import Any, NamedTuple

MEAN_DECAY, SQUARE_DECAY, EPSILON = 0.9, 0.999, 1e-8  # Adam's
WARMED_UP = 40_000  # steps, after which Adam's corrections round to 1
UNDER_THE_LIMIT = 0.9  # a suggested rate keeps this far from diverging


class Rule(NamedTuple):
    momentum: float = 0.0
    adam: bool = False

    def rate_limit(self, curvature: float) -> float:
        """The rate from which full-batch steps grow. Adam's are never much longer than its rate."""
        return math.inf if self.adam else 2 * (1 + self.momentum) / (curvature or 1e-300)

    def best_rate(self, least: float, greatest: float) -> float:
        """For full batches, given the range of the curvature. Adam has none."""
        return min(self.rate_limit(least + greatest), UNDER_THE_LIMIT * self.rate_limit(greatest))

    def batch_limit(self, curvature: float) -> float:
        """A rate below which batches of this curvature cannot overshoot. Momentum adds up their noise."""
        return math.inf if self.adam else 2 * (1 - self.momentum) / (curvature or 1e-300)


def corrections(count: int) -> tuple[float, float]:
    """What Adam multiplies its two averages by at this step, from 1, since they began at zero."""
    if count > WARMED_UP:
        return 1.0, 1.0
    return 1 / (1 - MEAN_DECAY**count), 1 / (1 - SQUARE_DECAY**count)


def with_momentum(gradient: Any, velocity: Any, momentum: float) -> Any:
    """The direction, which is also the next step's `velocity`."""
    return momentum * velocity + gradient


def by_adam(gradient: Any, mean: Any, square: Any, correction: tuple[float, float]) -> tuple[Any, Any, Any]:
    """The direction, and the next step's `mean` and `square`."""
    mean = MEAN_DECAY * mean + (1 - MEAN_DECAY) * gradient
    square = SQUARE_DECAY * square + (1 - SQUARE_DECAY) * gradient * gradient
    return mean * correction[0] / ((square * correction[1]) ** 0.5 + EPSILON), mean, square


class Steering:
    """A rule with its memory, for one array or tensor of parameters."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._count = rule, 0
        self._mean = self._square = 0.0

    def direction(self, gradient: Any) -> Any:
        """What to subtract from the parameters, for each unit of rate."""
        self._count += 1
        if self._rule.adam:
            gradient, self._mean, self._square = by_adam(gradient, self._mean, self._square, corrections(self._count))
        elif self._rule.momentum:
            gradient = self._mean = with_momentum(gradient, self._mean, self._rule.momentum)
        return gradient


def rounded_down(rate: float) -> float:
    """To two digits, for suggesting."""
    unit = 10.0 ** (math.floor(math.log10(max(rate, 1e-300))) - 1)
    return float(f"{math.floor(rate / unit) * unit:.2g}")
