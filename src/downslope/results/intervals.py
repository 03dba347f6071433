"""Intervals for new rows."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope.errors import ColumnError, DataError, require_choice, require_number
from downslope.estimators.estimate import required
from downslope.inference.covariance import Covariance, t_quantile
from downslope.linalg.kernels.tiles import tiles
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows
from downslope.results.fitted import Fitted
from downslope.results.predictor import predict_block, warn_of_unknown
from downslope.results.tables import as_frame
from downslope.tables.coercion import as_weights
from downslope.tables.libraries import shared_labels

if TYPE_CHECKING:
    import polars as pl

NO_WEIGHTS_ADVICE = (
    "After a weighted fit, a prediction interval needs the new rows' weights, in the same unit. Give weights=..., "
    "or ask for a confidence interval."
)


class Bands:
    """Intervals of one kind and level, for any rows."""

    def __init__(self, fitted: Fitted, kind: str, level: float, scale: str) -> None:
        require_choice("kind", kind, ("prediction", "confidence"))
        require_number("level", level, below=1)
        fitted.require_no_effects("intervals")
        self._covariance, self._predictor = required(fitted.covariance, "intervals"), fitted.predictor
        self._back, self._quantile = self._predictor.back_transform(scale), t_quantile(level, self._covariance.df)
        self._sigma = fitted.estimate.description.statistics.get("sigma") if kind == "prediction" else None
        if kind == "prediction" and self._sigma is None:
            raise DataError("This fit has no sigma, and so no prediction interval. Ask for a confidence interval.")

    def of(self, rows: Rows, weights: Array | None) -> tuple[dict[str, Array], int]:
        """Predictions, lows and highs, each with a column for each target; and the count of rows without any."""
        line = self._predictor.line
        task, count = partial(_with_errors, line, self._covariance, rows.name_of), len(line.intercept)
        both, unknown = self._predictor.by_row(rows, task, 2 * count)
        predicted, error = both[:, :count], both[:, count:]
        if self._sigma is not None:
            error = np.hypot(error, self._sigma if weights is None else self._sigma / np.sqrt(weights))
        reach = self._quantile * error
        columns = {"prediction": predicted, "low": predicted - reach, "high": predicted + reach}
        return {name: self._back(values) for name, values in columns.items()}, unknown


def intervals(fitted: Fitted, new: Any, kind: str, level: float, weights: Any, scale: str) -> pl.DataFrame:
    bands, rows = Bands(fitted, kind, level, scale), fitted.encoding.inputs(new)
    columns, unknown = bands.of(rows, _new_weights(fitted, new, weights, rows.count) if kind == "prediction" else None)
    warn_of_unknown(unknown)
    return as_frame(fitted.encoding, {}, columns)


@np.errstate(invalid="ignore")
def _with_errors(line: Line, covariance: Covariance, name_of: Callable[[int], str], block: Block) -> Array:
    origin = covariance.system.factor.shift[0][: len(line.coef)]
    errors = [covariance.errors(covariance.row_whitening.dot(tile)) for tile in tiles(block, origin)]
    return np.concatenate([predict_block(block, line, name_of), np.concatenate(errors)], axis=1)


def _new_weights(fitted: Fitted, new: Any, weights: Any, count: int) -> Array | None:
    if weights is None and not fitted.sampling.weighted:
        return None
    weights = fitted.encoding.weights if weights is None else weights
    if weights is None:
        raise DataError(NO_WEIGHTS_ADVICE)
    if isinstance(weights, str) and fitted.encoding.formula is not None:
        from downslope.design.formula_encoding import FormulaEncoding

        try:
            values = FormulaEncoding.of_columns([weights]).inputs(new).by_row(_first_column, 1)[:, 0]
        except ColumnError as error:
            raise DataError(f"{NO_WEIGHTS_ADVICE} {error}") from None
    else:
        shared_labels({"the new rows": new, "weights": weights})
        values = as_weights(np.full(count, weights) if isinstance(weights, Real) else weights, count)
    return require_positive(values, "Row {}".format)


def require_positive(weights: Array, place: Callable[[int], str]) -> Array:
    """The weights, as a column."""
    if (weights <= 0).any():
        row = int(np.argmax(weights <= 0))
        raise DataError(f"{place(row)}: a prediction interval needs a weight above zero, not {weights[row]:g}.")
    return weights[:, None]


def _first_column(block: Block) -> Array:
    return block.x.columns[0][:, None]
