"""Memory grows as the job needs, and the answers stay those of the plain way."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from oracles import assert_close, planted

import downslope as ds


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [{}, {"se": "hc3"}, {"se": "hac"}, {"cluster": np.arange(40) // 3}, {"holdout": 0.2}, {"l2": 0.1}],
    ids=str,
)
def test_each_of_many_targets_is_fitted_as_if_alone(options):
    X, Y = planted(40, 3, targets=700)
    X, w, some = np.column_stack([X, X[:, 0] + 1e3]), np.linspace(1, 2, 40), [0, 64, 699]
    many, few = (ds.fit(X, y, weights=w, **options) for y in (Y, Y[:, some]))
    for name in ("coef", "intercept", "std_errors", "r2", "f_statistic"):
        assert_close(getattr(many, name)[some], getattr(few, name), 1e-9)
    assert_close(many.evaluate(X, Y).mae[some], few.evaluate(X, Y[:, some]).mae)
    if not options:
        assert_close(many.influence(X, Y, weights=w)[-40:, 1:], few.influence(X, Y[:, some], weights=w)[-40:, 1:], 1e-9)
        assert_close(many.with_rows(X, -Y / 2, weights=w).coef, many.coef / 4, 1e-9, 1e-12)
        assert_close(ds.cross_validate(X, Y)[-5:, 1:], ds.cross_validate(X, Y[:, some])[-5:, 1:], 1e-9)


@pytest.mark.parametrize("options", [{}, {"se": "hc1", "holdout": 0.2}])
def test_many_targets_take_no_square_of_them(options):
    X, Y = planted(50, 3, targets=20_000)  # 8 MB, where a square of the targets is 3,200
    assert peak_megabytes(lambda: ds.fit(X, Y, **options).table()) < 100


def test_clusters_over_many_levels_stay_sparse():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {"y": rng.normal(size=60_000), "g": rng.integers(0, 600, 60_000), "id": np.arange(60_000) // 2}
    )
    ds.fit("y ~ C(g)", table, cluster="id")  # to load the kernels
    assert peak_megabytes(lambda: ds.fit("y ~ C(g)", table, cluster="id")) < 70  # the dense sums alone are 144


@pytest.mark.parametrize("intercept", [True, False])
def test_sparse_and_dense_clusters_agree(intercept):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(80)[rng.integers(0, 80, 3000)], 1e6 + rng.normal(size=3000)])
    Y, options = rng.normal(size=(3000, 2)) + 1e3, {"weights": rng.uniform(1, 2, 3000), "intercept": intercept}
    sparse, dense = (ds.fit(x, Y, cluster=np.arange(3000) % 700, **options) for x in (scipy.sparse.csr_array(X), X))
    assert_close(sparse.std_errors, dense.std_errors, 1e-8)


def test_very_many_clusters_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 700_000)
    X, y = planted(100_000, 1)
    numbers = np.random.default_rng(0).integers(0, 40_000, len(y))
    table = pd.DataFrame(
        {"x": X[:, 0], "y": y, "id": [f"u{k:05}{' ' * (k % 2 * row % 2)}" for row, k in enumerate(numbers)]}
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    expected = ds.fit(X, y, cluster=numbers, holdout=0.2)
    for fit in (
        ds.fit("y ~ x", tmp_path / "t.csv", cluster="id", holdout=0.2),
        ds.fit(X, y, cluster=table.id, holdout=0.2),
    ):
        assert_close(fit.cov, expected.cov, 1e-9)
