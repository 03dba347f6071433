import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from oracles import TEN_X, TEN_Y, assert_close, hard_case, lecture, parameters, plain_loop, planted

import downslope as ds

ENGINES = ["numpy", "autograd", "torch"]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_lecture_results(engine):
    fit = ds.fit(*lecture(), solver=ds.Descent(learning_rate=0.1, epochs=50, engine=engine))
    assert_close(parameters(fit), [2.3264433961431727, 47.12483907744531], 0, 1e-12)
    assert (fit.history.epochs, len(fit.history.loss), fit.history.coef.shape) == (50, 51, (51, 1))
    assert not fit.converged
    assert fit.table()["std_error"].null_count() == 2
    assert "more epochs" in str(fit) or "learning_rate=" in str(fit)
    fit = ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.0025, epochs=1001, reduction="sum", engine=engine))
    assert_close(parameters(fit), [4.7332234, 1.9394095], 1e-6)  # these figures carry float32's rounding
    coef, bias, _ = plain_loop(TEN_X[:, None], TEN_Y[:, None], 0.0025, 1001, reduction="sum")
    assert_close(parameters(fit), np.append(bias, coef), 1e-12)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("batch", [1, 7, None])
@pytest.mark.parametrize(
    ("weighted", "l2", "reduction", "intercept", "seed"),
    [(False, 0.0, "mean", True, None), (True, 0.3, "mean", True, 4), (True, 0.3, "sum", False, None)],
)
def test_engines_match_a_plain_loop(engine, batch, weighted, l2, reduction, intercept, seed):
    X, Y = planted(30, 3, targets=2)
    w = np.linspace(0.5, 4, 30) if weighted else None
    rate = 0.02 if reduction == "mean" else 3e-4
    settings = {"epochs": 6, "tol": 0, "batch_size": batch, "shuffle": seed is not None, "reduction": reduction}
    solver = ds.Descent(learning_rate=rate, engine=engine, **settings)
    fit = ds.fit(X + 1, Y, weights=w, l2=l2, intercept=intercept, solver=solver, seed=seed or 0)
    coef, bias, losses = plain_loop(X + 1, Y, rate, 6, batch, w, l2, reduction, intercept, seed)
    assert_close(fit.coef, coef)
    assert_close(fit.intercept, bias)
    assert_close(fit.history.loss, losses)


def test_batches_run_across_the_windows_of_a_streamed_source(monkeypatch):
    import scipy.sparse

    monkeypatch.setattr("downslope.descent.batches.WINDOW_CELLS", 100)
    X, Y = planted(103, 3, targets=1)
    solver = ds.Descent(learning_rate=0.02, epochs=3, batch_size=7, shuffle=False)
    assert_close(ds.fit(scipy.sparse.csr_array(X), Y, solver=solver).coef, plain_loop(X, Y, 0.02, 3, 7)[0])
    assert ds.fit(scipy.sparse.csr_array(X), Y, solver=ds.Descent(batch_size=7)).converged


def test_a_rate_leaves_dependent_columns_alone():
    X, y = planted(50, 2)
    X = np.column_stack([X, X[:, 0]])
    fit = ds.fit(X, y, solver=ds.Descent(learning_rate=0.1))
    assert fit.converged
    assert fit.aliased == []
    assert_close(parameters(fit), np.linalg.lstsq(np.column_stack([np.ones(50), X]), y)[0], 1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_tol_is_the_relative_distance_to_the_optimum(unit):
    X, y = planted(80, 3)
    exact = parameters(ds.fit(X, y * unit))
    fits = [ds.fit(X, y * unit, solver=ds.Descent(learning_rate=0.05, tol=tol)) for tol in (1e-4, 1e-10)]
    errors = [np.linalg.norm(parameters(fit) - exact) / np.linalg.norm(exact) for fit in fits]
    assert 1e-5 < errors[0] < 2e-4
    assert errors[1] < 2e-10
    assert fits[1].history.epochs == ds.fit(X, y, solver=ds.Descent(learning_rate=0.05)).history.epochs
    assert ds.fit(X, y, solver=ds.Descent(learning_rate=0.3, epochs=900, tol=0)).history.epochs == 900


@pytest.mark.parametrize("engine", ENGINES)
def test_the_limit_of_the_rate_is_the_true_one(engine):
    design = np.column_stack([np.ones(10), TEN_X])
    limit = 1 / np.linalg.eigvalsh(design.T @ design / 10)[-1]
    assert ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.999 * limit, epochs=99, engine=engine)).n == 10
    for excess in (1.001, 3, 1e200):
        with pytest.raises(ds.DivergenceError) as caught:
            ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=excess * limit, epochs=99, engine=engine))
        assert caught.value.fit.history.loss[-1] > caught.value.fit.history.loss[0]
        assert "diverges" in str(caught.value.fit)
    rate = float(re.search(r"learning_rate=([\d.e-]+),", str(caught.value))[1])
    assert ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=rate, engine=engine)).converged


@pytest.mark.parametrize("batch", [1, 4, 32, 199])
@pytest.mark.parametrize("tails", ["normal", "heavy"])
def test_mini_batches_that_diverge_name_a_rate_that_works(batch, tails):
    X, y = planted(200, 20)
    X = X**3 if tails == "heavy" else X
    with pytest.raises(ds.DivergenceError) as caught:
        ds.fit(X, y, solver=ds.Descent(learning_rate=0.6, batch_size=batch, epochs=20))
    loss = ds.fit(X, y, solver=ds.Descent(learning_rate=caught.value.learning_rate, batch_size=batch, epochs=20))
    assert loss.history.loss[-1] < loss.history.loss[0]


def test_a_hopeless_rate_raises_soon():
    X, y, _ = hard_case("floor_area")
    with pytest.raises(ds.ConvergenceError, match="leave out learning_rate") as caught:
        ds.fit(X, y, solver=ds.Descent(learning_rate=1e-7))
    assert caught.value.fit.history.epochs < 10_000


def test_the_seed_decides_the_shuffle():
    X, y = planted(100, 2)
    solver = ds.Descent(learning_rate=0.01, batch_size=5, epochs=2)
    first, again, other = (ds.fit(X, y, solver=solver, seed=seed).coef for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_patience_keeps_the_best_epoch():
    X, y = planted(60, 35, noise=6.0)
    fit = ds.fit(X, y, holdout=0.25, split="last", solver=ds.Descent(learning_rate=0.02, patience=5))
    history, best = fit.history, int(np.argmin(fit.history.holdout_loss))
    assert 0 < best == history.kept_epoch == history.epochs - 5
    assert np.array_equal(fit.coef, history.coef[best])
    held = ((X[45:] @ history.coef.T + history.intercept - y[45:, None]) ** 2).mean(axis=0)
    assert_close(history.holdout_loss, held)
    assert_close(fit.holdout.mse, held[best])
    assert not fit.converged


LONG_RUN = """
import numpy as np, downslope as ds
X = np.random.default_rng(0).normal(size=(50_000, 5))
ds.fit(X, X[:, 0], solver=ds.Descent(learning_rate=1e-12, batch_size=1, epochs=10**7))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_ctrl_c_stops():
    import pty

    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    heed_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = subprocess.Popen([sys.executable, "-c", heed_ctrl_c + LONG_RUN], stderr=terminal, env=environment)
    os.close(terminal)
    try:
        shown = b""
        while b"distance" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) != 0
        assert b"loss" in shown
    finally:
        process.kill()
        os.close(screen)


def test_a_pipe_shows_no_progress(monkeypatch, capfd):
    monkeypatch.setattr("downslope.progress.DELAY_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.01))
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.01))
    assert "loss" in capfd.readouterr().out
