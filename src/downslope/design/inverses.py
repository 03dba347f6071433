"""The way back from a transformed response, such as `log(y)`, to the data's own scale."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from downslope.linalg.matrices import Array


class Inverse(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    bend: Callable[[Array], Array]  # the second derivative
    is_power: bool = False  # whether a difference becomes a ratio


def _power(base: float, order: int, values: Array) -> Array:
    return math.log(base) ** order * np.power(base, values)


def _square(order: int, values: Array) -> Array:
    """Of what is above zero, since no root is below."""
    return np.where(values > 0, math.perm(2, order) * values ** (2 - order), 0 * values)


UNCHANGED = Inverse(np.asarray, np.ones_like, np.zeros_like)
INVERSES = {
    "log": Inverse(np.exp, np.exp, np.exp, is_power=True),
    "log1p": Inverse(np.expm1, np.exp, np.exp),
    "log10": Inverse(partial(_power, 10.0, 0), partial(_power, 10.0, 1), partial(_power, 10.0, 2), is_power=True),
    "log2": Inverse(np.exp2, partial(_power, 2.0, 1), partial(_power, 2.0, 2), is_power=True),
    "sqrt": Inverse(partial(_square, 0), partial(_square, 1), partial(_square, 2)),
}


def undone(inverses: Sequence[Inverse], values: Array) -> Array:
    """`values` have a column for each target."""
    if inverses.count(UNCHANGED) == len(inverses):
        return values
    return np.column_stack([inverse.value(column) for inverse, column in zip(inverses, values.T)])
