"""A model file has no label of a categorical level whose rows were all dropped as fixed-effect singletons."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import downslope as ds

DATES = [pd.Timestamp(day) for day in ("2020-01-01", "2021-01-01", "1987-06-05")]


@pytest.mark.parametrize("labels", [["m", "n", "secret"], ["s", "t", "a secret"], [1, 2, 98765432], DATES], ids=str)
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + C(g) | firm", {}),
        ("y ~ x:C(g) | firm", {"l2": 0.1}),
        ("y ~ x + C(g) | firm", {"holdout": 0.1, "split": "last"}),
        ("y ~ 1 | firm | x ~ C(g)", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_level_of_singletons_is_not_saved(formula, options, labels):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"firm": np.arange(60) % 7, "g": labels[:2] * 30, "x": rng.normal(size=60)})
    table = table.assign(y=table.x + rng.normal(size=60))
    table.loc[0, ["firm", "g"]] = [99, labels[2]]
    fit = ds.fit(formula, table, **options)
    for predict_only in (True, False):
        fit.save(buffer := io.StringIO(), predict_only=predict_only)
        assert str(labels[2]).removesuffix(" 00:00:00") not in buffer.getvalue()
        loaded = ds.load(io.StringIO(buffer.getvalue()))
        assert_allclose(loaded.predict(table), fit.predict(table))
        assert_allclose(loaded.predict(table.iloc[1]), fit.predict(table)[1])
    assert_allclose(loaded.table()["estimate"], fit.table()["estimate"])
