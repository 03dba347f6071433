"""Sums of a design's columns by group, straight from its entries, with no matrix in between."""

import numpy as np

from downslope.design.matrix import Entry
from downslope.linalg.matrices import Array


def summed(entries: list[Entry], groups: Array, count: int, width: int, weights: Array | None = None) -> Array:
    """(count, width). `groups` numbers each row's, from 0."""
    sums = np.zeros((count, width))
    for columns, at, values in entries:
        amounts = weights if values is None else values if weights is None else values * weights
        if at is None and count == 1 and amounts is not None:
            sums[0, columns] += amounts.sum(dtype=np.float64)
            continue
        cells = len(columns) + 1  # the first is for rows in none of the columns
        places = groups * cells + (1 if at is None else at + 1)
        sums[:, columns] += np.bincount(places, amounts, count * cells).reshape(count, cells)[:, 1:]
    return sums


def times(entries: list[Entry], coef: Array, length: int) -> Array:
    """Each row's columns times one target's coefficients."""
    total = np.zeros(length)
    for columns, at, values in entries:
        own = coef[columns[0]] if at is None else np.append(coef[columns], 0.0)[at]
        total += own if values is None else own * values
    return total
