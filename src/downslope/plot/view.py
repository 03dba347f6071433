"""The data of a line plot: points, a curve and its bands along one predictor. Nothing here draws."""

import datetime
from functools import partial

import numpy as np
from msgspec import field
from msgspec.structs import replace

from downslope.design.sweeps import Sweep
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block, Rows
from downslope.plot.sample import MOST_POINTS, Pick, Sample, sample_of
from downslope.results.fit import Fit, fitted_of
from downslope.results.fitted import Fitted
from downslope.results.intervals import Bands
from downslope.results.model import Model, predictor_of
from downslope.structs import Frozen
from downslope.tables.names import find_columns
from downslope.text import counted, listed

GRID_POINTS = 200
MOST_LINES = 7  # there are so many colours


class View(Frozen):
    sample: Sample
    x: Array
    y: Array
    on_line: Array  # the curve's height at each point
    grid: Array
    curve: Array
    x_label: str
    y_label: str
    kind: str = "number"  # or "date" (x counts days), "category" (x counts levels) or "predicted"
    levels: list[str] = field(default_factory=list)
    bands: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    held: str = ""  # what the other predictors are held at
    grid_rows: Rows | None = None


def view_of(
    model: Model,
    rows: Rows,
    x: Pick,
    target: int,
    level: float | None = None,
    most: int = MOST_POINTS,
) -> View:
    return _with_a_line([points_of(model, rows, x, target, level, most)])[0]


def _with_a_line(views: list[View]) -> list[View]:
    if all(np.isnan(view.curve).all() for view in views):
        raise DataError(
            f"The fit cannot estimate a line along {views[0].x_label} with the other predictors held fixed, since they "
            "depend on each other. Leave out x, to draw actual against predicted."
        )
    return views


def points_of(
    model: Model, rows: Rows, x: Pick, target: int, level: float | None = None, most: int = MOST_POINTS
) -> View:
    predictor = predictor_of(model, "A plot")
    encoding, names = predictor.encoding, predictor.encoding.predictors()
    if x is None and len(names) != 1:
        return _actual_against_predicted(sample_of(predictor, rows, target, most=most), encoding.targets[target])
    position = position_of(x, names)
    keys = partial(_along, encoding.sweep(position)) if len(names) > 1 else None
    return view_along(model, sample_of(predictor, rows, target, keys, most), position, target, level)


def view_along(
    model: Model,
    sample: Sample,
    position: int,
    target: int,
    level: float | None,
    typical: dict[str, object] | None = None,
) -> View:
    """With several predictors, each point is moved to where it would be if the others were typical."""
    predictor = predictor_of(model, "A plot")
    encoding, sweep = predictor.encoding, predictor.encoding.sweep(position)
    sample = sample.complete()
    along, typical = sweep.along(sample.inputs), typical or _typical(sweep, sample)
    grid = np.arange(float(len(sweep.levels))) if sweep.levels else np.linspace(along.min(), along.max(), GRID_POINTS)
    on_line, y, response = sample.values["predicted"], sample.values["actual"], encoding.targets[target]
    if typical or predictor.line.effects:
        on_line = predictor.predict(encoding.swept(sweep.at(along, typical, along)))[0][:, target]
        y, response = on_line + sample.values["residual"], f"{response}, adjusted"
    grid_rows, held = encoding.swept(sweep.at(grid, typical, along)), _held_in_words(typical)
    held += " Absorbed effects are held at their average." if predictor.line.effects else ""
    if np.isnan(on_line).any():
        held += " Where the fit cannot estimate that, the line and points are left out."
    curve, levels = predictor.predict(grid_rows)[0][:, target], list(map(str, sweep.levels))
    has_bands = level is not None and isinstance(model, Fit)
    bands = _bands(fitted_of(model, "A plot"), grid_rows, level or 0.0, target) if has_bands else {}
    name = encoding.predictors()[position]
    return View(sample, along, y, on_line, grid, curve, name, response, sweep.kind, levels, bands, held, grid_rows)


def views_by(model: Model, sample: Sample, position: int, by: int, target: int, level: float | None) -> dict[str, View]:
    """One for each level of another predictor, by its name. A number has three, and each point goes to the nearest."""
    encoding = predictor_of(model, "A plot").encoding
    names, sweep = encoding.predictors(), encoding.sweep(by)
    if by == position:
        raise DataError("x and by must be two different predictors.")
    sample = sample.complete()
    own, typical = sweep.along(sample.inputs), _typical(encoding.sweep(position), sample)
    places, counts = np.unique(own, return_counts=True)
    is_exact = bool(sweep.levels) or len(places) <= MOST_LINES
    if is_exact:
        hidden, places = len(places) - MOST_LINES, np.sort(places[np.argsort(-counts, kind="stable")[:MOST_LINES]])
        groups = [own == place for place in places]
    else:
        hidden, places = 0, np.unique(np.quantile(own[sample.even], (0.1, 0.5, 0.9), method="nearest"))
        groups = list(np.abs(own - places[:, None]).argmin(axis=0) == np.arange(len(places))[:, None])
    held = _held_in_words({name: value for name, value in typical.items() if name != names[by]})
    held += f" {counted(hidden, 'rarer level')} of {names[by]} left out." if hidden > 0 else ""
    views = {}
    for value, group in zip(sweep.values_at(places, own), groups):
        view = view_along(
            model, sample.take(np.flatnonzero(group)), position, target, level, typical | {names[by]: value}
        )
        y_label = encoding.targets[target] if is_exact and len(names) == 2 else view.y_label
        views[_held((names[by], value))] = replace(view, held=held, y_label=y_label)
    _with_a_line(list(views.values()))
    return views


def _typical(sweep: Sweep, sample: Sample) -> dict[str, object]:
    return sweep.typical(sample.take(np.flatnonzero(sample.even)).inputs)


def _held_in_words(typical: dict[str, object]) -> str:
    return f"Others held at typical values: {listed(list(map(_held, typical.items())), 4)}." if typical else ""


def _actual_against_predicted(sample: Sample, response: str) -> View:
    predicted, actual = sample.values["predicted"], sample.values["actual"]
    ends = np.array([predicted.min(), predicted.max()] if np.ptp(predicted) else [actual.min(), actual.max()])
    labels = f"predicted {response}", f"actual {response}"
    return View(sample, predicted, actual, predicted, ends, ends, *labels, "predicted")


def _held(predictor: tuple[str, object]) -> str:
    name, value = predictor
    if isinstance(value, float):
        return f"{name} = {value:.4g}"
    return f"{name} = {value:%Y-%m-%d}" if isinstance(value, datetime.date) else f"{name} = {value}"


def _bands(fitted: Fitted, rows: Rows, level: float, target: int) -> dict[str, tuple[Array, Array]]:
    bands = {}
    has_sigma = "sigma" in fitted.estimate.description.statistics and not fitted.sampling.weighted
    kinds = ("prediction", "confidence") if has_sigma else ("confidence",)
    for kind in kinds if fitted.covariance and not fitted.estimate.line.effects else ():
        _, low, high = (own[:, target] for own in Bands(fitted, kind, level, "model").of(rows, None)[0].values())
        bands[kind] = low, high
    return bands


def position_of(x: Pick, names: list[str]) -> int:
    if isinstance(x, str):
        return find_columns([x], names, "the model")[0]
    if not (names and (x is None or x in range(len(names)))):
        raise DataError(f"x must be a predictor's name or position; the model has {listed(names) or 'none'}.")
    return x or 0


def _along(sweep: Sweep, block: Block) -> dict[str, Array]:
    return {} if sweep.levels else {"x": sweep.along(block.x if block.inputs is None else block.inputs)}
