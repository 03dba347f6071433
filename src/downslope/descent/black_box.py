"""Descent on any function: choose the method, run it, and say how it ended."""

from typing import Any

import numpy as np

from downslope.descent.history import History
from downslope.descent.loop import descend, stopped_short
from downslope.descent.problem import Problem
from downslope.descent.quasi_newton import QuasiNewton
from downslope.descent.settings import Descent
from downslope.descent.stepper import Stepper
from downslope.descent.torch_engines import RuleOptimizer, optimizer_for, torch
from downslope.errors import ConvergenceError, DivergenceError, Failure
from downslope.text import counted

STUCK = "Searches from nearby points end elsewhere, as they can at a kink. Smooth the function, or start elsewhere."


@torch.enable_grad()
@np.errstate(all="ignore")
def minimise(problem: Problem, optimizer: Any, settings: Descent) -> History:
    """Leaves the parameters at the kept epoch, or after a divergence where they began."""
    if optimizer is None and settings.learning_rate is not None:
        # A step of torch.optim has a fixed cost, which is a fifth of a small module's; only Adam's is worth it.
        make = optimizer_for if settings.rule.adam else RuleOptimizer
        optimizer = make(settings.rule, problem.parameters, settings.learning_rate)
    method = QuasiNewton(problem, settings) if optimizer is None else Stepper(problem, optimizer, settings)
    start = problem.snapshot()
    run = descend(method, settings)
    losses = [observation.loss for observation in run.seen]
    if method.ended_astray(losses):
        run.outcome = "diverged"
    history = method.history(run)
    if run.outcome == "diverged":
        problem.restore(start)
        advice, rate = method.remedy(history.epochs)
        problem.restore(start)  # finding the remedy runs the function, which can change its buffers
        epochs = counted(history.epochs, "epoch")
        error = DivergenceError(f"Descent diverged: the loss is {losses[-1]:.3g} after {epochs}. {advice}")
        error.learning_rate = rate
        raise _with_history(error, history)
    if method.kept is not None:
        problem.restore(method.kept)
    if run.outcome == "too slow":
        advice = STUCK if run.seen[-1].at_rest else "Give epochs or patience, or raise tol."
        raise _with_history(ConvergenceError(f"{stopped_short(run, settings)} {advice}"), history)
    return history


def _with_history(error: Failure, history: History) -> Failure:
    error.fit = error.history = history
    return error
