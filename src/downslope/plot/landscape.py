"""The data of a loss surface over two parameters, with the others at their best values."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import field

from downslope.descent.history import History
from downslope.errors import DataError, require_choice
from downslope.estimators.estimate import required
from downslope.linalg.exact import solve_exactly, solve_system
from downslope.linalg.matrices import Array, or_one
from downslope.linalg.system import System
from downslope.plot.runs import as_model, has_diverged, history_of, lines_of
from downslope.plot.sample import Pick, target_index
from downslope.results.fit import Fit, fitted_of
from downslope.results.model import Model, predictor_of
from downslope.structs import Frozen, Mutable
from downslope.tables.names import find_columns
from downslope.text import counted, listed, with_intercept

NARROWEST = 1e-9  # of a parameter's size; an axis that spans less cannot be labelled
LOSS_IN_VIEW = 30  # a diverging path is followed until its loss is this many times the first
VISIBLE_DISTANCE = 1e-3  # from the optimum


class Track(Frozen):
    name: str
    points: Array  # (points, 2): the epochs or steps of a descent, or else the model's own line
    steps_an_epoch: int = 1
    ending: str = ""  # why it does not reach the minimum

    def label(self, default: str) -> str:
        return f"{self.name or default} ({self.ending})" if self.ending else self.name or default


class Landscape(Mutable):
    labels: list[str]
    best: Array
    least: float
    rows: Array  # loss = least + |rows @ (parameters - best)|^2
    loss_label: str
    aspect: str = "auto"
    tracks: list[Track] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def loss(self, points: Array) -> Array:
        return self.least + (((points - self.best) @ self.rows.T) ** 2).sum(axis=-1)

    @cached_property
    def reach(self) -> Array:
        """To each side of the minimum: far enough for the tracks, and for the loss to double."""
        scale = np.hypot.reduce(self.rows) + 1e-300
        bowl = np.hypot.reduce(np.linalg.pinv(self.rows / scale), axis=1) / scale
        farthest = np.abs(np.vstack([track.points for track in self.tracks]) - self.best).max(axis=0)
        half = np.maximum(1.2 * farthest, np.minimum(bowl, 1e150) * np.sqrt(self.least))
        half = np.where(half > NARROWEST * np.abs(self.best), half, or_one(np.abs(self.best) / 2))
        return np.full(2, half.max()) if self.aspect == "equal" else half

    def grid(self, size: int) -> tuple[Array, Array, Array]:
        a, b = np.meshgrid(*np.linspace(self.best - self.reach, self.best + self.reach, size).T)
        return a, b, self.loss(np.stack([a, b], axis=-1))


def landscape_of(
    runs: Mapping[str, Any],
    data: tuple[Any, ...] = (),
    x: str | None = None,
    y: str | None = None,
    target: Pick = None,
    aspect: str = "auto",
) -> Landscape:
    """The first Fit brings its own objective. Without one, the loss is the mean squared error on the data."""
    require_choice("aspect", aspect, ("auto", "equal"))
    if not runs:
        raise DataError("surface needs at least one run.")
    models = {name: as_model(run) for name, run in runs.items()}
    owner = next((name for name, model in models.items() if isinstance(model, Fit)), next(iter(models)))
    model, history = models[owner], history_of(runs[owner])
    encoding, system = predictor_of(model, "surface").encoding, _system_of(model, history, data)
    index, width = target_index(encoding, target), len(model.names)
    names = [*model.names, with_intercept(model.names)[0]] if system.factor.intercept else model.names
    chosen = _two_of(names, x, y, intercept=system.factor.intercept)
    land = _bowl_of(system, chosen, index, summed=history is not None and history.reduction == "sum")
    land.labels, land.aspect = [f"slope of {names[k]}" if k < width else "intercept" for k in chosen], aspect
    for name, own in models.items():
        _require_same_parameters(own, model, name, owner)
        land.tracks.append(_track_of(name, own, history_of(runs[name]), land, chosen, index))
    if len(names) > 2:
        land.remarks.append("The other parameters are held at their best values.")
    if not all(_has_minimum(own, land, chosen, index) for own in models.values() if own is not model):
        land.remarks.append(f"The surface is that of {owner}; other runs had other rows or penalties.")
    return land


def _system_of(model: Model, history: History | None, data: tuple[Any, ...]) -> System:
    if isinstance(model, Fit):
        return required(fitted_of(model, "surface").estimate.system, "loss surface")
    never_had_one = history is not None and history.intercept is not None and not history.intercept.any()
    rows = predictor_of(model, "surface").encoding.labelled(data).rows
    return solve_exactly(rows, intercept=not never_had_one).system


def _bowl_of(system: System, chosen: list[int], target: int, *, summed: bool) -> Landscape:
    factor, best, width = system.factor, solve_system(system).line, len(system.kept)
    penalty = np.append(np.zeros(width) if system.penalty is None else system.penalty, 0.0)
    columns = [
        np.append(factor.root[:, k], factor.centre[k]) if k < width else np.append(np.zeros(len(factor.root)), 1.0)
        for k in chosen
    ]
    rows = np.linalg.qr(np.vstack([np.column_stack(columns), np.diag(np.sqrt(penalty[chosen]))]), mode="r")
    optimum = np.append(best.coef[:, target], best.intercept[target])
    least = float(best.residual[target] ** 2 + penalty @ optimum**2)
    multiplier, label = (factor.mass.weight, "sum of squares") if summed else (1.0, "mean squared error")
    label += "" if system.penalty is None else " + penalty"
    return Landscape([], optimum[chosen], least * multiplier, rows * multiplier**0.5, label)


def _require_same_parameters(model: Model, first: Model, name: str, first_name: str) -> None:
    own, other = (predictor_of(each, "surface") for each in (model, first))
    if own.encoding.formula and other.encoding.formula and own.encoding.targets != other.encoding.targets:
        raise DataError(
            f"Runs on one surface need the same targets, but {name} has {listed(own.encoding.targets)} and "
            f"{first_name} has {listed(other.encoding.targets)}."
        )
    are_named = own.encoding.has_names and other.encoding.has_names
    if own.line.coef.shape != other.line.coef.shape or (are_named and model.names != first.names):
        raise DataError(
            f"Runs on one surface need the same columns and targets, in the same order, but {name} has "
            f"{listed(model.names)} and {first_name} has {listed(first.names)}."
        )


def _has_minimum(model: Model, land: Landscape, chosen: list[int], target: int) -> bool:
    if not isinstance(model, Fit):
        return True
    best = _bowl_of(_system_of(model, None, ()), chosen, target, summed=False).best
    return bool(np.allclose(best, land.best, rtol=1e-6, atol=0))


def _track_of(
    name: str, model: Model, history: History | None, land: Landscape, chosen: list[int], target: int
) -> Track:
    if history is None or history.coef is None:
        line = predictor_of(model, "surface").line
        return Track(name, np.append(line.coef[:, target], line.intercept[target])[None, chosen])
    lines, losses = lines_of(history, target)
    points, each = lines[:, chosen], max(1, (len(lines) - 1) // max(1, history.epochs))
    if not has_diverged(history):
        is_short = not history.converged and history.distance > VISIBLE_DISTANCE
        return Track(name, points, each, f"cut off at epoch {history.epochs:,}" if is_short else "")
    ceiling = LOSS_IN_VIEW * losses[0]
    count = int(np.argmin(np.append(losses <= ceiling, False)))
    if count == 1 and np.isfinite(step := points[1] - points[0]).all():  # show which way it left
        share = min(1.0, ceiling**0.5 / or_one(np.hypot.reduce(land.rows @ step)))
        return Track(name, points[0] + np.outer([0, share], step), each, "diverged; its first step is cut off")
    shown = counted(count - 1, "step" if each > 1 else "epoch")
    return Track(
        name, points[: max(count, 1)], each, "diverged" if count == len(points) else f"diverged; cut off after {shown}"
    )


def _two_of(names: list[str], x: str | None, y: str | None, *, intercept: bool) -> list[int]:
    if len(names) < 2:
        raise DataError("The loss surface needs two parameters, and this model has one.")
    given = [None if name is None else find_columns([name], names, "the model's parameters")[0] for name in (x, y)]
    spare = [k for k in dict.fromkeys([0, len(names) - 1 if intercept else 1]) if k not in given]
    chosen = [spare.pop(0 if place == 0 else -1) if k is None else k for place, k in enumerate(given)]
    if chosen[0] == chosen[1]:
        raise DataError("x and y must name two different parameters.")
    return chosen
