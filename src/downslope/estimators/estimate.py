"""Estimate: all that an estimator hands on. Whatever reads one never asks which estimator made it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.descent.history import History
from downslope.errors import DataError, Failure
from downslope.linalg.dependence import Dependences
from downslope.linalg.factor import Factor
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.matrices import Array
from downslope.linalg.moments import Mass
from downslope.linalg.path import Path
from downslope.linalg.refinement import Line
from downslope.linalg.system import System
from downslope.structs import Frozen


class Unavailable(Frozen):
    """In place of what an estimate lacks. The reason reaches the user, after a colon."""

    reason: str

    def __bool__(self) -> bool:
        return False


def without_errors(reason: str) -> str:
    return f"No standard errors: {reason}."


def required[Part](part: Part | Unavailable, what: str) -> Part:
    if isinstance(part, Unavailable):
        raise DataError(f"This fit has no {what}: {part.reason}.")
    return part


class Curvature(NamedTuple):
    """What errors and tests come from: a least squares problem whose solution is the estimate's line.

    For the squared loss that is the problem itself. For another, it is that of `Estimator.working_rows`.
    """

    system: System
    residual: Array  # by target, that problem's root mean squared residual
    # Where the loss curves unevenly; by target, in whitened coordinates. Only a Sandwich needs them.
    bread: Array | None = None  # the inverse curvature, over that problem's
    meat: Array | None = None  # the scores' variance, for a loss that has no classical errors
    unit_leverage_rows: tuple[Array, list[int]] | None = None  # with `meat`: their whitened values and indices


class Description(NamedTuple):
    """An estimate in words and named numbers, for the summary and the model file."""

    label: str  # after the response in the title, such as "least squares"
    about: tuple[str, ...]  # more lines under the title
    statistics: Mapping[str, Array]  # by target. Fit has attributes for the usual names, and the summary shows all.
    notes: tuple[str, ...]
    perfect: Array  # by target, whether the residuals are no more than rounding error

    def of(self, _: Estimate) -> Description:
        """For `Estimate.describe`, where it is already made."""
        return self


class Selection(NamedTuple):
    """What held the coefficients back, beside l2."""

    l1: float
    limits: Limits


class InstrumentTests(NamedTuple):
    """A first-stage F for each instrumented column, then Wu-Hausman's F and Sargan's chi-square."""

    statistics: Array  # (tests, targets); NaN where there is none
    df: Array  # (tests, 2): the numerator's and the denominator's, which Sargan's lacks


WEAK = 10  # the usual least first-stage F
BIASED = Unavailable("a penalty (l2) biases the estimates")
TOO_FEW_ROWS = Unavailable("there are no more rows than parameters, so the fit is perfect by construction")
NO_DESCENT = Unavailable("it was solved exactly. Fit with solver=Descent(), or --descent")
NO_INSTRUMENTS = Unavailable("its formula has no instruments, as y ~ x | price ~ cost has")
NO_PATH = Unavailable('no penalty was chosen. Fit with l1="auto", or call ds.path')


class Estimate(Frozen, eq=False, kw_only=True):
    line: Line
    mass: Mass  # of the fitted rows
    intercept: bool
    spread: Array  # each target's root mean square about the centre
    rank: int  # parameters estimated, the intercept and any absorbed effects included
    aliased: Array  # for each column, whether it was set aside, with a coefficient of zero
    l2: float
    dependences: Dependences | None  # those that a new row must keep to be estimated, if there are any
    # Only where the line minimises the rows' squared errors: for anova, influence, checks and the loss surface.
    system: System | Unavailable
    curvature: Curvature | Unavailable  # for standard errors, tests and intervals
    mergeable: Factor | Unavailable  # for with_rows, whose result is the same fit on the merged factor
    history: History | Unavailable  # of gradient descent
    converged: bool
    describe: Callable[[Estimate], Description]  # called on first use, which spares a quick fit the work
    selection: Selection | None = None
    path: Path | Unavailable = NO_PATH  # of the penalties that cross-validation chose among
    instrument_tests: InstrumentTests | Unavailable = NO_INSTRUMENTS
    failure: Failure | None = None  # raised once there is a Fit to attach to it

    def __post_init__(self) -> None:
        if isinstance(self.curvature, Curvature) and isinstance(self.system, System):
            assert self.curvature.system is self.system, "a model file has room for one system"

    @cached_property
    def description(self) -> Description:
        return self.describe(self)

    @property
    def df_resid(self) -> int:
        return max(self.mass.n - self.rank, 0)

    @property
    def is_centred(self) -> bool:
        """Whether the line can fit a constant."""
        return self.intercept or self.line.effects is not None

    @property
    def any_system(self) -> System | Unavailable:
        """That of the squared loss or of the Curvature, which both say how the columns relate."""
        return self.curvature.system if isinstance(self.curvature, Curvature) else self.system

    @property
    def l1(self) -> float:
        return 0.0 if self.selection is None else self.selection.l1

    def statistic(self, name: str) -> Array:
        """NaN where this estimate has none."""
        return self.description.statistics.get(name, np.full(len(self.spread), np.nan))
