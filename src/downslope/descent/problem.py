"""Any differentiable function of some tensors, and the base of the methods that descend one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from downslope.descent.history import MOST_CELLS, History, Steps, require_room
from downslope.descent.loop import BLOW_UP, Method, Observation, Run
from downslope.descent.settings import Descent
from downslope.descent.torch_engines import Tensor, array_of, torch
from downslope.errors import DataError, DivergenceError
from downslope.linalg.matrices import Array

BOTTOMLESS = 1e30  # a loss that has fallen by this many times its first has no minimum


class Problem(ABC):
    parameters: list[Tensor]
    state: list[Tensor]  # all that a step can change
    is_one_batch = False  # whether an epoch is one step, on the very loss that `measure` gives
    has_path = False  # whether the parameters' path is worth keeping

    @abstractmethod
    def batches(self) -> Iterator[Callable[[], Tensor]]:
        """An epoch's losses, one for each step."""

    @abstractmethod
    def shares(self) -> Iterator[Tensor]:
        """Parts that add up to the whole objective."""

    def bowl_shares(self) -> Iterator[Tensor]:
        """Parts of a function whose curvature shows the shape of the objective's valleys."""
        return self.shares()

    @abstractmethod
    def measure(self) -> float:
        """The objective."""

    def holdout_loss(self) -> float | None:
        return None

    @abstractmethod
    def model(self) -> Any:
        """The present parameters, as a callback gets them."""

    def coef_and_intercept(self, path: Array) -> tuple[Array, Array | None]:
        """A history's, from a row of `position` for each epoch."""
        return path, None

    def position(self) -> Array:
        return flat(self.parameters)

    @torch.no_grad()
    def move_to(self, position: Array) -> None:
        for parameter, values in zip(self.parameters, self.shaped(position)):
            parameter.copy_(values)

    def snapshot(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self.state]

    @torch.no_grad()
    def restore(self, snapshot: list[Tensor]) -> None:
        for tensor, value in zip(self.state, snapshot):
            tensor.copy_(value)

    def shaped(self, values: Array) -> list[Tensor]:
        """A tensor like each parameter."""
        pieces = torch.from_numpy(values).split([parameter.numel() for parameter in self.parameters])
        return [piece.reshape(parameter.shape).to(parameter) for piece, parameter in zip(pieces, self.parameters)]

    def curvature_times(self, loss: Tensor) -> Callable[[Array], Array]:
        """The function that multiplies by this loss's Hessian. Either may raise RuntimeError, if it has none."""
        gradients = torch.autograd.grad(loss, self.parameters, create_graph=True, materialize_grads=True)

        def times(vector: Array) -> Array:
            slope = sum((gradient * part).sum() for gradient, part in zip(gradients, self.shaped(vector)))
            return flat(torch.autograd.grad(slope, self.parameters, retain_graph=True, materialize_grads=True))  # type: ignore[arg-type]

        return times


def flat(tensors: Iterable[Tensor]) -> Array:
    """A float64 copy."""
    return np.concatenate(list(map(array_of, tensors)), axis=None, dtype=np.float64)


def one_number(loss: Any, what: str) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and (loss.requires_grad or not torch.is_grad_enabled())):
        raise DataError(f"{what} must return one number, computed from the parameters with torch's operations.")
    return loss.reshape(()) if loss.ndim else loss


class BlackBox(Method):
    """The optimum is not known, so each method estimates the distance to it."""

    def __init__(self, problem: Problem, settings: Descent) -> None:
        self.problem, self.settings = problem, settings
        self.position, self.distance = problem.position(), 1.0
        self.kept: list[Tensor] | None = None  # None where the last epoch is the one kept
        self._epochs = -1
        self._path: list[Array] | None = [] if problem.has_path else None
        self._step_losses: list[float] = []
        self._step_path: list[Array] = []

    def loss(self) -> float:
        return self.problem.measure()

    def observe(self) -> Observation:
        loss, self._epochs = self.loss(), self._epochs + 1
        if not (self._epochs or math.isfinite(loss)):
            raise DivergenceError(f"The loss is {loss} before the first step. Start from other values.")
        if self._path is not None:
            self._path.append(self.position)
            self._path = self._path if len(self._path) * len(self.position) <= MOST_CELLS else None
        return Observation(loss, self.distance, self.problem.holdout_loss())

    def record_step(self) -> None:
        self._step_losses.append(self.problem.measure())
        if self.problem.has_path:
            require_room(len(self._step_losses), len(self.position))
            self._step_path.append(self.problem.position())

    def keep(self) -> None:
        if self.settings.patience is not None:
            self.kept = self.problem.snapshot()

    def model(self) -> Any:
        return self.problem.model()

    def blew_up(self, seen: list[Observation]) -> bool:
        change = (seen[-1].loss - seen[0].loss) / (abs(seen[0].loss) or 1.0)
        return not -BOTTOMLESS < change < BLOW_UP

    def ended_astray(self, losses: list[float]) -> bool:
        """Whether a run that ended before it blew up was on its way to."""
        return False

    @abstractmethod
    def remedy(self, epochs: int) -> tuple[str, float | None]:
        """For a divergence, with the parameters back at their start: advice, and a rate that works if known."""

    def history(self, run: Run) -> History:
        (coef, intercept), steps = self._lines(self._path), None
        if self.settings.record == "step":
            steps = Steps(np.array(self._step_losses), *self._lines(self._step_path))
        return run.history(coef=coef, intercept=intercept, steps=steps)

    def _lines(self, path: list[Array] | None) -> tuple[Array | None, Array | None]:
        return self.problem.coef_and_intercept(np.array(path)) if path else (None, None)
