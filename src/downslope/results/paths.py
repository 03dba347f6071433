"""The public face of a Path."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from downslope.design.dataset import Encoding
from downslope.linalg.matrices import Array
from downslope.linalg.path import Path
from downslope.linalg.penalty import Scaled
from downslope.results.named import Named, named


class ScaledPenalties(Named):
    """An array whose elements are Scaled, so that one can be given back as it is."""

    def __getitem__(self, which: Any) -> Any:
        found = np.asarray(self)[which]
        return found.view(ScaledPenalties) if found.ndim else Scaled(found)

    def __iter__(self) -> Iterator[Any]:
        return map(Scaled, np.asarray(self))

    def tolist(self) -> Any:
        return list(self)

    def __reduce__(self) -> Any:
        return _as_penalties, (np.asarray(self), True)


def _as_penalties(values: Array, scaled: bool) -> Array:
    return values.copy().view(ScaledPenalties) if scaled else values.copy()


class PenaltyPath:
    """The line at each of many penalties. Made by `ds.path`, and by a fit that chose its penalty.

    Attributes:
        l1, l2: The penalties, one for each line. Only one of the two changes.
        coef, intercept: A row for each line; with several targets, an axis for those follows.
        names: Those of the columns.
        mse, mse_se: The cross-validated error, summed over targets, and its standard error; or None.
        chosen: The position of the fit's own penalty; or None.
    """

    def __init__(self, path: Path, encoding: Encoding, l1: float, l2: float) -> None:
        self.l1, self.l2 = (
            _as_penalties(path.penalties, path.scaled)
            if path.kind == kind
            else _as_penalties(np.full(len(path.penalties), float(fixed)), isinstance(fixed, Scaled))
            for kind, fixed in (("l1", l1), ("l2", l2))
        )
        self.names, self.mse, self.mse_se, self.chosen = list(encoding.names), path.mse, path.mse_se, path.chosen
        self.coef = named(path.coef[:, 0] if encoding.flat else path.coef, self.names)
        self.intercept = path.intercept[:, 0] if encoding.flat else path.intercept
        self._path, self._encoding = path, encoding

    def __len__(self) -> int:
        return len(self.l1)

    def __repr__(self) -> str:
        path, kept = self._path, np.count_nonzero(self._path.coef.any(axis=1), axis=1)
        span = f"{path.penalties.max():.3g} to {path.penalties.min():.3g}{', scaled' if path.scaled else ''}"
        columns = f"{kept.min():,} to {kept.max():,} of {len(self.names):,} columns"
        return f"PenaltyPath({len(self)} values of {path.kind}, {span}; keeping {columns})"


def parts_of(path: PenaltyPath) -> tuple[Path, Encoding]:
    """For the rest of the package."""
    return path._path, path._encoding
