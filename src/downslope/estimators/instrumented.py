"""Two-stage least squares, with or without absorbed effects. Both stages are solved on one factor."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Roles
from downslope.digits import significant
from downslope.errors import DataError
from downslope.estimators.absorbed import NO_MERGING, NOT_PLAIN, clear_explained, with_effects
from downslope.estimators.estimate import WEAK, Description, Estimate, InstrumentTests
from downslope.estimators.estimator import FirstStage, Problem, WithOwnWorking, Working
from downslope.estimators.squared_loss import statistics_of, with_factor
from downslope.linalg.dependence import dependences_of
from downslope.linalg.exact import Solution, compress, products_suffice, solve_system
from downslope.linalg.factor import factor_by_reflection
from downslope.linalg.matrices import Array, Columns, as_ndarray, column_norms, times
from downslope.linalg.panels.within import Within
from downslope.linalg.refinement import rounding_level
from downslope.linalg.rows import Block
from downslope.linalg.stages import Stages
from downslope.linalg.system import system_of
from downslope.text import counted, listed


class Instrumented(WithOwnWorking):
    supports = frozenset({"se", "se='hac'", "cluster"})
    limit = "instruments take no penalty, bounds, other loss or descent, and only clusters, hc0, hc1 or hac"

    def estimate_for_errors(self, problem: Problem) -> tuple[Estimate, Working]:
        roles, intercept = problem.roles, problem.intercept
        count, exogenous = len(roles.instrumented), problem.rows.width - len(roles.instrumented)
        if not count or len(roles.instruments) < count:
            raise _too_few(roles, f"the formula gives {listed(roles.instruments) or 'none'}")
        rows = problem.rows.in_pieces(partial(_stacked, count), problem.rows.width + len(roles.instruments))
        within = Within(rows, roles.levels) if roles.absorbed else None
        rows = within.rows if within else rows
        factor, squared, system = compress(rows, intercept=intercept)
        if squared and not products_suffice(solve_system(system or system_of(factor))):
            factor = factor_by_reflection(rows, intercept=intercept)
        sizes = (
            within.sizes[: rows.width] if within else np.hypot(column_norms(factor.root), factor.centre[: rows.width])
        )
        clear_explained(factor, sizes)
        stages = Stages(factor, sizes, exogenous, count, problem.alias_order)
        if (stages.structural.kept != stages.second.kept).any():
            raise _too_few(roles, f"{listed(roles.instruments)} add too little to the other regressors and any effects")
        solution = Solution(stages.line(), stages.second, stages.structural.factor.spread())
        perfect = solution.line.residual <= rounding_level(stages.structural, solution.line.coef, solution.spread)
        estimate = with_factor(solution, 0.0)
        estimate = replace(
            estimate,
            dependences=dependences_of(stages.structural),
            system=NOT_PLAIN,
            mergeable=NO_MERGING,
            instrument_tests=InstrumentTests(*stages.tests(within.rank if within else int(intercept), perfect)),
            describe=partial(_describe, roles, estimate.description.notes, perfect),
        )
        if within:
            estimate = with_effects(estimate, stages.structural, within, stages.columns, roles)
        projected = partial(_projected, exogenous, *stages.first_stage(), solution.line.coef[exogenous:])
        width = rows.width - count
        first = FirstStage(
            replace(rows.in_pieces(partial(_as_first_stage, width), width), targets=count),
            stages.first,
            range(exogenous, width),
        )
        return estimate, Working(partial(rows.in_pieces, projected, problem.rows.width), first)


class InstrumentedPanel(Instrumented):
    supports = Instrumented.supports - {"se='hac'"}
    limit = "instruments with absorbed effects take only clusters, hc0 or hc1"


def _too_few(roles: Roles, cause: str) -> DataError:
    return DataError(
        f"There are too few instruments. The {counted(len(roles.instrumented), 'instrumented column')} "
        f"({listed(roles.instrumented)}) must each have one of its own, but {cause}. Add one, or instrument less."
    )


def _columns_of(x: object) -> list[Array]:
    return list(x.columns if isinstance(x, Columns) else as_ndarray(x).T)


def _stacked(count: int, block: Block) -> Block:
    """With z and then the `count` instrumented columns as its x."""
    return replace(block, x=Columns(_columns_of(block.z) + _columns_of(block.x)[-count:], len(block)), z=None)


def _as_first_stage(width: int, block: Block) -> Block:
    columns = _columns_of(block.x)
    return replace(block, x=Columns(columns[:width], len(block)), y=np.array(columns[width:], np.float64).T)


def _projected(exogenous: int, slopes: Array, centre: Array, coef: Array, block: Block) -> Block:
    """The instrumented columns as the first stage predicts them, and a y that has the same residuals about those."""
    columns, width = _columns_of(block.x), len(slopes)
    z = Columns([column - mean if mean else column for column, mean in zip(columns[:width], centre)], len(block))
    predicted = times(z, slopes) + centre[width:]
    y = block.y + (predicted - np.transpose(columns[width:])) @ coef
    return replace(block, x=Columns([*columns[:exogenous], *predicted.T], len(block)), y=y)


def _describe(roles: Roles, notes: tuple[str, ...], perfect: Array, estimate: Estimate) -> Description:
    assert isinstance(estimate.instrument_tests, InstrumentTests)
    strengths = dict(zip(roles.instrumented, estimate.instrument_tests.statistics[:, 0]))
    shown = [
        name if np.isnan(f) else f"{name} (classical first-stage F {significant(f, 3)})"
        for name, f in strengths.items()
    ]
    if weak := [name for name, f in strengths.items() if f < WEAK]:
        notes += (
            f"Weak instruments for {listed(weak)}: with a first-stage F under {WEAK}, the estimates lean towards least "
            "squares and the intervals cannot be trusted. Find stronger ones.",
        )
    statistics = {name: values for name, values in statistics_of(estimate).items() if name not in ("aic", "bic")}
    about = f"Instrumented: {listed(shown)}, by {listed(roles.instruments)}"
    return Description("two-stage least squares", (about,), statistics, notes, perfect)
