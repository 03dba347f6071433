"""The lasso, the elastic net and bounds reach their optimum, by each of the solvers."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from lasso_problems import QUIRKS, assert_optimal, awkward, correlated, imbalance, word_counts
from oracles import assert_close, assert_like_r, parameters, planted, r_answers
from scipy.optimize import lsq_linear
from sklearn.linear_model import ElasticNet

import downslope as ds

SHAPES = [(40, 1), (40, 6), (200, 30), (31, 30), (30, 30), (12, 30), (25, 150), (2, 5)]


@pytest.mark.parametrize("answer", r_answers("lasso"))
def test_glmnet_s_answers(answer):
    assert_like_r(answer)


@st.composite
def problems(draw):
    seed, (n, p) = draw(st.integers(0, 10**6)), draw(st.sampled_from(SHAPES))
    X, y = awkward(seed, n, p, draw(st.sets(st.sampled_from(QUIRKS))))
    rng, options = np.random.default_rng(seed), {"intercept": draw(st.booleans())}
    if draw(st.booleans()):
        options["weights"] = 10 ** rng.uniform(-2, 2, n)
    if draw(st.booleans()):
        options["exempt"] = rng.integers(0, p, 2).tolist()
    if draw(st.booleans()):
        size = np.abs(X).max(axis=0) + 1e-3
        options["bounds"] = rng.choice([-np.inf, -0.5, 0, 0.1], p) / size, rng.choice([np.inf, 0.1, 0.7], p) / size
    options["l2"] = draw(st.sampled_from([0.0, 0.0, 0.01, ds.Scaled(0.3)]))
    return X, y, options


@settings(max_examples=400)
@given(problems(), st.sampled_from([1e-7, 1e-3, 0.1, 3.0]), st.sampled_from([float, ds.Scaled]))
def test_a_fit_is_optimal(problem, l1, kind):
    X, y, options = problem
    assert_optimal(ds.fit(X, y, l1=kind(l1), **options), X, y, **options)


@settings(max_examples=150)
@given(problems(), st.sampled_from([np.asarray, np.asfortranarray, scipy.sparse.csr_array]))
def test_every_line_of_a_path_is_optimal(problem, form):
    X, y, options = problem
    path = ds.path(form(X), y, **options)
    for l1, coef, level in zip(path.l1, path.coef, path.intercept, strict=True):
        assert imbalance(X, y, coef, level, l1, **options) < 1e-9


@settings(max_examples=150)
@given(problems())
def test_bounds_alone_are_optimal(problem):
    X, y, options = problem
    options = {"bounds": (0, np.inf)} | {name: value for name, value in options.items() if name != "exempt"}
    assert_optimal(ds.fit(X, y, **options), X, y, **options)


@given(st.integers(0, 10**6), st.integers(1, 25), st.booleans())
def test_bounds_match_scipy(seed, p, intercept):
    X, y = planted(60, p, seed)
    rng = np.random.default_rng(seed)
    low, high = rng.choice([-np.inf, -0.5, 0, 0.2], p), rng.choice([np.inf, 0.3, 1], p)
    centred = (X - X.mean(axis=0), y - y.mean()) if intercept else (X, y)
    expected = lsq_linear(*centred, (low, high), method="bvls", tol=1e-14).x
    assert_close(ds.fit(X, y, bounds=(low, high), intercept=intercept).coef, expected, 1e-9, 1e-11)


@pytest.mark.parametrize("shape", [(300, 12), (40, 90)])
def test_the_penalties_are_scikit_learn_s(shape):
    X, y = correlated(*shape)
    peer = ElasticNet(alpha=0.3 / 2 + 0.2, l1_ratio=0.15 / 0.35, tol=1e-14, max_iter=10**6).fit(X, y)
    fit = ds.fit(X, y, l1=0.3, l2=0.2)
    assert_close(parameters(fit), [peer.intercept_, *peer.coef_], 1e-8, 1e-10)
    assert np.array_equal(fit.coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize("shape", [(200, 8), (30, 90)])
def test_a_path_starts_where_nothing_is_kept(shape):
    X, y = correlated(*shape)
    path = ds.path(X, y)
    assert (len(path), path.coef.shape, path.mse) == (100, (100, shape[1]), None)
    assert_close(path.l1[0], 2 * np.abs((y - y.mean()) @ X / X.std(axis=0)).max() / len(y))
    assert not path.coef[0].any() and path.coef[1].any() and (np.diff(path.l1) < 0).all()
    assert_close(ds.fit(X, y, l1=path.l1[40]).coef, path.coef[40], 1e-9, 1e-12)


def test_a_path_keeps_the_order_given():
    X, y = correlated(200, 8)
    penalties = [0.1, 5, 0, 0.1, 1e9]
    assert_close(ds.path(X, y, penalties).coef, [ds.fit(X, y, l1=l1).coef for l1 in penalties], 1e-9)


def test_a_saturated_path_ends_at_the_smallest_exact_line():
    from scipy.optimize import linprog

    X, y = correlated(15, 60)
    least = linprog(np.ones(120), A_eq=np.hstack([X, -X]), b_eq=y).fun
    coef = ds.path(X, y, np.geomspace(10, 1e-11, 60), intercept=False).coef[-1]
    assert np.count_nonzero(coef) == 15
    assert_close(np.abs(coef).sum(), least, 1e-8)


@pytest.mark.parametrize("l1", [ds.Scaled(2.0), ds.Scaled(1e-3)])
def test_a_large_array_of_many_columns(l1):
    X, y = correlated(9000, 500)
    assert_optimal(ds.fit(X, y, l1=l1), X, y)


@pytest.mark.parametrize("options", [{}, {"l2": 0.001}, {"bounds": (0, 1), "exempt": [0, 9]}, {"intercept": False}])
def test_wide_sparse_columns(options):
    X, y = word_counts(2500, 6000)
    before = X.copy()
    path = ds.path(X, y, **options)
    for place in (0, 1, 30, 64, 99):
        assert imbalance(X, y, path.coef[place], path.intercept[place], path.l1[place], **options) < 1e-9
    assert_optimal(ds.fit(X, y, l1=path.l1[70], **options), X, y, **options)
    assert (before != X).nnz == 0


def test_repeated_sparse_entries_are_left_as_they_are():
    X = scipy.sparse.csc_array(([1.0, 2, 5, 1, 3], [0, 0, 2, 1, 2], [0, 3, 4, 5, 5]), shape=(3, 4))
    y = np.array([1.0, 4, 2])
    assert_optimal(ds.fit(X, y, l1=0.1), X.toarray(), y)
    assert X.data.tolist() == [1, 2, 5, 1, 3]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("call", [ds.path, partial(ds.fit, l1=ds.Scaled(0.2)), partial(ds.fit, l1="auto")])
def test_many_columns_never_make_a_square(sparse, call):
    X, y = word_counts(2000, 30_000) if sparse else correlated(40, 30_000)
    tracemalloc.start()
    call(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000**2 * 8 / 20


@pytest.mark.parametrize("shape", [(100, 4), (10, 40)])
@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_scaled_penalties_follow_the_units(shape, unit):
    X, y = correlated(*shape)
    expected = ds.fit(X, y, l1=ds.Scaled(0.5)).coef
    assert_close(ds.fit(X * unit, y, l1=ds.Scaled(0.5)).coef * unit, expected, 1e-9)
    assert_close(ds.fit(X, y * unit, l1=ds.Scaled(0.5 * unit)).coef / unit, expected, 1e-9)
    assert_close(ds.path(X + 1e7, y, [ds.Scaled(0.5)]).coef[0], expected, 1e-6)


@pytest.mark.parametrize("shape", [(100, 4), (10, 40)])
def test_a_constant_target_keeps_nothing(shape):
    X, y = correlated(*shape)[0], np.full(shape[0], 0.1)
    for found in (ds.fit(X, y, l1=0.1), ds.fit(X, y, l1="auto"), ds.path(X, y)):
        assert not found.coef.any()
        assert_close(found.intercept, 0.1)


@pytest.mark.parametrize("shape", [(100, 4), (10, 40), (9000, 500)])
@pytest.mark.parametrize("l1", [0.1, "auto"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_cells_are_named(shape, l1, bad):
    X, y = correlated(*shape)
    X[3, 2] = bad
    with pytest.raises(ds.DataError, match="in row 3"):
        ds.fit(X, y, l1=l1)


@pytest.mark.parametrize("gap", [1e-6, 1e-7, 1e-8, 1e-11])
def test_bounds_beside_near_twins(gap):
    a, e, z = np.random.default_rng(0).normal(size=(3, 200))
    X = np.column_stack([a, a + gap * e, z])
    fit, without = ds.fit(X, e - z, bounds={2: (0, None)}), ds.fit(X[:, :2], e - z)
    assert fit.coef[2] == 0
    assert_close(fit.rmse, without.rmse, 1e-15 / gap)
