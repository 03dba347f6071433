"""Every model gives the same results from CUDA tensors as from NumPy arrays."""

import numpy as np
import pytest
import torch
from oracles import assert_close, parameters, planted

import downslope as ds
from downslope.sklearn import Regressor
from downslope.torch import LinearModule, minimize, predict, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")

MODEL_OPTIONS = {
    "least_squares": {},
    "no_intercept": {"intercept": False},
    "ridge": {"l2": 0.1},
    "ridge_auto": {"l2": "auto"},
    "lasso": {"l1": 0.05},
    "lasso_auto": {"l1": "auto"},
    "bounds": {"bounds": (0, None)},
    "hc3": {"se": "hc3"},
    "hac": {"se": "hac"},
    "holdout": {"holdout": 0.2},
    "huber": {"loss": "huber"},
    "median": {"loss": "median"},
    "descent": {"solver": ds.Descent()},
    "minibatch": {"solver": ds.Descent(learning_rate=0.01, batch_size=64, epochs=2)},
}


def copy_to_cuda(*arrays, dtype=torch.float64):
    return [torch.tensor(array, device="cuda").to(dtype) for array in arrays]


def assert_same_fit(actual, expected):
    assert_close(parameters(actual), parameters(expected), 1e-8)
    np.testing.assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-8)


@pytest.mark.parametrize("row_count", [300, 200_000])
@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_weighted_fit_equals_cpu_fit(name, row_count):
    (X, y), weights = planted(row_count, 6), np.linspace(0.5, 2, row_count)
    cuda_X, cuda_y, cuda_weights = copy_to_cuda(X, y, weights)
    actual = ds.fit(cuda_X, cuda_y, weights=cuda_weights, **MODEL_OPTIONS[name])
    assert_same_fit(actual, ds.fit(X, y, weights=weights, **MODEL_OPTIONS[name]))


@pytest.mark.parametrize("loss", ["squared", "huber", "median"])
def test_clustered_fit_equals_cpu_fit(loss):
    (X, y), clusters = planted(2000, 3), np.arange(2000) % 50
    actual = ds.fit(*copy_to_cuda(X, y), loss=loss, cluster=torch.tensor(clusters, device="cuda"))
    assert_same_fit(actual, ds.fit(X, y, loss=loss, cluster=clusters))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_narrow_dtypes_are_summed_in_float64(dtype):
    tensors = copy_to_cuda(*planted(50_000, 5, targets=2), dtype=dtype)
    assert_same_fit(ds.fit(*tensors), ds.fit(*(tensor.double().cpu().numpy() for tensor in tensors)))


def test_postestimation_equals_cpu():
    X, y = planted(500, 3)
    (cuda_X, cuda_y), fit = copy_to_cuda(X, y), ds.fit(X, y)
    assert_close(fit.predict(cuda_X), fit.predict(X))
    assert_close(fit.residuals(cuda_X, cuda_y), fit.residuals(X, y), 1e-9)
    assert_close(fit.evaluate(cuda_X, cuda_y).mse, fit.evaluate(X, y).mse)
    assert_close(fit.interval(cuda_X).to_numpy(), fit.interval(X).to_numpy())
    assert_close(fit.influence(cuda_X, cuda_y).to_numpy(), fit.influence(X, y).to_numpy(), 1e-9)
    assert fit.check(cuda_X, cuda_y) == fit.check(X, y)
    assert_same_fit(fit.with_rows(cuda_X, cuda_y), fit.with_rows(X, y))
    assert_close(ds.cross_validate(cuda_X, cuda_y)["mse"].to_numpy(), ds.cross_validate(X, y)["mse"].to_numpy())
    assert_close(ds.path(cuda_X, cuda_y).coef, ds.path(X, y).coef, 1e-8)
    assert_close(ds.rolling(cuda_X, cuda_y, window=50).row(-1), ds.rolling(X, y, window=50).row(-1))
    assert_close(Regressor().fit(cuda_X, cuda_y).coef_, fit.coef)


def test_train_and_minimize_reach_the_least_squares_solution():
    X, y = planted(200, 3)
    expected, module = ds.fit(X, y), LinearModule(3)
    train(module, X, y, solver=ds.Descent(learning_rate=0.2, epochs=300, engine="torch", device="cuda"))
    assert next(module.parameters()).is_cuda
    assert_close(np.ravel(predict(module, X)), expected.predict(X), 1e-6)
    (cuda_y,) = copy_to_cuda(y)
    result = minimize(lambda mean: ((cuda_y - mean) ** 2).mean(), {"mean": 0.0})
    assert_close(result.params["mean"], y.mean(), 1e-8)
