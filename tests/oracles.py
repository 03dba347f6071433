"""Independent answers, and where the test data is."""

import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
PENGUINS = ROOT / "examples" / "penguins.csv"
LECTURE = ROOT / "examples" / "lecture.csv"
FLATS = FIXTURES / "messy" / "clean.csv"
FLATS_FORMULA = "price ~ area + rooms + district + sold"
REFERENCE = ROOT.parent / "shared" / "reference"
HARD = json.loads((FIXTURES / "hard" / "expected.json").read_text())
TEN_X = np.arange(1.0, 11.0)
TEN_Y = np.array([5, 10, 10, 15, 14, 15, 19, 18, 25, 23.0])

needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="../shared/reference (outside data) is absent")


def lecture():
    return np.loadtxt(LECTURE, delimiter=",", skiprows=1).T


def hard_case(name):
    table = np.genfromtxt(FIXTURES / "hard" / f"{name}.csv", delimiter=",", names=True)
    X = np.column_stack([table[column] for column in table.dtype.names if column.startswith("x")])
    options = {"l2": HARD[name].get("l2", 0.0), "weights": table["w"] if "w" in table.dtype.names else None}
    return X, table["y"], options


def nist(path):
    """X, y, whether there is an intercept, and the certified estimates and standard errors."""
    name, lines = path.stem, path.read_text().splitlines()
    certified = np.array([line.split()[1:] for line in lines[:60] if re.match(r"\s*B\d+\s", line)], dtype=float)
    data = np.loadtxt(lines[60:])
    intercept = not name.startswith("NoInt")
    X = data[:, 1:] if name == "Longley" else data[:, 1:] ** np.arange(1, len(certified) + 1 - intercept)
    return X, data[:, 0], intercept, certified


def planted(n, p, seed=0, targets=None, noise=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    shape = () if targets is None else (targets,)
    return X, X @ rng.normal(size=(p, *shape)) + 3 + noise * rng.normal(size=(n, *shape))


def rational_fit(X, y, weights=None, intercept=True, l2=0.0):
    """The exact solution for the float64 data, intercept first, by elimination in fractions."""
    rows = [[Fraction(1)] * intercept + [Fraction(float(v)) for v in (*x, t)] for x, t in zip(X, y)]
    w = [Fraction(1)] * len(rows) if weights is None else [Fraction(float(v)) for v in weights]
    size = len(rows[0]) - 1
    system = [[sum(k * r[i] * r[j] for k, r in zip(w, rows)) for j in range(size + 1)] for i in range(size)]
    for i in range(intercept, size):
        system[i][i] += Fraction(l2) * sum(w)
    return np.array([float(value) for value in eliminate(system)])


def rational_wide_ridge(X, y, l2):
    """The exact coefficients, from the system with an equation for each row."""
    X, y = (np.vectorize(Fraction)(a) for a in (X, y))
    X, y = X - X.sum(axis=0) / len(y), y - y.sum() / len(y)
    products = X @ X.T + np.diag([Fraction(l2) * len(y)] * len(y))
    return (X.T @ eliminate(np.column_stack([products, y]).tolist())).astype(float)


def eliminate(system):
    size = len(system)
    for i in range(size):
        system[i] = [value / system[i][i] for value in system[i]]
        for k in range(size):
            if k != i:
                system[k] = [a - system[k][i] * b for a, b in zip(system[k], system[i])]
    return [row[-1] for row in system]


def parameters(fit):
    return np.append(fit.intercept, fit.coef)


def plain_loop(X, Y, rate, epochs, batch=None, weights=None, l2=0.0, reduction="mean", intercept=True, seed=None):
    """The textbook rule, row by row. Returns coef (targets, columns), intercepts and losses."""
    n = len(X)
    w = np.ones(n) if weights is None else weights
    factor = w.sum() if reduction == "sum" else 1.0
    coef, bias = np.zeros((X.shape[1], Y.shape[1])), np.zeros(Y.shape[1])
    rng = np.random.default_rng(seed)

    def loss():
        return factor * ((w @ (X @ coef + bias - Y) ** 2).sum() / w.sum() + l2 * (coef**2).sum())

    losses = [loss()]
    for _ in range(epochs):
        order = np.arange(n) if seed is None else rng.permutation(n)
        for start in range(0, n, batch or n):
            rows = order[start : start + (batch or n)]
            errors = (X[rows] @ coef + bias - Y[rows]) * w[rows, None] * (2 * n / len(rows) / w.sum())
            coef = coef - rate * factor * (X[rows].T @ errors + 2 * l2 * coef)
            bias = bias - rate * factor * errors.sum(axis=0) * intercept
        losses.append(loss())
    return coef.T, bias, np.array(losses)


def assert_close(actual, expected, rtol=1e-10, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, dtype=float), np.asarray(expected, dtype=float), rtol, atol)


def r_answers(*topics):
    """What R gives for some calls, or one case that is skipped."""
    if not REFERENCE.is_dir():
        return [pytest.param(None, marks=needs_reference)]
    answers = json.loads((REFERENCE / "models" / "answers.json").read_text())
    return [pytest.param(answer, id=answer["call"]) for answer in answers if answer["topic"] in topics]


def assert_like_r(answer, as_table=lambda path: path):
    import downslope as ds

    found = eval(answer["call"], {"ds": ds, "data": as_table(REFERENCE / "models" / answer["table"])})
    for name, expected in answer["expected"].items():
        # R's Tukey p-values are good to 1e-8, and no further in the tail.
        slack = 1e-9 if name == "p_value" and "pairs" in answer["call"] else 0.0
        assert_close(found[name] if hasattr(found, "columns") else getattr(found, name), expected, 1e-7, slack)
