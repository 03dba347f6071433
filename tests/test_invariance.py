"""Units, origins, row order, labels and the thread count change no fit or p-value that they should not."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import downslope as ds
from downslope.linalg import threads

COVARIANCES = {
    "classical": {},
    **{name: {"se": name} for name in ("hc0", "hc1", "hc2", "hc3", "hac")},
    "one_way": {"cluster": "firm"},
    "two_way": {"cluster": ["firm", "year"]},
}
PANEL_COVARIANCES = ("classical", "hc0", "hc1", "one_way", "two_way")
WIDE_LEVEL_COUNT = 2100
SMALL_ROW_COUNT, LARGE_ROW_COUNT = 700, 36_000


class Model(NamedTuple):
    formula: str = "y ~ x + z + g"
    options: dict = {}  # noqa: RUF012
    covariances: tuple[str, ...] = tuple(COVARIANCES)
    tolerance: float = 1e-7
    depends_on_baseline: bool = False  # as a penalty on dummies does


MODELS = {
    "least_squares": Model(),
    "weighted": Model(options={"weights": "w"}),
    "ridge": Model(options={"l2": ds.Scaled(0.3)}, covariances=("classical",), depends_on_baseline=True),
    "lasso": Model(options={"l1": ds.Scaled(0.2)}, covariances=("classical",), depends_on_baseline=True),
    "bounds": Model(options={"bounds": {"x": (0, None), "z": (0, None)}, "weights": "w"}, covariances=("classical",)),
    "huber": Model(options={"loss": ds.Huber()}, covariances=(*PANEL_COVARIANCES, "hac"), tolerance=1e-6),
    "quantile": Model(options={"loss": ds.Quantile(0.3719)}, covariances=("classical", "one_way", "two_way")),
    "fixed_effects": Model("y ~ x + z + g | firm + year", covariances=PANEL_COVARIANCES),
    "weighted_fixed_effects": Model("y ~ x + z + g | firm + year + block", {"weights": "w"}, PANEL_COVARIANCES),
    "instruments": Model("y ~ z + g | x ~ u + v", covariances=(*PANEL_COVARIANCES, "hac")),
    "fixed_effects_and_instruments": Model("y ~ z + g | firm + year | x ~ u + v", covariances=PANEL_COVARIANCES),
    "descent": Model(options={"solver": ds.Descent(tol=1e-10)}, tolerance=1e-6),
    "wide_sparse": Model(covariances=("classical",), tolerance=1e-5),
    "fit_by": Model(),
    "rolling": Model("y ~ x + z", {"weights": "w"}, ("classical",)),
}
CASES = [(name, covariance) for name, model in MODELS.items() for covariance in model.covariances]


class Transformation(NamedTuple):
    """Each column becomes `scale * (column + shift)`."""

    scales: dict = {}  # noqa: RUF012
    shifts: dict = {}  # noqa: RUF012
    reorders: bool = False
    relabels: bool = False


TRANSFORMATIONS = {
    "shrink_column": Transformation({"x": 1e-7, "u": 1e5}),
    "expand_column": Transformation({"x": 1e7, "z": 1e-3}),
    "shift_column": Transformation(shifts={"x": 2.0**20, "z": -1000.0, "u": 2.0**15}),
    "shrink_response": Transformation({"y": 1e-8}),
    "expand_response": Transformation({"y": 1e8}),
    "shift_response": Transformation(shifts={"y": 2.0**20}),
    "rescale_weights": Transformation({"w": 1e-9}),
    "reorder_rows": Transformation(reorders=True),
    "relabel_levels": Transformation(relabels=True),
}


@cache
def make_table(row_count):
    """Values are multiples of 2**-30, so that the shifts are exact."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(size=row_count) for name in "uvz"})
    for name, level_count in {"firm": max(30, row_count // 20), "year": 24, "block": 3}.items():
        table[name] = rng.integers(0, level_count, row_count)
    table["g"], table["item"] = rng.choice(list("abcd"), row_count), np.arange(row_count) % WIDE_LEVEL_COUNT
    shock = rng.normal(size=row_count) + np.sin(table.firm) + np.cos(table.year)
    table["x"], table["w"] = table.u - table.v + 0.3 * shock, 10 ** rng.uniform(-2, 1, row_count)
    table["y"] = 0.2 * table.x - 0.1 * table.z + 0.4 * (table.g == "b") + shock + rng.standard_t(4, row_count)
    table[list("uvxyz")] = (table[list("uvxyz")] * 2**30).round() / 2**30
    return table


def get_small_table(name):
    return make_table(3 * WIDE_LEVEL_COUNT if name == "wide_sparse" else SMALL_ROW_COUNT)


def apply_transformation(table, transformation, name, covariance):
    table = table.copy()
    for column in {*transformation.scales, *transformation.shifts}:
        table[column] = transformation.scales.get(column, 1) * (table[column] + transformation.shifts.get(column, 0))
    if transformation.relabels:
        first_label = "a" if MODELS[name].depends_on_baseline else "s"
        table["g"] = table.g.map({"a": first_label, "b": "r", "c": "p", "d": "q"})
        table["firm"] = "firm" + (table.firm * 7919 % 100_003).astype(str)
        table["year"], table["item"] = 1e6 - 3 * table.year, -table["item"]
    if not transformation.reorders:
        return table
    if name == "rolling":  # each group's own order matters, and how the groups interleave does not
        return table.sort_values("block", ascending=False, kind="stable")
    if covariance == "hac":  # Bartlett's weights are symmetric in time
        return table[::-1]
    return table.sample(frac=1, random_state=1)


def compute_results(name, covariance, table, transformation=Transformation()):  # noqa: B008
    """Return the quantities that must not change, in the original units and row order."""
    model, scales = MODELS[name], transformation.scales
    options, response_scale = model.options | COVARIANCES[covariance], scales.get("y", 1)
    units = {column: scales.get(column, 1) / response_scale for column in "xz"}
    order, data = np.argsort(table.index), table.reset_index(drop=True)
    if name == "rolling":
        frame = ds.rolling(model.formula, data, window=40, by="block", **options)[order]
        slopes = {f"{prefix}{column}": units[column] for column in "xz" for prefix in ("", "se_")}
        return {column: frame[column].to_numpy() * unit for column, unit in (slopes | {"r2": 1}).items()}
    if name == "wide_sparse":
        codes = np.unique(data["item"], return_inverse=True)[1]
        dummies = sparse.csr_array((np.ones(len(data)), (np.arange(len(data)), codes)))[:, 1:]
        X = sparse.hstack([data[["x", "z"]].to_numpy(), dummies], format="csr")
        fit = ds.fit(X, data.y.to_numpy())
        assert fit.converged and np.isnan(fit.std_errors).all()  # as only the iterative solver gives
        predictions = fit.predict(X)[order] / response_scale - transformation.shifts.get("y", 0)
        return {"predictions": predictions, "slopes": fit.coef[:2] * list(units.values())}
    if "l1" in options:  # it has the response's unit
        options["l1"] = ds.Scaled(options["l1"] * response_scale)
    fit = (
        ds.fit_by(model.formula, data, "block", **options)
        if name == "fit_by"
        else ds.fit(model.formula, data, **options)
    )
    results = {"predictions": fit.predict(data)[order] / response_scale - transformation.shifts.get("y", 0)}
    for column, unit in units.items():
        row = fit.table().filter(pl.col("term") == column)
        results |= {f"{key} of {column}": row[key].to_numpy() * unit for key in ("estimate", "std_error")}
        results[f"p_value of {column}"] = row["p_value"].to_numpy()
    for index, member in enumerate(fit.values() if name == "fit_by" else [fit]):
        results[f"tests {index}"] = np.append(member.term_tests()["p_value"].to_numpy(), member.f_pvalue)
        results[f"r2 {index}"] = np.array([member.r2, member.df_resid])
    if "instruments" in name:
        results["instrument_tests"] = fit.instrument_tests()["statistic"].to_numpy()
    return results


@cache
def compute_expected(name, covariance):
    return compute_results(name, covariance, get_small_table(name))


def assert_same_results(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        absolute = tolerance if key in ("predictions", "x", "z") else 0
        relative = 100 * tolerance if key.startswith(("p_value", "tests")) else tolerance  # tails amplify errors in t
        np.testing.assert_allclose(actual[key], values, rtol=relative, atol=absolute, err_msg=key)


@pytest.mark.parametrize("transformation_name", TRANSFORMATIONS)
@pytest.mark.parametrize(("name", "covariance"), CASES)
def test_transformation_changes_no_result(name, covariance, transformation_name):
    transformation, expected = TRANSFORMATIONS[transformation_name], compute_expected(name, covariance)
    if name not in ("ridge", "lasso", "bounds", "wide_sparse", "rolling"):
        assert np.isfinite(expected["p_value of x"]).any()
    table = apply_transformation(get_small_table(name), transformation, name, covariance)
    assert_same_results(compute_results(name, covariance, table, transformation), expected, MODELS[name].tolerance)


@pytest.mark.parametrize(("name", "covariance"), CASES)
def test_thread_count_changes_no_result(name, covariance, monkeypatch):
    """Smaller partitions give each thread several, as millions of rows would."""
    monkeypatch.setattr("downslope.tables.table.BATCH_ROWS", 4096)
    monkeypatch.setattr("downslope.design.arrays.PART_CELLS", 20_000)
    monkeypatch.setattr("downslope.design.arrays.SPLIT_FROM_CELLS", 4096)
    monkeypatch.setattr("downslope.linalg.panels.reduced.SPLIT_FROM_CELLS", 4096)
    table, submitted, submit = make_table(LARGE_ROW_COUNT), [], threads._Workers.submit
    monkeypatch.setattr(threads._Workers, "submit", lambda self, task: submitted.append(task) or submit(self, task))
    with threadpool_limits(1):
        expected = compute_results(name, covariance, table)
    submitted.clear()
    with threadpool_limits(3):
        actual = compute_results(name, covariance, table)
    assert submitted, "the input is too small to use threads"
    assert_same_results(actual, expected, MODELS[name].tolerance / 1000)
