"""`explore`: the data of a page on which to drag a line and play descent. Every run is computed here."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from downslope.choosing import require_plain
from downslope.descent.gauge import Gauge
from downslope.descent.lines import solve_by_descent
from downslope.descent.objective import Objective
from downslope.descent.rules import Rule
from downslope.descent.settings import Descent
from downslope.design.dataset import Dataset
from downslope.errors import DataError, DivergenceError
from downslope.estimators.by_descent import course_of
from downslope.estimators.estimator import Problem
from downslope.fitting import dataset_for
from downslope.linalg.exact import Solution
from downslope.linalg.matrices import as_ndarray
from downslope.output import PathLike, atomic
from downslope.plot.sample import sample_of
from downslope.plot.templates import rendered
from downslope.results.predictor import Predictor
from downslope.spec import Spec
from downslope.text import listed, printable

EPOCHS = 150
MOST_POINTS = 400  # each has a square to redraw as the line moves
MOMENTUM = 0.9
SHARES = (0.003, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.95, 1.05, 1.5, 2.1)  # of the rate at which plain steps diverge
ADAM_SHARES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # of the distance that the farther parameter has to go
LARGEST = 1e100  # of a value and of its inverse, for the page to square it


def explore(X_or_formula: Any, y_or_data: Any = None, path: PathLike = "explore.html") -> Path:
    """Write one HTML file on which to drag a line, and to play descent by three rules at many rates.

    It takes one predictor and one target: `explore(x, y)` or `explore("price ~ area", table)`. The page needs no
    network. It holds the points that it shows, 600 at most; its sums are over all the rows.
    """
    require_plain(X_or_formula, "explore")
    data = dataset_for(Spec(), X_or_formula, y_or_data)
    encoding = data.encoding
    if len(encoding.names) != 1 or len(encoding.targets) != 1 or not encoding.allows_intercept:
        raise DataError(
            "explore draws a line with one slope and an intercept, as in 'y ~ x', but here the columns are "
            f"{listed(encoding.names) or 'none'} and the targets {listed(encoding.targets)}"
            f"{'' if encoding.allows_intercept else ', without an intercept'}. Give one of each."
        )
    with atomic(path, data.provenance.paths) as draft:
        content = _content(data)
        page = rendered("explore.html", title=f"{content['yName']} against {content['xName']}", content=content)
        draft.write_text(page, encoding="utf-8")
    return Path(path)


def _content(data: Dataset) -> dict[str, Any]:
    objective, gauge, optimum = course_of(Problem(data.rows, intercept=True), 0.0, "mean")
    factor, x_name = optimum.system.factor, printable(data.encoding.names[0])
    if not optimum.system.kept.all():
        raise DataError(f"{x_name} has the same value in every row, so there is no slope to explore.")
    if not all(size == 0 or 1 / LARGEST < size < LARGEST for size in (*optimum.system.scale, *optimum.spread)):
        raise DataError("The values are too large or too small to square on a page. Change their unit.")
    plain_limit = Rule().rate_limit(objective.curvature_range[1])
    way = max(abs(optimum.line.coef[0, 0]), abs(optimum.line.intercept[0])) or 1.0
    rates = [_round(share * plain_limit) for share in SHARES]
    rules: list[tuple[str, dict[str, Any], list[float]]] = [
        ("Plain", {}, rates),
        ("Momentum", {"momentum": MOMENTUM}, rates),
        ("Adam", {"optimizer": "adam"}, [_round(share * way) for share in ADAM_SHARES]),
    ]
    return {
        "xName": x_name,
        "yName": printable(data.encoding.targets[0]),
        "n": factor.mass.n,
        "dropped": data.provenance.n_dropped,
        "points": _points(data, optimum),
        # The mean squared error is least + (spread * slope's error)^2 + (error at the mean of x)^2.
        "best": [optimum.line.coef[0, 0], optimum.line.intercept[0]],
        "least": gauge.least_loss(),
        "xMean": objective.x_centre[0],
        "xSpread": optimum.system.scale[0],
        "rules": [
            {"name": name, "runs": [_run(objective, gauge, rate, rule) for rate in own]} for name, rule, own in rules
        ],
    }


def _round(rate: float) -> float:
    return float(f"{rate:.2g}")


def _points(data: Dataset, optimum: Solution) -> list[list[float]]:
    predictor = Predictor(data.encoding, optimum.line)
    sample = sample_of(predictor, data.rows, 0, lambda block: {"x": as_ndarray(block.x)[:, 0]}, MOST_POINTS)
    return np.column_stack([sample.values["x"], sample.values["actual"]]).tolist()


def _run(objective: Objective, gauge: Gauge, rate: float, rule: dict[str, Any]) -> dict[str, Any]:
    options = {"learning_rate": rate, "epochs": EPOCHS, **rule}
    _, history, _, failure = solve_by_descent(objective, gauge, Descent(**options))
    assert history.coef is not None and history.intercept is not None
    epochs = np.column_stack([history.coef[:, 0], history.intercept, history.loss])
    return {
        "rate": rate,
        "call": f"ds.Descent({', '.join(f'{name}={value!r}' for name, value in options.items())})",
        "ending": "diverged"
        if isinstance(failure, DivergenceError)
        else "converged"
        if history.converged
        else "stopped",
        "epochs": [epoch for epoch in epochs.tolist() if all(map(math.isfinite, epoch))],
    }
