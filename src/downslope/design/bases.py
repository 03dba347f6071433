"""Bases: the calls of a formula that learn something from the fitted rows, and reuse it for new ones."""

import ast
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import astuple

from downslope.errors import FormulaError
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.linalg.rows import NoRowsError
from downslope.structs import Frozen
from downslope.tables.table import Batch

# A polynomial that is no larger than these shares of the column's spread and size is only rounding.
LEAST_OF_SPREAD, LEAST_OF_SIZE = 1e-8, 1e-14


class Use(NamedTuple):
    """One call of a basis in a formula."""

    basis: type[Basis]
    label: str
    tree: ast.expr  # its argument
    size: int  # how many columns it makes
    shape: Any = None  # whatever else its basis needs to know

    def no_rows(self) -> NoRowsError:
        return NoRowsError(f"No rows are left for {self.label}: each has a missing value or a weight of zero.")


class Basis(Frozen):
    """Its fields are its state: what a saved model keeps."""

    @classmethod
    @abstractmethod
    def learn(cls, use: Use, parts: Parts[Batch], values_of: Callable[[Batch], Array]) -> Self: ...

    @abstractmethod
    def columns(self, x: Any) -> list[Any]:
        """Of an array; a basis that may stand inside another call takes an Expression too."""

    @abstractmethod
    def slopes(self, x: Array) -> list[Array]:
        """The columns' derivatives."""

    def is_like(self, other: Basis) -> bool:
        """Whether it has learnt the same, up to rounding."""
        own, theirs = (np.hstack(astuple(basis)) for basis in (self, other))
        return own.shape == theirs.shape and np.allclose(own, theirs, rtol=1e-9, atol=1e-12 * np.abs(own).max())

    @classmethod
    def restored(cls, state: Mapping[str, object]) -> Self:
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in state.items()})


class Polynomials(Basis):
    """`poly`: q[k+1] = ((x - centres[k]) * q[k] - spreads[k-1] * q[k-1]) / spreads[k], each of mean square 1."""

    n: int
    centres: tuple[float, ...]
    spreads: tuple[float, ...]

    @classmethod
    def learn(cls, use: Use, parts: Parts[Batch], values_of: Callable[[Batch], Array]) -> Self:
        """One pass for the mean, and one for each degree."""
        centres: tuple[float, ...] = ()
        spreads: tuple[float, ...] = ()
        for step in range(use.size + 1):
            task = partial(_sums, values_of=values_of, centres=centres, spreads=(*spreads, 1.0))
            n, squares, weighted = parts.reduce(task, operator.add).tolist()
            if not n:
                raise use.no_rows()
            if step:
                spreads += (math.sqrt(squares / n),)
                if not LEAST_OF_SPREAD * spreads[0] + LEAST_OF_SIZE * abs(centres[0]) < spreads[-1] < math.inf:
                    raise FormulaError(f"{use.label} needs a column with at least {use.size + 1} different values.")
            centres += (weighted / squares,)
        return cls(int(n), centres[:-1], spreads)

    def columns(self, x: Array) -> list[Array]:
        """Of length 1 on the fitted rows, as in R."""
        return [column / math.sqrt(self.n) for column in _recur(x, self.centres, self.spreads)[1:]]

    def slopes(self, x: Array) -> list[Array]:
        """A small imaginary step gives them exactly, since nothing is subtracted."""
        step = 1e-20 * self.spreads[0]
        return [column.imag / step for column in self.columns(x + 1j * step)]


class Scale(Polynomials):
    """`scale`: the first polynomial, with a standard deviation (over n - 1) of 1."""

    def columns(self, x: Any) -> list[Any]:
        return [(x - self.centres[0]) / (self.spreads[0] * math.sqrt(self.n / (self.n - 1)))]


def _recur(x: Array, centres: tuple[float, ...], spreads: tuple[float, ...]) -> list[Array]:
    columns = [0 * x, x**0]
    for centre, before, spread in zip(centres, (0.0, *spreads), spreads):
        columns.append(((x - centre) * columns[-1] - before * columns[-2]) / spread)
    return columns[1:]


@np.errstate(over="ignore", invalid="ignore")
def _sums(
    part: Batch, values_of: Callable[[Batch], Array], centres: tuple[float, ...], spreads: tuple[float, ...]
) -> Array:
    x = values_of(part)
    squares = _recur(x, centres, spreads)[-1] ** 2
    return np.array([len(x), squares.sum(), (x * squares).sum()])
