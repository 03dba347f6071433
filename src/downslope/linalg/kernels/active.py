"""The active-set method in Numba: Newton steps on the free coefficients, with a Cholesky factor that is kept up.

It minimises half of u'(gram + ridge)u, less linear'u, plus cost'|u|, between low and high. A free coefficient moves
within one segment, on which its absolute value is straight. The others stand still, mostly at zero or a bound.
"""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.kernels.triangles import solve_transposed, solve_upper
from downslope.linalg.matrices import Array

DEPENDENT = 1e-13  # of a column's square: with less than this left by the free ones, it is a mix of them
ROUNDING = 2e-14  # of a gradient, relative to the terms that it sums
NOISE = 1e-10  # a violation up to here that cannot be mended is taken for rounding
COST, RIDGE, LOW, HIGH, VALUE, SIDE, PULL, LINEAR, ORIGIN = range(9)  # the rows of `state`


@kernel
def _drop(upper: Array, free: Array, count: int, place: int) -> None:
    """Take a column out, and rotate the rows below it back into a triangle."""
    for i in range(count):
        row = upper[i, max(place, i - 1) : count]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(place, count - 1):
        free[i], top, below = free[i + 1], upper[i, i : count - 1], upper[i + 1, i : count - 1]
        length = np.sqrt(top[0] * top[0] + below[0] * below[0])
        cosine, sine = top[0] / length, below[0] / length
        for j in range(len(top)):
            top[j], below[j] = cosine * top[j] + sine * below[j], cosine * below[j] - sine * top[j]


@kernel
def _end(state: Array, j: int, direction: float) -> float:
    """Of the coefficient's segment, that way."""
    end = state[HIGH, j] if direction > 0 else state[LOW, j]
    meets_zero = state[COST, j] > 0 and direction * state[SIDE, j] < 0 and direction * end > 0
    return 0.0 if meets_zero else end


@kernel
def _move(state: Array, free: Array, count: int, step: Array, longest: float) -> float:
    """Along the step, until a coefficient reaches the end of its segment. Returns how far."""
    length, first = longest, -1
    for i in range(count):
        reach = (_end(state, free[i], step[i]) - state[VALUE, free[i]]) / step[i] if step[i] != 0 else np.inf
        if reach < length:
            length, first = max(reach, 0.0), i
    for i in range(count if length < np.inf else 0):
        end, moved = _end(state, free[i], step[i]), state[VALUE, free[i]] + length * step[i]
        state[VALUE, free[i]] = end if i == first or (moved - end) * step[i] > 0 else moved
    return length


@kernel
def _drop_the_blocked(state: Array, upper: Array, free: Array, count: int, step: Array) -> int:
    for i in range(count - 1, -1, -1):
        if step[i] != 0 and state[VALUE, free[i]] == _end(state, free[i], step[i]):
            _drop(upper, free, count, i)
            count -= 1
    return count


@kernel
def _descend(state: Array, upper: Array, free: Array, count: int, step: Array) -> int:
    """To the least on the free coefficients, dropping those that get in the way."""
    for _ in range(count):  # a step that falls short drops a coefficient
        for i in range(count):
            step[i] = state[PULL, free[i]] - state[COST, free[i]] * state[SIDE, free[i]]
        solve_transposed(upper, count, step)
        solve_upper(upper, count, step)
        length = _move(state, free, count, step, 1.0)
        for j in free[:count]:
            balance = state[COST, j] * state[SIDE, j]
            state[PULL, j] = balance + (1 - length) * (state[PULL, j] - balance)
        count = _drop_the_blocked(state, upper, free, count, step)
        if length >= 1 or not count:
            break
    return count


@kernel
def _measure(gram: Array, state: Array, size: int, is_free: Array, violations: Array) -> None:
    """The pull on each coefficient that is not free, and by how much that exceeds what holds it; signed."""
    moved, pulls = state[VALUE, :size] - state[ORIGIN, :size], np.zeros(size)
    by_rows = np.count_nonzero(moved) < size - is_free.sum()  # whichever reads fewer rows of the matrix
    for j in range(size):
        row = gram[j, :size]
        if by_rows and moved[j] != 0:
            for i in range(size):
                pulls[i] += moved[j] * row[i]
        elif not (by_rows or is_free[j]):
            total = 0.0
            for i in range(size):
                total += moved[i] * row[i]
            pulls[j] = total
    for j in range(size):
        violations[j], value, cost = 0.0, state[VALUE, j], state[COST, j]
        if not is_free[j]:
            pull = state[PULL, j] = state[LINEAR, j] - pulls[j] - state[RIDGE, j] * value
            upward, downward = pull - (cost if value >= 0 else -cost), pull - (cost if value > 0 else -cost)
            if upward > 0 and value < state[HIGH, j]:
                violations[j] = upward
            elif downward < 0 and value > state[LOW, j]:
                violations[j] = downward


@kernel
def _admit(gram: Array, state: Array, upper: Array, free: Array, count: int, j: int, column: Array) -> bool:
    """Whether it adds anything to the free ones. Either way `column` is left as the factor's would be."""
    for i in range(count):
        column[i] = gram[j, free[i]]
    solve_transposed(upper, count, column)
    left = square = gram[j, j] + state[RIDGE, j]
    for i in range(count):
        left -= column[i] * column[i]
        upper[i, count] = column[i]
    free[count], upper[count, count] = j, np.sqrt(max(left, DEPENDENT * square))
    return bool(left > DEPENDENT * square)


@kernel
def settle(
    gram: Array, state: Array, size: int, upper: Array, free: Array, count: int, rounds: int
) -> tuple[int, bool]:
    """Returns how many coefficients are free, and whether that is the optimum."""
    step, violations, leniency = np.empty(size + 1), np.empty(size), 1.0
    for j in free[:count]:
        if state[VALUE, j] != 0:
            state[SIDE, j] = np.sign(state[VALUE, j])
    for _ in range(rounds):
        count = _descend(state, upper, free, count, step)
        is_free, tolerance = np.zeros(size, np.bool_), 1.0
        for j in free[:count]:
            is_free[j] = True
            tolerance += abs(state[VALUE, j] - state[ORIGIN, j])
        _measure(gram, state, size, is_free, violations)
        tolerance *= ROUNDING * leniency
        for added in range(4 + count // 8):  # the worst few
            worst = np.argmax(np.abs(violations))
            violation, violations[worst] = violations[worst], 0.0
            if abs(violation) <= tolerance:
                if not added:
                    return count, True
                break
            leniency *= 2 if abs(violation) < NOISE and not added else 1
            state[SIDE, worst] = np.sign(state[VALUE, worst] or violation)
            if _admit(gram, state, upper, free, count, worst, step):
                count += 1
            elif not added:  # trade it for the free ones that it is a mix of, which changes only the penalty
                solve_upper(upper, count, step)
                step[count] = -1.0
                for i in range(count + 1):
                    step[i] *= -np.sign(violation)
                longest = abs(violation) / upper[count, count] ** 2
                _move(state, free, count + 1, step, longest)
                count = _drop_the_blocked(state, upper, free, count, step)
                break
    return count, False
