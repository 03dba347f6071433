import os
import time
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from distributed import Client, LocalCluster
from oracles import assert_close, parameters, planted
from sklearn.linear_model import Ridge

import downslope as ds

FORMULA = "y ~ x + poly(z, 2) + g"
OPTIONS = [
    {},
    {"weights": "w", "se": "hac"},
    {"cluster": "site", "holdout": 0.2},
    {"l2": "auto"},
    {"solver": ds.Descent(batch_size=16)},
    {"solver": ds.Descent(learning_rate=0.01, batch_size=16, epochs=2)},
]


@pytest.fixture
def by_level(survey):
    return survey.sort_values("g", ascending=False).reset_index(drop=True)


def assert_same_fit(fit, expected):
    assert (fit.names, fit.n) == (expected.names, expected.n)
    assert_close(fit.table()[:, 1:3], expected.table()[:, 1:3])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("formula", [FORMULA, "y ~ x + h", "y ~ x * g"])
def test_streaming_gives_the_in_memory_answer(by_level, tmp_path, monkeypatch, formula, options):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 1500)
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    for number, rows in {1: slice(50), 2: slice(0), 3: slice(50, 200), 10: slice(200, None)}.items():
        by_level.iloc[rows, :: (-1) ** number].to_csv(tmp_path / f"part{number}.csv", index=False)
    fit, expected = ds.fit(formula, tmp_path / "part*.csv", **options), ds.fit(formula, by_level, **options)
    assert_same_fit(fit, expected)
    assert_close(fit.predict(tmp_path / "part*.csv"), expected.predict(by_level))


def test_a_long_file_is_read_once(survey, tmp_path, monkeypatch):
    from downslope.tables.files import delimited, text

    parsed, parse = [], delimited.parse_chunk
    monkeypatch.setattr(delimited, "parse_chunk", lambda data, **more: parsed.append(len(data)) or parse(data, **more))
    monkeypatch.setattr(text, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    pd.concat([survey] * 200).to_csv(tmp_path / "long.csv", index=False)
    assert_close(ds.fit("y ~ x + g", tmp_path / "long.csv").coef, ds.fit("y ~ x + g", survey).coef)
    assert sum(parsed) < 1.2 * os.path.getsize(tmp_path / "long.csv")


def test_a_long_lazy_frame():
    X, y = planted(600_000, 2)
    table = pl.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "y": y, "g": np.where(np.arange(len(y)) > 590_000, "early", "usual")}
    )
    assert_same_fit(ds.fit("y ~ .", table.lazy(), se="hc1"), ds.fit("y ~ .", table, se="hc1"))


def test_files_that_differ_or_change(survey, tmp_path, monkeypatch):
    survey.to_csv(tmp_path / "a.csv", index=False)
    survey.drop(columns="z").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(ds.DataError, match="b.csv has other columns"):
        ds.fit("y ~ x", tmp_path / "*.csv")
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    from downslope.linalg.exact import solve_exactly as solve

    def solve_then_append(*arguments, **options):
        solution = solve(*arguments, **options)
        survey.to_csv(tmp_path / "a.csv", index=False, header=False, mode="a")
        return solution

    monkeypatch.setattr("downslope.estimators.least_squares.solve_exactly", solve_then_append)
    with pytest.raises(ds.DataError, match="a.csv changed"):
        ds.fit("y ~ x", tmp_path / "a.csv", se="hc1")


def partitioned(table):
    parts = [table[:70], table[:0], table[70:150], table[150:]]
    return dd.from_map(
        lambda part: part.astype({"g": "category"}),
        parts,
        meta=dd.utils.clear_known_categories(table[:0].astype({"g": "category"})),
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_dask_frames(by_level, options):
    fit, expected = ds.fit(FORMULA, partitioned(by_level), **options), ds.fit(FORMULA, by_level, **options)
    assert_same_fit(fit, expected)
    assert_close(fit.predict(partitioned(by_level)), expected.predict(by_level))
    assert fit.check(partitioned(by_level)) == expected.check(by_level)


def test_dask_arrays():
    X, Y = planted(1000, 4, targets=2)
    w, groups = np.arange(1000) % 5, np.arange(1000) // 7
    x = da.from_array(X, chunks=((400, 0, 599, 1), (1, 3)))
    expected = ds.fit(X, Y, weights=w, cluster=groups)
    assert_close(ds.fit(x, da.from_array(Y, chunks=77), weights=w, cluster=groups).cov, expected.cov)
    assert_close(expected.predict(x), expected.predict(X))
    keep = x[:, 0] > 0
    assert_close(ds.fit(x[keep], da.from_array(Y)[keep]).coef, ds.fit(X[X[:, 0] > 0], Y[X[:, 0] > 0]).coef)
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")), npartitions=3)
    assert_same_fit(ds.fit(frame[["a", "b"]], frame["c"]), ds.fit(frame[["a", "b"]].compute(), X[:, 2]))
    X[700, 1] = np.nan
    with pytest.raises(ds.DataError, match="row 700"):
        ds.fit(da.from_array(X, chunks=300), Y)


def test_a_cluster_whose_worker_dies_during_the_fit(by_level, tmp_path):
    reads = tmp_path / "reads"

    def load(part):
        if len(part) == 90:
            with reads.open("a") as log:
                log.write(f"{os.getpid()}\n")
            if len(reads.read_text().split()) == 3:  # after the rows are counted and surveyed
                os._exit(1)
        return part

    table = dd.from_map(load, [by_level[:70], by_level[:0], by_level[70:150], by_level[150:]], meta=by_level[:0])
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        before = set(client.run(os.getpid).values())
        fit = ds.fit("y ~ x + g", table, se="hc3")
        for _ in range(100):
            if len(after := set(client.run(os.getpid).values())) == 2:
                break
            time.sleep(0.1)
    assert_same_fit(fit, ds.fit("y ~ x + g", by_level, se="hc3"))
    assert len(before & after) == 1
    assert str(os.getpid()) not in reads.read_text().split()


def word_counts(n, p):
    rng = np.random.default_rng(0)
    words = rng.choice(p, (n, 20), p=(shares := 1 / np.arange(1, p + 1)) / shares.sum())
    X = scipy.sparse.csr_array((np.ones(words.size), words.ravel(), np.arange(n + 1) * 20), shape=(n, p))
    return X, X @ rng.normal(size=(p, 2)) + rng.normal(size=(n, 2))


@pytest.mark.parametrize("intercept", [True, False])
def test_wide_sparse_ridge(intercept):
    X, Y = word_counts(400, 3000)
    X = scipy.sparse.hstack([X, 1e3 + Y[:, :1] ** 2 / 50, np.full((400, 1), 0.1)]).tocsr()
    w, indices = np.linspace(0, 2, 400), X.indices.copy()
    fit = ds.fit(X, Y, l2=0.01, weights=w, intercept=intercept)
    peer = Ridge(0.01 * w.sum(), fit_intercept=intercept, solver="svd").fit(X.toarray(), Y, w)
    assert_close(fit.coef, peer.coef_, 0, 1e-7)
    assert_close(fit.predict(X), peer.predict(X.toarray()), 0, 1e-7)
    assert "no standard errors" in " ".join(fit.notes)
    assert np.array_equal(X.indices, indices)


def test_wide_sparse_is_never_made_dense():
    X, Y = word_counts(20_000, 2_000_000)
    fit = ds.fit(X, Y[:, 0], l2=1e-3, holdout=0.1, solver=ds.Descent(patience=3))
    assert_close(fit.holdout.mse, fit.history.holdout_loss.min())
    assert fit.table().height == 2_000_001
    with pytest.raises(ds.DataError, match="need a factor"):
        ds.fit(X, Y, se="hc1")


def test_wide_sparse_without_a_penalty():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((9000, 2100), density=0.005, random_state=rng)
    y = X @ rng.normal(size=2100) + 4 + rng.normal(size=9000)
    assert_close(parameters(ds.fit(X, y)), parameters(ds.fit(X.toarray(), y)), 0, 1e-8)


def test_a_wide_sparse_fit_keeps_no_copy_of_the_matrix(monkeypatch):
    monkeypatch.setattr("downslope.design.arrays.PART_CELLS", 1 << 14)
    X = scipy.sparse.random_array((20_000, 3000), density=0.02, format="csr", random_state=0)
    y = np.random.default_rng(0).normal(size=20_000)
    ds.fit(X, y, l2=1.0)  # so that its imports are not counted
    tracemalloc.start()
    ds.fit(X, y, l2=1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (X.data.nbytes + X.indices.nbytes) / 2
