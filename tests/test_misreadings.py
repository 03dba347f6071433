"""Formulas and settings that could be taken in another way than they are meant."""

import numpy as np
import pandas as pd
import pytest

import downslope as ds
from downslope.torch import minimize


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    columns = {name: random.normal(size=120) for name in ("x", "z", "y", "y2")}
    return pd.DataFrame(columns).assign(
        b=random.random(120) > 0.7, g=list("abc") * 40, t=pd.date_range("2024-01-01", periods=120, freq="3D")
    )


def gap(y, marked):
    return y[marked].mean() - y[~marked].mean()


@pytest.mark.parametrize("term", ["I(~x > 0 | b)", "I(~g == 'a')", "I(b & ~x + 1 > 0)"])
def test_a_tilde_before_a_comparison_needs_brackets(table, term):
    with pytest.raises(ds.FormulaError, match="Add brackets"):
        ds.fit(f"y ~ {term}", table)


@pytest.mark.parametrize("term", ["I(~(x > 0) | b)", "I(!x > 0 | b)"])
def test_a_negated_comparison(table, term):
    assert ds.fit(f"y ~ {term}", table).coef[0] == pytest.approx(gap(table.y, (table.x <= 0) | table.b))


def test_a_season_is_not_left_out_of_a_slope(table):
    fit = ds.fit("y ~ t + sin(2 * pi * dayofyear(t) / 365) + x", table)
    with pytest.raises(ds.DataError, match="t has no slope: dayofyear"):
        fit.slopes("t", table)
    assert fit.slopes("x", table)["estimate"][0] == pytest.approx(fit.coef[2])


def test_a_zoned_date_equals_its_local_spelling(table):
    table["t"] = pd.date_range("2024-03-01", periods=120, freq="h", tz="Europe/Berlin")
    assert ds.fit("y ~ I(t == '2024-03-02')", table).coef[0] == pytest.approx(gap(table.y, table.index == 24))


@pytest.mark.parametrize("date", ["2024-10-11", "11/10/2024"])
def test_a_date_without_quotes_is_not_arithmetic(table, date):
    with pytest.raises(ds.FormulaError, match="date in quotes"):
        ds.fit(f"y ~ I(t > {date})", table)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_on_an_edge_is_on_it_in_either_precision(table, dtype):
    table["x"] = np.array([0.1, 0.2, 0.3] * 40, dtype)
    assert ds.fit("y ~ cut(x, [0, 0.1, 0.2, 0.4])", table).coef == pytest.approx(ds.fit("y ~ g", table).coef)
    for term in ("I(x <= 0.1)", "I(x == 0.1)", "I(0.2 > x)"):
        assert ds.fit(f"y ~ {term}", table).coef[0] == pytest.approx(gap(table.y, table.g == "a"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "Int64"])
def test_whole_numbers_are_compared_with_a_fraction(table, dtype):
    fit = ds.fit("y ~ I(b > 0.99999999)", table.astype({"b": dtype}))
    assert fit.coef[0] == pytest.approx(gap(table.y, table.b))


def test_a_start_is_matched_by_its_targets_names(table):
    solver = ds.Descent(learning_rate=0.01, epochs=1, start=ds.fit("y2 + y ~ x", table))
    assert ds.fit("y + y2 ~ x", table, solver=solver).coef == pytest.approx(ds.fit("y + y2 ~ x", table).coef)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, 4)", "ns(x, 3)"])
def test_a_start_must_have_learnt_the_same_basis(table, term):
    def from_fit_of(rows):
        start = ds.fit(f"y ~ {term}", rows)
        return ds.fit(f"y ~ {term}", table, solver=ds.Descent(learning_rate=0.01, epochs=1, start=start))

    assert from_fit_of(table[::-1]).coef == pytest.approx(ds.fit(f"y ~ {term}", table).coef)
    with pytest.raises(ds.DataError, match="from other rows"):
        from_fit_of(table[table.x < 0])


@pytest.mark.parametrize("start", [1.0, 2.5])
@pytest.mark.parametrize("f", [lambda a, b: a**3 + b**2, lambda a, b: a**3 + 1 + (b - 1) ** 2])
def test_a_shelf_is_no_minimum(f, start):
    with pytest.raises((ds.DivergenceError, ds.ConvergenceError)):
        minimize(f, {"a": start, "b": 0.0})


def test_a_binned_predictor_is_held_in_the_middle(table):
    figure = ds.plot.line(ds.fit("y ~ x + cut(z, [-9, 0, 9])", table), table, x="x")
    texts = [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]
    assert any(f"z = {np.sort(table.z)[60]:.4g}" in text for text in texts)


def test_true_may_be_typed_as_a_word(table):
    fit = ds.fit("y ~ g + b", table)
    assert fit.means("g", table, at={"b": "true"}).equals(fit.means("g", table, at={"b": 1}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ds.Descent(callback=lambda epoch: True), "callback must be"),
        (lambda _: ds.Descent(learning_rate=0.1, schedule=lambda epoch, count: 1), "schedule must be"),
        (lambda _: minimize(lambda a: a**2, {"b": 0.0}), "f must take the parameters b"),
        (lambda _: minimize(lambda a: np.exp(a) + a * a, {"a": 0.0}), "torch.exp"),
        (lambda table: ds.plot.residuals(ds.fit("y ~ x", table), table, against=table.z), "name of a column"),
    ],
)
def test_a_wrong_kind_of_argument_is_named(table, call, message):
    with pytest.raises(ds.DataError, match=message):
        call(table)


def test_runs_on_other_targets_share_no_surface(table):
    runs = {target: ds.fit(f"{target} ~ x", table, solver=ds.Descent()) for target in ("y", "y2")}
    with pytest.raises(ds.DataError, match="same targets"):
        ds.plot.surface(runs)


@pytest.mark.parametrize(
    "term", ["I((~b) > 0)", "I((~b) * x > 0)", "I((b & x > 0) == 0)", "I(z < (b | x > 0))", "I(((b & x > 0) == 0) & b)"]
)
def test_brackets_in_a_condition_survive_saving(table, term, tmp_path):
    fit = ds.fit(f"y ~ {term}", table)
    fit.save(tmp_path / "model.json")
    assert ds.load(tmp_path / "model.json").predict(table) == pytest.approx(fit.predict(table))
