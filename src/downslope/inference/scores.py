"""How well predictions match actual values."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from downslope.design.inverses import UNCHANGED, Inverse, undone
from downslope.linalg.dependence import Dependences
from downslope.linalg.matrices import Array, Columns, PerTarget
from downslope.linalg.moments import Moments, moments_of
from downslope.linalg.parts import merge_all
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows


@dataclass(frozen=True, eq=False)
class Scores:
    """Each measure is a float, or with several targets an array.

    `r2` is against the mean of these same rows, and `correlation` is between actual and predicted.
    `skipped` counts the rows that the fit cannot estimate, and held-out ones with a level that it never saw.
    `loss` is the mean of a Huber or quantile fit's own loss, on the model's scale; otherwise None.
    """

    n: int
    sse: PerTarget
    mse: PerTarget
    rmse: PerTarget
    mae: PerTarget
    r2: PerTarget
    correlation: PerTarget
    skipped: int = 0
    loss: PerTarget | None = None


def per_target(values: Array, *, flat: bool) -> PerTarget:
    return float(values[0]) if flat else values


def score(
    rows: Rows, line: Line, dependences: Dependences | None, *, flat: bool, inverses: Sequence[Inverse] = ()
) -> Scores:
    """`inverses` take actual and predicted values to another scale first."""
    skipped, has_loss = 0, line.loss is not None and all(inverse is UNCHANGED for inverse in inverses)
    if dependences is not None:
        kept, skipped = rows.reduce(partial(_count_estimable, dependences), operator.add).tolist()
        if not kept:
            none = per_target(np.full(rows.targets, np.nan), flat=flat)
            return Scores(0, none, none, none, none, none, none, skipped, none if has_loss else None)
        rows = rows.where(dependences.hold) if skipped else rows
    counts, runs = zip(
        *(_measures(rows.of_targets(run), line.of_targets(run), inverses[run]) for run in rows.target_runs())
    )
    measures = np.hstack(runs)
    if not np.isfinite(measures[3]).all():
        rows.require_finite()
    sse, mse, rmse, mae, r2, correlation, loss = (per_target(values, flat=flat) for values in measures)
    return Scores(counts[0], sse, mse, rmse, mae, r2, correlation, skipped, loss if has_loss else None)


def _count_estimable(dependences: Dependences, block: Block) -> Array:
    return np.bincount(~dependences.hold(block), minlength=2)


@np.errstate(all="ignore")
def _measures(rows: Rows, line: Line, inverses: Sequence[Inverse]) -> tuple[int, Array]:
    """The rows' count, and the measures in the order of Scores."""
    moments, (absolute, loss) = rows.reduce(partial(_block_sums, line=line, inverses=inverses), _merge)
    mass, count = moments.mass, rows.targets
    predicted_var, error_var, actual_var = moments.cov.diagonal().reshape(3, count)
    mse = error_var + mass.mean[count : 2 * count] ** 2
    r2 = np.where(actual_var > 0, 1 - mse / actual_var, np.nan)
    correlation = np.clip(moments.cov.diagonal(2 * count) / np.sqrt(predicted_var) / np.sqrt(actual_var), -1, 1)
    return mass.n, np.array(
        [mse * mass.weight, mse, np.sqrt(mse), absolute / mass.weight, r2, correlation, loss / mass.weight]
    )


@np.errstate(all="ignore")
def _block_sums(block: Block, line: Line, inverses: Sequence[Inverse]) -> tuple[Moments, Array]:
    """The moments of [predicted, error, actual], and the sums of absolute errors and of the line's own loss."""

    def sums(piece: Block) -> tuple[Moments, Array]:
        predicted, actual = undone(inverses, line.predict(piece)), undone(inverses, piece.y)
        errors = actual - predicted
        both = Columns([*predicted.T, *errors.T], len(piece))
        absolute = np.abs(errors).sum(axis=0) if piece.w is None else piece.w @ np.abs(errors)
        loss = absolute if line.loss is None else line.loss.total(errors, piece.w)
        return moments_of(Block(both, actual, piece.w, piece.row, compiled=piece.compiled)), np.array([absolute, loss])

    return merge_all(_merge, map(sums, block.pieces()))


def _merge(first: tuple[Moments, Array], second: tuple[Moments, Array]) -> tuple[Moments, Array]:
    return first[0].merge(second[0]), first[1] + second[1]
