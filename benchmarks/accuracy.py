"""Certified digits on NIST's linear least squares sets: `python -m benchmarks.accuracy FOLDER [--write]`."""

import sys
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import torch
from sklearn.linear_model import LinearRegression

import downslope as ds
from benchmarks.page import write_table
from tests.oracles import nist

SOLVERS = {
    "downslope": None,
    "downslope, `Descent()`": ds.Descent(),
    "downslope, `Descent(batch_size=4)`": ds.Descent(batch_size=4),
    "downslope, `Descent(tol=1e-16)`": ds.Descent(tol=1e-16),
}


def estimates(X, y, intercept):
    design = sm.add_constant(X) if intercept else X
    scikit = LinearRegression(fit_intercept=intercept).fit(X, y)
    ours = {name: ds.fit(X, y, intercept=intercept, solver=solver) for name, solver in SOLVERS.items()}
    return {name: fit.table()["estimate"].to_numpy() for name, fit in ours.items()} | {
        "PyTorch": torch.linalg.lstsq(torch.tensor(design), torch.tensor(y)[:, None]).solution.numpy()[:, 0],
        "statsmodels": sm.OLS(y, design).fit().params,
        "scikit-learn": np.append(scikit.intercept_, scikit.coef_)[not intercept :],
    }


warnings.simplefilter("ignore")
digits = {}
for path in sorted(Path(sys.argv[1]).glob("*.dat")):
    X, y, intercept, certified = nist(path)
    for library, values in estimates(X, y, intercept).items():
        worst = np.abs(values / certified[:, 0] - 1).max()
        digits.setdefault(library, []).append(-np.log10(np.clip(worst, 1e-15, 1)))
lines = ["| Library | Mean | Worst set |", "|---|--:|--:|"]
lines += [f"| {library} | {np.mean(found):.1f} | {abs(min(found)):.1f} |" for library, found in digits.items()]
print(*lines, sep="\n")
if "--write" in sys.argv:
    write_table("accuracy", lines)
