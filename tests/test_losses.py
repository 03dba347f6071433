"""Huber and quantile fits reach their optimum, and their intervals cover."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, assert_like_r, parameters, planted, r_answers
from scipy.optimize import linprog

import downslope as ds

QUIRKS = ("ties", "grid", "rare", "leverage", "outliers", "fan", "twin", "sorted", "units", "zeros")
SHAPES = [(5, 1), (12, 3), (60, 0), (200, 4), (3000, 2), (6000, 5)]


@pytest.mark.parametrize("answer", r_answers("losses"))
def test_the_answers_of_mass_and_quantreg(answer):
    assert_like_r(answer)


def awkward(seed, n, p, quirks):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 3, (n, p)).astype(float) if "grid" in quirks else rng.normal(size=(n, p))
    if "rare" in quirks and p:
        X[:, -1] = np.isin(np.arange(n), rng.integers(0, n, rng.integers(1, 5)))
    y = X.sum(axis=1) + 3 + rng.standard_t(2, n) * (np.exp(2 * X[:, 0]) if "fan" in quirks and p else 1)
    if "leverage" in quirks and p:
        X[rng.integers(0, n, 2), 0] *= 1e4
    if "ties" in quirks:
        y = y.round()
    if "zeros" in quirks:
        y *= rng.random(n) < 0.4
    if "outliers" in quirks:
        y[rng.integers(0, n, 1 + n // 50)] += 10.0 ** rng.integers(2, 9)
    if "twin" in quirks and p > 1:
        X[:, 1] = 2 * X[:, 0]
    if "units" in quirks:
        X = X * 10.0 ** rng.integers(-3, 4, p) + 10
    order = np.argsort(y) if "sorted" in quirks else slice(None)
    return X[order], y[order]


@st.composite
def problems(draw, quirks=QUIRKS):
    seed, (n, p) = draw(st.integers(0, 10**6)), draw(st.sampled_from(SHAPES))
    X, y = awkward(seed, n, p, draw(st.sets(st.sampled_from(quirks), max_size=4)))
    weights = 10 ** np.random.default_rng(seed).uniform(-1, 1, n) if draw(st.booleans()) else None
    return X, y, {"weights": weights, "intercept": draw(st.booleans()) or not p}


def design(X, intercept):
    return np.column_stack([np.ones((len(X), int(intercept))), X])


def check_loss(residuals, q, weights):
    return np.average(residuals * (q - (residuals < 0)), weights=weights)


def least_by_simplex(X, y, q, weights, intercept):
    """The dual program's multipliers are the coefficients."""
    A, w = design(X, intercept), np.ones(len(y)) if weights is None else weights
    A = scipy.linalg.orth(A / np.maximum(np.abs(A).max(axis=0), 1e-300), 1e-12) * len(y) ** 0.5
    limits = np.column_stack([(q - 1) * w, q * w])
    found = linprog(-y, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=limits, method="highs-ds")
    return check_loss(y + A @ found.eqlin.marginals, q, weights), -found.fun / w.sum()


@pytest.fixture(params=[False, True], ids=["", "thinned"])
def little_room(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("downslope.linalg.robust.search.KEPT_CELLS", 0)
        monkeypatch.setattr("downslope.linalg.robust.search.FEWEST_KEPT", 40)


@settings(max_examples=200)
@given(problems(), st.sampled_from([0.5, 0.5, 0.25, 0.9, 0.01, 0.9999]))
def test_the_check_loss_is_a_linear_program_s(little_room, problem, q):
    X, y, options = problem
    fit = ds.fit(X, y, loss=ds.Quantile(q), **options)
    residuals = y - X @ fit.coef - fit.intercept
    loss, (attained, bound) = check_loss(residuals, q, options["weights"]), least_by_simplex(X, y, q, **options)
    rounding = 1e-14 * (np.abs(X) @ np.abs(fit.coef) + np.abs(y))
    assert bound * (1 - 1e-6) - 1e-9 <= loss <= attained * (1 + 1e-10) + rounding.mean()
    assert_close(fit.statistics["check_loss"], loss, 1e-9, rounding.mean())
    assert np.count_nonzero(np.abs(residuals) <= 1e4 * rounding.mean()) >= fit.rank  # a vertex


def huber_imbalance(fit, X, y, k, weights, intercept, l2=0.0):
    roots = np.ones(len(y)) if weights is None else np.sqrt(weights)
    residuals, A = roots * (y - X @ fit.coef - fit.intercept), design(X, intercept) * roots[:, None]
    scale = np.median(np.abs(residuals)) / 0.6745
    clipped = np.clip(residuals, -k * scale, k * scale)
    pull = A.T @ clipped - (roots @ roots) * np.append([0] * intercept, l2 * fit.coef)
    sizes = np.maximum(np.linalg.norm(A, axis=0), 1e-300) * np.linalg.norm(clipped)
    return max(np.abs(pull / sizes).max(), abs(fit.statistics["scale"] / scale - 1))


def scale_by_reweighting(X, y, k, weights, intercept):
    roots = np.ones(len(y)) if weights is None else np.sqrt(weights)
    A, y, own = design(X, intercept) * roots[:, None], y * roots, np.ones(len(y))
    scales = []
    for _ in range(300):
        residuals = y - A @ np.linalg.lstsq(A * own[:, None], y * own)[0]
        scales.append(np.median(np.abs(residuals)) / 0.6745)
        own = np.sqrt(np.minimum(1, (k * scales[-1] + 1e-200) / (np.abs(residuals) + 1e-200)))
    return scales


@settings(max_examples=200)
@given(problems(), st.sampled_from([1.345, 1.345, 0.3, 3.0]))
def test_huber_s_equations_hold(little_room, problem, k):
    X, y, options = problem
    try:
        fit = ds.fit(X, y, loss=ds.Huber(k), **options)
    except ds.DataError as error:
        assert "scale of a Huber fit would be zero" in str(error)
        scales = scale_by_reweighting(X, y, k, **options)
        assert scales[-1] < max(1e-9, scales[-2])  # at zero, or on the way there
    else:
        is_perfect = np.allclose(X @ fit.coef + fit.intercept, y, 1e-9, 1e-9)
        rounding = 1e-15 * (np.abs(X) @ np.abs(fit.coef)).max()  # in the residuals, as worked out here
        assert is_perfect or huber_imbalance(fit, X, y, k, **options) < max(1e-9, rounding / fit.statistics["scale"])


@pytest.mark.parametrize("shape", [(200, 4), (9000, 3), (20, 150)])
@pytest.mark.parametrize("l2", [0.3, ds.Scaled(0.3)])
def test_huber_with_a_ridge(shape, l2):
    X, y = awkward(0, *shape, {"outliers"})
    fit = ds.fit(X * 3, y, loss="huber", l2=l2)
    assert (
        huber_imbalance(fit, X * 3, y, 1.345, None, True, l2 * (9 * X.var(axis=0) if isinstance(l2, ds.Scaled) else 1))
        < 1e-9
    )
    assert np.isnan(fit.std_errors).all()
    assert_close(ds.fit(X, y, loss=ds.Huber(1e12), l2=l2).coef, ds.fit(X, y, l2=l2).coef, 1e-7)


@pytest.mark.parametrize("loss", ["huber", "median", ds.Quantile(0.8)])
@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize("size", [1e15, 9.97e36, 1e120])
def test_how_far_out_an_outlier_is_changes_nothing(loss, n, size):
    X, y = planted(n, 3)
    near, far = (ds.fit(X, np.where(np.arange(n) % 40 == 0, own, y), loss=loss) for own in (1e3, size))
    assert_close([parameters(far), far.std_errors], [parameters(near), near.std_errors], 1e-9)


@pytest.mark.parametrize("loss", ["huber", "median"])
@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_units_change_nothing(loss, unit):
    X, y = planted(3001, 2)
    expected = ds.fit(X, y, loss=loss)
    for fit in (ds.fit(X * unit, y * unit, loss=loss), ds.fit(X + 1e5, y, loss=loss, weights=np.full(3001, unit))):
        assert_close([fit.coef, fit.std_errors[1:]], [expected.coef, expected.std_errors[1:]], 1e-8)


@pytest.mark.parametrize("n", [101, 20_000])
def test_most_rows_on_one_line(n):
    X, y = planted(n, 2)
    y = np.where(np.arange(n) % 5 == 0, y, 2 * X[:, 0])
    fit = ds.fit(X, y, loss="median")
    assert_close(parameters(fit), [0, 2, 0], 0, 1e-12)
    assert "No standard errors: the response has heavy ties" in str(fit)
    with pytest.raises(ds.DataError, match='would be zero.*loss="median"'):
        ds.fit(X, y, loss="huber")
    for loss in ("huber", "median"):
        exact = ds.fit(X, X @ [1, 2] + 3, loss=loss)
        assert_close(parameters(exact), [3, 1, 2], 1e-12)
        assert exact.table()["p_value"].null_count() == 3


@pytest.mark.parametrize(("skew", "q"), [(2, 0.001), (4, 0.01)])
def test_a_far_tail_with_heavy_leverage_and_uneven_spread(skew, q):
    rng = np.random.default_rng(1)
    X = np.exp(skew * rng.normal(size=(20_000, 4)))
    y = X.sum(axis=1) + rng.normal(size=20_000) * X[:, 0]
    found = ds.fit(X, y, loss=ds.Quantile(q)).statistics["check_loss"]
    assert found <= least_by_simplex(X, y, q, None, True)[0] * (1 + 1e-10)


def test_rows_that_reach_the_line_together():
    assert_close(parameters(ds.fit([[2, 1], [2, 0], [2, 2]], [1.4, 2.7, 3.8], loss="median")), [2.7, 0, 0.55])
    heavy = ds.fit([1, 3, 2, 2], [3.2, 2.3, 2.5, -0.2], weights=[1000, 1000, 10, 0.01], loss="median")
    assert_close(parameters(heavy), [3.65, -0.45])


def test_one_of_several_medians():
    fit = ds.fit("y ~ 1", {"y": [1, 2, 4, 9]}, loss="median")
    assert_close(fit.intercept, 2)
    assert any("Other lines have the same loss" in note for note in fit.notes)
    assert ds.fit("y ~ 1", {"y": [1, 2, 4, 9, 11]}, loss="median").notes == []


def test_weighted_kernel_errors_are_quantreg_s():
    (X, y), w, q, normal = planted(400, 2), np.linspace(0.2, 3, 400), 0.3, scipy.stats.norm
    fit = ds.fit(X, y, loss=ds.Quantile(q), weights=w)
    A, residuals, z = design(X, True) * w[:, None], w * fit.residuals(X, y), normal.ppf(q)
    h = (normal.ppf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) / 400) ** (1 / 3)
    h = (normal.ppf(q + h) - normal.ppf(q - h)) * min(residuals.std(ddof=1), scipy.stats.iqr(residuals) / 1.34)
    bread = np.linalg.inv(A.T * normal.pdf(residuals, scale=h) @ A)
    assert_close(fit.cov, q * (1 - q) * bread @ A.T @ A @ bread, 1e-9)
    sums = (A * (q - (residuals < 0))[:, None] * (np.abs(residuals) > 1e-9)[:, None]).reshape(40, 10, 3).sum(axis=1)
    clustered = ds.fit(X, y, loss=ds.Quantile(q), weights=w, cluster=np.arange(400) // 10)
    assert_close(clustered.cov, bread @ sums.T @ sums @ bread * 40 / 39 * 399 / 397, 1e-9)


def test_huber_s_clustered_errors_are_a_sandwich():
    (X, y), w = planted(400, 2), np.linspace(0.2, 3, 400)
    fit = ds.fit(X, y, loss="huber", weights=w, cluster=np.arange(400) // 10)
    A, residuals, reach = (
        design(X, True) * w[:, None] ** 0.5,
        w**0.5 * fit.residuals(X, y),
        1.345 * fit.statistics["scale"],
    )
    bread = np.linalg.inv(A.T * (np.abs(residuals) <= reach) @ A)
    sums = (A * np.clip(residuals, -reach, reach)[:, None]).reshape(40, 10, 3).sum(axis=1)
    assert_close(fit.cov, bread @ sums.T @ sums @ bread * 40 / 39 * 399 / 397, 1e-9)
    assert fit.statistics["rows_down_weighted"] == np.count_nonzero(np.abs(residuals) > reach)


@pytest.mark.parametrize("loss", ["huber", "median", ds.Quantile(0.8)])
@pytest.mark.parametrize("clustered", [False, True])
def test_intervals_cover_with_heavy_tails(loss, clustered):
    """Of 500 trials, 95% is 475, give or take 5. The kernel's errors lean to the safe side."""
    rng, covered, groups = np.random.default_rng(1), 0, np.arange(600) // 6
    for _ in range(500):
        x, noise = rng.normal(size=600), rng.standard_t(2, 600)
        if clustered:
            x, noise = x + 2 * rng.normal(size=100)[groups], noise + 2 * rng.standard_t(2, 100)[groups]
        fit = ds.fit(x, 1 + 2 * x + noise, loss=loss, cluster=groups if clustered else None)
        low, high = fit.table().row(1)[-2:]
        covered += low < 2 < high
    assert 460 <= covered <= 495


@pytest.mark.parametrize(
    ("loss", "limit"), [("huber", "huber.MOST_STEPS"), ("median", "simplex.MAX_PIVOTS_PER_PARAMETER")]
)
@pytest.mark.parametrize("n", [100, 9000])
def test_a_fit_that_has_not_converged_is_an_error(loss, limit, n, monkeypatch):
    monkeypatch.setattr(f"downslope.linalg.robust.{limit}", 0)
    with pytest.raises(ds.ConvergenceError, match="did not converge"):
        ds.fit(*planted(n, 3), loss=loss)
