"""Inputs: some rows' clean columns, as a formula reads them. They are a table's, or records'."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from downslope.design.dataset import Level
from downslope.errors import DataError
from downslope.linalg.matrices import Array

UNSEEN_ADVICE = 'Correct the cell, fit again with such rows, or predict with errors="nan".'


class RowError(DataError):
    """Some rows have no columns. The message is about the first, and `flags` marks them all."""

    flags: Array

    @classmethod
    def of(cls, flags: Array, message: str) -> Self:
        error = cls(message)
        error.flags = flags
        return error


class UnseenLevelError(RowError):
    pass


class Inputs(ABC):
    __slots__ = ()

    row: range | Array  # numbers in the source

    def __len__(self) -> int:
        return len(self.row)

    @abstractmethod
    def absent(self, name: str) -> Array | None:
        """For each row, whether the column has no value; None if it has in all. Infinity is a RowError."""

    @abstractmethod
    def numbers(self, name: str) -> Array:
        """Floats of the column's own precision, with NaN for missing. Dates count days."""

    @abstractmethod
    def times(self, name: str) -> Array:
        """NumPy's, in microseconds."""

    @abstractmethod
    def labels(self, name: str) -> tuple[list[Level], Array]:
        """Some perhaps unused, and each row's position among them; -1 for missing."""

    @abstractmethod
    def cell(self, name: str, position: int) -> object:
        """For a message."""

    @abstractmethod
    def place(self, position: int) -> str: ...

    @abstractmethod
    def take(self, positions: Array) -> Self: ...

    def where(self, keep: Array) -> Self:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def row_numbers(self, positions: Array) -> Array:
        return positions + self.row.start if isinstance(self.row, range) else self.row[positions]

    def infinity_in(self, name: str, flags: Array) -> RowError:
        place = self.place(int(flags.argmax()))
        return RowError.of(flags, f"{place}, column {name!r}: the value is infinite. Correct or remove it.")
