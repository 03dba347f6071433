"""Absorbed effects and instruments through every door, and what is refused with them."""

import json
import pickle
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close
from panel_problems import by_hand, panel, without_singles

import downslope as ds

TABLE = panel(0, 2500, 500).assign(g=lambda t: np.where(t.z > 0, "up", "down"))
FORMULAS = ["y ~ x + g | worker + firm^year", "y ~ x | price ~ cost + g", "y + z ~ x | worker + year | price ~ cost"]
LABELS = {
    "text": lambda codes: "w" + codes.astype(str),
    "NA": lambda codes: codes.astype(str).replace("0", "NA"),
    "category": lambda codes: ("w" + codes.astype(str)).astype("category"),
    "floats": lambda codes: codes * 1.0,
    "fractions": lambda codes: codes / 8,
    "negative": lambda codes: codes - 300,
    "far apart": lambda codes: codes * 10**15 - 2**62,
    "unsigned": lambda codes: codes.astype(np.uint64) + np.uint64(2**63),
    "dates": lambda codes: pd.Timestamp("2020-01-01") + pd.to_timedelta(codes * 12, "h"),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot (be )?estimate")


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_door_gives_one_answer(formula, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 20_000)
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    table, options = (
        TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.003),
        {"weights": "w", "cluster": ["state", "firm"]},
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    expected, lazy = ds.fit(formula, table, **options), dd.from_pandas(table, 4)
    expected.save(tmp_path / "model.json")
    doors = [tmp_path / "t.csv", tmp_path / "t.parquet", pl.from_pandas(table).lazy(), lazy, lazy.shuffle("year")]
    fits = [ds.fit(formula, data, **options) for data in doors]
    for fit in [*fits, pickle.loads(pickle.dumps(expected)), loaded := ds.load(tmp_path / "model.json")]:
        assert (fit.n, fit.n_dropped, fit.df_resid) == (expected.n, 2500 - expected.n, expected.df_resid)
        assert_close(
            [fit.coef, fit.std_errors[..., -len(fit.names) :]],
            [expected.coef, expected.std_errors[..., -len(fit.names) :]],
            1e-9,
        )
    known = table.dropna()
    known.to_csv(tmp_path / "new.csv", index=False)
    for fit, new in ((loaded, tmp_path / "new.csv"), (fits[0], known), (fits[3], dd.from_pandas(known, 2))):
        assert_close(fit.predict(new), expected.predict(known), 1e-8)
    assert str(loaded) == str(expected)
    for name in ["effects"] * ("worker" in formula) + ["instrument_tests"] * ("cost" in formula):
        assert getattr(loaded, name)().equals(getattr(expected, name)())


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("factors", ["worker + firm", "worker:g"])
def test_labels_of_any_kind(kind, factors, tmp_path):
    table, formula = TABLE.assign(worker=LABELS[kind](TABLE.worker)), f"y ~ x | {factors}"
    expected, fit = (ds.fit(formula, data, cluster="worker") for data in (TABLE, table))
    fit.save(tmp_path / "model.json")
    assert_close(fit.table()[:, 1:3], expected.table()[:, 1:3])
    assert_close(ds.load(tmp_path / "model.json").predict(table[::7]), expected.predict(TABLE[::7]), 1e-9)
    with pytest.raises(ds.DataError, match="never saw"):
        fit.predict(TABLE.assign(worker=LABELS[kind](TABLE.worker + 777)))


@pytest.mark.parametrize("typed", ["UP", "up.", "\uff55p"])
@pytest.mark.parametrize("factor", ["g", "year^g"])
def test_a_mistyped_level_is_named(typed, factor):
    table = TABLE.assign(g=TABLE.g.where(TABLE.index != 7, typed))
    with pytest.raises(ds.DataError, match=r"Row 7, column 'g'.*C\(g\) keeps them apart"):
        ds.fit(f"y ~ x | {factor}", table)
    assert ds.fit("y ~ x | C(g)", table).n_dropped == 1
    assert ds.fit("y ~ x | lower(g)", table).n_dropped == (typed != "UP")


def test_a_fraction_is_not_a_whole_level():
    with pytest.raises(ds.DataError, match="level '1.5'"):
        ds.fit("y ~ x | firm", TABLE).predict({"x": [0, 0], "firm": [1.0, 1.5]})


def test_many_levels_of_text():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"k": rng.integers(0, 30_000, 100_000), "x": rng.normal(size=100_000)})
    table["y"], table["name"] = table.x + table.k % 7 + rng.normal(size=100_000), "n" + table.k.astype(str)
    left = table[["x", "y"]] - table.groupby("k")[["x", "y"]].transform("mean")
    assert_close(ds.fit("y ~ x | name", table).coef, left.x @ left.y / (left.x @ left.x))
    with pytest.raises(ds.FormulaError, match=r"Absorb it, as in y ~ x \| name"):
        ds.fit("y ~ x + name", table)


def test_computed_factors_and_the_dot():
    table = TABLE[["y", "x", "z", "firm", "year"]].assign(day=lambda t: pd.to_datetime(t.year.astype(str)))
    expected = ds.fit("y ~ x + z | firm + year", table).table()
    for formula in ("y ~ . - year | C(firm) + year(day)", "y ~ 0 + x + z | firm + day + firm"):
        assert_close(ds.fit(formula, table).table()[:, 1:3], expected[:, 1:3])
    assert_close(*(ds.fit(f, table).coef[0] for f in ("y ~ x | cut(z, [-99, 0, 99])", "y ~ x + I(z > 0)")))
    assert ds.fit("y ~ . | x ~ z", table[["y", "x", "z", "firm"]]).names == ["firm", "x"]


@pytest.mark.parametrize("formula", [FORMULAS[0], FORMULAS[1]])
def test_held_out_rows_teach_no_effects(formula):
    fit, alone = ds.fit(formula, TABLE, holdout=0.2, split="last"), ds.fit(formula, TABLE[:2000])
    held = TABLE[2000:][TABLE.worker[2000:].isin(TABLE.worker[:2000]) | ("worker" not in formula)]
    assert_close([*fit.coef, fit.holdout.mse], [*alone.coef, alone.evaluate(held).mse], 1e-9)
    assert fit.holdout.n + fit.holdout.skipped == 500
    assert ds.cross_validate(formula, TABLE)["r2"].min() > 0


def test_questions_agree_with_dummies():
    table = without_singles(TABLE, ["worker"])
    fit, full = (ds.fit(f"y ~ x * g + I(x^2) {part}", table) for part in ("| worker", "+ C(worker)"))
    for ask in (lambda f: f.slopes("x", table), lambda f: f.pairs("g", table), lambda f: f.test("x = g[T.up]").table()):
        assert_close(*(ask(own).select("estimate", "std_error", "p_value") for own in (fit, full)), 1e-8)
    assert_close(
        ds.fit("y ~ x * g + I(x^2) | worker", TABLE).slopes("x", TABLE)["estimate"], fit.slopes("x", table)["estimate"]
    )
    assert_close(
        ds.anova(fit)["f_statistic"], ds.anova(full).filter(pl.col("term") != "C(worker)")["f_statistic"], 1e-8
    )


def test_the_table_has_a_row_for_each_factor():
    formulas = ("y ~ x", "y ~ x | worker", "y ~ x | firm^year + worker | price ~ cost")
    rows = [line.split() for line in str(ds.table([ds.fit(f, TABLE, cluster="state") for f in formulas])).splitlines()]
    assert ["worker", "effects", "no", "yes", "yes"] in rows and ["firm^year", "effects", "no", "no", "yes"] in rows
    assert ["Instrumented", "price"] in rows and any(row[:2] == ["Within", "R2"] for row in rows)


@pytest.mark.parametrize("treated", [int, bool])
def test_an_event_study(treated):
    rng, periods = np.random.default_rng(0), np.arange(-4, 4)
    table = pd.DataFrame({"unit": np.arange(60).repeat(8), "period": np.tile(periods, 60), "x": rng.normal(size=480)})
    table["treated"] = (table.unit % 2).astype(treated)
    table["y"] = table.treated * np.maximum(table.period + 1, 0) + table.unit / 9 + rng.normal(size=480)
    columns = {f"p{k}": table.treated * (table.period == k) for k in periods if k != -1}
    expected = by_hand(table.assign(**columns), ["x", *columns], ["unit", "period"], cluster="unit")
    fit = ds.fit("y ~ x + treated:C(period, ref=-1) | unit + period", table, cluster="unit")
    assert_close(fit.table().drop_nulls()[:, 1:3], np.column_stack([expected["coef"], expected["errors"]]), 1e-9)
    assert "reference" in str(fit) and "liased" not in str(fit)
    assert_close(fit.test("`treated:C(period, ref=-1)[2]` = 0").p_value, fit.table()[7, "p_value"])
    assert "reference" in str(ds.table(fit))
    ax = ds.plot.coefficients(fit).axes[0]
    assert_close(ax.lines[-1].get_xydata(), np.column_stack([periods, np.insert(expected["coef"][1:], 3, 0)]))
    assert ax.get_xlabel() == "period"
    assert ds.plot.coefficients(fit, terms="x").axes[0].get_ylabel() == "term"


def test_an_event_study_that_is_known_only_up_to_a_trend():
    unit, period = np.arange(60).repeat(10), np.tile(np.arange(10), 60)
    table = pd.DataFrame({"unit": unit, "period": period, "since": period - 3 - unit % 4, "y": np.cos(np.arange(600))})
    formula = "y ~ C(since, ref=-1) | unit + period"
    assert any("off by a trend" in note for note in ds.fit(formula, table).notes)
    assert ds.fit(formula, table.assign(since=table.since.where(unit % 5 > 0, -1))).notes == []


def test_whole_levels_are_not_held_out():
    for call in (partial(ds.fit, holdout=0.2), ds.cross_validate):
        with pytest.raises(ds.DataError, match="effect for its worker"):
            call("y ~ x | worker", TABLE, cluster="worker")
        call("y ~ x | worker", TABLE, cluster="worker", split="last")


@pytest.mark.parametrize("formula", [*FORMULAS, "y ~ 1 | worker"])
def test_pictures_and_the_report(formula, tmp_path):
    fit = ds.fit(formula, TABLE, cluster="state")
    assert "The fit" in ds.report(fit, TABLE, path=tmp_path / "report.html").read_text()
    drawn = np.vstack(
        [points.get_offsets() for points in ds.plot.residuals(fit, TABLE, against="row").axes[0].collections]
    )
    assert_close(drawn[:, 1], fit.residuals(TABLE).reshape(2500, -1)[drawn[:, 0].astype(int), 0])
    fit.save(tmp_path / "model.json")
    assert str(ds.load(tmp_path / "model.json")) == str(fit)


def test_a_line_is_drawn_at_the_average_effect():
    table = without_singles(TABLE, ["worker"])
    fit = ds.fit("y ~ x | worker", table)
    x, y = ds.plot.line(fit, table).axes[0].lines[0].get_xydata().T
    assert_close(y, table.y.mean() + fit.coef[0] * (x - table.x.mean()))


def test_the_shell(shell, tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    formula = "y ~ x | worker + year | price ~ cost + tax"
    fit = ds.fit(formula, TABLE, cluster=["worker", "firm"])
    for flags in (["--cluster", "worker,firm"], ["--cluster", "worker", "--cluster", "firm"]):
        printed = json.loads(shell("fit", "t.csv", formula, *flags, "--json", "--effects", "--save", "m.json"))
        assert_close([term["std_error"] for term in printed["terms"]], fit.std_errors)
    assert_close([row["effect"] for row in printed["effects"]], fit.effects()["effect"], 1e-8)
    assert_close(
        [printed["within_r2"], printed["instrument_tests"][2]["statistic"]],
        [fit.within_r2, fit.instrument_tests()[2, 1]],
    )
    shell("predict", "m.json", "t.csv", "-o", "out.csv")
    assert_close(pd.read_csv(tmp_path / "out.csv").prediction, fit.predict(TABLE), 1e-8)
    assert "Wu-Hausman" in shell("fit", "t.csv", formula)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(
    "options", [{"l1": 1}, {"l2": "auto"}, {"bounds": (0, 1)}, {"se": "hc3"}, {"solver": ds.Descent()}], ids=str
)
def test_other_options_are_refused_by_name(formula, options):
    with pytest.raises(ds.DataError, match=f"{next(iter(options))}.* cannot be used here"):
        ds.fit(formula, "no such file.csv", **options)


def test_what_such_a_fit_lacks_is_named(tmp_path):
    fit, plain = ds.fit(FORMULAS[0], TABLE), ds.fit("y ~ x", TABLE)
    for call in (
        *(lambda f=f: f(TABLE) for f in (fit.interval, fit.influence, fit.check, fit.with_rows)),
        lambda: fit.means("g", TABLE),
        lambda: ds.anova(plain, fit),
        lambda: ds.plot.diagnostics(fit, TABLE),
        lambda: ds.plot.surface(fit, TABLE),
        lambda: ds.fit("y ~ x + g", TABLE, solver=ds.Descent(start=fit)),
        lambda: ds.path(FORMULAS[0], TABLE),
        lambda: ds.explore("y ~ x | firm", TABLE, path=tmp_path / "page.html"),
        plain.effects,
    ):
        with pytest.raises(ds.DataError, match="bsorbed effects"):
            call()
    with pytest.raises(ds.DataError, match="no instruments"):
        fit.instrument_tests()


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x |", "A term is missing"),
        ("y ~ x | firm | year", r"firm \+ year"),
        ("y ~ x | price ~ cost | firm", r"y ~ x \| firm \| price ~ cost"),
        ("y ~ x | firm | (price ~ cost)", r"y ~ x \| firm \| price ~ cost"),
        ("y ~ x + (1 | firm)", "Write absorbed factors"),
        ("y ~ x | firm[z]", "slope by level"),
        ("y ~ x | firm * year", "state\\^year"),
        ("y ~ x | poly(z, 2)", "join factors"),
        ("y ~ x | frim", "frim"),
        ("y ~ x | y", "both sides"),
        ("y ~ x + price | price ~ cost", "price is in two parts"),
        ("y ~ x | price ~ cost + x", "x is in two parts"),
        ("y ~ x | price ~ .", "without a dot"),
    ],
)
def test_mistakes_in_the_formula(formula, words):
    with pytest.raises(ds.FormulaError, match=words):
        ds.fit(formula, TABLE)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file["effects"]["rows"].pop(),
        lambda file: file["effects"]["values"][0].pop(),
        lambda file: file.update(effects=None),
        lambda file: file["encoding"]["absorbed"].pop(),
        lambda file: file["encoding"]["absorbed"][0]["labels"][0].__setitem__(0, "text"),
        lambda file: file["encoding"]["absorbed"][0]["labels"][0].__setitem__(0, 1),
        lambda file: file["dependences"].update(by_level=None),
        lambda file: file["encoding"].update(instrumented=5),
        lambda file: file["instrument_tests"]["df"].pop(),
    ],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    ds.fit(FORMULAS[2], TABLE).save(path := tmp_path / "model.json")
    damage(file := json.loads(path.read_text()))
    path.write_text(json.dumps(file))
    with pytest.raises(ds.DataError, match="damaged"):
        ds.load(path)
