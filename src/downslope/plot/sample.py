"""The rows that a picture shows: all of them, or an even sample together with the most extreme."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope.design.dataset import Encoding
from downslope.errors import DataError
from downslope.linalg.matrices import Array, Labels, as_ndarray
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows
from downslope.results.predictor import Predictor
from downslope.structs import Mutable
from downslope.text import as_label, listed

if TYPE_CHECKING:
    import polars as pl

MOST_POINTS = 2000  # more would hide each other
EXTREMES = 25  # kept at each end of each key
THIN_SAMPLE = 4000  # values that are quick to sort

Pick = str | int | None  # a predictor or a target, by name or position
Keys = Callable[[Block], dict[str, Array]]


class Sample(Mutable):
    n: int
    sse: float
    values: dict[str, Array]  # "actual", "predicted", "residual" and any other keys, for each row kept
    even: Array  # which rows are of the even sample, and so stand for the rest
    inputs: Array | pl.DataFrame  # their x, or their rows of the table
    row: Array  # their numbers in the source

    def note(self) -> str:
        shown = len(self.even)
        if shown == self.n:
            return ""
        return f"Showing {shown:,} of {self.n:,} rows: a random sample and, in grey, the most extreme."

    def name_of(self, labels: Labels | None, position: int) -> str:
        """A row's pandas label, or its number from 0."""
        row = int(self.row[position])
        return f"row {row}" if labels is None or str(labels[row]) == str(row) else as_label(labels[row])

    def complete(self) -> Sample:
        """Without rows that lack a predictor, as those that & or | could do without."""
        if isinstance(self.inputs, np.ndarray):
            return self
        return self.take(self.inputs.fill_nan(None).with_row_index("place").drop_nulls()["place"].to_numpy())

    def take(self, rows: Array) -> Sample:
        values = {name: column[rows] for name, column in self.values.items()}
        return Sample(self.n, self.sse, values, self.even[rows], self.inputs[rows], self.row[rows])

    def merge(self, other: Sample) -> Sample:
        values = {name: np.concatenate([column, other.values[name]]) for name, column in self.values.items()}
        inputs = _stack(self.inputs, other.inputs)
        even, row = np.concatenate([self.even, other.even]), np.concatenate([self.row, other.row])
        both = Sample(self.n + other.n, self.sse + other.sse, values, even, inputs, row)
        return both.take(_with_extremes(np.flatnonzero(both.even), values))


def target_index(encoding: Encoding, target: Pick) -> int:
    targets = encoding.targets
    if target is None or target in range(len(targets)):
        return int(target or 0)
    if target not in targets:
        raise DataError(f"There is no target {target!r}. The model has {listed(targets)}.")
    return targets.index(str(target))


def sample_of(model: Predictor, rows: Rows, target: int, keys: Keys | None = None, most: int = MOST_POINTS) -> Sample:
    """`keys` gives more values for each row, whose extremes are kept too."""
    which = slice(target, target + 1)
    task = partial(_block_sample, line=model.line.of_targets(which), keys=keys, share=most / max(rows.count, 1))
    estimable = rows if model.dependences is None else rows.where(model.dependences.hold)
    sample = estimable.of_targets(which).reduce(task, Sample.merge)
    if not np.isfinite(sample.sse):
        rows.require_finite()
    return sample


@np.errstate(invalid="ignore")
def _block_sample(block: Block, line: Line, keys: Keys | None, share: float) -> Sample:
    actual, predicted = (
        block.y[:, 0].astype(np.float64, copy=False),
        line.predict(block)[:, 0],
    )
    values = {"actual": actual, "predicted": predicted, "residual": actual - predicted} | (keys(block) if keys else {})
    count = min(len(block), int(np.ceil(share * len(block))))
    even = np.random.default_rng(int(block.row[0])).choice(len(block), count, replace=False)
    kept = _with_extremes(even, values)
    chosen = block.take(kept)
    return Sample(
        len(block),
        float(values["residual"] @ values["residual"]),
        {name: column[kept] for name, column in values.items()},
        np.isin(kept, even),
        as_ndarray(chosen.x).astype(np.float64) if chosen.inputs is None else _with_plain_labels(chosen.inputs),
        chosen.numbers,
    )


def _with_extremes(positions: Array, values: dict[str, Array]) -> Array:
    ends = [_largest(column, sign) for column in values.values() for sign in (1, -1)]
    return np.unique(np.concatenate([positions, *ends]))


def _largest(column: Array, sign: int) -> Array:
    """Positions of the largest of sign * column."""
    if len(column) < 2 * THIN_SAMPLE:
        return np.argsort(sign * column)[-EXTREMES:]
    # Only values beyond a thin sample's own extremes can be among them.
    bar = np.sort(sign * column[:: len(column) // THIN_SAMPLE])[-EXTREMES]
    near = np.flatnonzero(column > bar if sign > 0 else column < -bar)
    return near[np.argsort(sign * column[near])[-EXTREMES:]]


def _with_plain_labels(frame: pl.DataFrame) -> pl.DataFrame:
    import polars as pl

    return frame.with_columns(pl.selectors.enum().cast(pl.String))


def _stack(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray):
        return np.vstack([first, second])
    import polars as pl

    return pl.concat([first, second], how="vertical_relaxed")
