import numpy as np
import pandas as pd
import pytest
from oracles import REFERENCE, needs_reference, planted

import downslope as ds


def kinds(X, y, **options):
    return {finding.kind for finding in ds.fit(X, y, **options).check(X, y, weights=options.get("weights"))}


@pytest.mark.parametrize(("n", "p"), [(15, 1), (40, 3), (200, 1), (200, 8), (3000, 3)])
@pytest.mark.parametrize("design", ["normal", "skewed", "sorted", "discrete", "weighted"])
def test_healthy_data_is_left_alone(n, p, design):
    rng = np.random.default_rng(n + p)
    alarms = 0
    for _ in range(200):
        X = rng.lognormal(size=(n, p)) if design == "skewed" else rng.normal(size=(n, p))
        X = X[np.argsort(X[:, 0])] if design == "sorted" else X.round() if design == "discrete" else X
        w = rng.uniform(0.1, 5, n) if design == "weighted" else None
        alarms += bool(kinds(X, X.sum(axis=1) + rng.normal(size=n) / np.sqrt(1 if w is None else w), weights=w))
    assert alarms < 10


@pytest.mark.parametrize("seed", range(10))
def test_each_planted_fault_is_found(seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(300, 3)), rng.normal(size=300)
    line = X @ [2.0, -1.0, 0.2]
    assert "curvature" in kinds(X, line + 0.5 * X[:, 2] ** 2 + noise)
    assert "spread" in kinds(X, line + noise * np.exp(0.5 * X[:, 2]))
    assert "spread" in kinds(X, line + noise * np.abs(X[:, 1]))
    assert "autocorrelation" in kinds(X, line + noise + 0.6 * np.roll(noise, 1))
    assert "influence" in kinds(X, line + noise + 15 * (np.arange(300) == 40))
    assert "influence" in kinds(np.vstack([X, [12, 0, 0]]), np.append(line + noise, 15))
    assert "collinearity" in kinds(np.column_stack([X, X[:, 0] + 0.05 * rng.normal(size=300)]), line + noise)
    for code in (-999, 9999, -200):
        coded = X + 20
        coded[:6, 1] = code
        assert any(f"missing=[{code}]" in finding for finding in ds.fit(coded, line + noise).check(coded, line + noise))


def test_the_remedy_silences_its_finding():
    X, y = planted(500, 1, noise=0.0)
    y = y + np.random.default_rng(1).normal(size=500) * np.exp(0.3 * X[:, 0])
    assert "spread" in kinds(X, y) - kinds(X, y, se="hc3")


def test_powers_and_interactions_are_not_collinearity():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.uniform(50, 60, 200), "z": rng.uniform(50, 60, 200), "g": rng.choice(["a", "b"], 200)}
    )
    table["y"] = table.x + rng.normal(size=200)
    assert ds.fit("y ~ x + I(x^2) + z * g", table).check(table) == []


@needs_reference
def test_real_faults():
    day, co2 = REFERENCE / "tables" / "day.csv", REFERENCE / "tables" / "co2_mm_mlo.csv"
    fit = ds.fit("cnt ~ casual + registered", day)
    assert [finding.kind for finding in fit.check(day)] == ["perfect"]
    assert fit.table()["p_value"].null_count() == 3
    assert "perfect fit" in str(fit)
    found = ds.fit("average ~ `decimal date` + sdev + ndays", co2).check(co2)
    assert "autocorrelation" in {finding.kind for finding in found}
    assert {finding.split()[0] for finding in found if finding.kind == "missing_code"} == {"sdev", "ndays"}


def advice(formula, table, kind, **options):
    return " ".join(found for found in ds.fit(formula, table, **options).check(table) if found.kind == kind)


def test_no_log_is_advised_where_there_is_one_or_can_be_none():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 3, (2, 400))
    table = pd.DataFrame({"a": a, "b": b, "y": np.exp(a + b) + rng.normal(size=400) / 9})
    assert "log of the response" in advice("y ~ a + b", table, "curvature")
    assert advice("log(e) ~ a + b", table.assign(e=np.exp(table.y)), "curvature").endswith("or an interaction.")
    assert advice("y ~ a + b", table.assign(y=table.y - 50), "curvature").endswith("or an interaction.")
    assert advice("y ~ log(a)", table.assign(y=a**4), "curvature").endswith("add its square.")


@pytest.mark.parametrize("se", ["classical", "hac"])
def test_a_spurious_trend_calls_for_differences(se):
    walks = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)).cumsum(axis=0), columns=["x", "y"])
    found = advice("y ~ x", walks, "autocorrelation", se=se)
    assert "differences" in found
    assert "hac" not in found
    assert not advice("y ~ x", walks.diff(), "autocorrelation", se=se)
