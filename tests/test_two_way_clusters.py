"""Two-way clustered covariances that are not positive definite: null values, and no dependence on column units."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import assert_close
from panel_problems import cluster_sum

import downslope as ds

TWO_WAY_CLUSTER = ["firm", "year"]
MODELS = {
    "least_squares": ("y ~ x + z + g", {}),
    "weighted": ("y ~ x + z + g", {"weights": "w"}),
    "fixed_effects": ("y ~ x + z + g | firm", {}),
    "instruments": ("y ~ z + g | x ~ instrument", {}),
    "huber": ("y ~ x + z + g", {"loss": ds.Huber()}),
    "quantile": ("y ~ x + z + g", {"loss": ds.Quantile(0.4)}),
}


def make_cluster_panel(seed):
    """Return 30 firms by 8 years, with a slope of 0.15 and independent errors."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"firm": np.arange(30).repeat(8), "year": np.tile(np.arange(8), 30)})
    table["x"] = rng.normal(size=240)
    table["y"] = 0.15 * table.x + rng.normal(size=240)
    return table


def make_few_clusters(seed):
    """Return 120 rows in 6 by 6 clusters, whose two-way covariance is usually indefinite."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.normal(size=120) for name in ("x", "z", "y", "y2")})
    table = table.assign(firm=rng.integers(0, 6, 120), year=rng.integers(0, 6, 120), g=rng.choice(list("abc"), 120))
    return table.assign(w=rng.uniform(0.5, 2, 120), instrument=table.x + rng.normal(size=120))


def compute_expected_covariance(X, y, first, second):
    X, bread = X.astype(float), np.linalg.inv(X.T @ X)
    scores = X * (y - X @ bread @ X.T @ y)[:, None]
    meat = cluster_sum(scores, first) + cluster_sum(scores, second) - cluster_sum(scores, [first, second])
    cluster_count = min(len(set(first)), len(set(second)))
    return bread @ meat @ bread * cluster_count / (cluster_count - 1) * (len(X) - 1) / (len(X) - X.shape[1])


def compute_root_or_nan(variances):
    return np.sqrt(np.where(variances > 0, variances, np.nan))


def build_design(table):
    return np.column_stack([np.ones(len(table)), table.x, table.z, table.g == "b", table.g == "c"])


def test_two_way_cluster_t_does_not_depend_on_column_unit():
    rng = np.random.default_rng(5)
    table = {name: rng.normal(size=100) for name in "xzy"}
    table |= {"a": rng.integers(0, 6, 100), "b": rng.integers(0, 5, 100)}
    X = np.column_stack([np.ones(100), table["x"], table["z"]])
    variances = compute_expected_covariance(X, table["y"], table["a"], table["b"]).diagonal()
    expected = np.linalg.lstsq(X, table["y"])[0] / compute_root_or_nan(variances)
    for divisor in (1, 1000):
        assert_close(
            ds.fit("y ~ x + z", table | {"x": table["x"] / divisor}, cluster=["a", "b"]).table()["t"], expected
        )


@pytest.mark.parametrize("seed", [5, 25, 38])
def test_two_way_t_statistic_is_invariant_to_predictor_unit(seed):
    table = make_cluster_panel(seed)
    X = np.column_stack([table.x, pd.get_dummies(table.year)])
    variance = compute_expected_covariance(X, *table[["y", "firm", "year"]].to_numpy().T)[0, 0]
    expected = np.linalg.lstsq(X.astype(float), table.y)[0][0] / compute_root_or_nan(variance)
    for scale in (1, 0.001):
        fit = ds.fit("y ~ x + C(year)", table.assign(x=table.x * scale), cluster=TWO_WAY_CLUSTER)
        assert_close([fit.table()["t"][1]], [expected], 1e-8)


def test_negative_two_way_variance_does_not_give_extreme_t_statistic():
    table = make_cluster_panel(25)
    fit = ds.fit("y ~ x + C(year)", table.assign(x=table.x / 1000), cluster=TWO_WAY_CLUSTER)
    assert fit.table().row(1)[2:] == (None,) * 5
    assert any("not positive definite" in note for note in fit.notes)


def test_errors_contrasts_intervals_and_wald_tests_match_dense_algebra():
    null_counts = np.zeros(4, dtype=int)
    for seed in range(12):
        table = make_few_clusters(seed)
        fit, X = ds.fit("y ~ x + z + g", table, cluster=TWO_WAY_CLUSTER), build_design(table)
        cov = compute_expected_covariance(X, *table[["y", "firm", "year"]].to_numpy().T)
        is_null = cov.diagonal() <= 0
        assert_close(fit.cov, np.where(is_null | is_null[:, None], np.nan, cov), 1e-8)
        assert_close(fit.std_errors, compute_root_or_nan(cov.diagonal()), 1e-8)
        contrasts = np.array([[0, 0, 0, 1, 0], [0, 0, 0, 0, 1], [0, 0, 0, -1, 1]])
        pair_errors = compute_root_or_nan((contrasts @ cov * contrasts).sum(axis=1))
        pairs = fit.pairs("g", table)
        assert_close(pairs["std_error"], pair_errors, 1e-8)
        assert pairs["p_value"].is_null().to_list() == np.isnan(pair_errors).tolist()
        assert_close(fit.slopes("x", table)["std_error"], fit.std_errors[1:2], 1e-8)
        is_row_null = (X @ cov * X).sum(axis=1) <= 0
        for kind in ("confidence", "prediction"):
            assert fit.interval(table, kind)["low"].is_null().to_list() == is_row_null.tolist()
        is_definite = np.linalg.eigvalsh(cov[1:3, 1:3])[0] > 0
        expected_f = fit.coef[:2] @ np.linalg.solve(cov[1:3, 1:3], fit.coef[:2]) / 2 if is_definite else np.nan
        assert_close(fit.test("x = 0", "z = 0").f_statistic, expected_f, 1e-7)
        smaller = ds.fit("y ~ g", table, cluster=TWO_WAY_CLUSTER)
        assert_close(ds.anova(smaller, fit).f_statistic, expected_f, 1e-7)
        assert any("not positive definite" in note for note in fit.notes) == (np.linalg.eigvalsh(cov)[0] < 0)
        null_counts += [is_null.any(), np.isnan(pair_errors).any(), is_row_null.any(), not is_definite]
    assert ((null_counts > 0) & (null_counts < 12)).all()


@pytest.mark.parametrize("model", MODELS)
def test_p_values_are_invariant_to_rescaling_and_shifting(model):
    (formula, options), null_count = MODELS[model], 0

    def compute_p_values(table):
        fit = ds.fit(formula, table, cluster=TWO_WAY_CLUSTER, **options)
        joint = [fit.f_pvalue, fit.test("x = 0", "z = 0").p_value, *fit.term_tests()["p_value"]]
        return np.array([*fit.table()["p_value"][-4:], *fit.pairs("g", table)["p_value"], *joint], dtype=float)

    for seed in range(5):
        table = make_few_clusters(seed)
        expected = compute_p_values(table)
        transformed = table.assign(x=table.x / 1e6 + 1e-3, z=1e5 * table.z - 3e7, y=table.y * 40 + 900)
        assert_close(compute_p_values(transformed), expected, 1e-5)
        null_count += np.isnan(expected).sum()
    assert null_count > 0


def test_each_target_has_its_own_null_entries_also_when_sparse_or_loaded():
    for seed in range(4):
        table = make_few_clusters(seed)
        X, clusters = build_design(table)[:, 1:], table[TWO_WAY_CLUSTER]
        expected = [ds.fit(X, table[target], cluster=clusters).cov for target in ("y", "y2")]
        for matrix in (X, scipy.sparse.csr_array(X)):
            fit, buffer = ds.fit(matrix, table[["y", "y2"]].to_numpy(), cluster=clusters), io.StringIO()
            fit.save(buffer)
            assert_close(fit.cov, expected, 1e-7)
            assert_close(ds.load(io.StringIO(buffer.getvalue())).cov, expected, 1e-7)


def test_undefined_first_stage_f_is_reported():
    is_reported, is_undefined = [], []
    for seed in range(10):
        table = make_few_clusters(seed)
        first_stage = ds.fit("x ~ instrument + z", table, cluster=TWO_WAY_CLUSTER)
        is_undefined.append(bool(np.isnan(first_stage.test("instrument", "z").f_statistic)))
        notes = ds.fit("y ~ 1 | x ~ instrument + z", table, cluster=TWO_WAY_CLUSTER).notes
        is_reported.append(any("strength for x is untested" in note for note in notes))
    assert is_reported == is_undefined
    assert any(is_undefined)
