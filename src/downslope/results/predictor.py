"""Predictor: a line with the way from inputs to its columns. It is all that a Model is."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from downslope.design.dataset import Encoding
from downslope.design.inverses import UNCHANGED, Inverse, undone
from downslope.errors import DataError, require_choice, require_flag, warn
from downslope.linalg.dependence import Dependences
from downslope.linalg.matrices import Array, as_ndarray
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows, require_finite
from downslope.structs import Frozen
from downslope.tables.libraries import library_of
from downslope.text import counted


class Predictor(Frozen, eq=False):
    """Its results have a column for each target, and come with the count of rows that cannot be estimated."""

    encoding: Encoding
    line: Line
    dependences: Dependences | None = None

    def predict(self, rows: Rows) -> tuple[Array, int]:
        task = partial(predict_block, line=self.line, name_of=rows.name_of)
        return self.by_row(rows, task, len(self.encoding.targets))

    def residuals(self, rows: Rows) -> tuple[Array, int]:
        return self.by_row(rows, partial(_residuals, line=self.line, name_of=rows.name_of), rows.targets)

    def by_row(self, rows: Rows, task: Callable[[Block], Array], columns: int) -> tuple[Array, int]:
        """The task's values, with NaN for the rows that break a dependence."""
        if self.dependences is None:
            return rows.by_row(task, columns), 0
        both = rows.by_row(partial(_beside_holds, task, self.dependences), columns + 1)
        unknown = both[:, -1] == 0
        return np.where(unknown[:, None], np.nan, both[:, :-1]), int(unknown.sum())

    def inverses(self, scale: str) -> list[Inverse]:
        """For each target, the way from the model's scale to `scale`."""
        require_choice("scale", scale, ("model", "response"))
        return [UNCHANGED] * len(self.encoding.targets) if scale == "model" else self.encoding.response_inverses()

    def back_transform(self, scale: str) -> Callable[[Array], Array]:
        return partial(undone, self.inverses(scale))


def predictions(predictor: Predictor, new: Any, scale: str, errors: str, *, lazy: bool = False) -> Any:
    """As `Model.predict`."""
    require_choice("errors", errors, ("raise", "nan"))
    require_flag("lazy", lazy)
    encoding, back = predictor.encoding, predictor.back_transform(scale)
    if lazy:
        if library_of(new) != "dask" or encoding.has_lags:
            raise DataError("lazy is for a Dask frame or array, and a formula without lead, lag or diff. Leave it out.")
        from downslope.tables.dask_parts import by_partition

        task = partial(predictions, predictor, scale=scale, errors=errors)
        return by_partition(task, new, None if encoding.flat else encoding.targets)
    values, unknown = predictor.predict(encoding.inputs(new, lenient=errors == "nan"))
    warn_of_unknown(unknown)
    return back(values)[:, 0] if encoding.flat else back(values)


def _beside_holds(task: Callable[[Block], Array], dependences: Dependences, block: Block) -> Array:
    return np.column_stack([task(block), dependences.hold(block)])


def warn_of_unknown(count: int) -> None:
    if count:
        warn(
            f"{counted(count, 'row')} cannot be estimated, and got no prediction: the fit saw no such mix of levels "
            "or values, as its notes on aliased columns or dropped rows say. Fit with such rows, with fewer terms, or "
            "with l2."
        )


@np.errstate(over="ignore", invalid="ignore")
def predict_block(block: Block, line: Line, name_of: Callable[[int], str]) -> Array:
    values = line.predict(block)
    if not math.isfinite(values.sum()):
        for piece in block.take(np.flatnonzero(~np.isfinite(values).all(axis=1))).pieces(dense=True):
            if len(places := np.argwhere(np.isinf(as_ndarray(piece.x)))):
                row, column = places[0]
                raise DataError(f"{name_of(column)} has infinity in row {piece.row[row]}. Correct it, or make it NaN.")
    return values


@np.errstate(over="ignore", invalid="ignore")
def _residuals(block: Block, line: Line, name_of: Callable[[int], str]) -> Array:
    values = block.y - line.predict(block)
    if not math.isfinite(values.sum()):
        require_finite(block, name_of)
    return values
