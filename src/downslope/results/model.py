"""Model: a line, guessed or fitted, that can predict and be scored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from downslope.design.arrays import ArrayEncoding
from downslope.design.dataset import Encoding
from downslope.errors import DataError
from downslope.inference.scores import Scores, per_target, score
from downslope.linalg.matrices import Array, PerTarget
from downslope.linalg.refinement import Line
from downslope.results.named import Named, named
from downslope.results.predictor import Predictor, predictions, warn_of_unknown
from downslope.tables.coercion import as_numbers
from downslope.text import counted, listed


class Model:
    """A line: `Model(coef=[40.0], intercept=2.0)`. For several targets, `coef` has a row for each.

    Where a method takes `*data`, that is (X, y), or one table after a formula fit.
    """

    def __init__(self, coef: Any, intercept: Any = 0.0, names: Sequence[str] | None = None) -> None:
        slopes, level = as_numbers(coef, "coef"), as_numbers(intercept, "intercept")
        flat = slopes.ndim < 2
        slopes = np.array(slopes, np.float64, ndmin=2).T
        if slopes.ndim > 2 or level.ndim > 1 or level.size not in (1, slopes.shape[1]):
            raise DataError("coef must have one value a column, and intercept one value; or a row of each a target.")
        if not (np.isfinite(slopes).all() and np.isfinite(level).all()):
            raise DataError("coef and intercept must be finite.")
        width, count = slopes.shape
        if names is not None and len(set(names)) != width:
            raise DataError(f"names must have a different name for each of the {width} coefficients.")
        targets = ["y"] if flat else [f"y{k}" for k in range(count)]
        encoding = ArrayEncoding(width, None if names is None else list(names), targets, flat)
        self._predictor = Predictor(encoding, Line(slopes, level + np.zeros(count), np.full(count, np.nan)))

    def __repr__(self) -> str:
        return f"Model(coef={self.coef.tolist()}, intercept={np.asarray(self.intercept).tolist()})"

    @property
    def coef(self) -> Named:
        """One value a column, also by name: `coef["area"]`. With several targets, of shape (targets, columns)."""
        return named(self._shaped(self._predictor.line.coef).T.copy(), self._predictor.encoding.names)

    @property
    def intercept(self) -> PerTarget:
        return self._per_target(self._predictor.line.intercept)

    @property
    def names(self) -> list[str]:
        return list(self._predictor.encoding.names)

    def predict(self, new: Any, scale: str = "model", *, errors: str = "raise", lazy: bool = False) -> Any:
        """An array of one value for each row of `new`: arrays, a table, one record or a list of records.

        It is NaN where an input is missing, or the fit cannot estimate the row. With `errors="nan"` it is also NaN
        for a level that the fit never saw and for a value such as log(0), which are otherwise errors.
        After `log(price) ~ ...` these are logarithms; `scale="response"` gives prices (medians).
        With `lazy`, a Dask collection gives another, which can be assigned as a column.
        """
        return predictions(self._predictor, new, scale, errors, lazy=lazy)

    def residuals(self, *data: Any) -> Array:
        """Actual minus predicted, for each row; NaN for a table's rows with a missing value."""
        values, unknown = self._predictor.residuals(self._predictor.encoding.labelled(data).rows)
        warn_of_unknown(unknown)
        return self._shaped(values)

    def evaluate(self, *data: Any, weights: Any = None, scale: str = "model") -> Scores:
        """Scores on these rows, leaving out a table's rows with a missing value. See also `Scores.skipped`.

        After `log(price) ~ ...` these are of logarithms; with `scale="response"`, of prices.
        """
        own, inverses = self._predictor, self._predictor.inverses(scale)
        rows = own.encoding.labelled(data, weights).rows
        return score(rows, own.line, own.dependences, flat=own.encoding.flat, inverses=inverses)

    def _shaped(self, values: Array) -> Array:
        return values[:, 0] if self._predictor.encoding.flat else values

    def _per_target(self, values: Array) -> PerTarget:
        return per_target(values.copy(), flat=self._predictor.encoding.flat)


def predictor_of(model: object, needed_by: str) -> Predictor:
    """For the rest of the package."""
    if not isinstance(model, Model):
        raise DataError(f"{needed_by} needs a Model or a Fit first; got {type(model).__name__}.")
    return model._predictor


def model_of(encoding: Encoding, line: Line) -> Model:
    model = Model.__new__(Model)
    model._predictor = Predictor(encoding, line)
    return model


def start_on(start: object, encoding: Encoding, *, intercept: bool) -> Line:
    """The Model's line on these columns: matched by name where both sides have names, otherwise by position."""
    own = predictor_of(start, "start")
    line, shape = own.line, (len(encoding.names), len(encoding.targets))
    if line.coef.shape != shape:
        raise DataError(
            f"start has {counted(len(line.coef), 'coefficient')} and {counted(len(line.intercept), 'target')}, but "
            f"this fit has {shape[0]:,} ({listed(encoding.names)}) and {shape[1]:,}. Give a Model of that shape."
        )
    if line.effects:
        raise DataError("start has absorbed effects, which descent cannot take. Give a Model of its coefficients.")
    if line.intercept.any() and not intercept:
        raise DataError("start has an intercept, but this fit has none. Give a Model whose intercept is 0.")
    if changed := own.encoding.learnt_otherwise(encoding):
        raise DataError(
            f"start learnt {listed(changed)} from other rows, so its coefficients mean something else here. Write "
            "the term with fixed numbers, as in I((x - 5) / 2), or leave out start."
        )
    theirs = own.encoding.targets
    if theirs != encoding.targets and sorted(theirs) == sorted(encoding.targets):
        order = [theirs.index(target) for target in encoding.targets]
        line = replace(line, coef=line.coef[:, order], intercept=line.intercept[order])
    if not (own.encoding.has_names and encoding.has_names):
        return line
    places = {name: place for place, name in enumerate(own.encoding.names)}
    if absent := [name for name in encoding.names if name not in places]:
        raise DataError(f"start has no coefficient for {listed(absent)}; it has {listed(own.encoding.names)}.")
    return replace(line, coef=line.coef[[places[name] for name in encoding.names]])
