"""OwnLoss: the loss that a line was fitted by, to score any rows with."""

from typing import NamedTuple

import numpy as np

from downslope.linalg.losses import Huber, Quantile
from downslope.linalg.matrices import Array


class OwnLoss(NamedTuple):
    loss: Huber | Quantile
    scale: Array  # Huber's by target, at a weight of 1

    def of_targets(self, which: slice) -> OwnLoss:
        return OwnLoss(self.loss, self.scale[which])

    def total(self, errors: Array, w: Array | None) -> Array:
        """By target. Huber's is the squared error where no row is far out."""
        weights = 1.0 if w is None else w[:, None]
        if isinstance(self.loss, Quantile):
            return (weights * errors * (self.loss.q - (errors < 0))).sum(axis=0)
        sizes = np.abs(errors) * np.sqrt(weights)
        clipped = np.minimum(sizes, self.loss.k * self.scale)
        return (clipped * (2 * sizes - clipped)).sum(axis=0)
