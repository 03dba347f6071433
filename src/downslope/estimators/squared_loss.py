"""What every estimator of the squared loss shares: its statistics, and what a factor allows."""

import math
from functools import partial
from typing import Any

import numpy as np

from downslope.descent.history import History
from downslope.descent.settings import NEAR_ENOUGH
from downslope.errors import Failure
from downslope.estimators.estimate import (
    BIASED,
    NO_DESCENT,
    NO_PATH,
    TOO_FEW_ROWS,
    Curvature,
    Description,
    Estimate,
    Unavailable,
    without_errors,
)
from downslope.linalg.dependence import Dependences, dependences_of
from downslope.linalg.exact import Solution
from downslope.linalg.matrices import Array
from downslope.linalg.moments import Mass
from downslope.linalg.path import Path
from downslope.linalg.penalty import in_short
from downslope.linalg.refinement import Line, rounding_level
from downslope.text import counted

CHOSEN = "a penalty of 'auto' or '1se', which was chosen on the old rows"
AUTOMATIC = "with automatic steps"


def with_factor(
    solution: Solution,
    l2: float,
    *,
    chosen: bool = False,
    path: Path | Unavailable = NO_PATH,
    history: History | Unavailable = NO_DESCENT,
    rate: float | None = None,
    batch_size: int | None = None,
    rule: str = "",
    too_far: bool = False,
    remarks: tuple[str, ...] = (),
    failure: Failure | None = None,
) -> Estimate:
    """`chosen` says that l2 was cross-validated, where the `path` of that is no longer known.

    Descent at a `rate` sets no column aside; `rule` is the rest of its settings, in words. `too_far` says that it
    ended too far from the optimum to have standard errors.
    """
    line, system, spread = solution
    factor, converged = system.factor, isinstance(history, Unavailable) or history.converged
    rank = int(np.count_nonzero(system.kept)) + int(factor.intercept)
    curvature: Curvature | Unavailable = Curvature(system, line.residual)
    if l2:
        curvature = BIASED
    elif not converged:
        curvature = Unavailable("descent has not converged")
    elif too_far:
        curvature = Unavailable(f"descent stopped before it was within {NEAR_ENOUGH:g} of the optimum (lower tol)")
    elif rate and not system.kept.all():
        curvature = Unavailable("some columns are combinations of others (leave out learning_rate to see which)")
    elif factor.mass.n <= rank:
        curvature = TOO_FEW_ROWS
    if converged and isinstance(curvature, Unavailable):
        remarks += (without_errors(curvature.reason),)
    obstacle = CHOSEN if chosen or path else ""
    if rate or not converged:
        obstacle = obstacle or "descent at a learning_rate or stopped short, whose path depends on the old rows"
    steps = f"at rate {rate:g}{rule}" if rate else AUTOMATIC
    steps += f" in batches of {batch_size:,}" if batch_size else ""
    return Estimate(
        line=line,
        mass=factor.mass,
        intercept=factor.intercept,
        spread=spread,
        rank=rank,
        aliased=np.zeros(len(system.kept), dtype=bool) if rate else ~system.kept,
        l2=l2,
        # Descent at a rate that stopped early is a line of its own, like a penalised one.
        dependences=dependences_of(system) if converged or not rate else None,
        system=system,
        curvature=curvature,
        mergeable=Unavailable(obstacle) if obstacle else factor,
        history=history,
        converged=converged,
        describe=partial(_describe, chosen=chosen or bool(path), steps=steps, notes=remarks),
        path=path,
        failure=failure,
    )


def without_factor(
    line: Line,
    mass: Mass,
    spread: Array,
    l2: float,
    why: Unavailable,
    *,
    intercept: bool,
    chosen: bool = False,
    path: Path | Unavailable = NO_PATH,
    history: History | Unavailable = NO_DESCENT,
    remarks: tuple[str, ...] = (),
    dependences: Dependences | None = None,
    failure: Failure | None = None,
) -> Estimate:
    return Estimate(
        line=line,
        mass=mass,
        intercept=intercept,
        spread=spread,
        rank=len(line.coef) + int(intercept),
        aliased=np.zeros(len(line.coef), dtype=bool),
        l2=l2,
        dependences=dependences,
        system=why,
        curvature=why,
        mergeable=Unavailable(f"a fit without an exact factor: {why.reason}"),
        history=history,
        converged=isinstance(history, Unavailable) or history.converged,
        describe=partial(_describe, chosen=chosen or bool(path), steps=AUTOMATIC, notes=remarks),
        path=path,
        failure=failure,
    )


def _describe(estimate: Estimate, *, chosen: bool, steps: str, notes: tuple[str, ...]) -> Description:
    label, about = "least squares", []
    if l2 := estimate.l2:
        shown = in_short(l2)
        label += f", ridge (l2 = {shown}, cross-validated)" if chosen else f", ridge (l2 = {shown})"
    if isinstance(history := estimate.history, History):
        label += " by descent"
        ending = "converged" if history.converged else "not converged"
        about.append(
            f"{counted(history.epochs, 'epoch')} {steps}; loss {history.loss[history.kept_epoch]:.6g}; {ending}"
        )
    perfect = np.zeros(len(estimate.spread), dtype=bool)
    if not isinstance(estimate.system, Unavailable) and estimate.converged:
        # What descent has left undone is no noise.
        residual = estimate.system.factor.residual if estimate.curvature else estimate.line.residual
        perfect = residual <= rounding_level(estimate.system, estimate.line.coef, estimate.spread)
    return Description(label, tuple(about), statistics_of(estimate), notes, perfect)


def statistics_of(estimate: Estimate) -> dict[str, Array]:
    rank = estimate.rank if estimate.curvature else None
    return squared_statistics(estimate.line.residual, estimate.spread, estimate.mass, rank, centred=estimate.is_centred)


@np.errstate(all="ignore")
def squared_statistics(residual: Array, spread: Array, mass: Any, rank: Any, *, centred: bool) -> dict[str, Array]:
    """`rank` is None for a fit without inference. It, and the mass's sums, may be arrays for many fits."""
    unexplained = np.where(spread > 0, (residual / spread) ** 2, np.nan)
    found = {"r2": 1 - unexplained, "rmse": residual}
    if rank is not None:
        log_variance = 2 * np.log(residual) + np.log(mass.weight / mass.n)
        deviance = mass.n * (math.log(2 * math.pi) + 1 + log_variance) - mass.log_weight
        parameters, df = rank + 1, mass.n - rank  # as in R, sigma counts
        found["sigma"] = residual * np.sqrt(mass.weight / df)
        found["adj_r2"] = 1 - unexplained * (mass.n - centred) / df
        found["aic"], found["bic"] = deviance + 2 * parameters, deviance + np.log(mass.n) * parameters
    return found
