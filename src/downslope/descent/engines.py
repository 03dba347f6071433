"""Engines compute gradients for a rule. This one, NumPy's, uses the hand-derived gradient."""

from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from downslope.descent.batches import BatchLoss, Window
from downslope.descent.rules import Rule, Steering
from downslope.linalg.matrices import Array

if TYPE_CHECKING:
    from downslope.descent.compiled_steps import CompiledSteps


class Engine(Protocol):
    def step(self, window: Window, rate: float) -> None:
        """One step on all of the window's rows."""

    def step_through(self, window: Window, order: Array, batch_size: int, rate: float, trail: Array) -> None:
        """One step for each batch of `order`. `trail` gets the parameters after each, unless it is empty."""

    def parameters(self) -> Array:
        """Of shape (targets, columns + 1), the intercept last."""


class NumpyEngine:
    def __init__(self, loss: BatchLoss, rule: Rule, start: Array) -> None:
        self._loss, self._rule, self._parameters = loss, rule, start.copy()
        self._steering, self._pull = Steering(rule), 2 * loss.multiplier * loss.penalty

    def step(self, window: Window, rate: float) -> None:
        # With errors e = x b + a - y, mean(e^2) has gradient 2 x'e / n in b and 2 mean(e) in a.
        coef, intercept = self._parameters[:, :-1], self._parameters[:, -1]
        errors = (window.x @ coef.T + intercept - window.y) * (2 * self._loss.multiplier / len(window.x))
        gradient = np.zeros(self._parameters.shape)
        gradient[:, :-1] = errors.T @ window.x + self._pull * coef
        if self._loss.intercept:
            gradient[:, -1] = errors.sum(axis=0)
        self._parameters -= rate * self._steering.direction(gradient)

    def step_through(self, window: Window, order: Array, batch_size: int, rate: float, trail: Array) -> None:
        self._compiled.step_through(window, order, batch_size, rate, trail)

    @cached_property
    def _compiled(self) -> CompiledSteps:
        from downslope.descent.compiled_steps import CompiledSteps

        return CompiledSteps(self._loss, self._rule, self._parameters)

    def parameters(self) -> Array:
        return self._parameters
