"""Fit by descent: choose the method, run it, and say how it ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from downslope.descent.conjugate import ConjugateGradients
from downslope.descent.gauge import Gauge
from downslope.descent.history import History
from downslope.descent.loop import Run, descend, stopped_short
from downslope.descent.objective import Objective
from downslope.descent.settings import Descent
from downslope.descent.textbook import FullBatch, MiniBatch
from downslope.descent.walk import Mover, Walk
from downslope.errors import ConvergenceError, DivergenceError, Failure
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.text import counted

NARROW_VALLEY = 1e-4  # a ratio of curvatures at which the best fixed rate takes 10,000 epochs a digit


class Descended(NamedTuple):
    line: Line
    history: History
    remarks: tuple[str, ...]  # on how it ended
    failure: Failure | None  # returned, not raised, so that the caller can attach the run so far


def solve_by_descent(
    objective: Objective,
    gauge: Gauge,
    settings: Descent,
    seed: int = 0,
    start: Line | None = None,
    as_model: Callable[[Line], Any] | None = None,
) -> Descended:
    """`start` is the settings' Model on these columns, and `as_model` makes what their callback gets."""
    rows = objective.rows
    first = (
        np.zeros((rows.targets, rows.width + 1)) if start is None else np.column_stack([start.coef.T, start.intercept])
    )
    mover = _mover(objective, np.ascontiguousarray(first), settings, seed)
    walk = Walk(mover, gauge, as_model, settings)
    run = descend(walk, settings)
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(mover, FullBatch) and run.outcome != "converged" and mover.unstable(run.seen):
            run.outcome = "diverged"
        failure, remarks = _ending(mover, run, settings)
        return Descended(walk.line_at(run.kept_epoch), walk.history(run, settings.reduction), remarks, failure)


def _mover(objective: Objective, start: Array, settings: Descent, seed: int) -> Mover:
    automatic = settings.learning_rate is None
    if settings.batch_size is None or settings.batch_size >= objective.factor.mass.n:
        return ConjugateGradients(objective, start) if automatic else FullBatch(objective, start, settings)
    shuffler = np.random.default_rng(seed) if settings.shuffle else None
    if not automatic:
        return MiniBatch(objective, start, settings, shuffler)
    from downslope.descent.variance_reduced import VarianceReduced

    return VarianceReduced(objective, start, int(settings.batch_size), shuffler)


def _ending(mover: Mover, run: Run, settings: Descent) -> tuple[Failure | None, tuple[str, ...]]:
    if run.outcome == "converged":
        return None, ()
    if run.outcome == "called off":
        return None, (stopped_short(run, settings),)
    if run.outcome == "diverged":
        assert isinstance(mover, FullBatch)
        rate, epochs = mover.working_rate(), counted(len(run.seen) - 1, "epoch")
        error = DivergenceError(
            f"Descent diverges: the rate is too large for this data (stopped after {epochs}). "
            f"Try learning_rate={rate:g}, or {_without_a_rate(settings)} to have the steps chosen for you."
        )
        error.learning_rate = rate
        return error, (str(error),)
    remark = f"{stopped_short(run, settings)} {_advice(mover, settings)}"
    return ConvergenceError(remark) if run.outcome == "too slow" else None, (remark,)


def _without_a_rate(settings: Descent) -> str:
    return f"leave out {' and '.join(['learning_rate', *settings.rule_options()])}"


def _advice(mover: Mover, settings: Descent) -> str:
    if not isinstance(mover, FullBatch):
        if mover.at_rest:
            return "The columns are too nearly dependent for any gradient to tell: raise l2, or fit exactly."
        return "Leave out epochs and patience to reach it." if settings.may_stop_short else "Raise tol."
    automatic = _without_a_rate(settings)
    if isinstance(mover, MiniBatch) and settings.schedule is None:
        return f"Mini-batches at a fixed rate never settle: {automatic} to reach it."
    if settings.schedule is not None or mover.rule.adam:
        return f"Try more epochs or another rate, or {automatic}."
    least, greatest = mover.objective.curvature_range
    if least < NARROW_VALLEY * (1 - settings.momentum) * greatest and mover.objective.system.kept.all():
        return f"The columns' scales or correlations make any fixed rate slow: {automatic}."
    rate = mover.working_rate()
    is_about_right = rate * (1 - settings.momentum) ** 2 / 2 < mover.rate < rate * 1.2
    help_ = "Give more epochs" if is_about_right else f"Try learning_rate={rate:g}"
    return f"{help_}, or {automatic}."
