"""The lines at many penalties, and the choice among them."""

from typing import NamedTuple

import numpy as np

from downslope.linalg.matrices import Array
from downslope.linalg.penalty import Scaled


class Path(NamedTuple):
    kind: str  # "l1" or "l2": which penalty changes along it
    penalties: Array
    scaled: bool
    coef: Array  # (penalties, targets, columns)
    intercept: Array  # (penalties, targets)
    mse: Array | None = None  # cross-validated, and summed over targets
    mse_se: Array | None = None
    chosen: int | None = None

    def penalty(self) -> Scaled:
        assert self.chosen is not None
        return Scaled(self.penalties[self.chosen])


def pooled(errors: Array, weights: Array) -> tuple[Array, Array]:
    """The mean of the folds' errors, which are along the first axis, and its standard error, as glmnet has them."""
    mse = np.average(errors, axis=0, weights=weights)
    return mse, np.sqrt(np.average((errors - mse) ** 2, axis=0, weights=weights) / (len(errors) - 1))


def chosen_by(rule: str, mse: Array, mse_se: Array) -> int:
    """Among falling penalties: that of the least error, or for "1se" the first within a standard error of it."""
    best = int(np.argmin(mse))
    return int(np.argmax(mse <= mse[best] + mse_se[best])) if rule == "1se" else best
