import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import scipy.optimize
import torch
from oracles import HARD, TEN_X, TEN_Y, assert_close, hard_case, parameters, plain_loop, planted
from sklearn.linear_model import Lasso, QuantileRegressor

import downslope as ds
from downslope.torch import LinearModule, minimize, predict, train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
START = {"slope": 0.0, "intercept": 0.0}


def squares_of(x, y):
    x, y = torch.tensor(x), torch.tensor(y)
    return lambda slope, intercept: ((y - (intercept + slope * x)) ** 2).sum()


def test_minimize_the_ten_points():
    found = minimize(squares_of(TEN_X, TEN_Y), START, ds.Descent(learning_rate=0.0025, epochs=1001))
    assert_close([found.params["slope"], found.params["intercept"]], [1.9394095, 4.7332234], 1e-6)
    coef, bias, _ = plain_loop(TEN_X[:, None], TEN_Y[:, None], 0.0025, 1001, reduction="sum")
    assert_close(list(found.params.values()), np.append(coef, bias), 1e-12)
    assert found.history.epochs == 1001
    for solver in (None, ds.Descent(learning_rate=0.002)):
        found = minimize(squares_of(TEN_X, TEN_Y), START, solver)
        assert found.converged
        assert_close(list(found.params.values()), np.polyfit(TEN_X, TEN_Y, 1), 1e-8)


@pytest.mark.parametrize("name", ["floor_area", "small_y", "timestamps"])
def test_minimize_needs_no_scaling(name):
    X, y, _ = hard_case(name)
    found = minimize(squares_of(X[:, 0], y), START)
    assert_close(list(found.params.values()), [HARD[name]["coef"]["x0"], HARD[name]["intercept"]], 1e-6)


@pytest.mark.parametrize(("size", "span"), [(5, 4), (900, 40), (1e-3, 10)])
def test_minimize_an_exponential_decay(size, span):
    t = np.linspace(0, span, 60)
    y = size * (np.exp(-3 * t / span) + 0.01 * np.random.default_rng(0).normal(size=60))
    expected = scipy.optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y, [size, 3 / span], xtol=1e-14)[0]
    t, y = torch.tensor(t), torch.tensor(y)
    found = minimize(lambda a, k: ((a * torch.exp(-k * t) - y) ** 2).mean(), {"a": 1.0, "k": 0.1})
    assert_close(list(found.params.values()), expected, 1e-6)


def test_minimize_array_parameters_and_rosenbrock():
    start = np.array([-1.2, 1.0])
    found = minimize(lambda v: 100 * (v[1] - v[0] ** 2) ** 2 + (1 - v[0]) ** 2, {"v": start})
    assert_close(found.params["v"], [1, 1], 1e-8)
    assert start[0] == -1.2


def test_minimize_reports_trouble():
    with pytest.raises(ds.DivergenceError) as caught:
        minimize(squares_of(TEN_X, TEN_Y), START, ds.Descent(learning_rate=0.1, epochs=500))
    assert minimize(squares_of(TEN_X, TEN_Y), START, ds.Descent(learning_rate=caught.value.learning_rate)).converged
    for unbounded in (lambda a: torch.log(a - 5), lambda a: -(a**2) - a, lambda a: 2 * a):
        with pytest.raises(ds.DivergenceError):
            minimize(unbounded, {"a": 0.0})
    with pytest.raises(ds.DataError, match="one number"):
        minimize(lambda a: a * torch.ones(2), {"a": 0.0})


@pytest.mark.parametrize("batch", [None, 7])
def test_train_is_the_textbook_rule(batch):
    X, Y = planted(30, 3, targets=2)
    module = LinearModule(3, 2)
    history = train(module, X, Y, l2=0.2, seed=3, solver=ds.Descent(learning_rate=0.03, epochs=8, batch_size=batch))
    coef, bias, losses = plain_loop(X, Y, 0.03, 8, batch, l2=0.2, seed=3)
    assert_close(module.weight.detach(), coef)
    assert_close(module.bias.detach(), bias)
    assert_close(history.loss, losses)


def test_train_under_huber_loss():
    X, y = planted(200, 2, noise=0.3)
    y[:10] += 50
    module = LinearModule(2)
    assert train(module, X, y, loss=torch.nn.HuberLoss()).converged
    expected = scipy.optimize.least_squares(lambda b: b[0] + X @ b[1:] - y, np.zeros(3), loss="huber", ftol=1e-15).x
    assert_close([module.bias.item(), *module.weight.detach()[0]], expected, 1e-5)


@pytest.mark.parametrize("optimizer", [None, lambda parameters: torch.optim.Adam(parameters, 0.02)])
def test_train_a_network(optimizer):
    torch.manual_seed(0)
    x = np.linspace(-3, 3, 200)
    network = torch.nn.Sequential(torch.nn.Linear(1, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))
    history = train(network, x, np.sin(x), optimizer=optimizer, holdout=0.2, solver=ds.Descent(epochs=300))
    assert history.holdout_loss[-1] < 2e-3
    assert predict(network, x).shape == (200,)
    assert_close(predict(network, x), np.sin(x), 0, 0.15)


def test_modes_seeds_and_the_best_epoch():
    X, y = planted(50, 20, noise=5.0)

    def run():
        torch.manual_seed(1)
        network = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.Dropout(0.3), torch.nn.Linear(30, 1)).eval()
        state = torch.get_rng_state()
        history = train(network, X, y, holdout=0.3, solver=ds.Descent(learning_rate=0.005, batch_size=8, patience=3))
        assert not network.training
        assert torch.equal(state, torch.get_rng_state())
        return network, history

    (network, history), (_, again) = run(), run()
    assert np.array_equal(history.loss, again.loss)
    best = history.kept_epoch
    assert best == np.argmin(history.holdout_loss) == history.epochs - 3
    overall = ((predict(network.train(), X) - y) ** 2).mean()
    assert network.training
    assert_close(overall, 0.7 * history.loss[best] + 0.3 * history.holdout_loss[best], 1e-5)
    with pytest.raises(ds.DataError, match="dropout"):
        train(network, X, y)


def test_a_diverged_module_gets_its_weights_back():
    X, y, _ = hard_case("floor_area")
    module = LinearModule(1)
    with pytest.raises(ds.DivergenceError):
        train(module, X, y, solver=ds.Descent(learning_rate=0.1, epochs=100))
    assert module.weight.item() == 0


def test_fit_takes_tensors():
    X, y = planted(100, 3)
    fit = ds.fit(torch.tensor(X, requires_grad=True), torch.tensor(y), weights=torch.ones(100))
    assert_close(parameters(fit), parameters(ds.fit(X, y)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_tensor_is_compressed_where_it_lives(device):
    from downslope.linalg.moments import moments_of
    from downslope.linalg.rows import Block

    X, Y = planted(500, 4, targets=2)
    X, w = (X + 1000).astype(np.float32), np.linspace(1, 2, 500)
    found = moments_of(Block(torch.tensor(X, device=device), Y, w, range(500)))
    assert_close(found.cov, np.cov(np.hstack([X, Y]).T, aweights=w, bias=True), 1e-9)


@needs_cuda
@pytest.mark.parametrize("name", HARD)
def test_cuda_tensors(name):
    X, y, options = hard_case(name)
    fit = ds.fit(torch.tensor(X, device="cuda"), torch.tensor(y, device="cuda"), **options)
    assert_close(parameters(fit), parameters(ds.fit(X, y, **options)))


@pytest.mark.parametrize("device", ["auto", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("engine", ["autograd", "torch"])
def test_engines_on_a_device(engine, device):
    X, Y = planted(30, 3, targets=1)
    solver = ds.Descent(learning_rate=0.02, epochs=4, batch_size=7, shuffle=False, engine=engine, device=device)
    assert_close(ds.fit(X, Y, solver=solver).coef, plain_loop(X, Y, 0.02, 4, 7)[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")
def test_cuda_without_one():
    with pytest.raises(ds.DataError, match="CUDA GPU"):
        ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.01, engine="torch", device="cuda"))


def test_without_pytorch_the_error_says_how_to_install_it():
    code = """
import sys; sys.modules["torch"] = None
import downslope as ds
ds.fit([1, 2, 3], [1, 2, 4], solver=ds.Descent())
try:
    ds.fit([1, 2, 3], [1, 2, 4], solver=ds.Descent(learning_rate=0.1, engine="torch"))
except ds.DownslopeError as error:
    print(error)
"""
    assert "pip install torch" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("seed", range(3))
def test_train_under_l1_loss_far_from_the_origin(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1950, 2020, 200)
    y = 3 * x - 5000 + 5 * rng.normal(size=200)
    least = np.abs(QuantileRegressor(alpha=0).fit(x[:, None], y).predict(x[:, None]) - y).mean()
    assert_close(train(LinearModule(1), x, y, loss=torch.nn.L1Loss).loss[-1], least, 1e-4)


def test_an_optimizer_of_another_module_is_refused():
    with pytest.raises(ds.DataError, match="none of this module"):
        train(LinearModule(1), TEN_X, TEN_Y, optimizer=torch.optim.Adam(LinearModule(1).parameters()))


def lasso(seed, p, penalty):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(150, p)) + seed % 3 * rng.normal(size=(150, 1))) * 10.0 ** rng.integers(-1, 2, p) + seed
    y = X @ (3 * rng.normal(size=p) * (np.arange(p) % 2)) + 5 + rng.normal(size=150)
    x, target = torch.tensor(X), torch.tensor(y)
    expected = Lasso(penalty / 2, tol=1e-13, max_iter=10**6).fit(X, y)
    return lambda w, b: ((x @ w + b - target) ** 2).mean() + penalty * w.abs().sum(), expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("p", "penalty"), [(3, 4.0), (10, 0.5)])
def test_minimize_finds_a_lassos_zeros(seed, p, penalty):
    f, expected = lasso(seed, p, penalty)
    found = minimize(f, {"w": np.zeros(p), "b": 0.0})
    assert found.converged
    assert_close(found.params["w"], expected.coef_, 0, 1e-5)
    for epochs in (3, 20, 60):
        early = minimize(f, {"w": np.zeros(p), "b": 0.0}, ds.Descent(epochs=epochs))
        assert not early.converged or np.abs(early.params["w"] - expected.coef_).max() < 1e-5


def test_minimize_at_other_kinks():
    values = torch.tensor([1.0, 2, 4, 9], dtype=torch.float64)
    assert 2 <= minimize(lambda a: (values - a).abs().sum(), {"a": -50.0}).params["a"] <= 4
    assert abs(minimize(lambda a: a.abs(), {"a": 3.0}).params["a"]) < 1e-9
    found = minimize(lambda a, b: 10 * (b - a**2).abs() + (1 - a) ** 2, {"a": -1.0, "b": 1.0})
    assert_close(list(found.params.values()), [1, 1], 1e-5)
    assert_close(minimize(lambda a: (a**2 - 1) ** 2, {"a": 0.0}).loss, 0, 0, 1e-18)  # it began on the hill


def test_a_search_that_sticks_says_so(monkeypatch):
    monkeypatch.setattr("downslope.descent.quasi_newton.MOST_SEARCHES", 3)
    monkeypatch.setattr("downslope.descent.bfgs.MAX_TRIALS", 1)
    f, _ = lasso(1, 10, 4.0)
    with pytest.raises(ds.ConvergenceError, match="kink"):
        minimize(f, {"w": np.zeros(10), "b": 0.0})
    assert not minimize(f, {"w": np.zeros(10), "b": 0.0}, ds.Descent(epochs=5000)).converged


def test_minimize_with_more_parameters_than_a_dense_matrix_suits():
    X, y = planted(600, 250)
    x, target = torch.tensor(X), torch.tensor(y)
    found = minimize(lambda w: ((x @ w - target) ** 2).mean(), {"w": np.zeros(250)})
    assert_close(found.params["w"], np.linalg.lstsq(X, y)[0], 0, 1e-6)


def test_shrinking_steps_are_no_proof_of_arrival():
    for solver in ({"learning_rate": 1e-3, "schedule": lambda epoch: 0.5**epoch}, {"learning_rate": 1e-30}):
        assert not minimize(lambda a: (a - 3) ** 2, {"a": 1.0}, ds.Descent(epochs=200, **solver)).converged


@pytest.mark.parametrize("rule", [{}, {"momentum": 0.9}, {"optimizer": "adam"}])
def test_minimize_records_the_path_of_each_rule(rule):
    seen = []
    settings = {"learning_rate": 0.001, "epochs": 30, "schedule": "cosine", **rule}
    solver = ds.Descent(**settings, record="step", callback=lambda *arguments: seen.append(arguments))
    found = minimize(squares_of(TEN_X, TEN_Y), {"slope": [0.0], "intercept": 0.0}, solver)
    expected = ds.fit(TEN_X, TEN_Y, solver=ds.Descent(reduction="sum", **settings)).history
    assert_close(found.path["slope"], expected.coef, 1e-9)
    assert_close(found.path["intercept"], expected.intercept, 1e-9)
    assert_close([found.history.steps.loss, [loss for _, _, loss in seen]], [expected.loss[1:]] * 2, 1e-9)
    assert_close([params["slope"] for _, params, _ in seen], expected.coef[1:], 1e-9)


@pytest.mark.parametrize("batch", [None, 7])
@pytest.mark.parametrize(
    ("optimizer", "ours", "same"),
    [
        (None, {"momentum": 0.9}, {"momentum": 0.9}),
        (None, {"optimizer": "adam"}, {"optimizer": "adam"}),
        ("Adam", {}, {"optimizer": "adam"}),
        (torch.optim.SGD, {"momentum": 0.5}, {"momentum": 0.5}),
        (partial(torch.optim.AdamW, weight_decay=0), {}, {"optimizer": "adam"}),
    ],
)
def test_train_takes_the_steps_of_fit(batch, optimizer, ours, same):
    (X, Y), w = planted(30, 3, targets=2), np.linspace(0.5, 3, 30)
    settings = {"learning_rate": 0.01, "epochs": 6, "batch_size": batch, "schedule": "cosine", "record": "step"}
    settings["start"] = ds.Model(np.ones((2, 3)), [1, 2])
    solver, options = ds.Descent(**settings, **ours), {"l2": 0.2, "weights": w, "seed": 2}
    history = train(LinearModule(3, 2), X, Y, optimizer=optimizer, solver=solver, validation=(X + 1, Y, w), **options)
    fit = ds.fit(X, Y, solver=ds.Descent(**settings, **same), **options)
    for name in ("coef", "intercept", "loss"):
        assert_close(getattr(history, name), getattr(fit.history, name), 1e-9)
        assert_close(getattr(history.steps, name), getattr(fit.history.steps, name), 1e-9)
    assert_close(history.holdout_loss[-1], fit.evaluate(X + 1, Y, weights=w).mse.sum(), 1e-9)


@pytest.mark.parametrize("loss", [None, torch.nn.HuberLoss(), torch.nn.functional.huber_loss])
def test_a_whole_weight_repeats_its_row(loss):
    (X, y), counts = planted(40, 2), np.arange(40) % 4
    weighted = train(LinearModule(2), X, y, loss=loss, weights=counts)
    repeated = train(LinearModule(2), X.repeat(counts, axis=0), y.repeat(counts), loss=loss)
    assert_close(weighted.coef[-1], repeated.coef[-1], 1e-7)
    assert_close(weighted.loss[-1], repeated.loss[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamm"}, "adamw"),
        ({"optimizer": "adam", "solver": ds.Descent(learning_rate=0.1, momentum=0.5)}, "no momentum"),
        ({"optimizer": "sgd", "solver": ds.Descent(learning_rate=0.1, optimizer="adam")}, "only one"),
        ({"optimizer": lambda p: torch.optim.Adam(p), "solver": ds.Descent(learning_rate=0.1)}, "its own rate"),
        ({"holdout": 0.2, "validation": (TEN_X, TEN_Y)}, "only one"),
        ({"validation": TEN_X}, "validation must be"),
        ({"validation": (TEN_X, TEN_Y[:5])}, "In validation"),
        ({"weights": -TEN_X}, "not negative"),
        ({"weights": TEN_X, "loss": lambda a, b: (a - b).abs().mean()}, "a value for each row"),
        ({"solver": ds.Descent(start=ds.Model([1, 2]))}, "this module's shape"),
    ],
)
def test_train_refuses(options, message):
    with pytest.raises(ds.DataError, match=message):
        train(LinearModule(1), TEN_X, TEN_Y, **options)


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (100, 500), (1, 2000)])
@pytest.mark.parametrize(
    "solver",
    [None, ds.Descent(learning_rate=0.05, epochs=60), ds.Descent(learning_rate=0.01, epochs=20, batch_size=32)],
)
def test_batch_norm_trains_and_then_predicts(unit, origin, solver):
    X, y = planted(257, 3, noise=0.1)  # which leaves one row over
    X = X * unit + origin
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).double()
    history = train(module, X, y, solver=solver)
    assert_close(np.mean((predict(module, X) - y) ** 2), history.loss[-1])
    assert history.loss[-1] < 0.05 * y.var()


def test_train_steps_a_network_as_a_plain_loop_does():
    x, y = map(torch.tensor, planted(50, 3, targets=1))
    layers = torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    ours = copy.deepcopy(theirs := torch.nn.Sequential(*layers).double())
    train(ours, x, y, solver=ds.Descent(learning_rate=0.01, momentum=0.9, epochs=3, batch_size=8, shuffle=False))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01, 0.9)
    for rows in torch.arange(50).split(8) * 3:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(theirs(x[rows]), y[rows]).backward()
        optimizer.step()
    for mine, expected in zip(ours.parameters(), theirs.parameters()):
        assert_close(mine.detach(), expected.detach(), 1e-9, 1e-12)


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"batch_size": 4}, {"batch_size": 4, "momentum": 0.9}])
def test_a_diverged_module_is_told_a_rate_that_works(settings):
    X, y = planted(100, 5)
    module = LinearModule(5)
    with pytest.raises(ds.DivergenceError) as caught:
        train(module, 30 * X, y, solver=ds.Descent(learning_rate=0.1, epochs=30, **settings))
    solver = ds.Descent(learning_rate=caught.value.learning_rate, epochs=30, **settings)
    loss = train(module, 30 * X, y, solver=solver).loss
    assert loss[-1] < loss[0]
