"""A Stack: the factors and lines of many groups, side by side in arrays."""

import numpy as np
from msgspec.structs import astuple, replace

from downslope.linalg.dependence import MIXTURES, NEGLIGIBLE
from downslope.linalg.factor import Factor, deviations
from downslope.linalg.matrices import EPS, Array
from downslope.linalg.moments import Mass
from downslope.linalg.penalty import Scaled
from downslope.linalg.refinement import Line
from downslope.linalg.system import ALIAS_TOLERANCE
from downslope.structs import Frozen


class Stack(Frozen, eq=False):
    """The group is each array's first axis, and the target the last where there is one. Zeros for an empty group."""

    n: Array
    weight: Array
    log_weight: Array
    origin: Array  # of [x, y], as in a Mass
    offset: Array
    kept: Array  # a flag for each column
    estimates: Array  # the intercept first
    errors: Array  # likewise; NaN where there is none
    rmse: Array
    spread: Array
    rounding: Array  # the residual that rounding the data could cause by itself
    explained: Array  # the mean square of the fitted values, about the centre
    # As in a Factor, with a row of zeros for an aliased column; empty in a Stack that is only for predicting.
    root: Array
    projection: Array
    residual: Array

    def mass(self, group: int) -> Mass:
        sums = int(self.n[group]), float(self.weight[group]), float(self.log_weight[group])
        return Mass(*sums, self.origin[group].copy(), self.offset[group].copy())

    def line(self, group: int) -> Line:
        return Line(self.estimates[group, 1:].copy(), self.estimates[group, 0].copy(), self.rmse[group].copy())

    def factor(self, group: int, *, intercept: bool) -> Factor:
        rows = self.root[group].diagonal() > 0
        root, projection = self.root[group][rows], self.projection[group][rows]
        return Factor(self.mass(group), intercept, root, projection, self.residual[group].copy())

    def centre(self, *, intercept: bool) -> Array:
        """Of x."""
        return (self.origin + self.offset)[:, : self.kept.shape[1]] * intercept

    def set(self, groups: Array | slice, other: Stack) -> None:
        for own, theirs in zip(astuple(self), astuple(other)):
            own[groups] = theirs


def penalised(stack: Stack, l2: float, *, intercept: bool) -> Stack:
    """Ridge is least squares with one more row for each column."""
    count, width, targets = stack.projection.shape
    mean, scales = stack.origin + stack.offset, np.ones((count, width))
    if isinstance(l2, Scaled):
        scales = deviations(np.linalg.norm(stack.root, axis=1), mean[:, :width], intercept=intercept)
    damping = np.eye(width, width + targets) * (np.sqrt(float(l2)) * scales[:, :, None])
    rows = np.concatenate([np.concatenate([stack.root, stack.projection], axis=2), damping], axis=1)
    # Reflections are accurate only if the heavy rows come first.
    sizes = np.abs(rows[:, :, :width] / np.linalg.norm(rows[:, :, :width], axis=1, keepdims=True)).max(
        axis=2, initial=0
    )
    triangle = np.asarray(np.linalg.qr(np.take_along_axis(rows, np.argsort(-sizes)[:, :, None], axis=1), mode="r"))
    coef = np.linalg.solve(triangle[:, :width, :width], triangle[:, :width, width:])
    level = (mean[:, None, width:] - mean[:, None, :width] @ coef) * intercept
    return replace(
        stack,
        kept=np.ones_like(stack.kept),
        estimates=np.concatenate([level, coef], axis=1),
        errors=np.full_like(stack.errors, np.nan),
        rmse=np.hypot(np.linalg.norm(stack.root @ coef - stack.projection, axis=1), stack.residual),
    )


class StackedDependences(Frozen, eq=False):
    """As `Dependences`, for each group that has aliased columns."""

    groups: Array  # in order
    centre: Array
    directions: Array

    @classmethod
    def of(cls, stack: Stack, *, intercept: bool) -> StackedDependences:
        groups, width = np.flatnonzero(~stack.kept.all(axis=1) & (stack.n > 0)), stack.kept.shape[1]
        root, aside, centre = stack.root[groups], ~stack.kept[groups], stack.centre(intercept=intercept)[groups]
        scale = np.linalg.norm(root, axis=1)
        # An aliased column of this inverse is that column less its multiples of the kept ones.
        gaps = np.linalg.inv(root + np.eye(width) * aside[:, None]) * aside[:, None]
        rounding = ALIAS_TOLERANCE * np.sqrt(stack.n[groups, None]) * np.hypot(scale, centre)
        tolerances = NEGLIGIBLE * scale + (rounding[:, None] @ np.abs(gaps))[:, 0]
        mixtures = np.eye(width) if width <= MIXTURES else np.random.default_rng(0).normal(size=(width, MIXTURES))
        mixtures = mixtures * aside[:, :, None]
        mixtures /= np.maximum(np.linalg.norm(mixtures, axis=1, keepdims=True), EPS)
        return cls(groups, centre, gaps @ (mixtures / np.where(tolerances > 0, tolerances, 1e-100)[:, :, None]))

    def places(self, groups: Array) -> Array:
        """Each one's position here; -1 for one that has no aliased column."""
        places = np.minimum(np.searchsorted(self.groups, groups), len(self.groups) - 1)
        return np.where(self.groups[places] == groups, places, -1) if len(self.groups) else places
