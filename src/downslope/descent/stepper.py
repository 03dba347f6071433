"""Descent on any function at a rate, or by an optimiser from torch.optim."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from downslope.descent.magnitudes import compute_component_distance
from downslope.descent.problem import BlackBox, Problem
from downslope.descent.quasi_newton import NEAR_ZERO
from downslope.descent.rules import Rule, rounded_down
from downslope.descent.settings import DEFAULT_TOL, Descent
from downslope.descent.torch_engines import RuleOptimizer, Tensor, torch
from downslope.linalg.matrices import Array

RECENT = 20  # epochs, over which the steps' shrinking is measured
FROZEN = 1e-3  # a multiplier of the rate, under which a step says nothing of the distance
SWING = 1000  # times the first loss
SAMPLED_BATCHES, POWER_STEPS = 50, 10  # for the steepest curvature


class Stepper(BlackBox):
    """The distance is what the steps would add up to, at the full rate, if they shrank as of late."""

    max_epochs = 100_000

    def __init__(self, problem: Problem, optimizer: Any, settings: Descent) -> None:
        super().__init__(problem, settings)
        self._optimizer = optimizer
        self._rates = [group["lr"] for group in optimizer.param_groups] if settings.schedule else []
        self._moved = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._sizes: list[float] = []
        self._has_moved = False
        self._largest, self._last_move = np.abs(self.position), np.zeros(len(self.position))
        self._ready: Tensor | None = None

    def loss(self) -> float:
        if not self.problem.is_one_batch or self.settings.callback:  # which may change the parameters
            return super().loss()
        self._ready = next(self.problem.batches())()  # the next step needs the same forward pass
        return self._ready.item()

    def step(self, epoch: int) -> None:
        multiplier, recording = self.settings.rate_multiplier(epoch), self.settings.record == "step"
        for group, rate in zip(self._optimizer.param_groups, self._rates):
            group["lr"] = rate * multiplier
        for batch_loss in self.problem.batches():
            self._optimizer.step(partial(self._closure, batch_loss))
            if recording:
                self.record_step()
        before, self.position = self.position, self.problem.position()
        if multiplier >= FROZEN:
            self._estimate_distance(math.sqrt((move := self.position - before) @ move) / multiplier)
            self._largest = np.maximum(self._largest, np.abs(self.position))
            if self.distance <= (tol := self.settings.tol or DEFAULT_TOL):
                distance = self._estimate_component_distance(move, multiplier)
                self.distance = distance if distance > tol else self.distance
            self._last_move = move

    def _closure(self, batch_loss: Callable[[], Tensor]) -> Tensor:
        for parameter in self._moved:
            parameter.grad = None
        loss, self._ready = batch_loss() if self._ready is None else self._ready, None
        loss.backward()
        return loss

    def _estimate_distance(self, size: float) -> None:
        self._sizes, self._has_moved = [*self._sizes[-RECENT:], size], self._has_moved or size > 0
        first, last = self._sizes[0], max(self._sizes[-3:])  # with momentum, one step can be short by chance
        if last == 0 and len(self._sizes) > 1:
            is_flat = not any(parameter.grad is not None and parameter.grad.any() for parameter in self._moved)
            self.distance = 0.0 if self._has_moved or is_flat else 1.0  # or the rate is lost in rounding
        elif len(self._sizes) > RECENT and first > last:
            remaining = last / ((1 - (last / first) ** (1 / RECENT)) or 1e-16)
            self.distance = min(1.0, remaining / (math.sqrt(self.position @ self.position) or last))
        else:
            self.distance = 1.0

    def _estimate_component_distance(self, move: Array, multiplier: float) -> float:
        """Likewise for each parameter that keeps its direction, since a large one swamps the others in a norm."""
        shrinkage = np.maximum(1 - move / self._last_move, 1 / self.max_epochs)
        remaining = np.where(move * self._last_move > 0, move / multiplier / shrinkage, 0.0)
        return float(compute_component_distance(remaining, self.position, NEAR_ZERO * self._largest))

    def ended_astray(self, losses: list[float]) -> bool:
        """With a memory of earlier steps, a loss can swing above the first for a while and still settle."""
        growth = (losses[-1] - losses[0]) / (abs(losses[0]) or math.inf)
        is_plain = self.settings.learning_rate and self._rule() == Rule()
        return growth > (1 if is_plain else SWING) and losses[-4:] == sorted(losses[-4:])

    def _rule(self) -> Rule | None:
        """None unless it is SGD, whose stability is known."""
        if type(self._optimizer) is torch.optim.SGD:
            return Rule(self._optimizer.defaults["momentum"])
        return self.settings.rule if isinstance(self._optimizer, RuleOptimizer) else None

    def remedy(self, epochs: int) -> tuple[str, float | None]:
        rule, rate = self._rule(), self.settings.learning_rate
        if rule is None or rate is None or not 0 < (curvature := self._steepest_curvature()) < math.inf:
            return "Try a tenth of the rate, or give no rate or optimiser, for BFGS.", None
        limit = rule.batch_limit(curvature) if self.settings.batch_size else rule.rate_limit(curvature)
        # The curvature may have grown along the way, so the rate must fall in any case.
        working = rounded_down(min(limit / 2 / self.settings.peak_multiplier(epochs), rate / 3))
        return f"Try learning_rate={working:g}, or give no rate or optimiser, for BFGS.", working

    def _steepest_curvature(self) -> float:
        """Of the first few batches, by power iteration."""
        steepest, generator = 0.0, np.random.default_rng(0)
        try:
            for batch_loss in islice(self.problem.batches(), SAMPLED_BATCHES):
                times, vector = self.problem.curvature_times(batch_loss()), generator.normal(size=len(self.position))
                for _ in range(POWER_STEPS):
                    vector = times(vector / (np.linalg.norm(vector) or 1.0))
                steepest = max(steepest, float(np.linalg.norm(vector)))
        except RuntimeError:  # not twice differentiable
            return 0.0
        return steepest
