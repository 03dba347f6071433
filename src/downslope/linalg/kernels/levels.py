"""Between rows and tables by level, in Numba.

A table is (groups, levels, LANES): its columns stand in groups of a cache line. `levels` is (rows, factors).
"""

import numpy as np

from downslope.linalg.kernels.compiling import kernel, strict_kernel
from downslope.linalg.kernels.lanes import LANES, load, plus, store
from downslope.linalg.kernels.pairs import get, like, put
from downslope.linalg.matrices import Array

RUN = 128  # rows that are turned between columns and lanes at a time


@kernel
def add_by_level(table: Array, levels: Array, columns: Array, roots: Array) -> None:
    """The sums of the columns, each times `roots` unless that is empty. The table's next column counts the rows."""
    for group in range(len(table)):
        own, run, count = table[group], np.zeros((RUN, LANES)), len(columns) - group * LANES
        if count < LANES:
            run[:, count] = 1.0
        for start in range(0, len(levels), RUN):
            these, factors = levels[start : start + RUN], roots[start : start + RUN]
            for lane in range(min(LANES, count)):
                values = columns[group * LANES + lane, start : start + RUN]
                for i in range(len(values)):
                    run[i, lane] = values[i] * factors[i] if len(roots) else values[i]
            for factor in range(levels.shape[1]):
                for i in range(len(these)):
                    store(own, these[i, factor], plus(load(own, these[i, factor]), 1.0, load(run, i)))


@kernel
def subtract_by_level(table: Array, levels: Array, columns: Array) -> None:
    """Each row's effects are added up first."""
    run = np.empty((RUN, LANES))
    for group in range(len(table)):
        own = table[group]
        for start in range(0, len(levels), RUN):
            these = levels[start : start + RUN]
            for i in range(len(these)):
                store(run, i, load(own, these[i, 0]))
            for factor in range(1, levels.shape[1]):
                for i in range(len(these)):
                    store(run, i, plus(load(run, i), 1.0, load(own, these[i, factor])))
            for lane in range(min(LANES, len(columns) - group * LANES)):
                values = columns[group * LANES + lane, start : start + RUN]
                for i in range(len(values)):
                    values[i] -= run[i, lane]


@strict_kernel
def add_residuals_by_level(sums: Array, high: Array, low: Array, levels: Array, columns: Array, weights: Array) -> None:
    """Add weights * (columns - effects) to `sums` in double-double, where the effects are `high + low`.

    `sums` is (groups, levels, 2, LANES). `weights` is empty for unit weights.
    """
    for group in range(len(sums)):
        group_sums, group_high, group_low, run = sums[group], high[group], low[group], np.zeros((RUN, LANES))
        for start in range(0, len(levels), RUN):
            count = min(RUN, len(levels) - start)
            for lane in range(min(LANES, len(columns) - group * LANES)):
                for i in range(count):
                    run[i, lane] = columns[group * LANES + lane, start + i]
            for i in range(count):
                residual = like(group_sums, get(run, i))
                for factor in range(levels.shape[1]):
                    level = levels[start + i, factor]
                    residual = residual - get(group_high, level) - get(group_low, level)
                if len(weights):
                    residual = residual * weights[start + i]
                for factor in range(levels.shape[1]):
                    level = levels[start + i, factor]
                    put(group_sums, level, get(group_sums, level) + residual)
