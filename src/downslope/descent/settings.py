"""Descent: how gradient descent is to run."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from downslope.descent.rules import Rule
from downslope.errors import DataError, require_arguments, require_choice, require_count, require_flag, require_number
from downslope.options import documented, given, option

DEFAULT_TOL = 1e-10
NEAR_ENOUGH = 1e-8  # a distance to the optimum under which a line has the optimum's standard errors
LONGEST_WARM_UP = 10_000  # epochs


@dataclass(frozen=True, kw_only=True)
class Descent:
    """Settings for gradient descent: `fit(X, y, solver=Descent())`.

    With a `learning_rate` it is the textbook rule, `parameters -= learning_rate * gradient`, or momentum or Adam.
    Without one, steps come from the curvature. Either way the result is the point that descent reached.
    """

    learning_rate: float | None = option(None, float, "The size of a step; by default automatic.")
    epochs: int | None = option(
        None, int, "The most passes over the rows. Without it or patience, descent converges or raises."
    )
    tol: float = option(DEFAULT_TOL, float, "Stop at this relative distance from the optimum; 0 runs every epoch.")
    batch_size: int | None = option(None, int, "Rows a step; by default all of them.")
    shuffle: bool = option(True, bool, "Whether each epoch takes the rows in a new order, as by default.")
    patience: int | None = option(None, int, "Stop after this many epochs without a better loss, and keep the best.")
    reduction: str = option("mean", str, "mean (the default), or sum to multiply the objective by the weights' sum.")
    engine: str = option("numpy", str, "numpy (the default, a hand-derived gradient), autograd or torch.")
    device: str | None = option(None, str, "For the PyTorch engines: cpu, cuda, or auto for CUDA where there is one.")
    momentum: float = option(0.0, float, "The share of each step that the next one repeats, as in PyTorch's SGD.")
    optimizer: str = option("sgd", str, "The rule for a step: sgd (the default) or adam.")
    schedule: str | Callable[[int], float] | None = option(
        None, str, "cosine; or in Python, a function from the epoch (from 0) to a multiplier of the rate."
    )
    start: Any = option(None, str, "The Model to start from, or in the shell its file; by default zeros.")
    record: str = option("epoch", str, "epoch (the default), or step to keep every update in history.steps too.")
    callback: Callable[[int, Any, float], Any] | None = option(
        None, None, "callback(epoch, model, loss) runs after each epoch (from 1), and stops the run by returning True."
    )

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            require_number("learning_rate", self.learning_rate)
        for name in ("epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        require_number("tol", self.tol, zero=True, below=1)
        require_flag("shuffle", self.shuffle)
        require_choice("reduction", self.reduction, ("mean", "sum"))
        require_choice("engine", self.engine, ("numpy", "autograd", "torch"))
        if self.device is not None and not re.fullmatch(r"cpu|auto|cuda(:\d+)?", str(self.device)):
            raise DataError(f"device must be 'cpu', 'cuda' or 'auto'; got {self.device!r}.")
        require_number("momentum", self.momentum, zero=True, below=1)
        require_choice("optimizer", self.optimizer, ("sgd", "adam"))
        require_choice("record", self.record, ("epoch", "step"))
        if not (self.schedule is None or callable(self.schedule) or str(self.schedule) == "cosine"):
            raise DataError(f"schedule must be 'cosine', or a function of the epoch; got {self.schedule!r}.")
        if not (self.start is None or hasattr(self.start, "coef")):
            raise DataError(f"start must be a ds.Model(coef, intercept) or a Fit; got {type(self.start).__name__}.")
        if not (self.callback is None or callable(self.callback)):
            raise DataError(f"callback must be a function of (epoch, model, loss); got {self.callback!r}.")
        if callable(self.schedule):
            require_arguments("schedule must be a function of the epoch alone", self.schedule, 0)
        if self.callback is not None:
            require_arguments("callback must be a function of (epoch, model, loss)", self.callback, 1, None, 0.0)
        self._refuse_combinations()

    def _refuse_combinations(self) -> None:
        if self.learning_rate is None and (names := self.rule_options()):
            raise DataError(
                f"Steps are chosen for you without a learning_rate, so {' and '.join(names)} would be ignored. "
                "Give a learning_rate, or leave that out."
            )
        if self.momentum and self.optimizer == "adam":
            raise DataError("momentum is for optimizer='sgd'; Adam has its own, of 0.9. Leave one out.")
        if self.schedule == "cosine" and self.epochs is None:
            raise DataError("schedule='cosine' lowers the rate to zero over the run, so it needs epochs.")
        if self.learning_rate is None and (self.engine != "numpy" or self.device is not None):
            raise DataError(
                "engine and device (such as CUDA) say how the textbook rule is computed, so they need a "
                "learning_rate. Give one, or leave them out for the automatic method."
            )
        if self.engine == "numpy" and str(self.device).startswith("cuda"):
            raise DataError("The NumPy engine cannot run on a CUDA device. Use engine='torch' or 'autograd'.")
        if not (self.may_stop_short or self.callback):
            if self.tol == 0:
                raise DataError("tol=0 runs every epoch, so it needs epochs or patience.")
            if self.learning_rate is not None and self.batch_size is not None:
                raise DataError(
                    "Mini-batches (batch_size) at a fixed learning_rate never settle, so they need epochs or "
                    "patience. Or leave out learning_rate, to converge."
                )

    @property
    def may_stop_short(self) -> bool:
        return self.epochs is not None or self.patience is not None

    @property
    def rule(self) -> Rule:
        return Rule(float(self.momentum), self.optimizer == "adam")

    def rule_options(self) -> list[str]:
        """Those given that change the textbook rule."""
        return [name for name in given(self) if name in ("momentum", "optimizer", "schedule")]

    def rate_multiplier(self, epoch: int) -> float:
        """For the epoch of this number, from 0."""
        if self.schedule is None:
            return 1.0
        if isinstance(self.schedule, str):
            assert self.epochs is not None
            return (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        multiplier: Any = self.schedule(epoch)
        if getattr(multiplier, "ndim", None) == 0:  # as from np.where, or a tensor
            multiplier = multiplier.item()
        require_number(f"schedule({epoch})", multiplier, zero=True)
        return float(multiplier)

    def peak_multiplier(self, epochs_run: int) -> float:
        """The largest that the schedule would have given, had the run gone on."""
        epochs = max(epochs_run, min(self.epochs or 0, LONGEST_WARM_UP), 1)
        return max(map(self.rate_multiplier, range(epochs))) or 1.0


Descent.__doc__ = f"{Descent.__doc__}{documented(Descent)}"
