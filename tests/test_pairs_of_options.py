"""Every pair of options gives one answer through each door, or is refused by name."""

import itertools
import re

import dask.dataframe as dd
import numpy as np
import pytest
from oracles import assert_close
from panel_problems import panel

import downslope as ds

TABLE = panel(0, 400, 20)
OPTIONS = [
    *({"l1": l1} for l1 in (0.1, "1se")),
    *({"l2": l2} for l2 in (ds.Scaled(0.1), "auto")),
    *({"loss": loss} for loss in ("huber", ds.Quantile(0.7))),
    *({"se": se} for se in ("hc1", "hc3", "hac")),
    *({"cluster": cluster} for cluster in ("state", ["state", "year"])),
    *({"parts": parts} for parts in ("| worker + firm", "| price ~ cost", "| firm | price ~ cost")),
    {"exempt": ["x"]},
    {"bounds": (0, None)},
    {"weights": "w"},
    {"intercept": False},
    {"holdout": 0.2},
    {"solver": ds.Descent()},
]
PAIRS = [first | second for first, second in itertools.combinations(OPTIONS, 2) if first.keys() != second.keys()]


def numbers(fit):
    return [fit.n, *fit.table()[:, 1:3].fill_null(0).to_numpy().ravel(), fit.holdout.mse if fit.holdout else 0]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: str(pair)[:70])
def test_right_or_refused(pair, tmp_path):
    formula, options = f"y ~ x + z {pair.get('parts', '')}", {name: pair[name] for name in pair if name != "parts"}
    try:
        expected = ds.fit(formula, TABLE, **options)
    except ds.DataError as error:
        assert any(re.search(rf"\b{name}\b", str(error)) for name in options)
        return
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    expected.save(tmp_path / "model.json")
    fits = [ds.fit(formula, data, **options) for data in (tmp_path / "t.csv", dd.from_pandas(TABLE, 2))]
    if "parts" not in pair:
        by_value = {name: TABLE[options[name]] for name in ("weights", "cluster") if name in options}
        fits.append(ds.fit(TABLE[["x", "z"]], TABLE.y, **options | by_value))
    for fit in [*fits, loaded := ds.load(tmp_path / "model.json")]:
        assert_close(numbers(fit), numbers(expected), 1e-7)
    assert str(loaded) == str(expected)
    assert np.isfinite(loaded.predict(TABLE)).all()
    if not pair.keys() & {"holdout", "cluster"}:  # what it reports is true of its own residuals
        errors = np.average(expected.residuals(TABLE) ** 2, weights=TABLE.w if "weights" in pair else None)
        assert_close(expected.evaluate(TABLE, weights=pair.get("weights")).mse, errors)
        assert "loss" in pair or expected.rmse**2 == pytest.approx(errors)
