"""Deferred annotations, interpreter shutdown and forked processes."""

import subprocess
import sys
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch

import downslope as ds
from downslope.torch import LinearModule, minimize, train

if TYPE_CHECKING:
    from torch import Tensor

    from downslope import Model

X = np.arange(40.0)
Y = 2 * X + np.random.default_rng(0).normal(size=40)


def run_python(source):
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", source], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_callback_may_have_deferred_annotations():
    epochs = []

    def record_epoch(epoch: int, model: Model, loss: float) -> None:
        epochs.append(epoch)

    def record_model(model: Model) -> None:
        pass

    fit = ds.fit(X, Y, solver=ds.Descent(callback=record_epoch))
    assert epochs == list(range(1, fit.history.epochs + 1))
    with pytest.raises(ds.DataError, match="callback must be a function of"):
        ds.Descent(callback=record_model)


def test_schedules_objectives_and_losses_may_have_deferred_annotations():
    def get_multiplier(epoch: np.no_such_type) -> float:
        return 1.0

    def compute_objective(a: Tensor) -> Tensor:
        return (a - 3) ** 2

    def compute_loss(output: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        return torch.nn.functional.mse_loss(output, target, reduction=reduction)

    solver = ds.Descent(learning_rate=0.5, schedule=get_multiplier)
    assert float(minimize(compute_objective, {"a": 0.0}, solver=solver).params["a"]) == pytest.approx(3)
    history = train(LinearModule(1), X, Y, loss=compute_loss, weights=1 + X)
    assert history.coef[-1] == pytest.approx(ds.fit(X, Y, weights=1 + X).coef)


@pytest.mark.parametrize("earlier_call", ["", "import downslope", "import downslope; downslope.fit(X, y)"])
def test_fit_runs_in_a_thread_that_outlives_the_main_thread(earlier_call):
    source = f"""
import threading, numpy as np
X = np.random.default_rng(0).normal(size=(400_000, 10))
y = X.sum(axis=1)
{earlier_call}
def fit_model():
    threading.main_thread().join()
    import downslope as ds
    print(ds.fit(X, y).coef.sum().round(9), ds.fit("y ~ x | g", dict(y=y, x=y / 2, g=X[:, 0] > 0)).coef[0].round(9))
threading.Thread(target=fit_model).start()
"""
    assert run_python(source) == "10.0 2.0"
