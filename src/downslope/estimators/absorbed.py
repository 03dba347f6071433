"""Least squares and ridge with absorbed fixed effects, and what instruments share with those."""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Roles
from downslope.estimators.estimate import Curvature, Description, Estimate, Unavailable, without_errors
from downslope.estimators.estimator import Problem, WithOwnWorking, Working
from downslope.estimators.squared_loss import with_factor
from downslope.linalg.dependence import dependences_of
from downslope.linalg.exact import compress, solve_on_rows
from downslope.linalg.factor import Factor, error_mix
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.linalg.panels.within import Within
from downslope.linalg.system import ALIAS_TOLERANCE, System, system_of
from downslope.text import listed

NOT_PLAIN = Unavailable("its formula has absorbed effects or instruments")
NO_MERGING = Unavailable("absorbed effects or instruments, which need the old rows")
INEXACT_RANK = (
    "The fixed effects have too many redundancies to count, so df_resid is a lower bound and the standard errors are "
    "conservative. Leave out any factor that is nested in another."
)


class Absorbed(WithOwnWorking):
    l2: float = 0.0

    supports = frozenset({"l2", "se", "cluster"})
    limit = "absorbed effects are solved exactly for the squared loss, with a fixed l2 or with clusters, hc0 or hc1"

    def estimate_for_errors(self, problem: Problem) -> tuple[Estimate, Working]:
        within, width = Within(problem.rows, problem.roles.levels), problem.rows.width
        factor, squared, _ = compress(within.rows, intercept=False)
        sizes = within.sizes[:width]
        clear_explained(factor, sizes)
        system = system_of(factor, factor.penalty(self.l2, or_one(within.spreads[:width])), problem.alias_order, sizes)
        estimate = with_factor(solve_on_rows(within.rows, system, squared=squared), self.l2)
        return with_effects(estimate, system, within, np.arange(width), problem.roles), Working(lambda: within.rows)


def clear_explained(factor: Factor, sizes: Array) -> None:
    """Where the effects leave only rounding of a column, make that zero."""
    factor.root[:, column_norms(factor.root) <= ALIAS_TOLERANCE * sizes] = 0.0


def with_effects(estimate: Estimate, system: System, within: Within, columns: Array, roles: Roles) -> Estimate:
    """From the estimate on the demeaned rows. `columns` are its own among theirs, and `system` is of those."""
    line, raw, count = estimate.line, within.raw.mass, len(estimate.spread)
    own = np.append(columns, np.arange(len(within.sizes))[-count:])
    mix = np.zeros((len(within.sizes), count))
    mix[own] = error_mix(line.coef)
    effects = within.effects(mix)
    rank, curvature = estimate.rank + effects.rank, estimate.curvature
    if isinstance(curvature, Curvature) and raw.n <= rank:
        curvature = Unavailable("there are no more rows than parameters and effects")
    rounding = ALIAS_TOLERANCE * within.sizes @ np.abs(mix)
    notes = () if within.is_rank_exact else (INEXACT_RANK,)
    return replace(
        estimate,
        line=replace(line, effects=effects),
        mass=replace(raw, origin=raw.origin[own], offset=raw.offset[own]),
        spread=within.spreads[-count:],
        rank=rank,
        dependences=within.dependences(dependences_of(system, within.slack[columns]), columns),
        system=NOT_PLAIN,
        curvature=curvature,
        mergeable=NO_MERGING,
        describe=partial(_describe, estimate.describe, roles, estimate.spread, rounding, notes),
    )


@np.errstate(all="ignore")
def _describe(
    without: Callable[[Estimate], Description],
    roles: Roles,
    within_spread: Array,
    rounding: Array,
    notes: tuple[str, ...],
    estimate: Estimate,
) -> Description:
    described, effects, residual = without(estimate), estimate.line.effects, estimate.line.residual
    assert effects is not None
    factors = [f"{name} ({count:,})" for name, count in zip(roles.absorbed, effects.counts())]
    within_r2 = np.where(within_spread > rounding, 1 - (residual / within_spread) ** 2, np.nan)
    lacks = (without_errors(estimate.curvature.reason),) if isinstance(estimate.curvature, Unavailable) else ()
    return described._replace(
        about=(f"Absorbed: {listed(factors, len(factors))}", *described.about),
        statistics={**described.statistics, "within_r2": within_r2},
        notes=tuple(dict.fromkeys(described.notes + notes + lacks)),
        perfect=residual <= rounding,
    )
