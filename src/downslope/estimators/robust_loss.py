"""What the Huber and quantile estimators share: a start from least squares, and an Estimate from each target's line."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.estimators.estimate import (
    NO_DESCENT,
    TOO_FEW_ROWS,
    Curvature,
    Description,
    Estimate,
    Unavailable,
    without_errors,
)
from downslope.estimators.estimator import Problem
from downslope.linalg.dependence import dependences_of
from downslope.linalg.exact import Solution, polished, solve_system, system_of_rows
from downslope.linalg.matrices import SQUARABLE, Array
from downslope.linalg.refinement import Line
from downslope.linalg.robust.frame import Frame, Point
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.rows import Block, Rows, worth_compiling
from downslope.linalg.system import System
from downslope.linalg.threads import workers

ROUGH_RESIDUAL = 1e-6  # of the target's spread: cross products cannot tell one below it from zero
MANY_PARAMETERS = 1000
SEVERAL = "Other lines have the same loss, as other values do between the middle two of an even number."
NOT_SQUARED = Unavailable("its loss is not the squared one")
NO_MERGING = Unavailable("a Huber or quantile loss, which needs the old rows")


class Errors(NamedTuple):
    """One target's part of a Curvature."""

    residual: float
    bread: Array
    meat: Array | None = None
    unit_leverage_rows: tuple[Array, list[int]] | None = None


class Found(NamedTuple):
    """One target's."""

    coef: Array
    intercept: float
    rmse: float
    statistics: dict[str, float]
    errors: Errors | Unavailable
    is_perfect: bool = False
    notes: tuple[str, ...] = ()


def fit_each_target(problem: Problem, l2: float, fit: Callable[[Frame, Point], Found]) -> tuple[Solution, list[Found]]:
    """With the least squares solution, which says what is aliased, and which each starts from."""
    start = solve_system(system_of_rows(problem.rows, l2, problem.alias_order, intercept=problem.intercept)[0])
    if ((start.spread > SQUARABLE) | ((start.spread < 1 / SQUARABLE) & (start.spread > 0))).any():
        raise DataError("A Huber or quantile fit needs a target between 1e-140 and 1e140. Change its units.")
    found = []
    for target in range(problem.rows.targets):
        which = slice(target, target + 1)
        frame = Frame(problem.rows.of_targets(which), start.system.of_targets(which))
        # Its products are small, and BLAS's threads would spin between them while ours read the rows.
        with workers.hold() if worth_compiling(frame.n, frame.size) and frame.size < MANY_PARAMETERS else nullcontext():
            found.append(fit(frame, frame.point_at(start.line.coef[:, target], start.line.intercept[target])))
    return start, found


def line_through_all(frame: Frame, start: Point) -> tuple[Array, float] | None:
    """The least squares line, if every row is on it."""
    rough = solve_system(frame.system)
    if rough.line.residual[0] > ROUGH_RESIDUAL * rough.spread[0] + start.rounding:
        return None
    line = polished(frame.rows, rough, squared=True)
    coef, intercept = line.coef[:, 0], line.intercept[0]
    is_exact = line.residual[0] <= start.rounding and frame.passes_through_all_rows(frame.point_at(coef, intercept))
    return (coef, intercept) if is_exact else None


def estimate_of(start: Solution, found: list[Found], loss: OwnLoss, label: str, l2: float = 0.0) -> Estimate:
    system, (coef, intercept, rmse, statistics, errors, perfect, notes) = start.system, zip(*found)
    line = Line(np.array(coef).T, np.array(intercept), np.array(rmse), loss=loss)
    rank, remarks = int(np.count_nonzero(system.kept)) + system.factor.intercept, [own for of in notes for own in of]
    lacks = [TOO_FEW_ROWS] * (system.factor.mass.n <= rank) + [own for own in errors if isinstance(own, Unavailable)]
    if lacks:
        remarks.append(without_errors(lacks[0].reason))
    by_name = {name: np.array([own[name] for own in statistics]) for name in statistics[0]}
    description = Description(label, (), by_name, tuple(dict.fromkeys(remarks)), np.array(perfect))
    return Estimate(
        line=line,
        mass=system.factor.mass,
        intercept=system.factor.intercept,
        spread=start.spread,
        rank=rank,
        aliased=~system.kept,
        l2=l2,
        dependences=dependences_of(system),
        system=NOT_SQUARED,
        curvature=lacks[0] if lacks else _curvature(system, line, errors),
        mergeable=NO_MERGING,
        history=NO_DESCENT,
        converged=True,
        describe=description.of,
    )


def _curvature(system: System, line: Line, errors: tuple[Errors, ...]) -> Curvature:
    """Of least squares on working responses, which lie about the line."""
    residual, bread, meat, unit_leverage_rows = zip(*errors)
    factor, width = system.factor, len(line.coef)
    origin, offset = factor.mass.origin.copy(), factor.mass.offset.copy()
    origin[width:], offset[width:] = line.intercept + origin[:width] @ line.coef, offset[:width] @ line.coef
    mass, projection = replace(factor.mass, origin=origin, offset=offset), factor.root @ line.coef
    working = replace(factor, mass=mass, projection=projection, residual=np.array(residual))
    system = system.on(working, (factor.root @ system.whitener).T @ projection)
    meats = None if meat[0] is None else np.array(meat)
    return Curvature(system, working.residual, np.array(bread), meats, unit_leverage_rows[0])


def about_the_line(rows: Rows, line: Line, working: Callable[[Array, Block], Array]) -> Rows:
    """With the residuals that `working` makes of the real ones."""
    return rows.map(partial(_with_working, line, working), rows.targets)


def _with_working(line: Line, working: Callable[[Array, Block], Array], block: Block) -> Block:
    predicted = line.predict(block)
    return replace(block, y=predicted + working(block.y - predicted, block))
