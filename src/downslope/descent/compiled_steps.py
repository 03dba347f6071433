"""Mini-batch steps in Numba."""

import numpy as np

from downslope.descent import rules
from downslope.descent.batches import BatchLoss, Window, runs_of
from downslope.descent.rules import Rule
from downslope.linalg.kernels.compiling import CACHE_LINE_BYTES, inlined, kernel, prefetch
from downslope.linalg.matrices import Array

PREFETCHED_BYTES = 2048  # of a row; the processor sees the rest coming
LOOK_AHEAD = 12  # rows; a shuffled epoch otherwise spends its time waiting for memory

_corrections, _with_momentum, _by_adam = (
    inlined(rules.corrections),
    inlined(rules.with_momentum),
    inlined(rules.by_adam),
)


class CompiledSteps:
    """Moves `parameters` in place. `drift @ parameters` is added to the loss."""

    def __init__(self, loss: BatchLoss, rule: Rule, parameters: Array, drift: Array | None = None) -> None:
        self._loss, self._rule, self._parameters, self._count = loss, rule, parameters, 0
        self._drift = np.zeros(parameters.shape) if drift is None else drift
        self._memory = np.zeros((2, *parameters.shape))

    def step_through(self, window: Window, order: Array, batch_size: int, rate: float, trail: Array) -> None:
        """One step for each batch of `order`. `trail` gets the parameters after each, unless it is empty."""
        before, state = self._count, (self._parameters, *self._memory, self._drift)
        for run in runs_of(order, batch_size, self._parameters.size):
            rest = trail[self._count - before :]
            _step_through(*window, run, batch_size, rate, *self._loss, self._rule, self._count, *state, rest)
            self._count += -(-len(run) // batch_size)


@inlined
def _copy(source: Array, destination: Array) -> None:
    """A plain loop, since Numba's own assignment takes seconds to compile."""
    for target in range(len(source)):
        for j in range(source.shape[1]):
            destination[target, j] = source[target, j]


@kernel
def _step_through(
    x: Array,
    y: Array,
    w: Array,
    order: Array,
    batch_size: int,
    rate: float,
    multiplier: float,
    penalty: Array,
    intercept: bool,
    rule: Rule,
    steps: int,
    parameters: Array,
    mean: Array,
    square: Array,
    drift: Array,
    trail: Array,
) -> None:
    """An empty `w` stands for ones, and an empty `y` for zeros."""
    targets, width = len(parameters), x.shape[1]
    pull = 2 * multiplier * np.append(penalty, 0.0)
    is_bare = batch_size == 1 and not (rule.adam or rule.momentum or penalty.any() or drift.any())
    # A plain step on one row adds straight to the parameters, in half the time.
    sums, scale = (parameters, -2 * multiplier * rate) if is_bare else (drift.copy(), 2 * multiplier)
    for number, start in enumerate(range(0, len(order), batch_size)):
        stop = min(start + batch_size, len(order))
        for k in range(start, stop):
            ahead = order[min(k + LOOK_AHEAD, len(order) - 1)]
            for offset in range(0, min(x.strides[0], PREFETCHED_BYTES) + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
                prefetch(np.intp(x.ctypes.data) + ahead * x.strides[0] + offset)
            prefetch(np.intp(y.ctypes.data) + ahead * y.strides[0])
            if len(w):
                prefetch(np.intp(w.ctypes.data) + ahead * 8)
            row = np.uintp(order[k])
            for target in range(targets):
                error = 0.0
                for j in range(width):
                    error += x[row, j] * parameters[target, j]
                error += parameters[target, width] - (y[row, target] if len(y) else 0.0)
                error *= scale / (stop - start) * (w[row] if len(w) else 1.0)
                for j in range(width):
                    sums[target, j] += error * x[row, j]
                if intercept:
                    sums[target, width] += error
        if not is_bare:
            correction = _corrections(steps + number + 1) if rule.adam else (1.0, 1.0)
            for t in range(targets):
                # A loop for each rule, since one loop with branches would do every rule's arithmetic.
                if rule.adam:
                    for j in range(width + 1):
                        slope = sums[t, j] + pull[j] * parameters[t, j]
                        slope, mean[t, j], square[t, j] = _by_adam(slope, mean[t, j], square[t, j], correction)
                        parameters[t, j] -= rate * slope
                else:  # plain steps have a momentum of 0
                    for j in range(width + 1):
                        slope = mean[t, j] = _with_momentum(
                            sums[t, j] + pull[j] * parameters[t, j], mean[t, j], rule.momentum
                        )
                        parameters[t, j] -= rate * slope
            _copy(drift, sums)
        if len(trail):
            _copy(parameters, trail[number])
