"""Sweeps: inputs in which one predictor varies, and the others are held at typical values."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from downslope.linalg.matrices import Array, Columns, Matrix, as_ndarray


class Sweep(ABC):
    """Inputs are a block's: its x, or its rows of the table."""

    kind = "number"  # or "date" (positions count days) or "category" (they count levels)
    levels: tuple[Any, ...] = ()

    @abstractmethod
    def along(self, inputs: Any) -> Array:
        """Each row's position along the predictor."""

    @abstractmethod
    def typical(self, inputs: Any) -> dict[str, object]:
        """The value to hold each other predictor at."""

    def values_at(self, positions: Array, seen: Array) -> Any:
        """The predictor's own values there."""
        return positions

    @abstractmethod
    def at(self, positions: Array, typical: dict[str, object], seen: Array) -> Any:
        """Inputs for `Encoding.swept`. `seen` are positions that occur in the data."""


class ArraySweep(Sweep):
    def __init__(self, names: list[str], position: int) -> None:
        self._names, self._position = names, position

    def along(self, inputs: Matrix) -> Array:
        k = self._position
        column = inputs.columns[k] if isinstance(inputs, Columns) else as_ndarray(inputs[:, k : k + 1])[:, 0]
        return np.ascontiguousarray(column, np.float64)

    def typical(self, inputs: Array) -> dict[str, object]:
        return {
            name: float(mean)
            for k, (name, mean) in enumerate(zip(self._names, inputs.mean(axis=0)))
            if k != self._position
        }

    def at(self, positions: Array, typical: dict[str, object], seen: Array) -> Array:
        return np.insert(
            np.tile(np.array([*typical.values()], float), (len(positions), 1)), self._position, positions, axis=1
        )
