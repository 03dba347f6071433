import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    HARD,
    REFERENCE,
    assert_close,
    hard_case,
    needs_reference,
    nist,
    parameters,
    planted,
    rational_fit,
    rational_wide_ridge,
)

import downslope as ds

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{k}" for k in range(1, 6))]
# Descent goes on here until rounding stops it. test_automatic_descent has the default tol.
SOLVERS = {
    "exact": None,
    "descent": ds.Descent(tol=0, epochs=330),
    "batches": ds.Descent(tol=0, epochs=330, batch_size=32),
    "rows": ds.Descent(tol=0, epochs=330, batch_size=1),
}


@needs_reference
@pytest.mark.parametrize("solver", ["exact", "descent"])
@pytest.mark.parametrize("name", NIST)
def test_nist_has_every_digit(name, solver):
    X, y, intercept, certified = nist(REFERENCE / "nist" / f"{name}.dat")
    exact = rational_fit(X, y, intercept=intercept)
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(len(y)) if seed else slice(None)
        table = ds.fit(X[order], y[order], intercept=intercept, solver=SOLVERS[solver]).table()
        assert_close(table["estimate"], exact, 1e-14)
        rounding = 0.0 if certified[:, 1].any() else 1e-13
        assert_close(table["std_error"], certified[:, 1], 1e-7 if name == "Filip" else 1e-12, rounding)


@needs_reference
@pytest.mark.parametrize("name", NIST)
def test_nist_repeated_to_many_rows(name):
    X, y, intercept, _ = nist(REFERENCE / "nist" / f"{name}.dat")
    copies = 150_000 // len(y)
    fit = ds.fit(np.tile(X, (copies, 1)), np.tile(y, copies), intercept=intercept)
    exact = rational_fit(X, y, intercept=intercept)
    assert_close(fit.coef, exact[intercept:], 1e-11)
    # An intercept is a difference, and has the precision of its terms.
    assert_close(fit.intercept, exact[0] * intercept, 0, 1e-13 * np.abs(X.mean(axis=0) * fit.coef).sum())


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 3e-5, 1e-6, 1e-9])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("copies", [100, 2000])
def test_near_twins_among_sound_columns(gap, intercept, copies):
    X, y = planted(150, 6)
    X[:, 3] = X[:, 1] + gap * X[:, 3]
    fit = ds.fit(np.tile(X, (copies, 1)), np.tile(y, copies), intercept=intercept)
    exact = rational_fit(X, y, intercept=intercept)[intercept:]
    assert_close(fit.coef, exact, 0, 1e-11 * np.abs(exact).max())
    assert_close(fit.rmse, ds.fit(X, y, intercept=intercept).rmse, 1e-9)


@pytest.mark.parametrize("gap", [1e-6, 1e-7, 1e-9, 1e-11])
@pytest.mark.parametrize("origin", [0.0, 30.0])
def test_above_a_million_cells_each_parameter_has_eleven_digits(gap, origin):
    X, y = planted(150, 6)
    X[:, 3] = X[:, 1] + gap * X[:, 3]
    X += origin
    assert_close(parameters(ds.fit(np.tile(X, (1201, 1)), np.tile(y, 1201))), rational_fit(X, y), 1e-11)


@pytest.mark.parametrize("origin", [0.0, 1e4])
@pytest.mark.parametrize("targets", [1, 3, 17])
@pytest.mark.parametrize("weighted", [False, True])
def test_extended_steps_on_many_rows_give_every_digit(origin, targets, weighted):
    X, Y = planted(61, 5, targets=targets)
    X[:, 3] = X[:, 1] + 1e-7 * X[:, 3]
    X, w = X + origin, np.linspace(1e-3, 9, 61) if weighted else None
    fit = ds.fit(np.tile(X, (701, 1)), np.tile(Y, (701, 1)), weights=None if w is None else np.tile(w, 701))
    assert_close(fit.coef[-1], rational_fit(X, Y[:, -1], w)[1:], 1e-14)
    assert_close(fit.rmse, ds.fit(X, Y, weights=w).rmse, 1e-13)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("p", [3, 4, 9])
def test_x_and_y_as_views_of_one_array(dtype, p):
    table = np.column_stack(planted(50_000, p + 1)).astype(dtype)
    for y in (table[:, p], table[:, -1]):
        expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), table[:, :p]]), y.astype(float))[0]
        assert_close(parameters(ds.fit(table[:, :p], y)), expected, 1e-10, 1e-12)


@pytest.mark.parametrize("l2", [1e-9, 1e-3, 5.0])
def test_a_wide_ridge_can_be_saved_and_added_to(l2, tmp_path):
    X, y = planted(14, 300)
    fit = ds.fit(X[:9], y[:9], l2=l2)
    assert_close(fit.coef, rational_wide_ridge(X[:9], y[:9], l2), 1e-10, 1e-13)
    fit.save(tmp_path / "fit.json")
    for own in (fit, ds.load(tmp_path / "fit.json")):
        assert_close(own.with_rows(X[9:], y[9:]).coef, rational_wide_ridge(X, y, l2), 1e-9, 1e-12)
        assert_close(own.with_rows(X[:0], y[:0]).coef, fit.coef, 1e-9, 1e-12)


@pytest.mark.parametrize("place", [(0, 0), (5, 299)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_wide_fit_names_a_bad_cell(place, value):
    X, y = planted(14, 300)
    X[place] = value
    with pytest.raises(ds.DataError, match=f"Column {place[1]} .* row {place[0]}"):
        ds.fit(X, y, l2=1.0)


FIRST_FITS = """
import time, numpy as np, downslope as ds
from downslope.linalg.kernels import compiled, readiness
X = np.random.default_rng(0).normal(size=(100_000, 3))
y = X @ [1, 2, 3] + X[:, 0] ** 3
first = ds.fit(X, y).coef
assert not compiled.cross_products.signatures
while not readiness.kernels_are_ready():
    time.sleep(0.05)
np.testing.assert_allclose(ds.fit(X, y).coef, first, rtol=1e-13)
assert compiled.cross_products.stats.cache_hits and not compiled.cross_products.stats.cache_misses
"""


def test_the_first_fit_leaves_compiling_to_another_process(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in ("after installing", "after upgrading"):
        done = subprocess.run([sys.executable, "-c", FIRST_FITS], env=environment, capture_output=True, timeout=200)
        assert (done.returncode, done.stderr) == (0, b"")
        for cached in tmp_path.rglob("*.nbc"):
            cached.rename(cached.with_name(cached.name.replace("-", "-previous", 1)))


@pytest.mark.parametrize("gap", [1e-1, 1e-2, 1e-3, 2e-4, 1e-6])
@pytest.mark.parametrize("noise", [1, 1e-5, 1e-11])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_every_route_on_many_rows(gap, noise, form):
    X, y = planted(200, 5)
    Z = X[:, :1] + gap * X[:, :4] + 7
    y, w = Z @ [1, -2, 3, 1] + noise * X[:, 4], np.linspace(1, 3, 200)
    fit, few = ds.fit(form(np.tile(Z, (1500, 1))), np.tile(y, 1500), weights=np.tile(w, 1500)), ds.fit(Z, y, weights=w)
    assert_close(fit.coef, few.coef, 0, 1e-12 * np.abs(few.coef).max())
    assert_close(fit.std_errors * fit.df_resid**0.5, few.std_errors * few.df_resid**0.5, 1e-8)


@pytest.mark.parametrize("form", ["dense", "sparse", "many"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", HARD)
def test_hard_cases(name, solver, form):
    X, y, options = hard_case(name)
    expected = HARD[name]
    if form == "many":
        X, y = np.tile(X, (400, 1)), np.tile(y, 400)
        options["weights"] = None if options["weights"] is None else np.tile(options["weights"], 400)
    X = X.astype(np.float32) if name == "float32" else X
    fit = ds.fit(scipy.sparse.csr_array(X) if form == "sparse" else X, y, solver=SOLVERS[solver], **options)
    assert fit.converged
    assert fit.aliased == expected["aliased"]
    assert_close(fit.coef, [expected["coef"].get(column, 0.0) for column in fit.names], 1e-11)
    assert_close([fit.intercept, fit.r2], [expected["intercept"], expected["r2"]], 1e-11 if form != "many" else 1e-9)
    if "std_error" in expected and form != "many":
        assert_close(fit.table()["std_error"].drop_nulls(), expected["std_error"], 1e-8)
        assert fit.df_resid == expected["df_resid"]


@given(
    st.integers(0, 10**6),
    st.integers(1, 4),
    st.sampled_from([12, 60, 1500]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 0.0, 1e-6, 3.0]),
    st.sampled_from([1e-8, 1e-3, 1.0]),
    st.sampled_from(["exact", "descent"]),
)
def test_any_unit_origin_weight_and_penalty(seed, p, n, intercept, weighted, l2, noise, solver):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, 1)) + rng.normal(size=(n, p)) * 10.0 ** rng.integers(-5, 1)
    y = (Z @ rng.uniform(1, 2, p) + 5 + noise * rng.normal(size=n)) * 10.0 ** rng.integers(-8, 9)
    X = (Z + 10.0 ** rng.integers(-1, 6, p)) * 10.0 ** rng.integers(-9, 10, p)
    weights = 10 ** rng.uniform(-4, 4, n) if weighted else None
    fit = ds.fit(X, y, intercept=intercept, weights=weights, l2=l2, solver=SOLVERS[solver])
    exact = rational_fit(X, y, weights, intercept, l2)
    effects = np.abs(exact[intercept:]) * X.std(axis=0)
    assert np.abs((fit.coef - exact[intercept:]) * X.std(axis=0)).max() <= 1e-11 * effects.max()
    if n < 100:
        noise_level = fit.rmse / np.append(1, X.std(axis=0))[not intercept :]
        assert np.all(
            np.abs(parameters(fit)[not intercept :] - exact) <= 1e-13 * np.maximum(np.abs(exact), noise_level)
        )


@pytest.mark.parametrize("n", [30, 3000])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e200, 1), (1e-200, 1), (1e160, 1e170), (1e-170, 1e-180), (1, 1e-200)])
@pytest.mark.parametrize("solver", ["exact", "descent"])
def test_units_at_the_ends_of_float64(n, x_unit, y_unit, solver):
    X, y = planted(n, 2)
    plain, scaled = ds.fit(X, y), ds.fit(X * x_unit, y * y_unit, solver=SOLVERS[solver])
    assert_close(scaled.coef * x_unit / y_unit, plain.coef, 1e-12)
    assert_close(scaled.table()["t"], plain.table()["t"])


def test_nanosecond_stamps_across_many_blocks():
    steps = np.arange(700_000)
    y = 3 + 2e-3 * steps + np.random.default_rng(0).normal(size=len(steps))
    assert_close(ds.fit(1_700_000_000 * 10**9 + 1024 * steps, y).coef * 1024, np.polyfit(steps, y, 1)[0], 1e-12)


@pytest.mark.parametrize("n", [40, 120_000])
def test_aliasing(n):
    rng = np.random.default_rng(1)
    start = 1.7e9 + rng.uniform(0, 1e6, n)
    duration, celsius, group = rng.uniform(0, 60, n), rng.normal(15, 8, n), np.sort(rng.integers(0, 3, n))
    columns = [start, start + duration, duration, np.full(n, 0.1), celsius, celsius * 1.8 + 32, np.zeros(n)]
    X = np.column_stack([*columns, group == 0, group == 1, group == 2])
    y = duration + celsius + group + rng.normal(size=n)
    for first in (0, 3):
        fit = ds.fit(X[:, first:], y)
        aliased = [k - first for k in (2, 3, 5, 6, 9) if k >= first]
        assert fit.aliased == [f"x{k}" for k in aliased]
        assert not fit.coef[aliased].any()
        assert_close(np.delete(fit.coef, aliased), ds.fit(np.delete(X[:, first:], aliased, axis=1), y).coef, 1e-9)
        assert fit.table()["estimate"].null_count() == len(aliased)
        assert "Aliased" in str(fit)


def test_a_nearly_dependent_column_is_kept():
    X, y = planted(5000, 2)
    X[:, 1] = X[:, 0] + 1e-10 * X[:, 1]
    assert_close(parameters(ds.fit(X, y)), rational_fit(X, y), 1e-12)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f8"),
    **{name: lambda X, name=name: X.astype(name) for name in ("float32", "float16", "longdouble", "int8", "uint64")},
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "nullable": lambda X: pd.DataFrame(X).astype("Int64"),
    "polars": lambda X: pl.DataFrame(X, orient="row"),
    "coo": scipy.sparse.coo_matrix,
}


@pytest.mark.parametrize(("n", "p"), [(50, 3), (150_001, 3), (30_002, 6)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, n, p):
    rng = np.random.default_rng(2)
    X = rng.integers(0, 120, (n, p)).astype(float)
    y, w = X @ rng.normal(size=p) + rng.normal(size=n) * 30, rng.uniform(size=n)
    given_X = LAYOUTS[layout](X)
    for weights in (None, w):
        roots = np.ones(n) if weights is None else np.sqrt(w)
        expected = np.linalg.lstsq(np.column_stack([roots, X * roots[:, None]]), y * roots)[0]
        fit = ds.fit(given_X, y, weights=weights)
        assert_close(parameters(fit), expected, 1e-10, 1e-10)
    assert_close(fit.predict(given_X), X @ fit.coef + fit.intercept, 1e-12, 1e-11)


@pytest.mark.parametrize(("n", "p"), [(300_000, 1), (70_001, 8), (9000, 61), (3000, 200), (1300, 700)])
def test_every_kernel_against_lstsq(n, p):
    X, Y = planted(n, p, targets=2)
    design = np.column_stack([np.ones(n), X])
    expected, rss = np.linalg.lstsq(design, Y)[:2]
    fit = ds.fit(X, Y)
    assert_close(np.vstack([fit.intercept, fit.coef.T]), expected, 1e-10, 1e-12)
    assert_close(fit.std_errors[1], np.sqrt(rss[1] / (n - p - 1) * np.linalg.inv(design.T @ design).diagonal()))


@pytest.mark.parametrize(("p", "unit"), [(30, 1), (400, 1), (400, 2000)])
def test_more_columns_than_rows(p, unit):
    X, y = planted(12, p)
    X[:, 3] *= unit
    fit = ds.fit(X, y)
    assert fit.aliased == [f"x{k}" for k in range(11, p)]
    assert_close(fit.predict(X), y, 1e-9)
    assert fit.df_resid == 0
    assert np.isnan(fit.sigma)
    dual = rational_wide_ridge(X, y, 0.3)
    for solver in (None, SOLVERS["descent"], ds.Descent(tol=0, epochs=330, batch_size=4)):
        assert_close(ds.fit(X, y, l2=0.3, solver=solver).coef, dual, 1e-10, 1e-13)


@pytest.mark.parametrize("n", [40, 4000])
def test_one_overwhelming_weight(n):
    X, y = planted(n, 2)
    weights = np.where(np.arange(n) == n - 3, 1e18, 1.0)
    assert_close(parameters(ds.fit(X, y, weights=weights)), rational_fit(X, y, weights), 1e-12)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_the_unit_of_weights_does_not_matter(unit):
    X, y = planted(50, 2)
    w = np.linspace(1, 2, 50)
    assert_close(ds.fit(X, y, weights=w * unit).table()[:, 1:], ds.fit(X, y, weights=w).table()[:, 1:])


@pytest.mark.parametrize("solver", SOLVERS)
def test_degenerate_data(solver):
    X, y = planted(40, 2)
    assert_close(parameters(ds.fit(X, np.full(40, 0.1), solver=SOLVERS[solver])), [0.1, 0, 0], 1e-15)
    assert_close(parameters(ds.fit(X, np.zeros(40), solver=SOLVERS[solver])), [0, 0, 0])
    assert_close(parameters(ds.fit(X[:1], y[:1], solver=SOLVERS[solver])), [y[0], 0, 0])
    assert_close(ds.fit(X[:, :0], y, solver=SOLVERS[solver]).intercept, y.mean())
    assert_close(ds.fit(np.ones(40), y, solver=SOLVERS[solver]).intercept, y.mean())


def test_inputs_are_not_modified_or_copied():
    import tracemalloc

    X, y = planted(400_000, 20)
    w = np.linspace(1, 2, len(y))
    for array in (X, y, w):
        array.setflags(write=False)
    ds.fit(X, y, weights=w)
    tracemalloc.start()
    ds.fit(X, y, weights=w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


def test_threads_may_fit_at_once_and_blas_is_restored():
    problems = [planted(300_000, 5, seed) for seed in range(4)] * 3
    alone = [ds.fit(*problem).coef for problem in problems]
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda problem: ds.fit(*problem).coef, problems))
    assert np.array_equal(alone, together)
    assert threadpoolctl.threadpool_info() == before
    with threadpoolctl.threadpool_limits(1):
        assert np.array_equal(ds.fit(*problems[0]).coef, alone[0])


def test_each_thread_has_single_threaded_blas():
    from downslope.linalg.threads import thread_map

    def blas_threads(_):
        return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2):
        assert list(thread_map(blas_threads, range(6))) == [{1}] * 6


@pytest.mark.parametrize("l2", [0.0, 0.2])
def test_with_rows_is_one_fit_on_all(l2):
    X, Y = planted(300, 4, targets=2)
    X += 1e6
    w = np.linspace(1, 9, 300)
    fit = ds.fit(X[:2], Y[:2], weights=w[:2], l2=l2)
    for start, stop in [(2, 3), (3, 100), (100, 300)]:
        fit = fit.with_rows(X[start:stop], Y[start:stop], weights=w[start:stop])
    whole = ds.fit(X, Y, weights=w, l2=l2)
    assert fit.n == 300
    assert_close(fit.table()[:, 2:], whole.table()[:, 2:], 1e-8)
    assert_close([fit.r2, fit.aic], [whole.r2, whole.aic])
