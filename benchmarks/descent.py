"""Gradient descent, beside the loops that people write."""

import copy
from functools import cache

import numpy as np
import torch
from sklearn.linear_model import SGDRegressor

import downslope as ds
from benchmarks.harness import Race, problem, race, size, timed
from downslope.torch import LinearModule, train


def numpy_loop(X, y, rate, epochs):
    coef, intercept = np.zeros(X.shape[1]), 0.0
    for _ in range(epochs):
        errors = X @ coef + intercept - y
        coef, intercept = coef - rate * 2 * (errors @ X) / len(y), intercept - rate * 2 * errors.mean()
    return coef


RULES = {"": {}, ", momentum": {"momentum": 0.9}, ", Adam": {"optimizer": "adam"}}


def torch_loop(module, x, y, rate, epochs, batch=None, momentum=0.0, optimizer="sgd"):
    loss, parameters = torch.nn.MSELoss(), module.parameters()
    optimizer = (
        torch.optim.Adam(parameters, rate) if optimizer == "adam" else torch.optim.SGD(parameters, rate, momentum)
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(batch) if batch else [None]:
            optimizer.zero_grad()
            (loss(module(x), y) if rows is None else loss(module(x[rows]), y[rows])).backward()
            optimizer.step()
    return next(module.parameters()).detach().numpy()


def tensors(X, y):
    return torch.from_numpy(X), torch.from_numpy(y)[:, None]


@race("descent 1M x 100, 1,000 epochs")
def textbook():
    X, y = problem(10**6, 100)
    solver = ds.Descent(learning_rate=0.002, epochs=1000, tol=0)
    return Race(
        lambda: ds.fit(X, y, solver=solver).coef,
        {"NumPy loop": lambda: numpy_loop(X, y, 0.002, 1000)},
        {"*": 200},
        1e-11,
    )


@cache
def thousand_epochs(rule):
    """The loop takes minutes, so the three engines race one run of it."""
    X, y = problem(10**6, 100)
    return timed(lambda: torch_loop(LinearModule(100), *tensors(X, y), 0.002, 1000, **RULES[rule]))


def engines(engine, rule):
    X, y = problem(10**6, 100)
    solver = ds.Descent(learning_rate=0.002, epochs=1000, tol=0, engine=engine, **RULES[rule])
    return Race(lambda: ds.fit(X, y, solver=solver).coef, {"PyTorch loop": thousand_epochs(rule)}, {"*": 200}, 1e-9)


for rule in RULES:
    for engine in ("numpy", "autograd", "torch"):
        race(f"descent 1M x 100, 1,000 epochs{rule}, {engine} engine", engine, rule)(engines)


@race("descent 100 x 1, 50 epochs")
def lecture_sized():
    X, y = problem(100, 1)
    solver = ds.Descent(learning_rate=0.1, epochs=50)
    peers = {"PyTorch loop": lambda: torch_loop(LinearModule(1), *tensors(X, y), 0.1, 50)}
    return Race(lambda: ds.fit(X, y, solver=solver).coef, peers)


def one_row(n, p, ordered, rule):
    """Plain steps are the same on both sides (scikit-learn halves the loss); its default schedule runs too."""
    X, y = problem(n, p)
    if ordered:
        X, y = X[order := np.argsort(y)], y[order]
    rate = {"": 1e-5, ", momentum": 1e-6, ", Adam": 3e-5}[rule]
    solver = ds.Descent(learning_rate=rate, batch_size=1, epochs=5, **RULES[rule])
    options = {"max_iter": 5, "tol": None, "penalty": None, "random_state": 0}
    peers = {
        "SGDRegressor": lambda: SGDRegressor(**options).fit(X, y),
        "SGDRegressor at a fixed rate": lambda: SGDRegressor(**options, learning_rate="constant", eta0=2e-5).fit(X, y),
    }

    def losses(models):
        ours, default, same = (np.mean((model.predict(X) - y) ** 2) for model in models.values())
        return f"loss {ours:.4f}; theirs {default:.4f}, or {same:.4f} at a fixed rate"

    return Race(lambda: ds.fit(X, y, solver=solver), peers, {"*": 1 if rule else 2}, remark=losses)


for n, p in [(10**6, 100), (2 * 10**6, 10)]:
    for rule in RULES:
        race(f"descent {size(n)} x {p}, 5 epochs by row{rule}", n, p, False, rule)(one_row)
    race(f"descent {size(n)} x {p}, 5 epochs by row, sorted", n, p, True, "")(one_row)


@race("descent 200k x 20, 2 epochs in batches of 32")
def batches():
    X, y = problem(200_000, 20)
    solver = ds.Descent(learning_rate=0.003, batch_size=32, epochs=2)
    peers = {"PyTorch loop": lambda: torch_loop(LinearModule(20), *tensors(X, y), 0.003, 2, 32)}
    return Race(lambda: ds.fit(X, y, solver=solver).coef, peers, {"*": 50}, 0.05)


@race("train a network 100k x 20, 5 epochs in batches of 1,024, Adam", 100_000, 64, 5, 1024, ", Adam")
@race("train a network 20k x 20, 5 epochs in batches of 64, Adam", 20_000, 64, 5, 64, ", Adam")
@race("train a network 2k x 20, 500 full batches", 2000, 64, 500, None, "")
@race("train a line 100 x 20, 1,000 full batches", 100, 0, 1000, None, "")
@race("train a line 20k x 20, 2 epochs in batches of 32", 20_000, 0, 2, 32, "")
def any_module(n, hidden, epochs, batch, rule):
    x, y = tensors(*problem(n, 20))
    torch.manual_seed(0)
    first = LinearModule(20)
    if hidden:
        x, y = x.float(), y.float()
        first = torch.nn.Sequential(torch.nn.Linear(20, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1))
    solver = ds.Descent(learning_rate=0.003, batch_size=batch, epochs=epochs, **RULES[rule])

    def trained(run):
        run(module := copy.deepcopy(first))
        return module

    def losses(modules):
        return "loss {:.3f}; theirs {:.3f}".format(
            *((module(x) - y).square().mean().item() for module in modules.values())
        )

    peers = {
        "PyTorch loop": lambda: trained(lambda module: torch_loop(module, x, y, 0.003, epochs, batch, **RULES[rule]))
    }
    return Race(lambda: trained(lambda module: train(module, x, y, solver=solver)), peers, {"*": 0.95}, remark=losses)
