"""From an Estimate and its working rows to the errors that were asked for."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Split
from downslope.digits import significant
from downslope.estimators.estimate import WEAK, Description, Estimate, Unavailable
from downslope.estimators.estimator import FirstStage, Working
from downslope.inference.clustered import effects_beside_clusters
from downslope.inference.covariance import Covariance
from downslope.inference.robust import Sandwich, sandwich
from downslope.linalg.exact import solve_system
from downslope.text import listed


def with_errors(
    estimate: Estimate, working: Working, split: Split, kind: str, lags: int | None
) -> tuple[Estimate, Sandwich | None]:
    """The Sandwich is None for classical errors, or none at all."""
    if isinstance(estimate.curvature, Unavailable):
        return estimate, None
    system, residual, bread, meat, unit_leverage_rows = estimate.curvature
    if kind == "classical":
        if meat is None:
            return estimate, None
        return estimate, Sandwich("kernel", 0, meat, *unit_leverage_rows or (meat[0, :0], [])).between(bread)
    absorbed = 0 if (effects := estimate.line.effects) is None else effects.rank
    if effects is not None and kind == "cluster":
        absorbed = effects_beside_clusters(split.fitted, effects, split.encoding.nested_by_name())
    found = sandwich(working.rows(), system, replace(estimate.line, residual=residual), kind, lags, absorbed)
    if working.first_stage is not None:
        f_statistics, is_indefinite = _compute_first_stage_f(working.first_stage, kind, lags, absorbed)
        by_name = list(zip(split.encoding.roles().instrumented, f_statistics))
        notes = []
        if weak := [f"{name} ({significant(f, 3)})" for name, f in by_name if f < WEAK]:
            notes.append(
                f"Weak instruments under this fit's own errors, by which the first-stage F is under {WEAK} for "
                f"{listed(weak)}."
            )
        if is_indefinite and (untested := [name for name, f in by_name if np.isnan(f)]):
            notes.append(
                f"The instruments' strength for {listed(untested)} is untested under two-way clustering, since their "
                "first-stage covariance is not positive definite. Cluster one way to test it."
            )
        estimate = replace(estimate, describe=partial(_describe_with_notes, estimate, notes)) if notes else estimate
    return estimate, found.between(bread)


def _compute_first_stage_f(stage: FirstStage, kind: str, lags: int | None, absorbed: int) -> tuple[np.ndarray, bool]:
    """Each first stage's Wald F under the covariance `kind`, and whether that covariance is indefinite."""
    system, line = stage.system, solve_system(stage.system).line
    df = max(system.factor.mass.n - len(system.white_coef) - absorbed - system.factor.intercept, 1)
    robust = sandwich(stage.rows, system, line, kind, lags, absorbed)
    covariance = Covariance(system, line.residual, df, robust)
    basis, count = covariance.term_basis(stage.instruments)
    with np.errstate(all="ignore"):
        return covariance.f_along(basis, basis.T @ system.white_coef, count), robust.is_indefinite


def _describe_with_notes(original: Estimate, notes: list[str], _: Estimate) -> Description:
    return original.description._replace(notes=(*original.description.notes, *notes))
