"""Estimator: a way from Rows to an Estimate, which says what it supports."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from downslope.design.dataset import NO_ROLES, Roles
from downslope.estimators.estimate import Estimate
from downslope.linalg.folds import FoldOf, FoldScores
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Rows
from downslope.linalg.system import System
from downslope.structs import Frozen


class Problem(NamedTuple):
    rows: Rows
    intercept: bool
    held_out: Rows | None = None  # never fitted; for stopping early
    alias_order: list[int] | None = None  # of columns that depend on each other, the last in it is set aside
    limits: Limits | None = None  # the user's bounds and exemptions
    start: Line | None = None  # the user's, for an iterative method
    as_model: Callable[[Line], Any] | None = None  # a line as the user's callback gets it
    roles: Roles = NO_ROLES


class FirstStage(NamedTuple):
    rows: Rows  # the instrumented columns are its targets
    system: System
    instruments: range  # their columns


class Working(NamedTuple):
    """What robust errors need, and an Estimate must not keep."""

    rows: Callable[[], Rows]
    first_stage: FirstStage | None = None


class Estimator(Frozen):
    """A subclass's fields are its settings, which `choosing.choose` fills in from the Spec."""

    # The options that it takes, as `choosing.requested` names them. Any other is refused, with `limit` as the reason.
    supports: ClassVar[frozenset[str]]
    limit: ClassVar[str]

    @abstractmethod
    def estimate(self, problem: Problem) -> Estimate: ...

    def estimate_for_errors(self, problem: Problem) -> tuple[Estimate, Working]:
        """With a way to its working rows."""
        estimate = self.estimate(problem)
        return estimate, Working(partial(self.working_rows, problem.rows, estimate))

    def working_rows(self, rows: Rows, estimate: Estimate) -> Rows:
        """The rows of the estimate's Curvature, for an estimator that supports `se` or `cluster`.

        Each one's residual about the line is the loss's slope there, over the loss's mean curvature.
        """
        raise NotImplementedError

    def fold_scores(self, problem: Problem, fold_of: FoldOf) -> dict[int, FoldScores]:
        """Those folds of a cross-validation that a shortcut gives. The others are fitted one by one."""
        return {}


class WithOwnWorking(Estimator):
    """One whose working rows need more than an Estimate keeps, and so are made beside it."""

    @abstractmethod
    def estimate_for_errors(self, problem: Problem) -> tuple[Estimate, Working]: ...

    def estimate(self, problem: Problem) -> Estimate:
        return self.estimate_for_errors(problem)[0]
