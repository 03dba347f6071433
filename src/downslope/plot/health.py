"""The data of the diagnostic plots. Nothing here draws."""

from functools import partial

import numpy as np

from downslope.estimators.estimate import required
from downslope.inference.whitened import Whitener
from downslope.linalg.matrices import Array, Labels
from downslope.linalg.rows import Block, Rows
from downslope.linalg.system import FULL_LEVERAGE
from downslope.plot.sample import EXTREMES, Sample, sample_of
from downslope.results.fitted import Fitted
from downslope.structs import Mutable

MOST_BINS, BIN_ROWS = 12, 30  # for the local mean: enough to show a curve, and enough rows to be steady


class Health(Mutable):
    sample: Sample  # its values include "leverage" and "standardised"
    response: str
    rank: int
    labels: Labels | None  # the rows' pandas index

    def quantiles(self) -> tuple[Array, Array]:
        """Normal quantiles, and the sorted standardised residuals. In a sample, the tails are complete."""
        from scipy.special import ndtri

        values, n = self.sample.values["standardised"], self.sample.n
        ordered = np.sort(values)
        if len(values) == n:
            return ndtri((np.arange(n) + 0.625) / (n + 0.25)), ordered
        body = np.sort(values[self.sample.even])
        tail = (np.arange(EXTREMES) + 0.625) / (n + 0.25)
        shares = (np.arange(len(body)) + 0.625) / (len(body) + 0.25)
        inner = np.abs(shares - 0.5) < 0.5 - max(tail[-1], 5 / len(body))
        shares = np.concatenate([tail, shares[inner], 1 - tail[::-1]])
        return ndtri(shares), np.concatenate([ordered[:EXTREMES], body[inner], ordered[-EXTREMES:]])


def local_means(x: Array, y: Array) -> tuple[Array, Array]:
    """Means of y in bins of x."""
    bins = np.array_split(np.argsort(x), min(MOST_BINS, len(x) // BIN_ROWS + 2)) if len(x) >= BIN_ROWS else []
    return np.array([x[rows].mean() for rows in bins]), np.array([y[rows].mean() for rows in bins])


def health_of(fitted: Fitted, rows: Rows, target: int) -> Health:
    fitted.validate_no_decay("diagnostics")
    estimate, which = fitted.estimate, slice(target, target + 1)
    whiten = Whitener(required(estimate.system, "diagnostics").of_targets(which), estimate.line.of_targets(which))
    keys = partial(_row_measures, whiten=whiten, df=max(estimate.df_resid, 1))
    return Health(
        sample_of(fitted.predictor, rows, target, keys), fitted.encoding.targets[target], estimate.rank, rows.labels
    )


def _row_measures(block: Block, whiten: Whitener, df: int) -> dict[str, Array]:
    leverage, standardised = np.empty((2, len(block)))
    for tile in whiten(block):
        leverage[tile.rows] = own = tile.leverage()
        standardised[tile.rows] = tile.errors[0] * np.sqrt(df / np.maximum(1 - own, 1 - FULL_LEVERAGE))
    return {"leverage": leverage, "standardised": standardised}
