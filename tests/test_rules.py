"""Momentum, Adam, schedules, a start, the record of steps and the callback."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import LECTURE, TEN_X, TEN_Y, assert_close, lecture, parameters, planted
from sklearn.base import clone

import downslope as ds
from downslope.sklearn import Regressor

RULES = {"plain": {}, "momentum": {"momentum": 0.9}, "adam": {"optimizer": "adam"}}
DESIGN = np.column_stack([TEN_X, np.ones(10)])
PLAIN_LIMIT = 1 / np.linalg.eigvalsh(DESIGN.T @ DESIGN / 10)[-1]


def by_torch_optim(X, Y, solver, w, l2, intercept=True):
    """Coefficients, intercepts and the whole loss after each update, by PyTorch alone."""
    x, y, w = torch.tensor(X), torch.tensor(Y), torch.tensor(w)[:, None]
    coef = torch.tensor(solver.start.coef, requires_grad=True)
    bias = torch.tensor(solver.start.intercept, requires_grad=intercept)
    rate, factor = solver.learning_rate, w.sum() if solver.reduction == "sum" else 1
    free = [coef, bias][: 1 + intercept]
    optimizer = (
        torch.optim.Adam(free, rate) if solver.optimizer == "adam" else torch.optim.SGD(free, rate, solver.momentum)
    )
    if solver.schedule == "cosine":
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, solver.epochs)
    else:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, solver.schedule)

    def loss(rows):
        squares = w[rows] / w.mean() * (x[rows] @ coef.T + bias - y[rows]) ** 2
        return factor * (squares.sum() / len(rows) + l2 * (coef**2).sum())

    steps, rng, everything = [], np.random.default_rng(0), torch.arange(len(x))
    for _ in range(solver.epochs):
        for rows in torch.tensor(rng.permutation(len(x))).split(solver.batch_size or len(x)):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
            steps.append((coef.tolist(), bias.tolist(), loss(everything).item()))
        scheduler.step()
    return [np.array(column) for column in zip(*steps)]


@pytest.mark.parametrize("engine", ["numpy", "autograd", "torch"])
@pytest.mark.parametrize("batch", [1, 7, None])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("schedule", "reduction", "intercept"), [("cosine", "mean", True), (lambda epoch: 0.8**epoch, "sum", False)]
)
def test_every_step_matches_torch_optim(engine, batch, rule, schedule, reduction, intercept):
    (X, Y), w = planted(30, 3, targets=2), np.linspace(0.5, 4, 30)
    start = ds.Model([[1, -1, 0.5], [0, 2, 1]], [0.5 * intercept, -intercept])
    rate = 0.05 if rule == "adam" else 0.005 if reduction == "mean" else 1e-4
    settings = {"epochs": 8, "batch_size": batch, "reduction": reduction, "schedule": schedule, "start": start}
    solver = ds.Descent(learning_rate=rate, engine=engine, record="step", **settings, **RULES[rule])
    fit = ds.fit(X + 1, Y, weights=w, l2=0.3, intercept=intercept, solver=solver)
    coef, bias, losses = by_torch_optim(X + 1, Y, solver, w, 0.3, intercept)
    history, each = fit.history, math.ceil(30 / (batch or 30))
    for found, expected in [(history.steps.coef, coef), (history.steps.intercept, bias), (history.steps.loss, losses)]:
        assert_close(found, expected, 1e-9, 1e-12)
    assert_close(history.loss[1:], losses[each - 1 :: each], 1e-9)
    assert_close(fit.coef, coef[-1], 1e-9)
    assert np.array_equal(history.coef[0], start.coef)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("batch", [1, 7])
def test_a_rule_remembers_across_windows_and_runs(rule, batch, monkeypatch):
    X, y = planted(103, 3)
    solver = ds.Descent(learning_rate=0.004, epochs=3, batch_size=batch, shuffle=False, record="step", **RULES[rule])
    expected = ds.fit(X, y, solver=ds.Descent(**vars(solver) | {"engine": "torch"})).history.steps
    monkeypatch.setattr("downslope.descent.batches.WINDOW_CELLS", 100)
    monkeypatch.setattr("downslope.descent.batches.RUN_CELLS", 30)
    for form in (np.asarray, scipy.sparse.csr_array):
        assert_close(ds.fit(form(X), y, solver=solver).history.steps.coef, expected.coef, 1e-9)


@pytest.mark.parametrize("momentum", [0.5, 0.9, 0.99])
def test_momentum_has_its_own_limit(momentum):
    limit = PLAIN_LIMIT * (1 + momentum)
    fit = ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.99 * limit, momentum=momentum))
    assert_close(parameters(fit), np.polyfit(TEN_X, TEN_Y, 1)[::-1], 1e-8)
    for epochs in (2, 50):
        assert not ds.fit(
            TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.99 * limit, momentum=momentum, epochs=epochs)
        ).converged
        with pytest.raises(ds.DivergenceError):
            ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=1.01 * limit, momentum=momentum, epochs=epochs))


@given(
    st.integers(0, 10**6),
    st.sampled_from(list(RULES)),
    st.sampled_from([None, 1, 16]),
    st.sampled_from([None, "cosine", lambda epoch: 1.0 + epoch]),
    st.sampled_from(["mean", "sum"]),
)
def test_a_run_that_diverges_names_a_rate_that_works(seed, rule, batch, schedule, reduction):
    X, noise = planted(60, 4, seed)
    X = X * 10.0 ** np.random.default_rng(seed).integers(-1, 3, 4)
    y = X.sum(axis=1) + noise
    settings = {"batch_size": batch, "schedule": schedule, "epochs": 30, "reduction": reduction, **RULES[rule]}
    with pytest.raises(ds.DivergenceError) as caught:
        ds.fit(X, y, solver=ds.Descent(learning_rate=1e5, **settings))
    assert f"learning_rate={caught.value.learning_rate:g}," in str(caught.value)
    loss = ds.fit(X, y, solver=ds.Descent(learning_rate=caught.value.learning_rate, **settings)).history.loss
    assert loss[-1] < loss[0]


def test_a_schedule_may_pass_the_limit_for_a_while():
    solver = ds.Descent(learning_rate=1.05 * PLAIN_LIMIT, schedule="cosine", epochs=60)
    loss = ds.fit(TEN_X, TEN_Y, solver=solver).history.loss
    assert loss.max() > loss[0] > 20 * loss[-1]


@pytest.mark.parametrize("rule", RULES)
def test_a_start_at_the_optimum_is_no_divergence(rule):
    solver = ds.Descent(learning_rate=1e-3, batch_size=2, epochs=5, tol=0, start=ds.Model([2.0], 1.0), **RULES[rule])
    assert ds.fit(TEN_X, 2 * TEN_X + 1 + 1e-9 * TEN_Y, solver=solver).rmse < 0.1
    assert ds.fit(TEN_X, TEN_Y, solver=ds.Descent(start=ds.fit(TEN_X, TEN_Y))).history.epochs == 0


def test_a_run_goes_on_from_a_fit_matched_by_name(survey):
    def run(formula, epochs, start=None):
        return ds.fit(formula, survey, solver=ds.Descent(learning_rate=0.01, epochs=epochs, start=start))

    assert_close(run("y ~ z + x + g", 6, run("y ~ g + x + z", 4)).coef, run("y ~ z + x + g", 10).coef)
    for start, message in [
        (ds.Model([1.0]), "1 coefficient"),
        (ds.Model([1, 2], names=["x", "w"]), "no coefficient for z"),
    ]:
        with pytest.raises(ds.DataError, match=message):
            run("y ~ x + z", 1, start)
    with pytest.raises(ds.DataError, match="start has an intercept"):
        run("y ~ x - 1", 1, ds.Model([1.0], 2.0))


@pytest.mark.parametrize(
    "settings", [{}, {"batch_size": 50}, {"learning_rate": 0.01}, {"learning_rate": 0.01, "batch_size": 9}]
)
def test_the_callback_sees_each_epoch_and_can_stop_the_run(settings, survey):
    seen = []

    def watch(epoch, model, loss):
        seen.append((epoch, model, loss))
        return np.int64(epoch) == 3 or [loss]  # only True stops it

    fit = ds.fit("y ~ x + z + g", survey, solver=ds.Descent(callback=watch, record="step", **settings))
    assert ([epoch for epoch, _, _ in seen], fit.history.epochs, fit.converged) == ([1, 2, 3], 3, False)
    for epoch, model, loss in seen:
        assert_close([model.evaluate(survey).mse, fit.history.loss[epoch]], loss)
    assert np.array_equal(fit.coef, seen[-1][1].coef)
    assert "the callback stopped it" in str(fit)
    steps = fit.history.steps
    assert np.array_equal(steps.coef[-1], fit.coef)
    assert_close(
        steps.loss[1], np.mean((ds.Model(steps.coef[1], steps.intercept[1]).predict(columns(survey)) - survey.y) ** 2)
    )


def columns(survey):
    return np.column_stack([survey.x, survey.z, survey.g == "b", survey.g == "c"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"momentum": 0.9}, "momentum would be ignored"),
        ({"optimizer": "adam"}, "optimizer would be ignored"),
        ({"schedule": "cosine", "epochs": 3}, "schedule would be ignored"),
        ({"learning_rate": 0.1, "momentum": 1.0}, "below 1"),
        ({"learning_rate": 0.1, "momentum": 0.5, "optimizer": "adam"}, "Adam has its own"),
        ({"learning_rate": 0.1, "optimizer": "rmsprop"}, "'sgd', 'adam'"),
        ({"learning_rate": 0.1, "schedule": "cosine"}, "needs epochs"),
        ({"learning_rate": 0.1, "schedule": "linear"}, "schedule must be"),
        ({"learning_rate": 0.01, "schedule": lambda epoch: 1 - epoch}, r"schedule\(2\) must be"),
        ({"learning_rate": 0.01, "schedule": lambda epoch: None}, r"schedule\(0\) must be"),
        ({"start": [1.0, 2.0]}, "start must be"),
        ({"record": "batch"}, "record must be"),
        ({"callback": "print"}, "callback must be"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ds.DataError, match=message):
        ds.fit(TEN_X, TEN_Y, solver=ds.Descent(**settings))


def test_too_many_steps_to_record(monkeypatch):
    monkeypatch.setattr("downslope.descent.history.MOST_CELLS", 50)
    with pytest.raises(ds.DataError, match="record='step' keeps at most"):
        ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.001, batch_size=1, epochs=9, record="step"))


@pytest.mark.parametrize("name", ["start", "record", "callback"])
def test_wide_sparse_data_refuses_them_by_name(name):
    value = {"start": ds.Model(np.zeros(3000)), "record": "step", "callback": print}[name]
    with pytest.raises(ds.DataError, match=f"{name} cannot be used here"):
        ds.fit(scipy.sparse.eye_array(3000), np.ones(3000), solver=ds.Descent(**{name: value}))


def test_through_every_door(shell, tmp_path):
    import dask.dataframe as dd

    (x, y), table = lecture(), pd.read_csv(LECTURE)
    formula = " ~ ".join(table.columns[::-1])
    ds.fit(formula, table[:20]).save(tmp_path / "start.json")
    settings = {
        "learning_rate": 0.01,
        "momentum": 0.8,
        "schedule": "cosine",
        "epochs": 4,
        "batch_size": 10,
        "record": "step",
    }
    solver = ds.Descent(start=ds.load(tmp_path / "start.json"), **settings)
    expected = ds.fit(x, y, solver=solver)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    printed = shell("fit", LECTURE, formula, *flags, "--start=start.json", "--save=end.json", "--json")
    assert_close(json.loads(printed)["intercept"], expected.intercept)
    with pytest.warns(UserWarning, match="not converged"):
        regressor = clone(Regressor(solver="descent", **vars(solver))).fit(x[:, None], y)
    fits = [ds.fit(formula, source, solver=solver) for source in (table, LECTURE, dd.from_pandas(table, 3))]
    assert_close(ds.load(tmp_path / "end.json").history.coef, expected.history.coef)
    assert "momentum 0.8 and a cosine schedule in batches of 10" in str(ds.load(tmp_path / "end.json"))
    for fit in (*fits, regressor.result_):
        assert_close(fit.history.steps.coef, expected.history.steps.coef)
        assert_close(fit.history.steps.loss, expected.history.steps.loss)
        assert "momentum 0.8 and a cosine schedule in batches of 10" in str(fit)
    assert ds.cross_validate(x, y, solver=solver)["r2"].min() > 0
    assert "is an input" in shell("fit", LECTURE, formula, "--start=start.json", "--report=start.json", status=2)
