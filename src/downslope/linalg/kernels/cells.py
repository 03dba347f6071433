"""Work on the cells of a panel, in Numba. A cell is a mix of levels, with the weight of its rows.

The cells stand in the order of one factor, the owner: `starts` says where those of each of its levels begin. `others`
has each cell's levels of the remaining factors, which are numbered together.
"""

import numpy as np

from downslope.linalg.kernels.compiling import inlined, kernel, strict_kernel
from downslope.linalg.kernels.pairs import get, like, put
from downslope.linalg.matrices import Array

# Starts, others, weights; and a tuple with the length of a row of others, for which Numba unrolls the loops.
Chunk = tuple[Array, Array, Array, tuple[int, ...]]

RECENT = 1 << 16  # mixes that are remembered, to join a cell with its like


@kernel
def place_rows(
    levels: Array, w: Array, owner: int, low: int, high: int, cursors: Array, others: Array, weights: Array
) -> None:
    """Each row as a cell, at its owner's cursor. The owner is a column of `levels`, with numbers from low to high."""
    for i in range(len(levels)):
        place = cursors[levels[i, owner] - low]
        cursors[levels[i, owner] - low] = place + 1
        weights[place] = w[i] if len(w) else 1.0
        for factor in range(owner):
            others[place, factor] = levels[i, factor]
        for factor in range(owner + 1, levels.shape[1]):
            others[place, factor - 1] = levels[i, factor] - (high - low)


@kernel
def place_cells(starts: Array, old: Array, old_weights: Array, cursors: Array, others: Array, weights: Array) -> None:
    for owner in range(len(cursors)):
        for cell in range(starts[owner], starts[owner + 1]):
            weights[cursors[owner]] = old_weights[cell]
            for factor in range(old.shape[1]):
                others[cursors[owner], factor] = old[cell, factor]
            cursors[owner] += 1


@kernel
def join_alike(starts: Array, others: Array, weights: Array) -> None:
    """In place. A few may stay apart, which changes no result."""
    recent, count, start = np.full(RECENT, -1), 0, 0
    for owner in range(len(starts) - 1):
        for cell in range(start, starts[owner + 1]):
            slot = 0
            for factor in range(others.shape[1]):
                slot = (slot * 40503 + others[cell, factor]) & (RECENT - 1)
            like = recent[slot]
            is_alike = like >= starts[owner]
            for factor in range(others.shape[1] if is_alike else 0):
                is_alike &= others[like, factor] == others[cell, factor]
            if is_alike:
                weights[like] += weights[cell]
                continue
            for factor in range(others.shape[1]):
                others[count, factor] = others[cell, factor]
            recent[slot], weights[count] = count, weights[cell]
            count += 1
        start, starts[owner + 1] = starts[owner + 1], count


@kernel
def peel(starts: Array, others: Array, counts: Array, kept: Array) -> None:
    """Take away each row that is alone in a level, until none is. `counts` has the other levels', then the owners'."""
    size, factors = len(counts) - len(starts) + 1, others.shape[1]
    cells_of = np.zeros(size, np.intp)  # exclusive or, so that the last one remains
    for cell in range(len(others)):
        for factor in range(factors):
            cells_of[others[cell, factor]] ^= cell
    lone, top = np.empty(len(counts), np.intp), 0
    for level in range(len(counts)):
        lone[top] = level
        top += counts[level] == 1
    while top:
        top -= 1
        level = lone[top]
        if counts[level] != 1:
            continue
        cell = cells_of[level] if level < size else starts[level - size]
        while not kept[cell]:
            cell += 1
        kept[cell] = False
        for factor in range(factors + 1):
            level = others[cell, factor] if factor < factors else size + _owner_of(starts, cell)
            counts[level] -= 1
            if level < size:
                cells_of[level] ^= cell
            if counts[level] == 1:
                lone[top] = level
                top += 1


@kernel
def _owner_of(starts: Array, cell: int) -> int:
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= cell else (low, middle)
    return low


@inlined
def _root(parents: Array, level: int) -> int:
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


@kernel
def connect(starts: Array, others: Array, kept: Array, first: int, second: int, parents: Array, count: int) -> int:
    """Join the levels of two columns of `others` that meet; or with `first` -1, those that meet in an owner.

    `count` is that of the levels, and the result that of their components.
    """
    for owner in range(len(starts) - 1):
        anchor = np.intp(-1)
        for cell in range(starts[owner], starts[owner + 1]):
            if kept[cell]:
                level = np.intp(others[cell, second])
                anchor = np.intp(others[cell, first]) if first >= 0 else level if anchor < 0 else anchor
                a, b = _root(parents, anchor), _root(parents, level)
                parents[max(a, b)] = min(a, b)
                count -= a != b
        if count <= 1:
            break
    return count


@kernel
def reduced_diagonal(cells: Chunk, out: Array) -> None:
    """Each level's weight, less what the owners account for."""
    starts, others, weights, factors = cells
    shared = np.zeros(len(out))
    for owner in range(len(starts) - 1):
        first, last, total = np.uintp(starts[owner]), np.uintp(starts[owner + 1]), 0.0
        for cell in range(first, last):
            total += weights[cell]
            for factor in range(len(factors)):
                shared[others[cell, factor]] += weights[cell]
        inverse = 1 / total
        for cell in range(first, last):
            for factor in range(len(factors)):
                level = others[cell, factor]
                out[level] += shared[level] * (total - shared[level]) * inverse
                shared[level] = 0.0


@strict_kernel
def eliminate(cells: Chunk, effects: Array, sums: Array, out: Array, keep: bool) -> None:
    """Give each owner its least-squares effect given the others' `effects`, and add the fitted sums to `out`.

    `sums` are the owners', or empty for zeros. With `keep`, the owners' effects replace them. The arithmetic has the
    precision of `out`: float64 or double-double.
    """
    starts, others, weights, factors = cells
    zero = like(out, 0.0)
    for owner in range(len(starts) - 1):
        first, last = np.uintp(starts[owner]), np.uintp(starts[owner + 1])
        if last - first < (1 if len(sums) else 2):
            continue
        remainder, total_weight = like(out, get(sums, owner)) if len(sums) else zero, zero
        for cell in range(first, last):
            fitted = like(out, get(effects, others[cell, 0]))
            for factor in range(1, len(factors)):
                fitted = fitted + get(effects, others[cell, factor])
            remainder = remainder - fitted * float(weights[cell])
            total_weight = total_weight + float(weights[cell])
        owner_effect = remainder / total_weight
        if keep:
            put(sums, owner, owner_effect)
        for cell in range(first, last):
            fitted = owner_effect
            for factor in range(len(factors)):
                fitted = fitted + get(effects, others[cell, factor])
            for factor in range(len(factors)):
                level = others[cell, factor]
                put(out, level, get(out, level) + fitted * float(weights[cell]))


@kernel
def compute_max_fitted(cells: Chunk, owner_effects: Array, other_effects: Array) -> float:
    """The largest absolute sum of a cell's effects."""
    starts, others, _, factors = cells
    maximum = 0.0
    for owner in range(len(starts) - 1):
        for cell in range(np.uintp(starts[owner]), np.uintp(starts[owner + 1])):
            fitted = owner_effects[owner]
            for factor in range(len(factors)):
                fitted += other_effects[others[cell, factor]]
            maximum = max(maximum, abs(fitted))
    return maximum
