"""Descent at a given rate, full batch or mini-batch, and the verdict on whether the rate is stable."""

import math
from functools import cached_property

import numpy as np

from downslope.descent.batches import BatchLoss, Window, Windows, epoch_order, plain_window
from downslope.descent.engines import Engine, NumpyEngine
from downslope.descent.history import MOST_CELLS
from downslope.descent.loop import BLOW_UP, Method, Observation
from downslope.descent.objective import Objective
from downslope.descent.rules import rounded_down
from downslope.descent.settings import Descent
from downslope.descent.walk import Mover, Trail
from downslope.linalg.kernels.tiles import NO_WEIGHTS
from downslope.linalg.matrices import Array

MAX_EPOCHS = 1_000_000  # some seconds of full-batch descent
TREND_EPOCHS = 500  # over which the pace is measured, every fourth time that they have passed
STILL_FALLING = 0.995  # a loss below this share of the one TREND_EPOCHS before may yet speed up the distance
NOISY_GROWTH = 10  # times the first loss; no batch's noise explains more
ADAM_GROWTH = 100  # likewise, for the overshoot of Adam's first steps
ADAM_SHARE = 0.1  # of the step that would overshoot by all of y


class FullBatch(Mover):
    """The row-wise loop's own iterates, from a few rows that have the same gradient as all of them."""

    def __init__(self, objective: Objective, start: Array, settings: Descent) -> None:
        assert settings.learning_rate is not None
        self.objective, self.parameters, self.settings = objective, start, settings
        self.rate, self.rule = float(settings.learning_rate), settings.rule
        self.max_epochs = min(MAX_EPOCHS, MOST_CELLS // start.size)
        self._engine = _engine(objective, start, settings)
        self._rates: list[float] = []
        with np.errstate(over="ignore"):
            self._loss_at_zero = objective.multiplier * float((objective.spread**2 + objective.y_centre**2).sum())

    @cached_property
    def _stand_ins(self) -> Window:
        return Window(*self.objective.equivalent_rows(), NO_WEIGHTS)

    def advance(self, epoch: int, trail: Trail) -> None:
        self._rates.append(self.rate * self.settings.rate_multiplier(epoch))
        self._run_epoch(self._rates[-1], trail)

    def _run_epoch(self, rate: float, trail: Trail) -> None:
        self._engine.step(self._stand_ins, rate)
        self.parameters = self._engine.parameters()
        trail.add(self.parameters)

    def _grown(self, seen: list[Observation], times: float) -> bool:
        """A start near the optimum has next to no loss, so growth is also judged against a start from zeros."""
        return not seen[-1].loss <= times * max(seen[0].loss, self._loss_at_zero)

    def blew_up(self, seen: list[Observation]) -> bool:
        return not math.isfinite(seen[-1].loss) or (self._grown(seen, BLOW_UP) and self._was_unsafe())

    def _was_unsafe(self) -> bool:
        return max(self._rates) >= self._safe_rate

    @cached_property
    def _safe_rate(self) -> float:
        return self.rule.rate_limit(self.objective.curvature_range[1])

    def unstable(self, seen: list[Observation]) -> bool:
        """Whether a run that ended before it blew up was on its way to. A schedule may pass the limit for a while."""
        if self.rule.adam:
            return self._grown(seen, ADAM_GROWTH)
        limit = self.rule.rate_limit(self.objective.curvature_range[1])
        return min(self._rates) >= limit or (max(self._rates) >= limit and self._grown(seen, 1))

    def hopeless(self, seen: list[Observation], tol: float, first_epoch: int) -> bool:
        """The distance falls geometrically, and ever more slowly: so project its latest pace."""
        if len(seen) % (4 * TREND_EPOCHS) != 1 or len(seen) - first_epoch < 2 * TREND_EPOCHS:
            return False
        # The farthest points, since with momentum it swings.
        spans = seen[-2 * TREND_EPOCHS : -TREND_EPOCHS], seen[-TREND_EPOCHS:]
        before, now = (max(span, key=lambda observation: observation.distance) for span in spans)
        shrink = math.log(now.distance / before.distance) / TREND_EPOCHS
        falling_loss = now.loss < STILL_FALLING * before.loss
        return not falling_loss and math.log(tol / now.distance) < shrink * self.max_epochs

    def working_rate(self) -> float:
        rate = ADAM_SHARE * self.objective.step_for_all() if self.rule.adam else self._stable_rate()
        return rounded_down(rate / self.settings.peak_multiplier(len(self._rates)))

    def _stable_rate(self) -> float:
        return self.rule.best_rate(*self.objective.curvature_range)


class MiniBatch(FullBatch):
    def __init__(
        self, objective: Objective, start: Array, settings: Descent, shuffler: np.random.Generator | None
    ) -> None:
        super().__init__(objective, start, settings)
        assert settings.batch_size is not None
        self.max_epochs = min(self.max_epochs, Method.max_epochs)
        mass = objective.factor.mass
        self._batch_size, self._shuffler = int(settings.batch_size), shuffler
        self._windows = Windows(objective.rows, mass.n, self._batch_size, lambda block: plain_window(block, mass))

    def _run_epoch(self, rate: float, trail: Trail) -> None:
        for window in self._windows:
            order = epoch_order(len(window.x), self._shuffler)
            room = trail.room_for(-(-len(order) // self._batch_size))
            self._engine.step_through(window, order, self._batch_size, rate, room)
        self.parameters = self._engine.parameters()

    def unstable(self, seen: list[Observation]) -> bool:
        """Small batches diverge well below the full batch's limit, at a rate that only a run reveals."""
        last = [observation.loss for observation in seen[-4:]]
        grew = self._grown(seen, NOISY_GROWTH) or (self._grown(seen, 2) and last == sorted(last))
        return super().unstable(seen) or (grew and self._was_unsafe())

    def _stable_rate(self) -> float:
        return self._safe_rate / 4

    @cached_property
    def _safe_rate(self) -> float:
        """Below this, no batch can overshoot, not even one made of the steepest rows."""
        objective = self.objective
        smallest_batch = objective.factor.mass.n % self._batch_size or self._batch_size
        steepest = np.empty(0)
        for window in self._windows:
            squares = np.einsum("ij,ij->i", window.x, window.x, dtype=np.float64)
            squares += 1.0 if objective.factor.intercept else 0.0
            squares = squares * window.w if len(window.w) else squares
            steepest = np.sort(np.append(steepest, squares))[-smallest_batch:]
        return self.rule.batch_limit(
            2 * objective.multiplier * float(steepest.mean() + objective.penalty.max(initial=0.0))
        )


def _engine(objective: Objective, start: Array, settings: Descent) -> Engine:
    loss = BatchLoss(float(objective.multiplier), objective.penalty, bool(objective.factor.intercept))
    if settings.engine == "numpy":
        return NumpyEngine(loss, settings.rule, start)
    from downslope.descent.torch_engines import AutogradEngine, ModuleEngine, find_device

    engine = AutogradEngine if settings.engine == "autograd" else ModuleEngine
    return engine(loss, settings.rule, start, find_device(settings.device))
