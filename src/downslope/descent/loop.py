"""The one descent loop. It owns stopping, the history and the progress bar; a Method takes the steps."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from downslope.descent.history import History
from downslope.descent.settings import DEFAULT_TOL, Descent
from downslope.progress import Progress
from downslope.structs import Mutable
from downslope.text import counted

BLOW_UP = 1e6  # a loss this many times the first has diverged

Outcome = Literal["converged", "stopped", "called off", "diverged", "too slow"]


class Observation(NamedTuple):
    loss: float
    distance: float  # to the optimum, relative
    holdout_loss: float | None = None
    at_rest: Literal["converged", "stuck"] | None = None  # from a method that has no further step to take


class Method(ABC):
    max_epochs = 10_000  # where the user sets none

    @abstractmethod
    def step(self, epoch: int) -> None:
        """Run the epoch of this number, from 0."""

    @abstractmethod
    def observe(self) -> Observation:
        """Where things stand. Called once before the first epoch and once after each."""

    @abstractmethod
    def keep(self) -> None:
        """Remember the present parameters as the result."""

    def model(self) -> Any:
        """The present parameters, as a callback gets them."""
        raise NotImplementedError

    def blew_up(self, seen: list[Observation]) -> bool:
        return False

    def hopeless(self, seen: list[Observation], tol: float) -> bool:
        """Whether the tolerance is already known to be out of reach within `max_epochs`."""
        return False


class Run(Mutable):
    seen: list[Observation]
    kept_epoch: int
    outcome: Outcome

    def history(self, **known: Any) -> History:
        """`known` has the fields that only the method can give."""
        held = None if self.seen[0].holdout_loss is None else np.array([o.holdout_loss for o in self.seen])
        losses, distance = np.array([o.loss for o in self.seen]), self.seen[self.kept_epoch].distance
        return replace(
            History(losses, held, None, None, self.outcome == "converged", self.kept_epoch, distance), **known
        )


@np.errstate(over="ignore", invalid="ignore")
def descend(method: Method, settings: Descent) -> Run:
    tol, patience = settings.tol, settings.patience
    limit = settings.epochs or method.max_epochs
    seen = [method.observe()]
    kept = 0
    unfinished: Outcome = "stopped" if settings.may_stop_short else "too slow"
    method.keep()
    with Progress("Descending") as progress:
        while (epoch := len(seen)) <= limit and not (tol and (seen[-1].distance <= tol or seen[-1].at_rest)):
            method.step(epoch - 1)
            seen.append(now := method.observe())
            if method.blew_up(seen):
                return Run(seen, kept, "diverged")
            if patience is None or _improves(now, seen[kept], tol):
                kept = epoch
                method.keep()
            if settings.callback and _is_true(settings.callback(epoch, method.model(), now.loss)):
                unfinished = "called off"
                break
            if patience is not None and epoch - kept >= patience:
                break
            if not (settings.may_stop_short or settings.callback) and method.hopeless(seen, tol):
                break
            if progress.due():
                _show(progress, seen, settings)
    return Run(seen, kept, "converged" if _arrived(seen[kept], tol or DEFAULT_TOL) else unfinished)


def stopped_short(run: Run, settings: Descent) -> str:
    epochs, distance = len(run.seen) - 1, run.seen[run.kept_epoch].distance
    who = "the callback stopped it" if run.outcome == "called off" else "it stopped"
    kept = "" if run.kept_epoch == epochs else f" and kept the best, epoch {run.kept_epoch:,}"
    is_slow = run.outcome == "too slow" and not run.seen[-1].at_rest
    reach = f" It cannot reach tol={settings.tol:g} in reasonable time." if is_slow else ""
    return (
        f"Descent has not converged: {who} after {counted(epochs, 'epoch')}{kept}, at a relative "
        f"distance of {distance:.2g} from the optimum.{reach}"
    )


def _arrived(now: Observation, tol: float) -> bool:
    return now.distance <= tol or now.at_rest == "converged"


def _improves(now: Observation, best: Observation, tol: float) -> bool:
    if now.holdout_loss is not None and best.holdout_loss is not None:
        return now.holdout_loss < best.holdout_loss
    return now.loss < best.loss or (tol > 0 and _arrived(now, tol))


def _is_true(answer: Any) -> bool:
    """NumPy's and PyTorch's True too, but not whatever a callback's last call happened to return."""
    return answer is True or (str(getattr(answer, "dtype", "")).endswith("bool") and bool(answer))


def _show(progress: Progress, seen: list[Observation], settings: Descent) -> None:
    now, tol = seen[-1], settings.tol or DEFAULT_TOL
    by_epochs = (len(seen) - 1) / settings.epochs if settings.epochs else 0.0
    by_digits = math.log(now.distance) / math.log(tol) if settings.tol and 0 < now.distance < 1 else 0.0
    detail = f"epoch {len(seen) - 1:,}  loss {now.loss:.6g}  distance {now.distance:.0e} of {tol:.0e}"
    progress.show(max(by_epochs, by_digits), detail)
