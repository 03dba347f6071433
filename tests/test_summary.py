import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import PENGUINS, assert_close, planted
from rich.cells import cell_len

import downslope as ds


def test_layout():
    assert str(ds.fit("log(body_mass_g) ~ flipper_length_mm + species", PENGUINS)) == LAYOUT.strip()


@given(
    st.integers(0, 10**6),
    st.text(min_size=1, max_size=120),
    st.sampled_from([{}, {"l2": 1.0}, {"se": "hc3", "holdout": 0.2}]),
)
def test_any_scale_and_name_fits_80_columns(seed, name, options):
    rng = np.random.default_rng(seed)
    X, y = planted(30, 3, seed, noise=10.0 ** rng.integers(-12, 2))
    X = pd.DataFrame(X * 10.0 ** rng.integers(-30, 30, 3), columns=[f"a{name}", "b", "c"])
    fit = ds.fit(X, y * 10.0 ** rng.integers(-9, 12), **options)
    lines = str(fit).split("\n")
    assert max(map(cell_len, lines)) <= 80
    assert_close(float(next(line for line in lines if line.startswith("b ")).split()[1]), fit.coef[1], 2e-2)


@pytest.mark.parametrize("levels", [3, 40])
def test_long_categories_are_cut_short(levels):
    table = pd.DataFrame({"g": [f"<i>{k % levels}" for k in range(200)], "y": np.cos(np.arange(200))})
    fit = ds.fit("y ~ g", table)
    assert ("33 more" in str(fit)) == (levels == 40)
    assert "&lt;i&gt;1" in fit._repr_html_()
    assert "<i>" not in fit._repr_html_()


LAYOUT = """
log(body_mass_g), least squares                                     penguins.csv
342 rows used, 2 dropped; 4 parameters; classical errors, 338 df

                        estimate    std err      t       p          95% interval
Intercept              6.3903     0.1428     44.74  <1e-15   6.109      6.671
flipper_length_mm      0.0095730  0.0007509  12.75  <1e-15   0.008096   0.011050
species vs Adelie (151 rows)                         F(2, 338) = 14.6, p = 8e-07
  Chinstrap           -0.0451153  0.0141155  -3.20   0.002  -0.072881  -0.017350
  Gentoo               0.0579702  0.0232926   2.49   0.013   0.012153   0.103787

R2 0.764 (adj 0.761)   sigma 0.09182 (log scale)   F(3, 338) = 364, p < 1e-15
AIC -656.8   BIC -637.6

! 2 rows dropped for missing values, in flipper_length_mm (2), body_mass_g (2).
"""
